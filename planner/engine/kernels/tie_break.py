"""Breaks ties: at equal cost a job should not pause, should start early, and should run at home."""

from planner.engine.jit import inline, kernel
from planner.engine.kernels import pricing, solution
from planner.engine.kernels.cost import evaluate, penalty, waiting_price
from planner.engine.kernels.pricing import HOLD, Pricer, barrier, slot_rent
from planner.engine.kernels.rows import EDGES, NUM_RUNS, OPTION, WAITING, copy_row, run_of, same_row
from planner.engine.kernels.solution import Solution
from planner.engine.problem import HUGE, Ints, Problem


@inline
def _tie_break_key(problem: Problem, row: Ints) -> float:
    """Lower is better: by the number of runs, then the start, then being away from home, then the end.

    For a job that is costed to its end, any number of runs is better than stopping unfinished.
    """
    if row[OPTION] == WAITING:
        return HUGE
    option, span = problem.options[row[OPTION]], problem.slots + 1.0
    runs, end, worked = int(row[NUM_RUNS]), 0, problem.resume
    for run in range(row[NUM_RUNS]):
        start, end = run_of(row, run)
        worked += end - start - problem.resume
    if problem.jobs[option.job].costed_to_end and worked < option.length and end < problem.slots:
        runs += problem.max_pauses + 1
    return float(((runs * span + row[EDGES]) * 2 + (not option.at_home)) * span + end)


@inline
def _is_interrupted(problem: Problem, row: Ints) -> bool:
    """Whether a placement pauses or leaves work undone, so that a pause may do as well."""
    if row[NUM_RUNS] == 1:
        return bool(row[EDGES + 1] - row[EDGES] < problem.options[row[OPTION]].length)
    return bool(row[NUM_RUNS] > 1)


@kernel
def break_ties(problem: Problem, plan: Solution, pricer: Pricer, choice: Ints, order: Ints) -> int:
    """Move each job in `order` to a free placement that is better or wins the tie. Returns how many did."""
    moved = 0
    for job in order:
        record, cost, late = problem.jobs[job], plan.cost[job], plan.late[job]
        solution.remove(problem, plan, job)
        pricing.set_allowances(pricer, plan.money_left)
        copy_row(plan.rows[job], choice)
        tie = 1e-11 * (cost + record.waiting_cost + problem.job_value)
        limit = cost + penalty(record, late, pricer.weights) + 1e-4 * problem.job_value
        if choice[OPTION] == WAITING:
            limit = waiting_price(record, pricer.weights) + 1e-4 * problem.job_value
        # A slight tilt makes the scan take the earliest of equal placements.
        tilt = 1e-6 * problem.job_value / problem.slots**2
        # A job that is costed to its end gains by every slot, or it would put its work off past the horizon.
        level = problem.slots if record.costed_to_end else 0
        for index in range(record.first_option, record.end_option):
            option = problem.options[index]
            blocked, room = barrier(option, limit), False
            for slot in range(option.first_start, problem.slots):
                fits = plan.free[option.pool, slot] >= option.gpus
                room |= fits
                holding = slot_rent(problem, pricer, option, slot) + tilt * (slot - level)
                pricer.by_slot[HOLD, slot] = holding if fits else blocked
            for pausing in range(1 + _is_interrupted(problem, choice) if room else 0):
                split = 1 if pausing else problem.slots
                if pricing.scan(problem, pricer, index, problem.slots, split, 1, limit) >= limit:
                    continue
                new_cost, new_late = evaluate(problem, job, pricer.row)
                wins_tie = _tie_break_key(problem, pricer.row) < _tie_break_key(problem, choice)
                if new_late < late or (new_late == late and new_cost < cost + (tie if wins_tie else -tie)):
                    cost, late = new_cost, new_late
                    copy_row(pricer.row, choice)
        moved += not same_row(choice, plan.rows[job])
        solution.insert(problem, plan, job, choice)
    return moved
