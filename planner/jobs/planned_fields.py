"""Keeps each job's expected start, finish, pool and cost up to date."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any

from core.money import ZERO
from core.prepared import prepared
from core.slots import HOUR, Instant, instant, to_datetime
from planner.engine.rules import efficiency
from planner.jobs.notifications import when
from planner.jobs.recurring import times_of
from planner.models import Job
from planner.scheduling import durations, lateness, rent
from planner.scheduling.dependencies import holder
from planner.scheduling.run_state import JobNotice
from planner.scheduling.snapshot import JobSnapshot, Snapshot
from planner.states import OPEN_JOB_STATES, STARTED_JOB_STATES, JobState

PLANNED_FIELDS = (
    *("planned_start", "planned_finish", "planned_pool_id", "planned_speed", "planned_cost"),
    *("is_late", "is_outside_plan"),
)


def refresh_planned_fields(
    snapshot: Snapshot, job_ids: Collection[int], *, states_changed: bool = True
) -> list[JobNotice]:
    """Writes the planned fields that have changed, and returns a notice for each job that has become late."""
    notices = []
    groups = set()
    changes = {}
    for stored in _rows(job_ids).values("pk", *PLANNED_FIELDS):
        job = snapshot.jobs[stored.pop("pk")]
        planned = _planned_fields(job, snapshot)
        planned["is_outside_plan"] = stored["is_outside_plan"] and job.is_waiting
        if planned != stored:
            changes[job.id] = planned
        if job.parent_id and (states_changed or planned != stored):
            groups.add(job.parent_id)
        # A team hears of a held job by a notice of its own.
        if planned["is_late"] and not stored["is_late"] and job.is_open and not holder(job, snapshot.jobs):
            notices.append(_late_notice(job, planned, snapshot))
    update_jobs(changes)
    for group in _rows(groups):
        refresh_group(group, snapshot.now)
    return notices


def update_jobs(columns_by_id: dict[int, dict[str, Any]]) -> None:
    """Write each job's columns. Jobs that get equal values, as many do in one slot, share a statement."""
    alike = defaultdict(list)
    for job_id, columns in columns_by_id.items():
        alike[repr(columns)].append(job_id)
    for job_ids in alike.values():
        _rows(job_ids).update(**columns_by_id[job_ids[0]])


def refresh_group(group: Job, now: Instant) -> None:
    members = group.members.all()
    if group.repeats:  # It never ends, so its planned fields are about the members in the plan.
        members = members.filter(closed_at=None)
    rows = list(members.values("state", *PLANNED_FIELDS))
    states = {row["state"] for row in rows}
    wanted = [row for row in rows if row["state"] != JobState.CANCELLED]
    pools = {row["planned_pool_id"] for row in wanted} - {None}
    costs = [row["planned_cost"] for row in rows if row["planned_cost"] is not None]
    state = _group_state(group, states, now)
    Job.objects.filter(pk=group.pk).update(
        state=state,
        closed_at=None if state in OPEN_JOB_STATES else group.closed_at or to_datetime(now),
        planned_start=min(filter(None, (row["planned_start"] for row in wanted)), default=None),
        planned_finish=_group_finish(group, [row["planned_finish"] for row in wanted]),
        planned_pool_id=pools.pop() if len(pools) == 1 else None,
        planned_cost=sum(costs, ZERO) if costs else None,
        is_late=any(row["is_late"] for row in wanted),
        is_outside_plan=any(row["is_outside_plan"] for row in wanted),
    )


def _rows(ids: Collection[int]) -> Any:
    return prepared(Job).filter(pk__in=ids).order_by()


def queued_fields(job: JobSnapshot, snapshot: Snapshot) -> dict[str, Any]:
    """Those of an outside job that waits. Its scheduler decides, and not the plan."""
    start, pool_id = job.queued or (None, None)
    seconds = round(job.work / job.num_gpus / job.named_speed * HOUR)
    pool = snapshot.fleet.pools.get(pool_id or 0)
    return {
        "planned_start": to_datetime(start) if start else None,
        "planned_finish": to_datetime(start + seconds) if start else None,
        "planned_pool_id": pool.id if pool else None,
        "planned_speed": job.named_speed,
        "planned_cost": ZERO if start else None,
        "is_late": False,
    }


def _planned_fields(job: JobSnapshot, snapshot: Snapshot) -> dict[str, Any]:
    if job.queued and job.is_waiting:
        return queued_fields(job, snapshot)
    runs, placement = snapshot.runs_of(job.id), snapshot.placement_of(job)
    real = [run for run in runs if run.end > run.start or run.completes]
    start = pool_id = speed = None
    if placement:
        start, pool_id = placement.start, placement.pool_id
        speed = durations.speed_on(snapshot.fleet.pools[pool_id], placement)
        if job.scaling:  # As if it kept the size for which its work holds.
            size = placement.num_gpus
            speed *= size / job.num_gpus * efficiency(size, job.num_gpus, job.scaling.efficiency)
    elif real and not job.is_waiting:
        start, pool_id, speed = real[0].start, real[-1].pool_id, real[-1].speed
    finish = lateness.planned_finish(job, placement, snapshot)
    cost = rent.rent_under(job, placement, snapshot) if placement or runs else None
    if job.is_waiting and placement is None and job.id in snapshot.later_rents:
        cost = (cost or ZERO) + snapshot.later_rents[job.id]
    return {
        "planned_start": to_datetime(start) if start else None,
        "planned_finish": to_datetime(finish) if finish else None,
        "planned_pool_id": pool_id,
        "planned_speed": speed,
        "planned_cost": cost,
        "is_late": lateness.is_late(job, snapshot),
    }


def _late_notice(job: JobSnapshot, planned: dict[str, Any], snapshot: Snapshot) -> JobNotice:
    start, finish = (
        planned[name] and when(snapshot, instant(planned[name]))
        for name in ("planned_start", "planned_finish")
    )
    if job.throughput is not None:
        detail = f"It has GPUs from {start}." if start else "It has no GPUs."
        return JobNotice(job.id, "cannot be served in full", detail)
    end = f"is expected to end {finish}" if finish else "has no place in time"
    return JobNotice(job.id, "will be late", f"It is due {when(snapshot, job.deadline or 0)}, and {end}.")


def _group_finish(group: Job, finishes: list[datetime | None]) -> datetime | None:
    known = [finish for finish in finishes if finish]
    if group.is_profile:
        return group.deadline
    if group.cron:
        return min(known, default=None)
    return max(known, default=None) if len(known) == len(finishes) else None


def _group_state(group: Job, states: set[str], now: Instant) -> str:
    if states.intersection(STARTED_JOB_STATES):
        return JobState.RUNNING
    if JobState.WAITING in states:
        return JobState.WAITING
    if group.state == JobState.CANCELLED or states == {JobState.CANCELLED}:
        return JobState.CANCELLED
    if group.is_profile and (group.deadline is None or group.deadline.timestamp() > now):
        return JobState.WAITING
    if group.cron and next(times_of(group, to_datetime(now)), None):
        return JobState.WAITING
    return next((each for each in (JobState.FAILED, JobState.UNKNOWN) if each in states), JobState.COMPLETED)
