"""Simulated annealing in which pools may be overbooked for a while, at a penalty.

In a tightly packed plan hardly any single move fits. Here it may overlap by a slot or two; the overlap
is then passed from job to job until it meets a gap. Penalties rise wherever an overlap persists.
"""

from typing import NamedTuple

from planner.engine.jit import inline, kernel, subroutine, unsigned
from planner.engine.kernels import pricing, solution
from planner.engine.kernels.cost import charge, evaluate, penalty, spend, waiting_price
from planner.engine.kernels.pricing import HOLD, Pricer, barrier, punctual_end, slot_rent
from planner.engine.kernels.rng import Rng, below, exponential, uniform
from planner.engine.kernels.rows import EDGES, NUM_RUNS, OPTION, WAITING, copy_row, run_of, set_waiting
from planner.engine.kernels.ruin_recreate import Move, PriceGuide, take_out, undo_move
from planner.engine.kernels.solution import ScoredPlan, Solution, bucket_of
from planner.engine.problem import HUGE, ROUNDING, Floats, Ints, Problem

# The planes of `AnnealState.costs`, laid out like the prices: what a GPU slot costs while the pool has room,
# the penalty on top when it is overbooked, and the part of that penalty which has accumulated there.
BASE, EXCESS, HISTORY = range(3)
PAUSE_STRIDE = 8
PARTNER_SAMPLE = 12
MAX_SWAPPED = 4


class AnnealState(NamedTuple):
    """`shortlist` counts each job's promising options; `option_on` finds its option by pool, or -1."""

    guide: PriceGuide
    costs: Floats
    shortlist: Ints
    option_on: Ints


class AnnealParams(NamedTuple):
    """The settings at one moment of the annealing."""

    temperature: float  # Money.
    price_weight: float  # The share of its price that a free GPU slot costs.
    markup: float  # An overbooked GPU slot costs its price and this share more.
    congestion: float  # Money for the square of the overbooked GPUs in a slot.
    rise: float  # Money by which a GPU slot's penalty grows in each sweep that it is overbooked.
    decay: float  # The share of that growth which is forgotten in each other sweep.
    swaps: float  # The share of moves that are swaps.


@inline
def _slot_cost(costs: Floats, pool: int, slot: int, free: float, gpus: float, congestion: float) -> float:
    resource, at = unsigned(pool), unsigned(slot)
    over = min(gpus, max(0.0, gpus - free))
    excess = costs[EXCESS, resource, at] + congestion * max(0.0, 2 * (gpus - free) - over)
    cost: float = costs[BASE, resource, at] * gpus + excess * over
    return cost


@subroutine
def _energy(
    problem: Problem, plan: Solution, pricer: Pricer, costs: Floats, congestion: float, job: int, row: Ints
) -> float:
    """A removed job's cost for a placement, with prices and the penalties for lateness and overbooking."""
    if row[OPTION] == WAITING:
        return waiting_price(problem.jobs[job], pricer.weights)
    energy, late = evaluate(problem, job, row)
    energy += penalty(problem.jobs[job], late, pricer.weights)
    pool, gpus = problem.options[row[OPTION]].pool, problem.options[row[OPTION]].gpus
    for run in range(row[NUM_RUNS]):
        start, end = run_of(row, run)
        for slot in range(start, end):
            energy += _slot_cost(costs, pool, slot, plan.free[pool, unsigned(slot)], gpus, congestion)
    for index in range(len(problem.budgets)):
        spent = charge(problem, row, problem.budgets[index])
        energy += _slot_cost(costs, len(problem.capacity), index, plan.money_left[index], spent, 0.0)
    return energy


