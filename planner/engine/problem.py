"""A scenario as the arrays that kernels read. Pinned jobs are taken out of capacities and budgets.

A placement is one row of integers: its option (or WAITING), its number of runs, then their edges.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.engine.plan import SlotPlacement
from planner.engine.scenario import Job, Runs, Scenario

Floats = NDArray[np.float64]
Ints = NDArray[np.int32]
Flags = NDArray[np.bool_]
Records = NDArray[Any]

OPTION, NUM_RUNS, EDGES = 0, 1, 2
WAITING = -1
# Kernels are compiled without infinities.
HUGE = 1e100
ROUNDING = 1e-6
GIANT = 4  # Times the GPUs of the median job.
NUM_TIERS, PIN_TIER = 4, 1

JOB = np.dtype(
    [
        ("first_option", "i4"),
        ("end_option", "i4"),
        ("deadline", "i8"),  # The last punctual finish; past the horizon for `due`, or if there is none.
        ("has_deadline", "?"),
        ("has_due", "?"),
        ("must_start", "?"),
        ("checkpointable", "?"),
        ("tier", "i4"),
        ("target", "i4"),  # 0 if there is none.
        ("max_pauses", "i4"),
        ("window", "i4"),  # Its line in `may_hold`; line 0 allows every slot.
        ("waiting_late", "i8"),  # Slots late if the job waits.
        ("waiting_cost", "f8"),
        ("ceiling", "f8"),
        ("move_cost", "f8"),
        ("serves", "?"),  # Whether it asks for a throughput.
        ("size", "f8"),  # GPUs on its most frugal pool.
    ],
    align=True,
)
# One job on one pool that it may use.
OPTION_FIELDS = np.dtype(
    [
        ("job", "i4"),
        ("pool", "i4"),
        ("first_start", "i4"),
        ("last_start", "i4"),
        ("promised_start", "i4"),  # -1 if another pool was promised, or none.
        ("payer", "i4"),  # Its team's number among those with budgets, from 1; else 0.
        ("at_home", "?"),
        ("gated", "?"),  # Whether the pool's `can_start` applies.
        ("length", "i8"),  # Working slots needed.
        ("gpus", "f8"),
        ("billed_gpus", "f8"),  # In whole instances, as budgets and ceilings count them.
        ("costed_gpus", "f8"),  # As the objective counts them.
        ("copy_cost", "f8"),
        ("undone", "f8"),  # The value lost before any slot is worked.
        ("gain", "f8"),  # The value of one working slot; twice that before the target.
        ("spare", "f8"),  # The part of the last slot's gain that there is no work for.
        ("tail_rent", "f8"),  # Rent for each slot past the horizon.
    ],
    align=True,
)
# A budget whose payer is 0 covers every job.
BUDGET = np.dtype([("first", "i4"), ("end", "i4"), ("amount", "f8"), ("payer", "i4")], align=True)


class Problem(NamedTuple):
    """`capacity` (GPUs), `rent` (money for one GPU) and `can_start` are indexed by pool and slot."""

    jobs: Records
    options: Records
    budgets: Records
    capacity: Floats
    rent: Floats
    rent_before: Floats  # Running sums of `rent`, one entry longer.
    can_start: Flags
    may_hold: Flags  # By a job's `window` and slot.
    slots: int
    resume: int
    most_pauses: int  # That a row can hold. The bound covers any number.
    # Every setting of the search is a multiple of one of these, so that it suits any fleet and currency.
    slot_value: float  # Typical money at stake for one GPU in one slot.
    job_value: float  # Typical money at stake for one job.
    top_value: float  # The most money at stake for one job.


def row_width(problem: Problem) -> int:
    return EDGES + 2 * (problem.most_pauses + 1)


def waiting_rows(problem: Problem) -> Ints:
    rows = np.zeros((len(problem.jobs), row_width(problem)), np.int32)
    rows[:, OPTION] = WAITING
    return rows


def giants(problem: Problem) -> Flags:
    """The jobs that are too large to be moved once the others are around them."""
    size = problem.jobs["size"]
    large: Flags = size > GIANT * max(1.0, float(np.median(size)) if len(size) else 0.0)
    return large


def runs_of(row: Ints) -> Runs:
    edges = row[EDGES : EDGES + 2 * row[NUM_RUNS]].tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


@dataclass(frozen=True)
class Model:
    """A problem and the way back to its scenario. `jobs` are those that are not pinned."""

    scenario: Scenario
    problem: Problem
    jobs: tuple[Job, ...]

    def placements(self, rows: Ints) -> tuple[SlotPlacement, ...]:
        """The whole plan, with the pinned jobs, in the scenario's order."""
        jobs, pool_of = self.scenario.jobs, self.problem.options["pool"]
        placed = {
            job.id: SlotPlacement(job.id, job.pinned.pool, job.pinned.runs) for job in jobs if job.pinned
        }
        for job, (option, num_runs, *edges) in zip(self.jobs, rows.tolist(), strict=True):
            if option != WAITING:
                runs = tuple((edges[2 * run], edges[2 * run + 1]) for run in range(num_runs))
                placed[job.id] = SlotPlacement(job.id, self.scenario.pools[pool_of[option]].id, runs)
        return tuple(placed[job.id] for job in jobs if job.id in placed)

    def rows(self, placements: Iterable[SlotPlacement]) -> Ints:
        """Rows for placements that keep the rules for single jobs. Pinned jobs are skipped."""
        rows = waiting_rows(self.problem)
        job_index = {job.id: index for index, job in enumerate(self.jobs)}
        pool_index = {pool.id: index for index, pool in enumerate(self.scenario.pools)}
        pool_of, jobs = self.problem.options["pool"], self.problem.jobs
        first_option, end_option = jobs["first_option"].tolist(), jobs["end_option"].tolist()
        for placement in placements:
            index, edges = job_index.get(placement.job), [edge for run in placement.runs for edge in run]
            if index is None or EDGES + len(edges) > rows.shape[1]:
                continue
            pools = pool_of[first_option[index] : end_option[index]].tolist()
            if (pool := pool_index[placement.pool]) in pools:
                row = [first_option[index] + pools.index(pool), len(placement.runs), *edges]
                rows[index, : len(row)] = row
        return rows
