"""Submitting, editing and cancelling jobs."""

from collections.abc import Sequence
from copy import copy
from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import F, Q
from django.db.models.functions import Coalesce
from django.utils import timezone

from core.errors import Conflict
from core.locks import lock_submissions, lock_writes
from core.models import User
from core.services import audit
from core.services.notifications import Message, notify
from core.slots import instant
from core.text import listing
from fleet.dominated_pools import PoolFilter
from fleet.models import GpuType
from fleet.snapshot import Fleet
from planner.dispatch.services import launches_end
from planner.engine.rules import efficiency
from planner.jobs.access import require_may_change, require_may_submit
from planner.jobs.already_running import (
    AlreadyRunning,
    clean_running,
    estimate_change,
    overbooking,
    start_record,
)
from planner.jobs.dependencies import held_by_cancelling
from planner.jobs.fields import (
    EDITABLE,
    EDITABLE_ONCE_STARTED,
    FORECAST_FIELDS,
    INHERITED,
    SHAPE_FIELDS,
    SIZE_FIELDS,
    UNPLANNED,
    member_of,
    values_of,
)
from planner.jobs.forecasts import Forecaster
from planner.jobs.inference import extend_profile
from planner.jobs.inference_edits import renew_profile
from planner.jobs.launch_validation import member_numbers
from planner.jobs.limits import check_limits
from planner.jobs.notifications import owner_messages, tell_owners
from planner.jobs.planned_fields import refresh_group
from planner.jobs.previews import preview_of
from planner.jobs.recent_fleets import RecentFleets
from planner.jobs.recurring import add_occurrences, renew_series
from planner.jobs.replacements import check_replacement, record_replacement
from planner.jobs.validation import JobRelations, clean_job, refuse_if_impossible, reload_related
from planner.jobs.workflow_validation import check_dependencies, check_priority
from planner.models import Job, Launch, SchedulerJob
from planner.plans.replan_requests import SUBMITTED, request_replan
from planner.plans.snapshots import IS_OPEN
from planner.runs import unit_of_work
from planner.scheduling import run_events
from planner.scheduling.preview import Preview
from planner.states import Ending, JobState, Kind

_recent_fleets = RecentFleets()


def job_save(
    job: Job,
    *,
    by: User | None,
    related: Any = None,
    now: datetime | None = None,
    running: AlreadyRunning | None = None,
    replaces: int | None = None,
) -> Job:
    """Submit a new job, or edit one. `related` holds its relations. Raises ValidationError or Conflict."""
    require_may_submit(by)
    now = now or timezone.now()
    relations = JobRelations.of(job, related)
    if job.pk and not (running or replaces):
        jobs_edit([(job, relations)], by=by, now=now)
        job.refresh_from_db()
        return job
    job.submitted_by = by
    job.submitted_at = now
    clean_job(job, None, by=by, now=now)
    running = clean_running(job, running, now) if running else None
    refuse_if_impossible(job, relations, now, _recent_fleets.at(now))
    with transaction.atomic():  # Only now, so that submissions are validated side by side.
        if running or replaces or job.is_group or any(vars(relations).values()):
            lock_writes()
        else:  # It is one row, which a snapshot has whole or not at all. So it need not wait for planning.
            lock_submissions()
        reload_related(job, relations)
        if replaces:
            check_replacement(job, replaces, by=by)
        _insert([(job, relations)], by=by, now=now)
        if replaces:
            record_replacement(job, replaces)
        if running:
            start_record(job, running, by=by, now=now)
    return job


def job_preview(
    job: Job,
    *,
    by: User | None,
    related: Any = None,
    now: datetime,
    running: AlreadyRunning | None = None,
    replaces: int | None = None,
) -> Preview:
    """What would become of the job, which is not saved. Raises ValidationError as `job_save` would."""
    require_may_submit(by)
    relations = JobRelations.of(job, related)
    if stored := Job.objects.filter(pk=job.pk or 0).first():
        require_may_change(by, stored)
    else:
        job.submitted_at, job.submitted_by = now, by
    clean_job(job, stored, by=by, now=now)
    check_dependencies(job, relations.after, by=by)
    check_priority([(job, stored)], by=by, now=now)
    if replaces:
        check_replacement(job, replaces, by=by)
    if running:
        pool = clean_running(job, running, now).running_on
        warning = overbooking(job, pool) if pool else ""
        return Preview(note=f"It is recorded as running on {pool}, and stays there.", warning=warning)
    return preview_of(job, relations, now)


