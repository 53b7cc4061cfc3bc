"""From a fractional plan to a whole one: fix the largest, most decided jobs, price again, repeat."""

import copy

import numpy as np

from planner.engine.kernels import relaxing
from planner.engine.kernels.chance import Dice, generator
from planner.engine.kernels.costing import spending
from planner.engine.pacing import Lap
from planner.engine.problem import (
    EDGES,
    HUGE,
    NUM_RUNS,
    NUM_TIERS,
    OPTION,
    WAITING,
    Flags,
    Floats,
    Ints,
    Problem,
    giants,
    runs_of,
    waiting_rows,
)
from planner.engine.relaxation import Relaxation

MAX_ROUNDS_A_STEP = 8
DECIDEDNESS = 0.3
NOISE = 0.05
STIFFNESS = 0.5, 3.0  # At the start and at the end.
GIANTS_SHARE = 0.3
GIANT_ROUNDS = 3
GIANT_NOISE = 0.2
PRICE_CAP = 4.0
# A job that can neither wait nor always rent is fixed as early as one this many times its size.
PRESSED_WEIGHT = 2.1
YIELDING = 4.0
ITERATIONS_A_TRY = 40
MAX_TRIES = 16
LEGS = 14
CALM_SHARE = 0.3
TIER_WEIGHT = 4.0
BOOST = 1.6
GOOD_ENOUGH = 0.001
MAX_ATTEMPTS = 30
MAX_RESCUES = 2  # For each job.


def _pressed(problem: Problem) -> Flags:
    """The jobs that must run, and have no pool that always has room for them."""
    unlimited = (problem.capacity.min(axis=1) > HUGE / 2) & (not len(problem.budgets))
    pressed: Flags = (problem.jobs["waiting_late"] > 0) | problem.jobs["must_start"]
    pressed[problem.options["job"][unlimited[problem.options["pool"]]]] = False
    return pressed


def dive(root: Relaxation, dice: Dice, lap: Lap) -> Ints:
    """A placement for each job. Those of jobs that were not fixed in time may not fit together.

    The dive goes in legs. Each is tried several times, and the try that leaves the cheapest relaxation stays.
    """
    jobs, overloaded = root.problem.jobs, root.overloaded
    state = _Dive(root, dice) if overloaded else _place_giants(root, dice, lap.part(GIANTS_SHARE))
    size = (jobs["size"] + 1e-9) * np.where(state.pressed, PRESSED_WEIGHT, 1)
    due = _timetable(size[state.relaxation.order])
    if overloaded:  # Then the jobs with the most pressing deadlines go first.
        size *= np.where(state.pressed, TIER_WEIGHT ** (NUM_TIERS - jobs["tier"]), 1)
    tries = int(np.clip(lap.part(1.0).iterations / (ITERATIONS_A_TRY * (len(due) + 10)), 1, MAX_TRIES))
    legs = LEGS if tries > 1 else 1
    for leg in range(legs):
        if lap.effort.over:
            break
        leg_lap, span = lap.part(1 / (legs - leg)), (leg / legs, (leg + 1) / legs)
        outcomes = (
            _leg(state.fork(), size, due, span, leg_lap.part(1 / (tries - n)))
            for n in range(tries)
            if not (n and leg_lap.over)
        )
        state = min(outcomes, key=lambda each: each.relaxation.estimate())
    return state.relaxation.favourites()


def _leg(state: "_Dive", size: Floats, due: Floats, span: tuple[float, float], lap: Lap) -> "_Dive":
    """Fix the jobs that are due within `span`, at the pace of `lap`."""
    relaxation, (first, last) = state.relaxation, span
    size = size * np.exp(NOISE * state.random.standard_normal(len(size)))
    goal = np.searchsorted(due, last) if last < 1 else len(due)

    def now() -> float:
        return first + (last - first) * min(1.0, lap.progress() / (1 - CALM_SHARE))

    for _ in range(3 * len(due)):
        num_fixed = len(due) - len(relaxation.order)
        if num_fixed >= goal:
            break
        relaxation.stiffness = STIFFNESS[0] * (STIFFNESS[1] / STIFFNESS[0]) ** now()
        count = int(np.clip(np.searchsorted(due, now(), side="right") - num_fixed, 1, goal - num_fixed))
        state.fix(state.ranked(size, relaxation.order)[:count])
        if lap.over:
            break
        for _ in range(MAX_ROUNDS_A_STEP):
            relaxation.improve(lap, 1)
            if now() >= due[np.clip(num_fixed + count, 0, len(due) - 1)]:
                break
        state.rescue()
    relaxation.improve(lap, 20)
    return state


