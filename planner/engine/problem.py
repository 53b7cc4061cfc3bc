"""A scenario as the arrays that kernels read. Started jobs are taken out of capacities and budgets."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int32]
Flags = NDArray[np.bool_]
Records = NDArray[Any]

# Kernels are compiled without infinities.
HUGE = 1e100
ROUNDING = 1e-6
LARGE_FACTOR = 4  # A large job has over this many times the GPUs of the median job.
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
        ("costed_to_end", "?"),  # Whether it has a price on waiting, even one of 0.
        ("tier", "i4"),
        ("target", "i4"),  # 0 if there is none.
        ("max_pauses", "i4"),
        ("window", "i4"),  # Its index in `may_hold`; index 0 allows every slot.
        ("waiting_late", "i8"),  # Slots late if the job waits.
        ("waiting_cost", "f8"),  # Of leaving it out: the value of its work, and `unplaced_cost`.
        ("unplaced_cost", "f8"),
        ("delay_price", "f8"),  # For each slot by which it finishes after `ideal_finish`.
        ("ideal_finish", "i8"),  # No placement finishes sooner.
        ("cost_limit", "f8"),
        ("move_cost", "f8"),
        ("is_service", "?"),  # Whether it asks for a throughput.
        ("size", "f8"),  # The fewest GPUs that it needs on any pool.
    ],
    align=True,
)
# One job on one pool that it may use, at one of its sizes.
OPTION_FIELDS = np.dtype(
    [
        ("job", "i4"),
        ("pool", "i4"),
        ("first_start", "i4"),
        ("last_start", "i4"),
        ("previous_start", "i4"),  # -1 if its previous placement was on another pool, or it had none.
        ("payer", "i4"),  # Its team's number among those with budgets, from 1; else 0.
        ("at_home", "?"),
        ("start_limited", "?"),  # Whether the pool's `can_start` applies.
        ("length", "i8"),  # Working slots needed.
        ("gpus", "f8"),
        ("billed_gpus", "f8"),  # In whole instances, as budgets and cost limits count them; 0 if own.
        ("costed_gpus", "f8"),  # As the objective counts them.
        ("copy_cost", "f8"),
        ("undone", "f8"),  # The value lost before any slot is worked.
        ("gain", "f8"),  # The value of one working slot; twice that before the target.
        ("spare", "f8"),  # The part of the last slot's gain that there is no work for.
        ("tail_rent", "f8"),  # What the objective counts for each slot past the horizon.
    ],
    align=True,
)
# A budget whose payer is 0 covers every job.
BUDGET = np.dtype([("first", "i4"), ("end", "i4"), ("amount", "f8"), ("payer", "i4")], align=True)


class Problem(NamedTuple):
    """`capacity` (GPUs), `rent` (money for one GPU) and `can_start` are indexed by pool and slot.

    An own pool's `rent` is its opportunity price, which is costed but never billed.
    """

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
    max_pauses: int  # The most that a row can hold. The bound covers any number.
    # Every setting of the search is a multiple of one of these, so that it suits any fleet and currency.
    slot_value: float  # Typical money at stake for one GPU in one slot.
    job_value: float  # Typical money at stake for one job.
    max_value: float  # The most money at stake for one job.


def large_jobs(problem: Problem) -> Flags:
    """The jobs that are too large to be moved once the others are around them."""
    size = problem.jobs["size"]
    large: Flags = size > LARGE_FACTOR * max(1.0, float(np.median(size)) if len(size) else 0.0)
    return large
