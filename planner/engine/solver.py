"""The optimizer's entry point."""

from collections.abc import Callable, Iterable

from planner.engine.plan import Placement
from planner.engine.result import Progress, Result
from planner.engine.scenario import Job, Pool, Scenario, Site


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
    """Return the best plan found. Raises ScenarioError if the pinned jobs alone exceed a capacity or budget."""
    from planner.engine.search import search  # Loads Numba.

    return search(scenario, seconds, iterations, seed, workers, tuple(warm_start), cancelled, on_progress)


def warm_up() -> None:
    """Compile the kernels, or load them from the cache."""
    pool = Pool("pool", "site", "A100", 80, 1, "cuda", "own", (1,) * 4, (0.0,) * 4)
    jobs = tuple(Job(name, "", "", 0, ("site",), gpus=1, work=3, value=1) for name in "ab")
    solve(Scenario(4, 60, 0, (Site("site"),), (pool,), jobs), seconds=None, iterations=10, workers=1)
