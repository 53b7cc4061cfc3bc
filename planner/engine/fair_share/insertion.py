"""A valid plan in which one job at a time is pushed ahead, without making any other job later than due.

The search treats jobs as independent but for GPUs and money. Chains and fairness tie them together, and
are settled here, between two searches.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.engine.arrays import NEVER, pinned_shape
from planner.engine.plan import SlotPlacement
from planner.engine.problem import GIANT, ROUNDING, Floats, Model
from planner.engine.scenario import Runs

Slots = NDArray[np.int64]
# After this many pushes that fail, a job settles for the room that no deadline needs.
MAX_PUSHES = 8


class Spot(NamedTuple):
    option: int
    runs: Runs


class Openings(NamedTuple):
    """Unbroken runs that a job could take, one in each position. `finish` may lie past the horizon."""

    option: Slots
    start: Slots
    finish: Slots
    cost: Floats


# Picks a job's spot in the given room, by pool and slot.
Finder = Callable[[Floats], Spot | None]


class Board:
    """Jobs are numbered as in the model. `begin` and `finish` are NEVER for a job that waits.

    A job is `bound` if it, or one that follows it, has a deadline or a pin. Others may be dropped.
    """

    def __init__(self, model: Model, placements: Iterable[SlotPlacement] = ()) -> None:
        self.model, self.problem, self.slots = model, model.problem, model.problem.slots
        scenario, problem, count = model.scenario, model.problem, len(model.jobs)
        self.index = {job.id: index for index, job in enumerate(model.jobs)}
        self.pool_of: list[int] = problem.options["pool"].tolist()
        self.gpus: list[float] = problem.options["gpus"].tolist()
        self.own = np.array([pool.purchase == "own" for pool in scenario.pools], np.bool_)
        self.order = [self.index[job.id] for job in scenario.in_order() if not job.pinned]
        self._link()
        self.spots: list[Spot | None] = [None] * count
        self.begin, self.finish = np.full((2, count), NEVER, np.int64)
        self.locked, self.on_own = np.zeros((2, count), np.bool_)
        # The GPUs left by all jobs, by those that are locked, and by those that are locked or bound.
        self.free, self.unlocked, self.unbound = (problem.capacity.copy() for _ in range(3))
        self.money = problem.budgets["amount"].copy()
        self.members: list[set[int]] = [set() for _ in scenario.pools]
        self.journal: list[tuple[int, Spot | None]] = []
        self.held = np.zeros(count)  # GPUs.
        self.giant = GIANT * max(1.0, float(np.median(problem.jobs["size"])) if count else 1.0)
        self.stubborn = problem.jobs["serves"].copy()  # Hard to move, and so the last to yield.
        self.prices = np.zeros_like(self.free)  # Of a GPU slot, if a search has found them.
        self._load({placement.job: placement for placement in placements})

    def _link(self) -> None:
        jobs, facts = self.model.jobs, self.problem.jobs
        self.before = [[self.index[other] for other in job.after if other in self.index] for job in jobs]
        self.behind: list[list[int]] = [[] for _ in jobs]
        self.bound = facts["has_deadline"] | facts["has_due"] | facts["must_start"]
        for job in reversed(self.order):
            for other in self.before[job]:
                self.behind[other].append(job)
                self.bound[other] |= self.bound[job]
        self.after_pinned = [
            max((self._pinned_finish(other) for other in job.after if other not in self.index), default=0)
            for job in jobs
        ]

    def _pinned_finish(self, job_id: str) -> int:
        scenario = self.model.scenario
        job = scenario.job_by_id[job_id]
        assert job.pinned
        runs, (_, length) = job.pinned.runs, pinned_shape(scenario, job)
        worked = sum(end - start for start, end in runs) - scenario.resume_slots * (len(runs) - 1)
        return runs[-1][1] if worked >= length else NEVER

    def _load(self, placements: dict[str, SlotPlacement]) -> None:
        """Take over a plan that is valid but for `after`, without the jobs that start too early."""
        pools = {pool.id: index for index, pool in enumerate(self.model.scenario.pools)}
        for job in self.order:
            placement = placements.get(self.model.jobs[job].id)
            if placement and placement.runs[0][0] >= self.ready(job):
                options = self.options(job)
                usable = self.pool_of[options.start : options.stop]
                # Since an earlier plan, a failure may have left the pool too small for the job.
                if pools[placement.pool] in usable:
                    self._put(job, Spot(options[usable.index(pools[placement.pool])], placement.runs))

    def placements(self) -> tuple[SlotPlacement, ...]:
        scenario = self.model.scenario
        placed = {j.id: SlotPlacement(j.id, j.pinned.pool, j.pinned.runs) for j in scenario.jobs if j.pinned}
        for job, spot in zip(self.model.jobs, self.spots, strict=True):
            if spot:
                placed[job.id] = SlotPlacement(
                    job.id, scenario.pools[self.pool_of[spot.option]].id, spot.runs
                )
        return tuple(placed[job.id] for job in scenario.jobs if job.id in placed)

    def options(self, job: int) -> range:
        return range(self.problem.jobs["first_option"][job], self.problem.jobs["end_option"][job])

    def ready(self, job: int) -> int:
        """When the jobs before it are complete; past the horizon if one is not."""
        return int(max([self.after_pinned[job], *(self.finish[other] for other in self.before[job])]))

    def limit(self, job: int) -> int:
        """The latest finish that makes neither the job nor any that follows it later."""
        facts, finish = self.problem.jobs[job], int(self.finish[job])
        hopeless = facts["has_deadline"] and finish > self.slots
        own = NEVER if hopeless else max(int(facts["deadline"]), finish if facts["deadline"] < NEVER else 0)
        if facts["has_due"] and not self.spots[job]:
            own = int(facts["deadline"] + facts["waiting_late"])
        return int(min([own, *(self.begin[other] for other in self.behind[job])]))

    def family(self, job: int, links: list[list[int]]) -> set[int]:
        """The job and all that can be reached from it through `before` or `behind`."""
        found, stack = {job}, [job]
        while stack:
            fresh = set(links[stack.pop()]) - found
            found |= fresh
            stack.extend(fresh)
        return found

    def openings(self, job: int, room: Floats, first: int, limit: int = NEVER, own: bool = False) -> Openings:
        """The runs from `first` on that fit `room`, the job's rules and the money, and finish by `limit`."""
        problem, facts, slots = self.problem, self.problem.jobs[job], self.slots
        index = np.arange(facts["first_option"], facts["end_option"])
        if own:
            index = index[self.own[problem.options["pool"][index]]]
        options, first = problem.options[index], min(first, slots)
        pool, starts, length = options["pool"], np.arange(first, slots), options["length"][:, None]
        lacking = np.zeros((len(index), slots + 1), np.int64)
        lacking[:, 1:] = (room[pool] < options["gpus"][:, None]) | ~problem.may_hold[facts["window"]]
        lacking = lacking.cumsum(axis=1)
        fits = (
            lacking[np.arange(len(index))[:, None], np.minimum(starts + length, slots)]
            == lacking[:, first:-1]
        )
        fits &= starts >= options["first_start"][:, None]
        fits &= starts <= np.minimum(options["last_start"][:, None], limit - length)
        fits &= problem.can_start[pool, first:] | ~options["gated"][:, None]
        line, start = np.nonzero(fits)
        start = start + first
        finish = start + options["length"][line]
        pool, end = pool[line], np.minimum(finish, slots)
        billed, copying = options["billed_gpus"][line], options["copy_cost"][line]

        def rent(since: Slots, until: Slots) -> Floats:
            paid: Floats = billed * (problem.rent_before[pool, until] - problem.rent_before[pool, since])
            return paid

        cost = rent(start, end)
        committed = cost if facts["checkpointable"] else cost * (finish - start) / (end - start)
        affordable = committed + copying <= facts["ceiling"] + ROUNDING / 2
        if len(self.money) and (cost.any() or copying.any()):
            money = self.money + self._charges(self.spots[job])
            for number in np.flatnonzero(np.isin(problem.budgets["payer"], (0, options["payer"][0]))):
                since, until = problem.budgets["first"][number], problem.budgets["end"][number]
                spent = rent(start.clip(since, until), end.clip(since, until))
                spent += copying * ((since <= start) & (start < until))
                affordable &= spent <= max(0.0, money[number] + ROUNDING / 2)
        return Openings(*(column[affordable] for column in (index[line], start, finish, cost + copying)))

    def best(self, openings: Openings, *keys: NDArray[Any]) -> Spot | None:
        """The opening that is lowest in the first key; of equals, in the next."""
        if not len(openings.option):
            return None
        pick = np.arange(len(openings.option))
        for key in keys:
            pick = pick[key[pick] == key[pick].min()]
        option, start, finish, _ = (column[pick[0]] for column in openings)
        return Spot(int(option), ((int(start), min(int(finish), self.slots)),))

    def earliest_own(self, job: int, room: Floats, first: int = 0) -> Spot | None:
        """Of the pools with the first start, the promised one, else the one that is least in the way."""
        found = self.openings(job, room, max(first, self.ready(job)), self.limit(job), own=True)
        if not len(found.start):
            return None
        soonest = found.start == found.start.min()
        found = Openings(*(column[soonest] for column in found))
        damage = [self._damage(job, *opening) for opening in zip(*found[:3], strict=True)]
        unpromised = self.problem.options["promised_start"][found.option] < 0
        return self.best(found, unpromised, found.cost + np.array(damage), found.finish)

    def _damage(self, job: int, option: int, start: int, finish: int) -> float:
        """Roughly what a run costs the others: the price of its GPUs, and the jobs that it displaces."""
        pool, gpus = self.pool_of[option], self.gpus[option]
        damage = gpus * float(self.prices[pool, start:finish].sum())
        lacking = gpus - self.free[pool, start:finish]
        if lacking.max() > 0:
            for other in self._neighbours(job, pool, start, finish):
                span = lacking[max(0, self.begin[other] - start) : self.finish[other] - start]
                if span.max() > 0:
                    span -= self.held[other]
                    damage += self._upheaval(other)
        return damage

    def _upheaval(self, jobs: Any) -> Any:
        """What displacing a job is taken to cost. A large one seldom finds another place."""
        area = self.held[jobs] * (np.minimum(self.finish[jobs], self.slots) - self.begin[jobs])
        return area * self.problem.slot_value * np.minimum(1, self.held[jobs] / self.giant)

    def _neighbours(self, job: int, pool: int, start: int, end: int) -> list[int]:
        """The other jobs there that may be moved, in the order in which they yield."""
        others = np.array(sorted(self.members[pool] - {job}), np.intp)
        others = others[(self.begin[others] < end) & (self.finish[others] > start) & ~self.locked[others]]
        keys = -self.begin[others], self._upheaval(others), self.stubborn[others]
        return list(others[np.lexsort(keys)].tolist())

    def lock(self, job: int) -> list[int]:
        """Keep a job, and those before it, where they are. Returns those that were not yet locked."""
        fresh = [each for each in sorted(self.family(job, self.before)) if not self.locked[each]]
        self._set_locked(fresh, True)
        return fresh

    def _set_locked(self, jobs: list[int], locked: bool) -> None:
        for job in jobs:
            self._account(job, -1)
            self.locked[job] = locked
            self._account(job, 1)

    def claim(self, job: int, find: Finder) -> bool:
        """Move a job to the first spot proposed by `find` that the jobs in the way can be cleared from."""
        room = self.unlocked.copy()
        for _ in range(MAX_PUSHES):
            if (spot := find(room)) is None:
                return False
            if (stubborn := self.push(job, spot)) is None:
                return True
            self.hold(room, self.spots[stubborn], 1)
            self.stubborn[stubborn] = True
        room = self.unbound.copy()
        if self.bound[job]:
            self.hold(room, self.spots[job], -1)
        spot = find(room)
        return spot is not None and self.push(job, spot, movable=False) is None

    def push(self, job: int, spot: Spot, movable: bool = True) -> int | None:
        """Put a job there. If a bound job in its way finds no other place, undo it and return that job."""
        mark = len(self.journal)
        self.move(job, spot)
        guarded = self.lock(job)  # From the jobs that it displaces.
        others = self._in_the_way(job, spot, movable)
        stubborn = next(
            (other for other in others if self._overbooks(other) and not self._rehouse(other)), None
        )
        self._set_locked(guarded, False)
        if stubborn is not None:
            self.undo(mark)
        return stubborn

    def _in_the_way(self, job: int, spot: Spot, movable: bool) -> list[int]:
        """Drop the unbound jobs that have to yield. Returns the bound ones that do, if `movable`."""
        pool, ((start, end),) = self.pool_of[spot.option], spot.runs
        if self.free[pool, start:end].min() >= 0:
            return []
        lacking, bound = -self.free[pool, start:end], []
        for other in self._neighbours(job, pool, start, end):
            if (held := self.spots[other]) is None or (self.bound[other] and not movable):
                continue
            spans = [lacking[max(0, first - start) : max(0, last - start)] for first, last in held.runs]
            if any((span > 0).any() for span in spans):
                for span in spans:
                    span -= self.held[other]
                if self.bound[other]:
                    bound.append(other)
                else:
                    for each in sorted(self.family(other, self.behind)):
                        self.move(each, None)
        return bound

    def _overbooks(self, job: int) -> bool:
        if (spot := self.spots[job]) is None:
            return False
        free = self.free[self.pool_of[spot.option]]
        return any((free[start:end] < 0).any() for start, end in spot.runs)

    def _rehouse(self, job: int) -> bool:
        """Move a bound job to the cheapest place in time, free or held by unbound jobs."""
        facts, limit = self.problem.jobs[job], self.limit(job)
        # Inference is not sent to rented GPUs for another job's sake.
        own = bool(facts["serves"] and self.on_own[job])
        self.move(job, None)
        for room in (self.free, self.unbound):
            found = self.openings(job, room, self.ready(job), limit, own)
            spot = self.best(found, found.cost, found.finish)
            if spot and (room is self.unbound or self.own[self.pool_of[spot.option]]):
                self.move(job, spot)
                self._in_the_way(job, spot, movable=False)
                return True
        return bool(limit == NEVER and facts["has_deadline"] and not facts["must_start"])

    def move(self, job: int, spot: Spot | None) -> None:
        self.journal.append((job, self.spots[job]))
        self._put(job, spot)

    def undo(self, mark: int) -> None:
        """Go back to when the journal had `mark` entries."""
        while len(self.journal) > mark:
            self._put(*self.journal.pop())

    def _put(self, job: int, spot: Spot | None) -> None:
        self._account(job, -1)
        self.spots[job] = spot
        self._account(job, 1)
        self.begin[job], self.finish[job], self.on_own[job] = NEVER, NEVER, False
        if spot:
            resume, end = self.problem.resume, spot.runs[-1][1]
            worked = sum(end - start for start, end in spot.runs) - resume * (len(spot.runs) - 1)
            left = int(self.problem.options["length"][spot.option]) - worked
            self.begin[job], self.on_own[job] = spot.runs[0][0], self.own[self.pool_of[spot.option]]
            self.held[job] = self.gpus[spot.option]
            self.finish[job] = self.slots + left + resume * (end < self.slots) if left else end

    def _account(self, job: int, sign: int) -> None:
        if spot := self.spots[job]:
            self.members[self.pool_of[spot.option]] ^= {job}
            self.money -= sign * self._charges(spot)
            self.hold(self.free, spot, sign)
            if self.locked[job]:
                self.hold(self.unlocked, spot, sign)
            if self.locked[job] or self.bound[job]:
                self.hold(self.unbound, spot, sign)

    def hold(self, room: Floats, spot: Spot | None, sign: int) -> None:
        if spot:
            for start, end in spot.runs:
                room[self.pool_of[spot.option], start:end] -= sign * self.gpus[spot.option]

    def _charges(self, spot: Spot | None) -> Floats:
        """What a spot takes from each budget."""
        budgets = self.problem.budgets
        if spot is None or not len(budgets):
            return np.zeros(len(budgets))
        option, first, last = self.problem.options[spot.option], budgets["first"], budgets["end"]
        paid, start = self.problem.rent_before[option["pool"]], spot.runs[0][0]
        spent: Floats = option["copy_cost"] * ((first <= start) & (start < last))
        for start, end in spot.runs if paid[-1] else ():
            spent += option["billed_gpus"] * (paid[last.clip(start, end)] - paid[first.clip(start, end)])
        return np.where((budgets["payer"] == 0) | (budgets["payer"] == option["payer"]), spent, 0.0)
