"""When the ordinary course of work calls for a new plan. Live planning and replays both follow this."""

from collections.abc import Collection, Iterable, Mapping

from core.slots import Instant
from planner.scheduling.snapshot import JobSnapshot, Placements, Snapshot

Considered = Collection[tuple[int, int]]  # The id and revision of each job that a plan knew.


def new_jobs(jobs: Iterable[JobSnapshot], considered: Considered) -> list[JobSnapshot]:
    """The waiting jobs that the plan has no answer for. They get one within seconds."""
    return [job for job in jobs if job.is_waiting and (job.id, job.revision) not in considered]


def planned_ends(placements: Placements) -> dict[int, Instant]:
    return {job_id: placement.segments[-1].end for job_id, placement in placements.items()}


def is_outdated(snapshot: Snapshot, ends: Mapping[int, Instant]) -> bool:
    """Whether jobs wait while others end sooner or later than the plan has it. Asked as each slot begins."""
    jobs = snapshot.jobs
    if not any(job.is_waiting and job.throughput is None for job in jobs.values()):
        return False
    actual = {run.job_id: run.end for run in sorted(snapshot.runs, key=lambda run: run.start) if run.is_open}
    ahead = (job_id for job_id, end in ends.items() if end > snapshot.now)
    has_ended_early = any(job_id not in jobs or not jobs[job_id].is_open for job_id in ahead)
    return has_ended_early or any(ends.get(job_id) != end for job_id, end in actual.items())
