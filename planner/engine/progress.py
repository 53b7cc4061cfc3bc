"""The calling thread's side of a solve: it passes a cancel on, reports progress and has the plan checked."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from planner.engine.arrays import build_model, without_steering
from planner.engine.checker import Score, check, require_room_for_pinned
from planner.engine.kernels.solution import COST, new_plan
from planner.engine.plan import SlotPlacement
from planner.engine.problem import Ints, Model, waiting_rows
from planner.engine.result import Progress, Result, Stage
from planner.engine.scenario import Scenario
from planner.engine.search import Search
from planner.engine.time_budget import Effort

POLL_SECONDS = 0.02
REPORT_SECONDS = 0.25


class Supervisor:
    def __init__(
        self,
        scenario: Scenario,
        seconds: float | None,
        iterations: int | None,
        seed: int,
        workers: int,
        warm_start: tuple[SlotPlacement, ...],
        needs_bound: bool = True,
    ) -> None:
        self.needs_bound = needs_bound
        self.scenario, self.seed, self.warm_start = scenario, seed, warm_start
        self.began, self.halt = time.monotonic(), threading.Event()
        self.efforts = [Effort(self.began, seconds, iterations, self.halt) for _ in range(workers)]
        self.history: list[Progress] = []
        self.running: tuple[Search, _Meter] | None = None

    def run(self, cancelled: Callable[[], bool], on_progress: Callable[[Progress], None]) -> Result:
        with ThreadPoolExecutor(1, "engine") as thread:
            future = thread.submit(self._solve)
            try:
                while wait([future], POLL_SECONDS).not_done:
                    if not self.halt.is_set() and cancelled():
                        self.halt.set()
                    if progress := self._news():
                        self.history.append(progress)
                        on_progress(progress)
            finally:
                self.halt.set()
        result = future.result()
        last = Progress(
            result.seconds, "done", result.score.cost, result.lower_bound, sum(result.score.missed)
        )
        on_progress(last)
        return replace(result, history=(*self.history, last))

    def _news(self) -> Progress | None:
        seconds = time.monotonic() - self.began
        if self.running is None or (self.history and seconds < self.history[-1].seconds + REPORT_SECONDS):
            return None
        search, meter = self.running
        if search.best is None:
            return None
        cost, missed = meter.read(search.best.rows)
        stage: Stage = search.stage
        return Progress(seconds, stage, cost, meter.bound(search.bound, cost), missed)

    def _solve(self) -> Result:
        scenario = self.scenario
        require_room_for_pinned(scenario)
        model = build_model(scenario)
        warm_score = check(scenario, self.warm_start)
        unfit = {violation.job for violation in warm_score.violations}
        wishes = model.rows(placement for placement in self.warm_start if placement.job not in unfit)
        search, meter = self.running = (
            Search(model.problem, self.efforts, self.seed, self.needs_bound),
            _Meter(model),
        )
        stopped_by = search.run(wishes)

        placements = model.placements(search.plan.rows)
        score = check(scenario, placements)
        if score.violations:
            raise RuntimeError(f"the search made an invalid plan: {score.violations[0]}")
        if not warm_score.violations and warm_score.rank < score.rank:
            # On a long horizon, the search cannot hold a job with very many pauses.
            placements, score = self.warm_start, warm_score
        prices = (search.root.prices[:-1, : scenario.slots] / scenario.slot_hours).tolist()
        return Result(
            placements=placements,
            score=score,
            lower_bound=meter.bound(search.bound, score.cost),
            slot_prices={pool.id: line for pool, line in zip(scenario.pools, prices, strict=True)},
            history=(),
            seconds=time.monotonic() - self.began,
            seed=self.seed,
            stopped_by=stopped_by,
        )


class _Meter:
    """Turns the search's figures, which leave the pinned jobs out, into the scenario's."""

    def __init__(self, model: Model) -> None:
        self.problem = without_steering(model.problem)
        pinned = replace(model.scenario, jobs=tuple(job for job in model.scenario.jobs if job.pinned))
        self.pinned: Score = check(pinned, model.placements(waiting_rows(model.problem)))

    def read(self, rows: Ints) -> tuple[float, int]:
        """A plan's cost and missed deadlines."""
        plan = new_plan(self.problem, rows)
        missed = int(((plan.late > 0) & self.problem.jobs["has_deadline"]).sum())
        return float(plan.score[COST]) + self.pinned.cost, missed + sum(self.pinned.missed)

    def bound(self, bound: float | None, cost: float) -> float | None:
        return None if bound is None else min(cost, bound + self.pinned.cost)
