"""What runs cost, day by day, in the installation's currency."""

from collections.abc import Iterator
from datetime import date, datetime, tzinfo
from decimal import Decimal
from typing import NamedTuple

from django.db.models import F

from billing.selectors.rates import Rates
from billing.states import COMMITTED
from core.money import ZERO, to_fine, total
from core.slots import HOUR, Instant, day_of, instant, midnight, to_datetime
from fleet.expected_charges import ChargeKind
from fleet.models import Purchase
from planner.models import Run
from planner.runs.estimates import estimates_of, own_total, runs_between
from planner.states import RunState, Trust


class DailyCost(NamedTuple):
    day: date
    team_id: int
    owner_id: int | None
    project: str
    kind: str
    provider: str
    gpu_type: str
    purchase: str
    is_certain: bool
    planned: Decimal
    run: Decimal
    unpriced_hours: float = 0.0  # on own GPUs that have no internal rate
    surcharge: Decimal = ZERO  # for spot reruns: plans and budgets count it, and no invoice has it
    priced_hours: Decimal = ZERO  # on own GPUs that have an internal rate


def days_in(start: Instant, end: Instant, zone: tzinfo) -> Iterator[tuple[date, Instant, Instant]]:
    while start < end:
        day = day_of(start, zone)
        yield day, start, (start := min(end, midnight(day, zone, 1)))


def own_costs(start: Instant, end: Instant, zone: tzinfo, rates: Rates, now: datetime) -> Iterator[DailyCost]:
    end = min(end, instant(now))
    runs = runs_between(to_datetime(start), to_datetime(end)).filter(pool__purchase=Purchase.OWN).order_by()
    names = ("team", "owner", "project", "job__kind", "pool__gpu_type", "pool__gpu_type__name", "num_gpus")
    rest = ("trust", "gpu_share", "starts_at", "ends_at", "planned_start", "planned_end")
    for row in runs.values_list(*names, *rest).iterator():
        team_id, owner_id, project, kind, type_id, gpu_type, num_gpus, trust, share, *times = row
        group = (team_id, owner_id, project, kind, "", gpu_type, Purchase.OWN)
        since, until, planned_start, planned_end = map(instant, times)
        is_certain = trust == Trust.CONFIRMED
        gpus = num_gpus * Decimal(str(share))
        for day, first, last in days_in(max(start, since), min(end, until), zone):
            parts = list(rates.during(type_id, first, last))
            cost = total(rate * seconds for rate, seconds in parts if rate) * gpus / HOUR
            planned = cost * (planned_end - planned_start) / (until - since)
            unpriced = float(gpus) * sum(seconds for rate, seconds in parts if rate is None) / HOUR
            amounts = (to_fine(planned), to_fine(cost), unpriced)
            priced = gpus * sum(seconds for rate, seconds in parts if rate is not None) / HOUR
            yield DailyCost(day, *group, is_certain, *amounts, priced_hours=to_fine(priced))


def rented_costs(
    start: Instant, end: Instant, zone: tzinfo, now: datetime, *, is_amortized: bool = False
) -> Iterator[DailyCost]:
    """The cost of rented runs. One under a commitment costs nothing, or its share of that if amortized."""
    kinds = [kind for kind in ChargeKind if not (is_amortized and kind == ChargeKind.COVER)]
    for estimate in estimates_of(runs_between(to_datetime(start), to_datetime(end)), now):
        run = estimate.run
        offer = estimate.tariff.offers[0]
        purchase = COMMITTED if offer.is_prepaid else run.pool.purchase
        payer = (run.team_id, run.owner_id, run.project)
        group = (*payer, run.job.kind, str(run.pool.site.provider), run.pool.gpu_type.name, purchase)
        until = max((charge.end for charge in estimate.actual), default=estimate.end)
        for day, first, last in days_in(max(start, estimate.start), min(end, until), zone):
            part = estimate.within(first, last)
            amounts = (own_total(part.planned, kinds), own_total(part.actual, kinds))
            surcharge = own_total(part.actual, [ChargeKind.GPU]) * offer.surcharge
            yield DailyCost(day, *group, run.is_certain, *amounts, surcharge=surcharge)
    yield from _abandoned_copies(start, end, zone)


def _abandoned_copies(start: Instant, end: Instant, zone: tzinfo) -> Iterator[DailyCost]:
    """The copying for rented runs that were cancelled before they began."""
    runs = Run.objects.filter(
        starts_at=F("ends_at"), state=RunState.CANCELLED, copied_gb__gt=0, tariff__isnull=False
    )
    runs = runs.filter(ends_at__gte=to_datetime(start), ends_at__lt=to_datetime(end)).order_by()
    for run in runs.select_related("job", "pool__site__provider", "pool__gpu_type"):
        payer, pool = (run.team_id, run.owner_id, run.project), run.pool
        group = (*payer, run.job.kind, str(pool.site.provider), pool.gpu_type.name, pool.purchase)
        yield DailyCost(
            day_of(instant(run.ends_at), zone), *group, run.is_certain, run.copy_cost, run.copy_cost
        )
