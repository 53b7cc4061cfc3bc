"""Compiles the kernels, or loads them from the cache, by calling each once on a tiny problem."""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from planner.engine.arrays import build_model
from planner.engine.dive import dive
from planner.engine.jit import cache_folder
from planner.engine.kernels.cost import spending
from planner.engine.kernels.rng import new_rng
from planner.engine.kernels.rows import waiting_rows
from planner.engine.kernels.solution import COST, ScoredPlan
from planner.engine.local_search import LocalSearch
from planner.engine.problem import NUM_TIERS
from planner.engine.relaxation import Relaxation
from planner.engine.scenario import Job, Pool, Scenario, Site
from planner.engine.time_budget import Timebox, WorkClock


@cache
def load_kernels() -> None:
    with _second_compiler():
        _call_search_kernels()
    _call_other_kernels()


@contextlib.contextmanager
def _second_compiler() -> Iterator[None]:
    """Numba compiles on one thread, so while the cache is empty another process fills half of it."""
    folder, helper = cache_folder(), None
    if folder and not any(folder.rglob("lagrangian.*.nbi")):
        with contextlib.suppress(OSError):  # Whatever it leaves undone is compiled here afterwards.
            helper = subprocess.Popen(
                [sys.executable, "-m", "planner.engine.warmup"],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
    try:
        yield
        if helper:
            helper.wait()
    finally:
        if helper:
            helper.kill()
            helper.wait()


def _tiny() -> tuple[Relaxation, LocalSearch]:
    pool = Pool("pool", "site", "A100", 80, 1, "cuda", "own", (1,) * 4, (0.0,) * 4)
    jobs = tuple(Job(name, "", "", 0, ("site",), gpus=1, work=3, value=1) for name in "ab")
    problem = build_model(Scenario(4, 60, 0, (Site("site"),), (pool,), jobs)).problem
    weights, rng = np.ones((NUM_TIERS, 2)), new_rng(0)
    relaxation = Relaxation(problem, weights, rng)
    return relaxation, LocalSearch(relaxation, rng)


def _timebox(iterations: int) -> Timebox:
    return WorkClock(0.0, None, iterations, threading.Event()).timebox(1.0)


def _call_search_kernels() -> None:
    _, improver = _tiny()
    plan = improver.build(waiting_rows(improver.problem), _timebox(1))
    improver.ruin_and_recreate(plan, _timebox(1))
    improver.anneal(plan.rows, _timebox(1))


def _call_other_kernels() -> None:
    relaxation, improver = _tiny()
    rows = waiting_rows(relaxation.problem)
    relaxation.value(_timebox(1000))
    dive(relaxation, relaxation.rng, _timebox(1000))
    improver.break_ties(ScoredPlan(rows, np.zeros(COST + 1)), _timebox(1))
    spending(relaxation.problem, rows, np.zeros((len(rows), 0)))


if __name__ == "__main__":
    _call_other_kernels()
