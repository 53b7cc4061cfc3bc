"""What a job's wait costs."""

from core.slots import DAY, HOUR
from planner.scheduling.snapshot import JobSnapshot, Snapshot
from planner.states import Kind

# A job may use the time before its deadline, but of two equal starts the earlier is better.
DEADLINE_WAIT_SHARE = 0.05
# The work that counts, in hours on the job's GPUs. Otherwise a job of months would be rented to save hours.
MOST_VALUED_HOURS = 14 * 24


def wait_price(job: JobSnapshot, snapshot: Snapshot) -> float:
    """What an hour's delay of the job costs."""
    rules = snapshot.rules
    if job.deadline is not None:
        return rules.wait_price * DEADLINE_WAIT_SHARE
    value = job.value
    if job.kind == Kind.EXPERIMENT and job.is_waiting:  # It gains value with each day of waiting.
        value *= 1 + rules.aging_per_day * (max(0, snapshot.now - job.release) // DAY)
    work = min(job.work, job.num_gpus * MOST_VALUED_HOURS)
    return rules.wait_price + rules.wait_value_share * value * work * HOUR / DAY
