"""The optimizer's entry point."""

import threading
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING

from planner.engine.checker import Score, check, require_room_for_pinned
from planner.engine.modelling import build_model
from planner.engine.pacing import Effort
from planner.engine.plan import Placement
from planner.engine.problem import Ints, Model, waiting_rows
from planner.engine.result import Progress, Result, Stage
from planner.engine.scenario import Job, Pool, Scenario, Site

if TYPE_CHECKING:
    from planner.engine.search import Search

REPORT_SECONDS = 0.25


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
    """Return the best plan found within `seconds` and `iterations`, whichever ends first.

    The plan passes `check`, and is no worse than `warm_start` if that does; what is stale in a warm start
    is dropped. With `seconds=None`, the same `iterations`, `seed` and `workers` give the same plan.
    `cancelled` and `on_progress` are called on the calling thread. Loading the kernels is not timed.

    Raises ScenarioError if the pinned jobs alone exceed a capacity or a budget, and ValueError if there
    is no limit or no worker.
    """
    if seconds is None and iterations is None:
        raise ValueError("give seconds or iterations")
    if workers < 1:
        raise ValueError("workers must be at least 1")
    _load_kernels()
    from planner.engine.search import Search

    began, halt = time.monotonic(), threading.Event()
    require_room_for_pinned(scenario)
    model, warm_start = build_model(scenario), tuple(warm_start)
    warm_score = check(scenario, warm_start)
    unfit = {violation.job for violation in warm_score.violations}
    wishes = model.rows(placement for placement in warm_start if placement.job not in unfit)

    reporter = _Reporter(model, began, halt, cancelled, on_progress)
    efforts = [Effort(began, seconds, iterations, halt) for _ in range(workers)]
    search = Search(model.problem, efforts, seed, reporter.poll)
    stopped_by = search.run(wishes)

    placements = model.placements(search.plan.rows)
    score = check(scenario, placements)
    if score.violations:
        raise RuntimeError(f"the search made an invalid plan: {score.violations[0]}")
    bound = search.bound
    if not warm_score.violations and warm_score.rank < score.rank:
        # On a long horizon, the search cannot hold a job with very many pauses.
        placements, score = warm_start, warm_score
    progress = reporter.report("done", score, bound)
    prices = (search.root.prices[:-1, : scenario.slots] / scenario.slot_hours).tolist()
    return Result(
        placements=placements,
        score=score,
        lower_bound=progress.lower_bound,
        slot_prices={pool.id: line for pool, line in zip(scenario.pools, prices, strict=True)},
        history=tuple(reporter.history),
        seconds=progress.seconds,
        seed=seed,
        stopped_by=stopped_by,
    )


class _Reporter:
    """Passes a cancel on to the workers, and their progress on to the caller."""

    def __init__(
        self,
        model: Model,
        began: float,
        halt: threading.Event,
        cancelled: Callable[[], bool] | None,
        on_progress: Callable[[Progress], None] | None,
    ) -> None:
        self.model, self.began, self.halt = model, began, halt
        self.cancelled, self.on_progress = cancelled, on_progress
        self.history: list[Progress] = []
        self.rows: Ints | None = None
        self.score: Score | None = None
        self.quiet_until = 0.0
        pinned = model.placements(waiting_rows(model.problem))
        # The search counts only the jobs that it may move.
        self.pinned_cost = check(model.scenario, pinned).cost - model.problem.jobs["waiting_cost"].sum()

    def poll(self, search: "Search") -> None:
        if self.cancelled and not self.halt.is_set() and self.cancelled():
            self.halt.set()
        now = time.monotonic()
        if search.best is None or self.halt.is_set() or now < self.quiet_until:
            return
        if self.score is None or search.best.rows is not self.rows:
            self.rows = search.best.rows
            self.score = check(self.model.scenario, self.model.placements(self.rows))
        # Checking a large plan holds the interpreter lock, so it is done less often.
        self.quiet_until = now + max(REPORT_SECONDS, 30 * (time.monotonic() - now))
        self.report(search.stage, self.score, search.bound)

    def report(self, stage: Stage, score: Score, bound: float | None) -> Progress:
        if bound is not None:
            bound = float(max(0.0, min(score.cost, bound + self.pinned_cost)))
        progress = Progress(time.monotonic() - self.began, stage, score.cost, bound, sum(score.missed))
        self.history.append(progress)
        if self.on_progress:
            self.on_progress(progress)
        return progress


def warm_up() -> None:
    """Load OR-Tools and the kernels, which the first call on a machine compiles."""
    import ortools.sat.python.cp_model  # noqa: F401

    _load_kernels()


@cache
def _load_kernels() -> None:
    from planner.engine.search import rehearse

    pool = Pool("pool", "site", "A100", 80, 1, "cuda", "own", (1,) * 4, (0.0,) * 4)
    jobs = tuple(Job(name, "", "", 0, ("site",), gpus=1, work=3, value=1) for name in "ab")
    rehearse(build_model(Scenario(4, 60, 0, (Site("site"),), (pool,), jobs)).problem)
