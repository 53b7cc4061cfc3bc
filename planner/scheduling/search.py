"""Makes a plan: promises by construction, then a search for a cheaper plan that fits racks and nodes."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from planner.engine import Progress, Result, SlotPlacement, check, solve, without_fairness
from planner.scheduling.construction import construct, promised_jobs, with_promises, wrongs_inference
from planner.scheduling.deferred_rent import with_rent_deferred
from planner.scheduling.dependencies import in_chains
from planner.scheduling.free_capacity import Candidate, FreeCapacity, candidates_for
from planner.scheduling.lateness import avoidably_late, late_jobs
from planner.scheduling.needless_rent import ends_needless_rent, with_needless_rent_released
from planner.scheduling.placements import to_placements
from planner.scheduling.placer import Objective, Placer, Scored, objective_of, plan_objective
from planner.scheduling.racks import Unplaceable, assign_racks
from planner.scheduling.replan_triggers import Considered
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.scenario_jobs import deadline_fields
from planner.scheduling.snapshot import Placement, Placements
from planner.scheduling.teams import over_budget

RACK_ROUNDS = 4
REPAIR_SECONDS = 0.4
# A repair that adds no more than this share to the cost is not worth another search.
CLOSE_ENOUGH = 0.005


@dataclass(frozen=True)
class SolveLimits:
    """With `iterations` the clock is ignored, and the answer repeats exactly."""

    seconds: float
    iterations: int | None = None
    threads: int = 2
    needs_bound: bool = True
    cancelled: Callable[[], bool] | None = None

    def brief(self) -> "SolveLimits":
        """For a search that only repairs an answer."""
        return replace(self, seconds=min(self.seconds, REPAIR_SECONDS), needs_bound=False)


@dataclass(frozen=True)
class SolveResult:
    """`lower_bound` holds for `problem`, which knows no nodes, so the gap to it includes what they cost.

    `decided` has all waiting jobs that were placed, but need not have those that have started.
    `is_held_back` says that a better plan was passed over, to give a job what its preview said.
    """

    problem: PlanningProblem
    decided: Placements
    result: Result
    lower_bound: float | None
    is_held_back: bool = False

    @cached_property
    def placements(self) -> Placements:
        """The whole plan, with every started job."""
        return {**to_placements(self.problem, ()), **self.decided}

    @property
    def considered(self) -> set[tuple[int, int]]:
        """The id and revision of each job that was waiting when the search began."""
        return {(job.id, job.revision) for job in self.problem.snapshot.jobs.values() if job.is_waiting}

    def improves_on(self, previous: Placements, considered: Considered, *, minds_fairness: bool) -> bool:
        """Whether it is worth moving jobs for, although no fact has changed since that plan."""
        if not self.considered.issubset(considered):
            return True
        gain = saving(self, previous.values(), minds_fairness=minds_fairness)
        threshold = self.problem.snapshot.rules.saving_threshold
        return gain > 0 and (gain >= threshold or ends_needless_rent(self.problem, self.decided))


def search(
    problem: PlanningProblem,
    limits: SolveLimits,
    start_from: Iterable[Placement],
    *,
    submitted: Collection[int] = (),
    is_hurried: bool = False,
    cancelled: Callable[[], bool] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> SolveResult:
    """The entry point of live planning, what-ifs and replays. `submitted` jobs get their previewed place.

    If it `is_hurried`, no other place is tried for them, and no bound is proven.
    """
    limits, start_from = replace(limits, cancelled=cancelled), list(start_from)
    if not is_hurried:
        problem = with_needless_rent_released(problem)
    answer = _search(problem, limits, start_from, submitted, is_hurried, on_progress)
    if (freed := problem.without_missed_start_limits(answer.decided)) is not problem:
        problem, start_from = freed, [*start_from, *answer.decided.values()]
        other = _search(problem, limits.brief(), start_from, submitted, is_hurried, None)
        answer = replace(other, lower_bound=None)
    if (late := avoidably_late(answer.problem, answer.decided)) and (exact := _without_margins(problem)):
        # A margin must not cost another job its deadline.
        other = _search(
            exact, limits.brief(), [*start_from, *answer.decided.values()], submitted, is_hurried, None
        )
        if len(avoidably_late(other.problem, other.decided)) < len(late):
            problem = problem.with_late_starts(other.decided).without_missed_start_limits(other.decided)
            return replace(other, problem=problem, lower_bound=None)
    return replace(answer, decided=with_rent_deferred(answer.problem.foreground, answer.decided))


def _without_margins(problem: PlanningProblem) -> PlanningProblem | None:
    """None if it has none."""
    changes = {}
    for row in problem.content["jobs"]:
        job = problem.job_snapshot(row["id"])
        if job.deadline and "wait_price" in row and not job.urgent and job.id not in problem.bundles:
            fields = deadline_fields(job.deadline, problem.horizon)
            if "start_by" in row or not fields.items() <= row.items():
                changes[row["id"]] = {"deadline": None, "due": None, "start_by": None} | fields
    return problem.with_rows("jobs", changes) if changes else None


def _search(
    problem: PlanningProblem,
    limits: SolveLimits,
    start_from: Iterable[Placement],
    submitted: Collection[int],
    is_hurried: bool,
    on_progress: Callable[[Progress], None] | None,
) -> SolveResult:
    whole, problem = problem, problem.reduced()
    previous = {placement.job_id: placement for placement in start_from}
    if not (submitted or promised_jobs(problem)):
        result = _solve(problem, limits, problem.slot_placements(previous.values()), on_progress)
        found = _on_nodes_within_budgets(problem, result.placements, limits, previous)
        return SolveResult(whole, found, result, result.lower_bound)
    constructed = construct(problem, previous, submitted)
    problem = constructed.problem
    given = Scored(problem, constructed.placements)
    warm_start = problem.slot_placements(given.placements.values() if previous else ())
    searched = _with_staying(problem, given.placements, submitted) if is_hurried else problem
    result = _solve(searched, limits, warm_start, on_progress)
    found = _on_nodes_within_budgets(searched, result.placements, limits, previous)
    if wrongs_inference(found, constructed):
        found = _searched_around_inference(constructed, limits)
    best = Scored(problem, found)
    plan = with_promises(best, given, constructed, submitted)
    bound = None if is_hurried else result.lower_bound
    if is_hurried or not submitted:
        return SolveResult(problem.restored(), plan.placements, result, bound)
    if not _is_close(problem, plan.objective, best.objective):
        around = Scored(problem, _searched_around(problem, plan.placements, submitted, limits))
        plan = min(plan, with_promises(around, given, constructed, submitted))
    return SolveResult(problem.restored(), plan.placements, result, bound, is_held_back=best < plan)


def _searched_around_inference(constructed: Placer, limits: SolveLimits) -> dict[int, Placement]:
    """A brief search in which inference stays as constructed. The engine knows no order among services."""
    problem, placements = constructed.problem, constructed.placements
    pools = {name: [entry.slots.pool] for name, entry in constructed.entries.items()}
    fixed = {block.id: {"pools": pools.get(block.id, [])} for block in problem.waiting_blocks}
    narrowed = problem.with_rows("jobs", fixed)
    result = _solve(narrowed, limits.brief(), problem.slot_placements(placements.values()))
    return _on_nodes_within_budgets(narrowed, result.placements, limits, placements)


def _searched_around(
    problem: PlanningProblem, placements: Placements, job_ids: Collection[int], limits: SolveLimits
) -> dict[int, Placement]:
    """A brief search in which those jobs stay, since it places the displaced ones better: with pauses."""
    narrowed = _with_staying(problem, placements, job_ids)
    result = _solve(narrowed, limits.brief(), problem.slot_placements(placements.values()))
    return _on_nodes_within_budgets(narrowed, result.placements, limits, placements)


def _with_staying(
    problem: PlanningProblem, placements: Placements, job_ids: Collection[int]
) -> PlanningProblem:
    """With those jobs pinned where they are placed."""
    names = {job.id for job in map(problem.job_for, job_ids) if job and job.throughput is None}
    staying = (placed for placed in problem.slot_placements(placements.values()) if placed.job in names)
    fixed = {
        each.job: {
            "pools": [each.pool],
            "start_at": each.runs[0][0],
            "gpu_choices": [each.gpus] if each.gpus else None,
        }
        for each in staying
    }
    return problem.with_rows("jobs", fixed)


def _on_nodes_within_budgets(
    problem: PlanningProblem, answer: Collection[SlotPlacement], limits: SolveLimits, previous: Placements
) -> dict[int, Placement]:
    fitted = fit_to_nodes(problem, answer, limits, previous)
    return _repaired(problem, fitted, answer) if over_budget(fitted, problem.snapshot) else fitted


def fit_to_nodes(
    problem: PlanningProblem, answer: Iterable[SlotPlacement], limits: SolveLimits, previous: Placements
) -> dict[int, Placement]:
    """The optimizer's answer on real nodes. If some jobs do not fit, the best of several repairs."""
    latest = wanted = _onto_slices(problem, answer)
    fitted, unplaceable = assign_racks(to_placements(problem, wanted), problem.snapshot)
    if not unplaceable:
        return fitted
    ideal = objective_of(problem, wanted)
    repairs = [_repaired(problem, fitted, wanted)]
    # The current plan was repaired too. Without it among the choices, every search would reshuffle it.
    if previous and not objective_of(problem, kept := problem.slot_placements(previous.values())).is_invalid:
        as_before = assign_racks(to_placements(problem, kept), problem.snapshot, previous)[0]
        repairs.insert(0, _repaired(problem, as_before, wanted))
    objectives = [plan_objective(problem, each) for each in repairs]
    narrowed = problem
    for _ in range(RACK_ROUNDS):
        best = min(objectives)
        if not unplaceable or _is_close(problem, best, ideal):
            break
        narrowed = _narrowed(narrowed, latest, unplaceable)
        result = _solve(narrowed, limits.brief(), narrowed.slot_placements(fitted.values()))
        latest = _onto_slices(narrowed, result.placements)
        fitted, unplaceable = assign_racks(to_placements(problem, latest), problem.snapshot, fitted)
        repairs.append(_repaired(problem, fitted, wanted))
        objectives.append(plan_objective(problem, repairs[-1]))
        # Only a deadline is worth another round after one that gained nothing.
        if objectives[-1] >= best and best._replace(cost=0) <= ideal:
            break
    return repairs[objectives.index(min(objectives))]


