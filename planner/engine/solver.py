"""The optimizer's entry point."""

import importlib
from collections.abc import Callable, Iterable

from planner.engine.plan import SlotPlacement
from planner.engine.result import Progress, Result
from planner.engine.scenario import Scenario


def solve(
    scenario: Scenario,
    *,
    seconds: float | None = 10,
    iterations: int | None = None,
    seed: int = 0,
    workers: int = 2,
    warm_start: Iterable[SlotPlacement] = (),
    cancelled: Callable[[], bool] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    needs_bound: bool = True,
) -> Result:
    """Return the best plan found within `seconds` and `iterations`, whichever ends first.

    The plan passes `check`, and is no worse than `warm_start` if that does; what is stale in a warm start
    is dropped. With `seconds=None`, the same `iterations`, `seed` and `workers` give the same plan.
    `cancelled` and `on_progress` are called on the calling thread. Loading the kernels is not timed.
    Without `needs_bound`, the bound gets no last push, which is most of a very short solve.

    Raises ScenarioError if the pinned jobs alone exceed a capacity or a budget, and ValueError if there
    is no limit or no worker.
    """
    if seconds is None and iterations is None:
        raise ValueError("give seconds or iterations")
    if workers < 1:
        raise ValueError("workers must be at least 1")
    from planner.engine.phases import Stages, needs_stages
    from planner.engine.progress import Supervisor
    from planner.engine.warmup import load_kernels

    load_kernels()
    cancelled, on_progress = cancelled or (lambda: False), on_progress or (lambda _: None)
    if needs_stages(scenario):
        stages = Stages(scenario, seconds, iterations, seed, workers, needs_bound, cancelled, on_progress)
        return stages.run(tuple(warm_start))
    supervisor = Supervisor(scenario, seconds, iterations, seed, workers, tuple(warm_start), needs_bound)
    return supervisor.run(cancelled, on_progress)


def warm_up() -> None:
    """Load OR-Tools and the kernels, which the first call on a machine compiles."""
    from planner.engine.warmup import load_kernels

    load_kernels()
    importlib.import_module("ortools.sat.python.cp_model")
