"""Moves one job at a time ahead in a valid plan, ejecting others without making any of them late.

The search treats jobs as independent but for GPUs and money. Dependencies and fairness couple them, and
are handled with these moves, between two searches.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.engine.arrays import NEVER, Model, started_shape
from planner.engine.plan import SlotPlacement, with_started
from planner.engine.problem import LARGE_FACTOR, ROUNDING, Floats
from planner.engine.scenario import Runs

Slots = NDArray[np.int64]
# After this many failed ejections, a job takes only room that no required job holds.
MAX_EJECTIONS = 8


class Position(NamedTuple):
    option: int
    runs: Runs


class Candidates(NamedTuple):
    """Unbroken runs that a job could take, as parallel arrays. `finish` may lie past the horizon."""

    option: Slots
    start: Slots
    finish: Slots
    cost: Floats


# Picks a job's position, given the free GPUs, by pool and slot.
Finder = Callable[[Floats], Position | None]


class InsertionPlan:
    """Jobs are numbered as in the model. `begin` and `finish` are NEVER for a job that waits.

    A job is `required` if it or a successor has a deadline or a pinned start. Others may be dropped.
    """

    def __init__(self, model: Model, placements: Iterable[SlotPlacement] = ()) -> None:
        self.model, self.problem, self.slots = model, model.problem, model.problem.slots
        scenario, problem, count = model.scenario, model.problem, len(model.jobs)
        self.index = {job.id: index for index, job in enumerate(model.jobs)}
        self.pool_of: list[int] = problem.options["pool"].tolist()
        self.gpus: list[float] = problem.options["gpus"].tolist()
        self.own = np.array([pool.purchase == "own" for pool in scenario.pools], np.bool_)
        self.order = [self.index[job.id] for job in scenario.in_order() if not job.started]
        self._link()
        self.positions: list[Position | None] = [None] * count
        self.begin, self.finish = np.full((2, count), NEVER, np.int64)
        self.locked, self.on_own = np.zeros((2, count), np.bool_)
        # The GPUs left by all jobs, by those that are locked, and by those that are locked or required.
        self.free, self.unlocked, self.unreserved = (problem.capacity.copy() for _ in range(3))
        self.money = problem.budgets["amount"].copy()
        self.members: list[set[int]] = [set() for _ in scenario.pools]
        self.undo_log: list[tuple[int, Position | None]] = []
        self.held = np.zeros(count)  # GPUs.
        self.large_size = LARGE_FACTOR * max(1.0, float(np.median(problem.jobs["size"])) if count else 1.0)
        self.hard_to_move = problem.jobs["is_service"].copy()  # These are ejected last.
        self.prices = np.zeros_like(self.free)  # Of a GPU slot, if a search has found them.
        self._load({placement.job: placement for placement in placements})

    def _link(self) -> None:
        jobs, records, index = self.model.jobs, self.problem.jobs, self.index
        self.predecessors = [[index[other] for other in job.after if other in index] for job in jobs]
        self.successors: list[list[int]] = [[] for _ in jobs]
        self.required = records["has_deadline"] | records["has_due"] | records["must_start"]
        for job in reversed(self.order):
            for other in self.predecessors[job]:
                self.successors[other].append(job)
                self.required[other] |= self.required[job]
        self.after_started = [
            max((self._started_finish(other) for other in job.after if other not in self.index), default=0)
            for job in jobs
        ]

    def _started_finish(self, job_id: str) -> int:
        scenario = self.model.scenario
        job = scenario.job_by_id[job_id]
        assert job.started
        runs, (_, length) = job.started.runs, started_shape(scenario, job)
        worked = sum(end - start for start, end in runs) - scenario.resume_slots * (len(runs) - 1)
        return runs[-1][1] if worked >= length else NEVER

    def _load(self, placements: dict[str, SlotPlacement]) -> None:
        """Load a plan that is valid but for dependencies, dropping the jobs that start too early."""
        for job in self.order:
            placement = placements.get(self.model.jobs[job].id)
            if placement and placement.runs[0][0] >= self.ready(job):
                # Since an earlier plan, a failure may have left the pool too small for the job.
                option = self.model.option_for(job, placement)
                if option is not None:
                    self._put(job, Position(option, placement.runs))

    def placements(self) -> tuple[SlotPlacement, ...]:
        placed = (
            self.model.placement(job, *position) for job, position in enumerate(self.positions) if position
        )
        return with_started(self.model.scenario, placed)

    def options(self, job: int) -> range:
        return range(self.problem.jobs["first_option"][job], self.problem.jobs["end_option"][job])

    def ready(self, job: int) -> int:
        """When the job's predecessors are complete; past the horizon if one is not."""
        return int(max([self.after_started[job], *(self.finish[other] for other in self.predecessors[job])]))

    def latest_finish(self, job: int) -> int:
        """The latest finish that makes neither the job nor a successor later."""
        record, finish = self.problem.jobs[job], int(self.finish[job])
        own = max(int(record["deadline"]), finish)
        if record["deadline"] == NEVER or (record["has_deadline"] and finish > self.slots):
            own = NEVER
        if record["has_due"] and not self.positions[job]:
            own = int(record["deadline"] + record["waiting_late"])
        return int(min([own, *(self.begin[other] for other in self.successors[job])]))

    def reachable(self, job: int, links: list[list[int]]) -> set[int]:
        """The job and all that can be reached from it through `predecessors` or `successors`."""
        found, stack = {job}, [job]
        while stack:
            fresh = set(links[stack.pop()]) - found
            found |= fresh
            stack.extend(fresh)
        return found

    def candidates(
        self, job: int, room: Floats, first: int, limit: int = NEVER, own: bool = False
    ) -> Candidates:
        """The runs from `first` on that fit `room`, the job's rules and the money, and finish by `limit`."""
        problem, record, slots = self.problem, self.problem.jobs[job], self.slots
        index = np.arange(record["first_option"], record["end_option"])
        if own:
            index = index[self.own[problem.options["pool"][index]]]
        options, first = problem.options[index], min(first, slots)
        pool, starts, length = options["pool"], np.arange(first, slots), options["length"][:, None]
        lacking = np.zeros((len(index), slots + 1), np.int64)
        lacking[:, 1:] = (room[pool] < options["gpus"][:, None]) | ~problem.may_hold[record["window"]]
        lacking = lacking.cumsum(axis=1)
        ends = np.minimum(starts + length, slots)
        fits = np.take_along_axis(lacking, ends, axis=1) == lacking[:, first:-1]
        fits &= starts >= options["first_start"][:, None]
        fits &= starts <= np.minimum(options["last_start"][:, None], limit - length)
        fits &= problem.can_start[pool, first:] | ~options["start_limited"][:, None]
        which, start = np.nonzero(fits)
        start = start + first
        finish = start + options["length"][which]
        pool, end = pool[which], np.minimum(finish, slots)
        billed, copying = options["billed_gpus"][which], options["copy_cost"][which]

        def rent(since: Slots, until: Slots, gpus: Floats = billed) -> Floats:
            paid: Floats = gpus * (problem.rent_before[pool, until] - problem.rent_before[pool, since])
            return paid

        cost = rent(start, end)
        committed = cost if record["checkpointable"] else cost * (finish - start) / (end - start)
        affordable = committed + copying <= record["cost_limit"] + ROUNDING / 2
        if len(self.money) and (cost.any() or copying.any()):
            money = self.money + self._charges(self.positions[job])
            for number in np.flatnonzero(np.isin(problem.budgets["payer"], (0, options["payer"][0]))):
                since, until = problem.budgets["first"][number], problem.budgets["end"][number]
                spent = rent(start.clip(since, until), end.clip(since, until))
                spent += copying * ((since <= start) & (start < until))
                affordable &= spent <= max(0.0, money[number] + ROUNDING / 2)
        cost = rent(start, end, options["costed_gpus"][which])
        if record["costed_to_end"]:
            cost += options["tail_rent"][which] * (finish - end)
            cost += record["delay_price"] * (finish - record["ideal_finish"])
        return Candidates(*(column[affordable] for column in (index[which], start, finish, cost + copying)))

    def best(self, candidates: Candidates, *keys: NDArray[Any]) -> Position | None:
        """The candidate that is lowest in `keys`, compared in order."""
        if not len(candidates.option):
            return None
        pick = np.arange(len(candidates.option))
        for key in keys:
            pick = pick[key[pick] == key[pick].min()]
        option, start, finish, _ = (column[pick[0]] for column in candidates)
        return Position(int(option), ((int(start), min(int(finish), self.slots)),))

    def earliest_own(self, job: int, room: Floats, first: int = 0) -> Position | None:
        """The earliest run on own GPUs. Ties go to the previous pool, then to the least disruptive run."""
        found = self.candidates(job, room, max(first, self.ready(job)), self.latest_finish(job), own=True)
        if not len(found.start):
            return None
        soonest = found.start == found.start.min()
        found = Candidates(*(column[soonest] for column in found))
        cost = [self._insertion_cost(job, *candidate) for candidate in zip(*found[:3], strict=True)]
        changes_pool = self.problem.options["previous_start"][found.option] < 0
        return self.best(found, changes_pool, found.cost + np.array(cost), found.finish)

    def _insertion_cost(self, job: int, option: int, start: int, finish: int) -> float:
        """Roughly what a run costs the others: the price of its GPUs, and the jobs that it displaces."""
        pool, gpus = self.pool_of[option], self.gpus[option]
        cost = gpus * float(self.prices[pool, start:finish].sum())
        lacking = gpus - self.free[pool, start:finish]
        if lacking.max() > 0:
            for other in self._neighbours(job, pool, start, finish):
                span = lacking[max(0, self.begin[other] - start) : self.finish[other] - start]
                if span.max() > 0:
                    span -= self.held[other]
                    cost += self._ejection_cost(other)
        return cost

    def _ejection_cost(self, jobs: Any) -> Any:
        """What displacing a job is taken to cost. A large one seldom finds another place."""
        area = self.held[jobs] * (np.minimum(self.finish[jobs], self.slots) - self.begin[jobs])
        return area * self.problem.slot_value * np.minimum(1, self.held[jobs] / self.large_size)

    def _neighbours(self, job: int, pool: int, start: int, end: int) -> list[int]:
        """The other unlocked jobs on the pool in that span, in the order in which they are ejected."""
        others = np.array(sorted(self.members[pool] - {job}), np.intp)
        others = others[(self.begin[others] < end) & (self.finish[others] > start) & ~self.locked[others]]
        keys = -self.begin[others], self._ejection_cost(others), self.hard_to_move[others]
        return list(others[np.lexsort(keys)].tolist())

    def lock(self, job: int) -> list[int]:
        """Keep a job and its predecessors where they are. Returns those that were not yet locked."""
        fresh = [each for each in sorted(self.reachable(job, self.predecessors)) if not self.locked[each]]
        self._set_locked(fresh, True)
        return fresh

    def _set_locked(self, jobs: list[int], locked: bool) -> None:
        for job in jobs:
            self._account(job, -1)
            self.locked[job] = locked
            self._account(job, 1)

    def insert(self, job: int, find: Finder) -> bool:
        """Move a job to the first position from `find` whose other jobs can be ejected. Returns success."""
        room = self.unlocked.copy()
        for _ in range(MAX_EJECTIONS):
            if (position := find(room)) is None:
                return False
            if (blocker := self._try_insert(job, position)) is None:
                return True
            self.hold(room, self.positions[blocker], 1)
            self.hard_to_move[blocker] = True
        room = self.unreserved.copy()
        if self.required[job]:
            self.hold(room, self.positions[job], -1)
        position = find(room)
        return position is not None and self._try_insert(job, position, movable=False) is None

    def _try_insert(self, job: int, position: Position, movable: bool = True) -> int | None:
        """Put a job there. If an ejected required job finds no other place, undo it and return that job."""
        mark = len(self.undo_log)
        self.move(job, position)
        guarded = self.lock(job)  # So that the ejected jobs do not displace it in turn.
        others = self._eject(job, position, movable)
        stuck = (other for other in others if self._overbooks(other) and not self._reinsert(other))
        blocker = next(stuck, None)
        self._set_locked(guarded, False)
        if blocker is not None:
            self.undo(mark)
        return blocker

    def _eject(self, job: int, position: Position, movable: bool) -> list[int]:
        """Drop the optional jobs that are in the way. Returns the required ones that are, if `movable`."""
        pool, ((start, end),) = self.pool_of[position.option], position.runs
        if self.free[pool, start:end].min() >= 0:
            return []
        lacking, to_move = -self.free[pool, start:end], []
        for other in self._neighbours(job, pool, start, end):
            if (held := self.positions[other]) is None or (self.required[other] and not movable):
                continue
            spans = [lacking[max(0, first - start) : max(0, last - start)] for first, last in held.runs]
            if any((span > 0).any() for span in spans):
                for span in spans:
                    span -= self.held[other]
                if self.required[other]:
                    to_move.append(other)
                else:
                    for each in sorted(self.reachable(other, self.successors)):
                        self.move(each, None)
        return to_move

    def _overbooks(self, job: int) -> bool:
        if (position := self.positions[job]) is None:
            return False
        free = self.free[self.pool_of[position.option]]
        return any((free[start:end] < 0).any() for start, end in position.runs)

    def _reinsert(self, job: int) -> bool:
        """Move a required job to the cheapest punctual position that is free or held by optional jobs."""
        record, limit = self.problem.jobs[job], self.latest_finish(job)
        # Inference is not sent to rented GPUs for another job's sake.
        own = bool(record["is_service"] and self.on_own[job])
        self.move(job, None)
        for room in (self.free, self.unreserved):
            found = self.candidates(job, room, self.ready(job), limit, own)
            position = self.best(found, found.cost, found.finish)
            if position and (room is self.unreserved or self.own[self.pool_of[position.option]]):
                self.move(job, position)
                self._eject(job, position, movable=False)
                return True
        return bool(limit == NEVER and record["has_deadline"] and not record["must_start"])

    def move(self, job: int, position: Position | None) -> None:
        self.undo_log.append((job, self.positions[job]))
        self._put(job, position)

    def undo(self, mark: int) -> None:
        """Go back to when the undo log had `mark` entries."""
        while len(self.undo_log) > mark:
            self._put(*self.undo_log.pop())

    def _put(self, job: int, position: Position | None) -> None:
        self._account(job, -1)
        self.positions[job] = position
        self._account(job, 1)
        self.begin[job], self.finish[job], self.on_own[job] = NEVER, NEVER, False
        if position:
            resume, end = self.problem.resume, position.runs[-1][1]
            worked = sum(end - start for start, end in position.runs) - resume * (len(position.runs) - 1)
            left = int(self.problem.options["length"][position.option]) - worked
            self.begin[job], self.on_own[job] = position.runs[0][0], self.own[self.pool_of[position.option]]
            self.held[job] = self.gpus[position.option]
            self.finish[job] = self.slots + left + resume * (end < self.slots) if left else end

    def _account(self, job: int, sign: int) -> None:
        if position := self.positions[job]:
            self.members[self.pool_of[position.option]] ^= {job}
            self.money -= sign * self._charges(position)
            self.hold(self.free, position, sign)
            if self.locked[job]:
                self.hold(self.unlocked, position, sign)
            if self.locked[job] or self.required[job]:
                self.hold(self.unreserved, position, sign)

    def hold(self, room: Floats, position: Position | None, sign: int) -> None:
        if position:
            for start, end in position.runs:
                room[self.pool_of[position.option], start:end] -= sign * self.gpus[position.option]

    def _charges(self, position: Position | None) -> Floats:
        """What a position takes from each budget."""
        budgets = self.problem.budgets
        if position is None or not len(budgets):
            return np.zeros(len(budgets))
        option, first, last = self.problem.options[position.option], budgets["first"], budgets["end"]
        paid, start = self.problem.rent_before[option["pool"]], position.runs[0][0]
        spent: Floats = option["copy_cost"] * ((first <= start) & (start < last))
        for start, end in position.runs if paid[-1] else ():
            spent += option["billed_gpus"] * (paid[last.clip(start, end)] - paid[first.clip(start, end)])
        return np.where((budgets["payer"] == 0) | (budgets["payer"] == option["payer"]), spent, 0.0)
