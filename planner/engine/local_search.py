"""Local search on whole plans: building a valid one, and three ways to improve it."""

import math

import numpy as np

from planner.engine.kernels import annealing, ruin_recreate, tie_break
from planner.engine.kernels.annealing import HISTORY, AnnealParams, AnnealState
from planner.engine.kernels.pricing import new_pricer
from planner.engine.kernels.rng import Rng, generator
from planner.engine.kernels.rows import EDGES, OPTION, WAITING, waiting_rows
from planner.engine.kernels.ruin_recreate import MAX_OPTIONS, new_move
from planner.engine.kernels.solution import COST, ScoredPlan, new_solution
from planner.engine.problem import HUGE, Ints, Problem, large_jobs
from planner.engine.relaxation import Relaxation
from planner.engine.time_budget import Timebox, batches

# A pair is a setting at the start and at the end of a run. Money is in multiples of `job_value` or
# `slot_value`. `AnnealParams` explains the settings of the annealing.
RECREATE_TEMPERATURE = 0.015, 0.001
ANNEAL_TEMPERATURE = 0.002, 0.0007
PRICE_WEIGHT = 0.4, 0.05
MARKUP = 0.05, 1.0
CONGESTION = 0.7, 2.0
RISE = 0.002, 0.01
LAST_RISE = 0.3
DECAY = 0.01
SWAPS = 0.7
PRICE_SCALING = 0.6
SHORTLIST_REACH = 0.07
MOVES_PER_ITERATION = 14
TIE_BREAK_PASSES = 4


def best_of(*plans: ScoredPlan) -> ScoredPlan:
    """The best plan, or the first of several that are equal."""
    return min(plans, key=lambda plan: tuple(plan.score))


def scored(problem: Problem, rows: Ints) -> ScoredPlan:
    return ScoredPlan(rows.copy(), new_solution(problem, rows).score)


def _interpolate(ends: tuple[float, float], progress: float) -> float:
    """Geometric interpolation."""
    return float(ends[0] * (ends[1] / ends[0]) ** progress)


