"""How many GPUs the jobs that have yet to arrive will hold, estimated from those that arrived lately.

Arrivals are taken to be a Poisson process at their recent rate. The GPUs that they hold some time from now
then have a mean and a variance that are plain sums over the recent jobs (the M/G/∞ queue).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from core.slots import DAY, HOUR, Instant

HISTORY_SECONDS = 7 * DAY
HALF_LIFE_HOURS = 24
# The time before the first known arrival counts as this long and empty, so that one burst is not a rate.
PRIOR_HOURS = 24
# A load that rests on this many jobs is believed by half.
PRIOR_JOBS = 4
HOURS_AHEAD = (0, 0.25, 0.5, 1, 2, 3, 4, 6, 9, 12, 18, 24, 36, 48, 72, 168)


class PastArrival(NamedTuple):
    at: Instant
    gpus: float
    hours: float  # on the largest own pool
    can_use_spot: bool


@dataclass(frozen=True)
class Load:
    """For each of `HOURS_AHEAD`, the GPUs that jobs which arrive from now on will hold then.

    `confidence` is near 1 if many jobs make up the load, and low if it rests on a few large ones.
    """

    mean: tuple[float, ...]
    variance: tuple[float, ...]
    confidence: float


@dataclass(frozen=True)
class Demand:
    every_job: Load
    without_spot: Load  # The jobs that must pay the on-demand price, or wait, if own GPUs are full.

    @classmethod
    def of(cls, arrivals: Sequence[PastArrival], now: Instant) -> Self | None:
        if not arrivals:
            return None
        at, gpus, hours, can_use_spot = np.fromiter(chain(*arrivals), np.float64).reshape(-1, 4).T
        weights = np.exp2((at - now) / HOUR / HALF_LIFE_HOURS)
        oldest = weights.min()
        observed_hours = HALF_LIFE_HOURS / math.log(2) * (1 - oldest) + PRIOR_HOURS * oldest
        overlaps = np.minimum.outer(hours, HOURS_AHEAD)

        def load(rates: NDArray[np.float64]) -> Load:
            mean, variance = (((rates * gpus**power) @ overlaps).round(3).tolist() for power in (1, 2))
            parts = rates * gpus * np.minimum(hours, 24)
            jobs = float(parts.sum() ** 2 / (parts @ parts)) if parts.any() else 0.0  # the effective number
            return Load(tuple(mean), tuple(variance), round(jobs / (jobs + PRIOR_JOBS), 3))

        rates = weights / observed_hours
        return cls(load(rates), load(rates * (1 - can_use_spot)))
