"""The pricing problem: one job's cheapest placement on one pool, given the cost of its GPUs in each slot.

Every stage uses this scan, with different slot costs. A run's *delay* is its slot less the working slots
done by then: it stays constant while a job runs, and grows in a pause.
"""

from typing import Any, NamedTuple

import numpy as np

from planner.engine.jit import inline, subroutine, unsigned
from planner.engine.kernels.cost import charge, covers, delay_cost, penalty, spend, unfinished_late
from planner.engine.kernels.rows import EDGES, NUM_RUNS, OPTION, copy_row, row_width
from planner.engine.problem import HUGE, ROUNDING, Floats, Ints, Problem

# The arrays in `Pricer.by_slot`.
HOLD = 0  # Input: the cost of holding the job's GPUs.
NET = 1  # Running sum of HOLD less the value of the work done.
OPEN = 2  # The cost of starting here, less NET.
REOPEN = 3  # The cost of resuming so that work goes on here, less NET.
CLOSE = 4  # The cost of finishing here, plus NET.
MONEY = 5  # Input, from here on one for each payer: the budgets' price for a unit of rent or copying.
# With this `split`, a scan may return paused placements that cost too much, or pause more than a row holds.
RELAXED = 0


class Pricer(NamedTuple):
    """One thread's working memory for `scan`. `row` receives the placement found."""

    by_slot: Floats
    table: Floats
    weights: Floats
    allowances: Floats  # Input: the most that a placement may take from each budget.
    row: Ints
    spare_row: Ints


def new_pricer(problem: Problem, weights: Floats) -> Pricer:
    side, often = problem.slots + 1, (problem.jobs["max_pauses"] > 1).any()
    table = np.zeros((problem.max_pauses + 1, side, side) if often else (1, 1, 1))
    row, spare_row = np.zeros((2, row_width(problem)), np.int32)
    by_slot = np.zeros((MONEY + 1 + problem.budgets["payer"].max(initial=0), side))
    return Pricer(by_slot, table, weights.copy(), problem.budgets["amount"].copy(), row, spare_row)


@inline
def punctual_end(problem: Problem, job: Any) -> int:
    """The end of the slots that a punctual placement can hold."""
    end: int = max(0, min(problem.slots, job.deadline))
    return end


@inline
def slot_rent(problem: Problem, pricer: Pricer, option: Any, slot: int) -> float:
    """An option's rent in one slot, with what it takes from the budgets."""
    gpus = option.costed_gpus
    gpus += option.billed_gpus * pricer.by_slot[unsigned(MONEY + option.payer), unsigned(slot)]
    rent: float = gpus * problem.rent[unsigned(option.pool), unsigned(slot)]
    return rent


@inline
def barrier(option: Any, best: float) -> float:
    """A big-M slot cost: no placement can pay it and stay below `best`."""
    cost: float = 2 * (best + option.spare) + 1
    return cost


@inline
def set_budget_prices(problem: Problem, pricer: Pricer, budget_prices: Floats, share: float) -> None:
    """Allow each budget in full, and spread a share of its price over the slots that it covers."""
    if len(problem.budgets):
        for payer in range(MONEY, len(pricer.by_slot)):
            for slot in range(problem.slots):
                pricer.by_slot[payer, slot] = 0.0
        for index in range(len(problem.budgets)):
            budget, price = problem.budgets[index], share * max(0.0, budget_prices[index])
            pricer.allowances[index] = budget.amount
            first = MONEY + budget.payer
            for payer in range(first, first + 1 if budget.payer else len(pricer.by_slot)):
                for slot in range(budget.first, budget.end):
                    pricer.by_slot[payer, slot] += price


@inline
def set_allowances(pricer: Pricer, money_left: Floats) -> None:
    for index in range(len(money_left)):
        pricer.allowances[index] = money_left[index]


