"""What would become of a job before it is saved, and which way of buying suits it. It runs no search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from core.money import ZERO, total
from core.slots import DAY
from core.text import count, duration
from planner.scheduling.eligibility import blocker
from planner.scheduling.estimates import Estimate, Trial
from planner.scheduling.horizon import MAX_DAYS
from planner.scheduling.outlook import Outlook
from planner.scheduling.snapshot import JobSnapshot, Placements, Snapshot
from planner.scheduling.suggestions import Suggestion, cost_in_time, tried_changes

# From this much work on, in A100 hours, a job is worth keeping for the weekend.
HUGE_WORK = 5_000
FAR_SECONDS = (MAX_DAYS - 1) * DAY  # The longest horizon reaches at least this far.


@dataclass(frozen=True)
class Advice:
    code: str
    text: str


@dataclass(frozen=True)
class Preview:
    """`likely` is what the first plan will give it. The other two are the alternatives."""

    likely: Estimate | None = None
    cheapest: Estimate | None = None
    earliest: Estimate | None = None
    helps: tuple[Suggestion, ...] = ()
    note: str = ""
    advice: Advice | None = None
    warning: str = ""


def preview(snapshot: Snapshot, jobs: Sequence[JobSnapshot], previous: Placements) -> Preview:
    """`jobs` and `previous` are as for a `Trial`."""
    for job in jobs:
        if reason := blocker(job, snapshot.fleet, snapshot.now):
            return Preview(note=reason)
    trial = Trial(snapshot, jobs, previous)
    if any(job.id in trial.problem.outside for job in jobs):
        note = "The plan is full. It would wait outside the plan until more pressing jobs have ended."
        return Preview(note=note)
    if not trial.jobs:
        return Preview(note="It starts after the planning horizon, and is planned when its time draws near.")
    job, likely = trial.jobs[0], trial.likely
    found = [each for each in (likely, trial.cheapest(), trial.earliest()) if each]
    changes = tried_changes(snapshot, job, previous, cost_in_time(likely))
    return Preview(
        likely=likely,
        cheapest=min(found, key=lambda each: (each.late_seconds, each.cost), default=None),
        earliest=min(found, key=lambda each: (each.finish, each.cost), default=None),
        helps=tuple(suggestion for suggestion, _ in changes),
        note=_note(snapshot, job, likely, has_room=bool(found)),
    )


def capacity_warning(snapshot: Snapshot, job: JobSnapshot, copies: int) -> str:
    """What a sweep, or a job that is due past the horizon, would add to the work that own GPUs cannot do.

    The estimates of a preview cover neither, since they are about one job inside the horizon.
    """
    if not (job.deadline and job.num_gpus) or (copies == 1 and job.deadline <= snapshot.now + FAR_SECONDS):
        return ""
    others = {pk: each for pk, each in snapshot.jobs.items() if pk != job.id}
    first = max([job.id, *others]) + 1
    added = {pk: replace(job, id=pk, parent_id=first) for pk in range(first, first + copies)}
    before, after = (
        Outlook(replace(snapshot, jobs=jobs)).shortfalls.values()
        for jobs in (others, others | ({job.id: job} if copies == 1 else added))
    )
    work = sum(each.work for each in after) - sum(each.work for each in before)
    rent = total(each.rent or ZERO for each in after) - total(each.rent or ZERO for each in before)
    late = sum(each.is_late for each in after) - sum(each.is_late for each in before)
    if work < 1e-6:
        return ""
    hours = f"{math.ceil(work / job.named_speed - 1e-6):,} GPU hours"
    text = f"Until {snapshot.when(job.deadline)}, own GPUs have no room for {hours} of the work that is due."
    if rent > 0:
        text += f" Renting them would cost about {snapshot.money(rent)}."
    if late > 0:
        cause = "may not be rented" if job.own_only else "cannot be rented in time or within the limits"
        text += f" {count(late, 'job')} {cause}, and would be late."
    return text


def _note(snapshot: Snapshot, job: JobSnapshot, likely: Estimate | None, *, has_room: bool) -> str:
    if job.throughput is not None:
        cause = "started jobs and other inference leave its sites no room, or no budget is left to rent"
        if likely is None:
            return f"It would not be served: {cause}."
        scope = "These figures cover the days that the plan does."
        if likely.late_seconds:
            return f"It would go unserved for {duration(likely.late_seconds)}: {cause}. {scope}"
        return scope
    if likely:
        return ""
    if has_room:
        return "It would likely wait: the GPUs that suit it are taken by work that is worth more."
    if job.window:
        return "It does not fit one opening of its window soon. With checkpoints it is spread over several."
    if job.after:
        return (
            "The jobs before it, or the GPUs and budgets left, give it no start inside the planning horizon."
        )
    if job.is_capped or (job.team_id, job.owner_id) in snapshot.member_months:
        return "Started jobs and its owner's limits leave no room for it inside the planning horizon."
    return "Started jobs, budgets or its cost limit leave no room for it inside the planning horizon."


def advise(job: JobSnapshot, *, asynchronous: bool, rerunnable: bool, copies: int = 1) -> Advice:
    """Which purchase option suits the job, from what its team says about it."""
    if job.own_only:
        text = "Own GPUs: this job may not use rented ones."
    elif job.throughput is not None:
        text = "Own or on-demand GPUs: online inference must not be interrupted."
    elif job.urgent:
        text = "Own or on-demand GPUs: an urgent job should not risk an interruption."
    elif not asynchronous:
        text = "Own or on-demand GPUs. Spot may suit it if you tick “No one waits for the result”."
    elif not job.checkpointable:
        text = "Own or on-demand GPUs. It can wait for a cheap hour; with checkpoints it could use spot too."
    elif not rerunnable:
        text = "Own or on-demand GPUs, unless it is safe to rerun: work is repeated when spot is reclaimed."
    else:
        return _spot_advice(job, copies)
    return Advice("stable", text)


def _spot_advice(job: JobSnapshot, copies: int) -> Advice:
    if job.deadline is not None:
        text = "Spot, with on demand as the fallback: it is planned again on whatever meets its deadline."
        return Advice("spot_with_fallback", text)
    if job.work * copies >= HUGE_WORK:
        text = "Weekend spot: it is large and flexible, so consider limiting it to a weekend window."
        return Advice("weekend_spot", text)
    text = "Off-peak spot: it can wait and resume, so it moves to cheap hours by itself."
    return Advice("off_peak_spot", text)
