"""What a launch has cost, and when it must end."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from core.money import ZERO, to_fine, total
from core.prepared import prepared
from core.slots import FOREVER, HOUR, Instant, instant
from planner.models import Job, Launch, Run
from planner.states import Ending

# From the first call for a release to its confirmation, with room for passes that fail.
RELEASE_SECONDS = 150
# Until the runner has noticed that it should stop.
NOTICE_SECONDS = 30


@dataclass(frozen=True)
class Limit:
    ending: Ending
    stop_at: Instant  # The runner is asked for its last checkpoint.
    release_at: Instant
    crossed_at: Instant


def cost_at(launch: Launch, at: datetime) -> Decimal:
    """Its rent if it were released at `at`, with the provider's minimum and rounding."""
    tariff = launch.agreed_tariff
    if not (tariff and launch.held_at):
        return ZERO
    start = instant(launch.held_at)
    until = tariff.billed_until(start, max(start + 1, instant(launch.released_at or at)))
    seconds = until - instant(launch.accrued_at or launch.held_at)
    return to_fine(launch.accrued + launch.rate * seconds / HOUR)


def kept_disk_cost(launch: Launch, at: datetime) -> Decimal:
    """What its disks cost from the release of its GPUs until their deletion."""
    if not (launch.kept_disk_rate and launch.released_at):
        return ZERO
    seconds = instant(launch.disks_deleted_at or at) - instant(launch.released_at)
    return to_fine(launch.kept_disk_rate * max(0, seconds) / HOUR)


def cost_with_disks(launch: Launch, at: datetime) -> Decimal:
    return cost_at(launch, at) + kept_disk_cost(launch, at)


def spent_on(job: Job, at: datetime) -> Decimal:
    """What counts against its cost limit: all its copying, and the rent and kept disks so far."""
    held = prepared(Launch).filter(job=job).exclude(held_at=None)
    launched = {each.run_id: cost_with_disks(each, at) for each in held}
    runs = list(prepared(Run).filter(job=job))
    by_hand = (run.cost - run.copy_cost for run in runs if run.pk not in launched and not run.is_open)
    return total(launched.values()) + total(by_hand) + total(run.copy_cost for run in runs)


def first_limit(launch: Launch, start: datetime, grace_seconds: int) -> Limit | None:
    """The cost limit, time limit or deadline that it meets first. Without GPUs, it counts from `start`."""
    limits = [fixed_limit(launch, start, grace_seconds)]
    if deadline := hard_deadline(launch.job):
        limits.append(Limit(Ending.DEADLINE, deadline, deadline, deadline + RELEASE_SECONDS))
    return min(filter(None, limits), key=lambda limit: limit.stop_at, default=None)


def hard_deadline(job: Job) -> Instant | None:
    return instant(job.deadline) if job.useless_after_deadline and job.deadline else None


def fixed_limit(launch: Launch, start: datetime, grace_seconds: int) -> Limit | None:
    """The earlier of its cost limit and its time limit. Unlike a deadline, no edit moves them."""
    began = instant(launch.held_at or start)
    margin = NOTICE_SECONDS + (grace_seconds if launch.job.checkpointable else 0)
    ends = {Ending.CEILING: _affordable_until(launch, began)}
    if launch.seconds_allowed is not None:
        ends[Ending.TIME_LIMIT] = began + launch.seconds_allowed
    limits = [
        Limit(ending, end - RELEASE_SECONDS - margin, end - RELEASE_SECONDS, end)
        for ending, end in ends.items()
        if end < FOREVER
    ]
    return min(limits, key=lambda limit: limit.stop_at, default=None)


def _affordable_until(launch: Launch, began: Instant) -> Instant:
    tariff = launch.agreed_tariff
    if tariff is None or launch.allowance is None or not launch.rate:
        return FOREVER
    terms = tariff.offers[0]
    since = instant(launch.accrued_at) if launch.accrued_at else began
    left = launch.allowance - launch.accrued - launch.earlier_disk_rate * (since - began) / HOUR
    seconds = since - began + int(left * HOUR / (launch.rate + launch.earlier_disk_rate))
    seconds -= seconds % terms.billing_step_seconds
    return min(FOREVER, began + (seconds if seconds >= terms.min_billed_seconds else 0))
