"""Who pays for a month: its invoices, own GPUs at the internal rates, and corrections of closed months."""

from collections import defaultdict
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
from core.models import Installation, User
from core.money import ZERO, cents_adding_up, exactly, to_cents, total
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
    owner_id: int | None = None
    project: str = ""

    @property
    def of_team(self) -> "ChargebackKey":
        return self._replace(owner_id=None, project="")


Charges = dict[ChargebackKey, Decimal]


@dataclass(frozen=True)
class Chargeback:
    """In cents. `assumed` is own GPU time that nobody has confirmed, and that is not charged."""

    month: date
    rows: Charges
    closed: ClosedMonth | None = None
    assumed: Charges = field(default_factory=dict)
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


def month_holding(invoice: Invoice) -> date:
    """The month whose chargeback has the invoice: its own, or the first that was open when it came late."""
    month = invoice.month
    if invoice.is_frozen:
        return month
    closed_before = ClosedMonth.objects.filter(month__gte=month, closed_at__lte=invoice.imported_at)
    passed = set(closed_before.values_list("month", flat=True))
    while month in passed:
        month += MONTH
    return month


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
        if not closed[earlier].is_itemized:  # Otherwise all its charges would move to their owners.
            live = _by_team(live)
        if not _unmatched(earlier):
            live, booked = _under_accounts(live), _under_accounts(booked)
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
        exact = {(team_id, remainder): Decimal(amount) for team_id, remainder, amount in result.chargeback}
        for team_id, remainder, cents in shares_in_cents(result.chargeback):
            key = ChargebackKey(month, invoice.provider_id, team_id, remainder, invoice.currency)
            parts = {
                key._replace(owner_id=owner_id, project=project): Decimal(amount)
                for team, owner_id, project, amount in result.itemized
                if team == team_id
            }
            parts[key] = exact[team_id, remainder] - total(parts.values())
            for part, amount in _in_cents(parts, cents).items():
                rows[part] += amount
    return {key: amount for key, amount in rows.items() if amount}


def _own(month: date, rates: Rates, now: datetime) -> tuple[Charges, Charges, float]:
    """The charges for confirmed use of own GPUs, the assumed amounts, and the unpriced hours."""
    installation = Installation.load()
    confirmed = defaultdict[int, Charges](lambda: defaultdict(Decimal))
    assumed = defaultdict[ChargebackKey, Decimal](Decimal)
    unpriced = 0.0
    for cost in own_costs(*span_of(month), installation.zone, rates, now):
        key = ChargebackKey(month, None, cost.team_id, "", installation.currency, cost.owner_id, cost.project)
        (confirmed[cost.team_id] if cost.is_certain else assumed)[key] += cost.run
        unpriced += cost.unpriced_hours
    rows: Charges = {}
    for parts in confirmed.values():
        rows |= _in_cents(parts, to_cents(total(parts.values())))
    return rows, assumed, unpriced


def _in_cents(parts: Charges, whole: Decimal) -> Charges:
    """One team's parts, rounded so that they make what the team pays."""
    keys = sorted(parts, key=str)
    cents = cents_adding_up([parts[key] for key in keys], whole)
    return {key: amount for key, amount in zip(keys, cents, strict=True) if amount}


def _by_team(charges: Charges) -> Charges:
    rows = defaultdict[ChargebackKey, Decimal](Decimal)
    for key, amount in charges.items():
        rows[key.of_team] += amount
    return dict(rows)


def _under_accounts(charges: Charges) -> Charges:
    """A scheduler's user who has since got an account is the same payer, and needs no correction."""
    accounts = dict(User.with_stand_ins.exclude(successor=None).values_list("pk", "successor"))
    rows = defaultdict[ChargebackKey, Decimal](Decimal)
    for key, amount in charges.items():
        rows[key._replace(owner_id=accounts.get(key.owner_id or 0, key.owner_id))] += amount
    return dict(rows)


def _frozen(**which: object) -> Charges:
    rows = defaultdict[ChargebackKey, Decimal](Decimal)
    entries = ChargebackEntry.objects.filter(**which).order_by("pk")
    for *key, amount in entries.values_list(*ChargebackKey._fields, "amount"):
        rows[ChargebackKey(*key)] += amount
    return dict(rows)
