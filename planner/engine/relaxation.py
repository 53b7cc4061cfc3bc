"""Prices for every pool and slot, from the linear relaxation. Any prices give a lower bound."""

import copy

import numpy as np

from planner.engine.kernels import relaxing
from planner.engine.kernels.chance import new_dice
from planner.engine.kernels.placing import new_pad
from planner.engine.kernels.relaxing import ANCHOR, OVERLOAD, Mix
from planner.engine.kernels.repacking import Guide
from planner.engine.problem import HUGE, Floats, Ints, Model, Problem

COLUMNS = 8
SOFTNESS = 1.0
PACE = 0.5
REACH = 0.15
SWEEPS = 4


class Relaxation:
    """A fractional plan and its prices, improved round by round."""

    def __init__(self, model: Model, problem: Problem, weights: Floats, seed: int) -> None:
        self.model, self.problem = model, problem
        num_jobs, width = model.waiting_rows().shape
        num_pools, slots = problem.capacity.shape
        self.limits = np.full((num_pools + 1, max(slots, len(problem.budgets))), HUGE)
        self.limits[:-1, :slots] = problem.capacity
        self.limits[-1, : len(problem.budgets)] = problem.budgets["amount"]
        self.mix = Mix(
            columns=np.zeros((num_jobs, COLUMNS, width), np.int32),
            share=np.zeros((num_jobs, COLUMNS)),
            cost=np.zeros((num_jobs, COLUMNS)),
            count=np.zeros(num_jobs, np.int32),
            market=np.zeros((OVERLOAD + 1, *self.limits.shape)),
            option_cost=np.zeros(len(problem.options)),
            job_cost=np.zeros(num_jobs),
        )
        self.mix.market[OVERLOAD] = -self.limits
        sizes = np.where(self.limits < HUGE / 2, self.limits, 0).max(axis=1)
        sizes[-1] = max(sizes[-1], model.job_value * 10)
        self.softness = np.where((self.limits < HUGE / 2).any(axis=1), SOFTNESS / np.maximum(sizes, 1), 0)
        self.floor = np.append(np.full(num_pools, model.slot_value), 1.0)
        self.pad = new_pad(problem, weights, width)
        self.dice = new_dice(seed)
        self.random = np.random.default_rng(seed % 2**64)
        self.order = np.arange(num_jobs, dtype=np.int32)
        relaxing.follow(self.mix.market, self.softness, self.floor, 0.0)

    @property
    def prices(self) -> Floats:
        """Money for a GPU slot, by pool and slot; the last line holds the worth of a unit of each budget."""
        prices: Floats = np.where(self.limits < HUGE / 2, self.mix.market[ANCHOR], 0)
        return prices

    def improve(self, rounds: int) -> None:
        for _ in range(rounds):
            self.random.shuffle(self.order)
            for step in range(SWEEPS):
                reach = 0.0 if step else REACH * self.model.slot_value
                relaxing.sweep(self.problem, self.mix, self.pad, self.dice, self.order, reach)
                relaxing.follow(self.mix.market, self.softness, self.floor, PACE)

    def value(self) -> float:
        """A floor on cost plus penalties, for every plan."""
        prices = self.prices
        relaxing.price_all(self.problem, self.mix, self.pad, prices, self.order)
        return float(self.mix.job_cost.sum() - (prices * self.limits).sum())

    def guide(self) -> Guide:
        """The prices, and what each option costs at them. Call `value` first."""
        mix = self.mix
        ranked = np.lexsort((mix.option_cost, self.problem.options["job"])).astype(np.int32)
        return Guide(self.prices, mix.option_cost.copy(), mix.job_cost.copy(), ranked)

    def favourites(self) -> Ints:
        """Each job's column with the largest share."""
        rows: Ints = self.mix.columns[np.arange(len(self.mix.share)), self.mix.share.argmax(axis=1)]
        return rows

    def fork(self, seed: int) -> "Relaxation":
        """An independent copy, whose capacity `fix` may use up."""
        twin = copy.copy(self)
        twin.problem = self.problem._replace(capacity=self.problem.capacity.copy())
        twin.mix = Mix(*(array.copy() for array in self.mix))
        twin.pad = new_pad(self.problem, self.pad.weights, len(self.pad.row))
        twin.dice, twin.random = new_dice(seed), np.random.default_rng(seed % 2**64)
        twin.order = self.order.copy()
        return twin

    def fix(self, jobs: Ints, rows: Ints) -> None:
        """Settle jobs on their favourite placements, which go into `rows`."""
        relaxing.fix(self.problem, self.mix, jobs, rows)
        self.order = self.order[self.mix.count[self.order] > 0]
