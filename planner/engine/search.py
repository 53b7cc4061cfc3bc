"""The order of a solve's stages, and the threads that run them. docs/optimizer.md explains the method.

Workers exchange results only between stages, so that a solve limited by iterations repeats exactly.
"""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import call
from typing import Any, Literal

import numpy as np

from planner.engine.arrays import without_steering
from planner.engine.bound import Bounder, least_lateness
from planner.engine.deadline_repair import repair_deadlines
from planner.engine.exact import solve_exactly
from planner.engine.kernels.rng import Rng, generator, new_rng
from planner.engine.kernels.solution import COST, ScoredPlan
from planner.engine.lns import OperatorSelector, improve, round_relaxation
from planner.engine.local_search import LocalSearch, best_of, scored
from planner.engine.problem import Floats, Ints, Problem
from planner.engine.relaxation import Relaxation
from planner.engine.result import Stage, StopReason
from planner.engine.shared_incumbent import IncumbentExchange
from planner.engine.time_budget import Timebox, WorkClock

# The penalty for a miss in each tier, as a multiple of `max_value`; being late by the whole horizon adds half
# as much. Penalties only guide the search: plans are always compared in the score's exact order.
MISS_PENALTIES = 16_000, 2_000, 250, 10
# For each stage: its largest share of the solve, and the most iterations that it can use for each job.
PRICE_SHARE, PRICE_ITERATIONS = 0.15, 70
ROUNDING_SHARE, ROUNDING_ITERATIONS = 0.9, 4000
REPAIR_SHARE, REPAIR_ITERATIONS = 0.15, 300
QUICK_REPAIR_SHARE, QUICK_REPAIR_ITERATIONS = 0.1, 100
SHORT_PRICE_SHARE = 0.22  # In place of PRICE_SHARE, in a short solve.
BRIEF_PRICE_SHARE, BOUND_PRICE_SHARE = 0.35, 0.8
LEAST_PRICE_ITERATIONS = 4  # For each job. A brief solve with fewer goes without prices.
FEW_JOBS, RECREATE_ITERATIONS = 100, 150  # The iterations are for each job.
LNS_SHARE = 0.1  # For one round.
BOUND_SHARE = 0.3  # Of the LNS rounds, at most, work on the bound.
GRACE_SECONDS, GRACE_ITERATIONS = 0.15, 5_000
# A search stalls after this many iterations without a gain, times the square of the number of jobs.
STALL_ITERATIONS = 300

Task = Callable[[Timebox], Any]
Goal = Literal["plan", "bound", "both"]


