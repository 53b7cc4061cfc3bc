"""Where one job would fit among others: for urgent jobs, previews and explanations."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from planner.engine import Job, Pool, Scenario, SlotPlacement, copy_cost, earliest_start, shape, why_not
from planner.scheduling.scenario_pools import UNLIMITED, Counts

Amounts = NDArray[np.float64]


@dataclass(frozen=True)
class Option:
    """An unbroken run, in slots. `finish` may lie past the horizon; `cost` covers all of it."""

    pool: Pool
    num_gpus: int
    start: int
    finish: int
    cost: float


@dataclass(frozen=True)
class Shortfall:
    pool: Pool
    slot: int
    needed: int
    free: int


class Room:
    """The GPUs that some placements leave free."""

    def __init__(self, scenario: Scenario, placements: Iterable[SlotPlacement] = ()) -> None:
        self.scenario = scenario
        self.free = {
            pool.id: np.array([UNLIMITED if gpus is None else gpus for gpus in pool.gpus], dtype=np.int64)
            for pool in scenario.pools
        }
        for placement in placements:
            self.take(placement)

    def take(self, placement: SlotPlacement, times: int = 1) -> None:
        """With `times=-1` the GPUs are given back."""
        job, pool = self.scenario.job_by_id[placement.job], self.scenario.pool_by_id[placement.pool]
        for start, end in placement.runs:
            self.free[pool.id][start:end] -= times * shape(self.scenario, job, pool)[0]

    def pools_for(self, job: Job) -> list[Pool]:
        return [pool for pool in self.scenario.pools if not why_not(job, pool)]

    def free_from(self, job: Job, pool: Pool) -> int:
        """For a block of inference: the first slot from which the pool can serve it to its end."""
        full = np.flatnonzero(
            self.free[pool.id][job.release : job.deadline] < shape(self.scenario, job, pool)[0]
        )
        first = job.release + (int(full[-1]) + 1 if len(full) else 0)
        if pool.can_start is None or pool.purchase == "own":
            return first
        return next(
            (slot for slot in range(first, self.scenario.slots) if pool.can_start[slot]), self.scenario.slots
        )

    def allowed_starts(self, job: Job, pool: Pool) -> Counts:
        """The slots in which the job may start there, free or not."""
        starts = np.arange(earliest_start(self.scenario, job, pool), self.scenario.slots, dtype=np.int64)
        exact = job.release if job.throughput is not None else job.start_at
        if exact is not None:
            starts = starts[starts == exact]
        if job.only_in is not None:
            ends = starts + shape(self.scenario, job, pool)[1]
            inside = np.zeros(len(starts), dtype=np.bool_)
            for opens, closes in job.only_in:
                inside |= (starts >= opens) & (ends <= closes)
            starts = starts[inside]
        if pool.can_start is not None and not (job.throughput is not None and pool.purchase == "own"):
            starts = starts[np.array(pool.can_start, dtype=np.bool_)[starts]]
        return starts

    def sums(self, per_slot: NDArray[np.generic], starts: Counts, length: int) -> Amounts:
        """For each start, the sum of `per_slot` over the run, as far as the horizon goes."""
        before = np.concatenate(([0.0], np.cumsum(per_slot, dtype=np.float64)))
        sums: Amounts = before[np.minimum(starts + length, self.scenario.slots)] - before[starts]
        return sums

    def fits(self, job: Job, pool: Pool) -> tuple[Counts, Amounts]:
        """The starts with room for the whole run and within the job's cost limit, and what each costs."""
        gpus, length = shape(self.scenario, job, pool)
        starts = self.allowed_starts(job, pool)
        starts = starts[self.sums(self.free[pool.id] < gpus, starts, length) == 0]
        tail = np.maximum(0, starts + length - self.scenario.slots)
        prices = self.sums(np.array(pool.price), starts, length) + tail * pool.price[-1]
        billed_gpus = -(-gpus // pool.instance_gpus) * pool.instance_gpus
        costs = prices * billed_gpus * self.scenario.slot_hours * (1 + pool.surcharge)
        costs += copy_cost(self.scenario, job, pool)
        affordable = costs <= (np.inf if job.cost_ceiling is None else job.cost_ceiling + 1e-6)
        return starts[affordable], costs[affordable]

    def behind(self, job: Job, pool: Pool, starts: Counts) -> Amounts:
        """The value of the job's own work that each start leaves undone at its target and at the horizon."""
        per_slot = job.gpus * pool.speed * self.scenario.slot_hours
        marks = [mark for mark in (job.target, self.scenario.slots) if mark is not None]
        undone = np.sum(
            [np.maximum(0.0, job.work - per_slot * np.maximum(0, mark - starts)) for mark in marks], axis=0
        )
        return np.asarray(undone * job.value, dtype=np.float64)

    def priced(self, job: Job, pool: Pool) -> tuple[Counts, Counts, Amounts]:
        """The starts that have room, each with its late slots and its cost as the optimizer counts it."""
        starts, costs = self.fits(job, pool)
        costs = costs + self.behind(job, pool, starts)
        if promise := job.promised:
            costs += promise.move_cost * ((starts != promise.start) | (pool.id != promise.pool))
        late = np.maximum(0, starts + shape(self.scenario, job, pool)[1] - last_slot(job))
        return starts, late, costs.round(6)

    def option(self, job: Job, pool: Pool, start: int, cost: float) -> Option:
        gpus, length = shape(self.scenario, job, pool)
        return Option(pool, gpus, int(start), int(start) + length, float(cost))

    def first_options(self, job: Job) -> Iterator[Option]:
        """The earliest run on each pool that has one."""
        for pool in self.pools_for(job):
            starts, costs = self.fits(job, pool)
            if len(starts):
                yield self.option(job, pool, starts[0], costs[0])

    def cheapest_option(self, job: Job, finish_by: int) -> Option | None:
        options = []
        for pool in self.pools_for(job):
            starts, costs = self.fits(job, pool)
            in_time = starts + shape(self.scenario, job, pool)[1] <= finish_by
            if in_time.any():
                best = costs[in_time].round(6).argmin()
                options.append(self.option(job, pool, starts[in_time][best], costs[in_time][best]))
        return min(options, key=lambda option: (option.cost, option.finish), default=None)

    def least_shortfall(
        self, job: Job, pools: Iterable[Pool], finish_by: int, before: int
    ) -> Shortfall | None:
        """The tightest slot of the run that comes closest to fitting. None if no run is possible in time."""
        found = []
        for pool in pools:
            gpus, length = shape(self.scenario, job, pool)
            if earliest_start(self.scenario, job, pool) >= min(before, finish_by - length + 1):
                continue
            starts, length_inside = self.allowed_starts(job, pool), min(length, self.scenario.slots)
            starts = starts[(starts + length <= finish_by) & (starts < before)]
            if len(starts):
                free = np.concatenate((self.free[pool.id], np.full(length_inside, UNLIMITED)))
                windows = free[starts[:, None] + np.arange(length_inside)]
                best = windows.min(axis=1).argmax()
                slot = int(starts[best] + windows[best].argmin())
                found.append(Shortfall(pool, slot, gpus, max(0, int(free[slot]))))
        return min(found, key=lambda short: short.needed - short.free, default=None)


def firm_room(scenario: Scenario, placements: Iterable[SlotPlacement]) -> Room:
    """What is left by the work that nothing displaces: started jobs, online inference and planners' pins."""
    jobs = scenario.job_by_id
    return Room(
        scenario,
        (
            placement
            for placement in placements
            if (job := jobs[placement.job]).pinned or job.throughput is not None or job.start_at is not None
        ),
    )


def last_slot(job: Job) -> int:
    """The slot by which the job should be done."""
    return next((slot for slot in (job.deadline, job.due) if slot is not None), UNLIMITED)
