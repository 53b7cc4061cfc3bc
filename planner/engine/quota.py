"""The comparison policies: first come, first served, at each team's home site or over all own pools."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from planner.engine.checker import require_room_for_pinned
from planner.engine.plan import SlotPlacement
from planner.engine.rules import (
    billed_gpus,
    copy_cost,
    earliest_start,
    may_hold,
    may_start,
    rent_per_gpu,
    shape,
    why_not,
)
from planner.engine.scenario import Job, PeriodBudget, Pool, Runs, Scenario

MAX_WAIT_MINUTES = 60
UNLIMITED = 2**62


@dataclass(frozen=True)
class _Offer:
    pool: Pool
    start: int
    finish: int  # May lie past the horizon.
    cost: float


def quota_plan(scenario: Scenario) -> tuple[SlotPlacement, ...]:
    """Plan by fixed quotas. Raises ScenarioError if the pinned jobs alone exceed a capacity or budget.

    Jobs go in order of arrival, after online inference and before experiments, each into the first free
    slot of a suitable pool at its home site. One that would wait over an hour or miss its deadline is
    rented while the budget lasts: as spot if it has checkpoints, else on demand.
    """
    return _in_turn(scenario, _is_home)


def backfill_plan(scenario: Scenario) -> tuple[SlotPlacement, ...]:
    """Plan as Slurm's backfill does, over every pool that costs nothing, and rent as `quota_plan` does.

    Each job in turn reserves its first free start, so a later one goes first only where it delays none.
    """
    return _in_turn(scenario, lambda job, pool: pool.purchase == "own" or not any(pool.price))


def _is_home(job: Job, pool: Pool) -> bool:
    return pool.purchase == "own" and (pool.site in job.data_sites[:1] or job.pools is not None)


def _in_turn(scenario: Scenario, is_free: Callable[[Job, Pool], bool]) -> tuple[SlotPlacement, ...]:
    require_room_for_pinned(scenario)
    ledger = _Ledger(scenario)
    for job in scenario.jobs:
        if job.pinned:
            ledger.book(job, scenario.pool_by_id[job.pinned.pool], job.pinned.runs)
    free_pools: dict[object, list[Pool]] = {}  # By all that `is_free` reads of a job.
    for job in (job for job in scenario.in_order(_turn) if not job.pinned):
        if (key := (job.data_sites[:1], job.pools is None)) not in free_pools:
            free_pools[key] = [pool for pool in scenario.pools if is_free(job, pool)]
        if offer := _choose(ledger, job, free_pools[key]):
            ledger.book(job, offer.pool, ((offer.start, min(offer.finish, scenario.slots)),))
    return tuple(ledger.placements[job.id] for job in scenario.jobs if job.id in ledger.placements)


def _turn(job: Job) -> tuple[bool, bool, int]:
    return job.throughput is None, job.kind == "experiment", job.release


def _choose(ledger: "_Ledger", job: Job, home_pools: Iterable[Pool]) -> _Offer | None:
    scenario = ledger.scenario
    home = min(ledger.offers(job, home_pools), key=lambda offer: offer.start, default=None)
    deadline = job.deadline if job.deadline is not None else job.due
    if home:
        wait_minutes = (home.start - max(job.release, ledger.unblocked(job))) * scenario.slot_minutes
        if wait_minutes <= MAX_WAIT_MINUTES and (deadline is None or home.finish <= deadline):
            return home
    for purchase in ledger.rented:
        offers = ledger.offers(job, ledger.rented[purchase])
        if offers:
            return min(offers, key=lambda offer: offer.start)
    return home


class _Ledger:
    """The GPUs and the money that are still free."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.placements: dict[str, SlotPlacement] = {}
        self.free = {
            pool.id: np.array([UNLIMITED if gpus is None else gpus for gpus in pool.gpus], dtype=np.int64)
            for pool in scenario.pools
        }
        self.rented = {
            purchase: [pool for pool in scenario.pools if pool.purchase == purchase]
            for purchase in ("spot", "on_demand")
        }
        self.money_left: list[float] = []
        self.budget_spans: list[tuple[int, int, str | None]] = []
        self.finishes: dict[str, int] = {}
        self._add_budgets(scenario.period_budgets, None)
        if scenario.rent_budget is not None:
            self._add_budgets([PeriodBudget(scenario.slots, scenario.rent_budget)], None)
        for team in scenario.teams:
            self._add_budgets(team.budgets, team.id)

    def _add_budgets(self, periods: Iterable[PeriodBudget], team: str | None) -> None:
        first = 0
        for period in periods:
            self.budget_spans.append((first, period.end, team))
            self.money_left.append(period.amount)
            first = period.end

    def unblocked(self, job: Job) -> int:
        """The slot by which the jobs that it waits for have completed, or the end of the horizon."""
        return max((self.finishes.get(other, self.scenario.slots) for other in job.after), default=0)

    def offers(self, job: Job, pools: Iterable[Pool]) -> list[_Offer]:
        """The first free start on each pool that suits the job and that it can afford."""
        return [offer for pool in pools if not why_not(job, pool) and (offer := self._offer(job, pool))]

    def book(self, job: Job, pool: Pool, runs: Runs) -> None:
        for start, end in runs:
            self.free[pool.id][start:end] -= shape(self.scenario, job, pool)[0]
        for index, (first, last, team) in enumerate(self.budget_spans):
            if team in (None, job.team):
                self.money_left[index] -= self._spend(job, pool, runs, first, last)
        worked = sum(end - start for start, end in runs) - self.scenario.resume_slots * (len(runs) - 1)
        if worked >= shape(self.scenario, job, pool)[1]:
            self.finishes[job.id] = runs[-1][1]
        self.placements[job.id] = SlotPlacement(job.id, pool.id, runs)

    def _offer(self, job: Job, pool: Pool) -> _Offer | None:
        slots = self.scenario.slots
        gpus, length = shape(self.scenario, job, pool)
        ready = max(earliest_start(self.scenario, job, pool), self.unblocked(job))
        start = self._first_start(job, pool, ready, gpus, length)
        if start is None:
            return None
        end = min(start + length, slots)
        rent = billed_gpus(pool, gpus) * rent_per_gpu(self.scenario, pool, start, end)
        committed = rent if job.checkpointable else rent * length / (end - start)
        cost = committed + copy_cost(self.scenario, job, pool)
        if job.cost_ceiling is not None and cost > job.cost_ceiling:
            return None
        for (first, last, team), left in zip(self.budget_spans, self.money_left, strict=True):
            if team in (None, job.team) and self._spend(job, pool, ((start, end),), first, last) > max(
                left, 0.0
            ):
                return None
        return _Offer(pool, start, start + length, cost)

    def _first_start(self, job: Job, pool: Pool, ready: int, gpus: int, length: int) -> int | None:
        slots, length = self.scenario.slots, min(length, self.scenario.slots)
        exact = {job.start_at, None if job.throughput is None else job.release} - {None}
        # A byte for each slot, 1 where it has room. A run may go on past the horizon.
        room, needed = (self.free[pool.id] >= gpus).tobytes() + b"\1" * length, b"\1" * length
        while 0 <= (start := room.find(needed, ready)) < slots:
            is_allowed = may_start(job, pool, start) and may_hold(job, start, min(start + length, slots))
            if is_allowed and exact <= {start}:
                return start
            ready = start + 1
        return None

    def _spend(self, job: Job, pool: Pool, runs: Runs, first: int, last: int) -> float:
        """Rent and copying that fall between two slots; copying is paid at the start."""
        rent = sum(
            rent_per_gpu(self.scenario, pool, max(start, first), min(end, last)) for start, end in runs
        )
        copying = copy_cost(self.scenario, job, pool) if first <= runs[0][0] < last else 0.0
        return rent * billed_gpus(pool, shape(self.scenario, job, pool)[0]) + copying
