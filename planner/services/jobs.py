"""Submitting, editing and cancelling jobs."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import F
from django.utils import timezone

from core.errors import Conflict
from core.models import User
from core.services import changes
from core.slots import instant
from fleet.models import Site
from fleet.selectors import load_fleet
from planner.models import Job, Plan
from planner.models.jobs import PLANNED
from planner.planning import reports
from planner.planning.preview import Preview, SlotPrices, preview
from planner.selectors.snapshots import IS_OPEN, live_snapshot
from planner.services import ledger
from planner.services.job_rules import clean_job, facts_of, refuse_if_impossible
from planner.services.outlook import refresh_group
from planner.services.profiles import INHERITED, extend_profile, member_of
from planner.services.requests import request_replan
from planner.states import JobState

EDITABLE = [field for field in Job._meta.concrete_fields if field.editable and not field.primary_key]
UNPLANNED_FIELDS = {"name", "image", "command"}
EDITABLE_ONCE_STARTED = {*UNPLANNED_FIELDS, "deadline", "important", "urgent", "value", "checkpoint_minutes"}


def job_save(job: Job, *, by: User | None, related: Any = None, now: datetime | None = None) -> Job:
    """Submit a new job, or edit one. `related` may hold its `sites`. Raises ValidationError or Conflict."""
    save = _edit if job.pk else _submit
    save(job, _sites(job, related), by=by, now=now or timezone.now())
    job.refresh_from_db()
    return job


def job_preview(job: Job, *, by: User | None, related: Any = None, now: datetime) -> Preview:
    """Saves nothing. A sweep is previewed as one of its jobs."""
    job.submitted_at = job.submitted_at if job.pk else now
    clean_job(job, Job.objects.filter(pk=job.pk or 0).first(), by=by, now=now)
    facts, plan = facts_of(job, _sites(job, related)), Plan.objects.current()
    snapshot = live_snapshot(now, plan=plan)
    refuse_if_impossible(facts, snapshot.fleet, now)
    if job.is_profile:
        return Preview(
            note="Online inference is planned before all other work, at the sites that you choose."
        )
    if job.pk in snapshot.jobs and not snapshot.jobs[job.pk].is_waiting:
        return Preview(note="This job has started, and stays where it is.")
    return preview(snapshot, facts, plan.slot_prices if plan else SlotPrices(0, {}))


def job_cancel(job: Job, *, by: User | None, now: datetime) -> None:
    """A group is cancelled with all its jobs. Cancelling twice changes nothing."""
    with ledger.timeline_at(now, by=by) as timeline:
        open_ids = [
            each.id for each in timeline.jobs.values() if job.pk in (each.id, each.parent_id) and each.is_open
        ]
        job.refresh_from_db()
        if job.state == JobState.CANCELLED:
            return
        if not open_ids and not (job.is_profile and job.is_open):
            raise Conflict("This job is over, so it cannot be cancelled.", code="job_closed")
        for job_id in open_ids:
            reports.cancel(timeline, job_id, "Cancelled")
        if job.is_group:
            Job.objects.filter(pk=job.pk).update(state=JobState.CANCELLED, closed_at=now)
        changes.log(job, "cancelled", by=by)
        request_replan("A job was cancelled", by=by, now=now)
    job.refresh_from_db()


def _sites(job: Job, related: Any) -> list[Site]:
    return list(related["sites"] if related and "sites" in related else job.sites.all() if job.pk else [])


@transaction.atomic
def _submit(job: Job, sites: Sequence[Site], *, by: User | None, now: datetime) -> None:
    ledger.lock()
    job.submitted_by, job.submitted_at = by, now
    clean_job(job, None, by=by, now=now)
    refuse_if_impossible(facts_of(job, sites), load_fleet(now), now)
    job.save()
    job.sites.set(sites)
    if job.is_profile:
        extend_profile(job, now=now)
    elif job.is_group:
        names = (f"{job.name[:190]} #{number}" for number in range(1, job.count + 1))
        Job.objects.bulk_create(member_of(job, now=now, name=name) for name in names)
    if Job.objects.filter(PLANNED, IS_OPEN).count() > settings.MAX_PLAN_JOBS:
        job.pk = None
        raise ValidationError(
            f"That would pass the limit of {settings.MAX_PLAN_JOBS:,} open jobs.", code="limit"
        )
    changes.record(job, "added", by=by, before={})
    cause = "An urgent job was submitted" if job.urgent else "A job was submitted"
    request_replan(cause, by=by, now=now, at_once=job.urgent)


@transaction.atomic
def _edit(edited: Job, sites: Sequence[Site], *, by: User | None, now: datetime) -> None:
    with ledger.timeline_at(now):
        pass  # It may have started by now.
    stored, job = Job.objects.get(pk=edited.pk), Job.objects.get(pk=edited.pk)
    if not job.is_open:
        raise Conflict("This job is over. Duplicate it to run it again.", code="job_closed")
    if job.group_id:
        raise Conflict("This job is part of a group. Edit the group instead.", code="part_of_group")
    for field in EDITABLE:
        setattr(job, field.attname, getattr(edited, field.attname))
    _refuse(job, stored, {"kind", "count"}, "This cannot be changed. Duplicate the job instead.")
    clean_job(job, stored, by=by, now=now)
    before = changes.values_of(stored)
    job.save()
    job.sites.set(sites)
    fields = changes.record(job, "changed", by=by, before=before)
    if job.has_started and not job.is_group and (fixed := fields - EDITABLE_ONCE_STARTED):
        raise ValidationError(dict.fromkeys(fixed, "This cannot be changed, because the job has started."))
    if job.is_group:
        job.members.filter(IS_OPEN).update(image=job.image, command=job.command)
    if fields - UNPLANNED_FIELDS:
        if fields - EDITABLE_ONCE_STARTED:
            refuse_if_impossible(facts_of(job, sites), load_fleet(now), now)
        _plan_again(job, now=now)
        request_replan("A job was edited", by=by, now=now, at_once=job.urgent)


def _refuse(job: Job, stored: Job, names: set[str], message: str) -> None:
    if changed := [name for name in names if getattr(job, name) != getattr(stored, name)]:
        raise ValidationError(dict.fromkeys(changed, message))


def _plan_again(job: Job, *, now: datetime) -> None:
    """A group's members that have started keep what they began with."""
    waiting = job.members.filter(state=JobState.WAITING)
    if job.is_profile:
        waiting.update(state=JobState.CANCELLED, closed_at=now, revision=F("revision") + 1)
        extend_profile(job, now=now)
        refresh_group(job, instant(now))
    elif job.is_group:
        waiting.update(**{name: getattr(job, name) for name in INHERITED}, revision=F("revision") + 1)
    else:
        Job.objects.filter(pk=job.pk).update(
            revision=F("revision") + 1, declined_pools=[], declined_pauses=False
        )