@inline
def _unfinished(job: Any, option: Any, slots: int, tail: int, weights: Floats) -> float:
    cost: float = option.tail_rent * tail + penalty(job, unfinished_late(job, slots, tail), weights)
    return cost + delay_cost(job, slots + tail)


@inline
def _rent(problem: Problem, option: Any, start: int, end: int) -> float:
    rent: float = problem.rent_before[option.pool, end] - problem.rent_before[option.pool, start]
    return rent * float(option.billed_gpus)


@inline
def _over_limit(
    problem: Problem, pricer: Pricer, option: Any, start: int, end: int, restart: int, finish: int
) -> bool:
    """Whether two runs, of which the second may be empty, break the job's cost limit or an allowance."""
    rent = _rent(problem, option, start, end) + _rent(problem, option, restart, finish)
    exceeds: bool = rent + option.copy_cost > problem.jobs[option.job].cost_limit + ROUNDING / 2
    for index in range(len(problem.budgets)):
        first, last = problem.budgets[index].first, problem.budgets[index].end
        spent = option.copy_cost if first <= start < last else 0.0
        spent += _rent(problem, option, min(max(start, first), last), max(min(end, last), first))
        spent += _rent(problem, option, min(max(restart, first), last), max(min(finish, last), first))
        applies = covers(problem.budgets[index], option)
        exceeds |= applies and spent > 0 and spent > pricer.allowances[index] + ROUNDING / 2
    return exceeds


@inline
def within_limits(problem: Problem, row: Ints, allowances: Floats) -> bool:
    """Whether a placement keeps within its job's cost limit and the allowance of each budget."""
    if row[NUM_RUNS]:
        cost_limit = problem.jobs[problem.options[row[OPTION]].job].cost_limit
        if cost_limit < HUGE / 2 and spend(problem, row, 0, problem.slots) > cost_limit + ROUNDING / 2:
            return False
    for index in range(len(problem.budgets)):
        spent = charge(problem, row, problem.budgets[index])
        if spent > 0 and spent > allowances[index] + ROUNDING / 2:
            return False
    return True


