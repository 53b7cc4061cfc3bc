"""Runs the optimizer on a problem until its answer also fits the racks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from planner.engine import Placement, Progress, Result, check, shape, solve
from planner.planning.bookings import book
from planner.planning.facts import Booking
from planner.planning.problem import Problem
from planner.planning.racks import Misfit, assign_racks
from planner.planning.room import Room

RACK_ROUNDS = 4
RACK_ROUND_SECONDS = 0.4


@dataclass(frozen=True)
class Effort:
    """With `iterations` the clock is ignored, and the answer repeats exactly."""

    seconds: float
    iterations: int | None = None
    threads: int = 2
    needs_bound: bool = True


@dataclass(frozen=True)
class Answer:
    """`lower_bound` holds for `problem`; it is None when the racks forced a narrower one."""

    problem: Problem
    bookings: Mapping[int, Booking]
    result: Result
    lower_bound: float | None


def search(
    problem: Problem,
    effort: Effort,
    start_from: Iterable[Booking],
    *,
    cancelled: Callable[[], bool] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Answer:
    def run(narrowed: Problem, seconds: float, warm_start: Iterable[Placement], show: bool) -> Result:
        return solve(
            narrowed.scenario,
            seconds=None if effort.iterations else seconds,
            iterations=effort.iterations,
            workers=effort.threads,
            warm_start=warm_start,
            needs_bound=effort.needs_bound,
            cancelled=cancelled,
            on_progress=on_progress if show else None,
        )

    first = run(problem, effort.seconds, problem.placements(start_from), True)
    narrowed, result = problem, first
    for rounds_left in reversed(range(RACK_ROUNDS + 1)):
        bookings, misfits = assign_racks(book(problem, result.placements), problem.snapshot)
        if not (misfits and rounds_left):
            break
        narrowed = _narrowed(narrowed, result.placements, misfits)
        result = run(narrowed, RACK_ROUND_SECONDS, result.placements, False)
    return Answer(problem, bookings, first, first.lower_bound if result is first and not misfits else None)


def saving(answer: Answer, standing: Iterable[Booking]) -> float:
    """What the answer saves over keeping those bookings: infinite if they are invalid or less punctual."""
    problem = answer.problem
    old = check(problem.scenario, problem.placements(standing))
    new = check(problem.scenario, problem.placements(answer.bookings.values()))
    if old.violations or new.tiers < old.tiers:
        return float("inf")
    if new.tiers > old.tiers:
        return -float("inf")
    return old.cost + old.steering_cost - new.cost - new.steering_cost


def _narrowed(problem: Problem, placements: Iterable[Placement], misfits: list[Misfit]) -> Problem:
    """Take the missing GPUs away in the slot where racks go down, so that some job has to avoid it."""
    scenario, placed = problem.scenario, {placement.job: placement for placement in placements}
    room = Room(scenario, placed.values())
    cuts: dict[str, list[int]] = {}
    for misfit in misfits:
        placement = placed[str(misfit.booking.lane or misfit.booking.job_id)]
        pool = scenario.pool_by_id[placement.pool]
        slot = min(problem.horizon.slot_of(misfit.at), placement.runs[-1][1] - 1)
        held = shape(scenario, scenario.job_by_id[placement.job], pool)[0]
        gpus = cuts.setdefault(pool.id, [size or 0 for size in pool.gpus])
        gpus[slot] -= int(room.free[pool.id][slot]) + min(held, misfit.gpus_short)
        room.free[pool.id][slot] = 0
    pools = [row | {"gpus": cuts[row["id"]]} if row["id"] in cuts else row for row in problem.data["pools"]]
    return replace(problem, data=problem.data | {"pools": pools})
