"""Checks all work with a deadline against the capacity until then, however far past the horizon that is.

The jobs are laid out without pauses, the earliest deadline first: on own GPUs, or else rented.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from core.money import ZERO, total
from core.slots import DAY, HOUR, SLOT, Instant, round_up
from fleet.snapshot import PoolSnapshot
from planner.scheduling import durations
from planner.scheduling.caps import Cap, caps_of
from planner.scheduling.dependencies import awaited, followers_by_job, predecessors_first
from planner.scheduling.eligibility import needs_of, sizes_on, suits
from planner.scheduling.horizon import Horizon
from planner.scheduling.in_service import gpus_up
from planner.scheduling.opportunity import cheapest_rent
from planner.scheduling.scenario_pools import Counts, load_of
from planner.scheduling.snapshot import JobSnapshot, Placements, RunSnapshot, Snapshot
from planner.scheduling.teams import MonthlyBudgets

# Time is counted in slots up to 90 days, and in longer steps beyond.
MOST_STEPS = 90 * DAY // SLOT
FARTHEST = 5 * 366 * DAY

Timeline = NDArray[np.float64]  # What is free in each step.


class Shortfall(NamedTuple):
    """A job for which own GPUs have no room in time. `rent` is None if no rented pool could do it in time."""

    work: float
    rent: Decimal | None
    is_late: bool


@dataclass
class _Booking:
    start: int
    length: int
    demands: list[tuple[Timeline, float]] = field(default_factory=list)

    def take(self, times: int = 1) -> None:
        for free, amount in self.demands:
            free[self.start : self.start + self.length] -= times * amount

    def find(self, first: int, end: int, *, latest: bool = False) -> int:
        """The earliest or latest start from `first` on with room until it ends by `end`. -1 if none."""
        if end - first < self.length:
            return -1
        if not self.demands:
            return end - self.length if latest else first
        has_room = np.logical_and.reduce([free[:end] >= amount - 1e-9 for free, amount in self.demands])
        steps, needed = has_room.tobytes(), b"\1" * self.length
        return int(steps.rfind(needed, first) if latest else steps.find(needed, first))


class Outlook:
    """`planned` holds placements that count as they are. All other jobs are laid out afresh."""

    def __init__(self, snapshot: Snapshot, planned: Placements | None = None) -> None:
        self.snapshot, self.planned = snapshot, planned or {}
        self.waiting = {job.id: job for job in snapshot.jobs.values() if job.is_waiting and job.num_gpus}
        due = sorted(
            (job for job in self.waiting.values() if job.deadline), key=lambda job: (job.deadline, job.id)
        )
        self.start = round_up(snapshot.now)
        span = min(max([DAY, *((job.deadline or 0) - self.start for job in due)]), FARTHEST)
        self.step = SLOT * math.ceil(span / SLOT / MOST_STEPS)
        self.steps = span // self.step
        self.horizon = Horizon(self.start, (self.start + self.steps * self.step,))
        self.shortfalls: dict[int, Shortfall] = {}
        self._order = list(predecessors_first(due, self.waiting))
        self._ends = {
            run.job_id: run.end for run in sorted(snapshot.runs, key=lambda run: run.start) if run.is_open
        }
        self._on_own: dict[int, _Booking] = {}
        self._timelines: dict[int | Cap, Timeline] = {}
        self._pools: dict[object, list[PoolSnapshot]] = {}
        self._spent = defaultdict[object, Decimal](Decimal)
        self._runs = [run for run in snapshot.runs if run.is_open]
        unplanned = [job for job in self._order if not self._count_as_planned(job)]
        for job in unplanned:
            self._lay_out(job)

    def early_finishes(self, before: Instant) -> dict[int, Instant]:
        """When the jobs that must start `before` then have to finish, so that all the others still fit."""
        finishes, followers, starts = {}, followers_by_job(self.snapshot.jobs), dict[int, int]()
        for job_id, booking in sorted(self._on_own.items(), key=lambda each: -each[1].start - each[1].length):
            deadline = self._last_step(self.waiting[job_id])
            end = min([deadline, *(starts[each] for each in followers[job_id] if each in starts)])
            booking.take(-1)
            starts[job_id] = booking.start = max(booking.start, booking.find(booking.start, end, latest=True))
            booking.take()
            if self._time_of(booking.start) < before and booking.start + booking.length < deadline:
                finishes[job_id] = self._time_of(booking.start + booking.length)
        return finishes

    def _count_as_planned(self, job: JobSnapshot) -> bool:
        placement = self.planned.get(job.id)
        if not (placement and placement.finish and placement.pool_id in self.snapshot.fleet.pools):
            return False
        self._runs += durations.runs_for(placement, job, self.snapshot.runs_of(job.id), self.snapshot)
        self._ends[job.id] = placement.finish
        for key in self._money_for(job):
            self._spent[key] += placement.cost
        return True

    def _lay_out(self, job: JobSnapshot) -> None:
        earlier = (self._ends.get(each, 0) for each in awaited(job, self.snapshot.jobs))
        ready = max([self.start, job.release, job.pinned_start or 0, *earlier])
        own = (each for _, each in self._bookings(job, ready, is_own=True))
        # The smallest size wastes least.
        booking = min(own, key=lambda each: (each.demands[-1][1], each.start + each.length), default=None)
        if booking:
            self._on_own[job.id] = booking
        else:
            booking = self._rent(job, ready)
        if booking:
            booking.take()
        self._ends[job.id] = (
            self._time_of(booking.start + booking.length) if booking else job.deadline or ready
        )

    def _rent(self, job: JobSnapshot, ready: Instant) -> _Booking | None:
        """Records its shortfall, with the rent that it would need even if it may not be rented."""
        rent, booking = next(self._rentals(job, ready), (None, None))
        money = self._money_for(job)
        is_affordable = rent is not None and all(
            self._spent[key] + rent <= most for key, most in money.items()
        )
        is_late = job.own_only or not is_affordable
        work = durations.work_left(job, self.snapshot.runs_of(job.id))
        self.shortfalls[job.id] = Shortfall(work, rent, is_late and job.deadline is not None)
        for key in () if is_late else money:
            self._spent[key] += rent or ZERO
        return None if is_late else booking

    def _rentals(self, job: JobSnapshot, ready: Instant) -> Iterator[tuple[Decimal, _Booking]]:
        for (pool, size), booking in self._bookings(replace(job, own_only=False), ready, is_own=False):
            start, end = self._time_of(booking.start), self._time_of(booking.start + booking.length)
            if tariff := pool.tariff(start, end):
                yield tariff.cost(size, start, end), booking

    def _bookings(
        self, job: JobSnapshot, ready: Instant, *, is_own: bool
    ) -> Iterator[tuple[tuple[PoolSnapshot, int], _Booking]]:
        """Its earliest run in time on each pool and at each size. The cheapest pool comes first."""
        snapshot, runs = self.snapshot, self.snapshot.runs_of(job.id)
        if (key := (needs_of(job), is_own)) not in self._pools:
            pools = (pool for pool in snapshot.fleet.pools.values() if pool.is_own == is_own)
            suitable = (pool for pool in pools if suits(job, pool, snapshot.now))
            self._pools[key] = sorted(suitable, key=lambda pool: cheapest_rent([pool], self.start))
        for pool in self._pools[key]:
            first = math.ceil(
                (ready + durations.notice_seconds(job, runs, pool, snapshot.fleet) - self.start) / self.step
            )
            for size in sizes_on(job, pool, snapshot.now):
                seconds = durations.work_left(job.at_size(size), runs) / size / pool.speed * HOUR
                booking = _Booking(0, max(1, math.ceil(seconds / self.step - durations.ROUNDING)))
                booking.demands = [(self._free(cap), cap.share_of(size)) for cap in caps_of(job)]
                if is_own or pool.largest_size(snapshot.now) is not None:
                    booking.demands.append((self._free(pool.id), size * ((is_own and job.gpu_share) or 1)))
                if (start := booking.find(first, self._last_step(job))) >= 0:
                    booking.start = start
                    yield (pool, size), booking

    def _free(self, resource: int | Cap) -> Timeline:
        """Of a pool, by its id, or of a limit on what runs at once."""
        if resource not in self._timelines:
            free = self._free_of_cap(resource) if isinstance(resource, Cap) else self._free_of_pool(resource)
            self._timelines[resource] = free.reshape(self.steps, -1).min(axis=1).astype(np.float64)
        return self._timelines[resource]

    def _free_of_cap(self, cap: Cap) -> Counts:
        jobs = self.snapshot.jobs
        runs = (run for run in self._runs if run.job_id in jobs and cap in caps_of(jobs[run.job_id]))
        return cap.most - load_of(
            [replace(run, num_gpus=cap.share_of(run.num_gpus)) for run in runs], self.horizon
        )

    def _free_of_pool(self, pool_id: int) -> Counts:
        pool, horizon = self.snapshot.fleet.pools[pool_id], self.horizon
        size = gpus_up(pool, horizon) if pool.is_own else pool.largest_size(self.snapshot.now) or 0
        serving = [run for run in self._serving if run.pool_id == pool_id]
        one_day = load_of(serving, Horizon(self.start, (self.start + DAY,)))
        served = {run.job_id for run in serving}
        runs = [
            run for run in self._runs if run.pool_id == pool_id and run.job_id not in served and not run.slice
        ]
        return size - load_of(runs, horizon) - np.resize(one_day, horizon.slots)

    @cached_property
    def _serving(self) -> list[RunSnapshot]:
        """The runs of the online inference that goes on past the next day, which repeat daily."""
        snapshot = self.snapshot
        blocks = [job for job in snapshot.jobs.values() if job.throughput is not None and job.is_open]
        lasting = {job.parent_id for job in blocks if (job.deadline or 0) > self.start + DAY}
        runs = []
        for job in (job for job in blocks if job.parent_id in lasting):
            placement = snapshot.placement_of(job)
            runs += durations.future_runs(placement, snapshot) if placement else snapshot.open_runs_of(job.id)
        return runs

    def _money_for(self, job: JobSnapshot) -> dict[object, Decimal]:
        """Each limit on its rent, with all that it allows until the job's deadline."""
        snapshot, deadline = self.snapshot, job.deadline or self.horizon.end
        money: dict[object, Decimal] = {}
        if job.cost_ceiling is not None:
            money[job.id] = job.cost_ceiling - durations.spent(snapshot.runs_of(job.id))
        if (daily := snapshot.rules.daily_rent_budget) is not None:
            money["daily"] = daily * math.ceil((deadline - self.start) / DAY)
        for payer, months in self._budgets.left_for(job).items():
            last = max(months, key=lambda month: month.end)
            later = last.limit * max(0, math.ceil((deadline - last.end) / (30 * DAY)))
            money[payer] = later + total(
                max(ZERO, left) for month, left in months.items() if month.start < deadline
            )
        return money

    @cached_property
    def _budgets(self) -> MonthlyBudgets:
        return MonthlyBudgets(self.snapshot)

    def _last_step(self, job: JobSnapshot) -> int:
        return (
            self.steps if job.deadline is None else min(self.steps, (job.deadline - self.start) // self.step)
        )

    def _time_of(self, step: int) -> Instant:
        return self.start + step * self.step


def due_after(snapshot: Snapshot, end: Instant) -> list[JobSnapshot]:
    return [
        job for job in snapshot.jobs.values() if job.is_waiting and job.num_gpus and (job.deadline or 0) > end
    ]
