"""Where one job would fit among others, and at what cost. Times are a scenario's slots."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from planner.engine import Job, Pool, Scenario, SlotPlacement, copy_cost, earliest_start, shape
from planner.engine.checker import Budget
from planner.engine.rules import TOLERANCE, billed_gpus, choices_for, costed_share, ideal_finish
from planner.scheduling.scenario_pools import UNLIMITED, Counts

Amounts = NDArray[np.float64]


class Candidate:
    """A job on a pool: an unbroken run of `length` slots on `gpus` GPUs, which may end past the horizon."""

    def __init__(self, scenario: Scenario, job: Job, pool: Pool, size: int | None = None) -> None:
        self.scenario = scenario
        self.job = job
        self.pool = pool
        self.size = size  # Only for a job with a choice of sizes.
        self.is_own = pool.purchase == "own"
        self.gpus, self.length = shape(scenario, job, pool, size)

    @classmethod
    def of(cls, scenario: Scenario, placed: SlotPlacement) -> Self:
        return cls(scenario, scenario.job_by_id[placed.job], scenario.pool_by_id[placed.pool], placed.gpus)

    def at(self, start: int) -> SlotPlacement:
        end = min(start + self.length, self.scenario.slots)
        return SlotPlacement(self.job.id, self.pool.id, ((start, end),), self.size)

    def starts(self, finish_by: int = UNLIMITED, before: int = UNLIMITED) -> Counts:
        """The slots in which the job may start there, whether GPUs are free or not."""
        job, pool = self.job, self.pool
        end = min(self.scenario.slots, before, finish_by - self.length + 1)
        if job.start_by is not None:
            end = min(end, job.start_by + 1)
        starts = np.arange(earliest_start(self.scenario, job, pool), end, dtype=np.int64)
        exact = job.release if job.throughput is not None else job.start_at
        if exact is not None:
            starts = starts[starts == exact]
        if job.only_in is not None:
            inside = np.zeros(len(starts), dtype=np.bool_)
            for opens, closes in job.only_in:
                inside |= (starts >= opens) & (starts + self.length <= closes)
            starts = starts[inside]
        if pool.can_start is not None and not (job.throughput is not None and self.is_own):
            starts = starts[np.array(pool.can_start, dtype=np.bool_)[starts]]
        return starts

    def sums(self, per_slot: NDArray[np.generic], starts: Counts) -> Amounts:
        """For each start, the sum of `per_slot` over the run, as far as the horizon goes."""
        return _sums(per_slot, starts, starts + self.length)

    def avoiding(self, is_blocked: NDArray[np.bool_], starts: Counts) -> Counts:
        """Those of `starts` whose run touches no blocked slot."""
        return starts[self.sums(is_blocked, starts) < 1]

    def _rent(self, starts: Counts, ends: Counts) -> Amounts:
        """From each start to its end. Past the horizon, the last slot's price holds."""
        scenario, pool = self.scenario, self.pool
        tails = np.maximum(0, ends - scenario.slots)
        prices = _sums(np.array(pool.price), starts, ends) + tails * pool.price[-1]
        return np.asarray(prices * billed_gpus(pool, self.gpus) * scenario.slot_hours * (1 + pool.surcharge))

    def costs(self, starts: Counts) -> Amounts:
        return self._rent(starts, starts + self.length) + copy_cost(self.scenario, self.job, self.pool)

    def spent_from(self, budget: Budget, starts: Counts) -> Amounts:
        """Rent in the budget's slots, and copying, which is paid at the start."""
        first, end = budget.first, budget.end
        copying = copy_cost(self.scenario, self.job, self.pool) * ((starts >= first) & (starts < end))
        rent = self._rent(starts.clip(first, end), (starts + self.length).clip(first, end))
        return np.asarray(rent + copying)

    def opportunity_costs(self, starts: Counts) -> Amounts:
        """What the own GPUs that each start takes are worth to jobs yet to arrive."""
        scenario, job, prices = self.scenario, self.job, self.pool.opportunity_price
        if prices is None or job.started:
            return np.zeros(len(starts))
        one_gpu = self.sums(np.array(prices), starts)
        if job.wait_price is not None:
            one_gpu += np.maximum(0, starts + self.length - scenario.slots) * prices[-1]
        share = job.opportunity_share * costed_share(scenario, job, self.pool, self.gpus)
        return one_gpu * self.gpus * scenario.slot_hours * share

    def waiting_costs(self, starts: Counts) -> Amounts:
        scenario, job = self.scenario, self.job
        if not job.wait_price or job.started:
            return np.zeros(len(starts))
        delays = np.maximum(0, starts + self.length - ideal_finish(scenario, job))
        return np.asarray(delays * scenario.slot_hours * job.wait_price)

    def objectives(self, starts: Counts) -> tuple[Counts, Amounts]:
        """For each start, its late slots and its cost as the optimizer counts it."""
        rent = self._rent(starts, starts + self.length) * costed_share(
            self.scenario, self.job, self.pool, self.gpus
        )
        costs = rent + copy_cost(self.scenario, self.job, self.pool)
        costs += self.opportunity_costs(starts) + self.waiting_costs(starts)
        if previous := self.job.promised:
            costs += previous.move_cost * ((starts != previous.start) | (self.pool.id != previous.pool))
        return np.maximum(0, starts + self.length - last_slot(self.job)), costs.round(6)