def _repaired(
    problem: PlanningProblem, fitted: Placements, wanted: Iterable[SlotPlacement]
) -> dict[int, Placement]:
    """`fitted`, with the other wanted jobs and their followers in the best places that nodes have left."""
    plan = Placer(problem)
    plan.adopt(fitted)
    return plan.completed(placed.job for placed in wanted)


def _onto_slices(problem: PlanningProblem, answer: Iterable[SlotPlacement]) -> list[SlotPlacement]:
    """Move each small job to the smallest slice on which it starts as soon and costs no more."""
    answer = list(answer)
    if not any(subpool.slice_key for subpool in problem.subpools.values()):
        return answer
    capacity = FreeCapacity(problem.scenario, answer)
    linked = in_chains(problem.snapshot.jobs.values())
    for at, placed in enumerate(answer):
        candidate, start = Candidate.of(problem.scenario, placed), placed.runs[0][0]
        job = candidate.job
        is_as_before = job.promised and (job.promised.pool, job.promised.start) == (placed.pool, start)
        may_move = not (job.started or is_as_before or int(job.id) in linked)
        if may_move and problem.job_snapshot(job.id).gpu_share and placed == candidate.at(start):
            capacity.take(placed, -1)
            answer[at] = _smallest_slice(problem, capacity, candidate, start).at(start)
            capacity.take(answer[at])
    return answer


