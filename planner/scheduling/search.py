"""Makes a plan: promises by construction, then a search for a cheaper plan that fits racks and nodes."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter

from planner.engine import Progress, Result, SlotPlacement, check, shape, solve
from planner.scheduling.construction import construct, with_promises
from planner.scheduling.free_capacity import Room
from planner.scheduling.node_repair import onto_slices, repaired
from planner.scheduling.placements import to_placements
from planner.scheduling.placer import Price, price_of
from planner.scheduling.racks import Misfit, assign_racks
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import Placement
from planner.scheduling.teams import over_budget

RACK_ROUNDS = 4
REPAIR_SECONDS = 0.4
# A repair that adds no more than this share to the cost is not worth another search.
CLOSE_ENOUGH = 0.005

_Fit = tuple[dict[int, Placement], list[Misfit]]


@dataclass(frozen=True)
class SolveLimits:
    """With `iterations` the clock is ignored, and the answer repeats exactly."""

    seconds: float
    iterations: int | None = None
    threads: int = 2
    needs_bound: bool = True

    def brief(self) -> "SolveLimits":
        """For a search that only repairs an answer."""
        return replace(self, seconds=min(self.seconds, REPAIR_SECONDS), needs_bound=False)


@dataclass(frozen=True)
class SolveResult:
    """`lower_bound` holds for `problem`, which knows no nodes, so the gap to it includes what they cost.

    `is_held_back` says that a better plan was passed over, to give a job what its preview said.
    """

    problem: PlanningProblem
    placements: Mapping[int, Placement]
    result: Result
    lower_bound: float | None
    is_held_back: bool = False


def search(
    problem: PlanningProblem,
    effort: SolveLimits,
    start_from: Iterable[Placement],
    *,
    submitted: Collection[int] = (),
    cancelled: Callable[[], bool] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> SolveResult:
    """The entry point of live planning, what-ifs and replays. `submitted` jobs get their previewed place."""
    standing = {placement.job_id: placement for placement in start_from}
    constructed = construct(problem, standing, submitted)
    warm_start = problem.slot_placements(constructed.placements.values() if standing else ())
    result = _solve(problem, effort, warm_start, cancelled, on_progress)
    found = _on_nodes_within_budgets(problem, result.placements, effort, standing, cancelled)
    placements = with_promises(found, constructed, submitted)
    best = _price(problem, found)
    if submitted and best._replace(cost=best.cost * (1 + CLOSE_ENOUGH)) < _price(problem, placements):
        around = with_promises(
            _searched_around(problem, placements, submitted, effort), constructed, submitted
        )
        placements = min(placements, around, key=lambda each: _price(problem, each))
    is_held_back = bool(submitted) and best < _price(problem, placements)
    return SolveResult(problem, placements, result, result.lower_bound, is_held_back)


def _searched_around(
    problem: PlanningProblem,
    placements: Mapping[int, Placement],
    job_ids: Collection[int],
    effort: SolveLimits,
) -> dict[int, Placement]:
    """A brief search in which those jobs stay, since it places the displaced ones better: with pauses."""
    slot_placements = problem.slot_placements(placements.values())
    names = {job.id for job in map(problem.job_for, job_ids) if job and job.throughput is None}
    fixed = {
        each.job: {"pools": [each.pool], "start_at": each.runs[0][0]}
        for each in slot_placements
        if each.job in names
    }
    rows = [row | fixed.get(row["id"], {}) for row in problem.data["jobs"]]
    narrowed = replace(problem, data=problem.data | {"jobs": rows})
    result = _solve(narrowed, effort.brief(), slot_placements, None)
    return _on_nodes_within_budgets(narrowed, result.placements, effort, placements)


def _on_nodes_within_budgets(
    problem: PlanningProblem,
    answer: Collection[SlotPlacement],
    effort: SolveLimits,
    standing: Mapping[int, Placement],
    cancelled: Callable[[], bool] | None = None,
) -> dict[int, Placement]:
    fitted = fit_to_nodes(problem, answer, effort, standing, cancelled)
    return repaired(problem, fitted, answer) if over_budget(fitted, problem.snapshot) else fitted


def fit_to_nodes(
    problem: PlanningProblem,
    answer: Iterable[SlotPlacement],
    effort: SolveLimits,
    standing: Mapping[int, Placement],
    cancelled: Callable[[], bool] | None = None,
) -> dict[int, Placement]:
    """The optimizer's answer on real nodes. If some jobs do not fit, the best of several repairs."""

    def fit(slot_placements: Iterable[SlotPlacement], earlier: Mapping[int, Placement] | None = None) -> _Fit:
        return assign_racks(to_placements(problem, slot_placements), problem.snapshot, earlier)

    def completed(fitted: Mapping[int, Placement]) -> tuple[Price, dict[int, Placement]]:
        placements = repaired(problem, fitted, wanted)
        return _price(problem, placements), placements

    slot_placements = wanted = onto_slices(problem, answer)
    fitted, misfits = fit(wanted)
    if not misfits:
        return fitted
    ideal, (price, best) = price_of(problem, wanted), completed(fitted)
    # The current plan was repaired too. Without it among the choices, every search would reshuffle it.
    if standing and not price_of(problem, kept := problem.slot_placements(standing.values())).is_invalid:
        price, best = min(completed(fit(kept, standing)[0]), (price, best), key=itemgetter(0))
    narrowed = problem
    for _ in range(RACK_ROUNDS):
        if not misfits or price <= ideal._replace(cost=ideal.cost * (1 + CLOSE_ENOUGH)):
            break
        narrowed = _narrowed(narrowed, slot_placements, misfits)
        result = _solve(narrowed, effort.brief(), narrowed.slot_placements(fitted.values()), cancelled)
        fitted, misfits = fit(slot_placements := onto_slices(narrowed, result.placements), fitted)
        before, (price, best) = price, min((price, best), completed(fitted), key=itemgetter(0))
        # Only a deadline is worth another round after one that gained nothing.
        if price == before and price._replace(cost=0) <= ideal:
            break
    return best


