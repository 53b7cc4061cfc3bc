"""The chance that a job misses its deadline, and what a delay adds to that in money."""

import math

from core.slots import HOUR, Instant
from planner.scheduling.snapshot import JobSnapshot, Rules

# A missed deadline counts as this many hours of waiting, and this many times the value of the job's work.
MISS_HOURS, MISS_VALUE = 100, 1.5


def miss_probability(job: JobSnapshot, done: float, resumes: Instant, speed: float) -> float:
    """For a job that has `done` that much work without ending, and goes on at `resumes` on such GPUs."""
    if job.deadline is None:
        return 0.0
    possible = done + max(0, job.deadline - resumes) / HOUR * job.num_gpus * speed
    if not (job.spread and job.work):
        return float(possible < job.work)
    return _share_longer(job, possible) / max(1e-9, _share_longer(job, done))


def miss_price(job: JobSnapshot, rules: Rules) -> float:
    return MISS_HOURS * rules.wait_price + MISS_VALUE * job.value * job.work


def _share_longer(job: JobSnapshot, work: float) -> float:
    """Of the job's possible run times, the share that needs more work than that."""
    if work <= 0:
        return 1.0
    return math.erfc((math.log(work / job.work) / job.spread + job.spread / 2) / math.sqrt(2)) / 2
