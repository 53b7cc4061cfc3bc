"""A period's figures: what ran so far and what is planned, cut at the period's ends."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

from core.money import ZERO
from core.slots import FOREVER, HOUR, SLOT, SLOT_HOURS, Instant, day_of
from fleet.choices import Purchase
from fleet.snapshot import Fleet
from planner.engine import quota_plan
from planner.scheduling import durations, lateness
from planner.scheduling.horizon import Horizon
from planner.scheduling.in_service import gpus_working
from planner.scheduling.placements import to_placements
from planner.scheduling.scenario_builder import PlanningProblem, build_problem
from planner.scheduling.snapshot import JobSnapshot, Placements, RunSnapshot, Snapshot
from planner.states import JobState, Kind, RunState, Trust

GIVEN_UP = (JobState.CANCELLED, JobState.FAILED, JobState.UNKNOWN, JobState.HELD)


@dataclass(frozen=True)
class Figures:
    important_on_time: int
    important_due: int
    own_busy: float | None
    rent_on_demand: Decimal
    rent_spot: Decimal
    copying: Decimal
    experiments_done: int
    experiments: int
    work_done: float
    undone_value: Decimal

    @property
    def spend(self) -> Decimal:
        return self.rent_on_demand + self.rent_spot + self.copying

    @property
    def total_cost(self) -> Decimal:
        return self.spend + self.undone_value


@dataclass(frozen=True)
class Period:
    """`runs` has the real runs of `jobs` and, with id 0, the planned ones."""

    start: Instant
    end: Instant
    fleet: Fleet
    jobs: Mapping[int, JobSnapshot]
    runs: tuple[RunSnapshot, ...]
    # Of a finished period, in place of what the fleet says now.
    recorded_gpu_hours: float | None = None
    recorded_speed: float | None = None

    @cached_property
    def horizon(self) -> Horizon:
        return Horizon(self.start, (self.end,))

    @cached_property
    def runs_by_job(self) -> defaultdict[int, list[RunSnapshot]]:
        by_job = defaultdict(list)
        for run in sorted(self.runs, key=lambda run: run.start):
            if run.end > run.start or run.completes:
                by_job[run.job_id].append(run)
        return by_job

    @cached_property
    def runs_inside(self) -> list[RunSnapshot]:
        """With those that were given up while their data was being copied."""
        start, end = self.start, self.end
        return [run for run in self.runs if run.gpu_hours(start, end) or run.copying(start, end)]

    @cached_property
    def own_gpu_hours(self) -> float:
        if self.recorded_gpu_hours is not None:
            return self.recorded_gpu_hours
        return sum(self.own_capacity()) * SLOT_HOURS

    @cached_property
    def top_speed(self) -> float:
        return self.recorded_speed or max((pool.speed for pool in self.fleet.pools.values()), default=1.0)

    def job_of(self, run: RunSnapshot) -> JobSnapshot:
        """The run's job, in the team that pays for the run."""
        job = self.jobs[run.job_id]
        return job if job.team_id == run.team_id else replace(job, team_id=run.team_id, team="")

    def finish_of(self, job: JobSnapshot) -> Instant | None:
        return next((run.end for run in self.runs_by_job[job.id] if run.completes), None)

    def is_on_time(self, job: JobSnapshot) -> bool:
        finish = self.finish_of(job)
        return finish is not None and not lateness.seconds_late(job, self.runs_by_job[job.id], finish)

    def wanted(self) -> list[JobSnapshot]:
        """The jobs that had work to do in the period."""
        released = (job for job in self.jobs.values() if job.release < self.end and job.state not in GIVEN_UP)
        return [job for job in released if (self.finish_of(job) or self.end) > self.start]

    def is_finished(self, job: JobSnapshot) -> bool:
        """Whether it was done by the period's end."""
        return (self.finish_of(job) or FOREVER) <= self.end

    def figures(self, counts: Callable[[JobSnapshot], bool] = lambda job: True) -> Figures:
        """For the jobs that `counts` accepts; how busy the own GPUs are is always about all."""
        jobs = filter(counts, self.jobs.values())
        runs = [run for run in self.runs_inside if counts(self.job_of(run))]
        working = [run for run in runs if self.jobs[run.job_id].throughput is None]
        wanted = list(filter(counts, self.wanted()))
        important = (job for job in jobs if job.priority <= 2 and job.state != JobState.CANCELLED)
        due = [job for job in important if job.deadline and self.start < job.deadline <= self.end]
        experiments = [job for job in wanted if job.kind == Kind.EXPERIMENT]
        return Figures(
            important_on_time=sum(self.is_on_time(job) for job in due),
            important_due=len(due),
            own_busy=self.own_busy,
            rent_on_demand=self._rent(runs, Purchase.ON_DEMAND),
            rent_spot=self._rent(runs, Purchase.SPOT),
            copying=sum((run.copying(self.start, self.end) for run in runs), ZERO),
            experiments_done=sum(map(self.is_finished, experiments)),
            experiments=len(experiments),
            work_done=sum(run.work_by(self.end) - run.work_by(self.start) for run in working),
            undone_value=Decimal(f"{sum(self._undone(job) * job.value for job in wanted):.6f}"),
        )

    def cost_of(self, run: RunSnapshot) -> Decimal:
        return run.cost_between(self.start, self.end)

    def own_capacity(self) -> list[int]:
        """Own GPUs in service, for each slot."""
        own = (pool for pool in self.fleet.pools.values() if pool.is_own)
        pools = [gpus_working(pool, self.runs, self.horizon) for pool in own]
        return [int(sum(column)) for column in zip(*pools, strict=True)] or [0] * self.horizon.slots

    def _rent(self, runs: list[RunSnapshot], purchase: str) -> Decimal:
        rented = (run for run in runs if self.fleet.pools[run.pool_id].purchase == purchase)
        return sum((run.rent(self.start, self.end) for run in rented), ZERO)

    @cached_property
    def own_busy(self) -> float | None:
        """A run that was reported to begin before its pool had racks counts only from when it had."""
        owned = self.own_gpu_hours
        since = {
            pool.id: max(self.start, min((rack.added for rack in pool.racks), default=self.start))
            for pool in self.fleet.pools.values()
        }
        held = sum(run.gpu_hours(since[run.pool_id], self.end) for run in self.runs_inside if not run.tariff)
        return min(1.0, held / owned) if owned else None

    def _undone(self, job: JobSnapshot) -> float:
        """Work that could have been done by the period's end, and was not. A later deadline excuses it."""
        if job.throughput is not None or (job.deadline or 0) > self.end:
            return 0.0
        runs = self.runs_by_job[job.id]
        reachable = job.num_gpus * self.top_speed * (self.end - self.start) / HOUR
        before, after = durations.work_left(job, runs, self.start), durations.work_left(job, runs, self.end)
        return max(0.0, min(before, reachable) - (before - after))


