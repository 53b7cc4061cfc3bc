"""The linear relaxation, solved by column generation and the method of multipliers.

A job may be split among several placements, its columns. A slot's price is
`max(0, multiplier + step size × overload)`. Each job in turn shifts share to its cheapest column, and after
each sweep the multipliers follow the prices. A shift changes the prices at once, so that the jobs do not
all move to the same one of several equal pools.
"""

from typing import NamedTuple

from planner.engine.jit import inline, kernel, subroutine, unsigned
from planner.engine.kernels import pricing
from planner.engine.kernels.cost import charge, evaluate, penalty, waiting_price
from planner.engine.kernels.pricing import HOLD, RELAXED, Pricer, barrier, punctual_end, slot_rent
from planner.engine.kernels.rng import Rng, below, shuffle
from planner.engine.kernels.rows import NUM_RUNS, OPTION, WAITING, copy_row, run_of, same_row, set_waiting
from planner.engine.kernels.solution import short_slot
from planner.engine.problem import HUGE, ROUNDING, Flags, Floats, Ints, Problem

# The planes of `Master.duals`, each indexed by resource and slot. The resources are the pools, and one more
# for all budgets, where a budget's index takes the place of the slot.
PRICE, MULTIPLIER, STEP_SIZE, OVERLOAD = range(4)
PAUSE_STRIDE = 4
MAX_POOLS = 8
SWEEPS = 6


class Master(NamedTuple):
    """The master problem's solution. `columns`, `share` and `cost` (with penalties) are by job and column."""

    columns: Ints
    share: Floats
    cost: Floats
    num_columns: Ints
    duals: Floats
    step_scale: Floats  # For each resource, one over the overload that doubles a price.
    typical_price: Floats  # For each resource.
    price_cap: Floats  # For each resource, the highest multiplier.
    option_cost: Floats  # Each option's cheapest placement at the last full pricing.
    job_cost: Floats  # The least of those for each job, or its cost of waiting.


@inline
def _fits(problem: Problem, row: Ints) -> bool:
    """Whether a placement would fit if its job had all capacity and money to itself."""
    for index in range(len(problem.budgets)):
        spent = charge(problem, row, problem.budgets[index])
        if spent > 0 and spent > problem.budgets[index].amount + ROUNDING / 2:
            return False
    return short_slot(problem, problem.capacity, row, False) < 0


@subroutine
def _cheapest(
    problem: Problem, pricer: Pricer, prices: Floats, index: int, split: int, stride: int, best: float
) -> float:
    """`scan` at the given prices; late placements are tried only if they could win."""
    option = problem.options[index]
    job, pool, gpus = problem.jobs[option.job], option.pool, option.gpus
    end, blocked = punctual_end(problem, job), barrier(option, best)
    while True:
        for slot in range(option.first_start, end):
            at = unsigned(slot)
            cost = min(blocked, slot_rent(problem, pricer, option, slot) + gpus * max(0.0, prices[pool, at]))
            pricer.by_slot[HOLD, at] = cost if problem.capacity[pool, at] >= gpus else blocked
        best = pricing.scan(problem, pricer, index, end, split, stride, best)
        if end == problem.slots or best <= pricer.weights[job.tier, 0]:
            return best
        end = problem.slots


@inline
def _priced(problem: Problem, master: Master, job: int, column: int) -> float:
    """A column's cost at the current prices."""
    row, cost = master.columns[job, column], float(master.cost[job, column])
    if row[OPTION] == WAITING:
        return cost
    option, prices = problem.options[row[OPTION]], 0.0
    for run in range(row[NUM_RUNS]):
        start, end = run_of(row, run)
        for slot in range(start, end):
            prices += max(0.0, master.duals[PRICE, option.pool, unsigned(slot)])
    for index in range(len(problem.budgets)):
        spent = charge(problem, row, problem.budgets[index])
        cost += spent * max(0.0, master.duals[PRICE, len(problem.capacity), index])
    return cost + prices * float(option.gpus)


@subroutine
def _load(problem: Problem, duals: Floats, row: Ints, share: float) -> None:
    if row[OPTION] == WAITING:
        return
    option, money = problem.options[row[OPTION]], len(problem.capacity)
    pool, gpus = option.pool, share * option.gpus
    for run in range(row[NUM_RUNS]):
        start, end = run_of(row, run)
        for slot in range(start, end):
            duals[OVERLOAD, pool, unsigned(slot)] += gpus
            duals[PRICE, pool, unsigned(slot)] += gpus * duals[STEP_SIZE, pool, unsigned(slot)]
    for index in range(len(problem.budgets)):
        spent = share * charge(problem, row, problem.budgets[index])
        duals[OVERLOAD, money, index] += spent
        duals[PRICE, money, index] += spent * duals[STEP_SIZE, money, index]


