"""Splits a plan into subproblems that can be improved independently, on separate threads.

A subproblem owns some jobs, the GPUs and money that they hold, and a share of what is free.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from planner.engine.arrays import index_options
from planner.engine.kernels.rows import EDGES, NUM_RUNS, OPTION, WAITING
from planner.engine.kernels.solution import new_solution
from planner.engine.problem import HUGE, ROUNDING, Flags, Floats, Ints, Problem

Indexes = NDArray[np.intp]


@dataclass(frozen=True)
class Subproblem:
    """A smaller problem. `jobs`, `options` and `pools` index the whole problem."""

    problem: Problem
    jobs: Indexes
    options: Indexes
    pools: Indexes

    def prices(self, whole: Floats) -> Floats:
        return whole.take(np.append(self.pools, -1), axis=0)

    def read(self, whole: Ints) -> Ints:
        """The subproblem's rows of a whole plan. A job whose option the subproblem lacks waits."""
        rows = whole[self.jobs]
        known = np.isin(rows[:, OPTION], self.options)
        rows[:, OPTION] = np.where(known, np.searchsorted(self.options, rows[:, OPTION]), WAITING)
        rows[:, NUM_RUNS] *= known
        return rows

    def write(self, rows: Ints, whole: Ints) -> None:
        """Put the subproblem's new `rows` into the whole plan's."""
        whole[self.jobs] = rows
        whole[self.jobs, OPTION] = np.append(self.options, WAITING)[rows[:, OPTION]]


def split(
    problem: Problem, rows: Ints, count: int, size: int, excluded: Flags, random: np.random.Generator
) -> list[Subproblem]:
    """Up to `count` subproblems of about `size` jobs each: a group of pools, or a period of time in one."""
    by_time = random.random() < 0.3
    num_pools, slots = problem.capacity.shape
    pool = np.append(problem.options["pool"], num_pools)[rows[:, OPTION]]
    limited = np.append(problem.capacity.min(axis=1) < HUGE / 2, False)
    start, end = rows[:, EDGES], rows[np.arange(len(rows)), EDGES - 1 + 2 * rows[:, NUM_RUNS]]
    middle = np.where(pool < num_pools, (start + end - 1) // 2, random.integers(slots, size=len(rows)))

    num_parts = max(count, round(len(rows) / size))
    num_stretches = min(num_parts, int(random.integers(2, 4))) if by_time else 1
    num_groups = max(1, min(round(num_parts / num_stretches), limited.sum() // 2))
    num_stretches = max(1, round(num_parts / num_groups))
    group = np.zeros(num_pools + 1, np.intp)
    group[random.permutation(np.flatnonzero(limited))] = np.arange(limited.sum()) % num_groups
    shares = (np.arange(1, num_stretches) + random.uniform(-0.3, 0.3)) / num_stretches
    stretch = np.searchsorted(np.quantile(middle, shares), np.arange(slots))
    owner = group[:, None] * num_stretches + stretch
    chosen = random.permutation(num_groups * num_stretches)[:count]

    # A job that waits, or rents where there is no limit, can join any group.
    loose_group = random.integers(num_groups, size=len(rows))
    job_owner = np.where(limited[pool], group[pool], loose_group) * num_stretches + stretch[middle]
    job_owner[excluded | (problem.jobs["first_option"] == problem.jobs["end_option"])] = -1
    plan = new_solution(problem, rows)
    # Each subproblem allows itself a rounding tolerance, and together they must stay within one.
    money = (plan.money_left + ROUNDING / 2) / len(chosen) - ROUNDING / 2
    unlimited = plan.free > HUGE / 2
    return [
        _cut(problem, rows, job_owner == part, plan.free * ((owner[:-1] == part) | unlimited), money)
        for part in chosen
        if (job_owner == part).any()
    ]


def extract(problem: Problem, rows: Ints, members: Flags) -> Subproblem:
    """The subproblem of the jobs in `members`, with all GPUs and money that the other jobs leave."""
    plan = new_solution(problem, rows)
    return _cut(problem, rows, members, plan.free, plan.money_left)


def _cut(problem: Problem, rows: Ints, members: Flags, free: Floats, money: Floats) -> Subproblem:
    """The subproblem of the jobs in `members`, with what they hold plus the `free` GPUs and `money`."""
    jobs = np.flatnonzero(members)
    budgets = problem.budgets.copy()
    budgets["amount"] = 0
    # With nothing to draw on, what the jobs leave is minus what they hold.
    emptied = problem._replace(jobs=problem.jobs[jobs], capacity=0 * free, budgets=budgets)
    held = new_solution(emptied, rows[jobs])
    capacity, budgets["amount"] = free - held.free, money - held.money_left

    new_jobs = problem.jobs[jobs]
    counts = new_jobs["end_option"] - new_jobs["first_option"]
    offsets = new_jobs["first_option"] - (counts.cumsum() - counts)
    options = np.repeat(offsets, counts) + np.arange(counts.sum())
    fits = problem.options["gpus"][options] <= capacity.max(axis=1)[problem.options["pool"][options]]
    options = options[fits]
    new_options = problem.options[options]
    pools, new_options["pool"] = np.unique(new_options["pool"], return_inverse=True)
    new_options["job"] = np.searchsorted(jobs, new_options["job"])
    index_options(new_jobs, new_options)
    smaller = problem._replace(
        jobs=new_jobs,
        options=new_options,
        budgets=budgets,
        capacity=capacity[pools],
        rent=problem.rent[pools],
        rent_before=problem.rent_before[pools],
        can_start=problem.can_start[pools],
    )
    return Subproblem(smaller, jobs, options, pools.astype(np.intp))