@subroutine
def scan(
    problem: Problem, pricer: Pricer, option_index: int, end: int, split: int, stride: int, best: float
) -> float:
    """Look for a placement that costs less than `best` and holds no slot from `end` on.

    Returns the lower cost and writes the placement to `pricer.row`, or returns `best`. Rent and copying stay
    within `pricer.allowances`. Pauses are tried after `split`, `split + stride`, ... working slots, and more
    than one pause if `split` is 1. A `split` of RELAXED never returns more than the true minimum.
    """
    option = problem.options[option_index]
    job, by_slot, slots = problem.jobs[option.job], pricer.by_slot, problem.slots
    first, length = option.first_start, option.length
    if first >= end:
        return best
    costs_money = option.copy_cost + _rent(problem, option, 0, slots) > 0
    capped = costs_money and (job.cost_limit < HUGE / 2 or len(problem.budgets) > 0)
    if job.window:
        for slot in range(first, end):
            if not problem.may_hold[job.window, slot]:
                by_slot[HOLD, slot] = barrier(option, best)
    total = by_slot[NET, unsigned(first)] = 0.0
    for slot in range(first, end):
        fixed = option.undone + job.move_cost
        copying = option.copy_cost * (1 + by_slot[unsigned(MONEY + option.payer), unsigned(slot)])
        by_slot[OPEN, unsigned(slot)] = fixed + copying - total
        total += by_slot[HOLD, unsigned(slot)] - (2 * option.gain if slot < job.target else option.gain)
        by_slot[NET, unsigned(slot + 1)] = total
    for slot in range(first + length, end + 1):
        spare = 2 * option.spare if slot <= job.target else option.spare
        closing = by_slot[NET, unsigned(slot)] + spare
        by_slot[CLOSE, unsigned(slot)] = closing + penalty(job, slot - job.deadline, pricer.weights)
    if job.delay_price > 0:
        for slot in range(first + length, end + 1):
            by_slot[CLOSE, unsigned(slot)] += delay_cost(job, slot)
    if first <= option.previous_start < end:
        by_slot[OPEN, unsigned(option.previous_start)] -= job.move_cost
    for slot in range(option.last_start + 1, end):
        by_slot[OPEN, unsigned(slot)] = HUGE
    if option.start_limited:
        for slot in range(first, end):
            if not problem.can_start[option.pool, slot]:
                by_slot[OPEN, unsigned(slot)] = HUGE

    found = -1
    for start in range(first, min(option.last_start, end - length) + 1):
        cost = by_slot[OPEN, unsigned(start)] + by_slot[CLOSE, unsigned(start + length)]
        if cost < best and not (capped and _over_limit(problem, pricer, option, start, start + length, 0, 0)):
            best, found = cost, start
    may_be_unfinished = end == slots and (not job.has_deadline or best > pricer.weights[job.tier, 0])
    if may_be_unfinished:
        for start in range(max(first, slots - length + 1), option.last_start + 1):
            cost = by_slot[OPEN, unsigned(start)] + total
            cost += _unfinished(job, option, slots, start + length - slots, pricer.weights)
            if cost < best and not (capped and _over_limit(problem, pricer, option, start, slots, 0, 0)):
                # Without checkpoints a job cannot be stopped, so its cost limit covers all of it.
                whole = _rent(problem, option, start, slots) * length / (slots - start) + option.copy_cost
                if job.checkpointable or whole <= job.cost_limit + ROUNDING / 2:
                    best, found = cost, start
    if found >= 0:
        pricer.row[OPTION], pricer.row[NUM_RUNS] = option_index, 1
        pricer.row[EDGES], pricer.row[EDGES + 1] = found, min(found + length, slots)
    if job.max_pauses == 0 or split >= min(length, end - first):
        return best

    resume = problem.resume
    for slot in range(first + resume, end):
        gain = option.gain * (resume + max(0, min(slot, job.target) - slot + resume))
        barred = option.start_limited and not problem.can_start[option.pool, slot - resume]
        by_slot[REOPEN, unsigned(slot)] = HUGE if barred else gain - by_slot[NET, unsigned(slot - resume)]
    best = _pause_once(problem, pricer, option_index, end, capped, split, stride, may_be_unfinished, best)
    if job.max_pauses > 1 and split <= 1:
        best = _pause_often(problem, pricer, option_index, end, split == RELAXED, best)
    return best


@inline
def _pause_once(
    problem: Problem,
    pricer: Pricer,
    option_index: int,
    end: int,
    capped: bool,
    split: int,
    stride: int,
    may_be_unfinished: bool,
    best: float,
) -> float:
    """Placements with two runs, or with one that stops early."""
    option = problem.options[option_index]
    job, by_slot, slots, resume = problem.jobs[option.job], pricer.by_slot, problem.slots, problem.resume
    first, length, row = option.first_start, option.length, pricer.row
    strict = capped and split != RELAXED
    for done in range(max(1, split), min(length, end - first), stride):
        head, head_start = HUGE, 0
        last = end - done - 1 if may_be_unfinished else end - length - resume - 1
        for start in range(first, last + 1):
            stop = start + done
            cost = by_slot[OPEN, unsigned(start)] + by_slot[NET, unsigned(stop)]
            if cost < head and not (capped and _over_limit(problem, pricer, option, start, stop, 0, 0)):
                head, head_start = cost, start
            delay = start + resume + 1
            if delay + length <= end:
                cost = head + by_slot[REOPEN, unsigned(delay + done)]
                cost += by_slot[CLOSE, unsigned(delay + length)]
            elif delay + done < end:
                cost = head + by_slot[REOPEN, unsigned(delay + done)] + by_slot[NET, unsigned(end)]
                if cost < best:
                    cost += _unfinished(job, option, slots, delay + length - slots, pricer.weights)
            else:
                continue
            if cost < best:
                pause, restart, finish = head_start + done, stop + 1, min(delay + length, end)
                if strict and _over_limit(problem, pricer, option, head_start, pause, restart, finish):
                    continue
                best = cost
                row[OPTION], row[NUM_RUNS] = option_index, 2
                row[EDGES], row[EDGES + 1] = head_start, pause
                row[EDGES + 2], row[EDGES + 3] = restart, finish
        if may_be_unfinished:
            cost = head + _unfinished(job, option, slots, length - done + resume, pricer.weights)
            if cost < best:
                best = cost
                row[OPTION], row[NUM_RUNS] = option_index, 1
                row[EDGES], row[EDGES + 1] = head_start, head_start + done
    return best