def _smallest_slice(
    problem: PlanningProblem, capacity: FreeCapacity, now: Candidate, start: int
) -> Candidate:
    """`now` if no smaller slice is as good."""

    def size(candidate: Candidate) -> float:
        return problem.subpools[candidate.pool.id].gpu_share

    late, cost = now.objectives(np.array([start]))
    smaller = (each for each in candidates_for(problem.scenario, now.job) if size(each) < size(now))
    for each in sorted(smaller, key=size) if start in capacity.starts(now) else ():
        new_late, new_cost = each.objectives(np.array([start]))
        if start in capacity.starts(each) and new_late <= late and new_cost <= cost:
            return each
    return now


def _solve(
    problem: PlanningProblem,
    limits: SolveLimits,
    warm_start: Iterable[SlotPlacement],
    on_progress: Callable[[Progress], None] | None = None,
) -> Result:
    """The bound and the progress count the jobs that a reduced problem leaves out. The score does not."""
    whole = problem.reduced_from if limits.needs_bound or on_progress else None
    cost, missed = (whole.background_score.cost, sum(whole.background_score.missed)) if whole else (0, 0)

    def raised(bound: float | None) -> float | None:
        return None if bound is None else bound + cost

    def of_whole(at: Progress) -> Progress:
        return replace(at, cost=at.cost + cost, lower_bound=raised(at.lower_bound), missed=at.missed + missed)

    result = solve(
        problem.scenario,
        seconds=None if limits.iterations else limits.seconds,
        iterations=limits.iterations,
        workers=limits.threads,
        warm_start=warm_start,
        needs_bound=limits.needs_bound,
        cancelled=limits.cancelled,
        on_progress=(lambda at: on_progress(of_whole(at))) if on_progress else None,
    )
    return replace(
        result, lower_bound=raised(result.lower_bound), history=tuple(map(of_whole, result.history))
    )