@subroutine
def _overlap(problem: Problem, duals: Floats, one: Ints, other: Ints) -> float:
    """The product of two placements' loads, weighted by step size."""
    if one[OPTION] == WAITING or one[OPTION] != other[OPTION]:
        return 0.0
    option, total = problem.options[one[OPTION]], 0.0
    for run in range(one[NUM_RUNS]):
        start, end = run_of(one, run)
        for other_run in range(other[NUM_RUNS]):
            other_start, other_end = run_of(other, other_run)
            for slot in range(max(start, other_start), min(end, other_end)):
                total += duals[STEP_SIZE, option.pool, unsigned(slot)]
    return total * float(option.gpus) ** 2


@subroutine
def _shift(problem: Problem, master: Master, job: int) -> None:
    """Move share from the job's costliest column to its cheapest, by a Newton step."""
    least, most, cheap, costly = HUGE, -HUGE, 0, 0
    for column in range(master.num_columns[job]):
        cost = _priced(problem, master, job, column)
        if cost < least:
            least, cheap = cost, column
        if cost > most and master.share[job, column] > 0:
            most, costly = cost, column
    if most > least:
        source, target, duals = master.columns[job, costly], master.columns[job, cheap], master.duals
        curvature = _overlap(problem, duals, source, source) + _overlap(problem, duals, target, target)
        curvature -= 2 * _overlap(problem, duals, source, target)
        for index in range(len(problem.budgets)):
            budget = problem.budgets[index]
            change = charge(problem, source, budget) - charge(problem, target, budget)
            curvature += duals[STEP_SIZE, len(problem.capacity), index] * change**2
        share = master.share[job, costly]
        if curvature * share > most - least:
            share = (most - least) / curvature
        master.share[job, costly] -= share
        master.share[job, cheap] += share
        _load(problem, duals, source, -share)
        _load(problem, duals, target, share)


@subroutine
def _add_column(problem: Problem, master: Master, weights: Floats, job: int, row: Ints) -> None:
    """Add a column to a job. If it has no room, the new one replaces its smallest and takes that share."""
    column = master.num_columns[job]
    for other in range(column):
        if same_row(master.columns[job, other], row):
            return
    if column < master.share.shape[1]:
        master.num_columns[job] += 1
        master.share[job, column] = 0.0 if column else 1.0
    else:
        column, worst = 0, -HUGE
        for other in range(master.num_columns[job]):
            share = master.share[job, other]
            badness = -share if share > 0 else _priced(problem, master, job, other)
            if badness > worst:
                column, worst = other, badness
        _load(problem, master.duals, master.columns[job, column], -master.share[job, column])
    copy_row(row, master.columns[job, column])
    cost, late = evaluate(problem, job, row)
    if row[OPTION] == WAITING:
        master.cost[job, column] = waiting_price(problem.jobs[job], weights)
    else:
        master.cost[job, column] = cost + penalty(problem.jobs[job], late, weights)
    _load(problem, master.duals, row, master.share[job, column])


@subroutine
def _find_column(problem: Problem, master: Master, pricer: Pricer, rng: Rng, job: int, reach: float) -> None:
    """Look for a new column on pools that cost at most `reach` (money for a GPU slot) more than the best."""
    record, known = problem.jobs[job], HUGE
    waiting = waiting_price(record, pricer.weights)
    pricing.set_budget_prices(problem, pricer, master.duals[PRICE, len(problem.capacity)], 1.0)
    for column in range(master.num_columns[job]):
        if not _fits(problem, master.columns[job, column]):
            master.cost[job, column] = 2 * waiting + problem.job_value
        known = min(known, _priced(problem, master, job, column))
    best, count = min(known, waiting), record.end_option - record.first_option
    set_waiting(pricer.row)
    split, offset, tried = 1 + below(rng, PAUSE_STRIDE), below(rng, count), 0
    for step in range(count):
        index = record.first_option + (offset + step if offset + step < count else offset + step - count)
        area = problem.options[index].gpus * min(problem.options[index].length, problem.slots)
        # A job that has lost its place looks everywhere.
        is_displaced = best >= waiting > record.waiting_cost
        if is_displaced or master.option_cost[index] - master.job_cost[job] <= reach * area:
            best = _cheapest(problem, pricer, master.duals[PRICE], index, split, PAUSE_STRIDE, best)
            tried += 1
            if tried >= MAX_POOLS and best < waiting:
                break
    if best < known:
        _add_column(problem, master, pricer.weights, job, pricer.row)