@subroutine
def _try_option(
    problem: Problem,
    plan: Solution,
    pricer: Pricer,
    costs: Floats,
    congestion: float,
    rng: Rng,
    index: int,
    best: float,
    choice: Ints,
) -> float:
    """Write an option's best placement to `choice` if its energy is below `best`. Returns the lower."""
    option = problem.options[index]
    pool, gpus, blocked = option.pool, option.gpus, barrier(option, best)
    end = problem.slots if plan.late[option.job] > 0 else punctual_end(problem, problem.jobs[option.job])
    for slot in range(option.first_start, end):
        at = unsigned(slot)
        cost = slot_rent(problem, pricer, option, slot)
        cost += _slot_cost(costs, pool, slot, plan.free[pool, at], gpus, congestion)
        pricer.by_slot[HOLD, at] = cost if problem.capacity[pool, at] >= gpus else blocked
    energy = pricing.scan(problem, pricer, index, end, 1 + below(rng, PAUSE_STRIDE), PAUSE_STRIDE, best)
    if energy < best and len(problem.budgets):
        energy = _energy(problem, plan, pricer, costs, congestion, option.job, pricer.row)
    if energy >= best:
        return best
    copy_row(pricer.row, choice)
    return energy


@inline
def _promising(problem: Problem, state: AnnealState, rng: Rng, job: int) -> int:
    return int(state.guide.ranked[problem.jobs[job].first_option + below(rng, state.shortlist[job])])


@inline
def _partner(problem: Problem, plan: Solution, rng: Rng, index: int, row: Ints) -> int:
    """A similar job on an option's pool, or -1. `row` gets a placement that starts or ends with that job."""
    option = problem.options[index]
    job, size = problem.jobs[option.job], plan.num_members[option.pool]
    partner, least = -1, HUGE
    for _ in range(min(PARTNER_SAMPLE, 2 * size)):
        other = plan.members[option.pool, below(rng, size)]
        theirs = plan.rows[other]
        coin = below(rng, 2 * theirs[NUM_RUNS])
        first, end = run_of(theirs, coin >> 1)
        start = first if coin & 1 else end - option.length
        spare_gpus = option.gpus - problem.options[theirs[OPTION]].gpus
        mismatch = (abs(end - first - option.length) + 1) * option.gpus + spare_gpus * option.length / 2
        in_time = option.first_start <= start <= min(option.last_start, job.deadline - option.length)
        if mismatch < least and spare_gpus >= 0 and in_time and other != option.job:
            partner, least = other, mismatch
            row[EDGES], row[EDGES + 1] = start, min(problem.slots, start + option.length)
    row[OPTION], row[NUM_RUNS] = index, 1
    if partner < 0 or (option.start_limited and not problem.can_start[option.pool, row[EDGES]]):
        return -1
    for slot in range(row[EDGES], row[EDGES + 1] if job.window else 0):
        if not problem.may_hold[job.window, slot]:
            return -1
    if job.cost_limit < HUGE / 2:
        stretch = 1.0 if job.checkpointable else option.length / (row[EDGES + 1] - row[EDGES])
        rent = spend(problem, row, 0, problem.slots) - option.copy_cost
        if rent * stretch + option.copy_cost > job.cost_limit:
            return -1
    return partner


@inline
def _blocker(problem: Problem, plan: Solution, row: Ints) -> int:
    """The job whose removal best makes room for a placement that is heavily overbooked, or -1."""
    pool, gpus = problem.options[row[OPTION]].pool, problem.options[row[OPTION]].gpus
    start, end = run_of(row, 0)
    lacking, middle = 0.0, -1
    for slot in range(start, end):
        if plan.free[pool, slot] < gpus:
            lacking += gpus - plan.free[pool, slot]
            if middle < 0 or 2 * slot <= start + end:
                middle = slot
    found, most = -1, 0.0
    for place in range(plan.num_members[pool] if lacking > 0.3 * gpus * (end - start) else 0):
        other = plan.members[pool, place]
        first, last = run_of(plan.rows[other], 0)
        if first <= middle < last:
            size = problem.options[plan.rows[other, OPTION]].gpus
            relief = -size * (last - first)
            for slot in range(max(start, first), min(end, last)):
                relief += 2 * min(size, max(0.0, gpus - plan.free[pool, unsigned(slot)]))
            if relief > most:
                found, most = other, relief
    return found


