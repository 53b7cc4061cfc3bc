"""A diving heuristic: fix the largest, least fractional jobs, solve the relaxation again, and repeat.

Each choice loses a little, by chance, and the loss shows only near the end. So the dive is rolled out to
the end many times, from ever later states of the best rollout so far.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.engine.kernels import lagrangian
from planner.engine.kernels.cost import spending
from planner.engine.kernels.rng import Rng, generator
from planner.engine.kernels.rows import EDGES, NUM_RUNS, OPTION, WAITING, runs_of, waiting_rows
from planner.engine.local_search import LocalSearch
from planner.engine.problem import HUGE, NUM_TIERS, Flags, Floats, Ints, Problem, large_jobs
from planner.engine.relaxation import COLUMNS, Relaxation
from planner.engine.shared_incumbent import IncumbentExchange
from planner.engine.time_budget import Timebox

RESTARTS = 0.0, 0.3, 0.5, 0.65, 0.8, 0.9  # Shares of the dive from which rollouts start.
MAX_ROLLOUTS = 100  # From each of them.
ITERATIONS_PER_ROLLOUT = 32  # For each job, if there is time for only one.
LENGTH_EXPONENT = 0.25
MAX_ROUNDS_PER_FIX = 8
RESERVE = 0.05  # The end of a rollout's time, for jobs whose columns no longer fit.
STEP_SIZE = 0.5, 3.0  # At the start and at the end.
NOISE = 0.05  # On the sizes that decide the order.
# A job that can neither wait nor always rent is fixed as early as one this many times its size.
CRITICAL_WEIGHT = 2.1
TIER_WEIGHT = 4.0  # In overload, the same again for each tier.

LARGE_SHARE = 0.25
LARGE_ATTEMPTS = 30
LARGE_ROUNDS = 3
LARGE_NOISE = 0.2
LARGE_BOOST = 1.6
MOST_KEPT = 0.7  # The share of the best dive's large jobs that a later one may start from.
GOOD_ENOUGH = 0.001  # Large jobs are not tried again once they raise the cost by less than this share.

INTEGRALITY_EXPONENT = 0.3  # A job's size is discounted by its largest column's share to this power.
PRICE_CAP = 4.0  # Times a pool's highest price at the root.
MAX_RESCUES = 2  # For each job.
MAX_EJECTED_AREA = 4.0  # A rescued job ejects none that holds over this many times its own GPU slots.


def _critical_jobs(problem: Problem) -> Flags:
    """The jobs that must run, and have no pool that always has room for them."""
    unlimited = (problem.capacity.min(axis=1) > HUGE / 2) & (not len(problem.budgets))
    critical: Flags = (problem.jobs["waiting_late"] > 0) | problem.jobs["must_start"]
    critical[problem.options["job"][unlimited[problem.options["pool"]]]] = False
    return critical


class DiveState:
    """A relaxation in which the `fixed` jobs have their `rows`. `problem` has the GPUs and money left."""

    def __init__(self, root: Relaxation, rng: Rng) -> None:
        self.root, self.relaxation, self.random = root, root.fork(rng), generator(rng)
        self.problem = self.relaxation.residual
        self.problem.budgets[:] = root.problem.budgets
        # Where the dive leaves too little room, diverging prices would drive out every job that may wait.
        root_prices = np.maximum(root.master.typical_price, root.prices.max(axis=1))
        self.relaxation.master.price_cap[:] = PRICE_CAP * root_prices
        self.relaxation.cap_growth = 1.0
        self.rows = waiting_rows(self.problem)
        self.fixed = np.zeros(len(self.rows), np.bool_)
        jobs = self.problem.jobs
        half_a_miss = root.weights[jobs["tier"], 0] / 2
        self.late_above = np.where(root.job_costs() < half_a_miss, root.job_costs() + half_a_miss, np.inf)
        self.critical = _critical_jobs(self.problem)
        # In overload a rescue only makes another job late.
        self.rescues = np.full(len(jobs), MAX_RESCUES * root.overloaded)

    def fork(self, rng: Rng) -> "DiveState":
        """An independent copy."""
        clone = copy.copy(self)
        clone.relaxation = self.relaxation.fork(rng)
        clone.random = generator(rng)
        clone.problem = clone.relaxation.residual
        clone.rows, clone.fixed, clone.rescues = self.rows.copy(), self.fixed.copy(), self.rescues.copy()
        return clone

    def cost(self) -> float:
        return self.relaxation.estimate()

    def ranked(self, size: Floats, jobs: Ints) -> Ints:
        """`jobs` with the largest and least fractional first."""
        keys = size[jobs] * self.relaxation.master.share[jobs].max(axis=1) ** INTEGRALITY_EXPONENT
        return jobs[np.argsort(-keys, kind="stable")]

    def fix(self, jobs: Ints) -> None:
        relaxation = self.relaxation
        lagrangian.fix(self.problem, relaxation.master, relaxation.weights, jobs, self.rows, self.fixed)
        relaxation.order = np.flatnonzero(~self.fixed).astype(np.int32)

    def draw(self, job: int) -> None:
        """Choose a column for `fix` at random, by its share. One that does not fit is not taken."""
        master = self.relaxation.master
        column = (master.share[job] / self.random.exponential(size=COLUMNS)).argmax()
        row = master.columns[job, column]
        if master.share[job, column] > 0 and row[OPTION] != WAITING and not self._shortfall(row):
            self.rows[job] = row

    def rescue(self) -> None:
        """Fix each job that the dive has made late on one of its columns at the root, and make room there."""
        root = self.root.master
        late = (self.relaxation.job_costs() > self.late_above) & ~self.fixed & (self.rescues < MAX_RESCUES)
        for job in np.flatnonzero(late).tolist():
            self.rescues[job] += 1
            count = root.num_columns[job]
            columns = root.columns[job, :count]
            punctual = (root.cost[job, :count] < self.late_above[job]) & (columns[:, OPTION] != WAITING)
            if punctual.any():
                self.rows[job] = min(columns[punctual], key=self._shortfall)
                self.fix(np.array([job], np.int32))
                self._make_room(job)
        self.relaxation.order = np.flatnonzero(~self.fixed).astype(np.int32)

    def _spent(self, row: Ints) -> Floats:
        spent = np.zeros((1, len(self.problem.budgets)))
        spending(self.problem, row[None], spent)
        return spent.ravel()

    def _shortfall(self, row: Ints) -> float:
        """What a placement lacks in GPUs and money, as money."""
        option = self.problem.options[row[OPTION]]
        capacity = self.problem.capacity[option["pool"]]
        room = np.concatenate([capacity[start:end] for start, end in runs_of(row)])
        money = np.maximum(0, self._spent(row) - np.maximum(0, self.problem.budgets["amount"])).sum()
        return float(np.maximum(0, option["gpus"] - room).sum() * self.problem.slot_value + 2 * money)

    def _make_room(self, job: int) -> None:
        """Unfix jobs where `job` overbooks its pool. Far larger ones stay; the annealing resolves those."""
        options, rows, jobs = self.problem.options, self.rows, self.problem.jobs
        pool = options["pool"][rows[job, OPTION]]
        capacity, gpus = self.problem.capacity[pool], options["gpus"][rows[:, OPTION]]
        area = gpus * np.minimum(options["length"][rows[:, OPTION]], self.problem.slots)
        ejectable = options["pool"][rows[:, OPTION]] == pool
        ejectable &= jobs["is_service"][job] | (area <= MAX_EJECTED_AREA * area[job])
        ejectable[job] = False
        for slot in (slot for start, end in runs_of(rows[job]) for slot in range(start, end)):
            while capacity[slot] < 0:
                in_use = np.arange(self.problem.max_pauses + 1) < rows[:, NUM_RUNS, None]
                holds = (in_use & (rows[:, EDGES::2] <= slot) & (slot < rows[:, EDGES + 1 :: 2])).any(axis=1)
                if not len(others := np.flatnonzero(holds & ejectable)):
                    break
                other = others[np.lexsort((area[others], self.critical[others]))[0]]
                for start, end in runs_of(rows[other]):
                    capacity[start:end] += gpus[other]
                self.problem.budgets["amount"] += self._spent(rows[other])
                rows[other, OPTION], rows[other, NUM_RUNS], self.fixed[other] = WAITING, 0, False


class Rollout(NamedTuple):
    """A dive to the end: its placements, the score of a plan built on them, and its states at `RESTARTS`."""

    score: tuple[float, ...]
    rows: Ints
    states: list[DiveState]


def dive(root: Relaxation, rng: Rng, timebox: Timebox, exchange: IncumbentExchange | None = None) -> Ints:
    """A placement for each job. Those of jobs that were not fixed in time may not fit together.

    Workers in one `exchange` continue from the best of their rollouts.
    """
    with exchange or IncumbentExchange.for_workers(1)[0] as workers:
        jobs, overloaded = root.problem.jobs, root.overloaded
        first = DiveState(root, rng) if overloaded else _fix_large_jobs(root, rng, timebox.part(LARGE_SHARE))
        first = workers.best((first.cost(),), first)
        size = (jobs["size"] + 1e-9) * np.where(first.critical, CRITICAL_WEIGHT, 1)
        due, improver = _timetable(size[first.relaxation.order]), LocalSearch(root, rng)
        if overloaded:
            size *= np.where(first.critical, TIER_WEIGHT ** (NUM_TIERS - jobs["tier"]), 1)

        def roll_out(states: list[DiveState], part: Timebox) -> Rollout:
            state, restarts = states[-1].fork(rng), RESTARTS[len(states) - 1 :]
            passed = _fix_the_rest(state, size, due, restarts, part)
            rows = state.relaxation.largest_columns()
            return Rollout(tuple(improver.build(rows, part).score), rows, states + passed)

        # With more time, rollouts get both longer and more.
        length = ITERATIONS_PER_ROLLOUT * (len(due) + 10.0)
        affordable = timebox.part(1.0).achievable / length
        length *= max(1.0, affordable) ** LENGTH_EXPONENT
        best = roll_out(
            [first], timebox.part(1.0 if affordable < 1.2 else affordable ** (LENGTH_EXPONENT - 1))
        )
        for index, restart in enumerate(RESTARTS):
            best, part = workers.best(best.score, best), timebox.part(1 / (len(RESTARTS) - index))
            count = min(MAX_ROLLOUTS, round(part.achievable / (length * (1 - restart))))
            for number in range(count):
                if not part.expired:
                    found = roll_out(best.states[: index + 1], part.part(1 / (count - number)))
                    best = found if found.score < best.score else best
        return workers.best(best.score, best).rows


def _fix_the_rest(
    state: DiveState, size: Floats, due: Floats, restarts: Sequence[float], timebox: Timebox
) -> list[DiveState]:
    """Fix the jobs that are due after the first of `restarts`. Returns the state at each of the others."""
    relaxation, (first, *later) = state.relaxation, restarts
    size = size * np.exp(NOISE * state.random.standard_normal(len(size)))
    goals, passed = np.searchsorted(due, later), list[DiveState]()

    def now() -> float:
        return first + (1 - first) * min(1.0, timebox.progress() / (1 - RESERVE))

    for _ in range(3 * len(due)):
        num_fixed = len(due) - len(relaxation.order)
        if num_fixed >= len(due) or timebox.clock.expired:
            break
        if missing := max(0, int((goals <= num_fixed).sum()) - len(passed)):
            passed += [state.fork(relaxation.rng)] * missing
        relaxation.step_size = STEP_SIZE[0] * (STEP_SIZE[1] / STEP_SIZE[0]) ** now()
        count = max(1, int(np.searchsorted(due, now(), side="right")) - num_fixed)
        state.fix(state.ranked(size, relaxation.order)[:count])
        if timebox.expired:
            break
        for _ in range(MAX_ROUNDS_PER_FIX):
            relaxation.improve(timebox, 1)
            if now() >= due[np.clip(num_fixed + count, 0, len(due) - 1)]:
                break
        state.rescue()
    return passed + [state] * (len(later) - len(passed))


def _fix_large_jobs(root: Relaxation, rng: Rng, timebox: Timebox) -> DiveState:
    """Dive on the large jobs repeatedly, and keep the dive that leaves the cheapest relaxation.

    The relaxation lets them overlap in part, so one may find no room. It is then fixed earlier next time.
    Later dives keep some pools as the best one has them, and draw columns so as not to repeat it.
    """
    jobs = root.problem.jobs
    chosen = np.flatnonzero(large_jobs(root.problem) & ~jobs["is_service"]).astype(np.int32)
    best, least, priority = DiveState(root, rng), np.inf, jobs["size"].copy()
    root_cost = root.estimate()
    for attempt in range(LARGE_ATTEMPTS if len(chosen) else 0):
        state, began = DiveState(root, rng), timebox.progress()
        relaxation, noise = state.relaxation, LARGE_NOISE if attempt else 0.0
        size = priority * np.exp(noise * state.random.standard_normal(len(jobs)))
        relaxation.step_size = relaxation.min_step_size = STEP_SIZE[0]
        if attempt:
            pool = root.problem.options["pool"][best.rows[chosen, OPTION]]
            keys = state.random.random(len(root.prices))[pool] + state.random.random(len(chosen)) / 2
            kept = chosen[np.argsort(keys)[: int(len(chosen) * MOST_KEPT * state.random.random())]]
            state.rows[kept] = best.rows[kept]
            state.fix(kept)
            relaxation.improve(timebox, 2 * LARGE_ROUNDS)
        for step in range(3 * len(chosen)):
            left = chosen[~state.fixed[chosen]]
            if not len(left) or timebox.expired:
                break
            # With many large jobs or little time, several are fixed at once.
            pace = (timebox.progress() - began) / step if step else 0.0
            count = 1 + int(len(left) * pace / max(1e-9, 0.9 - timebox.progress()))
            batch = state.ranked(size, left)[:count]
            if attempt:
                state.draw(batch[0])
            state.fix(batch)
            relaxation.improve(timebox, LARGE_ROUNDS)
            state.rescue()
            if relaxation.estimate() > least:  # Fixing more jobs only raises it.
                break
        if state.fixed[chosen].all() or not attempt:
            relaxation.improve(timebox, 2 * LARGE_ROUNDS)
        if relaxation.estimate() < least and (not attempt or state.fixed[chosen].all()):
            best, least = state, relaxation.estimate()
        if 2 * timebox.progress() - began > 1 or least - root_cost < GOOD_ENOUGH * abs(root_cost):
            break
        losses = (relaxation.job_costs() - root.job_costs())[chosen]
        if losses.max() > relaxation.estimate() / 4 - root_cost / 4:
            priority[chosen[losses.argmax()]] *= LARGE_BOOST
    return best


def _timetable(size: Floats) -> Floats:
    """The share of the dive by which the first, second, ... job should be fixed.

    Large jobs and the last jobs get the most rounds, and a round takes time for each job that is left.
    """
    if not len(size):
        return size
    size = np.sort(size)[::-1]
    size_left = size[::-1].cumsum()[::-1]
    work = np.arange(len(size), 0, -1) * size / np.minimum(size_left, size.sum() / 4)
    due: Floats = (work.cumsum() - work) / work.sum()
    return due
