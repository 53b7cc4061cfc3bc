"""Runs one search in the background, while the calling thread reports progress and polls for a cancel."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from planner.engine.arrays import build_model, without_steering
from planner.engine.checker import check
from planner.engine.kernels.rows import waiting_rows
from planner.engine.kernels.solution import COST, new_solution
from planner.engine.plan import SlotPlacement
from planner.engine.result import Progress, Result
from planner.engine.scenario import Scenario
from planner.engine.search import Search
from planner.engine.time_budget import WorkClock

POLL_SECONDS = 0.02
REPORT_SECONDS = 0.25


@dataclass(frozen=True)
class SolveOptions:
    """The arguments of `solve` that every search needs."""

    seconds: float | None
    iterations: int | None
    seed: int
    workers: int
    needs_bound: bool
    cancelled: Callable[[], bool]
    on_progress: Callable[[Progress], None]


def run_search(scenario: Scenario, options: SolveOptions, warm_start: tuple[SlotPlacement, ...]) -> Result:
    """Solve a scenario whose jobs are independent, and have the checker accept the plan."""
    began, halt = time.monotonic(), threading.Event()
    model = build_model(scenario)
    warm_score = check(scenario, warm_start)
    invalid = {violation.job for violation in warm_score.violations}
    hints = model.rows(placement for placement in warm_start if placement.job not in invalid)
    clocks = [WorkClock(began, options.seconds, options.iterations, halt) for _ in range(options.workers)]
    search = Search(model.problem, clocks, options.seed, options.needs_bound)

    # The search's figures include steering costs and leave out the started jobs. Those reported do not.
    unsteered = without_steering(model.problem)
    only_started = replace(scenario, jobs=tuple(job for job in scenario.jobs if job.started))
    offset = check(only_started, model.placements(waiting_rows(model.problem)))

    def lower_bound(cost: float) -> float | None:
        return None if search.bound is None else min(cost, search.bound + offset.cost)

    def report(seconds: float) -> None:
        plan = new_solution(unsteered, search.plan.rows)
        cost = float(plan.score[COST]) + offset.cost
        missed = int(((plan.late > 0) & unsteered.jobs["has_deadline"]).sum()) + sum(offset.missed)
        options.on_progress(Progress(seconds, search.stage, cost, lower_bound(cost), missed))

    with ThreadPoolExecutor(1, "engine") as thread:
        future, next_report = thread.submit(search.run, hints), 0.0
        try:
            while wait([future], POLL_SECONDS).not_done:
                if not halt.is_set() and options.cancelled():
                    halt.set()
                if search.best is not None and (seconds := time.monotonic() - began) >= next_report:
                    next_report = seconds + REPORT_SECONDS
                    report(seconds)
        finally:
            halt.set()
    stopped_by = future.result()

    placements = model.placements(search.plan.rows)
    score = check(scenario, placements)
    if score.violations:
        raise RuntimeError(f"the search made an invalid plan: {score.violations[0]}")
    if not warm_score.violations and warm_score.rank < score.rank:
        # On a long horizon, the search cannot represent a placement with very many pauses.
        placements, score = warm_start, warm_score
    hourly = (search.root.prices[:-1, : scenario.slots] / scenario.slot_hours).tolist()
    prices = dict(zip(scenario.pool_by_id, hourly, strict=True))
    seconds = time.monotonic() - began
    return Result(placements, score, lower_bound(score.cost), prices, seconds, options.seed, stopped_by)
