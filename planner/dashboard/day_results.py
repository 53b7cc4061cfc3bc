"""What the daily plan and the fleet map show of a day or a week, computed once for all viewers."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import date, datetime, tzinfo
from decimal import Decimal
from functools import cached_property
from hashlib import sha256
from typing import Any

import msgspec
from django.db.models import Min

from core.models import Team
from core.money import format_money
from core.prepared import prepared
from core.queries import before
from core.slots import FOREVER, Instant, day_of, instant, midnight, to_datetime
from planner.dashboard.charts.availability import unavailable_spans
from planner.dashboard.charts.layout import rack_layout, stack
from planner.dashboard.charts.prices import HourlyPrices, hourly_prices
from planner.models import FinishedPeriod, Job, Plan, Run
from planner.plans.snapshots import period_snapshot
from planner.scheduling import lateness
from planner.scheduling.finished_periods import as_recorded, recorded_baseline
from planner.scheduling.in_service import gpus_working
from planner.scheduling.kpis import Period, TeamFigures, by_quota, period_of
from planner.scheduling.rent import rent_under
from planner.scheduling.snapshot import JobSnapshot, RunSnapshot, Snapshot, size_in_words
from planner.states import RunState, Trust

FINISHED = "finished"
RESULTS = ("schedule", "summary", "racks")


class PoolRow(msgspec.Struct):
    id: int
    slug: str
    name: str
    site: str
    site_name: str
    gpu_type: str
    purchase: str
    capacity: list[int]  # own GPUs in service, by slot
    unavailable: list[dict[str, Any]]


class RunRow(msgspec.Struct, array_like=True, gc=False):
    """A real or planned run. `gpu_hours` and `cost` are those inside the period."""

    job_id: int
    group_id: int | None
    name: str
    kind: str
    team_id: int  # who pays for the run
    job_team_id: int  # who has the job, and may see its whole rent
    pool_id: int
    start: Instant
    end: Instant
    num_gpus: int
    gpus_held: float
    size: str
    gpu_hours: float
    is_rented: bool
    cost: Decimal
    whole_rent: Decimal
    certainty: str
    notes: str
    floor: float  # the lower edge of its block in the schedule, in GPUs
    # Half of a day's bytes, and only the map and the CSV read them.
    packed_racks: msgspec.Raw
    packed_places: msgspec.Raw

    @property
    def racks(self) -> list[list[float]]:
        """Pairs of a rack's id and the GPUs held on it."""
        return list(msgspec.json.decode(self.packed_racks))

    @property
    def places(self) -> list[list[int]]:
        return list(msgspec.json.decode(self.packed_places))


class Schedule(msgspec.Struct):
    plan_id: int | None
    pools: dict[int, PoolRow]  # own ones first
    runs: list[RunRow]  # by start
    prices: HourlyPrices = {}


class WaitingRow(msgspec.Struct, array_like=True, gc=False):
    id: int
    name: str
    kind: str
    team_id: int
    is_late: bool


class Summary(msgspec.Struct):
    """About the whole days of the period that have a past or a plan."""

    start: Instant
    end: Instant
    ours: TeamFigures
    quota: TeamFigures
    waiting: list[WaitingRow]


