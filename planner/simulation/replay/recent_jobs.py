"""The installation's own last days as a replay's jobs, on today's fleet. It writes nothing."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from core.slots import DAY, HOUR, Instant, day_of, instant, midnight, round_up, to_datetime
from planner.models import Job, PlanningRules
from planner.plans.snapshots import period_snapshot
from planner.scheduling import durations
from planner.scheduling.eligibility import blocker
from planner.scheduling.snapshot import JobSnapshot, Snapshot
from planner.simulation.replay.fleets import SimulatedFleet, at_full_capacity
from planner.simulation.replay.run import unattended
from planner.simulation.replay.workload import Arrival
from planner.states import JobState, RunState

DAYS = 7
# What a job keeps of itself, besides the fields of an arrival.
NEEDS = (
    *("data_sites", "sites", "min_memory_gb", "platform", "window", "data_gb"),
    *("priority", "urgent", "checkpoint_seconds", "cost_ceiling"),
)


def recent_jobs(now: datetime, rules: PlanningRules) -> tuple[SimulatedFleet, list[Arrival]]:
    """The jobs of the last days and those due to be released within a day, moved on by that many days."""
    start = round_up(instant(now))
    since = start - DAYS * DAY
    snapshot = period_snapshot(now, since, start)
    fleet = at_full_capacity(snapshot.fleet, less=_held_by_inference(snapshot))
    rows = Job.objects.exclude(closed_at__lte=to_datetime(since)).values_list(
        "pk", "hours", "gpu_type__speed"
    )
    estimates = {pk: hours * (speed or 1) for pk, hours, speed in rows if hours}
    empty = Snapshot(start, snapshot.zone, snapshot.currency, unattended(rules), fleet, {})
    jobs = [job for job in snapshot.jobs.values() if job.throughput is None and job.num_gpus]
    jobs = [job for job in jobs if not (job.is_external and job.gpu_share)]  # A replay has only whole GPUs.
    simulated = SimulatedFleet(empty, 1, {job.team: job.data_sites[0] for job in jobs})
    arrivals = (each for job in jobs for each in _arrival(job, estimates.get(job.id), snapshot, since))
    runnable = (each for each in arrivals if not blocker(simulated.job(0, each), fleet, start))
    return simulated, sorted(runnable, key=lambda each: each.submit)


def _held_by_inference(snapshot: Snapshot) -> dict[int, int]:
    """The GPUs that online inference holds in each pool, on average over today."""
    today = midnight(day_of(snapshot.now, snapshot.zone), snapshot.zone)
    gpu_hours = Counter[int]()
    for run in (*snapshot.runs, *durations.planned_runs(snapshot)):
        if (job := snapshot.jobs.get(run.job_id)) and job.throughput is not None:
            gpu_hours[run.pool_id] += round(run.gpu_hours(today, today + DAY))
    return {pool_id: round(hours / 24) for pool_id, hours in gpu_hours.items()}


def _arrival(job: JobSnapshot, hours: float | None, snapshot: Snapshot, since: Instant) -> Iterator[Arrival]:
    """Nothing for a job that had no work to do in those days. `hours` is its estimate on A100 GPUs."""
    before = (snapshot.jobs[other] for other in job.after if other in snapshot.jobs)
    release = max([job.release - job.postponed_seconds, since, *(other.closed or 0 for other in before)])
    work, done = _true_work(job, snapshot), _worked(job, snapshot, since)
    if work <= done or release >= snapshot.now + DAY:
        return
    share_left = 1 - done / work
    yield Arrival(
        submit=release - since,
        seconds=math.ceil(round((work - done) / job.num_gpus * HOUR, 3)),
        estimate=math.ceil(hours * share_left * HOUR) if hours else None,
        gpus=job.num_gpus,
        team=job.team,
        kind=job.kind,
        value=job.value,
        deadline=None if job.deadline is None else max(release, job.deadline) - since,
        checkpointable=job.checkpointable,
        preemptible=job.preemptible,
        own_only=job.own_only,
        is_time_limit=job.is_external and bool(hours),
        name=job.name,
        needs={name: getattr(job, name) for name in NEEDS},
    )


def _true_work(job: JobSnapshot, snapshot: Snapshot) -> float:
    """What a closed job really did, and what an open one is expected to do."""
    worked = _worked(job, snapshot, snapshot.now)
    if job.is_open:
        return max(job.work, worked)
    return worked or job.work * (job.state == JobState.COMPLETED)


def _worked(job: JobSnapshot, snapshot: Snapshot, until: Instant) -> float:
    """By the times of its runs. The `work_kept` of a completed run is only what was expected."""
    work = 0.0
    for run in snapshot.runs_of(job.id):
        done = replace(run, state=RunState.RUNNING).work_by(until)
        is_repeated = run.end <= until and run is not snapshot.runs_of(job.id)[-1]
        work += max(0.0, done - run.work_lost * (is_repeated or job.is_open))
    return work
