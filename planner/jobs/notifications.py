"""Tells owners and their teams' leads what has happened to jobs."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from django.urls import reverse

from core import text
from core.models import Role, User
from core.prepared import prepared
from core.services.notifications import Message, notify
from core.slots import Instant, to_datetime
from planner.models import Job
from planner.scheduling.run_state import JobNotice
from planner.scheduling.snapshot import Snapshot


def notify_teams(snapshot: Snapshot, notices: Iterable[JobNotice]) -> None:
    """Sends the notices. Equal ones about several jobs of a group become one message."""
    batches = defaultdict(list)
    for notice in (each for each in notices if not snapshot.jobs[each.job_id].is_external):
        batches[snapshot.jobs[notice.job_id].parent_id or notice.job_id, notice.headline].append(notice)
    subjects = prepared(Job).filter(pk__in={key for key, _ in batches}).order_by()
    submitters = dict(subjects.values_list("pk", "submitted_by_id"))
    messages = []
    for (key, headline), (first, *others) in batches.items():
        job = snapshot.jobs[first.job_id]
        detail, gap, log = first.detail.partition("\n\n")
        body = detail + _also(len(others)) + gap + log
        path = reverse("job", args=[key if others else job.id])
        title = f"{job.name} {headline}"
        messages.append(Message(title, path, body, job.team_id, submitters.get(key)))
    notify(messages, now=to_datetime(snapshot.now))


def attributed(notices: Iterable[JobNotice], by: User | None) -> list[JobNotice]:
    """The notices, naming the person whose action led to them."""
    cause = f"This follows an action by {by}." if by else ""
    return [replace(notice, detail=f"{notice.detail} {cause}".strip()) for notice in notices]


def tell_owners(
    jobs: Iterable[Job], headline: str, detail: str = "", *, by: User | None, now: datetime
) -> None:
    """Tells the owners what someone else did: `NAME headline by USER`. A group's jobs share one message."""
    batches = defaultdict(list)
    for job in jobs:
        batches[job.group_id or job.pk].append(job)
    notify(
        (message for batch in batches.values() for message in owner_messages(batch, headline, detail, by=by)),
        now=now,
    )


def owner_messages(jobs: list[Job], headline: str, detail: str, *, by: User | None) -> list[Message]:
    """One message for a job, or for jobs of one group. None if they are the acting person's own."""
    job, *others = jobs
    if by is None or job.submitted_by_id in (None, by.pk):
        return []
    path = reverse("job", args=[job.group_id if others else job.pk])
    body = f"{detail}{_also(len(others))}".strip()
    title = f"{job} {headline} by {by}"
    return [Message(title, path, body, job.team_id, job.submitted_by_id, is_for_owner_only=True)]


def tell_members_left_out(job_ids: Iterable[int], *, now: datetime) -> None:
    """Tells members when the first of their jobs is left outside the plan. Call it before they are marked."""
    own = Job.objects.filter(is_external=False)  # The others wait in their scheduler, plan or not.
    told = own.filter(is_outside_plan=True, submitted_by__isnull=False).values("submitted_by")
    jobs = own.filter(pk__in=job_ids, submitted_by__role=Role.MEMBER).exclude(submitted_by__in=told)
    path, body = f"{reverse('job-list')}?show=outside", "Each one's page says why."
    messages = [
        Message(f"The plan leaves out {number:,} of your jobs", path, body, *whose, is_for_owner_only=True)
        for whose, number in Counter(jobs.order_by().values_list("team", "submitted_by")).items()
    ]
    notify(messages, now=now)


def tell_of_dropped_pin(job_id: int, reason: str, *, now: datetime) -> None:
    """Tells the planners, and the job's owner."""
    job = Job.objects.select_related("submitted_by").get(pk=job_id)
    messages = [Message(f"The pin on {job} was dropped", job.get_absolute_url(), reason)]
    if (owner := job.submitted_by) and not owner.is_planner:
        messages.append(replace(messages[0], team_id=job.team_id, owner_id=owner.pk, is_for_owner_only=True))
    notify(messages, now=now)


def _also(others: int) -> str:
    return f" This also affects {text.count(others, 'other job')} in its group." if others else ""


def when(snapshot: Snapshot, at: Instant) -> str:
    return text.moment(to_datetime(at), zone=snapshot.zone)
