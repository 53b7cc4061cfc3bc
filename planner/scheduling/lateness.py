"""The one definition of "late". Plans, job lists, the daily plan and explanations all use it."""

from collections.abc import Iterable
from dataclasses import replace

from core.slots import FOREVER, SLOT, Instant
from planner.engine import Score
from planner.scheduling import durations
from planner.scheduling.dependencies import holder
from planner.scheduling.free_capacity import candidates_for
from planner.scheduling.outlook import Outlook, Shortfall, due_after
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import JobSnapshot, Placement, Placements, RunSnapshot, Segment, Snapshot
from planner.states import JobState


def is_late(job: JobSnapshot, snapshot: Snapshot) -> bool:
    """Whether the job missed its deadline, or will miss it under the snapshot's plan."""
    if job.deadline is None:
        return False
    if (delay := expected_delay(job, snapshot.placement_of(job), snapshot)) is not None:
        return delay > 0
    if not job.is_open:
        return job.state == JobState.MISSED
    return job.id in snapshot.late_in_plan or is_late_in_any_plan(job, snapshot)


def is_late_in_any_plan(job: JobSnapshot, snapshot: Snapshot) -> bool:
    """Whether an open job is past its deadline, or depends on a job that will never complete."""
    if job.deadline is None or not job.is_open:
        return False
    return job.deadline <= snapshot.now or bool(job.after and holder(job, snapshot.jobs))


def far_shortfalls(problem: PlanningProblem, placements: Placements) -> dict[int, Shortfall]:
    """The jobs that are due past the horizon, and that own GPUs have no room for beside those placements."""
    far = {job.id for job in due_after(problem.snapshot, problem.horizon.end)}
    shortfalls = Outlook(problem.snapshot, placements).shortfalls if far else {}
    return {job_id: each for job_id, each in shortfalls.items() if job_id in far}


def late_jobs(problem: PlanningProblem, placements: Placements, score: Score) -> list[int]:
    """The open jobs that are late under a new answer to `problem`."""

    shortfalls = far_shortfalls(problem, placements)

    def has_no_place_in_time(job: JobSnapshot) -> bool:
        if job.is_waiting and job.num_gpus and (job.deadline or 0) > problem.horizon.end:
            return job.id in shortfalls and shortfalls[job.id].is_late
        if row := problem.job_for(job.id):
            return row.id in score.late_jobs
        return job.id not in problem.outside and (job.deadline or 0) <= problem.horizon.end

    due = [job for job in problem.snapshot.jobs.values() if job.is_open and job.deadline]
    unplaced = frozenset(job.id for job in due if has_no_place_in_time(job))
    planned = replace(problem.snapshot, placements=placements, late_in_plan=unplaced)
    return [job.id for job in due if is_late(job, planned)]


def avoidably_late(problem: PlanningProblem, placements: Placements) -> list[int]:
    """The waiting jobs that those placements leave late, although each alone could be in time."""
    found, scenario = [], problem.foreground.scenario
    for row in (row for row in scenario.jobs if row.deadline is not None and not row.started):
        job, placement = problem.job_snapshot(row.id), placements.get(int(row.id))
        if job.deadline and not (placement and (placement.finish or FOREVER) <= job.deadline):
            slot = problem.horizon.slot_of(job.deadline)
            if any(len(each.starts(slot)) for each in candidates_for(scenario, row)):
                found.append(job.id)
    return found


def planned_finish(job: JobSnapshot, placement: Placement | None, snapshot: Snapshot) -> Instant | None:
    """None if neither `placement` nor a run completes the job."""
    if placement:
        return placement.finish
    return next((run.end for run in snapshot.runs_of(job.id) if run.completes), None)


def expected_delay(job: JobSnapshot, placement: Placement | None, snapshot: Snapshot) -> int | None:
    """The seconds by which the job is late if it follows `placement`. None if its finish is not known."""
    finish = planned_finish(job, placement, snapshot)
    if finish is None:
        return None
    return seconds_late(job, [*snapshot.runs_of(job.id), *(placement.segments if placement else ())], finish)


def seconds_late(job: JobSnapshot, runs: Iterable[RunSnapshot | Segment], finish: Instant) -> int:
    """For a job that ends at `finish`. Online inference is late by the time for which it is not served,
    except that a restart within one slot is excused."""
    if job.deadline is None:
        return 0
    if job.throughput is None:
        return max(0, finish - job.deadline)
    needed = job.deadline - job.release + job.postponed_seconds
    unserved = needed - sum(run.end - run.start for run in runs)
    return unserved if unserved > SLOT else 0


def estimated_finish(job: JobSnapshot, placement: Placement, snapshot: Snapshot) -> Instant:
    """For previews. If the placement stops unfinished, the job is taken to go on there."""
    if placement.finish is not None:
        return placement.finish
    runs = durations.future_runs(placement, snapshot)
    left = durations.work_left(job.at_size(placement.num_gpus), [*snapshot.runs_of(job.id), *runs])
    return durations.finish_time(runs[-1].end, left, runs[-1].work_per_second)


def estimated_delay(job: JobSnapshot, placement: Placement | None, snapshot: Snapshot) -> int:
    """`expected_delay` at the estimated finish. Without a placement, a block of inference goes unserved."""
    over = [run for run in snapshot.runs_of(job.id) if not run.is_open]
    if placement is None:
        return seconds_late(job, over, snapshot.now)
    return seconds_late(job, [*over, *placement.segments], estimated_finish(job, placement, snapshot))
