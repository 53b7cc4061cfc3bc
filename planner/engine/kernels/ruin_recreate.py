"""Ruin and recreate: remove a few jobs and reinsert them where they fit best. The plan stays valid."""

from typing import NamedTuple

import numpy as np

from planner.engine.jit import inline, kernel, subroutine, unsigned
from planner.engine.kernels import pricing, rows, solution
from planner.engine.kernels.cost import charge, waiting_price
from planner.engine.kernels.pricing import HOLD, Pricer, barrier, punctual_end, slot_rent
from planner.engine.kernels.rng import Rng, below, exponential, uniform
from planner.engine.kernels.rows import EDGES, NUM_RUNS, OPTION, WAITING, copy_row, holds, set_waiting
from planner.engine.kernels.solution import COST, ScoredPlan, Solution, bucket_of, short_slot
from planner.engine.problem import Floats, Ints, Problem

MAX_REMOVED = 64
MAX_OPTIONS = 12
GREEDY_PRICE_WEIGHT = 0.5


class PriceGuide(NamedTuple):
    """The relaxation's prices and costs. `ranked` lists each job's options, cheapest at `prices` first."""

    prices: Floats
    option_cost: Floats
    job_cost: Floats
    ranked: Ints


class Move(NamedTuple):
    """The jobs that a move has removed, and what is needed to undo it. `choice` is a spare row."""

    jobs: Ints
    rows: Ints
    keys: Floats
    score: Floats
    choice: Ints


def new_move(problem: Problem) -> Move:
    jobs, keys = np.zeros(MAX_REMOVED, np.int32), np.zeros(MAX_REMOVED)
    saved = np.zeros((MAX_REMOVED, rows.row_width(problem)), np.int32)
    return Move(jobs, saved, keys, np.zeros(COST + 1), saved[0].copy())


@subroutine
def _best_insertion(
    problem: Problem,
    plan: Solution,
    guide: PriceGuide,
    pricer: Pricer,
    choice: Ints,
    job_index: int,
    price_weight: float,
    split: int,
    stride: int,
) -> None:
    """Write to `choice` a removed job's best placement that fits, with prices weighted by `price_weight`."""
    job = problem.jobs[job_index]
    best = waiting_price(job, pricer.weights)
    set_waiting(choice)
    pricing.set_allowances(pricer, plan.money_left)
    end = punctual_end(problem, job)
    while True:
        for rank in range(job.first_option, job.end_option):
            index = guide.ranked[rank]
            if price_weight * guide.option_cost[index] >= best:
                break
            option = problem.options[index]
            punctual = choice[OPTION] != WAITING and best < pricer.weights[job.tier, 0]
            if punctual and rank - job.first_option >= MAX_OPTIONS:
                break
            pool, gpus, room = option.pool, option.gpus, 0
            for slot in range(option.first_start, end):
                room += plan.free[pool, unsigned(slot)] >= gpus
            if room < (option.length if job.has_deadline and end < problem.slots else 1):
                continue
            blocked = barrier(option, best)
            for slot in range(option.first_start, end):
                at = unsigned(slot)
                cost = slot_rent(problem, pricer, option, slot) + price_weight * gpus * guide.prices[pool, at]
                pricer.by_slot[HOLD, at] = cost if plan.free[pool, at] >= gpus else blocked
            cost = pricing.scan(problem, pricer, index, end, split, stride, best)
            if cost < best:
                best = cost
                copy_row(pricer.row, choice)
        if end == problem.slots or best <= pricer.weights[job.tier, 0]:
            return
        end = problem.slots


@kernel
def insert_hints(problem: Problem, plan: Solution, order: Ints, hints: Ints) -> None:
    """Give each waiting job in `order` its row in `hints`, if that fits."""
    for job in order:
        has_gpus = short_slot(problem, plan.free, hints[job], False) < 0
        if has_gpus and pricing.within_limits(problem, hints[job], plan.money_left):
            solution.remove(problem, plan, job)
            solution.insert(problem, plan, job, hints[job])