class LocalSearch:
    """Each method takes a plan and returns a valid one. `build` and `anneal` accept an overbooked one."""

    def __init__(self, relaxation: Relaxation, rng: Rng) -> None:
        problem, guide, weights = relaxation.problem, relaxation.guide(), relaxation.weights
        self.problem, self.guide, self.weights, self.rng = problem, guide, weights, rng
        self.move = new_move(problem)
        # For a single job, one late slot must outweigh any money.
        self.pricer = new_pricer(problem, np.maximum(weights, 2 * problem.max_value))
        # Where deadlines compete for GPUs, prices are far above the money at stake, and the annealing's
        # temperature and overload penalties are scaled up with them.
        prices = guide.prices[:-1][guide.prices[:-1] > 0]
        mean_price = float(prices.mean()) if len(prices) else 0.0
        self.scale = max(1.0, PRICE_SCALING * mean_price / problem.slot_value)
        has_options = problem.jobs["first_option"] < problem.jobs["end_option"]
        self.movable = np.flatnonzero(has_options).astype(np.int32)
        # Bulky jobs are placed first. Jobs that pay for waiting differ far more in length than in GPUs.
        lengths = np.ones(len(problem.jobs))
        lengths[has_options] = problem.options["length"][problem.jobs["first_option"][has_options]]
        self.bulk = problem.jobs["size"] * np.where(problem.jobs["costed_to_end"], lengths, 1)

    def build(self, hints: Ints, timebox: Timebox) -> ScoredPlan:
        """Keep the hinted placements that fit, and place the other jobs greedily, the most urgent first."""
        problem, jobs = self.problem, self.problem.jobs
        plan = new_solution(problem, waiting_rows(problem))
        tier = np.where(jobs["must_start"], 1, np.where(jobs["waiting_late"] > 0, jobs["tier"], 9))
        order = np.lexsort((-self.bulk, tier)).astype(np.int32)
        # A large job that loses its place seldom finds another, so only inference goes before it.
        precedence = np.where(jobs["is_service"], 0, np.where(large_jobs(problem), 1, 2))
        ruin_recreate.insert_hints(problem, plan, order[np.argsort(precedence[order], kind="stable")], hints)
        for batch in batches(problem, order[plan.rows[order, OPTION] == WAITING], MAX_OPTIONS):
            ruin_recreate.insert_greedily(problem, plan, self.guide, self.pricer, self.move, batch)
            timebox.spend(len(batch) / 2)
            if timebox.clock.halt.is_set():
                break
        return ScoredPlan(plan.rows, plan.score)

    def ruin_and_recreate(self, start: ScoredPlan, timebox: Timebox) -> ScoredPlan:
        """Ruin and recreate with annealed acceptance. It also trades one missed deadline for another."""
        problem, best = self.problem, ScoredPlan(start.rows.copy(), start.score.copy())
        problem = problem._replace(jobs=problem.jobs.copy())
        problem.jobs["size"] = self.bulk
        plan = new_solution(problem, start.rows)
        moves = max(1, min(200, 20_000 // problem.slots, math.ceil(timebox.iterations)))
        while len(self.movable) and (progress := timebox.progress()) < 1:
            temperature = problem.job_value * _interpolate(RECREATE_TEMPERATURE, progress)
            # A deadline is saved at any cost in the end, but the cheap ways get the first chance.
            max_cost_rise = _interpolate((problem.job_value / 2, 10 * problem.max_value), 2 * progress)
            tools = self.guide, self.pricer, self.move, self.rng
            late = self.movable[plan.late[self.movable] > 0]
            # Late jobs are picked more often: together, up to as often as all the others.
            repeats = min(50, len(self.movable) // max(1, len(late)))
            picks = np.concatenate((self.movable, late.repeat(repeats)))
            ruin_recreate.improve(problem, plan, *tools, picks, best, moves, temperature, max_cost_rise)
            timebox.spend(moves)
        return best

    def anneal(self, rows: Ints, timebox: Timebox) -> ScoredPlan:
        """Simulated annealing with penalized overbooking, which closes the gaps in a tight plan."""
        problem, state, random = self.problem, self._anneal_state(), generator(self.rng)
        plan, best = new_solution(problem, rows), ScoredPlan(rows.copy(), np.full(COST + 1, HUGE))
        pricer = new_pricer(problem, self.weights)
        median_size = max(1.0, float(np.median(problem.jobs["size"])))
        sweeps = max(1, 300_000 // (problem.slots * len(rows)))
        while len(self.movable) and (progress := timebox.progress()) < 1:
            # In the last fifth, penalties rise steeply to remove what overbooking is left.
            ending = max(0.0, progress - 0.8) / 0.2
            rise = _interpolate((_interpolate(RISE, progress), LAST_RISE), ending)
            params = AnnealParams(
                temperature=self.scale * problem.job_value * _interpolate(ANNEAL_TEMPERATURE, progress),
                price_weight=_interpolate(PRICE_WEIGHT, progress),
                markup=_interpolate(MARKUP, progress),
                congestion=self.scale * problem.slot_value / median_size * _interpolate(CONGESTION, progress),
                rise=self.scale * problem.slot_value * rise,
                decay=DECAY,
                swaps=SWAPS,
            )
            order = random.permutation(self.movable)[: 3_000_000 // problem.slots]
            annealing.anneal(problem, plan, state, pricer, self.move, self.rng, params, order, best, sweeps)
            timebox.spend(sweeps * (1 + len(order)) / MOVES_PER_ITERATION)
        return best_of(best, self.build(plan.rows, timebox))

    def _anneal_state(self) -> AnnealState:
        problem, guide, options = self.problem, self.guide, self.problem.options
        area = options["gpus"] * np.minimum(options["length"], problem.slots)
        reach = self.scale * SHORTLIST_REACH * (problem.job_value + problem.slot_value * area) / 2
        promising = guide.option_cost - guide.job_cost[options["job"]] <= reach
        shortlist = np.maximum(2, np.bincount(options["job"][promising], minlength=len(problem.jobs)))
        shortlist = np.minimum(shortlist, problem.jobs["end_option"] - problem.jobs["first_option"])
        option_on = np.full((len(problem.jobs), len(problem.capacity) + 1), -1, np.int32)
        option_on[options["job"], options["pool"]] = np.arange(len(options))
        costs = np.zeros((HISTORY + 1, *guide.prices.shape))
        return AnnealState(guide, costs, shortlist.astype(np.int32), option_on)

    def break_ties(self, start: ScoredPlan, timebox: Timebox) -> ScoredPlan:
        """Break ties in favour of no pause, an early start and the home site, while time is left."""
        problem, plan = self.problem, new_solution(self.problem, start.rows)
        pricer = new_pricer(problem, self.pricer.weights)
        for _ in range(TIE_BREAK_PASSES):
            moved = 0
            by_start = self.movable[np.argsort(plan.rows[self.movable, EDGES], kind="stable")]
            for batch in batches(problem, by_start):
                moved += tie_break.break_ties(problem, plan, pricer, self.move.choice, batch)
                if timebox.expired:
                    return ScoredPlan(plan.rows, plan.score)
            if not moved:
                break
        return ScoredPlan(plan.rows, plan.score)
