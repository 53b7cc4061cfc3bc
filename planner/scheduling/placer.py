"""Decides where one job goes in a plan, without a search. The same plan and job give the same answer."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from core.slots import SLOT
from planner.engine import Job, Pool, SlotPlacement, check, shape
from planner.scheduling.free_capacity import last_slot
from planner.scheduling.nodes import Stay
from planner.scheduling.occupancy import Entry, Occupancy, Rank, own_rank
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.scenario_pools import UNLIMITED

# For one job on one pool. The quick tests have left only starts at which it may well fit.
MOST_STARTS_TRIED = 12


class Price(NamedTuple):
    """Of a plan, or of some of its jobs. The lower, the better.

    `promises` is what inference, pins and urgent jobs lack, and `precedence` all lateness and unfairness.
    """

    is_invalid: bool
    promises: tuple[int, ...]
    precedence: tuple[float, ...]
    cost: float


class _Option(NamedTuple):
    """An unbroken run. The lower, the better. Rent as such counts only against inference and urgent jobs."""

    late: int
    is_rented: bool
    cost: float
    gpu_slots_short: float
    start: int
    gpu_share: float
    length: int
    pool: str


def is_promised(problem: PlanningProblem, job: Job) -> bool:
    """Whether it gets a place whatever that costs: waiting inference, pins and urgent jobs do."""
    facts = problem.snapshot.jobs[int(job.id)]
    has_pin = job.start_at is not None or bool(facts.pinned_pool_id and not facts.is_external)
    return not job.pinned and (job.throughput is not None or has_pin or facts.urgent)


def price_of(
    problem: PlanningProblem, slot_placements: Iterable[SlotPlacement], only: Collection[str] | None = None
) -> Price:
    """With `only`, of those jobs alone, which leaves out fairness."""
    scenario, placed = (
        problem.scenario,
        {slot_placement.job: slot_placement for slot_placement in slot_placements},
    )
    if only is not None:
        jobs = tuple(replace(scenario.job_by_id[name], after=()) for name in sorted(only))
        pools = tuple(scenario.pool_by_id[name] for name in {each.pool for each in placed.values()})
        if any(job.due is not None for job in jobs):
            pools = scenario.pools
        scenario = replace(scenario, jobs=jobs, pools=pools, teams=(), patience_hours=None)
    score = check(scenario, placed.values())
    unplaced = [
        own_rank(job, problem.snapshot.jobs[int(job.id)])
        for job in scenario.jobs
        if job.id not in placed and is_promised(problem, job)
    ]
    promises = (*score.tiers[0], unplaced.count(Rank.PINNED), len(unplaced), *score.tiers[1])
    cost = round(score.cost + score.steering_cost, 6)
    return Price(bool(score.violations), promises, score.precedence, cost)


class Placer(Occupancy):
    def __init__(self, problem: PlanningProblem) -> None:
        super().__init__(problem)
        self.followers = defaultdict[str, list[str]](list)
        for job in self.scenario.jobs:
            for name in job.after:
                self.followers[name].append(job.id)

    def place(self, job: Job, *, minds_fairness: bool = False) -> None:
        """Give it its best place. The jobs before it in its chain move if that gets it done in time."""
        before, outcomes = dict(self.entries), []
        chain = self.chain_of(job)
        for links in [[job], self._with_deadlines(chain)] if len(chain) > 1 else [[job]]:
            lifted = self._lift(self._with_followers(link.id for link in links))
            for link in links:
                self._place_best(link, minds_fairness)
            self._put_back({name: each for name, each in lifted.items() if name not in self.entries})
            outcomes.append(dict(self.entries))
            if self.is_on_time(job):
                break
            self.restore(before)
        # The earlier state comes last, so that of equals a placed job wins over a waiting one.
        self._choose(job, before, [*outcomes, before], minds_fairness)

    def place_quickly(self, job: Job) -> None:
        """It and the unplaced jobs before it take the best places that jobs of a lower rank can give up."""
        for link in self.chain_of(job):
            if link.id not in self.entries:
                self.take(link, Rank(self.ranks[link.id] + 1))

    def has_better_option(self, job: Job) -> bool:
        """Whether it could have a place at all or, if it has one, end sooner at lesser jobs' expense."""
        rank = self.ranks[job.id]
        if job.id not in self.entries:
            return any(self._options(job, rank))
        entry = self.remove(job.id)
        best = next(self._options(job, Rank(rank + 1)), None)
        self.put(entry)
        return best is not None and best.start + best.length < entry.end

    def take(self, job: Job, displaces: Rank = Rank.NOBODY) -> bool:
        """Put it in the best place that the jobs ahead of `displaces` leave. Others may be placed anew."""
        before = dict(self.entries)
        for option in self._options(job, displaces):
            end = min(option.start + option.length, self.scenario.slots)
            slot_placement = SlotPlacement(job.id, option.pool, ((option.start, end),))
            if self.add(slot_placement):
                return True
            lifted = self._lift(self._with_followers(self._in_the_way(job, slot_placement, displaces)))
            if lifted and self.add(slot_placement):
                self._put_back(lifted)
                return True
            self.restore(before)
        return False

    def fill_in(self, names: Iterable[str]) -> None:
        """Place jobs that have lost their place. Only a promised one displaces others for it."""
        for job in self.in_turn(names):
            if job.id in self.entries:
                continue
            is_needed = is_promised(self.problem, job) or self.ranks[job.id] <= Rank.URGENT
            if is_needed:
                self._place_best(job, displaces_equals=False)
            elif self.take(job) and not self.followers[job.id]:
                placed = price_of(self.problem, [self.entries[job.id].slot_placement], [job.id])
                if price_of(self.problem, [], [job.id]) < placed:
                    self.remove(job.id)

    def move_off_rent(self, job: Job) -> None:
        """Give a rented job the own GPUs of waiting experiments, if it ends in time there."""
        before = dict(self.entries)
        finish_by = max(last_slot(job), before[job.id].end)
        lifted = self._lift(self._with_followers([job.id]))
        del lifted[job.id]
        is_moved = self.take(replace(job, own_only=True), Rank.EXPERIMENT)
        is_in_time = is_moved and self.entries[job.id].end <= finish_by
        is_chain_kept = is_in_time and all(
            self.add(each.slot_placement, each.placements[0]) for each in lifted.values()
        )
        if not is_chain_kept:
            self.restore(before)

    def is_on_time(self, job: Job) -> bool:
        entry = self.entries.get(job.id)
        if entry is None or last_slot(job) == UNLIMITED:
            return entry is not None
        finish = entry.placements[-1].finish
        return finish is not None and self.problem.horizon.slot_from(finish) <= last_slot(job)

    def chain_of(self, job: Job) -> list[Job]:
        """The waiting jobs that it comes after, each after its own predecessors, and the job itself."""
        found, ahead = {job.id}, [job]
        while ahead:
            earlier = (self.scenario.job_by_id[name] for name in ahead.pop().after if name not in found)
            waiting = [each for each in earlier if not each.pinned]
            found.update(each.id for each in waiting)
            ahead += waiting
        return [*self.in_turn(found - {job.id}), job]

    def in_turn(self, names: Iterable[str]) -> list[Job]:
        """By rank, and then the most pressing first. Each comes after those that it waits for."""

        def turn(job: Job) -> tuple[float, ...]:
            return self.ranks[job.id], last_slot(job), -job.value, int(job.id)

        jobs = {name: self.scenario.job_by_id[name] for name in names}
        among = (replace(job, after=tuple(filter(jobs.__contains__, job.after))) for job in jobs.values())
        return [jobs[job.id] for job in replace(self.scenario, jobs=tuple(among)).in_order(turn)]

    def _place_best(self, job: Job, minds_fairness: bool = False, *, displaces_equals: bool = True) -> None:
        """Try free GPUs, and then those of ever more important jobs. The best plan of these stays."""
        rank, before, outcomes = self.ranks[job.id], dict(self.entries), []
        highest = rank if displaces_equals else Rank(rank + 1)
        levels = {Rank.NOBODY, Rank.EXPERIMENT, max(Rank.FLEXIBLE, highest), Rank(rank + 1), highest}
        ideal = next(self._options(job, highest), None)
        for displaces in sorted((level for level in levels if level >= highest), reverse=True):
            if ideal is None:
                break
            if self.take(job, displaces):
                outcomes.append(dict(self.entries))
                is_ideal = self._option_of(job)[:3] <= ideal[:3]
                is_harmless = all(self.entries.get(name) is entry for name, entry in before.items())
                self.restore(before)
                if is_ideal and is_harmless:
                    break
        # A job that others wait for is placed even if it is not worth its rent alone.
        may_wait = not (outcomes and self.followers[job.id])
        self._choose(job, before, [*outcomes, before] if may_wait else outcomes, minds_fairness)

    def _choose(
        self, job: Job, before: dict[str, Entry], outcomes: list[dict[str, Entry]], minds_fairness: bool
    ) -> None:
        changed = {job.id}.union(*(_differing(before, outcome) for outcome in outcomes))
        has_fairness = self.scenario.patience_hours or any(team.share for team in self.scenario.teams)
        is_whole = minds_fairness and has_fairness

        def key(entries: dict[str, Entry]) -> tuple[object, ...]:
            names = entries.keys() if is_whole else changed & entries.keys()
            slot_placements = [entries[name].slot_placement for name in names]
            if is_whole:
                price = price_of(self.problem, [*self.problem.slot_placements(()), *slot_placements])
            else:
                price = price_of(self.problem, slot_placements, changed)
            return price.promises, price.precedence, price.cost

        distinct = [each for at, each in enumerate(outcomes) if each not in outcomes[:at]]
        self.restore(min(distinct, key=key) if len(distinct) > 1 else distinct[0])

    def _shuns(self, job: Job, pool_id: str) -> bool:
        """Inference and urgent jobs try own GPUs first."""
        is_first_served = job.throughput is not None or self.problem.snapshot.jobs[int(job.id)].urgent
        return is_first_served and self.scenario.pool_by_id[pool_id].purchase != "own"

    def _option_of(self, job: Job) -> _Option:
        """Where it is placed now."""
        entry = self.entries[job.id]
        pool = self.scenario.pool_by_id[entry.slot_placement.pool]
        return next(self._options_on(replace(job, start_at=entry.start), pool, Rank.STARTED))

    def _options(self, job: Job, displaces: Rank) -> Iterator[_Option]:
        ready = self.ready_at(job)
        if ready is not None:
            job = replace(job, release=max(job.release, ready)) if job.throughput is None else job
            pools = self.rooms[displaces].pools_for(job)
            yield from sorted(each for pool in pools for each in self._options_on(job, pool, displaces))

    def _options_on(self, job: Job, pool: Pool, displaces: Rank) -> Iterator[_Option]:
        room, share = self.rooms[displaces], self.problem.shares[pool.id]
        gpus, length = shape(self.scenario, job, pool)
        starts, late, costs = room.priced(job, pool)
        if not len(starts):
            return
        fits = self.budgets.affordable(job, pool, starts, displaces)
        if share.pool.is_own and displaces == Rank.NOBODY:
            stay = Stay(0, 0, gpus, share.cut, None if job.throughput is None else job.gpu_step)
            times = self.problem.horizon.start + SLOT * np.arange(self.scenario.slots)
            fits &= room.sums(~self.node_room(share.pool.id).could_hold(stay, times), starts, length) == 0
        short = room.sums((gpus - self.rooms[Rank.NOBODY].free[pool.id]).clip(0), starts, length)
        order = np.lexsort((starts, short, costs, late))
        for at in islice(order[fits[order]], MOST_STARTS_TRIED):
            figures = float(costs[at]), float(short[at]), int(starts[at]), share.gpu_share, length
            yield _Option(int(late[at]), self._shuns(job, pool.id), *figures, pool.id)

    def _in_the_way(self, job: Job, slot_placement: SlotPlacement, displaces: Rank) -> Iterator[str]:
        """The jobs that may give way and that hold GPUs of that pool then, or money that it needs."""
        if displaces == Rank.NOBODY:
            return
        (start, end), chain = slot_placement.runs[0], {each.id for each in self.chain_of(job)}
        is_paid = self.scenario.pool_by_id[slot_placement.pool].purchase != "own" or job.data_gb
        for name, entry in self.entries.items():
            if self.ranks[name] < displaces or name in chain:
                continue
            overlaps = (
                entry.slot_placement.pool == slot_placement.pool and entry.start < end and entry.end > start
            )
            competes = is_paid and entry.placements[0].cost
            if overlaps or (competes and self.budgets.shared_by(job, self.scenario.job_by_id[name])):
                yield name

    def _with_followers(self, names: Iterable[str]) -> set[str]:
        found = set(names)
        ahead = list(found)
        while ahead:
            new = set(self.followers[ahead.pop()]) - found
            found |= new
            ahead += new
        return found

    def _lift(self, names: Iterable[str]) -> dict[str, Entry]:
        """Take them out of the plan. They come back in an order in which they can be added again."""
        lifted = {job.id: self.entries[job.id] for job in self.in_turn(self.entries.keys() & set(names))}
        for name in lifted:
            self.remove(name)
        return lifted

    def _put_back(self, lifted: Mapping[str, Entry]) -> None:
        """Each where it was if it still fits there, and the others in their next best place."""
        before = dict(self.entries)
        lost = [
            name for name, each in lifted.items() if not self.add(each.slot_placement, each.placements[0])
        ]
        # Those that are back as they were count as unchanged.
        for name in self.entries.keys() - before.keys():
            if self.entries[name].placements == lifted[name].placements:
                self.entries[name] = lifted[name]
        self.fill_in(lost)

    def _with_deadlines(self, chain: list[Job]) -> list[Job]:
        """Each job of a chain with the latest finish that leaves those after it time on their best pool."""
        limits = {job.id: last_slot(job) for job in chain}
        for job in reversed(chain):
            pools = self.rooms[Rank.NOBODY].pools_for(job)
            shortest = min((shape(self.scenario, job, pool)[1] for pool in pools), default=0)
            start = min(limits[job.id] - shortest, self.scenario.slots - 1)
            for name in limits.keys() & set(job.after):
                limits[name] = min(limits[name], start if job.start_at is None else job.start_at)
        earlier = (
            job if job.throughput is not None else replace(job, deadline=limits[job.id], due=None)
            for job in chain[:-1]
        )
        return [*earlier, chain[-1]]


def _differing(one: Mapping[str, Entry], other: Mapping[str, Entry]) -> set[str]:
    return {name for name, _ in one.items() ^ other.items()}
