"""From a fractional plan to a whole one: fix the largest, most decided jobs, price again, repeat."""

import numpy as np

from planner.engine.kernels import relaxing
from planner.engine.kernels.chance import Dice, generator
from planner.engine.pacing import Lap
from planner.engine.problem import EDGES, NUM_RUNS, OPTION, WAITING, Floats, Ints, runs_of, waiting_rows
from planner.engine.relaxation import Relaxation

MAX_ROUNDS_A_STEP = 8
# Inference cannot wait or be rented, so it is fixed as early as a job this many times its size.
SERVING_WEIGHT = 2.0
DECIDEDNESS = 0.3
NOISE = 0.1
MAX_RESCUES = 2  # For each job.


def dive(root: Relaxation, dice: Dice, lap: Lap) -> Ints:
    """A placement for each job. Those of jobs that were not fixed in time may not fit together."""
    state = _Dive(root, dice)
    relaxation, jobs = state.relaxation, root.problem.jobs
    size = (jobs["size"] + 1e-9) * np.where(jobs["serves"], SERVING_WEIGHT, 1)
    due = _timetable(size)
    size = size * np.exp(NOISE * state.random.standard_normal(len(size)))
    for _ in range(3 * len(jobs)):
        left = relaxation.order
        if lap.over or not len(left):
            break
        num_fixed = len(jobs) - len(left)
        keys = size[left] * relaxation.mix.share[left].max(axis=1) ** DECIDEDNESS
        count = max(1, int(np.searchsorted(due, lap.progress(), side="right")) - num_fixed)
        state.fix(left[np.argsort(-keys, kind="stable")[:count]])
        for _ in range(MAX_ROUNDS_A_STEP):
            relaxation.improve(lap, 1)
            if lap.progress() >= due[min(num_fixed + count, len(jobs) - 1)]:
                break
        state.rescue()
    return relaxation.favourites()


def _timetable(size: Floats) -> Floats:
    """The share of the dive by which the first, second, ... job should be fixed.

    Large jobs and the last jobs get the most rounds, and a round takes time for each job that is left.
    """
    size = np.sort(size)[::-1]
    size_left = size[::-1].cumsum()[::-1]
    work = np.arange(len(size), 0, -1) * size / np.minimum(size_left, size.sum() / 4)
    due: Floats = 0.95 * (work.cumsum() - work) / work.sum()
    return due


class _Dive:
    def __init__(self, root: Relaxation, dice: Dice) -> None:
        self.root, self.relaxation, self.random = root, root.fork(dice), generator(dice)
        self.problem = self.relaxation.problem
        self.rows = waiting_rows(self.problem)
        self.fixed = np.zeros(len(self.rows), np.bool_)
        jobs = self.problem.jobs
        half_a_miss = root.pad.weights[jobs["tier"], 0] / 2
        self.alarm = np.where(root.job_costs() < half_a_miss, root.job_costs() + half_a_miss, np.inf)
        self.rescues = np.zeros(len(jobs), np.int32)

    def fix(self, jobs: Ints) -> None:
        relaxation = self.relaxation
        relaxing.fix(self.problem, relaxation.mix, relaxation.pad.weights, jobs, self.rows, self.fixed)
        relaxation.order = np.flatnonzero(~self.fixed).astype(np.int32)

    def rescue(self) -> None:
        """Fix each job that the dive has made late where the root had it, and free the jobs in its way."""
        late = (self.relaxation.job_costs() > self.alarm) & ~self.fixed & (self.rescues < MAX_RESCUES)
        for job in np.flatnonzero(late):
            self.rescues[job] += 1
            shares = self.root.mix.share[job]
            row = self.root.mix.columns[job, self.random.choice(len(shares), p=shares / shares.sum())]
            if row[OPTION] != WAITING and self._make_room(row):
                self.rows[job] = row
                self.fix(np.array([job], np.int32))
        self.relaxation.order = np.flatnonzero(~self.fixed).astype(np.int32)

    def _make_room(self, row: Ints) -> bool:
        options, rows = self.problem.options, self.rows
        pool, gpus = options["pool"][row[OPTION]], options["gpus"][row[OPTION]]
        capacity = self.problem.capacity[pool]
        for slot in (slot for start, end in runs_of(row) for slot in range(start, end)):
            while capacity[slot] < gpus:
                in_use = np.arange((rows.shape[1] - EDGES) // 2) < rows[:, NUM_RUNS, None]
                holds = (in_use & (rows[:, EDGES::2] <= slot) & (slot < rows[:, EDGES + 1 :: 2])).any(axis=1)
                others = np.flatnonzero(holds & (options["pool"][rows[:, OPTION]] == pool))
                if not len(others):
                    return False
                sizes = options["gpus"][rows[others, OPTION]]
                other = others[np.lexsort((sizes, self.problem.jobs["serves"][others]))[0]]
                for start, end in runs_of(rows[other]):
                    capacity[start:end] += options["gpus"][rows[other, OPTION]]
                rows[other, OPTION], rows[other, NUM_RUNS], self.fixed[other] = WAITING, 0, False
        return True
