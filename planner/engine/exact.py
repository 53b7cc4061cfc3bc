"""Solves a tiny problem to proven optimality: CP-SAT picks one of each job's possible placements."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from planner.engine.arrays import without_steering
from planner.engine.kernels.cost import spending
from planner.engine.kernels.rows import OPTION, WAITING, row_width, runs_of
from planner.engine.kernels.solution import COST, ScoredPlan, new_solution
from planner.engine.problem import HUGE, PIN_TIER, ROUNDING, Floats, Ints, Problem
from planner.engine.time_budget import ITERATIONS_PER_SECOND, Timebox

MAX_JOBS = 30
MAX_COLUMNS = 3000
# CP-SAT takes whole numbers: money is counted in this many parts of the largest amount.
RESOLUTION = 1e11


class Optimum(NamedTuple):
    """The best plan, and the least cost without steering of any plan that is as punctual."""

    rows: Ints
    bound: float


def solve_exactly(problem: Problem, start: ScoredPlan, timebox: Timebox) -> Optimum | None:
    """Minimize the score level by level. None if the problem is too large, or the proof took too long."""
    if len(problem.jobs) > MAX_JOBS:
        return None
    columns = list(islice(_columns(problem, punctual=not start.score[:COST].any()), MAX_COLUMNS + 1))
    if len(columns) > MAX_COLUMNS or max(len(row) for _, row in columns) > row_width(problem):
        return None
    jobs = np.array([job for job, _ in columns], np.int32)
    rows = np.array([row + [0] * (row_width(problem) - len(row)) for _, row in columns], np.int32)
    scores, spent = _describe(problem, jobs, rows)
    model = _ColumnModel(problem, jobs, rows, spent, timebox)
    chosen = None
    for level in range(COST):
        if start.score[level:COST].any() or chosen is not None:
            if not scores[:, level].any():
                continue
            if (chosen := model.minimize(scores[:, level])) is None:
                return None
        model.limit(scores[:, level], 0 if chosen is None else scores[chosen, level].sum())
    if (chosen := model.minimize(_as_integers(scores[:, COST]))) is None:
        return None
    if (spent[chosen].sum(axis=0) > problem.budgets["amount"] + ROUNDING / 2).any():
        return None
    plain = without_steering(problem)
    costs = _describe(plain, jobs, rows)[0][:, COST]
    cheapest = chosen if plain is problem else model.minimize(_as_integers(costs))
    return Optimum(rows[chosen], 0.0 if cheapest is None else float(costs[cheapest].sum()))


def _describe(problem: Problem, jobs: Ints, rows: Ints) -> tuple[Floats, Floats]:
    """Each column's score, and what it takes from each budget."""
    record = problem.jobs[jobs]
    plan = new_solution(problem._replace(jobs=record), rows)
    scores, columns = np.zeros((len(rows), COST + 1)), np.arange(len(rows))
    scores[columns, 2 * record["tier"]], scores[columns, 2 * record["tier"] + 1] = plan.late > 0, plan.late
    scores[:, 2 * PIN_TIER] += record["must_start"] & (rows[:, OPTION] == WAITING)
    scores[:, COST] = plan.cost
    spent = np.zeros((len(rows), len(problem.budgets)))
    spending(problem, rows, spent)
    return scores, spent


def _as_integers(money: Floats) -> Floats:
    """Money scaled to integers."""
    return np.round(money * RESOLUTION / max(float(money.max()), 1e-30))