@transaction.atomic
def job_cancel(job: Job, *, by: User | None, now: datetime) -> None:
    """Cancel a job, or a group with all its jobs. Cancelling twice changes nothing."""
    require_may_change(by, job)
    unit_of_work.lock()
    own = _with_open_members([job])
    with unit_of_work.working_copy_of(own | held_by_cancelling(job), now, by=by) as working:
        open_ids = own & working.jobs.keys()
        job.refresh_from_db()
        if job.state == JobState.CANCELLED:
            return
        if not open_ids and not (job.repeats and job.is_open):
            raise Conflict("This job is over, so it cannot be cancelled.", code="job_closed")
        if seen := SchedulerJob.objects.filter(job__in=open_ids, ended_at=None).first():
            raise Conflict(f"It is in {seen.cluster} as {seen}. Cancel it there.", code="observed")
        # These close when their release is confirmed.
        launched = Launch.objects.filter(job__in=open_ids, closed_at=None)
        launches_end(launched, Ending.CANCELLED, now=now)
        for job_id in open_ids - set(launched.values_list("job", flat=True)):
            run_events.cancel(working, job_id, "Cancelled")
        if job.is_group:
            Job.objects.filter(pk=job.pk).update(state=JobState.CANCELLED, closed_at=now)
        elif job.group and job.group.repeats:
            Job.objects.filter(pk=job.pk).update(is_skipped=True)
        audit.log(job, "cancelled", by=by)
        tell_owners([job], "was cancelled", by=by, now=now)
        request_replan("A job was cancelled", by=by, now=now)
    job.refresh_from_db()


@transaction.atomic
def jobs_add(checked: Sequence[tuple[Job, JobRelations]], *, by: User | None, now: datetime) -> None:
    """Store new jobs that `clean_job` and `refuse_if_impossible` have accepted."""
    require_may_submit(by)
    lock_writes()
    _insert(checked, by=by, now=now)


def _insert(checked: Sequence[tuple[Job, JobRelations]], *, by: User | None, now: datetime) -> None:
    check_limits(checked, now=now)
    for job, relations in checked:
        check_dependencies(job, relations.after, by=by)
    check_priority([(job, None) for job, _ in checked], by=by, now=now)
    Job.objects.bulk_create(job for job, _ in checked)
    for job, relations in checked:
        relations.add_to(job)
        if job.is_profile:
            extend_profile(job, now=now)
        elif job.cron:
            add_occurrences(job, now=now)
        elif job.is_group:
            names = (f"{job.name[:190]} #{number}" for number in member_numbers(job))
            Job.objects.bulk_create(member_of(job, now=now, name=name) for name in names)
    is_urgent = any(job.urgent for job, _ in checked)
    if len(checked) == 1:
        audit.record(checked[0][0], "added", by=by, before={})
        cause = "An urgent job was submitted" if is_urgent else SUBMITTED
        request_replan(cause, by=by, now=now, at_once=is_urgent)
    elif checked:
        request_replan(f"{len(checked):,} jobs were submitted", by=by, now=now, at_once=is_urgent)


@transaction.atomic
def jobs_edit(edits: Sequence[tuple[Job, JobRelations]], *, by: User | None, now: datetime) -> None:
    """Save each job's editable fields. Its other fields stay as they are stored at this moment."""
    if not edits:
        return
    lock_writes()
    unit_of_work.catch_up(_with_open_members([job for job, _ in edits]), now)
    fleets: dict[PoolFilter, Fleet] = {}
    forecaster = Forecaster()
    messages: list[Message] = []
    for edited, relations in edits:
        stored = Job.objects.get(pk=edited.pk)
        require_may_change(by, stored)
        job = copy(stored)
        if not job.is_open:
            raise Conflict("This job is over. Duplicate it to run it again.", code="job_closed")
        if job.group_id:
            raise Conflict("This job is part of a group. Edit the group instead.", code="part_of_group")
        for field in EDITABLE:
            setattr(job, field.attname, getattr(edited, field.attname))
        clean_job(job, stored, by=by, now=now, forecaster=forecaster)
        check_dependencies(job, relations.after, by=by)
        check_priority([(job, stored)], by=by, now=now)
        fields = check_edit(job, stored, relations)
        before = audit.values_of(stored)
        check_limits([(job, relations)], now=now)
        if fields - EDITABLE_ONCE_STARTED or ("hours" in fields and not job.has_started):
            refuse_if_impossible(job, relations, now, fleets)
        job.save()
        for name, rows in vars(relations).items():
            getattr(job, name).set(rows)
        audit.record(job, "changed", by=by, before=before)
        if fields:
            labels = sorted(str(getattr(Job, name).field.verbose_name) for name in fields)
            messages += owner_messages([stored], "was edited", f"Changed: {listing(labels)}.", by=by)
        if job.is_group:
            shared = EDITABLE_ONCE_STARTED - {"name", "hours"} - ({"deadline"} if job.repeats else set())
            if job.cron:  # Only occurrences that lie ahead get these.
                shared -= {"urgent", "important"}
            job.members.filter(IS_OPEN).update(**{name: getattr(job, name) for name in shared})
            # Members that started before the group got checkpoints have none.
            job.members.filter(IS_OPEN, checkpointable=False, preemptible=True).update(preemptible=False)
        elif "hours" in fields and job.has_started:
            estimate_change(job, by=by, now=now)
        # Whether it has an image and a command decides where it can be started.
        toggles_launch = bool(job.image) != bool(stored.image) or bool(job.command) != bool(stored.command)
        if fields - UNPLANNED or toggles_launch:
            _plan_again(job, now=now)
            request_replan("A job was edited", by=by, now=now, at_once=job.urgent or job.is_profile)
    notify(messages, now=now)


