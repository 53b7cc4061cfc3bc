"""Who pays for a month: its invoices, own GPUs at the internal rates, and corrections of closed months."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import NamedTuple

from dateutil.relativedelta import relativedelta

from billing.models import ChargebackEntry, ClosedMonth, Invoice
from billing.selectors.invoices import current_results, shares_in_cents
from billing.selectors.rates import Rates, rates_over_time
from billing.selectors.run_costs import own_costs
from billing.states import Basis
from core.models import Installation
from core.money import ZERO, exactly, to_cents
from core.slots import Instant, instant, midnight

MONTH = relativedelta(months=1)
# Own GPU hours that are confirmed later than this are not charged any more.
LATE_MONTHS = 3


class ChargebackKey(NamedTuple):
    for_month: date
    provider_id: int | None  # None: own GPUs
    team_id: int | None
    remainder: str
    currency: str


Charges = dict[ChargebackKey, Decimal]


@dataclass(frozen=True)
class Chargeback:
    """In cents. `assumed` is by team: own GPU time that nobody has confirmed, and that is not charged."""

    month: date
    rows: Charges
    closed: ClosedMonth | None = None
    assumed: Mapping[int, Decimal] = field(default_factory=dict)
    unpriced_hours: float = 0.0
    unmatched_invoices: int = 0


def span_of(month: date) -> tuple[Instant, Instant]:
    """The month's bounds. A closed month keeps its own when the time zone changes, and others meet them."""
    zone = Installation.load().zone
    starts = {each: midnight(each, zone) for each in (month, month + MONTH)}
    for closed in ClosedMonth.objects.filter(month__range=(month - MONTH, month + MONTH)):
        starts[closed.month] = instant(closed.starts_at)
        starts[closed.month + MONTH] = instant(closed.ends_at)
    return starts[month], starts[month + MONTH]


@exactly()
def chargeback_of(month: date, now: datetime) -> Chargeback:
    closed = {each.month: each for each in ClosedMonth.objects.all()}
    if month in closed:
        return Chargeback(month, _frozen(closed=closed[month]), closed[month])
    own, assumed, unpriced = _own(month, rates_over_time(), now)
    rows = _invoiced(month) | own
    earlier = month - MONTH
    # A closed month's changes land in the first open month after it.
    while earlier in closed:
        live, booked = _invoiced(earlier), _frozen(for_month=earlier)
        if earlier >= month - LATE_MONTHS * MONTH:
            live |= _own(earlier, rates_over_time(closed[earlier]), now)[0]
        else:
            live |= {key: amount for key, amount in booked.items() if key.provider_id is None}
        if not _unmatched(earlier):
            changes = {key: live.get(key, ZERO) - booked.get(key, ZERO) for key in live | booked}
            rows |= {key: change for key, change in changes.items() if change}
        earlier -= MONTH
    return Chargeback(month, rows, None, assumed, unpriced, _unmatched(month))


def _unmatched(month: date) -> int:
    return Invoice.objects.current().filter(month=month).exclude(reconciliations__is_current=True).count()


def _invoiced(month: date) -> Charges:
    """The month's invoices by payer, rounded one by one so that each invoice's rows make its total."""
    rows = defaultdict[ChargebackKey, Decimal](Decimal)
    for result in current_results().filter(invoice__month=month, invoice__basis=Basis.BILLED).defer("spend"):
        invoice = result.invoice
        for team_id, remainder, amount in shares_in_cents(result.chargeback):
            rows[ChargebackKey(month, invoice.provider_id, team_id, remainder, invoice.currency)] += amount
    return {key: amount for key, amount in rows.items() if amount}


def _own(month: date, rates: Rates, now: datetime) -> tuple[Charges, dict[int, Decimal], float]:
    """The charges for confirmed use of own GPUs, the assumed amounts by team, and the unpriced hours."""
    installation = Installation.load()
    confirmed = defaultdict[ChargebackKey, Decimal](Decimal)
    assumed = defaultdict[int, Decimal](Decimal)
    unpriced = 0.0
    for cost in own_costs(*span_of(month), installation.zone, rates, now):
        if cost.is_certain:
            confirmed[ChargebackKey(month, None, cost.team_id, "", installation.currency)] += cost.run
        else:
            assumed[cost.team_id] += cost.run
        unpriced += cost.unpriced_hours
    return {key: cents for key, amount in confirmed.items() if (cents := to_cents(amount))}, assumed, unpriced


def _frozen(**which: object) -> Charges:
    rows = defaultdict[ChargebackKey, Decimal](Decimal)
    entries = ChargebackEntry.objects.filter(**which).order_by("pk")
    for *key, amount in entries.values_list(*ChargebackKey._fields, "amount"):
        rows[ChargebackKey(*key)] += amount
    return dict(rows)