def _columns(problem: Problem, punctual: bool) -> Iterator[tuple[int, list[int]]]:
    """Every placement that the rules allow, by job. With `punctual`, none that misses a deadline."""
    for index, job in enumerate(problem.jobs):
        yield index, [WAITING, 0]
        end = min(problem.slots, job["deadline"]) if punctual else problem.slots
        for option in range(job["first_option"], job["end_option"]):
            for edges in _PlacementEnumerator(problem, option, int(end)).placements():
                yield index, [option, len(edges) // 2, *edges]


class _PlacementEnumerator:
    """Enumerates the placements of one option, each as the edges of its runs."""

    def __init__(self, problem: Problem, index: int, end: int) -> None:
        self.problem, self.option, self.end = problem, problem.options[index], end
        self.job, pool = problem.jobs[self.option["job"]], self.option["pool"]
        has_room = problem.capacity[pool] >= self.option["gpus"]
        self.fits = (has_room & problem.may_hold[self.job["window"]]).tolist()
        self.can_start = (problem.can_start[pool] | ~self.option["start_limited"]).tolist()
        self.rent = (problem.rent_before[pool] * self.option["billed_gpus"]).tolist()
        self.length, self.pauses = int(self.option["length"]), int(self.job["max_pauses"])
        self.allowance = float(self.job["cost_limit"] - self.option["copy_cost"]) + ROUNDING / 2

    def placements(self) -> Iterator[list[int]]:
        for start in range(self.option["first_start"], self.option["last_start"] + 1):
            yield from self._extend([], start, 0, 0.0)

    def _extend(self, edges: list[int], start: int, done: int, paid: float) -> Iterator[list[int]]:
        working_from = start + self.problem.resume if edges else start
        for end in range(start + 1, min(self.end, working_from + self.length - done) + 1):
            rent, worked = paid + self.rent[end] - self.rent[start], done + end - working_from
            if not (self.can_start[start] and self.fits[end - 1]) or rent > self.allowance:
                return
            if end <= working_from:
                continue
            if worked == self.length or end == self.problem.slots:
                if self.job["checkpointable"] or rent * self.length / worked <= self.allowance:
                    yield [*edges, start, end]
            elif len(edges) // 2 < self.pauses:
                yield [*edges, start, end]
                for restart in range(end + 1, self.end):
                    yield from self._extend([*edges, start, end], restart, worked, rent)


class _ColumnModel:
    """The set-partitioning model for CP-SAT, with one Boolean for each column."""

    def __init__(self, problem: Problem, jobs: Ints, rows: Ints, spent: Floats, timebox: Timebox) -> None:
        from ortools.sat.python import cp_model  # Takes half a second, and most solves do without.

        self.sat: Any = cp_model
        self.model, self.timebox = self.sat.CpModel(), timebox
        self.taken = [self.model.new_bool_var("") for _ in rows]
        for job in range(len(problem.jobs)):
            self.model.add_exactly_one(self.taken[column] for column in np.flatnonzero(jobs == job))
        self._add_pool_capacity(problem, rows)
        self._add_budgets(problem, spent)

    def _add_pool_capacity(self, problem: Problem, rows: Ints) -> None:
        holders: dict[tuple[int, int], list[int]] = defaultdict(list)
        for column, row in enumerate(rows):
            for start, end in runs_of(row):
                pool = int(problem.options["pool"][row[OPTION]])
                for slot in range(start, end):
                    holders[pool, slot].append(column)
        for cell, columns in holders.items():
            if problem.capacity[cell] < HUGE / 2:
                gpus = np.zeros(len(rows))
                gpus[columns] = problem.options["gpus"][rows[columns, OPTION]]
                self.limit(gpus, problem.capacity[cell])

    def _add_budgets(self, problem: Problem, spent: Floats) -> None:
        for index, amount in enumerate(problem.budgets["amount"] + ROUNDING / 2):
            # Rounded in the plan's favour, so that no valid plan is cut off.
            scale = RESOLUTION / max(amount, spent[:, index].max())
            self.limit(np.floor(spent[:, index] * scale), math.ceil(amount * scale))

    def _sum(self, factors: Floats) -> Any:
        columns = np.flatnonzero(factors)
        terms = [self.taken[column] for column in columns]
        return self.sat.LinearExpr.weighted_sum(terms, factors[columns].astype(np.int64).tolist())

    def limit(self, factors: Floats, most: float) -> None:
        if factors.sum() > most:
            self.model.add(self._sum(factors) <= int(most))

    def minimize(self, factors: Floats) -> Ints | None:
        """The columns of a proven optimum, in the order of their jobs."""
        timebox, solver = self.timebox, self.sat.CpSolver()
        if timebox.expired:
            return None
        self.model.minimize(self._sum(factors))
        settings = solver.parameters
        settings.num_workers, settings.linearization_level = 1, 2
        settings.cp_model_presolve = settings.catch_sigint_signal = False
        settings.cp_model_probing_level = settings.symmetry_level = 0
        left = (1 - timebox.progress()) * timebox.iterations
        settings.max_deterministic_time = left / ITERATIONS_PER_SECOND
        finished = threading.Event()

        def stop_in_time() -> None:
            while not finished.wait(0.02):
                if timebox.expired:
                    solver.stop_search()

        threading.Thread(target=stop_in_time, daemon=True).start()
        try:
            status = solver.solve(self.model)
        finally:
            finished.set()
        timebox.spend(solver.deterministic_time * ITERATIONS_PER_SECOND)
        if status != self.sat.OPTIMAL:
            return None
        return np.flatnonzero([solver.value(taken) for taken in self.taken]).astype(np.int32)
