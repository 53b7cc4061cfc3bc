"""Runs the stages of a solve on worker threads."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from planner.engine.bound import binding_weights, least_lateness
from planner.engine.checker import check, require_room_for_pinned
from planner.engine.dive import dive
from planner.engine.kernels.booking import COST
from planner.engine.modelling import build_model, without_steering
from planner.engine.plan import Placement
from planner.engine.polish import Polisher
from planner.engine.relaxation import Relaxation
from planner.engine.result import Progress, Result, Stage, StopReason
from planner.engine.scenario import Scenario


def search(
    scenario: Scenario,
    seconds: float | None,
    iterations: int | None,
    seed: int,
    workers: int,
    warm_start: tuple[Placement, ...],
    cancelled: Callable[[], bool] | None,
    on_progress: Callable[[Progress], None] | None,
) -> Result:
    began = time.monotonic()
    require_room_for_pinned(scenario)
    model = build_model(scenario)
    weights = np.array([[16, 1], [8, 0.5], [4, 0.25], [2, 0.1]]) * model.top_value
    root = Relaxation(model, model.problem, weights, seed)
    history: list[Progress] = []
    halt: list[StopReason] = []

    def used() -> float:
        return 1.0 if halt else 0.0 if seconds is None else (time.monotonic() - began) / max(seconds, 1e-9)

    root.improve(3)
    root.value()
    polishers = [Polisher(model, root.guide(), weights, seed * workers + n) for n in range(workers)]
    unfit = {violation.job for violation in check(scenario, warm_start).violations}
    wishes = model.rows(placement for placement in warm_start if placement.job not in unfit)
    for polisher in polishers:
        polisher.build(wishes)
    bound = None

    def best() -> Polisher:
        return min(polishers, key=lambda polisher: tuple(polisher.best_score))

    def report(stage: Stage) -> None:
        score = check(scenario, model.placements(best().best_rows.copy()))
        history.append(Progress(time.monotonic() - began, stage, score.cost, bound, sum(score.missed)))
        if on_progress:
            on_progress(history[-1])

    def run(stage: Stage, task: Callable[[int], None], count: int) -> None:
        with ThreadPoolExecutor(count) as threads:
            futures = [threads.submit(task, n) for n in range(count)]
            while wait(futures, 0.1).not_done:
                if cancelled and cancelled():
                    halt.append("cancelled")
                if time.monotonic() - began > history[-1].seconds + 0.5:
                    report(stage)
            for future in futures:
                future.result()

    def price(_: int) -> None:
        for _ in range(8):
            if used() < 0.2:
                root.improve(10)
                root.value()

    def improve(n: int) -> None:
        polisher = polishers[n]
        if n or not warm_start:
            fresh = Polisher(model, guide, weights, seed * workers + n)
            fresh.build(dive(root, seed * workers + n, lambda: used() > 0.7))
            if tuple(fresh.best_score) < tuple(polisher.best_score):
                polishers[n] = polisher = fresh
        polisher.guide, moves = guide, 0
        while (
            len(polisher.movable)
            and (done := max(used(), 0 if iterations is None else (moves + 1) / (iterations + 1))) < 1
        ):
            polisher.run(200, model.job_value * 0.05 * 0.05**done)
            moves += 200

    report("start")
    run("price", price, 1)
    guide = root.guide()
    bound = max(0.0, root.value() - float(weights.flatten() @ (least := least_lateness(model))))
    bound = bound if not least.any() and without_steering(model.problem) is model.problem else None
    run("polish", improve, workers)
    lateness = best().best_score[:COST]
    binding = binding_weights(weights, lateness, least)
    proof = Relaxation(model, without_steering(model.problem), binding, seed)
    proof.improve(1)
    proof.mix.market[1] = root.mix.market[1]
    placements = model.placements(best().best_rows)
    score = check(scenario, placements)
    assert not score.violations, score.violations
    pinned = (
        check(scenario, model.placements(model.waiting_rows())).cost
        - model.problem.jobs["waiting_cost"].sum()
    )
    bound = min(score.cost, max(0.0, proof.value() - float(binding.flatten() @ lateness) + float(pinned)))
    report("done")
    prices = guide.prices[:, : scenario.slots] / scenario.slot_hours
    slot_prices = {pool.id: prices[index].tolist() for index, pool in enumerate(scenario.pools)}
    reason: StopReason = halt[0] if halt else "time" if used() >= 1 else "iterations"
    return Result(
        placements, score, bound, slot_prices, tuple(history), time.monotonic() - began, seed, reason
    )
