"""Runs one search in the background, while the calling thread reports progress and polls for a cancel."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

import numpy as np

from planner.engine.arrays import Model, build_model, without_steering
from planner.engine.checker import Score, check
from planner.engine.kernels.solution import COST, new_solution
from planner.engine.plan import Placements, with_started
from planner.engine.problem import Floats, Ints
from planner.engine.result import Progress, Result, StopReason
from planner.engine.scenario import Scenario
from planner.engine.search import Goal, Search
from planner.engine.time_budget import WorkClock

POLL_SECONDS = 0.02
REPORT_SECONDS = 0.25
# A brief search with no more pairs of a job and a pool is over by the first poll, and needs no thread.
UNWATCHED_OPTIONS = 1_000


@dataclass(frozen=True)
class SolveOptions:
    """The arguments of `solve` that every search needs."""

    seconds: float | None
    iterations: int | None
    seed: int
    workers: int
    goal: Goal
    cancelled: Callable[[], bool]
    on_progress: Callable[[Progress], None]


def run_search(
    scenario: Scenario, options: SolveOptions, warm_start: Placements, priced: Result | None = None
) -> Result:
    """Solve a scenario whose jobs are independent, and have the checker accept the plan.

    The search starts from the slot prices of `priced`, an earlier result for the same pools.
    """
    began, halt = time.monotonic(), threading.Event()
    model = build_model(scenario)
    # Started jobs are most of a live scenario and the same in every plan, so only the last check covers them.
    unstarted = replace(scenario, jobs=model.jobs)

    def check_unstarted(placements: Placements) -> Score:
        return check(unstarted, (each for each in placements if each.job in unstarted.job_by_id))

    warm = check_unstarted(warm_start)
    invalid = {violation.job for violation in warm.violations}
    hints = model.rows(placement for placement in warm_start if placement.job not in invalid)
    clocks = [WorkClock(began, options.seconds, options.iterations, halt) for _ in range(options.workers)]
    search = Search(model.problem, clocks, options.seed, options.goal, _prices(model, priced))
    ends_at_once = clocks[0].is_brief and len(model.problem.options) <= UNWATCHED_OPTIONS
    stopped_by = search.run(hints) if ends_at_once else _run_watched(search, model, hints, options)

    placements = model.placements(search.plan.rows)
    score = check(scenario, placements)
    found = score if len(model.jobs) == len(scenario.jobs) else check_unstarted(placements)
    if score.violations:
        raise RuntimeError(f"the search made an invalid plan: {score.violations[0]}")
    started_cost = score.cost - found.cost
    # On a long horizon, the search cannot represent a placement with very many pauses.
    if warm.rank < found.rank and not (warm_score := check(scenario, warm_start)).violations:
        placements, score = warm_start, warm_score
    bound = None if search.bound is None else min(score.cost, search.bound + started_cost)
    hourly = (search.root.prices[:-1, : scenario.slots] / scenario.slot_hours).tolist()
    prices = dict(zip(scenario.pool_by_id, hourly, strict=True))
    return Result(placements, score, bound, prices, time.monotonic() - began, options.seed, stopped_by)


def _prices(model: Model, priced: Result | None) -> Floats | None:
    """A result's slot prices, laid out as the relaxation has them."""
    if priced is None:
        return None
    scenario = model.scenario
    prices = np.zeros((len(scenario.pools) + 1, max(scenario.slots, len(model.problem.budgets))))
    for row, pool in zip(prices, scenario.pools, strict=False):
        row[: scenario.slots] = priced.slot_prices[pool.id]
    return prices * scenario.slot_hours


def _run_watched(search: Search, model: Model, hints: Ints, options: SolveOptions) -> StopReason:
    began, halt = search.clocks[0].began, search.clocks[0].halt
    # The search's figures include steering costs and leave out the started jobs. Those reported do not.
    unsteered = without_steering(model.problem)
    only_started = replace(model.scenario, jobs=tuple(job for job in model.scenario.jobs if job.started))
    offset = check(only_started, with_started(only_started, ()))

    def report(seconds: float) -> None:
        plan = new_solution(unsteered, search.plan.rows)
        cost = float(plan.score[COST]) + offset.cost
        bound = None if search.bound is None else min(cost, search.bound + offset.cost)
        missed = int(((plan.late > 0) & unsteered.jobs["has_deadline"]).sum()) + sum(offset.missed)
        options.on_progress(Progress(seconds, search.stage, cost, bound, missed))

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
    return future.result()
