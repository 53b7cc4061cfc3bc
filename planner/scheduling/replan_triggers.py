"""When the ordinary course of work calls for a new plan. Live planning and replays both follow this."""

from collections.abc import Collection, Iterable

from core.slots import HOUR, Instant
from planner.scheduling.snapshot import JobSnapshot, Snapshot

Considered = Collection[tuple[int, int]]  # The id and revision of each job that a plan knew.
# A plan secures fair shares for its first six hours only.
FAIRNESS_SECONDS = 3 * HOUR


def new_jobs(jobs: Iterable[JobSnapshot], considered: Considered) -> list[JobSnapshot]:
    """The waiting jobs that the plan has no answer for. They get one within seconds."""
    return [job for job in jobs if job.is_waiting and (job.id, job.revision) not in considered]


def can_spare_plan(jobs: Collection[JobSnapshot], considered: Considered) -> bool:
    """Whether the new jobs have all started. The plan for those that wait is renewed with the next slot."""
    return any(job.is_waiting for job in jobs) and not new_jobs(jobs, considered)


def is_outdated(snapshot: Snapshot) -> bool:
    """Whether jobs wait while others end sooner or later than the plan has it. Asked as each slot begins."""
    jobs = snapshot.jobs
    if not any(job.is_waiting and job.throughput is None for job in jobs.values()):
        return False
    ends = {job_id: placement.segments[-1].end for job_id, placement in snapshot.placements.items()}
    actual = {run.job_id: run.end for run in sorted(snapshot.runs, key=lambda run: run.start) if run.is_open}
    ahead = (job_id for job_id, end in ends.items() if end > snapshot.now)
    has_ended_early = any(job_id not in jobs or not jobs[job_id].is_open for job_id in ahead)
    return has_ended_early or any(ends.get(job_id) != end for job_id, end in actual.items())


def is_fairness_due(snapshot: Snapshot, planned_at: Instant) -> bool:
    """Whether the plan is old, and a job waits that has a fair share or has passed the starvation limit."""
    if snapshot.now - planned_at < FAIRNESS_SECONDS:
        return False
    waiting = [job for job in snapshot.jobs.values() if job.is_waiting and job.throughput is None]
    is_owed = any(job.team_id in snapshot.teams and snapshot.teams[job.team_id].share for job in waiting)
    longest = max((snapshot.now - job.release for job in waiting if job.deadline is None), default=0)
    limit_hours = snapshot.rules.patience_hours
    return is_owed or bool(limit_hours and longest >= limit_hours * HOUR)
