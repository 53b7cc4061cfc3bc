"""The baseline policy: first come, first served, at each team's home site."""

from collections.abc import Iterable

import numpy as np

from planner.engine.checker import PlacedJob, budgets_of, require_room_for_started, started_jobs
from planner.engine.plan import Placements
from planner.engine.rules import choices_for, earliest_start, may_hold, may_start, shape
from planner.engine.scenario import Job, Pool, Scenario

MAX_WAIT_MINUTES = 60
UNLIMITED = 2**62


def quota_plan(scenario: Scenario) -> Placements:
    """Plan by fixed quotas. Raises ScenarioError if the started jobs alone exceed a capacity or budget.

    Jobs go in order of arrival, after online inference and before experiments, each into the first free
    slot of a suitable pool at its home site. One that would wait over an hour or miss its deadline is
    rented while the budget lasts: as spot if it has checkpoints, else on demand.
    """
    require_room_for_started(scenario)
    free = _FreeCapacity(scenario)
    for started in started_jobs(scenario):
        free.insert(started)
    free_pools: dict[object, list[Pool]] = {}  # By all that `_is_home` reads of a job.
    for job in (job for job in scenario.in_order(_queue_order) if not job.started):
        if (key := (job.data_sites[:1], job.pools is None)) not in free_pools:
            free_pools[key] = [pool for pool in scenario.pools if _is_home(job, pool)]
        if offer := _choose(free, job, free_pools[key]):
            free.insert(offer)
    placed = (free.placed[job.id] for job in scenario.jobs if job.id in free.placed)
    return tuple(each.placement for each in placed)


def _is_home(job: Job, pool: Pool) -> bool:
    return pool.purchase == "own" and (pool.site in job.data_sites[:1] or job.pools is not None)


def _queue_order(job: Job) -> tuple[bool, bool, int]:
    return job.throughput is None, job.kind == "experiment", job.release


def _choose(free: "_FreeCapacity", job: Job, home_pools: Iterable[Pool]) -> PlacedJob | None:
    """The job's earliest run at home if that is soon enough, else a rented one, else the one at home."""
    scenario = free.scenario
    home = free.earliest(job, home_pools)
    deadline = job.deadline if job.deadline is not None else job.due
    if home:
        wait_minutes = (home.start - max(job.release, free.ready_after(job))) * scenario.slot_minutes
        if wait_minutes <= MAX_WAIT_MINUTES and (deadline is None or home.end + home.slots_left <= deadline):
            return home
    return free.earliest(job, free.spot_pools) or free.earliest(job, free.on_demand_pools) or home


class _FreeCapacity:
    """The GPUs and the money that are still free."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.placed: dict[str, PlacedJob] = {}
        self.free = {
            pool.id: np.array([UNLIMITED if gpus is None else gpus for gpus in pool.gpus], dtype=np.int64)
            for pool in scenario.pools
        }
        self.spot_pools = [pool for pool in scenario.pools if pool.purchase == "spot"]
        self.on_demand_pools = [pool for pool in scenario.pools if pool.purchase == "on_demand"]
        self.money_left = {budget: budget.amount for budget in budgets_of(scenario)}
        self.finishes: dict[str, int] = {}

    def ready_after(self, job: Job) -> int:
        """The slot by which the jobs that it waits for have completed, or the end of the horizon."""
        return max((self.finishes.get(other, self.scenario.slots) for other in job.after), default=0)

    def earliest(self, job: Job, pools: Iterable[Pool]) -> PlacedJob | None:
        """The job's earliest affordable run, of its first free ones on each pool that suits it."""
        ready = self.ready_after(job)
        choices = choices_for(job, pools)  # Of equal starts, the first pool and the smallest size win.
        first_runs = [(run, *choice) for choice in choices if (run := self._first_run(job, *choice, ready))]
        first_runs.sort(key=lambda each: each[0][0])
        candidates = (PlacedJob(self.scenario, job, pool, (run,), size) for run, pool, size in first_runs)
        return next(filter(self._is_affordable, candidates), None)

    def insert(self, placed: PlacedJob) -> None:
        for start, end in placed.runs:
            self.free[placed.pool.id][start:end] -= placed.gpus
        for budget in self.money_left:
            if budget.team in (None, placed.job.team):
                self.money_left[budget] -= placed.spent_from(budget)
        if not placed.slots_left:
            self.finishes[placed.job.id] = placed.end
        self.placed[placed.job.id] = placed

    def _is_affordable(self, placed: PlacedJob) -> bool:
        job = placed.job
        if job.cost_ceiling is not None and placed.committed() > job.cost_ceiling:
            return False
        budgets = (each for each in self.money_left.items() if each[0].team in (None, job.team))
        return all(placed.spent_from(budget) <= max(left, 0.0) for budget, left in budgets)

    def _first_run(self, job: Job, pool: Pool, size: int | None, ready: int) -> tuple[int, int] | None:
        slots = self.scenario.slots
        gpus, length = shape(self.scenario, job, pool, size)
        length = min(length, slots)
        ready = max(earliest_start(self.scenario, job, pool), ready)
        # A byte for each slot, 1 where it has room. A run may go on past the horizon.
        room, needed = (self.free[pool.id] >= gpus).tobytes() + b"\1" * length, b"\1" * length
        last = slots - 1 if job.start_by is None else min(slots - 1, job.start_by)
        while 0 <= (start := room.find(needed, ready)) <= last:
            end = min(start + length, slots)
            keeps_start = job.start_at in (None, start) and (job.throughput is None or start == job.release)
            if keeps_start and may_start(job, pool, start) and may_hold(job, start, end):
                return start, end
            ready = start + 1
        return None
