"""Judges a plan against its scenario. Shares no code with the search."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from planner.engine import rules
from planner.engine.fair_share.check import TeamShare, overdue_starts, team_shares
from planner.engine.fields import ScenarioError
from planner.engine.plan import SlotPlacement
from planner.engine.rules import TOLERANCE, billed_gpus, copy_cost, rent_per_gpu, shape, why_not
from planner.engine.scenario import Job, Pool, Runs, Scenario, Started

# Lateness is compared tier by tier: priority 1, urgent jobs and planners' pins, priority 2, priority 3.
NUM_TIERS = 4
URGENT_TIER = 1
Tiers = tuple[tuple[int, int], ...]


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
    `steering_cost` is what the search minimizes beyond `cost`: moves, idle parts of instances, and rent
    past the horizon, the last two only for jobs without a `wait_price`. For jobs with one,
    `rent_adjustment` is their whole bill, by the second and to their end, less their rent inside the horizon.
    `waiting_cost` includes the `unplaced_cost`s.
    `shares` has an entry for each team with a share. `first_in_line` and `overdue` map
    the overdue jobs to their starts; the former go before the shares, and the latter after them.
    """

    violations: tuple[Violation, ...]
    missed: tuple[int, ...]
    late_slots: tuple[int, ...]
    tiers: Tiers
    late_jobs: Mapping[str, int]
    rent_on_demand: float
    rent_spot: float
    copying: float
    undone_value: float
    steering_cost: float
    own_busy: float | None
    shares: Mapping[str, TeamShare] = field(default_factory=dict)
    first_in_line: Mapping[str, int] = field(default_factory=dict)
    overdue: Mapping[str, int] = field(default_factory=dict)
    waiting_cost: float = 0.0
    opportunity_cost: float = 0.0
    rent_adjustment: float = 0.0

    @property
    def spend(self) -> float:
        """Rent and copying inside the horizon."""
        return self.rent_on_demand + self.rent_spot + self.copying

    @property
    def cost(self) -> float:
        assumed = self.undone_value + self.waiting_cost + self.opportunity_cost
        return self.spend + self.rent_adjustment + assumed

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


class Budget(NamedTuple):
    """A cap on what one team, or everyone, spends in a span of slots. `path` names its scenario field."""

    path: str
    first: int
    end: int
    amount: float
    team: str | None


def budgets_of(scenario: Scenario) -> Iterator[Budget]:
    if scenario.rent_budget is not None:
        yield Budget("rent_budget", 0, scenario.slots, scenario.rent_budget, None)
    owners = [(f"teams[{index}].budgets", team.budgets, team.id) for index, team in enumerate(scenario.teams)]
    for path, periods, team in [("period_budgets", scenario.period_budgets, None), *owners]:
        first = 0
        for index, period in enumerate(periods):
            yield Budget(f"{path}[{index}].amount", first, period.end, period.amount, team)
            first = period.end


