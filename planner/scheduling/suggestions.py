"""Changes to a job that would make it cheaper, or get it done in time. Each is tried as a real edit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal

from core.money import ZERO, to_cents
from core.slots import round_up
from planner.scheduling import rent
from planner.scheduling.estimates import Estimate, Trial
from planner.scheduling.lateness import estimated_delay
from planner.scheduling.margins import Margins
from planner.scheduling.snapshot import JobSnapshot, Placements, Snapshot
from planner.states import Kind


@dataclass(frozen=True)
class Suggestion:
    """`saves` is money; it is 0 where the gain is a start at all, or a finish in time."""

    code: str
    text: str
    saves: Decimal = Decimal(0)


def suggestions(snapshot: Snapshot, job: JobSnapshot) -> tuple[Suggestion, ...]:
    """For a job of the snapshot, against what the current plan gives it."""
    placement = snapshot.placement_of(job)
    is_in_time = placement is not None and not estimated_delay(job, placement, snapshot)
    cost = to_cents(rent.rent_under(job, placement, snapshot)) if is_in_time else None
    found = tried_changes(snapshot, job, snapshot.placements, cost)
    return tuple(suggestion for suggestion, _ in found)


def tried_changes(
    snapshot: Snapshot, job: JobSnapshot, previous: Placements, cost: Decimal | None
) -> Iterator[tuple[Suggestion, JobSnapshot]]:
    """Those that make it cheaper than `cost` or, without one, get it done in time, with the changed job."""
    if job.throughput is not None or cost == 0:
        return
    job = replace(job, revision=job.revision + 1)
    changes = list(_changes(job))
    may_wait = bool(job.deadline and cost)
    if not (changes or may_wait):
        return
    # What placing it anew would gain by itself is not credited to a change.
    unchanged = Trial(snapshot, [job], previous)
    to_beat = [each for each in (cost, cost_in_time(unchanged.likely)) if each is not None]
    if may_wait and unchanged.jobs and (later := unchanged.unhurried()) and later.late_seconds:
        margins = Margins(snapshot)
        deadline = round_up(round_up(later.finish) + margins.seconds(job, margins.speeds_for(job)[0]))
        opening = f"With a deadline of {snapshot.when(deadline)}"
        changes.append(("deadline", opening, replace(job, deadline=deadline)))
    for code, opening, changed in changes:
        likely = Trial(snapshot, [changed], previous).likely
        new_cost = cost_in_time(likely)
        if likely is None or new_cost is None or any(new_cost >= old for old in to_beat):
            continue
        words = f"{opening}, it could start {snapshot.when(likely.start)} on {likely.pool}"
        if cost is not None:
            ending = f" and save {snapshot.money(cost - new_cost)}."
        else:
            ending = f", for {snapshot.money(new_cost)}." if new_cost else ", free of rent."
        yield Suggestion(code, words + ending, ZERO if cost is None else cost - new_cost), changed


def cost_in_time(estimate: Estimate | None) -> Decimal | None:
    """None if it is late or has no place."""
    return estimate.cost + estimate.chain_cost if estimate and not estimate.late_seconds else None


def _changes(job: JobSnapshot) -> Iterator[tuple[str, str, JobSnapshot]]:
    if not job.checkpointable:
        yield "checkpoints", "With checkpoints", replace(job, checkpointable=True)
    if job.sites is not None:
        yield "sites", "Allowed at any site", replace(job, sites=None)
    if job.cost_ceiling is not None:
        yield "ceiling", "Without its cost limit", replace(job, cost_ceiling=None)
    if job.own_only and job.kind != Kind.EXPERIMENT and not job.is_external:
        yield "rent", "Allowed to rent", replace(job, own_only=False)
    if job.platform == "cuda":
        yield "platform", "On any platform", replace(job, platform="")
