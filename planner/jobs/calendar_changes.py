"""What follows the local clock moves when the time zone or a window's hours change."""

from datetime import datetime

from django.db import transaction

from core.weekly_windows import openings
from planner.jobs.inference import open_profiles
from planner.jobs.inference_edits import renew_profile
from planner.jobs.recurring import extend_series, open_series, renew_series
from planner.runs import unit_of_work
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import RunSnapshot
from planner.states import RunState


@transaction.atomic
def follow_time_zone(*, now: datetime) -> None:
    follow_windows(now=now)
    for profile in open_profiles():
        renew_profile(profile, now=now, keeps_planned=False)
    for series in open_series():
        if series.time_zone:
            extend_series(series, now=now)  # Tomorrow may end later.
        else:
            renew_series(series, now=now, is_edit=False)


def follow_windows(*, now: datetime) -> None:
    """Starts and resumptions that lie outside a job's window are planned again. Running jobs continue."""
    with unit_of_work.working_copy_at(now) as working:
        for job in [job for job in working.jobs.values() if job.window and job.is_open]:
            placement = working.before.placement_of(job)
            zone = working.before.zone
            if placement and any(openings(job.window, zone, *span) != (span,) for span in placement.spans):
                working.void_placement(job.id)
            runs = working.open_runs_of(job.id)
            queued = [run for run in runs if run.state == RunState.QUEUED and not run.is_dispatched]
            if any(
                openings(job.window, zone, run.start, run.end) != ((run.start, run.end),) for run in queued
            ):
                _cancel(working, queued)


def _cancel(working: WorkingCopy, runs: list[RunSnapshot]) -> None:
    for run in runs:
        working.step(
            run, RunState.CANCELLED, working.before.now, "Its window moved", end=run.start, completes=False
        )
        working.void_placement(run.job_id)
