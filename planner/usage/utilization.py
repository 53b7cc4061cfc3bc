"""Allocated and used GPU hours, and what the idle ones cost."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from django.db.models import Max, Min, Q, QuerySet, Sum

from core.models import Team, User
from core.money import to_cents, to_fine
from core.queries import before
from core.slots import DAY, HOUR, Instant, instant, to_datetime
from fleet.metrics.readings import TICK
from fleet.models import Pool
from fleet.tariff import Tariff
from planner.models import Job, Rental, Run, UseDay
from planner.runs.estimates import HAS_RUN, runs_between
from planner.usage.prices import IdlePrices

MONTH_HOURS = 730
USUAL_DAYS = 7
SUMS = {
    "measured": Sum("measured_hours"),
    "used": Sum("used_hours"),
    "compute": Max("peak_compute"),
    "memory": Max("peak_memory_gb"),
    "working": Max("peak_working"),
}


@dataclass
class UseTotals:
    """In GPU hours. What is not measured is None, never zero, and nothing is extrapolated to it."""

    name: str = ""
    id: int | None = None
    allocated_hours: float = 0
    measured_hours: float = 0
    busy_hours: float = 0
    unpriced_hours: float = 0
    cost: Decimal | None = None
    peak_compute: float | None = None
    peak_memory_gb: float | None = None
    peak_working: float | None = None

    @classmethod
    def of(cls, allocated: float, sums: Mapping[str, Any] | None, price: Decimal | None) -> "UseTotals":
        if sums is None:
            return cls(allocated_hours=allocated)
        idle = max(0, sums["measured"] - sums["used"])
        return cls(
            # A reading stands for its whole tick, which may reach past now.
            allocated_hours=max(allocated, sums["measured"]),
            measured_hours=sums["measured"],
            busy_hours=sums["used"],
            unpriced_hours=idle if price is None else 0,
            cost=None if price is None else to_fine(price * Decimal(f"{idle:.4f}")),
            peak_compute=sums["compute"],
            peak_memory_gb=sums["memory"],
            peak_working=sums["working"],
        )

    def add(self, other: "UseTotals") -> None:
        self.allocated_hours += other.allocated_hours
        if not other.measured_hours:
            return
        self.measured_hours += other.measured_hours
        self.busy_hours += other.busy_hours
        self.unpriced_hours += other.unpriced_hours
        if other.cost is not None:
            self.cost = (self.cost or 0) + other.cost
        for name in ("peak_compute", "peak_memory_gb", "peak_working"):
            if (peak := getattr(other, name)) is not None:
                setattr(self, name, max(peak, getattr(self, name) or 0))

    @property
    def coverage(self) -> float:
        return self.measured_hours / self.allocated_hours if self.allocated_hours else 0

    @property
    def used_hours(self) -> float | None:
        return self.busy_hours if self.measured_hours else None

    @property
    def used_share(self) -> float | None:
        return self.busy_hours / self.measured_hours if self.measured_hours else None

    @property
    def idle_hours(self) -> float | None:
        return max(0, self.measured_hours - self.busy_hours) if self.measured_hours else None

    @property
    def idle_cost(self) -> Decimal | None:
        return None if self.cost is None else to_cents(self.cost)


class RunUse(NamedTuple):
    run: Any
    gpus: float
    totals: UseTotals
    price: Decimal | None


@dataclass
class UseSummary:
    since: datetime
    until: datetime
    currency: str
    total: UseTotals = field(default_factory=lambda: UseTotals("All"))
    idle_rent: Decimal | None = None
    monthly_idle_cost: Decimal | None = None
    pools: list[UseTotals] = field(default_factory=list)
    teams: list[UseTotals] = field(default_factory=list)
    jobs: list[UseTotals] = field(default_factory=list)
    outside_runs: list[UseTotals] = field(default_factory=list)


def period_start(days: int, now: datetime) -> Instant:
    """Measurements are kept by UTC day, so a period begins with one."""
    return (instant(now) // DAY - days) * DAY


def uses_of(runs: QuerySet[Run], prices: IdlePrices, since: Instant, now: datetime) -> Iterator[RunUse]:
    runs = runs.filter(HAS_RUN, before("starts_at", now)).order_by()
    days = UseDay.objects.filter(run__in=runs, day__range=(since // DAY, (instant(now) - 1) // DAY))
    sums = {row["run"]: row for row in days.values("run").annotate(**SUMS)}
    columns = ["pk", "job", "job__name", "job__group", "job__group__name", "team", "pool", "pool__gpu_type"]
    columns += ["num_gpus", "gpu_share", "tariff", "starts_at", "ends_at"]
    run: Any
    for run in runs.values_list(*columns, named=True):
        start, end = max(since, instant(run.starts_at)), instant(min(now, run.ends_at))
        tariff = Tariff.from_json(run.tariff)
        measured = sums.get(run.pk)
        # A rented machine is paid for whole.
        gpus = tariff.offers[0].billed_gpus(run.num_gpus) if tariff else run.num_gpus * run.gpu_share
        price = prices.of_run(tariff, run.pool__gpu_type, start, end) if measured else None
        yield RunUse(run, gpus, UseTotals.of(gpus * (end - start) / HOUR, measured, price), price)


def runs_with_members(jobs: Collection[Job]) -> QuerySet[Run]:
    with_members = Job.objects.filter(Q(pk__in=[job.pk for job in jobs]) | Q(group__in=jobs))
    return Run.objects.filter(job__in=with_members)


def use_of_job(job: Job, now: datetime) -> UseTotals:
    """The job's use, with that of the members of its sweep or inference profile."""
    total = UseTotals(job.name, job.pk)
    for each in uses_of(runs_with_members([job]), IdlePrices(), 0, now):
        total.add(each.totals)
    return total


