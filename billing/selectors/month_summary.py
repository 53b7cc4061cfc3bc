"""The money on a month's page. Closing the month stores it, and it is read from there ever after."""

from collections.abc import Iterator
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import msgspec
from django.db.models import Min

from billing.models import ClosedMonth, Invoice
from billing.selectors.chargeback import MONTH, Chargeback, chargeback_of, corrected_in
from billing.selectors.disputes import all_disputes
from billing.selectors.month_rates import factors_for
from billing.selectors.month_spend import MonthSpend, open_spend, unsplit_spend
from billing.selectors.month_use import MonthUse, use_in
from billing.states import DisputeState
from core.models import Installation
from core.money import ZERO, to_cents
from core.slots import day_of, instant
from fleet.models import Commitment
from planner.models import Run


class DisputeLine(msgspec.Struct, frozen=True):
    """In the dispute's currency. `claimed` and `recovered` leave out what an earlier month has shown."""

    id: int
    provider: str
    label: str
    month: date
    state: str
    currency: str
    factor: Decimal | None  # into the installation's currency
    claimed: Decimal
    recovered: Decimal
    outstanding: Decimal


class MonthSummary(msgspec.Struct, frozen=True):
    """It is stored as JSON, so a field that is added here or in its parts needs a default."""

    spend: MonthSpend
    use: MonthUse = MonthUse()
    disputes: list[DisputeLine] = []

    def to_json(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


def summary_of(chargeback: Chargeback, now: datetime) -> MonthSummary:
    if closed := chargeback.closed:
        if closed.summary is None:
            return MonthSummary(unsplit_spend(chargeback))
        return msgspec.convert(closed.summary, MonthSummary)
    month = chargeback.month
    return MonthSummary(open_spend(chargeback, now), use_in(month, now), list(_disputes(month, now)))


def spend_of(month: date, now: datetime) -> MonthSpend:
    chargeback = chargeback_of(month, now)
    return summary_of(chargeback, now).spend if chargeback.closed else open_spend(chargeback, now)


def first_month() -> date | None:
    """The earliest month that can have any spend."""
    zone = Installation.load().zone
    starts = (model.objects.aggregate(first=Min("starts_at"))["first"] for model in (Run, Commitment))
    months = [day_of(instant(start), zone).replace(day=1) for start in starts if start]
    return min(filter(None, [*months, Invoice.objects.aggregate(first=Min("month"))["first"]]), default=None)


def _disputes(month: date, now: datetime) -> Iterator[DisputeLine]:
    """The month's own disputes, and what has happened since to those of the closed months before it."""
    closed = {each.month: each for each in ClosedMonth.objects.defer("usage", "rules")}
    disputes = list(all_disputes().filter(month__in=[month, *corrected_in(month, closed)]).order_by("pk"))
    factors = factors_for(month, ((each.month, each.currency) for each in disputes), now)
    shown: dict[int, Decimal] = {}  # By dispute, the recovered amount that earlier months show.
    was_open: dict[int, bool] = {}  # In the last month that shows it.
    for summary in (closed[earlier].summary for earlier in sorted(corrected_in(month, closed)) if disputes):
        for line in msgspec.convert(summary["disputes"], list[DisputeLine]) if summary else ():
            shown[line.id] = shown.get(line.id, ZERO) + line.recovered
            was_open[line.id] = bool(line.outstanding)
    last_closing = closed[month - MONTH].closed_at if month - MONTH in closed else None
    for dispute in disputes:
        is_new = dispute.pk not in shown
        was_settled = last_closing and dispute.settled_at and dispute.settled_at < last_closing
        if is_new and dispute.month != month and was_settled and not dispute.outstanding:
            continue  # It belongs to a month that was closed without a summary.
        claimed = to_cents(dispute.amount) if is_new else ZERO
        recovered = to_cents(dispute.recovered) - shown.get(dispute.pk, ZERO)
        if claimed or recovered or dispute.outstanding or was_open.get(dispute.pk):
            what = (dispute.provider.name, dispute.label, dispute.month, DisputeState(dispute.state).value)
            money = (dispute.currency, factors.get((dispute.month, dispute.currency)))
            yield DisputeLine(dispute.pk, *what, *money, claimed, recovered, to_cents(dispute.outstanding))
