"""What would become of a job that is not saved yet, or of an edit."""

from dataclasses import replace
from datetime import datetime

from django.db.models import Max

from core.slots import instant
from planner.jobs.inference import demands_of
from planner.jobs.recurring import next_time_of
from planner.jobs.validation import JobRelations, refuse_if_impossible, snapshot_of
from planner.models import Job, Plan
from planner.plans.snapshots import live_snapshot, wanted_by
from planner.scheduling.preview import Preview, advise, capacity_warning, preview
from planner.scheduling.snapshot import JobSnapshot, Snapshot


def preview_of(job: Job, relations: JobRelations, now: datetime) -> Preview:
    """Previews a job, the first job of a sweep, or the next occurrence of a recurring job."""
    needs = snapshot_of(next_time_of(job, now) if job.cron else job, relations)
    snapshot = live_snapshot(now, wanted=wanted_by([needs]))
    refuse_if_impossible(job, relations, now, {wanted_by([needs]): snapshot.fleet})
    advice = advise(needs, asynchronous=job.asynchronous, rerunnable=job.rerunnable, copies=job.count)
    if job.pk in snapshot.jobs and not snapshot.jobs[job.pk].is_waiting:
        return Preview(note="This job has started, and stays where it is.", advice=advice)
    jobs = _as_saved(job, _with_dependencies(needs, relations, snapshot), snapshot, now)
    base = Plan.objects.draft()
    rest = _without_members(snapshot, job)
    found = preview(rest, jobs, base.placements if base else snapshot.placements)
    # An edit replaces only the jobs of a sweep that wait.
    copies = len(snapshot.jobs) - len(rest.jobs) if job.pk and job.count > 1 else job.count
    return replace(found, advice=advice, warning=capacity_warning(rest, jobs[0], copies) if jobs else "")


def _with_dependencies(needs: JobSnapshot, relations: JobRelations, snapshot: Snapshot) -> JobSnapshot:
    """Adds the open jobs that it depends on. A sweep stands for all its jobs."""
    named = {each.pk for each in relations.after}
    earlier = [job.id for job in snapshot.jobs.values() if job.is_open and {job.id, job.parent_id} & named]
    return replace(needs, after=tuple(earlier), awaits=frozenset(earlier))


def _as_saved(job: Job, needs: JobSnapshot, snapshot: Snapshot, now: datetime) -> list[JobSnapshot]:
    """What the planner would see: one job, or the blocks of online inference that have not started."""
    if stored := snapshot.jobs.get(job.pk):
        is_unchanged = replace(needs, name=stored.name, after=stored.after) == stored
        return [stored if is_unchanged else replace(needs, revision=stored.revision + 1)]
    next_id = (Job.objects.aggregate(last=Max("pk"))["last"] or 0) + 1
    if not job.is_profile:
        return [replace(needs, id=next_id)]
    members = (each for each in snapshot.jobs.values() if job.pk and each.parent_id == job.pk)
    served_until = (each.deadline or 0 for each in members if each.is_open and not each.is_waiting)
    demands = demands_of(job, since=max([instant(now), *served_until]), now=now)
    needs = replace(needs, parent_id=job.pk)  # An edited service keeps its turn among the others.
    return [
        replace(needs, id=pk, throughput=each.throughput, release=each.start, deadline=each.end)
        for pk, each in enumerate(demands, start=next_id)
    ]


def _without_members(snapshot: Snapshot, job: Job) -> Snapshot:
    """The snapshot without the group's waiting jobs, which an edit replaces."""
    if not job.pk:
        return snapshot
    jobs = {pk: each for pk, each in snapshot.jobs.items() if each.parent_id != job.pk or not each.is_waiting}
    return replace(snapshot, jobs=jobs)
