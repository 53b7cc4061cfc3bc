"""Moves the jobs that follow the local clock when the time zone or a window's hours change."""

from datetime import datetime

from django.db import transaction

from core.slots import Instant
from core.weekly_windows import openings
from planner.jobs.inference import open_profiles
from planner.jobs.inference_edits import renew_profile
from planner.jobs.recurring import extend_series, open_series, renew_series
from planner.runs import unit_of_work
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import JobSnapshot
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
    """Plan again the starts and resumptions that lie outside a job's window. Running jobs continue."""
    with unit_of_work.working_copy_at(now) as working:
        for job in [job for job in working.jobs.values() if job.window and job.is_open]:
            _follow_window(working, job)


def _follow_window(working: WorkingCopy, job: JobSnapshot) -> None:
    def is_outside(start: Instant, end: Instant) -> bool:
        return openings(job.window, working.before.zone, start, end) != ((start, end),)

    placement = working.before.placement_of(job)
    if placement and any(is_outside(*span) for span in placement.spans):
        working.void_placement(job.id)
    runs = working.open_runs_of(job.id)
    queued = [run for run in runs if run.state == RunState.QUEUED and not run.is_dispatched]
    if any(is_outside(run.start, run.end) for run in queued):
        now = working.before.now
        for run in queued:
            working.step(run, RunState.CANCELLED, now, "Its window moved", end=run.start, completes=False)
            working.void_placement(job.id)