@kernel
def insert_greedily(
    problem: Problem, plan: Solution, guide: PriceGuide, pricer: Pricer, move: Move, order: Ints
) -> None:
    """Place each job in `order` where it fits best."""
    pricing.set_budget_prices(problem, pricer, guide.prices[len(problem.capacity)], GREEDY_PRICE_WEIGHT)
    for job in order:
        solution.remove(problem, plan, job)
        _best_insertion(problem, plan, guide, pricer, move.choice, job, GREEDY_PRICE_WEIGHT, 1, 1)
        solution.insert(problem, plan, job, move.choice)


@inline
def take_out(problem: Problem, plan: Solution, move: Move, count: int, job: int) -> int:
    """Remove a job from the plan as the move's next one. Returns the number of removed jobs."""
    move.jobs[count] = job
    copy_row(plan.rows[job], move.rows[count])
    solution.remove(problem, plan, job)
    return count + 1


@inline
def undo_move(problem: Problem, plan: Solution, move: Move, num_placed: int, num_removed: int) -> None:
    for place in range(num_placed):
        solution.remove(problem, plan, move.jobs[place])
    for place in range(num_removed):
        solution.insert(problem, plan, move.jobs[place], move.rows[place])


@subroutine
def _remove_nearby(
    problem: Problem,
    plan: Solution,
    move: Move,
    rng: Rng,
    count: int,
    bucket: int,
    first: int,
    end: int,
    excluded: int,
) -> int:
    """Remove a random job of one bucket that holds a slot from `first` up to `end`, or could if it waits."""
    size = plan.num_members[bucket]
    offset = below(rng, size)
    for step in range(size if count < MAX_REMOVED else 0):
        job = plan.members[bucket, offset + step if offset + step < size else offset + step - size]
        if bucket == len(problem.capacity):
            record = problem.jobs[job]
            has_options = record.first_option < record.end_option
            near = has_options and problem.options[record.first_option].first_start < end
        else:
            near = holds(plan.rows[job], first, end)
        if near and job != excluded:
            return take_out(problem, plan, move, count, job)
    return count


@inline
def _some_option(problem: Problem, guide: PriceGuide, rng: Rng, job: int) -> int:
    """One of a job's options, more often a cheap one."""
    record = problem.jobs[job]
    count = min(record.end_option - record.first_option, 2 * MAX_OPTIONS)
    return int(guide.ranked[record.first_option + int(count * uniform(rng) ** 2)])


@subroutine
def _force_insert(
    problem: Problem, plan: Solution, guide: PriceGuide, pricer: Pricer, move: Move, rng: Rng
) -> int:
    """Insert the first removed job as if a pool had room, and eject those in its way.

    Returns the number of removed jobs, negated if no room could be made.
    """
    job = move.jobs[0]
    index = _some_option(problem, guide, rng, job)
    option, record = problem.options[index], problem.jobs[job]
    pool, gpus = option.pool, option.gpus
    best = waiting_price(record, pricer.weights) + 4 * problem.slot_value * gpus * problem.slots
    end = punctual_end(problem, record) if plan.late[job] == 0 else problem.slots
    congestion = problem.slot_value * uniform(rng) ** 2
    for slot in range(option.first_start, end):
        cost = slot_rent(problem, pricer, option, slot)
        cost += gpus * guide.prices[pool, slot] * (0.9 + 0.2 * uniform(rng))
        cost += congestion * max(0.0, gpus - plan.free[pool, slot])
        pricer.by_slot[HOLD, slot] = cost if problem.capacity[pool, slot] >= gpus else barrier(option, best)
    split = 1 + below(rng, 2 * min(option.length, problem.slots))
    if pricing.scan(problem, pricer, index, end, split, problem.slots, best) >= best:
        set_waiting(pricer.row)
    solution.insert(problem, plan, job, pricer.row)
    count = 1
    slot = short_slot(problem, plan.free, plan.rows[job], True)
    while slot >= 0:
        if _remove_nearby(problem, plan, move, rng, count, pool, slot, slot + 1, job) == count:
            return -count
        count += 1
        slot = short_slot(problem, plan.free, plan.rows[job], True)
    for budget in range(len(problem.budgets)):
        cap = problem.budgets[budget]
        other = below(rng, len(plan.rows))
        for _ in range(len(plan.rows)):
            if plan.money_left[budget] >= 0 or charge(problem, plan.rows[job], cap) == 0:
                break
            other = (other + 1) % len(plan.rows)
            is_removed = count == MAX_REMOVED
            for place in range(count):
                is_removed = is_removed or move.jobs[place] == other
            if not is_removed and charge(problem, plan.rows[other], cap) > 0:
                count = take_out(problem, plan, move, count, other)
        if plan.money_left[budget] < -1e-9 and charge(problem, plan.rows[job], cap) > 0:
            return -count
    return count


