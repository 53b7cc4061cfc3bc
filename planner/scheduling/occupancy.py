"""A plan under construction. It takes a job only where GPUs, nodes, budgets and its chain allow it."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from planner.engine import Job, Scenario, SlotPlacement, check, shape
from planner.scheduling.budgets import Budgets
from planner.scheduling.free_capacity import Room
from planner.scheduling.nodes import NodeRoom, Stay
from planner.scheduling.placements import placements_of_one, to_placements
from planner.scheduling.racks import assign_racks, booked_room, with_places
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import JobSnapshot, Placement, Places
from planner.states import Kind


class Rank(IntEnum):
    """Who gives way to whom. No job has the rank `NOBODY`."""

    STARTED = 0
    INFERENCE = 1
    PINNED = 2
    URGENT = 3
    IMPORTANT = 4
    DEADLINE = 5
    FLEXIBLE = 6
    EXPERIMENT = 7
    NOBODY = 8


def own_rank(job: Job, facts: JobSnapshot) -> Rank:
    has_deadline = job.deadline is not None or job.due is not None
    conditions = {
        Rank.STARTED: job.pinned is not None,
        Rank.INFERENCE: job.throughput is not None,
        Rank.PINNED: job.start_at is not None,
        Rank.URGENT: facts.urgent,
        Rank.EXPERIMENT: job.kind == Kind.EXPERIMENT and not (has_deadline or facts.pinned_pool_id),
        Rank.IMPORTANT: has_deadline and job.priority < 3,
        Rank.DEADLINE: has_deadline,
    }
    return next((rank for rank, holds in conditions.items() if holds), Rank.FLEXIBLE)


@dataclass(frozen=True, eq=False)
class Entry:
    """A scenario's job in its place. A bundle has a placement for each of its jobs."""

    slot_placement: SlotPlacement
    placements: tuple[Placement, ...]

    @property
    def start(self) -> int:
        return self.slot_placement.runs[0][0]

    @property
    def end(self) -> int:
        return self.slot_placement.runs[-1][1]