class PlacedJob:
    """One well-formed placement, with the figures that follow from it."""

    def __init__(self, scenario: Scenario, job: Job, pool: Pool, runs: Runs, size: int | None) -> None:
        self.scenario, self.job, self.pool, self.runs, self.size = scenario, job, pool, runs, size
        self.start, self.end = runs[0][0], runs[-1][1]
        self.gpus, self.needed_slots = shape(scenario, job, pool, size)
        self.worked_slots = sum(end - start for start, end in runs) - scenario.resume_slots * (len(runs) - 1)
        self.slots_left = max(0, self.needed_slots - self.worked_slots)
        self.stops_early = self.slots_left > 0 and self.end < scenario.slots
        self.copying = copy_cost(scenario, job, pool)
        self.billed_gpus = billed_gpus(pool, self.gpus)
        one_gpu = sum([rent_per_gpu(scenario, pool, start, end) for start, end in runs])
        self.rent, self.bill = self.gpus * one_gpu, self.billed_gpus * one_gpu

    @property
    def placement(self) -> SlotPlacement:
        return SlotPlacement(self.job.id, self.pool.id, self.runs, self.size)

    def spent_from(self, budget: Budget) -> float:
        """What the budget counts: rent in whole instances, and copying, which is paid at the start."""
        copying = self.copying if budget.first <= self.start < budget.end else 0.0
        spans = ((max(start, budget.first), min(end, budget.end)) for start, end in self.runs)
        one_gpu = sum(rent_per_gpu(self.scenario, self.pool, start, end) for start, end in spans)
        return self.billed_gpus * one_gpu + copying

    def work_in(self, working_slots: int) -> float:
        pace = rules.work_per_slot(self.scenario, self.job, self.pool, self.gpus)
        return min(self.job.work, working_slots * pace)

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
        if self.job.wait_price is not None:
            return 0.0
        return self.bill - self.rent + (0.0 if self.job.due is None else self.tail_bill)

    @property
    def tail_bill(self) -> float:
        slots = self.scenario.slots
        return self.tail_slots * self.billed_gpus * rent_per_gpu(self.scenario, self.pool, slots - 1, slots)

    @property
    def rent_adjustment(self) -> float:
        if self.job.wait_price is None or self.pool.purchase == "own":
            return 0.0
        share = rules.costed_share(self.scenario, self.job, self.pool, self.gpus)
        return (self.bill + self.tail_bill) * share - self.rent

    @property
    def opportunity_cost(self) -> float:
        job, prices = self.job, self.pool.opportunity_price
        if prices is None or job.started:
            return 0.0
        one_gpu = sum(sum(prices[start:end]) for start, end in self.runs)
        if job.wait_price is not None:
            one_gpu += self.tail_slots * prices[-1]
        share = job.opportunity_share * rules.costed_share(self.scenario, job, self.pool, self.gpus)
        return one_gpu * self.gpus * self.scenario.slot_hours * share

    @property
    def waiting_cost(self) -> float:
        job, scenario = self.job, self.scenario
        if not job.wait_price or job.started:
            return 0.0
        finish = scenario.slots + self.tail_slots if self.slots_left else self.end
        return max(0, finish - rules.ideal_finish(scenario, job)) * scenario.slot_hours * job.wait_price

    def faults(self) -> Iterator[str]:
        job = self.job
        if refusal := why_not(job, self.pool):
            yield f"may not use {self.pool.id}: {refusal.value}"
        elif self.size and self.size not in rules.sizes_on(job, self.pool):
            yield f"may not use {self.size} GPUs of {self.pool.id}: {rules.Ineligibility.MACHINES.value}"
        if self.start < rules.earliest_start(self.scenario, job, self.pool):
            yield "starts before its release, or before its data has arrived"
        if not all(rules.may_start(job, self.pool, start) for start, _ in self.runs):
            yield f"starts a run in a slot in which {self.pool.id} starts none"
        if not all(rules.may_hold(job, start, end) for start, end in self.runs):
            yield "holds GPUs outside the times that it is limited to"
        if job.start_at not in (None, self.start):
            yield f"must start in slot {job.start_at}"
        if job.start_by is not None and self.start > job.start_by:
            yield f"must start by slot {job.start_by}"
        if job.throughput is not None and self.runs != ((job.release, job.deadline),):
            yield "must run exactly from its release to its deadline"
        if self.worked_slots > self.needed_slots:
            yield "holds GPUs after its work is done"
        if any(end - start <= self.scenario.resume_slots for start, end in self.runs[1:]):
            yield "has a run too short to do any work"
        if len(self.runs) - 1 + self.stops_early > job.max_pauses:
            yield f"pauses more than {job.max_pauses} times"
        if job.cost_ceiling is not None and self.committed() > job.cost_ceiling + TOLERANCE:
            yield "costs more than its ceiling"

    def committed(self) -> float:
        """What the cost limit counts. A job without checkpoints must also pay for its tail."""
        if self.slots_left and not self.job.checkpointable:
            return self.bill * self.needed_slots / max(1, self.worked_slots) + self.copying
        return self.bill + self.copying


