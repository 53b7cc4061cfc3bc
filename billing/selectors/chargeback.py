"""Who pays for a month: its invoices, own GPUs at the internal rates, and corrections of closed months."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

from dateutil.relativedelta import relativedelta
from django.db.models import Q

from billing.models import ChargebackEntry, ClosedMonth, Invoice
from billing.selectors.invoices import current_results, shares_in_cents
from billing.selectors.month_rates import Conversions, conversions_for
from billing.selectors.rates import Rates, rates_over_time
from billing.selectors.run_costs import own_costs
from billing.selectors.usage import Usage, merged, rented_usage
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
    invoice_id: int | None = None

    @property
    def of_team(self) -> "ChargebackKey":
        return self._replace(owner_id=None, project="")


Charges = dict[ChargebackKey, Decimal]


@dataclass(frozen=True)
class Chargeback:
    """In cents. `assumed` is own GPU time that nobody has confirmed, and that is not charged.

    `usage` is None for a month that was closed without its GPU hours.
    """

    month: date
    rows: Charges
    conversions: Conversions
    usage: list[Usage] | None
    closed: ClosedMonth | None = None
    assumed: Charges = field(default_factory=dict)
    unpriced_hours: float = 0.0
    unmatched_invoices: int = 0

    @cached_property
    def converted(self) -> Charges:
        """The rows that have an exchange rate, in cents of the installation's currency.

        They are rounded so that owners make their team's amount, and teams their invoice's.
        """
        invoices = defaultdict[ChargebackKey, dict[ChargebackKey, Charges]](lambda: defaultdict(dict))
        converted: Charges = {}
        with exactly():
            for key, amount in self.rows.items():
                if conversion := self.conversions[key.for_month, key.currency]:
                    invoice = key.of_team._replace(team_id=None, remainder="")
                    invoices[invoice][key.of_team][key] = amount * conversion.factor
            for teams in invoices.values():
                exact = {team: total(parts.values()) for team, parts in teams.items()}
                cents = _in_cents(exact, to_cents(total(exact.values())))
                for team, parts in teams.items():
                    converted |= dict.fromkeys(parts, ZERO) | _in_cents(parts, cents.get(team, ZERO))
        return converted


class OwnCharges(NamedTuple):
    confirmed: Charges
    assumed: Charges
    unpriced_hours: float
    usage: list[Usage]


def span_of(month: date) -> tuple[Instant, Instant]:
    """The month's bounds. A closed month keeps its own when the time zone changes, and others meet them."""
    zone = Installation.load().zone
    starts = {each: midnight(each, zone) for each in (month, month + MONTH)}
    for closed in ClosedMonth.objects.filter(month__range=(month - MONTH, month + MONTH)):
        starts[closed.month] = instant(closed.starts_at)
        starts[closed.month + MONTH] = instant(closed.ends_at)
    return starts[month], starts[month + MONTH]


def closing_times() -> dict[date, datetime]:
    return dict(ClosedMonth.objects.values_list("month", "closed_at"))


def month_holding(invoice: Invoice, closed_at: Mapping[date, datetime] | None = None) -> date:
    """The month whose chargeback has the invoice: its own, or the first that was open when it came late."""
    month = invoice.month
    if invoice.is_frozen:
        return month
    closed_at = closing_times() if closed_at is None else closed_at
    while month in closed_at and closed_at[month] <= invoice.imported_at:
        month += MONTH
    return month


def corrected_in(month: date, closed: Container[date]) -> Iterator[date]:
    """The closed months whose changes land in this one, which is the first open month after them."""
    while (month := month - MONTH) in closed:
        yield month


@exactly()
def chargeback_of(month: date, now: datetime) -> Chargeback:
    months = {each.month: each for each in ClosedMonth.objects.defer("usage", "summary")}
    if closed := months.get(month):
        rows = _frozen(closed=closed)
        usage = None if closed.usage is None else list(map(Usage.from_json, closed.usage))
        return Chargeback(month, rows, _conversions(month, rows, now), usage, closed)
    own = _own(month, rates_over_time(), now)
    rows, unmatched = _invoiced(month) | own.confirmed, _unmatched(month)
    for earlier in corrected_in(month, months):
        if waiting := _unmatched(earlier):
            unmatched += waiting
        else:
            rows |= _corrections(months[earlier], month, now)
    usage = merged([*own.usage, *rented_usage(month)])
    conversions = _conversions(month, rows, now)
    return Chargeback(month, rows, conversions, usage, None, own.assumed, own.unpriced_hours, unmatched)