@inline
def _sort_removed(problem: Problem, move: Move, rng: Rng, first: int, count: int, spare: Ints) -> None:
    """Sort the removed jobs roughly by size, with a random preference for those with deadlines."""
    noise, urgency = 2 * uniform(rng), 8 * uniform(rng)
    for place in range(first, count):
        job = move.jobs[place]
        record = problem.jobs[job]
        key = record.size * (1 + noise * exponential(rng)) * (1 + urgency if record.waiting_late > 0 else 1)
        copy_row(move.rows[place], spare)
        while place > first and move.keys[place - 1] < key:
            move.jobs[place], move.keys[place] = move.jobs[place - 1], move.keys[place - 1]
            copy_row(move.rows[place - 1], move.rows[place])
            place -= 1
        move.jobs[place], move.keys[place] = job, key
        copy_row(spare, move.rows[place])


@kernel
def improve(
    problem: Problem,
    plan: Solution,
    guide: PriceGuide,
    pricer: Pricer,
    move: Move,
    rng: Rng,
    movable: Ints,
    best: ScoredPlan,
    moves: int,
    temperature: float,
    max_cost_rise: float,
) -> None:
    """Try `moves` moves around the jobs in `movable`, and keep the best plan found in `best`.

    A move that costs more is accepted with the odds of annealing at `temperature` (money). One that
    makes the plan more punctual is accepted if it costs less than `max_cost_rise` (money).
    """
    waiting = len(problem.capacity)
    for _ in range(moves):
        for level in range(COST + 1):
            move.score[level] = plan.score[level]
        price_weight = 1 - uniform(rng) ** 2
        pricing.set_budget_prices(problem, pricer, guide.prices[len(problem.capacity)], price_weight)
        job = movable[below(rng, len(movable))]
        count, placed = take_out(problem, plan, move, 0, job), 0
        row, home = move.rows[0], bucket_of(problem, move.rows[0])
        if home == waiting or uniform(rng) < 0.5:
            count, placed = _force_insert(problem, plan, guide, pricer, move, rng), 1
            other = bucket_of(problem, plan.rows[job])
            if home == waiting:
                row = plan.rows[job]
        else:
            other = problem.options[_some_option(problem, guide, rng, job)].pool
        if count > 0 and row[NUM_RUNS]:
            first, end = row[EDGES] - 1, row[EDGES + 2 * row[NUM_RUNS] - 1] + 1
            for _ in range(below(rng, 5)):
                bucket = home if uniform(rng) < 0.5 else other
                count = _remove_nearby(problem, plan, move, rng, count, bucket, first, end, job)
            for _ in range(below(rng, 3)):
                count = _remove_nearby(problem, plan, move, rng, count, waiting, first, end, job)
        margin = temperature * exponential(rng)
        _sort_removed(problem, move, rng, placed, count, move.choice)
        while placed < count and solution.beats(plan.score, move.score, margin):
            job = move.jobs[placed]
            split = 1 + below(rng, 6)
            _best_insertion(problem, plan, guide, pricer, move.choice, job, price_weight, split, 4)
            solution.insert(problem, plan, job, move.choice)
            placed += 1
        affordable = plan.score[COST] < move.score[COST] + max_cost_rise
        if placed == count and affordable and solution.beats(plan.score, move.score, margin):
            solution.keep_if_best(problem, plan, best)
            continue
        undo_move(problem, plan, move, placed, abs(count))