def check(scenario: Scenario, placements: Iterable[SlotPlacement]) -> Score:
    """Score a plan and list every hard rule that it breaks."""
    violations: list[Violation] = []
    plan = _well_formed(scenario, placements, violations)
    finishes = {job_id: placed.end for job_id, placed in plan.items() if not placed.slots_left}
    for job in scenario.jobs:
        placed = plan.get(job.id)
        if job.started:
            if placed is None or Started(placed.pool.id, placed.runs, placed.size) != job.started:
                violations.append(_of_job(job.id, job.started.pool, "has started, and must stay where it is"))
        elif placed:
            violations.extend(_of_job(job.id, placed.pool.id, fault) for fault in placed.faults())
            violations.extend(
                _of_job(job.id, placed.pool.id, f"starts before job {other} has completed")
                for other in job.after
                if finishes.get(other, scenario.slots) > placed.start
            )
    load = _load(scenario, plan.values())
    violations.extend(_overruns(scenario, list(plan.values()), load))

    jobs = scenario.job_by_id
    late_jobs = {job.id: late for job in scenario.jobs if (late := _late_slots(scenario, job, plan))}
    missed = [(jobs[job_id].priority, late) for job_id, late in late_jobs.items() if jobs[job_id].due is None]
    late_by_priority = [[late for priority, late in missed if priority == level] for level in (1, 2, 3)]
    move_cost = sum(_move_costs(scenario, plan), 0.0)
    unplaced_cost = sum((job.unplaced_cost for job in scenario.jobs if job.id not in plan), 0.0)
    own_pools = [pool for pool in scenario.pools if pool.purchase == "own"]
    owned = sum(gpus or 0 for pool in own_pools for gpus in pool.gpus)
    has_fairness = scenario.teams or scenario.patience_hours is not None
    by_job = {job: each.placement for job, each in plan.items() if has_fairness}
    first_in_line, overdue = overdue_starts(scenario, by_job)
    return Score(
        violations=tuple(violations),
        missed=tuple(map(len, late_by_priority)),
        late_slots=tuple(map(sum, late_by_priority)),
        tiers=_tiers(scenario.jobs, plan, late_jobs),
        late_jobs=late_jobs,
        rent_on_demand=sum((each.rent for each in plan.values() if each.pool.purchase == "on_demand"), 0.0),
        rent_spot=sum((each.rent for each in plan.values() if each.pool.purchase == "spot"), 0.0),
        copying=sum((placed.copying for placed in plan.values()), 0.0),
        undone_value=sum((_undone_value(job, plan.get(job.id)) for job in scenario.jobs), 0.0),
        steering_cost=move_cost + sum(placed.unbilled_rent for placed in plan.values()),
        own_busy=sum(sum(load[pool.id]) for pool in own_pools) / owned if owned else None,
        shares=team_shares(scenario, by_job, finishes),
        first_in_line=first_in_line,
        overdue=overdue,
        waiting_cost=unplaced_cost + sum(placed.waiting_cost for placed in plan.values()),
        opportunity_cost=sum((placed.opportunity_cost for placed in plan.values()), 0.0),
        rent_adjustment=sum((placed.rent_adjustment for placed in plan.values()), 0.0),
    )


def started_jobs(scenario: Scenario) -> list[PlacedJob]:
    started = [(job, job.started) for job in scenario.jobs if job.started]
    return [
        PlacedJob(scenario, job, scenario.pool_by_id[where.pool], where.runs, where.gpus)
        for job, where in started
    ]


def require_room_for_started(scenario: Scenario) -> None:
    """Raise ScenarioError if the started jobs alone exceed a capacity or budget, so that no plan is valid."""
    plan = started_jobs(scenario)
    for overrun in _overruns(scenario, plan, _load(scenario, plan)):
        raise ScenarioError(overrun.subject, f"leaves no room for the pinned jobs: {overrun.problem}")


def _of_job(job: str, pool: str, problem: str) -> Violation:
    return Violation(f"job {job}", problem, job, pool)


def _well_formed(
    scenario: Scenario, placements: Iterable[SlotPlacement], violations: list[Violation]
) -> dict[str, PlacedJob]:
    plan: dict[str, PlacedJob] = {}
    for placement in placements:
        job, pool = scenario.job_by_id.get(placement.job), scenario.pool_by_id.get(placement.pool)
        edges = [-1, *(edge for run in placement.runs for edge in run), scenario.slots + 1]
        if job is None:
            fault = "is not in the scenario"
        elif pool is None:
            fault = f"is placed on {placement.pool}, which is not in the scenario"
        elif job.id in plan:
            fault = "is placed twice"
        elif not placement.runs or any(type(b) is not int or a >= b for a, b in pairwise(edges)):
            fault = "needs runs of whole slots that are in order, apart and inside the horizon"
        elif placement.gpus not in (job.gpu_choices or (None, job.gpus)):
            fault = f"needs one of its sizes as `gpus`: {', '.join(map(str, job.gpu_choices or [job.gpus]))}"
        else:
            size = placement.gpus if job.gpu_choices else None
            plan[job.id] = PlacedJob(scenario, job, pool, placement.runs, size)
            continue
        violations.append(_of_job(placement.job, placement.pool, fault))
    return plan


