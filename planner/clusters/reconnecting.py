"""Keeps what a removed cluster has seen, so that its jobs count once when it is connected again."""

from collections.abc import Iterable
from datetime import datetime

from django.db.models import F, Q

from core.slots import instant
from fleet.backends.cluster_state import ObservedJob
from fleet.models import Cluster
from planner.clusters.job_matching import job_name
from planner.models import Job, QueueState, SchedulerJob
from planner.runs import unit_of_work
from planner.states import OPEN_JOB_STATES, JobState


def release_jobs(cluster: Cluster, *, now: datetime) -> None:
    followed = cluster.scheduler_jobs.filter(ended_at=None)
    queued = followed.filter(job__is_external=True, job__state__in=[JobState.WAITING, JobState.HELD])
    cluster.scheduler_jobs.filter(started_at=None).exclude(pk__in=queued).delete()
    if job_ids := set(queued.values_list("job", flat=True)):
        with unit_of_work.working_copy_at(now, also_jobs=job_ids) as working:
            for job_id in job_ids:
                working.close_job(job_id, JobState.CANCELLED, working.before.now)
    followed.update(ended_at=now, has_vanished=True)
    QueueState.objects.update(advised_at=None)  # Other clusters' jobs may be advised to move there.


def adopt_jobs(cluster: Cluster, listed: Iterable[ObservedJob]) -> bool:
    """Returns whether a job that was cancelled with its cluster waits again."""
    # One that has never started has no pool. An outside job's only site is its cluster's.
    is_here = Q(pool__site=cluster.site_id) | Q(pool=None, job__is_external=True, job__sites=cluster.site_id)
    left = SchedulerJob.objects.filter(is_here, cluster=None)
    followed = SchedulerJob.objects.filter(ended_at=None).values("job")
    released = left.filter(has_vanished=True).exclude(job__in=followed)
    by_key = {job.key[:400]: job for job in listed}
    cancelled = released.filter(job__is_external=True, job__state=JobState.CANCELLED).select_related("job")
    back = [row.job_id for row in cancelled if row.key in by_key and _is_same_job(row, by_key[row.key])]
    Job.objects.filter(pk__in=back).update(state=JobState.WAITING, closed_at=None, revision=F("revision") + 1)
    released.filter(job__state__in=OPEN_JOB_STATES).update(ended_at=None, has_vanished=False)
    left.filter(started_at=None).exclude(ended_at=None).delete()
    left.update(cluster=cluster)
    return bool(back)


def _is_same_job(row: SchedulerJob, seen: ObservedJob) -> bool:
    """An id can be used again, by a job that was submitted while there was no connection."""
    if seen.submitted and row.ended_at:
        return seen.submitted <= instant(row.ended_at)
    return job_name(seen) == row.job.name