@dataclass(frozen=True)
class DaySource:
    """A day or a week under one plan. Each result is computed from the facts when it is first used."""

    first_day: date
    length: int
    start: Instant
    end: Instant
    now: datetime
    plan: Plan | None
    finished: FinishedPeriod | None = None

    @classmethod
    def of(cls, first_day: date, length: int, zone: tzinfo, now: datetime, plan: Plan | None) -> "DaySource":
        """A finished period keeps the bounds that it had in the time zone of then."""
        start, end = midnight(first_day, zone), midnight(first_day, zone, length)
        records = prepared(FinishedPeriod).filter(first_day=first_day, days=length).defer("packed")
        if finished := records.first() if end <= instant(now) else None:
            start, end = instant(finished.starts_at), instant(finished.ends_at)
        return cls(first_day, length, start, end, now, plan, finished)

    def name_of(self, result: str) -> str:
        """By its bounds and not its date, since the time zone can change."""
        kind = "draft" if self.plan and self.plan.state == Plan.State.DRAFT else "open"
        return f"{FINISHED if self.finished else kind} {self.start}-{self.end} {result}"

    def results(self) -> dict[str, object]:
        return {self.name_of(name): getattr(self, name) for name in RESULTS}

    def runs_version(self) -> str:
        """A finished period changes only when one of its runs is corrected, or moves to another team."""
        runs = prepared(Run).filter(before("starts_at", to_datetime(self.end)))
        runs = runs.filter(ends_at__gt=to_datetime(self.start)).order_by()
        rows = runs.values_list(
            "pk", "starts_at", "ends_at", "state", "trust", "cost", "pool", "num_gpus", "team", "job__team"
        )
        return sha256(msgspec.json.encode(sorted(rows))).hexdigest()

    @cached_property
    def snapshot(self) -> Snapshot:
        return period_snapshot(self.now, self.start, self.end, plan=self.plan)

    @cached_property
    def period(self) -> Period:
        return period_of(self.snapshot, self.start, self.end)

    @cached_property
    def schedule(self) -> Schedule:
        period, by_pool = self.period, defaultdict(list)
        for run in period.runs_inside:
            by_pool[run.pool_id].append(run)
        teams = dict(prepared(Team).values_list("pk", "name"))
        pools = {}
        runs: list[RunRow] = []
        for pool in sorted(period.fleet.pools.values(), key=lambda pool: not pool.is_own):
            capacity = gpus_working(pool, by_pool[pool.id], period.horizon)
            unavailable = unavailable_spans(pool, self.start, self.end, self.snapshot.zone, teams)
            if by_pool[pool.id] or capacity.any() or unavailable:
                pools[pool.id] = PoolRow(
                    id=pool.id,
                    slug=pool.slug,
                    name=pool.name,
                    site=pool.site.slug,
                    site_name=pool.site.name,
                    gpu_type=pool.gpu_type,
                    purchase=pool.purchase,
                    capacity=capacity.tolist(),
                    unavailable=unavailable,
                )
                runs += map(self._run_row, by_pool[pool.id], stack(by_pool[pool.id], period.horizon))
        runs.sort(key=lambda run: (run.start, run.job_id))
        if self.plan is None:
            return Schedule(None, pools, runs)
        prices = {} if self.finished else hourly_prices(self.plan, self.start, self.end)
        return Schedule(self.plan.pk, pools, runs, prices)

    @cached_property
    def summary(self) -> Summary | None:
        if (period := self._covered()) is None:
            return None
        if self.finished:
            quota = recorded_baseline(self.finished.record)
        else:
            quota = TeamFigures.of(by_quota(period, self.snapshot))
        return Summary(period.start, period.end, TeamFigures.of(period), quota, self._waiting(period))

    @cached_property
    def racks(self) -> dict[str, Any]:
        return rack_layout(self.period, self.snapshot, self.plan)

    def _covered(self) -> Period | None:
        if self.finished:
            return as_recorded(self.period, self.finished.record)
        zone = self.snapshot.zone
        if (first := first_day_with_jobs(zone)) is None or self.plan is None:
            return None
        start = max(self.start, midnight(first, zone))
        last = max(instant(self.plan.ends_at) - 1, self.snapshot.now)
        end = min(self.end, midnight(day_of(last, zone), zone, 1))
        if (start, end) == (self.start, self.end):
            return self.period
        return period_of(self.snapshot, start, end) if start < end else None

    def _waiting(self, period: Period) -> list[WaitingRow]:
        """The jobs that do not get to run in the period, or miss a deadline in it; the late ones first."""
        running = {run.job_id for run in period.runs_inside}
        late = {job.id for job in period.wanted() if lateness.is_late(job, self.snapshot)}

        def misses_deadline(job: JobSnapshot) -> bool:
            return job.id in late and (job.deadline or FOREVER) <= period.end

        jobs = [job for job in period.wanted() if job.id not in running or misses_deadline(job)]
        jobs = [job for job in jobs if job.throughput is None or (job.deadline or 0) > period.start]
        jobs.sort(key=lambda job: (not misses_deadline(job), job.priority, -job.work * job.value))
        return [WaitingRow(job.id, job.name, job.kind, job.team_id, job.id in late) for job in jobs]

    def _run_row(self, run: RunSnapshot, floor: float) -> RunRow:
        job = self.snapshot.jobs[run.job_id]
        return RunRow(
            job_id=job.id,
            group_id=job.parent_id,
            name=job.name,
            kind=job.kind,
            team_id=run.team_id,
            job_team_id=job.team_id,
            pool_id=run.pool_id,
            start=run.start,
            end=run.end,
            num_gpus=run.num_gpus,
            gpus_held=float(run.gpus_held),
            size=size_in_words(run),
            gpu_hours=run.gpu_hours(self.start, self.end),
            is_rented=run.tariff is not None,
            cost=self.period.cost_of(run),
            whole_rent=rent_under(job, self.snapshot.placement_of(job), self.snapshot),
            certainty=run.trust if run.id else "planned",
            notes=self._notes(run, job),
            floor=floor,
            packed_racks=_raw([(rack, gpus * run.gpu_share) for rack, gpus in run.racks]),
            # Its scheduler will choose the nodes of an outside job.
            packed_places=_raw(run.nodes or (() if job.is_external else run.placed)),
        )

    def _notes(self, run: RunSnapshot, job: JobSnapshot) -> str:
        notes = [str(Trust(run.trust).label) if run.id else "Planned"]
        if run.cost:
            notes.append(format_money(run.cost, self.snapshot.currency))
        if run.work_lost:
            notes.append("interrupted")
        elif run.state == RunState.UNKNOWN:
            notes.append("outcome not known")
        elif not run.completes:
            notes.append("stops unfinished")
        if lateness.is_late(job, self.snapshot):
            notes.append("late")
        return ", ".join(notes)


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def first_day_with_jobs(zone: tzinfo) -> date | None:
    first = Job.objects.aggregate(first=Min("submitted_at"))["first"]
    return day_of(instant(first), zone) if first else None
