"""When planning keeps failing, finds the jobs without which it works, and plans the others meanwhile."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import F

from core.prepared import prepared
from planner.models import Job
from planner.plans.replan_requests import request_replan
from planner.runs.unit_of_work import lock
from planner.scheduling.snapshot import JobSnapshot, Snapshot

# Attempts that fail with all jobs, before some are left out.
PLAIN_ATTEMPTS = 2
# The cause may have been a passing one, so the first retry comes soon.
FIRST_RETRY = timedelta(minutes=1)
LATER_RETRIES = timedelta(hours=1)


def suspects(snapshot: Snapshot, considered: Collection[tuple[int, int]], failures: int) -> set[int]:
    """The jobs to leave out after so many failures in a row. New and edited ones go first."""
    if failures < PLAIN_ATTEMPTS:
        return set()
    waiting = [job for job in snapshot.jobs.values() if job.is_waiting and not job.is_set_aside]
    new = [job for job in waiting if (job.id, job.revision) not in considered]
    work = {job.id for job in waiting if job.throughput is None}
    trials = [*_by_team(new), {job.id for job in new}, *_by_team(waiting), work, set()]
    distinct = [trial for index, trial in enumerate(trials) if trial not in trials[:index]]
    return distinct[(failures - PLAIN_ATTEMPTS) % len(distinct)]


def marked(snapshot: Snapshot, job_ids: Collection[int]) -> Snapshot:
    """The snapshot as it will be once these jobs are set aside."""
    jobs = {pk: replace(snapshot.jobs[pk], is_set_aside=True) for pk in job_ids if pk in snapshot.jobs}
    return replace(snapshot, jobs={**snapshot.jobs, **jobs})


def jobs_set_aside(job_ids: Collection[int], *, now: datetime) -> None:
    jobs = Job.objects.filter(pk__in=job_ids)
    jobs.filter(was_set_aside=True).update(set_aside_until=now + LATER_RETRIES)
    jobs.filter(was_set_aside=False).update(set_aside_until=now + FIRST_RETRY, was_set_aside=True)


def retry_due_jobs(*, now: datetime) -> None:
    due = prepared(Job).filter(set_aside_until__lte=now)
    if due.exists():
        with transaction.atomic():
            lock()
            due.update(set_aside_until=None, revision=F("revision") + 1)
            request_replan("Jobs that made planning fail are retried", by=None, now=now, at_once=True)


def _by_team(jobs: Iterable[JobSnapshot]) -> list[set[int]]:
    """The ids of each team's jobs, followed by those of each team's inference blocks."""
    groups = defaultdict(set)
    for job in sorted(jobs, key=lambda job: (job.throughput is not None, job.id)):
        groups[job.team_id, job.throughput is None].add(job.id)
    return list(groups.values())
