"""Large neighbourhood search: improves subproblems of the best plan, with adaptively chosen operators."""

from typing import Literal, NamedTuple

import numpy as np

from planner.engine.decomposition import Subproblem, extract, split
from planner.engine.dive import dive
from planner.engine.kernels.rng import Rng
from planner.engine.kernels.rows import OPTION
from planner.engine.kernels.solution import COST, ScoredPlan
from planner.engine.local_search import LocalSearch, best_of, scored
from planner.engine.problem import Floats, Ints, Problem, large_jobs
from planner.engine.relaxation import Relaxation
from planner.engine.shared_incumbent import IncumbentExchange
from planner.engine.time_budget import Timebox

DIVE_SHARE = 0.72
PRICE_SHARE = 0.2
MEMORY = 0.8  # The weight of an operator's past gains against its latest.


class Operator(NamedTuple):
    """How to improve a subproblem, of how many jobs, and with how many iterations for each of them."""

    name: Literal["ruin_and_recreate", "anneal", "dive"]
    jobs: int
    iterations: int
    with_large_jobs: bool


OPERATORS = (
    Operator("ruin_and_recreate", 400, 30, True),
    Operator("anneal", 300, 120, False),
    Operator("dive", 70, 150, False),
    Operator("dive", 250, 200, True),
)


def round_relaxation(
    root: Relaxation, rng: Rng, timebox: Timebox, exchange: IncumbentExchange | None = None
) -> ScoredPlan:
    """Round a relaxation to a valid plan: dive, then anneal all jobs but the large ones."""
    problem = root.problem
    hints = dive(root, rng, timebox.part(DIVE_SHARE), exchange)
    built = LocalSearch(root, rng).build(hints, timebox)
    # A job that the dive could not fit starts the annealing overbooked, rather than left out.
    members = ~large_jobs(problem) | (built.rows[:, OPTION] != hints[:, OPTION])
    if timebox.expired or not members.any():
        return built
    part = extract(problem, built.rows, members)
    relaxation = solve_relaxation(root, part, rng, timebox.part(PRICE_SHARE))
    rows = built.rows.copy()
    part.write(LocalSearch(relaxation, rng).anneal(part.read(hints), timebox).rows, rows)
    return best_of(built, scored(problem, rows))


def solve_relaxation(root: Relaxation, part: Subproblem, rng: Rng, timebox: Timebox) -> Relaxation:
    """Solve a subproblem's relaxation, starting from the whole problem's prices."""
    relaxation = Relaxation(part.problem, root.weights, rng, part.prices(root.prices))
    relaxation.value(timebox)
    relaxation.improve(timebox.part(0.5), 15)
    relaxation.improve(timebox, 25)
    relaxation.value(timebox)
    return relaxation


def improve(
    root: Relaxation, part: Subproblem, rows: Ints, operator: Operator, rng: Rng, timebox: Timebox
) -> Ints:
    """New rows for a subproblem, no worse than its old ones."""
    start = scored(part.problem, part.read(rows))
    relaxation = solve_relaxation(root, part, rng, timebox.part(PRICE_SHARE))
    improver = LocalSearch(relaxation, rng)
    if operator.name == "dive":
        found = round_relaxation(relaxation, rng, timebox)
    elif operator.name == "anneal":
        found = improver.anneal(start.rows, timebox)
    else:
        found = improver.ruin_and_recreate(start, timebox)
    return best_of(found, start).rows


class OperatorSelector:
    """Roulette-wheel selection of the next operator, by its recent gain for each iteration."""

    def __init__(self, problem: Problem, random: np.random.Generator) -> None:
        self.problem, self.random = problem, random
        self.gains = np.zeros(len(OPERATORS))
        self.untried = list(range(len(OPERATORS)))
        self.last = 0

    def choose(self, best: ScoredPlan, count: int) -> tuple[Operator, list[Subproblem]]:
        """The next operator, and up to `count` subproblems for it."""
        odds = self.gains + 0.1 * self.gains.sum() + 1e-30
        odds /= odds.sum()
        self.last = self.untried.pop(0) if self.untried else int(self.random.choice(len(odds), p=odds))
        operator = OPERATORS[self.last]
        if not count:
            return operator, []
        excluded = large_jobs(self.problem) & (not operator.with_large_jobs)
        # A small plan is often searched whole, as some improvements cross every cut.
        if len(best.rows) <= operator.jobs and self.random.random() < 0.5:
            count = 1
        return operator, split(self.problem, best.rows, count, operator.jobs, excluded, self.random)

    def reward(self, before: Floats, after: Floats) -> bool:
        """Note what the last operator did to the score. Returns whether it gained anything."""
        operator = OPERATORS[self.last]
        more_punctual = tuple(after[:COST]) < tuple(before[:COST])
        gain = self.problem.max_value if more_punctual else max(0.0, before[COST] - after[COST])
        self.gains *= 0.97
        rate = gain / (operator.jobs * operator.iterations)
        self.gains[self.last] = MEMORY * self.gains[self.last] + (1 - MEMORY) * rate
        return bool(gain > 1e-9 * self.problem.job_value)
