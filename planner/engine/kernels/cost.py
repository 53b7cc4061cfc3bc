"""What one placement costs, in the scenario's money, and how late it is, in slots."""

from typing import Any

from planner.engine.jit import inline, kernel, subroutine
from planner.engine.kernels.rows import EDGES, NUM_RUNS, OPTION, WAITING, run_of
from planner.engine.problem import PIN_TIER, Floats, Ints, Problem


@inline
def penalty(job: Any, late: int, weights: Floats) -> float:
    """Lateness as money. `weights` holds, for each tier, the price of a miss and of a late slot."""
    return weights[job.tier, 0] + weights[job.tier, 1] * late if late > 0 else 0.0


@inline
def waiting_price(job: Any, weights: Floats) -> float:
    """The cost of leaving a job out, with its penalties."""
    price: float = job.waiting_cost + job.move_cost + penalty(job, job.waiting_late, weights)
    return price + weights[PIN_TIER, 0] if job.must_start else price


@inline
def delay_cost(job: Any, finish: int) -> float:
    cost: float = job.delay_price * (finish - job.ideal_finish)
    return cost


@inline
def unfinished_late(job: Any, slots: int, tail: int) -> int:
    """The lateness of a job that needs `tail` more slots after the horizon."""
    late: int = slots + (1 if job.has_deadline else tail) - job.deadline
    return late if late > 0 else 0


@subroutine
def evaluate(problem: Problem, job_index: int, row: Ints) -> tuple[float, int]:
    """The cost of a placement, with steering costs, and the slots by which it is late."""
    job = problem.jobs[job_index]
    if row[OPTION] == WAITING:
        return job.waiting_cost + job.move_cost, job.waiting_late
    option = problem.options[row[OPTION]]
    cost = option.undone + option.copy_cost
    if row[EDGES] != option.previous_start:
        cost += job.move_cost
    worked = early = end = 0
    for run in range(row[NUM_RUNS]):
        start, end = run_of(row, run)
        rent = problem.rent_before[option.pool, end] - problem.rent_before[option.pool, start]
        cost += option.costed_gpus * rent
        working_from = start + problem.resume if run else start
        worked += end - working_from
        early += max(0, min(end, job.target) - working_from)
    cost -= option.gain * (worked + early)
    if worked >= option.length:
        cost += delay_cost(job, end)
        return cost + option.spare * (2 if end <= job.target else 1), max(0, end - job.deadline)
    tail = option.length - worked + (problem.resume if end < problem.slots else 0)
    cost += delay_cost(job, problem.slots + tail)
    return cost + option.tail_rent * tail, unfinished_late(job, problem.slots, tail)


@inline
def spend(problem: Problem, row: Ints, first: int, end: int) -> float:
    """The rent and copying that a placement pays from slot `first` up to `end`."""
    if row[OPTION] == WAITING:
        return 0.0
    option = problem.options[row[OPTION]]
    total: float = option.copy_cost if first <= row[EDGES] < end else 0.0
    for run in range(row[NUM_RUNS]):
        start, stop = run_of(row, run)
        start, stop = max(start, first), min(stop, end)
        if start < stop:
            total += option.billed_gpus * (
                problem.rent_before[option.pool, stop] - problem.rent_before[option.pool, start]
            )
    return total


@inline
def covers(budget: Any, option: Any) -> bool:
    applies: bool = budget.payer == 0 or budget.payer == option.payer
    return applies


@inline
def charge(problem: Problem, row: Ints, budget: Any) -> float:
    """What a placement takes from a budget."""
    if row[OPTION] == WAITING or not covers(budget, problem.options[row[OPTION]]):
        return 0.0
    return spend(problem, row, budget.first, budget.end)


@kernel
def spending(problem: Problem, rows: Ints, spent: Floats) -> None:
    """Write to `spent` the money that each row takes from each budget."""
    for row in range(len(rows)):
        for index in range(len(problem.budgets)):
            spent[row, index] = charge(problem, rows[row], problem.budgets[index])