@dataclass(frozen=True)
class Shortfall:
    """`missing` is 0 or less if the pool has enough GPUs in that slot."""

    pool: Pool
    slot: int
    missing: int


class FreeCapacity:
    """The GPUs that some placements leave free, by pool and slot."""

    def __init__(self, scenario: Scenario, placements: Iterable[SlotPlacement] = ()) -> None:
        self.scenario = scenario
        self.free = {
            pool.id: np.array([UNLIMITED if gpus is None else gpus for gpus in pool.gpus], dtype=np.int64)
            for pool in scenario.pools
        }
        for placed in placements:
            self.take(placed)

    @classmethod
    def after_fixed_jobs(cls, scenario: Scenario, placements: Iterable[SlotPlacement]) -> Self:
        """Counts only the work that nothing displaces: started jobs, online inference and planners' pins."""
        capacity = cls(scenario)
        for placed in placements:
            job = scenario.job_by_id[placed.job]
            if job.started or job.throughput is not None or job.start_at is not None:
                capacity.take(placed)
        return capacity

    def take(self, placed: SlotPlacement, times: int = 1) -> None:
        """With `times=-1` the GPUs are given back."""
        gpus = Candidate.of(self.scenario, placed).gpus
        for start, end in placed.runs:
            self.free[placed.pool][start:end] -= times * gpus

    def starts(self, candidate: Candidate, finish_by: int = UNLIMITED, before: int = UNLIMITED) -> Counts:
        """The starts that have free GPUs for the whole run, and that keep to the job's cost limit."""
        is_full = self.free[candidate.pool.id] < candidate.gpus
        starts = candidate.avoiding(is_full, candidate.starts(finish_by, before))
        limit = candidate.job.cost_ceiling
        return starts if limit is None else starts[candidate.costs(starts) <= limit + TOLERANCE]

    def serves_from(self, block: Candidate) -> int:
        """The first slot from which the pool can serve a block of inference to its end."""
        job, pool, slots = block.job, block.pool, self.scenario.slots
        full = np.flatnonzero(self.free[pool.id][job.release : job.deadline] < block.gpus)
        first = job.release + (int(full[-1]) + 1 if len(full) else 0)
        if pool.can_start is None or block.is_own:
            return first
        return next((slot for slot in range(first, slots) if pool.can_start[slot]), slots)

    def least_shortfall(
        self, candidates: Iterable[Candidate], finish_by: int = UNLIMITED, before: int = UNLIMITED
    ) -> Shortfall | None:
        """The tightest slot of the run that comes closest to fitting. None if no run is possible in time."""
        found = []
        for candidate in candidates:
            if len(starts := candidate.starts(finish_by, before)):
                length = min(candidate.length, self.scenario.slots)
                free = np.concatenate((self.free[candidate.pool.id], np.full(length, UNLIMITED)))
                windows = free[starts[:, None] + np.arange(length)]
                best = windows.min(axis=1).argmax()
                slot = int(starts[best] + windows[best].argmin())
                found.append(Shortfall(candidate.pool, slot, candidate.gpus - max(0, int(free[slot]))))
        return min(found, key=lambda shortfall: shortfall.missing, default=None)


def candidates_for(scenario: Scenario, job: Job) -> list[Candidate]:
    """One for each pool that the job may use, and each size that it may have there."""
    return [Candidate(scenario, job, pool, size) for pool, size in choices_for(job, scenario.pools)]


def last_slot(job: Job) -> int:
    """The slot by which the job should be done."""
    return next((slot for slot in (job.deadline, job.due) if slot is not None), UNLIMITED)


def _sums(per_slot: NDArray[np.generic], starts: Counts, ends: Counts) -> Amounts:
    before = np.concatenate(([0.0], np.cumsum(per_slot, dtype=np.float64)))
    return np.asarray(before[np.minimum(ends, len(per_slot))] - before[starts])
