"""How long a job will really run, learned from its team's finished jobs. docs/planning.md has the method.

A run time is log-normal. Its mean is the job's `work`, and its `spread` is the deviation of its logarithm.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

# A team's latest finished jobs, from which a forecast is made.
HISTORY_JOBS = 200
# What is assumed without a history: estimates are right on average, and jobs without one take two hours.
PRIOR_SPREAD = 0.4
PRIOR_HOURS, PRIOR_SPREAD_WITHOUT_ESTIMATE = 2.0, 1.2
# The assumption counts as this many finished jobs. The spread sets deadlines' margins, so it learns slowly.
PRIOR_JOBS_FOR_MEAN, PRIOR_JOBS_FOR_SPREAD = 4, 16
MEAN_UNCERTAINTY = 4
SAME_NAME_WEIGHT = 10
# A job with half or twice the estimate counts about 0.6 times, and none less than the least weight.
LENGTH_BANDWIDTH, LEAST_WEIGHT = 0.7, 0.005
# One job that was far off, such as one that ended at once, must not set the forecast.
LARGEST_ERROR = 30

_NORMAL = NormalDist()


@dataclass(frozen=True)
class Submission:
    """What is known of a job before it runs. `hours` is its estimate on A100 GPUs, or a time limit."""

    name: str
    hours: float | None
    is_time_limit: bool = False
    has_deadline: bool = False


@dataclass(frozen=True)
class Finished:
    submission: Submission
    hours: float  # on A100 GPUs


@dataclass(frozen=True)
class Forecast:
    hours: float  # the mean, on A100 GPUs
    spread: float


def forecast(job: Submission, history: Iterable[Finished], usual_hours: float | None = None) -> Forecast:
    """The run time of `job`, from the finished jobs that are most like it.

    `usual_hours` is what an admin expects of such jobs without an estimate, on A100 GPUs.
    """
    assumed = job.hours or usual_hours or PRIOR_HOURS
    samples = [sample for each in history if (sample := _sample(job, each, assumed))]
    prior_spread = PRIOR_SPREAD if job.hours else PRIOR_SPREAD_WITHOUT_ESTIMATE
    seen = sum(weight for weight, _ in samples)
    # Short jobs finish first, so the history is thin on long ones. The assumption makes up for that.
    prior = PRIOR_JOBS_FOR_MEAN if job.hours or usual_hours else 1 / (1 + seen)
    mean = (prior + sum(weight * ratio for weight, ratio in samples)) / (prior + seen)
    centre = sum(weight * math.log(ratio) for weight, ratio in samples) / seen if seen else 0.0
    squares = sum(weight * (math.log(ratio) - centre) ** 2 for weight, ratio in samples)
    variance = (PRIOR_JOBS_FOR_SPREAD * prior_spread**2 + squares) / (PRIOR_JOBS_FOR_SPREAD + seen)
    # A mean that was learned from few jobs is uncertain itself.
    variance *= 1 + MEAN_UNCERTAINTY * seen / (PRIOR_JOBS_FOR_MEAN + seen) ** 2
    if job.is_time_limit and job.hours:
        mean = min(1.0, mean)
    else:  # A short history that contradicts the assumption may be of smoke tests, so either may be right.
        doubt = prior / (prior + seen)
        variance += doubt * (1 - doubt) * centre**2
    return Forecast(assumed * mean, math.sqrt(variance))


def factor_at(share: float, spread: float) -> float:
    """The multiple of the mean run time within which that share of such jobs ends."""
    return math.exp(_NORMAL.inv_cdf(share) * spread - spread**2 / 2)


def _sample(job: Submission, earlier: Finished, assumed: float) -> tuple[float, float] | None:
    """A finished job's weight, and its run time as a multiple of the estimate. None if it is of no use."""
    other = earlier.submission
    weight = (
        SAME_NAME_WEIGHT if name_stem(other.name) and name_stem(other.name) == name_stem(job.name) else 1.0
    )
    if not job.hours:
        return weight, earlier.hours / assumed
    if not other.hours or (other.is_time_limit, other.has_deadline) != (job.is_time_limit, job.has_deadline):
        return None
    closeness = math.exp(-((math.log(other.hours / job.hours) / LENGTH_BANDWIDTH) ** 2) / 2)
    ratio = min(max(earlier.hours / other.hours, 1 / LARGEST_ERROR), LARGEST_ERROR)
    return weight * max(closeness, LEAST_WEIGHT), ratio


@lru_cache(maxsize=4096)
def name_stem(name: str) -> str:
    """The name without its numbers, which tell apart the runs of one experiment."""
    return re.sub(r"[\W\d_]+", " ", name).strip().lower()
