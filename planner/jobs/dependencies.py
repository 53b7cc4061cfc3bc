"""Dependencies between jobs. A member has those of its group, and one on a sweep is on all its jobs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from django.db.models import Q, QuerySet

from core.prepared import prepared
from planner.models import Job
from planner.scheduling.dependencies import fate
from planner.scheduling.snapshot import JobSnapshot
from planner.states import OPEN_JOB_STATES, JobState

ANY_JOB = Q()


def with_predecessors(jobs: dict[int, JobSnapshot], rows: QuerySet[Job]) -> dict[int, JobSnapshot]:
    """Fills in what each job depends on. A recurring job's occurrences have links of their own."""
    links = prepared(Job.after.through)
    pairs = [  # With an OR, PostgreSQL would read all links.
        pair
        for owners in (rows.values_list("pk", flat=True), rows.values_list("group", flat=True))
        for pair in links.filter(from_job__in=owners).values_list("from_job", "to_job")
    ]
    if not pairs:
        return jobs
    # Joined into the query above, this took PostgreSQL minutes while its statistics were out of date.
    linked = prepared(Job).filter(pk__in={pk for pair in pairs for pk in pair}).order_by()
    recurring = set(linked.exclude(cron="").values_list("pk", flat=True))
    pairs = [pair for pair in pairs if recurring.isdisjoint(pair)]
    named = {earlier for _, earlier in pairs}
    meant = defaultdict(list)  # A sweep stands for its jobs.
    found = prepared(Job).filter(Q(pk__in=named, count=1) | Q(group__in=named)).order_by("pk")
    for row in found.values_list("pk", "group", "name", "team", "state", "group__state", named=True):
        meant[row.pk].append(row)
        if row.state != JobState.CANCELLED or row.group__state == JobState.CANCELLED:
            meant[row.group].append(row)
    before = defaultdict[int | None, list[Any]](list)
    for later, earlier in pairs:
        before[later] += meant[earlier]
    for job in list(jobs.values()):
        if known := list(dict.fromkeys([*before.get(job.id, ()), *before.get(job.parent_id, ())])):
            awaited = [row for row in known if row.state != JobState.COMPLETED]
            ended = (row for row in awaited if row.state not in OPEN_JOB_STATES and row.pk not in jobs)
            causes = (fate(row.name, row.state, is_ours=row.team == job.team_id) for row in ended)
            jobs[job.id] = replace(
                job,
                after=tuple(row.pk for row in known),
                awaits=frozenset(row.pk for row in awaited),
                held_by=next(causes, ""),
            )
    return jobs


def followers_of(job_ids: Iterable[int], *, among: Q = ANY_JOB) -> set[int]:
    """The jobs that depend on these, directly or through the jobs that `among` selects."""
    front = set(job_ids)
    later: set[int] = set()
    while front:
        sweeps = prepared(Job).filter(pk__in=front, group__count__gt=1).values_list("group", flat=True)
        front = _direct_followers({*front, *sweeps}, among) - later
        later |= front
    return later


def held_by_cancelling(job: Job) -> set[int]:
    """The open jobs that could never start if this one were cancelled."""
    is_open = Q(closed_at=None)
    if job.group and job.group.count > 1:  # A sweep is done without its cancelled jobs.
        direct = _direct_followers({job.pk}, is_open)
        return direct | followers_of(direct, among=is_open)
    return followers_of([job.pk, *job.members.filter(is_open).values_list("pk", flat=True)], among=is_open)


def _direct_followers(job_ids: set[int], among: Q) -> set[int]:
    waiting = set(prepared(Job).filter(among, after__in=job_ids).order_by().values_list("pk", flat=True))
    return waiting | set(
        prepared(Job).filter(among, group__in=waiting).order_by().values_list("pk", flat=True)
    )
