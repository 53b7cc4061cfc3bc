"""How much of a month's GPUs and commitments was used, and what the idle hours cost."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, date, datetime
from decimal import Decimal

import msgspec

from billing.selectors.chargeback import MONTH, span_of
from billing.selectors.commitments import commitment_uses_between, price_between
from billing.selectors.month_rates import factors_for
from billing.selectors.month_spend import billed_results
from billing.states import Part
from core.money import to_cents
from core.slots import FOREVER, HOUR, Instant, instant, midnight, to_datetime
from fleet.models import Pool, Purchase, Rack
from planner.runs.estimates import runs_between
from planner.states import Trust
from planner.usage.prices import IdlePrices
from planner.usage.utilization import UseTotals, uses_of


class OwnPoolLine(msgspec.Struct, frozen=True):
    """In GPU hours. `cost` is that of the hours without a job, and None without an idle cost."""

    pool: str
    owned: float
    allocated: float
    assumed: float  # of the allocated ones
    cost: Decimal | None

    @property
    def unallocated(self) -> float:
        return self.owned - self.allocated


class MeasuredLine(msgspec.Struct, frozen=True):
    """The GPU hours of a team's runs on a pool, and the cost of those in which the GPUs idled."""

    team_id: int
    pool: str
    allocated: float
    measured: float
    busy: float
    cost: Decimal | None

    @property
    def idle(self) -> float:
        return max(0, self.measured - self.busy)


class CommitmentLine(msgspec.Struct, frozen=True):
    """In the month's GPU hours. None: there is no exchange rate, or for `waste`, no hour is known."""

    name: str
    hours: float
    known: float
    used: float
    price: Decimal | None
    waste: Decimal | None


class IdleRentLine(msgspec.Struct, frozen=True):
    """What an invoice has for machines that were rented while no run was on them."""

    invoice_id: int
    invoice: str
    cost: Decimal


class MonthUse(msgspec.Struct, frozen=True):
    own_pools: list[OwnPoolLine] = []
    measured: list[MeasuredLine] = []
    commitments: list[CommitmentLine] = []
    idle_rents: list[IdleRentLine] = []


def use_in(month: date, now: datetime) -> MonthUse:
    start, end = span_of(month)
    end = min(end, instant(now))
    pools, prices = Pool.objects.select_related("site", "gpu_type").in_bulk(), IdlePrices()
    return MonthUse(
        list(_own_pools(pools, prices, start, end)),
        list(_measured(pools, prices, month, now)),
        list(_commitments(month, start, end, now)),
        list(_idle_rents(month, now)),
    )


def _own_pools(
    pools: dict[int, Pool], prices: IdlePrices, start: Instant, end: Instant
) -> Iterator[OwnPoolLine]:
    """A GPU counts while its rack exists, even when it is out of service. Earlier runs do not count."""
    owned, since = defaultdict[int, float](float), defaultdict[int, Instant](lambda: FOREVER)
    racks = Rack.objects.filter(pool__purchase=Purchase.OWN)
    for pool_id, gpus, added_at, retired_at in racks.values_list(
        "pool", "num_gpus", "added_at", "retired_at"
    ):
        first, last = max(start, instant(added_at)), min(end, instant(retired_at) if retired_at else end)
        if first < last:
            owned[pool_id] += gpus * (last - first) / HOUR
            since[pool_id] = min(since[pool_id], first)
    held = defaultdict[tuple[int, bool], float](float)
    runs = runs_between(to_datetime(start), to_datetime(end)).filter(pool__in=list(owned)).order_by()
    columns = ("pool", "trust", "num_gpus", "gpu_share", "starts_at", "ends_at")
    for pool_id, trust, gpus, share, starts_at, ends_at in runs.values_list(*columns).iterator():
        seconds = min(end, instant(ends_at)) - max(since[pool_id], instant(starts_at))
        held[pool_id, trust == Trust.CONFIRMED] += gpus * share * max(0, seconds) / HOUR
    for pool_id, hours in owned.items():
        allocated = min(hours, held[pool_id, True] + held[pool_id, False])
        price = prices.own.get(pools[pool_id].gpu_type_id)
        cost = None if price is None else to_cents(price * Decimal(f"{hours - allocated:.4f}"))
        yield OwnPoolLine(str(pools[pool_id]), hours, allocated, min(allocated, held[pool_id, False]), cost)


def _measured(
    pools: dict[int, Pool], prices: IdlePrices, month: date, now: datetime
) -> Iterator[MeasuredLine]:
    """Measurements are kept by UTC day, so this is the month in UTC."""
    start, until = midnight(month, UTC), min(now, to_datetime(midnight(month + MONTH, UTC)))
    if instant(until) <= start:
        return
    sums = defaultdict[tuple[int, int], UseTotals](UseTotals)
    for each in uses_of(runs_between(to_datetime(start), until), prices, start, until):
        sums[each.run.team, each.run.pool].add(each.totals)
    for (team_id, pool_id), use in sorted(sums.items()):
        hours = (use.allocated_hours, use.measured_hours, use.busy_hours)
        yield MeasuredLine(team_id, str(pools[pool_id]), *hours, use.cost)


def _commitments(month: date, start: Instant, end: Instant, now: datetime) -> Iterator[CommitmentLine]:
    uses = commitment_uses_between(start, end)
    factors = factors_for(month, ((month, use.commitment.currency) for use in uses), now)
    for use in uses:
        factor = factors.get((month, use.commitment.currency))
        price, waste = (
            None if amount is None or factor is None else to_cents(amount * factor)
            for amount in (price_between(use.commitment, start, end), use.waste)
        )
        yield CommitmentLine(use.commitment.name, use.passed, use.known, use.used, price, waste)


def _idle_rents(month: date, now: datetime) -> Iterator[IdleRentLine]:
    results = billed_results(month)
    factors = factors_for(month, ((month, result.invoice.currency) for result in results), now)
    for result in results:
        factor = factors.get((month, result.invoice.currency), 0)
        if cost := to_cents(Decimal(result.parts[Part.IDLE]) * factor):
            yield IdleRentLine(result.invoice_id, str(result.invoice), cost)