def _solve(
    problem: PlanningProblem,
    effort: SolveLimits,
    warm_start: Iterable[SlotPlacement],
    cancelled: Callable[[], bool] | None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Result:
    return solve(
        problem.scenario,
        seconds=None if effort.iterations else effort.seconds,
        iterations=effort.iterations,
        workers=effort.threads,
        warm_start=warm_start,
        needs_bound=effort.needs_bound,
        cancelled=cancelled,
        on_progress=on_progress,
    )


def _price(problem: PlanningProblem, placements: Mapping[int, Placement]) -> Price:
    return price_of(problem, problem.slot_placements(placements.values()))


def saving(answer: SolveResult, standing: Iterable[Placement], *, minds_fairness: bool) -> float:
    """What the answer saves over keeping those placements: infinite if they are invalid or later.

    With `minds_fairness` also if they are less fair. An answer that is later or less fair saves nothing.
    """
    problem = answer.problem
    old = check(problem.scenario, problem.slot_placements(standing))
    new = check(problem.scenario, problem.slot_placements(answer.placements.values()))
    is_fairer = minds_fairness and new.precedence < old.precedence
    if old.violations or new.tiers < old.tiers or is_fairer:
        return float("inf")
    if new.precedence > old.precedence:
        return -float("inf")
    return old.cost + old.steering_cost - new.cost - new.steering_cost


def _narrowed(
    problem: PlanningProblem, slot_placements: Iterable[SlotPlacement], misfits: list[Misfit]
) -> PlanningProblem:
    """Take away the GPUs that the misfits could not use, so that some job has to keep clear of that time."""
    scenario, placed = (
        problem.scenario,
        {slot_placement.job: slot_placement for slot_placement in slot_placements},
    )
    room, firm = Room(scenario, placed.values()), Room(scenario, problem.slot_placements(()))
    cuts: dict[str, list[int]] = {}
    for misfit in misfits:
        slot_placement = placed[str(misfit.placement.bundle or misfit.placement.job_id)]
        pool, last = scenario.pool_by_id[slot_placement.pool], slot_placement.runs[-1][1] - 1
        slots = problem.horizon.touching(misfit.start, misfit.end)
        held = shape(scenario, scenario.job_by_id[slot_placement.job], pool)[0]
        gpus = cuts.setdefault(pool.id, [size or 0 for size in pool.gpus])
        for slot in range(min(slots.start, last), min(slots.stop, last + 1)):
            cut = min(room.free[pool.id][slot] + min(held, misfit.gpus_short), firm.free[pool.id][slot])
            gpus[slot] -= int(cut)
            firm.free[pool.id][slot] -= cut
            room.free[pool.id][slot] = 0
    pools = [row | {"gpus": cuts[row["id"]]} if row["id"] in cuts else row for row in problem.data["pools"]]
    return replace(problem, data=problem.data | {"pools": pools})
