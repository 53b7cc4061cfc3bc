"""A proven lower bound on the cost of every plan that is at least as punctual as a given one.

With a penalty on each level of lateness, the Lagrangian relaxation bounds cost plus penalties.
Subtracting the largest penalty that such a plan can have leaves a bound on its cost.
"""

import numpy as np

from planner.engine.arrays import without_steering
from planner.engine.kernels.rng import Rng, new_rng
from planner.engine.kernels.rows import OPTION, WAITING
from planner.engine.kernels.solution import COST, ScoredPlan, new_solution
from planner.engine.problem import NUM_TIERS, PIN_TIER, Floats, Problem
from planner.engine.relaxation import Relaxation
from planner.engine.time_budget import Timebox

ROUNDS = 20
STALL_STEPS = 4  # Steps without a gain, after which the bound is final.


def least_lateness(problem: Problem, best: ScoredPlan, timebox: Timebox) -> Floats:
    """The misses and late slots, by tier, that would remain if each job had the fleet to itself."""
    jobs = problem.jobs
    misses_pin = jobs["must_start"] & (best.rows[:, OPTION] == WAITING)
    late = (new_solution(problem, best.rows).late > 0) | misses_pin
    # Only a job with both a pin and a `due` can trade one level for another; nothing is claimed about it.
    late &= ~(jobs["must_start"] & jobs["has_due"])
    # A miss and a late slot each outweigh all money, so a job's least cost tells its least lateness.
    unit = 4 * problem.max_value
    alone = Relaxation(problem, np.full((NUM_TIERS, 2), unit), new_rng(0))
    alone.residual = problem
    alone.order, unavoidable = alone.order[late], np.zeros(COST)
    if late.any() and alone.value(timebox) is not None:
        for job, units in zip(jobs[late], np.floor(alone.master.job_cost[late] / unit + 0.25), strict=True):
            # A pinned start that cannot be kept costs one unit more than waiting does.
            if job["must_start"] and units > job["waiting_late"] + (job["waiting_late"] > 0):
                unavoidable[2 * PIN_TIER] += 1
                units -= 1
            if units:
                unavoidable[2 * job["tier"] : 2 * job["tier"] + 2] += 1, units - 1
    return unavoidable


def _binding_levels(lateness: Floats, unavoidable: Floats) -> int:
    """How many leading levels of lateness are at their minimum, and so equal in every better plan."""
    return int(np.argmax(np.append(lateness != unavoidable, True)))


class Bounder:
    """Raises the lower bound for plans no later than `lateness`. `unavoidable` is its minimum."""

    def __init__(self, root: Relaxation, lateness: Floats, unavoidable: Floats, rng: Rng) -> None:
        self.unavoidable, self.binding = unavoidable, _binding_levels(lateness, unavoidable)
        weights = root.weights.flatten()
        weights[self.binding :] = 0
        self.allowed = float(weights @ lateness)
        problem = without_steering(root.problem)
        if problem is root.problem and self.binding == COST:
            self.relaxation = root.fork(rng)
        else:
            # Prices that deadlines have driven up are a poor start once those deadlines no longer count.
            prices = root.prices if self.binding == COST else None
            self.relaxation = Relaxation(problem, weights.reshape(NUM_TIERS, 2), rng, prices)
        self.bound = 0.0
        self.idle = -1  # Steps since the last gain; -1 before the first evaluation.

    @property
    def finished(self) -> bool:
        return self.idle >= STALL_STEPS

    def suits(self, lateness: Floats) -> bool:
        """Whether the same levels bind for this lateness, so that a new bound would be no stronger."""
        return _binding_levels(lateness, self.unavoidable) == self.binding

    def work(self, timebox: Timebox) -> None:
        while not self.finished:
            if self.idle >= 0:
                self.relaxation.improve(timebox, ROUNDS)
            value = self.relaxation.value(timebox)
            if value is None:
                return
            self.idle = 0 if value - self.allowed > self.bound * (1 + 2e-5) else self.idle + 1
            self.bound = max(self.bound, value - self.allowed)
            if timebox.expired:
                return
