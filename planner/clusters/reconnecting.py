"""Keeps what a removed cluster has seen, so that its jobs count once when it is connected again."""

from datetime import datetime

from fleet.models import Cluster
from planner.models import Job, QueueState, SchedulerJob
from planner.states import OPEN_JOB_STATES, JobState


def release_jobs(cluster: Cluster, *, now: datetime) -> None:
    outside = Job.objects.filter(scheduler_jobs__cluster=cluster, is_external=True)
    waiting = outside.filter(state__in=[JobState.WAITING, JobState.HELD])
    waiting.update(state=JobState.CANCELLED, closed_at=now)
    cluster.scheduler_jobs.filter(started_at=None).delete()
    cluster.scheduler_jobs.filter(ended_at=None).update(ended_at=now, has_vanished=True)
    QueueState.objects.update(advised_at=None)  # Other clusters' jobs may be advised to move there.


def adopt_jobs(cluster: Cluster) -> None:
    left = SchedulerJob.objects.filter(cluster=None, pool__site=cluster.site_id)
    followed = SchedulerJob.objects.filter(ended_at=None).values("job")
    running = left.filter(has_vanished=True, job__state__in=OPEN_JOB_STATES).exclude(job__in=followed)
    running.update(ended_at=None, has_vanished=False)
    left.update(cluster=cluster)
