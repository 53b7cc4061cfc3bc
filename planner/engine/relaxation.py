"""The linear relaxation, whose dual values price every pool and slot. Any prices give a lower bound."""

import copy

import numpy as np

from planner.engine.kernels import lagrangian
from planner.engine.kernels.lagrangian import MAX_POOLS, MULTIPLIER, OVERLOAD, PRICE, Master
from planner.engine.kernels.pricing import new_pricer
from planner.engine.kernels.rng import Rng
from planner.engine.kernels.rows import OPTION, WAITING, row_width
from planner.engine.kernels.ruin_recreate import PriceGuide
from planner.engine.problem import HUGE, Floats, Ints, Problem
from planner.engine.time_budget import Timebox, batches

COLUMNS = 12  # For each job.
# At a step size of 1, a price doubles when the overload equals the pool's size. Large steps find the level
# of the prices fast and small ones converge, so the step size falls from the first value to the second.
STEP_SIZE = 1.0, 0.25
STEP_DECAY = 0.975  # In each round.
PACE = 0.5  # How far the multipliers move towards the prices in a sweep.
REACH = 0.3  # The largest reduced cost at which a pool is still tried, as a multiple of `slot_value`.
# While jobs have few columns they cannot avoid a price, which would then diverge. So prices have a cap,
# in typical prices, which grows in each round.
FIRST_CAP, CAP_GROWTH = 2.0, 1.35
OVERLOAD_PRICE = 50.0  # Times a typical price.
# The work of one round.
ITERATIONS_PER_JOB, ITERATIONS_PER_ROUND = 0.45, 8


class Relaxation:
    """A fractional plan and its prices, improved round by round.

    Prices are money for a GPU slot, by pool and slot, with one more row for a unit of each budget.
    `order` holds the jobs that may still move.
    """

    def __init__(self, problem: Problem, weights: Floats, rng: Rng, prices: Floats | None = None) -> None:
        self.problem, self.weights, self.rng = problem, weights, rng
        # What the kernels see. Budgets act through their prices alone, until a dive makes them hard.
        self.residual = problem._replace(budgets=problem.budgets.copy())
        self.residual.budgets["amount"] = HUGE
        num_jobs, (num_pools, slots) = len(problem.jobs), problem.capacity.shape
        limits = np.full((num_pools + 1, max(slots, len(problem.budgets))), HUGE)
        limits[:-1, :slots] = problem.capacity
        limits[-1, : len(problem.budgets)] = problem.budgets["amount"]
        self.limited = limits < HUGE / 2
        self.limits = np.where(self.limited, limits, 0)
        sizes = np.maximum(self.limits.max(axis=1), 1)
        sizes[-1] = max(self.limits[-1].max(), problem.job_value / 10)
        typical_price = np.append(np.full(num_pools, problem.slot_value), 1.0)
        self.per_unit = self.limited.any(axis=1) / sizes
        self.step_size, self.min_step_size = STEP_SIZE
        self.master = Master(
            columns=np.zeros((num_jobs, COLUMNS, row_width(problem)), np.int32),
            share=np.zeros((num_jobs, COLUMNS)),
            cost=np.zeros((num_jobs, COLUMNS)),
            num_columns=np.zeros(num_jobs, np.int32),
            duals=np.zeros((OVERLOAD + 1, *limits.shape)),
            step_scale=np.zeros(num_pools + 1),
            typical_price=typical_price,
            price_cap=np.zeros(num_pools + 1),
            option_cost=np.zeros(len(problem.options)),
            job_cost=np.zeros(num_jobs),
        )
        self.master.duals[OVERLOAD] = -limits
        self.prices = np.zeros(limits.shape) if prices is None else prices * self.limited
        self.master.duals[MULTIPLIER] = self.master.duals[PRICE] = self.prices
        self.master.price_cap[:] = FIRST_CAP * np.maximum(typical_price, self.prices.max(axis=1))
        self.cap_growth = CAP_GROWTH
        self.pricer = new_pricer(problem, weights)
        self.order = np.arange(num_jobs, dtype=np.int32)

    @property
    def overloaded(self) -> bool:
        """Whether deadlines compete for GPUs or money, which drives prices far above any rent."""
        return bool((self.prices.max(axis=1) > OVERLOAD_PRICE * self.master.typical_price).any())

    def improve(self, timebox: Timebox, rounds: int) -> None:
        """Run up to `rounds` rounds. `prices` becomes their mean, which is steadier than any one of them."""
        total, done = np.zeros_like(self.prices), 0
        master, reach = self.master, REACH * self.problem.slot_value
        while done < rounds and not (timebox.expired if done else timebox.clock.expired):
            timebox.spend(ITERATIONS_PER_ROUND)
            master.price_cap[:] = np.minimum(master.price_cap * self.cap_growth, 1e9 * master.typical_price)
            master.step_scale[:] = self.step_size * self.per_unit
            self.step_size = max(self.min_step_size, self.step_size * STEP_DECAY)
            for jobs in batches(self.problem, self.order, MAX_POOLS):
                pace = PACE * len(jobs) / len(self.order)
                lagrangian.improve(self.residual, master, self.pricer, self.rng, jobs, reach, pace)
                timebox.spend(ITERATIONS_PER_JOB * len(jobs))
                if timebox.clock.expired:
                    break
            total += master.duals[MULTIPLIER]
            done += 1
        if done:
            self.prices = total * self.limited / done

    def value(self, timebox: Timebox) -> float | None:
        """The Lagrangian bound on cost plus penalties, or None if the solve ended before it was found."""
        for jobs in batches(self.problem, self.order):
            if len(jobs) < len(self.order) and timebox.clock.expired:
                return None
            lagrangian.price_all(self.residual, self.master, self.pricer, self.prices, jobs)
        timebox.spend(1 + len(self.problem.options) / 10)
        return float(self.master.job_cost.sum() - (self.prices * self.limits).sum())

    def guide(self) -> PriceGuide:
        """The prices, and what each option cost at the last `value`."""
        master = self.master
        ranked = np.lexsort((master.option_cost, self.problem.options["job"])).astype(np.int32)
        return PriceGuide(self.prices, master.option_cost.copy(), master.job_cost.copy(), ranked)

    def largest_columns(self) -> Ints:
        """Each job's column with the largest share."""
        rows: Ints = self.master.columns[np.arange(len(self.master.share)), self.master.share.argmax(axis=1)]
        rows[self.master.num_columns == 0, OPTION] = WAITING
        return rows

    def job_costs(self) -> Floats:
        """The cost of each job's fractional placement, with penalties but without prices."""
        costs: Floats = (self.master.share * self.master.cost).sum(axis=1)
        return costs

    def estimate(self) -> float:
        """Roughly the relaxation's optimum: its current cost, plus its overload at the prices."""
        return float(self.job_costs().sum() + (self.prices * self.master.duals[OVERLOAD]).sum())

    def fork(self, rng: Rng) -> "Relaxation":
        """An independent copy, with capacity and budgets of its own to use up."""
        clone = copy.copy(self)
        capacity, budgets = self.residual.capacity.copy(), self.residual.budgets.copy()
        clone.residual = self.residual._replace(capacity=capacity, budgets=budgets)
        clone.master = copy.deepcopy(self.master)
        if rng is not self.rng:  # Then another thread may run it.
            clone.pricer = new_pricer(self.problem, self.weights)
        clone.rng, clone.order = rng, self.order.copy()
        return clone