class Search:
    """One search of independent jobs. Another thread may read `stage`, `best` and `bound` while it runs."""

    def __init__(
        self, problem: Problem, clocks: Sequence[WorkClock], seed: int, goal: Goal, prices: Floats | None
    ) -> None:
        """`prices` are those of a similar problem, to start from."""
        self.problem, self.clocks, self.goal = problem, clocks, goal
        self.rng = [new_rng(seed, worker) for worker in range(len(clocks))]
        self.weights = np.outer(MISS_PENALTIES, (1, 0.5 / problem.slots)) * problem.max_value
        self.root = Relaxation(problem, self.weights, self.rng[0], prices)
        self.improver = LocalSearch(self.root, self.rng[-1])
        self.stage: Stage = "start"
        self.best: ScoredPlan | None = None
        self.bound: float | None = None  # On cost without steering.
        self.value = -math.inf  # The relaxation's: a bound on cost, steering and penalties together.
        self.unavoidable: Floats = np.zeros(COST)  # The lateness that no plan avoids.
        self.bounder: Bounder | None = None
        self.proven = False
        self.workers = len(clocks)
        self.threads = ThreadPoolExecutor(len(clocks), "engine")

    def run(self, hints: Ints) -> StopReason:
        """Search from the placements in `hints`, which may not fit together."""
        with self.threads:
            try:
                return self._stages(hints)
            except BaseException:
                self.clocks[0].halt.set()  # So that the other workers stop too.
                raise

    def _stages(self, hints: Ints) -> StopReason:
        clock = self.clocks[0]
        self.best = self.improver.build(hints, clock.timebox(1.0))
        self.unavoidable = least_lateness(self.problem, self.plan, clock.timebox(1.0))
        for stage in (self._price, self._recreate, self._solve_exactly, self._round):
            if not self._ended():
                stage()
        stalled = not self._ended() and self._improve()
        self._finish()
        if clock.halt.is_set():
            return "cancelled"
        if self.proven or stalled:
            return "optimal" if self.proven else "stalled"
        return "iterations" if clock.iterations is not None and clock.spent >= clock.iterations else "time"

    def _in_parallel(self, tasks: Sequence[Task], share: float, at_most: float = math.inf) -> list[Any]:
        """Run one task on each worker, for the next `share` of the solve."""
        timeboxes = [clock.timebox(share, at_most) for clock in self.clocks]
        if len(tasks) == 1 or self.workers == 1:
            results = list(map(call, tasks, timeboxes))
        else:
            results = list(self.threads.map(call, tasks, timeboxes))
        spent = max(clock.spent for clock in self.clocks)
        for clock in self.clocks:
            clock.spent = spent + 1
        return results

    @property
    def plan(self) -> ScoredPlan:
        assert self.best is not None
        return self.best

    def _ended(self) -> bool:
        """Whether the limit is reached or the plan is proven optimal. Brings the bound up to date."""
        score = self.plan.score
        # With the least lateness that there can be, the relaxation's value bounds cost plus steering.
        bound = max(0.0, self.value - float(self.weights.flatten() @ self.unavoidable))
        if (score[:COST] == self.unavoidable).all():
            self.proven |= bool(score[COST] <= bound + 1e-7 * (bound + self.problem.job_value))
            if self.value > -math.inf and without_steering(self.problem) is self.problem:
                self._raise_bound(score[COST] if self.proven else bound)
        if self.bounder:
            self._raise_bound(self.bounder.bound)
        return self.proven or self.clocks[0].expired

    def _raise_bound(self, bound: float) -> None:
        self.bound = max(float(bound), self.bound or 0.0)

    def _price(self) -> None:
        """Solve the relaxation, while another worker improves the first plan or works on the bound."""
        self.stage, num_jobs = "price", len(self.problem.jobs)
        if len(self.problem.options) < 20_000:
            # At zero prices each job has the fleet to itself, which proves a quiet day's plan optimal.
            self._in_parallel([self._evaluate], 1.0)
        if self._ended() or not self._affords_prices():
            return

        def price(timebox: Timebox) -> None:
            for rounds in (5, 15, 30, 30, 30):
                self.root.improve(timebox, rounds)
                self._evaluate(timebox)
                if timebox.expired:
                    break

        tasks: list[Task] = [price, partial(self.improver.ruin_and_recreate, self.plan)]
        has_moves = self.goal != "plan" and self.workers > 1 and self.problem.jobs["move_cost"].any()
        if needs_own_prices := has_moves and self._late_tier(self.plan) is None:
            # The price of moves distorts the root's prices, so the bound is better found from scratch.
            tasks[1] = self._current_bounder().work
        # All later stages depend on good prices, so a short solve gives pricing a larger share.
        share = np.clip(PRICE_ITERATIONS * num_jobs / self.clocks[0].total, PRICE_SHARE, SHORT_PRICE_SHARE)
        if self.goal == "bound" or self.clocks[0].is_brief:
            share = BOUND_PRICE_SHARE if self.goal == "bound" else BRIEF_PRICE_SHARE
        _, *improved = self._in_parallel(tasks, float(share), PRICE_ITERATIONS * (num_jobs + 10))
        self.best = self.plan if needs_own_prices else best_of(self.plan, *improved)

    def _affords_prices(self) -> bool:
        clock = self.clocks[0]
        return not clock.is_brief or clock.total >= LEAST_PRICE_ITERATIONS * len(self.problem.jobs)

    def _evaluate(self, timebox: Timebox) -> None:
        if (value := self.root.value(timebox)) is not None:
            self.value = max(self.value, value)

    def _recreate(self) -> None:
        """Ruin and recreate, guided by the prices: all of a brief solve, or a while for few jobs."""
        is_brief, num_jobs = self.clocks[0].is_brief, len(self.problem.jobs)
        if not is_brief and num_jobs > FEW_JOBS:
            return

        def recreate(rng: Rng, timebox: Timebox) -> ScoredPlan:
            improver, start = LocalSearch(self.root, rng), self.plan
            if self._affords_prices():
                start = best_of(start, improver.build(self.root.largest_columns(), timebox))
            return improver.ruin_and_recreate(start, timebox)

        tasks = [partial(recreate, rng) for rng in self.rng]
        self.best = best_of(
            *self._in_parallel(tasks, 1.0, math.inf if is_brief else RECREATE_ITERATIONS * num_jobs)
        )

    def _solve_exactly(self) -> None:
        (optimum,) = self._in_parallel([partial(solve_exactly, self.problem, self.plan)], 0.4, 100_000)
        if optimum:
            self.best, self.proven = scored(self.problem, optimum.rows), True
            self._raise_bound(optimum.bound)

    def _round(self) -> None:
        """Round the relaxation to a plan on every worker, and repair its deadlines."""
        self.stage = "settle"
        num_jobs = len(self.problem.jobs)
        share = ROUNDING_SHARE * (1 - self.clocks[0].used()) / (2 if self.root.overloaded else 1)
        workers = zip(self.rng, IncumbentExchange.for_workers(len(self.rng)), strict=True)
        tasks = [partial(round_relaxation, self.root, rng, exchange=exchange) for rng, exchange in workers]
        found = self._in_parallel(tasks, share, ROUNDING_ITERATIONS * num_jobs)
        if all(self._late_tier(plan) is not None for plan in found):
            # Otherwise a far costlier first plan would win for a deadline that a few moves can save.
            starts = zip(self.rng, found, strict=True)
            tasks = [partial(LocalSearch(self.root, rng).ruin_and_recreate, plan) for rng, plan in starts]
            found = self._in_parallel(tasks, QUICK_REPAIR_SHARE, QUICK_REPAIR_ITERATIONS * num_jobs)
        rounded = best_of(*found)
        if tuple(rounded.score[:COST]) > tuple(self.plan.score[:COST]):
            rounded = self._repaired(rounded)
        self.best = best_of(self.plan, rounded)

    def _late_tier(self, plan: ScoredPlan) -> int | None:
        """The first tier in which a plan is later than it has to be."""
        levels = np.flatnonzero(plan.score[:COST] != self.unavoidable)
        return int(levels[0]) // 2 if len(levels) else None

    def _repaired(self, plan: ScoredPlan) -> ScoredPlan:
        """A more punctual plan, or else the same one."""
        if (tier := self._late_tier(plan)) is None:
            return plan
        tasks = [partial(repair_deadlines, self.root, plan, tier, rng) for rng in self.rng]
        repaired = self._in_parallel(tasks, REPAIR_SHARE, REPAIR_ITERATIONS * (len(plan.rows) + 5))
        return best_of(plan, *repaired)

    def _improve(self) -> bool:
        """Run LNS rounds, some of them on the bound, until the solve ends. Returns whether it stalled."""
        self.stage = "polish"
        selector = OperatorSelector(self.problem, generator(self.rng[0]))
        stall_limit = max(STALL_ITERATIONS * len(self.problem.jobs) ** 2, 5_000)
        without_gain, rounds, bound_rounds = 0.0, 0, 0
        next_repair, interval = 0, 2
        while not self._ended():
            # Deadline repair leaves the other jobs poorly placed, so it is not begun near the end.
            if rounds >= next_repair and self.clocks[0].used() < 1 - REPAIR_SHARE:
                before, self.best = self.plan, self._repaired(self.plan)
                interval = 2 * interval if self.plan is before else 1
                next_repair = rounds + interval
            bounder = self._current_bounder()
            if without_gain > stall_limit and bounder.finished:
                return True
            is_bounding = not bounder.finished and bound_rounds <= BOUND_SHARE * rounds * len(self.clocks) / 2
            gained, iterations = self._run_round(selector, bounder if is_bounding else None)
            without_gain = 0.0 if gained else without_gain + iterations
            rounds, bound_rounds = rounds + 1, bound_rounds + is_bounding
        return False

    def _run_round(self, selector: OperatorSelector, bounder: Bounder | None) -> tuple[bool, int]:
        """Give each worker a subproblem, or one of them the bound. Returns any gain, and the iterations."""
        operator, parts = selector.choose(self.plan, len(self.clocks) - (bounder is not None))
        tasks: list[Task] = [
            partial(improve, self.root, part, self.plan.rows, operator, rng)
            for part, rng in zip(parts, self.rng, strict=False)
        ]
        iterations = operator.iterations * (5 + max((len(part.jobs) for part in parts), default=0))
        if bounder:
            tasks.append(bounder.work)
            iterations = max(iterations, PRICE_ITERATIONS * (len(self.problem.jobs) + 10))
        found = self._in_parallel(tasks, LNS_SHARE, iterations)
        rows, before = self.plan.rows.copy(), self.plan.score
        for part, part_rows in zip(parts, found, strict=False):
            part.write(part_rows, rows)
        self.best = scored(self.problem, rows)
        return selector.reward(before, self.plan.score), iterations

    def _current_bounder(self) -> Bounder:
        lateness = self.plan.score[:COST]
        if self.bounder is None or not self.bounder.suits(lateness):
            self.bounder = Bounder(self.root, lateness, self.unavoidable, new_rng(int(self.rng[0][0])))
        return self.bounder

    def _finish(self) -> None:
        """Break ties and raise the bound once more. This may run a little over the limit."""
        first = self.clocks[0]
        if first.halt.is_set():
            return
        seconds, iterations = (None, GRACE_ITERATIONS) if first.seconds is None else (GRACE_SECONDS, None)
        self.clocks = [WorkClock(time.monotonic(), seconds, iterations, first.halt) for _ in range(2)]
        tasks: list[Task] = [partial(self.improver.break_ties, self.plan)]
        if self.goal != "plan" and (self.bound is None or not self.proven):
            tasks.append(self._current_bounder().work)
        self.best = self._in_parallel(tasks, 1.0)[0]
        self._ended()