def _load(scenario: Scenario, plan: Iterable[PlacedJob]) -> dict[str, list[int]]:
    steps = {pool.id: [0] * (scenario.slots + 1) for pool in scenario.pools}
    for placed in plan:
        for start, end in placed.runs:
            steps[placed.pool.id][start] += placed.gpus
            steps[placed.pool.id][end] -= placed.gpus
    return {pool_id: list(accumulate(changes[:-1])) for pool_id, changes in steps.items()}


def _overruns(scenario: Scenario, plan: list[PlacedJob], load: dict[str, list[int]]) -> Iterator[Violation]:
    """Each capacity or budget that is exceeded, with the scenario's field as its subject."""
    for index, pool in enumerate(scenario.pools):
        for slot, (held, capacity) in enumerate(zip(load[pool.id], pool.gpus, strict=True)):
            if capacity is not None and held > capacity:
                problem = f"{held} of {capacity} GPUs of {pool.id} are held in slot {slot}"
                yield Violation(f"pools[{index}].gpus", problem, pool=pool.id)
                break
    by_team = defaultdict(list)
    for placed in plan:
        by_team[placed.job.team].append(placed)
    for budget in budgets_of(scenario):
        payers = plan if budget.team is None else by_team[budget.team]
        spent = sum(placed.spent_from(budget) for placed in payers)
        if spent > budget.amount + TOLERANCE:
            problem = f"rent and copying come to {spent:,.2f}, over the budget of {budget.amount:,.2f}"
            yield Violation(budget.path, problem, team=budget.team)


def _late_slots(scenario: Scenario, job: Job, plan: dict[str, PlacedJob]) -> int:
    placed = plan.get(job.id)
    if job.deadline is not None:
        finish = placed.end if placed and not placed.slots_left else scenario.slots + 1
        return max(0, finish - job.deadline)
    if job.due is None:
        return 0
    if placed:
        return max(0, scenario.slots + placed.tail_slots - job.due)
    # A job that waits is taken to start as the horizon ends, on the fastest pool that could hold it.
    lengths = [
        shape(scenario, job, pool, size)[1]
        for pool, size in rules.choices_for(job, scenario.pools)
        if any(gpus is None or gpus >= (size or job.gpus) for gpus in pool.gpus)
    ]
    least = int(job.start_by is not None and job.start_by < scenario.slots)
    return max(least, max(scenario.slots, job.release) + min(lengths) - job.due) if lengths else 1


def _tiers(jobs: Iterable[Job], plan: Container[str], late_jobs: dict[str, int]) -> Tiers:
    missed, late_slots = [0] * NUM_TIERS, [0] * NUM_TIERS
    for job in jobs:
        if job.id in late_jobs:
            tier = URGENT_TIER if job.urgent else job.priority
            if job.priority == 1:
                tier = 0
            missed[tier] += 1
            late_slots[tier] += late_jobs[job.id]
        if job.start_at is not None and job.id not in plan:
            missed[URGENT_TIER] += 1
    return tuple(zip(missed, late_slots, strict=True))


def _undone_value(job: Job, placed: PlacedJob | None) -> float:
    undone = job.work - (placed.work_in(placed.worked_slots) if placed else 0.0)
    if job.target is not None:
        undone += job.work - (placed.work_by(job.target) if placed else 0.0)
    return undone * job.value


def _move_costs(scenario: Scenario, plan: dict[str, PlacedJob]) -> Iterator[float]:
    for job in scenario.jobs:
        if (previous := job.promised) and not job.started:
            placed = plan.get(job.id)
            if placed is None or (placed.pool.id, placed.start) != (previous.pool, previous.start):
                yield previous.move_cost
