"""Judges a plan against its scenario. Shares no code with the search."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from planner.engine.fair_share.check import TeamShare, overdue_starts, team_shares
from planner.engine.fields import ScenarioError
from planner.engine.plan import SlotPlacement
from planner.engine.rules import (
    TOLERANCE,
    billed_gpus,
    copy_cost,
    earliest_start,
    may_hold,
    may_start,
    rent_per_gpu,
    shape,
    why_not,
)
from planner.engine.scenario import Job, PeriodBudget, Pinned, Pool, Runs, Scenario

# Lateness is compared tier by tier: priority 1, urgent jobs and planners' pins, priority 2, priority 3.
NUM_TIERS = 4
URGENT_TIER = 1


@dataclass(frozen=True)
class Violation:
    """A broken rule. An overbooked pool has no `job`; an overspent budget has neither `job` nor `pool`.

    `team` is set only for a team's budget.
    """

    subject: str
    problem: str
    job: str | None = None
    pool: str | None = None
    team: str | None = None

    def __str__(self) -> str:
        return f"{self.subject}: {self.problem}"


@dataclass(frozen=True)
class Score:
    """What a plan achieves. Money is in the scenario's currency.

    `missed` and `late_slots` count `deadline`s for priority 1, 2 and 3, as the scenario format does.
    `tiers` holds (missed, late slots) for each tier, and also counts `due` and `start_at`.
    `late_jobs` maps each job that misses its `deadline` or `due` to the slots by which it does.
    `steering_cost` is what the search minds beyond `cost`: moves, idle parts of instances, rent of tails.
    `shares` has an entry for each team with a share. `first_in_line` and `overdue` map the jobs that are
    out of patience to their starts; the former go before the shares, and the latter after them.
    """

    violations: tuple[Violation, ...]
    missed: tuple[int, ...]
    late_slots: tuple[int, ...]
    tiers: tuple[tuple[int, int], ...]
    late_jobs: Mapping[str, int]
    rent_on_demand: float
    rent_spot: float
    copying: float
    undone_value: float
    steering_cost: float
    moved_jobs: int
    own_busy: float | None
    shares: Mapping[str, TeamShare] = field(default_factory=dict)
    first_in_line: Mapping[str, int] = field(default_factory=dict)
    overdue: Mapping[str, int] = field(default_factory=dict)

    @property
    def cost(self) -> float:
        return self.rent_on_demand + self.rent_spot + self.copying + self.undone_value

    @property
    def precedence(self) -> tuple[float, ...]:
        """The levels that come before money: lateness, then fairness. Lower is better."""
        short = [round(sum(share.short for share in self.shares.values()), 6)] if self.shares else []
        lateness = (figure for tier in self.tiers for figure in tier)
        return (*lateness, *self.first_in_line.values(), *short, *self.overdue.values())

    @property
    def rank(self) -> tuple[float, ...]:
        """Sort key: of two plans without violations, the better comes first."""
        return (*self.precedence, round(self.cost + self.steering_cost, 6))


class _Stay:
    """One well-formed placement, with the figures that follow from it."""

    def __init__(self, scenario: Scenario, job: Job, pool: Pool, runs: Runs) -> None:
        self.scenario, self.job, self.pool, self.runs = scenario, job, pool, runs
        self.start, self.end = runs[0][0], runs[-1][1]
        self.gpus, self.needed_slots = shape(scenario, job, pool)
        self.worked_slots = sum(end - start for start, end in runs) - scenario.resume_slots * (len(runs) - 1)
        self.slots_left = max(0, self.needed_slots - self.worked_slots)
        self.stops_early = self.slots_left > 0 and self.end < scenario.slots
        self.copying = copy_cost(scenario, job, pool)
        self.billed_gpus = billed_gpus(pool, self.gpus)
        one_gpu = self._rent_per_gpu(0, scenario.slots)
        self.rent, self.bill = self.gpus * one_gpu, self.billed_gpus * one_gpu

    def _rent_per_gpu(self, first: int, last: int) -> float:
        spans = ((max(start, first), min(end, last)) for start, end in self.runs)
        return sum(rent_per_gpu(self.scenario, self.pool, start, end) for start, end in spans)

    def spent_between(self, first: int, last: int) -> float:
        """What budgets count: rent in whole instances, and copying, which is paid at the start."""
        return self.billed_gpus * self._rent_per_gpu(first, last) + self.copying * (
            first <= self.start < last
        )

    def work_in(self, working_slots: int) -> float:
        return min(self.job.work, working_slots * self.gpus * self.pool.speed * self.scenario.slot_hours)

    def work_by(self, slot: int) -> float:
        resume = self.scenario.resume_slots
        working = [self.runs[0], *((start + resume, end) for start, end in self.runs[1:])]
        return self.work_in(sum(max(0, min(end, slot) - start) for start, end in working))

    @property
    def tail_slots(self) -> int:
        """The slots for which the job holds GPUs past the horizon, if it goes on at once."""
        return self.slots_left + (self.scenario.resume_slots if self.stops_early else 0)

    @property
    def unbilled_rent(self) -> float:
        """Rent that `cost` leaves out: the idle part of an instance, and the tail of a job due later."""
        idle, slots = self.bill - self.rent, self.scenario.slots
        if self.job.due is None:
            return idle
        last_slot = rent_per_gpu(self.scenario, self.pool, slots - 1, slots)
        return idle + self.tail_slots * self.billed_gpus * last_slot

    def faults(self) -> Iterator[str]:
        job = self.job
        if refusal := why_not(job, self.pool):
            yield f"may not use {self.pool.id}: {refusal.value}"
        if self.start < earliest_start(self.scenario, job, self.pool):
            yield "starts before its release, or before its data has arrived"
        if not all(may_start(job, self.pool, start) for start, _ in self.runs):
            yield f"starts a run in a slot in which {self.pool.id} starts none"
        if not all(may_hold(job, start, end) for start, end in self.runs):
            yield "holds GPUs outside the times that it is limited to"
        if job.start_at not in (None, self.start):
            yield f"must start in slot {job.start_at}"
        if job.throughput is not None and self.runs != ((job.release, job.deadline),):
            yield "must run exactly from its release to its deadline"
        if self.worked_slots > self.needed_slots:
            yield "holds GPUs after its work is done"
        if any(end - start <= self.scenario.resume_slots for start, end in self.runs[1:]):
            yield "has a run too short to do any work"
        if len(self.runs) - 1 + self.stops_early > job.max_pauses:
            yield f"pauses more than {job.max_pauses} times"
        if job.cost_ceiling is not None and self._committed() > job.cost_ceiling + TOLERANCE:
            yield "costs more than its ceiling"

    def _committed(self) -> float:
        if self.slots_left and not self.job.checkpointable:
            return self.bill * self.needed_slots / max(1, self.worked_slots) + self.copying
        return self.bill + self.copying


def check(scenario: Scenario, placements: Iterable[SlotPlacement]) -> Score:
    """Score a plan and list every hard rule that it breaks."""
    violations: list[Violation] = []
    stays = _well_formed_stays(scenario, placements, violations)
    finishes = {job_id: stay.end for job_id, stay in stays.items() if not stay.slots_left}
    for job in scenario.jobs:
        stay = stays.get(job.id)
        if job.pinned:
            if stay is None or Pinned(stay.pool.id, stay.runs) != job.pinned:
                violations.append(_of_job(job.id, job.pinned.pool, "has started, and must stay where it is"))
        elif stay:
            violations.extend(_of_job(job.id, stay.pool.id, fault) for fault in stay.faults())
            violations.extend(
                _of_job(job.id, stay.pool.id, f"starts before job {other} has completed")
                for other in job.after
                if finishes.get(other, scenario.slots) > stay.start
            )
    load = _load(scenario, stays.values())
    violations.extend(_overruns(scenario, list(stays.values()), load))

    late_jobs = {
        job.id: late for job in scenario.jobs if (late := _lateness(scenario, job, stays.get(job.id)))
    }
    late_by_priority = [
        [
            late_jobs[job.id]
            for job in scenario.jobs
            if job.id in late_jobs and job.due is None and job.priority == n
        ]
        for n in (1, 2, 3)
    ]
    move_costs = list(_move_costs(scenario, stays))
    own_pools = [pool for pool in scenario.pools if pool.purchase == "own"]
    owned = sum(gpus or 0 for pool in own_pools for gpus in pool.gpus)
    placed = {job_id: SlotPlacement(job_id, stay.pool.id, stay.runs) for job_id, stay in stays.items()}
    first_in_line, overdue = overdue_starts(scenario, placed)
    return Score(
        violations=tuple(violations),
        missed=tuple(map(len, late_by_priority)),
        late_slots=tuple(map(sum, late_by_priority)),
        tiers=_tiers(scenario, stays, late_jobs),
        late_jobs=late_jobs,
        rent_on_demand=sum((stay.rent for stay in stays.values() if stay.pool.purchase == "on_demand"), 0.0),
        rent_spot=sum((stay.rent for stay in stays.values() if stay.pool.purchase == "spot"), 0.0),
        copying=sum((stay.copying for stay in stays.values()), 0.0),
        undone_value=sum((_undone_value(job, stays.get(job.id)) for job in scenario.jobs), 0.0),
        steering_cost=sum(move_costs, 0.0) + sum(stay.unbilled_rent for stay in stays.values()),
        moved_jobs=len(move_costs),
        own_busy=sum(sum(load[pool.id]) for pool in own_pools) / owned if owned else None,
        shares=team_shares(scenario, placed, finishes),
        first_in_line=first_in_line,
        overdue=overdue,
    )


def require_room_for_pinned(scenario: Scenario) -> None:
    """Raise ScenarioError if the started jobs alone exceed a capacity or budget, so that no plan is valid."""
    stays = [
        _Stay(scenario, job, scenario.pool_by_id[job.pinned.pool], job.pinned.runs)
        for job in scenario.jobs
        if job.pinned
    ]
    for overrun in _overruns(scenario, stays, _load(scenario, stays)):
        raise ScenarioError(overrun.subject, f"leaves no room for the pinned jobs: {overrun.problem}")


def _of_job(job: str, pool: str, problem: str) -> Violation:
    return Violation(f"job {job}", problem, job, pool)


def _well_formed_stays(
    scenario: Scenario, placements: Iterable[SlotPlacement], violations: list[Violation]
) -> dict[str, _Stay]:
    stays: dict[str, _Stay] = {}
    for placement in placements:
        job, pool = scenario.job_by_id.get(placement.job), scenario.pool_by_id.get(placement.pool)
        edges = [-1, *(edge for run in placement.runs for edge in run), scenario.slots + 1]
        if job is None:
            fault = "is not in the scenario"
        elif pool is None:
            fault = f"is placed on {placement.pool}, which is not in the scenario"
        elif job.id in stays:
            fault = "is placed twice"
        elif not placement.runs or any(type(b) is not int or a >= b for a, b in pairwise(edges)):
            fault = "needs runs of whole slots that are in order, apart and inside the horizon"
        else:
            stays[job.id] = _Stay(scenario, job, pool, placement.runs)
            continue
        violations.append(_of_job(placement.job, placement.pool, fault))
    return stays


def _load(scenario: Scenario, stays: Iterable[_Stay]) -> dict[str, list[int]]:
    steps = {pool.id: [0] * (scenario.slots + 1) for pool in scenario.pools}
    for stay in stays:
        for start, end in stay.runs:
            steps[stay.pool.id][start] += stay.gpus
            steps[stay.pool.id][end] -= stay.gpus
    return {pool_id: list(accumulate(changes[:-1])) for pool_id, changes in steps.items()}


def _overruns(scenario: Scenario, stays: list[_Stay], load: dict[str, list[int]]) -> Iterator[Violation]:
    """Each capacity or budget that is exceeded, with the scenario's field as its subject."""
    for index, pool in enumerate(scenario.pools):
        for slot, (held, capacity) in enumerate(zip(load[pool.id], pool.gpus, strict=True)):
            if capacity is not None and held > capacity:
                yield Violation(
                    f"pools[{index}].gpus",
                    f"{held} of {capacity} GPUs of {pool.id} are held in slot {slot}",
                    pool=pool.id,
                )
                break
    if scenario.rent_budget is not None:
        yield from _overspent("rent_budget", stays, 0, PeriodBudget(scenario.slots, scenario.rent_budget))
    yield from _overspent_periods("period_budgets", stays, scenario.period_budgets)
    for index, team in enumerate(scenario.teams):
        if team.budgets:
            of_team = [stay for stay in stays if stay.job.team == team.id]
            yield from _overspent_periods(f"teams[{index}].budgets", of_team, team.budgets, team.id)


