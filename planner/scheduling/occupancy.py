"""A plan under construction. It takes a job only where GPUs, nodes, budgets and its chain allow it."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partial

import numpy as np

from planner.engine import Job, SlotPlacement, check
from planner.engine.checker import Budget, PlacedJob, budgets_of
from planner.engine.rules import TOLERANCE
from planner.scheduling.free_capacity import Candidate, FreeCapacity
from planner.scheduling.nodes import NodeDemand
from planner.scheduling.placements import placements_of_one, to_placements
from planner.scheduling.racks import assign_racks, planned_nodes, with_places
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import Placement, Placements
from planner.scheduling.teams import MonthlyBudgets
from planner.states import Kind


class Rank(IntEnum):
    """A job may displace those of a later rank. No job has the rank `NOBODY`."""

    STARTED = 0
    INFERENCE = 1
    PINNED = 2
    URGENT = 3
    IMPORTANT = 4
    DEADLINE = 5
    FLEXIBLE = 6
    EXPERIMENT = 7
    NOBODY = 8


def own_rank(problem: PlanningProblem, job: Job) -> Rank:
    submitted = problem.job_snapshot(job.id)
    has_deadline = job.deadline is not None or job.due is not None
    conditions = {
        Rank.STARTED: job.started is not None,
        Rank.INFERENCE: job.throughput is not None,
        Rank.PINNED: job.start_at is not None,
        Rank.URGENT: submitted.urgent,
        Rank.EXPERIMENT: job.kind == Kind.EXPERIMENT and not (has_deadline or submitted.pinned_pool_id),
        Rank.IMPORTANT: has_deadline and job.priority < 3,
        Rank.DEADLINE: has_deadline,
    }
    return next((rank for rank, holds in conditions.items() if holds), Rank.FLEXIBLE)


def submission_order(problem: PlanningProblem, name: str) -> int:
    """For a block of inference, a number that is lower if its service was submitted earlier. Otherwise 0."""
    job = problem.job_snapshot(name)
    return 0 if job.throughput is None else job.parent_id or job.id


@dataclass(frozen=True, eq=False)
class Entry:
    """A scenario's job in its place. A bundle has a placement for each of its jobs."""

    slots: SlotPlacement
    placements: tuple[Placement, ...]

    @property
    def start(self) -> int:
        return self.slots.runs[0][0]

    @property
    def end(self) -> int:
        return self.slots.runs[-1][1]