def period_of(snapshot: Snapshot, start: Instant, end: Instant) -> Period:
    """The snapshot must hold every job of the period, closed ones too."""
    runs = [run for run in (*snapshot.runs, *durations.planned_runs(snapshot)) if run.job_id in snapshot.jobs]
    return Period(start, end, snapshot.fleet, snapshot.jobs, tuple(runs))


def by_quota(period: Period, snapshot: Snapshot) -> Period:
    """The same jobs and outages under the quota rule, from the state in which the period began."""
    problem = rewound(period, snapshot)
    return replayed(period, problem, to_placements(problem, quota_plan(problem.scenario)))


def rewound(period: Period, snapshot: Snapshot) -> PlanningProblem:
    """The period as it was to be planned when it began, with all its jobs and outages known."""
    begun = (run for run in period.runs if run.prepare < period.start and run.end > run.start)
    kept = [replace(_as_at(run, period.start), id=number) for number, run in enumerate(begun, start=1)]
    jobs = {job.id: job for job in period.jobs.values() if job.release < period.end}
    then = replace(snapshot, now=period.start, jobs=jobs, runs=tuple(kept), placements={})
    then = replace(then, jobs={job.id: _job_as_at(job, period, then) for job in jobs.values()})
    days = (day_of(period.end, snapshot.zone) - day_of(period.start, snapshot.zone)).days
    return build_problem(then, Horizon.of_days(then, days + 1))


def replayed(period: Period, problem: PlanningProblem, placements: Placements) -> Period:
    """The period under another answer to its rewound problem."""
    played = replace(problem.snapshot, placements=placements)
    # Jobs that were given up count with what they used, and never as work left undone.
    jobs = {job.id: _changed(job, state=period.jobs[job.id].state) for job in played.jobs.values()}
    return replace(period_of(played, period.start, period.end), jobs=jobs)


def _changed(job: JobSnapshot, **values: Any) -> JobSnapshot:
    """Most jobs have these values already, and copying thousands of them is slow."""
    return job if values.items() <= vars(job).items() else replace(job, **values)


def _as_at(run: RunSnapshot, at: Instant) -> RunSnapshot:
    if run.end <= at:
        return replace(run, state=RunState.RETRYABLE, work_kept=run.work_by(run.end))
    return replace(run, state=RunState.RUNNING if run.start < at else RunState.PROVISIONING)


def _job_as_at(job: JobSnapshot, period: Period, then: Snapshot) -> JobSnapshot:
    runs = then.runs_of(job.id)
    job = _changed(job, urgent=False, pinned_pool_id=None, pinned_start=None)
    if job.state in GIVEN_UP:
        real = [run for run in period.runs_by_job[job.id] if run.trust != Trust.DISMISSED]
        used = sum(run.work_per_second * max(0, run.end - run.start - run.resume_seconds) for run in real)
        deadline = job.deadline if job.throughput is None else max((run.end for run in real), default=0)
        job = replace(job, work=used, deadline=deadline)
    is_over = any(run.completes and not run.is_open for run in runs)
    has_work = job.throughput is not None or durations.work_left(job, runs, then.now) > job.num_gpus / SLOT
    if then.open_runs_of(job.id):
        return _changed(job, state=JobState.RUNNING)
    return _changed(job, state=JobState.WAITING if has_work and not is_over else JobState.COMPLETED)


@dataclass(frozen=True)
class TeamFigures:
    """A period's figures for each team and kind, since readers see and filter by those."""

    own_busy: float | None
    parts: list[tuple[int, str, Figures]]

    @classmethod
    def of(cls, period: Period) -> Self:
        def figures(team_id: int, kind: str) -> Figures:
            return period.figures(lambda job: job.team_id == team_id and job.kind == kind)

        jobs = (*period.jobs.values(), *map(period.job_of, period.runs_inside))
        keys = sorted({(job.team_id, job.kind) for job in jobs})
        return cls(period.own_busy, [(*key, figures(*key)) for key in keys])

    def total(self, counts: Callable[[int, str], bool]) -> Figures:
        """For the teams and kinds that `counts` accepts; how busy the own GPUs are is always about all."""
        chosen = [figures for team_id, kind, figures in self.parts if counts(team_id, kind)]
        sums: dict[str, Any] = {"own_busy": self.own_busy}
        for field in fields(Figures):
            if field.name not in sums:
                zero = ZERO if field.type is Decimal else 0
                sums[field.name] = sum((getattr(figures, field.name) for figures in chosen), zero)
        return Figures(**sums)
