"""A month's spend by how it was bought, and its rent against the budgets, in the installation's currency."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal

import msgspec

from billing.models import Reconciliation
from billing.selectors.chargeback import Chargeback, ChargebackKey, span_of
from billing.selectors.commitments import price_between
from billing.selectors.invoices import current_results
from billing.selectors.month_rates import factors_for
from billing.selectors.run_costs import DailyCost, rented_costs
from billing.states import COMMITTED, ON_DEMAND, SPOT, Basis, Remainder
from core.models import Installation, Team
from core.money import ZERO, exactly, to_cents, total
from core.slots import instant
from fleet.models import Commitment, Provider
from planner.teams.snapshots import limits_in

OWN, UNSPLIT, OTHER, CORRECTIONS = "own", "unsplit", "other", "corrections"
PURCHASES = {
    OWN: "Own",
    COMMITTED: "Committed",
    ON_DEMAND: "On demand",
    SPOT: "Spot",
    UNSPLIT: "Invoices, not split",
    OTHER: "Tax and other",
    CORRECTIONS: "Corrections",
}
# The chargeback lists these so that it adds up to the invoices. They are no cost of the month's GPUs.
NOT_SPEND = (Remainder.OUTSIDE, Remainder.PREPAID)

LineKey = tuple[int | None, str, str]  # team id, provider's name, purchase
Amounts = Iterator[tuple[LineKey, Decimal]]


class SpendLine(msgspec.Struct, frozen=True):
    """In cents. `confirmed` is in the chargeback. The others are estimates, of confirmed and assumed runs."""

    team_id: int | None
    provider: str  # Empty: own GPUs.
    purchase: str
    confirmed: Decimal = ZERO
    uninvoiced: Decimal = ZERO
    assumed: Decimal = ZERO

    @property
    def estimated(self) -> Decimal:
        return self.uninvoiced + self.assumed


class RentLine(msgspec.Struct, frozen=True):
    """A team's rent as budgets count it: at the quotes, with copying and the spot surcharge."""

    team_id: int
    budget: Decimal | None  # with its top-ups
    confirmed: Decimal
    assumed: Decimal

    @property
    def rent(self) -> Decimal:
        return self.confirmed + self.assumed


class MonthSpend(msgspec.Struct, frozen=True):
    lines: list[SpendLine]
    rents: list[RentLine]


def billed_results(month: date) -> list[Reconciliation]:
    return list(
        current_results().filter(invoice__month=month, invoice__basis=Basis.BILLED).order_by("invoice")
    )


@exactly()
def open_spend(chargeback: Chargeback, now: datetime) -> MonthSpend:
    month, zone = chargeback.month, Installation.load().zone
    start, end = span_of(month)
    results = billed_results(month)
    costs = list(rented_costs(start, end, zone, now, is_amortized=True))
    unbilled = _not_invoiced(costs, results)
    uninvoiced = _summed(_estimates([cost for cost in unbilled if cost.is_certain]))
    uninvoiced |= _summed(_unused_commitments(month, unbilled, results, now))
    assumed = _summed(_estimates([cost for cost in unbilled if not cost.is_certain]))
    assumed |= _summed(((key.team_id, "", OWN), amount) for key, amount in chargeback.assumed.items())
    lines = _lines(_summed(_confirmed(chargeback, results)), uninvoiced, assumed)
    if any(cost.purchase == COMMITTED for cost in costs):  # Budgets do not count what is paid for already.
        costs = list(rented_costs(start, end, zone, now))
    return MonthSpend(lines, _rents(month, costs))


def unsplit_spend(chargeback: Chargeback) -> MonthSpend:
    """All that a month's frozen chargeback says by itself."""
    return MonthSpend(_lines(_summed(_confirmed(chargeback, [])), {}, {}), [])


def _summed(amounts: Amounts) -> dict[LineKey, Decimal]:
    sums = defaultdict[LineKey, Decimal](Decimal)
    for key, amount in amounts:
        sums[key] += amount
    return {key: cents for key, amount in sums.items() if (cents := to_cents(amount))}


def _lines(*columns: Mapping[LineKey, Decimal]) -> list[SpendLine]:
    keys = sorted({key for column in columns for key in column}, key=str)
    return [SpendLine(*key, *(column.get(key, ZERO) for column in columns)) for key in keys]


