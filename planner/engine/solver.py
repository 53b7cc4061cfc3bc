"""The optimizer's entry point."""

from collections.abc import Callable, Iterable

from planner.engine.checker import check
from planner.engine.plan import Placement
from planner.engine.quota import quota_plan
from planner.engine.result import Progress, Result
from planner.engine.scenario import Scenario


def solve(
    scenario: Scenario,
    *,
    seconds: float | None = 10,
    iterations: int | None = None,
    seed: int = 0,
    workers: int = 2,
    warm_start: Iterable[Placement] = (),
    cancelled: Callable[[], bool] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Return a valid plan, for now by the quota rule."""
    placements = quota_plan(scenario)
    score = check(scenario, placements)
    progress = Progress(0.0, "done", score.cost, None, sum(score.missed))
    if on_progress:
        on_progress(progress)
    prices = {pool.id: [0.0] * scenario.slots for pool in scenario.pools}
    return Result(placements, score, None, prices, (progress,), 0.0, seed, "iterations")


def warm_up() -> None:
    """Compile the kernels, or load them from the cache."""
