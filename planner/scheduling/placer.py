"""Decides where one job goes in a plan, without a search. The same plan and job give the same answer."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from core.slots import SLOT
from planner.engine import Job, SlotPlacement, check
from planner.scheduling.dependencies import reachable
from planner.scheduling.free_capacity import Candidate, candidates_for, last_slot
from planner.scheduling.nodes import NodeCapacity, NodeDemand
from planner.scheduling.occupancy import Entry, Occupancy, Rank, own_rank, submission_order
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.scenario_pools import UNLIMITED, Counts
from planner.scheduling.snapshot import JobSnapshot, Placement, Placements

# For one job on one pool. The quick tests have left only starts at which it may well fit.
MOST_STARTS_TRIED = 12


class Objective(NamedTuple):
    """How good a plan is, or some of its jobs. The lower, the better.

    `promises` is what inference, pins and urgent jobs lack, and `precedence` all lateness and unfairness.
    """

    is_invalid: bool
    promises: tuple[int, ...]
    precedence: tuple[float, ...]
    cost: float


class _Option(NamedTuple):
    """A possible run. The lower, the better. `is_rented` is set only for inference and urgent jobs."""

    late: int
    is_rented: bool
    cost: float
    gpu_slots_short: float
    start: int
    gpu_share: float
    length: int
    pool: str
    size: int | None


def is_promised(problem: PlanningProblem, job: Job) -> bool:
    """Whether it gets a place whatever that costs: waiting inference, pins and urgent jobs do."""
    submitted = problem.job_snapshot(job.id)
    has_pin = job.start_at is not None or bool(submitted.pinned_pool_id and not submitted.is_external)
    return not job.started and (has_pin or prefers_own_gpus(submitted))


def prefers_own_gpus(job: JobSnapshot) -> bool:
    """Inference and urgent jobs try own GPUs first, even if renting would make the plan cheaper."""
    return job.throughput is not None or job.urgent


def objective_of(
    problem: PlanningProblem, slot_placements: Iterable[SlotPlacement], only: Collection[str] | None = None
) -> Objective:
    """With `only`, of those jobs alone, which leaves out fairness."""
    scenario = problem.scenario
    placed = {each.job: each for each in slot_placements}
    if only is not None:
        jobs = tuple(replace(scenario.job_by_id[name], after=()) for name in sorted(only))
        pools = tuple(scenario.pool_by_id[name] for name in {each.pool for each in placed.values()})
        if any(job.due is not None for job in jobs):
            pools = scenario.pools
        scenario = replace(scenario, jobs=jobs, pools=pools, teams=(), patience_hours=None)
    score = check(scenario, placed.values())
    waiting = (job for job in scenario.jobs if job.id not in placed)
    unplaced = [own_rank(problem, job) for job in waiting if is_promised(problem, job)]
    promises = (*score.tiers[0], unplaced.count(Rank.PINNED), len(unplaced), *score.tiers[1])
    cost = round(score.cost + score.steering_cost, 6)
    return Objective(bool(score.violations), promises, score.precedence, cost)


def plan_objective(problem: PlanningProblem, placements: Placements) -> Objective:
    return objective_of(problem, problem.slot_placements(placements.values()))


@dataclass(frozen=True, eq=False)
class Scored:
    """A plan that is compared several times, and checked once. The lower, the better."""

    problem: PlanningProblem
    placements: Placements

    @cached_property
    def objective(self) -> Objective:
        return plan_objective(self.problem, self.placements)

    def __lt__(self, other: Self) -> bool:
        return self.objective < other.objective


class Placer(Occupancy):
    def __init__(self, problem: PlanningProblem) -> None:
        super().__init__(problem)
        # The blocks of inference that had their place in the previous plan.
        self.incumbents: set[str] = set()
        self.followers = defaultdict[str, list[str]](list)
        for job in self.scenario.jobs:
            for name in job.after:
                self.followers[name].append(job.id)

    def place(self, job: Job, *, minds_fairness: bool = False) -> None:
        """Give it its best place. The jobs before it in its chain move if that gets it done in time."""
        before, outcomes = dict(self.entries), []
        chain = self.chain_of(job)
        for links in [[job], self._with_deadlines(chain)] if len(chain) > 1 else [[job]]:
            lifted = self._lift(link.id for link in links)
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
        """Give it and the unplaced jobs before it the best places that jobs of a lower rank can give up."""
        for link in self.chain_of(job):
            if link.id not in self.entries:
                self.take(link, Rank(self.ranks[link.id] + 1))

    def serve_late(self, block: Job, earlier: Entry | None) -> None:
        """Serve a block of inference from the first slot that started jobs and other inference leave it.

        `earlier` is the late place that it had, to which it returns unless it can start sooner.
        """
        starts = set(map(self.capacity[Rank.PINNED].serves_from, candidates_for(self.scenario, block)))
        for start in sorted(starts | ({earlier.start} if earlier else set())):
            if earlier and start == earlier.start and self.add(earlier.slots, earlier.placements[0]):
                return
            is_inside = block.release < start < last_slot(block)
            if is_inside and self.take(replace(block, release=start), Rank.PINNED):
                return

    def has_better_option(self, job: Job) -> bool:
        """Whether it could have a place at all or, if it has one, end sooner at lesser jobs' expense."""
        rank = self.ranks[job.id]
        if job.id not in self.entries:
            return bool(self._options(job, rank))
        entry = self.remove(job.id)
        options = self._options(job, Rank(rank + 1))
        self.put(entry)
        return bool(options) and options[0].start + options[0].length < entry.end

    def take(self, job: Job, displaces: Rank = Rank.NOBODY) -> bool:
        """Put it in the best place that the jobs ahead of `displaces` leave. Others may be placed anew."""
        before = dict(self.entries)
        for option in self._options(job, displaces):
            pool = self.scenario.pool_by_id[option.pool]
            placed = Candidate(self.scenario, job, pool, option.size).at(option.start)
            if self.add(placed):
                return True
            lifted = self._lift(self._in_the_way(job, placed, displaces))
            if lifted and self.add(placed):
                self._put_back(lifted)
                return True
            self.restore(before)
        return False

    def completed(self, names: Iterable[str]) -> dict[int, Placement]:
        """The plan's placements, after `fill_in` for the waiting jobs among `names`."""
        jobs = self.scenario.job_by_id
        self.fill_in(name for name in names if name in jobs and not jobs[name].started)
        return self.placements

    def fill_in(self, names: Iterable[str]) -> None:
        """Place jobs that have lost their place. Only a promised one displaces others for it."""
        for job in self.in_turn(names):
            if job.id in self.entries:
                continue
            if is_promised(self.problem, job) or self.ranks[job.id] <= Rank.URGENT:
                self._place_best(job, displaces_equals=False)
            elif self.take(job) and not self.followers[job.id]:
                placed = objective_of(self.problem, [self.entries[job.id].slots], [job.id])
                if objective_of(self.problem, [], [job.id]) < placed:
                    self.remove(job.id)

    def move_off_rent(self, job: Job) -> None:
        """Give a rented job the own GPUs of waiting experiments, if it ends in time there."""
        before = dict(self.entries)
        finish_by = max(last_slot(job), before[job.id].end)
        lifted = self._lift([job.id])
        del lifted[job.id]
        is_moved = self.take(replace(job, own_only=True), Rank.EXPERIMENT)
        is_in_time = is_moved and self.entries[job.id].end <= finish_by
        if not (is_in_time and all(self.add(each.slots, each.placements[0]) for each in lifted.values())):
            self.restore(before)

    def is_on_time(self, job: Job) -> bool:
        entry = self.entries.get(job.id)
        if entry is None or last_slot(job) == UNLIMITED:
            return entry is not None
        finish = entry.placements[-1].finish
        return finish is not None and self.problem.horizon.slot_from(finish) <= last_slot(job)

    def chain_of(self, job: Job) -> list[Job]:
        """The waiting jobs that it comes after, each after its own predecessors, and the job itself."""
        jobs = self.scenario.job_by_id
        found = reachable(
            [job.id], lambda name: (each for each in jobs[name].after if not jobs[each].started)
        )
        return [*self.in_turn(found - {job.id}), job]

    def in_turn(self, names: Iterable[str]) -> list[Job]:
        """By rank, and then the most pressing first. Each comes after those that it waits for."""

        def turn(job: Job) -> tuple[float, ...]:
            value = self.problem.job_snapshot(job.id).value
            return *self.precedence(job.id), last_slot(job), -value, int(job.id)

        jobs = {name: self.scenario.job_by_id[name] for name in names}
        if not any(job.after for job in jobs.values()):
            return sorted(jobs.values(), key=turn)
        among = (replace(job, after=tuple(filter(jobs.__contains__, job.after))) for job in jobs.values())
        return [jobs[job.id] for job in replace(self.scenario, jobs=tuple(among)).in_order(turn)]

    def _place_best(self, job: Job, minds_fairness: bool = False, *, displaces_equals: bool = True) -> None:
        """Try free GPUs, and then those of ever more important jobs. The best plan of these stays."""
        rank, before, outcomes = self.ranks[job.id], dict(self.entries), []
        highest = rank if displaces_equals else Rank(rank + 1)
        levels = {Rank.NOBODY, Rank.EXPERIMENT, max(Rank.FLEXIBLE, highest), Rank(rank + 1), highest}
        if not (options := self._options(job, highest)):
            return
        for displaces in sorted((level for level in levels if level >= highest), reverse=True):
            if self.take(job, displaces):
                if displaces > Rank.INFERENCE or not self._harms_inference(job, before):
                    outcomes.append(dict(self.entries))
                is_ideal = self._option_of(job)[:3] <= options[0][:3]
                is_harmless = all(self.entries.get(name) is entry for name, entry in before.items())
                self.restore(before)
                if is_ideal and is_harmless:
                    break
        # A job that others wait for is placed even if it is not worth its rent alone.
        may_wait = not (outcomes and self.followers[job.id])
        self._choose(job, before, [*outcomes, before] if may_wait else outcomes, minds_fairness)

    def _harms_inference(self, job: Job, before: dict[str, Entry]) -> bool:
        """Whether placing `job` has left a block unserved, or raised the rent of an earlier incumbent."""
        for name, old in before.items():
            if not (order := submission_order(self.problem, name)):
                continue
            if name not in self.entries:
                return True
            goes_first = name in self.incumbents and order < submission_order(self.problem, job.id)
            if goes_first and self.entries[name].placements[0].cost > old.placements[0].cost:
                return True
        return False

    def _choose(
        self, job: Job, before: dict[str, Entry], outcomes: list[dict[str, Entry]], minds_fairness: bool
    ) -> None:
        """Go to the best of the outcomes, which are copies of `entries`."""
        changed = {job.id} | {name for each in outcomes for name, _ in before.items() ^ each.items()}
        has_fairness = self.scenario.patience_hours or any(team.share for team in self.scenario.teams)
        is_whole = minds_fairness and has_fairness

        def key(entries: dict[str, Entry]) -> tuple[object, ...]:
            if is_whole:
                placed = [*self.problem.started, *(entry.slots for entry in entries.values())]
                objective = objective_of(self.problem, placed)
            else:
                placed = [entries[name].slots for name in changed & entries.keys()]
                objective = objective_of(self.problem, placed, changed)
            return objective.promises, objective.precedence, objective.cost

        distinct = [each for at, each in enumerate(outcomes) if each not in outcomes[:at]]
        self.restore(min(distinct, key=key) if len(distinct) > 1 else distinct[0])

    def _option_of(self, job: Job) -> _Option:
        """Where it is placed now."""
        entry = self.entries[job.id]
        pool = self.scenario.pool_by_id[entry.slots.pool]
        there = Candidate(self.scenario, replace(job, start_at=entry.start), pool, entry.slots.gpus)
        return next(self._options_on(there, Rank.STARTED))

    def _options(self, job: Job, displaces: Rank) -> list[_Option]:
        """The best first."""
        if (ready := self.ready_at(job)) is None:
            return []
        if job.throughput is None:
            job = replace(job, release=max(job.release, ready))
        candidates = candidates_for(self.scenario, job)
        return sorted(option for each in candidates for option in self._options_on(each, displaces))

    def _options_on(self, candidate: Candidate, displaces: Rank) -> Iterator[_Option]:
        job, pool, length = candidate.job, candidate.pool, candidate.length
        subpool = self.problem.subpools[pool.id]
        starts = self.capacity[displaces].starts(candidate)
        if not len(starts):
            return
        for budget in self.budgets_for(job):
            starts = starts[candidate.spent_from(budget, starts) <= self.money_left(budget, displaces)]
        if candidate.is_own and displaces == Rank.NOBODY:
            starts = likely_starts(self.problem, self.nodes_of(subpool.pool.id), candidate, starts)
        late, costs = candidate.objectives(starts)
        short = candidate.sums((candidate.gpus - self.capacity[Rank.NOBODY].free[pool.id]).clip(0), starts)
        is_rented = not candidate.is_own and prefers_own_gpus(self.problem.job_snapshot(job.id))
        for at in np.lexsort((starts, short, costs, late))[:MOST_STARTS_TRIED]:
            figures = float(costs[at]), float(short[at]), int(starts[at]), subpool.gpu_share, length
            yield _Option(int(late[at]), is_rented, *figures, pool.id, candidate.size)

    def _in_the_way(self, job: Job, placed: SlotPlacement, displaces: Rank) -> Iterator[str]:
        """The jobs that may give way and that hold GPUs of that pool then, or money that it needs."""
        if displaces == Rank.NOBODY:
            return
        start, end = placed.runs[0]
        chain = {each.id for each in self.chain_of(job)}
        is_paid = self.scenario.pool_by_id[placed.pool].purchase != "own" or job.data_gb
        teams = {budget.team for budget in self.budgets_for(job) if is_paid}  # None is the company.
        for name, entry in self.entries.items():
            if self.ranks[name] < displaces or name in chain:
                continue
            overlaps = entry.slots.pool == placed.pool and entry.start < end and entry.end > start
            competes = entry.placements[0].cost and teams & {None, self.scenario.job_by_id[name].team}
            if overlaps or competes:
                yield name

    def _lift(self, names: Iterable[str]) -> dict[str, Entry]:
        """Take them and their followers out of the plan. Returns them in an order in which to add them."""
        placed = self.entries.keys() & reachable(names, self.followers.__getitem__)
        return {job.id: self.remove(job.id) for job in self.in_turn(placed)}

    def _put_back(self, lifted: Mapping[str, Entry]) -> None:
        """Each where it was if it still fits there, and the others in their next best place."""
        lost = []
        for name, entry in lifted.items():
            if not self.add(entry.slots, entry.placements[0]):
                lost.append(name)
            elif self.entries[name].placements == entry.placements:
                self.entries[name] = entry  # So it counts as unchanged.
        self.fill_in(lost)

    def _with_deadlines(self, chain: list[Job]) -> list[Job]:
        """Each job of a chain with the latest finish that leaves those after it time on their best pool."""
        limits = {job.id: last_slot(job) for job in chain}
        for job in reversed(chain):
            shortest = min((each.length for each in candidates_for(self.scenario, job)), default=0)
            start = min(limits[job.id] - shortest, self.scenario.slots - 1)
            for name in limits.keys() & set(job.after):
                limits[name] = min(limits[name], start if job.start_at is None else job.start_at)
        earlier = (
            job if job.throughput is not None else replace(job, deadline=limits[job.id], due=None)
            for job in chain[:-1]
        )
        return [*earlier, chain[-1]]


def node_demand(problem: PlanningProblem, candidate: Candidate, start: int) -> NodeDemand:
    begins, ends = map(problem.horizon.time_of, (start, start + candidate.length))
    piece = None if candidate.job.throughput is None else candidate.job.gpu_step
    return NodeDemand(begins, ends, candidate.gpus, problem.subpools[candidate.pool.id].slice_key, piece)


def likely_starts(
    problem: PlanningProblem, nodes: NodeCapacity, candidate: Candidate, starts: Counts
) -> Counts:
    """`starts`, without those at which the nodes surely have no room for it."""
    times = problem.horizon.start + SLOT * np.arange(problem.horizon.slots)
    return candidate.avoiding(~nodes.could_hold(node_demand(problem, candidate, 0), times), starts)