def _confirmed(chargeback: Chargeback, results: Sequence[Reconciliation]) -> Amounts:
    providers = dict(Provider.objects.values_list("pk", "name"))
    by_invoice = {result.invoice_id: result for result in results}
    invoiced = defaultdict[int, dict[ChargebackKey, Decimal]](dict)
    for key, amount in chargeback.converted.items():
        provider = providers[key.provider_id] if key.provider_id else ""
        if key.remainder in NOT_SPEND:
            continue
        if key.for_month != chargeback.month:
            yield (key.team_id, provider, CORRECTIONS), amount
        elif key.invoice_id and key.invoice_id in by_invoice:
            invoiced[key.invoice_id][key] = amount
        else:
            yield (key.team_id, provider, UNSPLIT if provider else OWN), amount
    for invoice_id, charges in invoiced.items():
        result = by_invoice[invoice_id]
        conversion = chargeback.conversions[chargeback.month, result.invoice.currency]
        assert conversion  # Only converted charges are here.
        yield from _by_purchase(result, charges, conversion.factor)


def _by_purchase(
    result: Reconciliation, charges: Mapping[ChargebackKey, Decimal], factor: Decimal
) -> Amounts:
    """Splits each team's charge by what its lines were billed as. The rest of it is amortization."""
    parts = defaultdict[int | None, dict[str, Decimal]](lambda: defaultdict(Decimal))
    for _, team_id, *_, purchase, billed, _ in result.spend:
        parts[team_id][purchase if purchase in (COMMITTED, ON_DEMAND, SPOT) else OTHER] += Decimal(billed)
    for team_id, *_, amount in result.shared:
        parts[team_id][OTHER] += Decimal(amount)
    exact = defaultdict[int | None, Decimal](Decimal)
    for team_id, remainder, amount in result.chargeback:
        exact[team_id] += ZERO if remainder in NOT_SPEND else Decimal(amount)
    charged = defaultdict[int | None, Decimal](Decimal)
    for key, amount in charges.items():
        charged[key.team_id] += amount
    for team_id in {*parts, *charged}:
        own = parts[team_id]
        own[COMMITTED] += exact[team_id] - total(own.values())
        cents = {purchase: to_cents(amount * factor) for purchase, amount in own.items()}
        rounded = OTHER if cents.get(OTHER) else max(cents, key=lambda purchase: abs(cents[purchase]))
        cents[rounded] += charged[team_id] - total(cents.values())
        for purchase, amount in cents.items():
            yield (team_id, result.invoice.provider.name, purchase), amount


def _not_invoiced(costs: Sequence[DailyCost], results: Sequence[Reconciliation]) -> list[DailyCost]:
    """The costs after the last day for which their provider has billed GPU time.

    An invoice without any GPU time may be a lump sum, and so stands for the whole month. So does the
    fee of a commitment.
    """
    last_days: dict[str, str] = {}
    for result in results:
        days = (
            day
            for day, *_, gpu_type, purchase, _, _ in result.spend
            if gpu_type or purchase in (ON_DEMAND, SPOT)
        )
        name = result.invoice.provider.name
        last_days[name] = max([last_days.get(name, ""), *days])
    return [
        cost
        for cost in costs
        if cost.provider not in last_days
        or (cost.purchase != COMMITTED and "" < last_days[cost.provider] < cost.day.isoformat())
    ]


def _estimates(costs: Sequence[DailyCost]) -> Amounts:
    return (((cost.team_id, cost.provider, cost.purchase), cost.run) for cost in costs)


def _unused_commitments(
    month: date, unbilled: Sequence[DailyCost], results: Sequence[Reconciliation], now: datetime
) -> Amounts:
    """At providers without an invoice: the commitments' price so far, less what their runs account for."""
    start, end = span_of(month)
    invoiced = {result.invoice.provider_id for result in results}
    commitments = list(
        Commitment.objects.exclude(site__provider__in=invoiced).select_related("site__provider")
    )
    factors = factors_for(month, ((month, each.currency) for each in commitments), now)
    unused = defaultdict[str, Decimal](Decimal)
    for each in commitments:
        price = price_between(each, start, min(end, instant(now)))
        unused[str(each.site.provider)] += price * factors.get((month, each.currency), ZERO)
    for cost in unbilled:
        if cost.purchase == COMMITTED:
            unused[cost.provider] -= cost.run
    return (((None, provider, COMMITTED), amount) for provider, amount in unused.items() if amount > 0)


def _rents(month: date, costs: Sequence[DailyCost]) -> list[RentLine]:
    budgets = limits_in(month, Team.objects.all())
    rents = defaultdict[tuple[int, bool], Decimal](Decimal)
    for cost in costs:
        rents[cost.team_id, cost.is_certain] += cost.run + cost.surcharge
    return [
        RentLine(
            team_id, budgets.get(team_id), to_cents(rents[team_id, True]), to_cents(rents[team_id, False])
        )
        for team_id in sorted({*budgets, *(cost.team_id for cost in costs)})
    ]