@inline
def _try_move(
    problem: Problem,
    plan: Solution,
    state: AnnealState,
    pricer: Pricer,
    move: Move,
    rng: Rng,
    params: AnnealParams,
    job: int,
) -> None:
    """Move a job to its best place on one pool, or put it in the place of others and move those."""
    costs, congestion, choice = state.costs, params.congestion, move.choice
    index, home = _promising(problem, state, rng, job), bucket_of(problem, plan.rows[job])
    partner = _partner(problem, plan, rng, index, choice) if uniform(rng) < params.swaps else -1
    # What the new placements may cost together.
    allowed, count, removed = params.temperature * exponential(rng), 0, job
    while removed >= 0:
        count = take_out(problem, plan, move, count, removed)
        allowed += _energy(problem, plan, pricer, costs, congestion, removed, plan.rows[removed])
        if count == 1:
            removed = partner
        elif count < MAX_SWAPPED:
            removed = _blocker(problem, plan, choice)
        else:
            break
    placed = 0
    if partner >= 0:
        allowed -= _energy(problem, plan, pricer, costs, congestion, job, choice)
        if allowed > params.price_weight * state.guide.job_cost[partner]:
            solution.insert(problem, plan, job, choice)
            placed = 1
    while placed < count and (placed or partner < 0):
        mover, limit = move.jobs[placed], allowed
        for later in range(placed + 1, count):
            limit -= params.price_weight * state.guide.job_cost[move.jobs[later]]
        best = min(limit, waiting_price(problem.jobs[mover], pricer.weights))
        set_waiting(choice)
        first, second = state.option_on[mover, home], _promising(problem, state, rng, mover)
        if partner < 0:
            first, second = (first if uniform(rng) < 0.4 else second), -1
        for turn in range(1 if first == second else 2):
            index = second if turn else first
            if index >= 0 and params.price_weight * state.guide.option_cost[index] < best:
                best = _try_option(problem, plan, pricer, costs, congestion, rng, index, best, choice)
        if best >= limit:
            break
        allowed -= best
        solution.insert(problem, plan, mover, choice)
        placed += 1
    if placed < count:
        undo_move(problem, plan, move, placed, count)


@inline
def _update_costs(problem: Problem, plan: Solution, state: AnnealState, params: AnnealParams) -> int:
    """Update the cost of every GPU slot and budget. Returns the number that are overbooked."""
    costs, money, overbooked = state.costs, len(problem.capacity), 0
    for resource in range(money + 1):
        left = plan.free[resource] if resource < money else plan.money_left
        rise = params.rise if resource < money else params.rise / problem.slot_value
        for slot in range(len(left)):
            over, price = left[slot] < -ROUNDING / 2, state.guide.prices[resource, slot]
            overbooked += over
            history = costs[HISTORY, resource, slot]
            history = history + rise if over else history * (1 - params.decay)
            costs[HISTORY, resource, slot] = history
            costs[BASE, resource, slot] = price * params.price_weight
            costs[EXCESS, resource, slot] = price * (1 - params.price_weight + params.markup) + history
    return overbooked


@kernel
def anneal(
    problem: Problem,
    plan: Solution,
    state: AnnealState,
    pricer: Pricer,
    move: Move,
    rng: Rng,
    params: AnnealParams,
    order: Ints,
    best: ScoredPlan,
    sweeps: int,
) -> None:
    """Give each job in `order` a move, `sweeps` times, and keep the best valid plan found in `best`."""
    pricing.set_budget_prices(problem, pricer, state.guide.prices[len(problem.capacity)], params.price_weight)
    for sweep in range(sweeps + 1):
        if _update_costs(problem, plan, state, params) == 0:
            solution.keep_if_best(problem, plan, best)
        for place in range(len(order) if sweep < sweeps else 0):
            _try_move(problem, plan, state, pricer, move, rng, params, order[place])
