"""Tells a team what has happened to its jobs."""

from collections import defaultdict
from collections.abc import Iterable

from django.urls import reverse

from core import text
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
    subjects = Job.objects.filter(pk__in={key for key, _ in batches}).order_by()
    submitters = dict(subjects.values_list("pk", "submitted_by_id"))
    messages = []
    for (key, headline), (first, *others) in batches.items():
        job = snapshot.jobs[first.job_id]
        more = f" This also affects {text.count(len(others), 'other job')} in its group." if others else ""
        path = reverse("job", args=[key if others else job.id])
        title = f"{job.name} {headline}"
        messages.append(Message(title, path, first.detail + more, job.team_id, submitters.get(key)))
    notify(messages, now=to_datetime(snapshot.now))


def when(snapshot: Snapshot, at: Instant) -> str:
    return text.moment(to_datetime(at), zone=snapshot.zone)