class Occupancy:
    """It begins with the started jobs. `capacity[rank]` is what the jobs ahead of that rank leave free."""

    def __init__(self, problem: PlanningProblem) -> None:
        self.problem = problem
        self.scenario = problem.scenario
        self.ranks = _ranks(problem)
        self.entries: dict[str, Entry] = {}
        started = to_placements(problem, ())
        self.started = assign_racks(started, problem.snapshot, started)[0]
        # For each budget and rank, what the jobs ahead of that rank leave of it.
        self._money = {budget: np.full(len(Rank), budget.amount) for budget in budgets_of(self.scenario)}
        self._exact_budgets = MonthlyBudgets(problem.snapshot)
        self.nodes_of = cache(partial(planned_nodes, problem.snapshot, self.started, problem.horizon))
        empty = FreeCapacity(self.scenario)
        # Each rank's capacity is a row of these arrays, so that one subtraction reaches all later ranks.
        self._free = {pool: np.tile(free, (len(Rank), 1)) for pool, free in empty.free.items()}
        self.capacity = [copy(empty) for _ in Rank]
        for rank, capacity in enumerate(self.capacity):
            capacity.free = {pool: free[rank] for pool, free in self._free.items()}
        for placed in problem.started:
            self._count(Entry(placed, ()), 1)

    @property
    def placements(self) -> dict[int, Placement]:
        waiting = (placement for entry in self.entries.values() for placement in entry.placements)
        return self.started | {placement.job_id: placement for placement in waiting}

    def precedence(self, name: str) -> tuple[Rank, int]:
        """Sort key: by rank, and inference by the order of submission."""
        return self.ranks[name], submission_order(self.problem, name)

    def adopt(self, placements: Placements) -> None:
        """Add those of a plan's placements that are still valid and still fit, in order of rank."""
        jobs = self.problem.snapshot.jobs
        valid = (each for pk, each in placements.items() if pk in jobs and each.revision == jobs[pk].revision)
        new = [placed for placed in self.problem.slot_placements(valid) if placed.job not in self.entries]
        score = check(self.scenario, [*new, *(entry.slots for entry in self.entries.values())])
        invalid = {violation.job for violation in score.violations}
        for placed in sorted(new, key=lambda each: (self.precedence(each.job), each.runs[0])):
            if placed.job not in invalid and self.ranks[placed.job] != Rank.STARTED:
                self.add(placed, placements[int(placed.job)])

    def add(self, placed: SlotPlacement, earlier: Placement | None = None) -> bool:
        """False if it does not fit. `earlier` is its placement in those slots, whose nodes it prefers."""
        candidate = Candidate.of(self.scenario, placed)
        ready = self.ready_at(candidate.job)
        if ready is None or ready > placed.runs[0][0]:
            return False
        free = self.capacity[Rank.NOBODY].free[placed.pool]
        if any(free[start:end].min() < candidate.gpus for start, end in placed.runs):
            return False
        charges = self._charges(candidate, placed)
        if any(amount > self.money_left(budget, Rank.NOBODY) for budget, amount in charges):
            return False
        # A price, a bundle's members or the GPUs that inference needs may have changed since.
        is_reusable = candidate.is_own and int(placed.job) not in self.problem.bundles
        if earlier and is_reusable and not earlier.bundle and earlier.num_gpus == candidate.gpus:
            placements = [earlier]
        else:
            placements = placements_of_one(self.problem, placed)
        if not self._exact_budgets.allow(self._exact_budgets.charged_runs(placements)):
            return False
        if candidate.is_own and not (placements := self._on_nodes(placements, earlier)):
            return False
        self.put(Entry(placed, tuple(placements)))
        return True

    def put(self, entry: Entry) -> None:
        """Unchecked, for an entry that was removed from the same plan."""
        self.entries[entry.slots.job] = entry
        self._count(entry, 1)

    def remove(self, name: str) -> Entry:
        entry = self.entries.pop(name)
        self._count(entry, -1)
        return entry

    def restore(self, entries: Mapping[str, Entry]) -> None:
        """Go back to an earlier copy of `entries`."""
        for name in [name for name, entry in self.entries.items() if entries.get(name) is not entry]:
            self.remove(name)
        for name, entry in entries.items():
            if name not in self.entries:
                self.put(entry)

    def ready_at(self, job: Job) -> int | None:
        """When the jobs before it have completed. None if one does not inside the horizon."""
        ready = 0
        for name in job.after:
            entry = self.entries.get(name)
            placement = entry.placements[-1] if entry else self.started.get(int(name))
            if placement is None or placement.finish is None or placement.finish > self.problem.horizon.end:
                return None
            ready = max(ready, self.problem.horizon.slot_from(placement.spans[-1][1]))
        return ready

    def budgets_for(self, job: Job) -> list[Budget]:
        return [budget for budget in self._money if budget.team in (None, job.team)]

    def money_left(self, budget: Budget, rank: Rank) -> float:
        return max(0.0, float(self._money[budget][rank])) + TOLERANCE / 2

    def _charges(self, candidate: Candidate, placed: SlotPlacement) -> list[tuple[Budget, float]]:
        """By the slot, as the checker counts them."""
        if not self._money or (candidate.is_own and not candidate.job.data_gb):
            return []
        counted = PlacedJob(self.scenario, candidate.job, candidate.pool, placed.runs, placed.gpus)
        return [(budget, counted.spent_from(budget)) for budget in self.budgets_for(candidate.job)]

    def _count(self, entry: Entry, times: int) -> None:
        """Take the entry's GPUs, money and nodes, or with `times=-1` give them back."""
        candidate = Candidate.of(self.scenario, entry.slots)
        later_ranks = slice(self.ranks[candidate.job.id] + 1, None)
        for start, end in entry.slots.runs:
            self._free[candidate.pool.id][later_ranks, start:end] -= times * candidate.gpus
        for budget, amount in self._charges(candidate, entry.slots):
            self._money[budget][later_ranks] -= times * amount
        if self._exact_budgets.left:
            self._exact_budgets.spend(self._exact_budgets.charged_runs(entry.placements), times)
        if candidate.is_own and entry.placements:
            first = entry.placements[0]
            demands = NodeDemand.of_segments(entry.placements, self.problem.snapshot.jobs[first.job_id])
            for demand, segment in zip(demands, first.segments, strict=True):
                self.nodes_of(first.pool_id).take(demand, segment.placed, times)

    def _on_nodes(self, placements: list[Placement], earlier: Placement | None) -> list[Placement]:
        """Empty if no suitable nodes are free."""
        nodes = self.nodes_of(placements[0].pool_id)
        job = self.problem.snapshot.jobs[placements[0].job_id]
        for index, demand in enumerate(NodeDemand.of_segments(placements, job)):
            places = earlier.places_at(demand.start) if earlier else ()
            if not nodes.has_free(demand, places):
                places = nodes.choose(demand)
            if demand.missing(places):
                return []
            if places != placements[0].segments[index].placed:
                placements = [with_places(placement, index, places, nodes.pool) for placement in placements]
        return placements


def _ranks(problem: PlanningProblem) -> dict[str, Rank]:
    """A job ranks as high as any that waits for it."""
    ranks = {job.id: own_rank(problem, job) for job in problem.scenario.jobs}
    if any(job.after for job in problem.scenario.jobs):
        for job in reversed(list(problem.scenario.in_order())):
            for name in job.after:
                ranks[name] = min(ranks[name], ranks[job.id])
    return ranks
