"""What a job's wait costs, and how long it may wait without risking its deadline."""

import math

from core.slots import DAY, HOUR, SLOT, Instant, round_up, slots_for
from planner.scheduling import durations
from planner.scheduling.snapshot import JobSnapshot, Snapshot
from planner.states import Kind

# A job may use the time before its deadline, but of two equal starts the earlier is better.
DEADLINE_WAIT_SHARE = 0.05
# The work that counts, in hours on the job's GPUs. Otherwise a job of months would be rented to save hours.
MOST_VALUED_HOURS = 14 * 24
# A margin covers this many standard deviations, and more for a job below about `SMALL_WORK` A100 hours,
# since a miss costs it much more than its rent.
DEVIATIONS, MORE_FOR_SMALL, SMALL_WORK = 1.55, 0.35, 250
# A preemptible job that is rented early can still come home, so its margin costs less.
MORE_IF_PREEMPTIBLE = 0.5
# However large its margin, a job may wait this long for own GPUs.
GRACE_SECONDS = HOUR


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


def margin_seconds(job: JobSnapshot, snapshot: Snapshot, speed: float) -> int:
    """How much longer than expected the job may well take, on GPUs of that speed."""
    if not (job.num_gpus and job.work):
        return 0
    deviations = DEVIATIONS + MORE_FOR_SMALL * math.log1p(SMALL_WORK / job.work)
    deviations += MORE_IF_PREEMPTIBLE * job.preemptible
    overrun = math.expm1(deviations * job.spread - job.spread**2 / 2)
    return int(max(overrun, snapshot.rules.overrun_allowance) * job.work / job.num_gpus / speed * HOUR)


def safe_finish(job: JobSnapshot, deadline: Instant, snapshot: Snapshot, speed: float) -> Instant:
    """When a waiting job should be expected to end: its deadline less its margin, as far as that can be had.

    It always leaves the time to copy the job's data and rent, so a margin alone never makes a plan late.
    """
    if not (margin := margin_seconds(job, snapshot, speed)):
        return deadline
    runs = snapshot.runs_of(job.id)
    left = durations.work_left(job, runs) / job.num_gpus / speed * HOUR
    length = round_up(math.ceil(left)) + durations.restart_seconds(runs, snapshot.rules)
    start = round_up(max(job.release + GRACE_SECONDS, snapshot.now)) + notice_to_rent(snapshot)
    return min(deadline, max(deadline - margin, start + length))


def notice_to_rent(snapshot: Snapshot) -> int:
    """The usual seconds from the decision to rent to the start."""
    rented = (pool for pool in snapshot.fleet.pools.values() if not pool.is_own)
    minutes = sorted(max(pool.site.copy_minutes, pool.lead_minutes) for pool in rented) or [0]
    return slots_for(minutes[len(minutes) // 2]) * SLOT