def _conversions(month: date, rows: Charges, now: datetime) -> Conversions:
    return conversions_for(month, ((key.for_month, key.currency) for key in rows), now)


def _corrections(closed: ClosedMonth, month: date, now: datetime) -> Charges:
    """What the closed month would charge now, less all that has been booked for it."""
    live, booked = _invoiced(closed.month), _frozen(for_month=closed.month)
    if closed.month >= month - LATE_MONTHS * MONTH:
        live |= _own(closed.month, rates_over_time(closed), now).confirmed
    else:
        live |= {key: amount for key, amount in booked.items() if key.provider_id is None}
    if not closed.is_itemized:  # Otherwise all its charges would move to their owners.
        live = _by_team(live)
    live, booked = _under_accounts(live), _under_accounts(booked)
    changes = {key: live.get(key, ZERO) - booked.get(key, ZERO) for key in live | booked}
    return _by_latest_invoice(changes, closed.month)


def _by_latest_invoice(changes: Charges, month: date) -> Charges:
    """Set an invoice's versions against each other, and name the difference after the latest."""
    groups = defaultdict[tuple[int | None, str], Charges](dict)
    for key, change in changes.items():
        groups[key.provider_id, key.currency][key] = change
    named = {key.invoice_id for key in changes if key.invoice_id}
    invoices = Invoice.objects.filter(Q(month=month) | Q(pk__in=named), basis=Basis.BILLED).order_by("pk")
    by_id = {each.pk: each for each in invoices}
    latest = {each.series: each.pk for each in by_id.values()}
    rows: Charges = {}
    for group, parts in groups.items():
        pooled = _summed((key._replace(invoice_id=None), change) for key, change in parts.items())
        if not pooled:
            continue
        if all(key.invoice_id for key in parts):
            names = {key: latest[by_id[key.invoice_id or 0].series] for key in parts}
            rows |= _summed((key._replace(invoice_id=names[key]), change) for key, change in parts.items())
            continue
        # Entries that name no invoice can only be set against all of the provider's.
        alike = [each for each in by_id.values() if (each.provider_id, each.currency) == group]
        changed = [each for each in alike if each.is_frozen != each.is_current] or alike
        suspects = {latest[each.series] for each in changed}
        invoice_id = suspects.pop() if len(suspects) == 1 else None
        rows |= {key._replace(invoice_id=invoice_id): change for key, change in pooled.items()}
    return rows


def _summed(amounts: Iterable[tuple[ChargebackKey, Decimal]]) -> Charges:
    """Without the sums that are zero."""
    rows = defaultdict[ChargebackKey, Decimal](Decimal)
    for key, amount in amounts:
        rows[key] += amount
    return {key: amount for key, amount in rows.items() if amount}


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
            key = key._replace(invoice_id=invoice.pk)
            parts = {
                key._replace(owner_id=owner_id, project=project): Decimal(amount)
                for team, owner_id, project, amount in result.itemized
                if team == team_id
            }
            parts[key] = exact[team_id, remainder] - total(parts.values())
            for part, amount in _in_cents(parts, cents).items():
                rows[part] += amount
    return {key: amount for key, amount in rows.items() if amount}


def _own(month: date, rates: Rates, now: datetime) -> OwnCharges:
    installation = Installation.load()
    confirmed = defaultdict[int, Charges](lambda: defaultdict(Decimal))
    assumed = defaultdict[ChargebackKey, Decimal](Decimal)
    unpriced, usage = 0.0, []
    for cost in own_costs(*span_of(month), installation.zone, rates, now):
        key = ChargebackKey(month, None, cost.team_id, "", installation.currency, cost.owner_id, cost.project)
        (confirmed[cost.team_id] if cost.is_certain else assumed)[key] += cost.run
        unpriced += cost.unpriced_hours
        if cost.is_certain and cost.priced_hours:
            payer = (cost.team_id, cost.owner_id, cost.project)
            usage.append(Usage(None, *payer, cost.gpu_type, key.currency, cost.priced_hours, cost.run))
    rows: Charges = {}
    for parts in confirmed.values():
        rows |= _in_cents(parts, to_cents(total(parts.values())))
    return OwnCharges(rows, assumed, unpriced, usage)


def _in_cents(parts: Charges, whole: Decimal) -> Charges:
    """One team's parts, rounded so that they make what the team pays."""
    keys = sorted(parts, key=str)
    cents = cents_adding_up([parts[key] for key in keys], whole)
    return {key: amount for key, amount in zip(keys, cents, strict=True) if amount}


def _by_team(charges: Charges) -> Charges:
    return _summed((key.of_team, amount) for key, amount in charges.items())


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
