"""The optimizer's entry point."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import replace

from planner.engine.checker import require_room_for_started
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
    Without `needs_bound`, the final work on the bound is skipped; it is most of a very short solve.

    Raises ScenarioError if the started jobs alone exceed a capacity or a budget, and ValueError if there
    is no limit or no worker.
    """
    if seconds is None and iterations is None:
        raise ValueError("give seconds or iterations")
    if workers < 1:
        raise ValueError("workers must be at least 1")
    from planner.engine.phases import PhasedSolve, needs_phases
    from planner.engine.progress import SolveOptions, run_search
    from planner.engine.warmup import load_kernels

    load_kernels()
    require_room_for_started(scenario)
    history: list[Progress] = []

    def report(progress: Progress) -> None:
        history.append(progress)
        if on_progress:
            on_progress(progress)

    cancelled = cancelled or (lambda: False)
    options = SolveOptions(
        seconds, iterations, seed, workers, "both" if needs_bound else "plan", cancelled, report
    )
    if needs_phases(scenario):
        result = PhasedSolve(scenario, options).run(tuple(warm_start))
    else:
        result = run_search(scenario, options, tuple(warm_start))
    report(Progress(result.seconds, "done", result.score.cost, result.lower_bound, sum(result.score.missed)))
    return replace(result, history=tuple(history))


def warm_up() -> None:
    """Load OR-Tools and the kernels, which the first call on a machine compiles."""
    from planner.engine.warmup import load_kernels

    load_kernels()
    importlib.import_module("ortools.sat.python.cp_model")