@inline
def _update_multipliers(master: Master, pace: float) -> None:
    """Move the multipliers the share `pace` of the way to the prices, and scale the step sizes with them."""
    duals = master.duals
    for resource in range(duals.shape[1]):
        step_scale, typical = master.step_scale[resource], master.typical_price[resource]
        for slot in range(duals.shape[2]):
            multiplier = duals[MULTIPLIER, resource, slot]
            multiplier += pace * (max(0.0, duals[PRICE, resource, slot]) - multiplier)
            # Prices must neither overflow where nothing fits, nor decay into slow denormal numbers.
            multiplier = min(multiplier, master.price_cap[resource]) if multiplier > 1e-12 * typical else 0.0
            step_size = step_scale * max(typical, multiplier)
            duals[MULTIPLIER, resource, slot], duals[STEP_SIZE, resource, slot] = multiplier, step_size
            duals[PRICE, resource, slot] = multiplier + step_size * duals[OVERLOAD, resource, slot]


@kernel
def improve(
    problem: Problem, master: Master, pricer: Pricer, rng: Rng, order: Ints, reach: float, pace: float
) -> None:
    """One round: the jobs in `order` look for a new column once, and shift share in each sweep."""
    shuffle(rng, order)
    for sweep in range(SWEEPS):
        for job in order:
            if sweep == 0:
                _find_column(problem, master, pricer, rng, job, reach)
            if master.num_columns[job] > 1:
                _shift(problem, master, job)
        _update_multipliers(master, pace)


@kernel
def price_all(problem: Problem, master: Master, pricer: Pricer, prices: Floats, order: Ints) -> None:
    """Set `option_cost` and `job_cost` for the jobs in `order`, over every placement that the rules allow.

    `prices` is laid out like a plane of `duals`. Each job's cheapest placement is added as a column.
    """
    pricing.set_budget_prices(problem, pricer, prices[len(problem.capacity)], 1.0)
    for job in order:
        waiting = waiting_price(problem.jobs[job], pricer.weights)
        best, best_index = waiting, WAITING
        # Above the price of a miss, the exact cost of an option is of no interest to a punctual job.
        limit = waiting + pricer.weights[problem.jobs[job].tier, 0]
        for index in range(problem.jobs[job].first_option, problem.jobs[job].end_option):
            master.option_cost[index] = _cheapest(problem, pricer, prices, index, RELAXED, 1, limit)
            if master.option_cost[index] < best:
                best, best_index = master.option_cost[index], index
                limit = min(limit, max(best, pricer.weights[problem.jobs[job].tier, 0]))
        master.job_cost[job] = best
        set_waiting(pricer.row)
        if best_index != WAITING:
            _cheapest(problem, pricer, prices, best_index, RELAXED, 1, waiting)
        # Only columns that keep the rules may reach a plan.
        if not pricing.within_limits(problem, pricer.row, pricer.allowances):
            set_waiting(pricer.row)
            _cheapest(problem, pricer, prices, best_index, 1, 1, waiting)
        _add_column(problem, master, pricer.weights, job, pricer.row)


@kernel
def fix(problem: Problem, master: Master, weights: Floats, jobs: Ints, rows: Ints, fixed: Flags) -> None:
    """Give each of `jobs` wholly to one placement, and take its GPUs and money out of the problem.

    That is its row in `rows` if it has one, else its largest column that fits, which goes into `rows`.
    A job none of whose columns fits is left as it is.
    """
    for job in jobs:
        row, largest = rows[job], 0.0
        fixed[job] = row[OPTION] != WAITING
        for column in range(0 if fixed[job] else master.num_columns[job]):
            if master.share[job, column] > largest and _fits(problem, master.columns[job, column]):
                largest, fixed[job] = master.share[job, column], True
                copy_row(master.columns[job, column], row)
        if not fixed[job]:
            continue
        for column in range(master.num_columns[job]):
            _load(problem, master.duals, master.columns[job, column], -master.share[job, column])
            master.share[job, column] = 0.0
        master.num_columns[job] = 0
        _add_column(problem, master, weights, job, row)
        for index in range(len(problem.budgets)):
            budget = problem.budgets[index]
            budget.amount -= charge(problem, row, budget)
        for run in range(row[NUM_RUNS]):
            start, end = run_of(row, run)
            option = problem.options[row[OPTION]]
            for slot in range(start, end):
                problem.capacity[option.pool, slot] -= option.gpus