def _overspent_periods(
    path: str, stays: list[_Stay], periods: Iterable[PeriodBudget], team: str | None = None
) -> Iterator[Violation]:
    first = 0
    for index, period in enumerate(periods):
        yield from _overspent(f"{path}[{index}].amount", stays, first, period, team)
        first = period.end


def _overspent(
    path: str, stays: list[_Stay], first: int, budget: PeriodBudget, team: str | None = None
) -> Iterator[Violation]:
    spent = sum(stay.spent_between(first, budget.end) for stay in stays)
    if spent > budget.amount + TOLERANCE:
        problem = f"rent and copying come to {spent:,.2f}, over the budget of {budget.amount:,.2f}"
        yield Violation(path, problem, team=team)


def _lateness(scenario: Scenario, job: Job, stay: _Stay | None) -> int:
    if job.deadline is not None:
        finish = stay.end if stay and not stay.slots_left else scenario.slots + 1
        return max(0, finish - job.deadline)
    if job.due is None:
        return 0
    if stay:
        return max(0, scenario.slots + stay.tail_slots - job.due)
    # A job that waits is taken to start as the horizon ends, on the fastest pool that could hold it.
    lengths = [
        shape(scenario, job, pool)[1]
        for pool in scenario.pools
        if not why_not(job, pool) and any(gpus is None or gpus >= job.gpus for gpus in pool.gpus)
    ]
    return max(0, max(scenario.slots, job.release) + min(lengths) - job.due) if lengths else 1


def _tiers(
    scenario: Scenario, stays: dict[str, _Stay], late_jobs: dict[str, int]
) -> tuple[tuple[int, int], ...]:
    missed, late_slots = [0] * NUM_TIERS, [0] * NUM_TIERS
    for job in scenario.jobs:
        if job.id in late_jobs:
            tier = 0 if job.priority == 1 else URGENT_TIER if job.urgent else job.priority
            missed[tier] += 1
            late_slots[tier] += late_jobs[job.id]
        if job.start_at is not None and job.id not in stays:
            missed[URGENT_TIER] += 1
    return tuple(zip(missed, late_slots, strict=True))


def _undone_value(job: Job, stay: _Stay | None) -> float:
    undone = job.work - (stay.work_in(stay.worked_slots) if stay else 0.0)
    if job.target is not None:
        undone += job.work - (stay.work_by(job.target) if stay else 0.0)
    return undone * job.value


def _move_costs(scenario: Scenario, stays: dict[str, _Stay]) -> Iterator[float]:
    for job in scenario.jobs:
        promise, stay = job.promised, stays.get(job.id)
        if promise and not job.pinned:
            kept = stay is not None and (stay.pool.id, stay.start) == (promise.pool, promise.start)
            if not kept:
                yield promise.move_cost