def visible_days(user: User) -> QuerySet[UseDay]:
    is_theirs = Q(run__team__in=user.team_ids) | Q(rental__team__in=user.team_ids)
    return UseDay.objects.all() if user.sees_all_teams else UseDay.objects.filter(is_theirs)


def use_since(user: User, since: Instant, now: datetime) -> UseSummary:
    prices = IdlePrices()
    rented = UseTotals()
    runs = runs_between(to_datetime(since), now)
    use = UseSummary(to_datetime(since), now, prices.currency)
    pools, teams, jobs = (defaultdict[int, UseTotals](UseTotals) for _ in range(3))
    runs = runs if user.sees_all_teams else runs.filter(team__in=user.team_ids)
    for run, _, totals, _ in uses_of(runs, prices, since, now):
        job = jobs[run.job__group or run.job]
        job.name = run.job__group__name or run.job__name
        for each in (use.total, pools[run.pool], teams[run.team], job):
            each.add(totals)
        if run.tariff:
            rented.add(totals)
    for pool in Pool.objects.filter(pk__in=pools).select_related("site", "gpu_type"):
        pools[pool.pk].name = str(pool)
    for pk, name in Team.objects.filter(pk__in=teams).values_list("pk", "name"):
        teams[pk].name = name
    use.pools, use.teams, use.jobs = map(_costliest_first, (pools, teams, jobs))
    days = visible_days(user).filter(day__gte=since // DAY)
    use.outside_runs = list(_outside_runs(days.filter(run=None), prices, now))
    use.idle_rent = rented.idle_cost
    use.monthly_idle_cost = _monthly(use.total.cost, days.exclude(run=None))
    return use


def _costliest_first(by_id: dict[int, UseTotals]) -> list[UseTotals]:
    for pk, totals in by_id.items():
        totals.id = pk
    return sorted(
        by_id.values(), key=lambda each: (-(each.cost or 0), -(each.idle_hours or 0), -each.allocated_hours)
    )


def _monthly(cost: Decimal | None, days: QuerySet[UseDay]) -> Decimal | None:
    """The cost projected to a month from the measured period. None if that is under an hour."""
    span = days.aggregate(first=Min("first_tick"), last=Max("last_tick"))
    if cost is None or (seconds := (span["last"] + 1 - span["first"]) * TICK) < HOUR:
        return None
    return to_cents(cost * MONTH_HOURS * HOUR / seconds)


def _outside_runs(days: QuerySet[UseDay], prices: IdlePrices, now: datetime) -> Iterator[UseTotals]:
    rows: list[Any] = list(days.values("rental", "pool").annotate(**SUMS).order_by())
    pools = Pool.objects.select_related("site", "gpu_type").in_bulk({row["pool"] for row in rows} - {None})
    rentals = Rental.objects.in_bulk({row["rental"] for row in rows} - {None})
    for row in sorted(rows, key=lambda row: -row["measured"]):
        name, price = "Unknown hosts", None
        if rental := rentals.get(row["rental"]):
            name, price = f"Rented machine {rental}", prices.of_rental(rental, now)
        elif pool := pools.get(row["pool"]):
            name, price = str(pool), prices.own.get(pool.gpu_type_id)
        yield replace(UseTotals.of(0, row, price), name=name)