@subroutine
def _pause_often(
    problem: Problem, pricer: Pricer, option_index: int, end: int, relaxed: bool, best: float
) -> float:
    """Placements with more pauses, by dynamic programming.

    `table[k, delay, done]` is the least cost of `done` working slots in k + 1 runs with at most that delay.
    """
    option = problem.options[option_index]
    job, by_slot, table, slots = problem.jobs[option.job], pricer.by_slot, pricer.table, problem.slots
    first, length, step = option.first_start, option.length, problem.resume + 1
    top = min(job.max_pauses, problem.max_pauses, length - 1)
    endless = relaxed and min(job.max_pauses, length - 1) > problem.max_pauses
    noise = 1e-12 * problem.job_value
    least, last_layer, last_delay, last_done = best, -1, 0, 0
    for layer in range(top + 1):
        gained = layer == 0
        for delay in range(first, end):
            entry = by_slot[OPEN, delay] if layer == 0 else HUGE
            for done in range(1, min(length, end - delay) + 1):
                cost = entry + by_slot[NET, delay + done]
                earlier = table[layer, delay - 1, done] if delay > first else HUGE
                table[layer, delay, done] = min(cost, earlier)
                gained = gained or cost < table[layer - 1, delay, done] - noise
                if done == length:
                    cost = entry + by_slot[CLOSE, delay + done]
                elif delay + done == slots:
                    cost += _unfinished(job, option, slots, length - done, pricer.weights)
                elif cost < least and layer < job.max_pauses and end == slots:
                    cost += _unfinished(job, option, slots, length - done + step - 1, pricer.weights)
                else:
                    cost = HUGE
                if cost < least:
                    least, last_layer, last_delay, last_done = cost, layer, delay, done
                if layer and delay - step >= first and delay + done < end:
                    before = table[layer - 1, delay - step, done]
                    if endless and layer == top:
                        before = min(before, table[layer, delay - step, done])
                    entry = min(entry, before + by_slot[REOPEN, delay + done])
        if not gained:  # Then no further pause can gain either.
            break
    if last_layer < 0 or (last_layer == 0 and last_done == length):
        return best

    row, delay, done = pricer.spare_row, last_delay, last_done
    row[OPTION], row[NUM_RUNS] = option_index, last_layer + 1
    for layer in range(last_layer, 0, -1):
        entry, entered = HUGE, 0
        for before in range(1, done):
            cost = table[layer - 1, delay - step, before] + by_slot[REOPEN, delay + before]
            if cost < entry:
                entry, entered = cost, before
        if not entered:  # It needs more pauses than a row holds.
            return least
        row[EDGES + 2 * layer], row[EDGES + 2 * layer + 1] = delay + entered - problem.resume, delay + done
        delay, done = delay - step, entered
        while delay > first and table[layer - 1, delay - 1, done] <= table[layer - 1, delay, done]:
            delay -= 1
    row[EDGES], row[EDGES + 1] = delay, delay + done
    if not (relaxed or within_limits(problem, row, pricer.allowances)):
        return best
    copy_row(row, pricer.row)
    return least
