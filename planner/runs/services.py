"""Records what users report about jobs and runs."""

from collections.abc import Collection
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.db.models import TextChoices

from core.errors import Conflict
from core.models import User
from core.money import format_money
from core.services import audit
from core.slots import Instant, instant
from fleet.models import Pool
from planner.dispatch.spending import alarm_on_rise
from planner.jobs.access import require_may_change, require_may_change_runs
from planner.jobs.models import MAX_HOURS
from planner.jobs.notifications import tell_owners
from planner.models import Job, Run
from planner.plans.replan_requests import request_replan
from planner.runs.unit_of_work import working_copy_at
from planner.scheduling import rent, run_events
from planner.scheduling.run_state import WorkingCopy
from planner.states import RunState, Trust

SLACK = timedelta(minutes=1)  # for clocks that differ, and pickers without seconds


class Report(TextChoices):
    STARTED = "started", "Started"
    PROGRESS = "progress", "Progress"
    NEEDS_LONGER = "needs_longer", "Needs more time"
    PAUSED = "paused", "Paused at a checkpoint"
    FINISHED = "finished", "Finished"
    FAILED = "failed", "Failed"
    NEVER_STARTED = "never_started", "Never started"


def job_report(
    job: Job,
    event: str,
    *,
    by: User | None,
    now: datetime,
    percent: float | None = None,
    hours: float | None = None,
    pool: Pool | None = None,
    retry: bool | None = None,
    note: str = "",
    at: datetime | None = None,
) -> None:
    """Applies a report that happened at `at`, or now. Raises Conflict if it does not fit the job's state."""
    require_may_change(by, job)
    if job.is_group:
        raise Conflict("Report on one of this group's jobs, not on the group.", code="is_group")
    if event == Report.PROGRESS and not (percent and 0 < percent <= 100):
        raise ValidationError({"percent": "Enter the per cent done: more than 0 and at most 100."})
    if event == Report.NEEDS_LONGER and not (hours and hours > 0):
        raise ValidationError({"hours": "Say how many more hours it needs."})
    began_unseen = event == Report.STARTED and job.throughput is None and at and at < job.submitted_at - SLACK
    if began_unseen and at and at < now - timedelta(hours=MAX_HOURS):
        raise ValidationError({"at": "A job cannot have run for more than a year."})
    if at and not (began_unseen or job.submitted_at - SLACK <= at <= now + SLACK):
        raise ValidationError({"at": "It must lie between the job's submission and now."})
    cause = f"Reported ({note})" if note else "Reported"
    with working_copy_at(now, by=by, also_jobs=[job.pk], pool=pool) as working:
        if any(run.is_dispatched for run in working.runs_of(job.pk)):
            raise Conflict("gpuplan has launched this job, and follows it by itself.", code="launched")
        before, earlier_notices = _schedule(working, job.pk), len(working.notices)
        when = min(instant(at), working.before.now) if at else working.before.now
        match Report(event):
            case Report.STARTED:
                _start(working, job.pk, cause, when, pool.pk if pool else None, by=by)
            case Report.PROGRESS if percent and percent < 100:
                with alarm_on_rise(working, job.pk):
                    run_events.progress(working, job.pk, cause, percent / 100)
            case Report.PROGRESS | Report.FINISHED:
                run_events.finished(working, job.pk, cause, when)
            case Report.NEEDS_LONGER:
                with alarm_on_rise(working, job.pk):
                    run_events.needs_longer(working, job.pk, cause, hours or 0)
            case Report.PAUSED:
                run_events.paused(working, job.pk, cause, when)
            case Report.FAILED:
                retry = job.rerunnable if retry is None else retry
                run_events.failed(working, job.pk, cause, when, retry=retry)
            case Report.NEVER_STARTED:
                run_events.never_started(working, job.pk, cause)
        if _schedule(working, job.pk) != before:  # Most progress reports change nothing.
            if began_unseen:  # Or its wait would be negative.
                Job.objects.filter(pk=job.pk).update(submitted_at=at)
            told = {"event": event, "percent": percent, "hours": hours, "at": at, "note": note}
            audit.log(job, "reported", by=by, after=told)
            if not any(notice.job_id == job.pk for notice in working.notices[earlier_notices:]):
                tell_owners([job], f"was reported as “{Report(event).label.lower()}”", note, by=by, now=now)
            request_replan(f"A job was reported: {Report(event).label.lower()}", by=by, now=now, at_once=True)
    job.refresh_from_db()


def _schedule(working: WorkingCopy, job_id: int) -> tuple[object, ...]:
    return working.jobs[job_id].state, [(run.start, run.end, run.pool_id) for run in working.runs_of(job_id)]


def _start(
    working: WorkingCopy, job_id: int, cause: str, at: Instant, pool_id: int | None, *, by: User | None
) -> None:
    """Records a start. Unapproved rent is refused, unless a planner reports it outside the plan."""
    before = working.snapshot()
    job = before.jobs[job_id]
    placement = before.placements.get(job_id)
    if placement and pool_id in (None, placement.pool_id) and rent.needs_approval(job, before):
        raise Conflict("This rent waits for a planner's approval, under Actions.", code="needs_approval")
    run_events.started(working, job_id, cause, at, pool_id)
    if by is None or by.is_planner:
        return
    agreed = {run.pool_id for run in before.runs_of(job_id) if run.is_open or run.completes}
    if planned := before.placement_of(job):
        agreed.add(planned.pool_id)
    after = working.snapshot()
    amount = rent.rent_of(after.jobs[job_id], after)
    is_new_rent = any(run.tariff and run.pool_id not in agreed for run in after.open_runs_of(job_id))
    if is_new_rent and rent.is_unapproved(job, amount, after):
        raise Conflict(
            f"Its rent there would be {format_money(amount, after.currency)}, which needs approval. "
            "Ask a planner to report this start.",
            code="needs_approval",
        )


def runs_review(run_ids: Collection[int], *, confirm: bool, by: User | None, now: datetime) -> int:
    """Confirm or dismiss those of the runs that are assumed and have begun. Returns how many they were."""
    runs = Run.objects.filter(pk__in=run_ids).only("job", "team", "owner")
    require_may_change_runs(by, runs)
    job_ids = {run.job_id for run in runs}
    with working_copy_at(now, by=by, also_jobs=job_ids) as working:
        chosen = [
            run
            for run_id in sorted(set(run_ids))
            if (run := working.runs.get(run_id))
            and run.trust == Trust.ASSUMED
            and run.state != RunState.QUEUED
            and not run.is_launched
        ]
        review = run_events.confirm if confirm else run_events.dismiss
        for run in chosen:
            review(working, working.runs[run.id], "Reviewed")
        jobs = Job.objects.filter(pk__in={run.job_id for run in chosen})
        for job in jobs:
            audit.log(job, "run confirmed" if confirm else "run dismissed", by=by)
        if chosen and not confirm:
            tell_owners(jobs, "had a run dismissed", "It counts as never started.", by=by, now=now)
            request_replan("Assumed runs were dismissed", by=by, now=now)
    return len(chosen)