def _is_close(problem: PlanningProblem, objective: Objective, ideal: Objective) -> bool:
    if objective <= ideal._replace(cost=ideal.cost * (1 + CLOSE_ENOUGH)):
        return True
    score = problem.reduced_from.background_score if problem.reduced_from else None
    whole_cost = ideal.cost + (score.cost + score.steering_cost if score else 0)
    return objective <= ideal._replace(cost=ideal.cost + whole_cost * CLOSE_ENOUGH)


def saving(answer: SolveResult, previous: Iterable[Placement], *, minds_fairness: bool) -> float:
    """What the answer saves over keeping those placements: infinite if they are invalid or later.

    With `minds_fairness` also if they are less fair. An answer that is later or less fair saves nothing.
    """
    problem = answer.problem
    old = check(problem.scenario, problem.slot_placements(previous))
    new = check(problem.scenario, problem.slot_placements(answer.decided.values()))
    is_fairer = minds_fairness and new.precedence < old.precedence
    if old.violations or new.tiers < old.tiers or is_fairer:
        return float("inf")
    if new.precedence > old.precedence:
        return -float("inf")
    return old.cost + old.steering_cost - new.cost - new.steering_cost


def cost_of_fairness(problem: PlanningProblem, iterations: int) -> tuple[float, int]:
    """The money and the late jobs that fair shares and the starvation limit add.

    Both searches start from the current plan, are free to move any job, and get the same effort.
    """
    current = problem.snapshot.placements
    problem = problem.with_late_starts(current).without_missed_start_limits(current)
    jobs = tuple(replace(job, promised=None) for job in problem.scenario.jobs)
    fair = replace(problem.scenario, jobs=jobs)
    costs, late = [], []
    for scenario in (fair, without_fairness(fair)):
        result = solve(
            scenario,
            seconds=None,
            iterations=iterations,
            workers=1,
            warm_start=problem.current_plan,
            needs_bound=False,
        )
        costs.append(result.score.cost)
        late.append(len(late_jobs(problem, to_placements(problem, result.placements), result.score)))
    return max(0.0, costs[0] - costs[1]), max(0, late[0] - late[1])


def _narrowed(
    problem: PlanningProblem, answer: list[SlotPlacement], unplaceable: list[Unplaceable]
) -> PlanningProblem:
    """Take away the GPUs that those jobs could not use, so that some job has to keep clear of that time."""
    scenario = problem.scenario
    by_job = {placed.job: placed for placed in answer}
    after_all = FreeCapacity(scenario, answer).free
    after_started = FreeCapacity(scenario, problem.started).free
    sizes: dict[str, list[int]] = {}
    for each in unplaceable:
        placed = by_job[str(each.placement.bundle or each.placement.job_id)]
        pool, last = placed.pool, placed.runs[-1][1] - 1
        slots = problem.horizon.touching(each.start, each.end)
        short = min(Candidate.of(scenario, placed).gpus, each.gpus_short)
        gpus = sizes.setdefault(pool, [size or 0 for size in scenario.pool_by_id[pool].gpus])
        for slot in range(min(slots.start, last), min(slots.stop, last + 1)):
            fewer = min(after_all[pool][slot] + short, after_started[pool][slot])
            gpus[slot] -= int(fewer)
            after_started[pool][slot] -= fewer
            after_all[pool][slot] = 0
    return problem.with_rows("pools", {pool: {"gpus": gpus} for pool, gpus in sizes.items()})