class Occupancy:
    """It begins with the started jobs. `rooms[rank]` is what the jobs ahead of that rank leave free."""

    def __init__(self, problem: PlanningProblem) -> None:
        self.problem = problem
        self.scenario = problem.scenario
        self.ranks = _ranks(self.scenario, problem.snapshot.jobs)
        self.budgets = Budgets(problem, Rank.NOBODY)
        self.entries: dict[str, Entry] = {}
        started = to_placements(problem, ())
        self.started = assign_racks(started, problem.snapshot, started)[0]
        self._node_rooms: dict[int, NodeRoom] = {}
        empty = Room(self.scenario)
        self._free = {pool: np.tile(free, (len(Rank), 1)) for pool, free in empty.free.items()}
        self.rooms = [copy(empty) for _ in Rank]
        for rank, room in enumerate(self.rooms):
            room.free = {pool: free[rank] for pool, free in self._free.items()}
        for slot_placement in problem.slot_placements(()):
            self._count(Entry(slot_placement, ()), 1)

    @property
    def placements(self) -> dict[int, Placement]:
        waiting = (placement for entry in self.entries.values() for placement in entry.placements)
        return self.started | {placement.job_id: placement for placement in waiting}

    def adopt(self, placements: Mapping[int, Placement]) -> None:
        """Add those of a plan's placements that are still valid and still fit, in order of rank."""
        problem, jobs = self.problem, self.problem.snapshot.jobs
        current = (
            each for pk, each in placements.items() if pk in jobs and each.revision == jobs[pk].revision
        )
        slot_placements = [each for each in problem.slot_placements(current) if each.job not in self.entries]
        placed = [*slot_placements, *(entry.slot_placement for entry in self.entries.values())]
        invalid = {violation.job for violation in check(self.scenario, placed).violations}
        for slot_placement in sorted(slot_placements, key=lambda each: (self.ranks[each.job], each.runs[0])):
            if slot_placement.job not in invalid and self.ranks[slot_placement.job] != Rank.STARTED:
                self.add(slot_placement, placements[int(slot_placement.job)])

    def add(self, slot_placement: SlotPlacement, earlier: Placement | None = None) -> bool:
        """False if it does not fit. `earlier` is its placement for this placement, whose nodes it prefers."""
        job, pool = self.scenario.job_by_id[slot_placement.job], self.scenario.pool_by_id[slot_placement.pool]
        gpus, free = shape(self.scenario, job, pool)[0], self.rooms[Rank.NOBODY].free[pool.id]
        ready = self.ready_at(job)
        if ready is None or ready > slot_placement.runs[0][0]:
            return False
        if any(free[start:end].min() < gpus for start, end in slot_placement.runs):
            return False
        # A price, a bundle's members or the GPUs that inference needs may have changed since.
        is_reusable = pool.purchase == "own" and int(job.id) not in self.problem.bundles
        if earlier and is_reusable and not earlier.bundle and earlier.num_gpus == gpus:
            placements = [earlier]
        else:
            placements = placements_of_one(self.problem, slot_placement)
        if not self.budgets.allow(slot_placement, placements):
            return False
        if pool.purchase == "own" and not (placements := self._on_nodes(placements, earlier)):
            return False
        self.put(Entry(slot_placement, tuple(placements)))
        return True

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
            placement = (
                self.entries[name].placements[-1] if name in self.entries else self.started.get(int(name))
            )
            if placement is None or placement.finish is None or placement.finish > self.problem.horizon.end:
                return None
            ready = max(ready, self.problem.horizon.slot_from(placement.spans[-1][1]))
        return ready

    def node_room(self, pool_id: int) -> NodeRoom:
        if pool_id not in self._node_rooms:
            snapshot, horizon = self.problem.snapshot, self.problem.horizon
            pool = snapshot.fleet.pools[pool_id]
            self._node_rooms[pool_id] = booked_room(pool, snapshot, self.started.values(), horizon)
        return self._node_rooms[pool_id]

    def put(self, entry: Entry) -> None:
        """Unchecked, for an entry that was removed from the same plan."""
        self.entries[entry.slot_placement.job] = entry
        self._count(entry, 1)

    def _count(self, entry: Entry, times: int) -> None:
        slot_placement = entry.slot_placement
        job, pool = self.scenario.job_by_id[slot_placement.job], self.scenario.pool_by_id[slot_placement.pool]
        rank, gpus = self.ranks[job.id], shape(self.scenario, job, pool)[0]
        for start, end in slot_placement.runs:
            self._free[pool.id][rank + 1 :, start:end] -= times * gpus
        self.budgets.spend(slot_placement, entry.placements, rank, times)
        if pool.purchase == "own" and entry.placements:
            first = entry.placements[0]
            for stay, segment in zip(self._stays(entry.placements), first.segments, strict=True):
                self.node_room(first.pool_id).take(stay, segment.placed, times)

    def _stays(self, placements: Iterable[Placement]) -> list[Stay]:
        """One for each segment. A bundle holds its nodes from its first job's start to its last one's end."""
        first, *others = placements
        job, last = self.problem.snapshot.jobs[first.job_id], others[-1] if others else first
        return [
            Stay.of(first, job, a.start, b.end) for a, b in zip(first.segments, last.segments, strict=True)
        ]

    def _on_nodes(self, placements: list[Placement], earlier: Placement | None) -> list[Placement]:
        """Empty if no suitable nodes are free."""
        room = self.node_room(placements[0].pool_id)
        wishes: dict[int, Places] = (
            {segment.start: segment.placed for segment in earlier.segments} if earlier else {}
        )
        for index, stay in enumerate(self._stays(placements)):
            places = wishes.get(stay.start, ())
            if not room.has_free(stay, places):
                places = room.choose(stay)
            if sum(place[1] for place in places) < stay.num_gpus:
                return []
            if places != placements[0].segments[index].placed:
                placements = [with_places(placement, index, places, room.pool) for placement in placements]
        return placements


def _ranks(scenario: Scenario, jobs: Mapping[int, JobSnapshot]) -> dict[str, Rank]:
    """A job ranks as high as any that waits for it."""
    ranks = {job.id: own_rank(job, jobs[int(job.id)]) for job in scenario.jobs}
    if any(job.after for job in scenario.jobs):
        for job in reversed(list(scenario.in_order())):
            for name in job.after:
                ranks[name] = min(ranks[name], ranks[job.id])
    return ranks
