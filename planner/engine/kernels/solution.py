"""A whole plan that kernels change job by job, with its free GPUs, money and score kept up to date."""

from typing import NamedTuple

import numpy as np

from planner.engine.jit import inline, kernel, subroutine, unsigned
from planner.engine.kernels.cost import charge, evaluate
from planner.engine.kernels.rows import NUM_RUNS, OPTION, WAITING, copy_row, run_of
from planner.engine.problem import NUM_TIERS, PIN_TIER, Floats, Ints, Problem

# A score holds misses and late slots for each tier, then the cost. The first difference decides.
COST = 2 * NUM_TIERS


class Solution(NamedTuple):
    """`members[pool, :num_members[pool]]` lists a pool's jobs. One more bucket lists those that wait."""

    rows: Ints
    cost: Floats
    late: Floats
    free: Floats
    money_left: Floats
    members: Ints
    num_members: Ints
    position: Ints
    score: Floats


class ScoredPlan(NamedTuple):
    """A valid plan with its score, such as the incumbent: the best one found so far."""

    rows: Ints
    score: Floats


def new_solution(problem: Problem, rows: Ints) -> Solution:
    """A plan with these placements, whether or not they fit together."""
    num_jobs, buckets = len(rows), len(problem.capacity) + 1
    plan = Solution(
        rows=rows.copy(),
        cost=np.zeros(num_jobs),
        late=np.zeros(num_jobs),
        free=problem.capacity.copy(),
        money_left=problem.budgets["amount"].copy(),
        members=np.zeros((buckets, num_jobs), np.int32),
        num_members=np.zeros(buckets, np.int32),
        position=np.zeros(num_jobs, np.int32),
        score=np.zeros(COST + 1),
    )
    _insert_all(problem, plan)
    return plan


@kernel
def _insert_all(problem: Problem, plan: Solution) -> None:
    for job in range(len(plan.rows)):
        insert(problem, plan, job, plan.rows[job])


@inline
def bucket_of(problem: Problem, row: Ints) -> int:
    """A placement's index in `members`."""
    return len(problem.capacity) if row[OPTION] == WAITING else problem.options[row[OPTION]].pool


@inline
def _account(problem: Problem, plan: Solution, job: int, sign: float) -> None:
    row, record = plan.rows[job], problem.jobs[job]
    plan.score[COST] += sign * plan.cost[job]
    if plan.late[job] > 0:
        plan.score[2 * record.tier] += sign
        plan.score[2 * record.tier + 1] += sign * plan.late[job]
    if row[OPTION] == WAITING:
        if record.must_start:
            plan.score[2 * PIN_TIER] += sign
        return
    option = problem.options[row[OPTION]]
    free, gpus = plan.free[option.pool], sign * option.gpus
    for run in range(row[NUM_RUNS]):
        start, end = run_of(row, run)
        for slot in range(start, end):
            free[unsigned(slot)] -= gpus
    for index in range(len(problem.budgets)):
        budget = problem.budgets[index]
        plan.money_left[index] -= sign * charge(problem, row, budget)


@subroutine
def insert(problem: Problem, plan: Solution, job: int, row: Ints) -> None:
    """Give a placement to a job that was removed."""
    copy_row(row, plan.rows[job])
    plan.cost[job], plan.late[job] = evaluate(problem, job, row)
    _account(problem, plan, job, 1.0)
    bucket = bucket_of(problem, row)
    plan.position[job] = plan.num_members[bucket]
    plan.members[bucket, plan.position[job]] = job
    plan.num_members[bucket] += 1


@subroutine
def remove(problem: Problem, plan: Solution, job: int) -> None:
    """Take a job out of the plan altogether. Its row keeps the placement that it had."""
    _account(problem, plan, job, -1.0)
    bucket = bucket_of(problem, plan.rows[job])
    plan.num_members[bucket] -= 1
    last = plan.members[bucket, plan.num_members[bucket]]
    plan.members[bucket, plan.position[job]] = last
    plan.position[last] = plan.position[job]


@inline
def short_slot(problem: Problem, free: Floats, row: Ints, is_placed: bool) -> int:
    """The first slot in which a placement lacks GPUs, or -1."""
    if row[OPTION] != WAITING:
        option = problem.options[row[OPTION]]
        for run in range(row[NUM_RUNS]):
            start, end = run_of(row, run)
            for slot in range(start, end):
                if free[option.pool, unsigned(slot)] < (0.0 if is_placed else option.gpus):
                    return slot
    return -1


@inline
def beats(score: Floats, other: Floats, margin: float) -> bool:
    """Whether `score` is more punctual than `other`, or as punctual and less than `margin` costlier."""
    for level in range(COST):
        if score[level] != other[level]:
            return bool(score[level] < other[level])
    return bool(score[COST] < other[COST] + margin)


@inline
def keep_if_best(problem: Problem, plan: Solution, best: ScoredPlan) -> None:
    if beats(plan.score, best.score, -1e-9 * problem.job_value):
        for level in range(COST + 1):
            best.score[level] = plan.score[level]
        for job in range(len(plan.rows)):
            copy_row(plan.rows[job], best.rows[job])