def _place_giants(root: Relaxation, dice: Dice, lap: Lap) -> "_Dive":
    """Dive on the giants again and again, and keep the dive that leaves the cheapest relaxation.

    The relaxation lets giants overlap in part, so one may find no room. It then goes earlier next time.
    """
    jobs = root.problem.jobs
    chosen = np.flatnonzero(giants(root.problem) & ~jobs["serves"]).astype(np.int32)
    best, least, priority = _Dive(root, dice), np.inf, jobs["size"].copy()
    floor = root.estimate()
    for attempt in range(MAX_ATTEMPTS if len(chosen) else 0):
        state, began = _Dive(root, dice), lap.progress()
        relaxation, size = (
            state.relaxation,
            priority * np.exp(GIANT_NOISE * min(attempt, 1) * state.random.standard_normal(len(jobs))),
        )
        relaxation.stiffness = relaxation.least_stiffness = STIFFNESS[0]
        for step in range(3 * len(chosen)):
            left = chosen[~state.fixed[chosen]]
            if not len(left) or lap.over:
                break
            # With many giants or little time, several are fixed at once.
            pace = (lap.progress() - began) / step if step else 0.0
            count = 1 + int(len(left) * pace / max(1e-9, 0.9 - lap.progress()))
            state.fix(state.ranked(size, left)[:count])
            relaxation.improve(lap, GIANT_ROUNDS)
            state.rescue()
        relaxation.improve(lap, 2 * GIANT_ROUNDS)
        if relaxation.estimate() < least and (not attempt or state.fixed[chosen].all()):
            best, least = state, relaxation.estimate()
        if 2 * lap.progress() - began > 1 or least - floor < GOOD_ENOUGH * abs(floor):
            break
        losses = (relaxation.job_costs() - root.job_costs())[chosen]
        if losses.max() > relaxation.estimate() / 4 - floor / 4:
            priority[chosen[losses.argmax()]] *= BOOST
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


class _Dive:
    def __init__(self, root: Relaxation, dice: Dice) -> None:
        self.root, self.relaxation, self.random = root, root.fork(dice), generator(dice)
        self.problem = self.relaxation.rules
        self.problem.budgets[:] = root.problem.budgets
        # Where the dive leaves too little room, soaring prices would drive out every job that may wait.
        self.relaxation.mix.top[:] = PRICE_CAP * np.maximum(root.mix.floor, root.prices.max(axis=1))
        self.rows = waiting_rows(self.problem)
        self.fixed = np.zeros(len(self.rows), np.bool_)
        jobs = self.problem.jobs
        half_a_miss = root.pad.weights[jobs["tier"], 0] / 2
        self.alarm = np.where(root.job_costs() < half_a_miss, root.job_costs() + half_a_miss, np.inf)
        self.pressed = _pressed(self.problem)
        # In overload a rescue only makes another job late.
        self.rescues = np.full(len(jobs), MAX_RESCUES * root.overloaded)

    def fork(self) -> "_Dive":
        twin = copy.copy(self)
        twin.relaxation = self.relaxation.fork(self.relaxation.dice)
        twin.problem = twin.relaxation.rules
        twin.rows, twin.fixed, twin.rescues = self.rows.copy(), self.fixed.copy(), self.rescues.copy()
        return twin

    def ranked(self, size: Floats, jobs: Ints) -> Ints:
        """`jobs` with the largest and most decided first."""
        keys = size[jobs] * self.relaxation.mix.share[jobs].max(axis=1) ** DECIDEDNESS
        return jobs[np.argsort(-keys, kind="stable")]

    def fix(self, jobs: Ints) -> None:
        relaxation = self.relaxation
        relaxing.fix(self.problem, relaxation.mix, relaxation.pad.weights, jobs, self.rows, self.fixed)
        relaxation.order = np.flatnonzero(~self.fixed).astype(np.int32)

    def rescue(self) -> None:
        """Fix each job that the dive has made late on one of its columns at the root, and free jobs there."""
        root = self.root.mix
        late = (self.relaxation.job_costs() > self.alarm) & ~self.fixed & (self.rescues < MAX_RESCUES)
        for job in np.flatnonzero(late).tolist():
            self.rescues[job] += 1
            count = root.num_columns[job]
            punctual = (root.cost[job, :count] < self.alarm[job]) & (
                root.columns[job, :count, OPTION] != WAITING
            )
            if punctual.any():
                self.rows[job] = min(root.columns[job, :count][punctual], key=self._shortfall)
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
        room = np.concatenate(
            [self.problem.capacity[option["pool"], start:end] for start, end in runs_of(row)]
        )
        money = np.maximum(0, self._spent(row) - np.maximum(0, self.problem.budgets["amount"])).sum()
        return float(np.maximum(0, option["gpus"] - room).sum() * self.problem.slot_value + 2 * money)

    def _make_room(self, job: int) -> None:
        """Free jobs where `job` overbooks its pool. Far larger ones stay; jostling will mend that."""
        options, rows, jobs = self.problem.options, self.rows, self.problem.jobs
        pool = options["pool"][rows[job, OPTION]]
        capacity, gpus = self.problem.capacity[pool], options["gpus"][rows[:, OPTION]]
        area = gpus * np.minimum(options["length"][rows[:, OPTION]], self.problem.slots)
        may_yield = (options["pool"][rows[:, OPTION]] == pool) & (
            jobs["serves"][job] | (area <= YIELDING * area[job])
        )
        may_yield[job] = False
        for slot in (slot for start, end in runs_of(rows[job]) for slot in range(start, end)):
            while capacity[slot] < 0:
                in_use = np.arange(self.problem.most_pauses + 1) < rows[:, NUM_RUNS, None]
                holds = (in_use & (rows[:, EDGES::2] <= slot) & (slot < rows[:, EDGES + 1 :: 2])).any(axis=1)
                if not len(others := np.flatnonzero(holds & may_yield)):
                    break
                other = others[np.lexsort((area[others], self.pressed[others]))[0]]
                for start, end in runs_of(rows[other]):
                    capacity[start:end] += gpus[other]
                self.problem.budgets["amount"] += self._spent(rows[other])
                rows[other, OPTION], rows[other, NUM_RUNS], self.fixed[other] = WAITING, 0, False
