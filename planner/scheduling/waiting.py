"""What a job's wait costs."""

from core.slots import DAY, HOUR, SLOT, slot_of
from planner.scheduling.deadline_risk import miss_price, miss_probability
from planner.scheduling.owners import queue_places
from planner.scheduling.snapshot import JobSnapshot, Snapshot
from planner.states import Kind

# A job may use the time before its deadline, but of two equal starts the earlier is better.
DEADLINE_WAIT_SHARE = 0.05
# The work that counts, in hours on the job's GPUs. Otherwise a job of months would be rented to save hours.
MOST_VALUED_HOURS = 14 * 24
# Near its deadline, a job's margin decides and not this price.
MOST_RISK_PER_HOUR = 0.02
# Low enough for a plan to move a sweep out of the way of a colleague's job.
BEHIND_COLLEAGUE_SHARE = 0.5


def wait_price(job: JobSnapshot, snapshot: Snapshot) -> float:
    """What an hour's delay of the job costs."""
    rules = snapshot.rules
    if job.deadline is not None:
        return rules.wait_price * DEADLINE_WAIT_SHARE + _added_risk(job, snapshot)
    price = _price_without_deadline(job, snapshot)
    place = snapshot.once(queue_places).get(job.id)
    if not (place and place.ahead):
        return price
    # Its wait costs less than that of each colleague's job whose turn comes sooner, also for its work.
    least = min(
        _price_without_deadline(each, snapshot) * min(1, job.work / max(1e-6, each.work))
        for each in place.ahead
    )
    fleet_gpus = max(1, snapshot.own_gpus)
    return min(price, least * BEHIND_COLLEAGUE_SHARE * fleet_gpus / (fleet_gpus + place.gpus_before))


def _price_without_deadline(job: JobSnapshot, snapshot: Snapshot) -> float:
    rules, value = snapshot.rules, job.value
    if job.kind == Kind.EXPERIMENT and job.is_waiting:  # It gains value with each day of waiting.
        value *= 1 + rules.aging_per_day * (max(0, snapshot.now - job.release) // DAY)
    work = min(job.work, job.num_gpus * MOST_VALUED_HOURS)
    return rules.wait_price + rules.wait_value_share * value * work * HOUR / DAY


def _added_risk(job: JobSnapshot, snapshot: Snapshot) -> float:
    """The expected cost of the misses that starting an hour later would add."""
    if not (job.is_waiting and job.spread and job.num_gpus):
        return 0.0
    start = max(job.release, slot_of(snapshot.now) * SLOT)  # The same throughout a slot.
    done = sum(run.work_kept for run in snapshot.runs_of(job.id))
    before, after = (miss_probability(job, done, at, snapshot.usual_speed) for at in (start, start + HOUR))
    return min(MOST_RISK_PER_HOUR, after - before) * miss_price(job, snapshot.rules)