@transaction.atomic
def jobs_resize(gpu_type: GpuType, *, now: datetime) -> None:
    """Recompute work after a GPU type's speed has changed, so that "2 hours on H100" stays 2 hours."""
    lock_writes()
    unit_of_work.advance_all(now)
    sized = Job.objects.filter(IS_OPEN, gpu_type=gpu_type)
    untouched = sized.filter(runs=None).exclude(kind=Kind.INFERENCE)
    hours = Coalesce("expected_hours", "hours")
    untouched.update(work=F("gpus") * hours * (gpu_type.speed or 1.0), revision=F("revision") + 1)
    for profile in sized.filter(kind=Kind.INFERENCE, group=None):
        _plan_again(profile, now=now)


def check_edit(job: Job, stored: Job, relations: JobRelations) -> set[str]:
    """Returns the fields that differ. Raises ValidationError if one of them may not change."""
    fields = {each.name for each in EDITABLE if getattr(job, each.attname) != getattr(stored, each.attname)}
    linked = vars(relations).items()
    fields |= {name for name, rows in linked if set(rows) != set(getattr(stored, name).all())}
    if fixed := fields & {"kind", "count"}:
        raise ValidationError(dict.fromkeys(fixed, "This cannot be changed. Duplicate the job instead."))
    is_put_later = stored.count > 1 and set(relations.after) - set(stored.after.all())
    if is_put_later and stored.members.filter(runs__isnull=False).exists():
        raise ValidationError({"after": "Some of its jobs have started, so it cannot be put after another."})
    if stored.has_started and not stored.is_group and (fixed := fields - EDITABLE_ONCE_STARTED):
        raise ValidationError(dict.fromkeys(fixed, "This cannot be changed, because the job has started."))
    return fields


def _with_open_members(jobs: Sequence[Job]) -> set[int]:
    members = Job.objects.filter(group__in=[job.pk for job in jobs if job.is_group], closed_at=None)
    return {job.pk for job in jobs} | set(members.order_by().values_list("pk", flat=True))


def _plan_again(job: Job, *, now: datetime) -> None:
    """Invalidate the job's placement, or pass an edit on to a group's members that have not started."""
    set_aside = Job.objects.filter(Q(pk=job.pk) | Q(group=job), set_aside_until__isnull=False)
    set_aside.update(set_aside_until=None)
    if job.is_profile:
        renew_profile(job, now=now)
    elif job.cron:
        renew_series(job, now=now)
        refresh_group(job, instant(now))
    elif job.is_group:
        waiting = job.members.filter(state=JobState.WAITING)
        resized = waiting.exclude(**values_of(job, SIZE_FIELDS))
        # Those that have run keep the size that they got, unless the choices have changed.
        sized = resized.filter(chosen_gpus__isnull=False, **values_of(job, SHAPE_FIELDS))
        kept = list(sized.values_list("pk", "chosen_gpus"))
        resized.update(**values_of(job, FORECAST_FIELDS))
        for pk, size in kept:
            work = job.work / efficiency(size or job.size, job.size, job.scaling_efficiency)
            Job.objects.filter(pk=pk).update(chosen_gpus=size, work=work)
        waiting.update(**values_of(job, INHERITED), revision=F("revision") + 1)
    else:
        row = Job.objects.filter(pk=job.pk)
        row.update(revision=F("revision") + 1, declined_pools=[], declined_pauses=False)
