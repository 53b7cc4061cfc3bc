"""Jobs that are submitted in place of one that waits in a scheduler, as an advised move does."""

from collections.abc import Iterable

from django.core.exceptions import ValidationError

from core.errors import Conflict
from core.models import User
from planner.models import Job, SchedulerJob
from planner.states import JobState


def replacements_of(job_ids: Iterable[int]) -> dict[int, int]:
    """By outside job. One that was cancelled or has failed no longer stands in for it."""
    rows = SchedulerJob.objects.filter(job__in=job_ids, replacement__isnull=False)
    standing = rows.exclude(replacement__state__in=[JobState.CANCELLED, JobState.FAILED])
    return dict(standing.values_list("job", "replacement"))


def check_replacement(job: Job, outside_id: int, *, by: User | None) -> None:
    """Keeps a move that is made twice, or too late, from renting for work that is taken care of."""
    if job.pk:
        raise ValidationError({"replaces": "This is for a new job."})
    outside = Job.objects.filter(pk=outside_id, is_external=True).first()
    if outside is None or (by and not by.sees_team(outside.team_id)):
        raise ValidationError({"replaces": f"Your teams have no outside job with the number {outside_id}."})
    if earlier := replacements_of([outside_id]).get(outside_id):
        raise Conflict(
            f"Job {earlier} was submitted in place of job {outside_id} already. Cancel it to submit another.",
            code="replaced",
        )
    if outside.state in (JobState.RUNNING, JobState.COMPLETED):
        raise Conflict(f"Job {outside_id} has started in its scheduler meanwhile.", code="started")


def record_replacement(job: Job, outside_id: int) -> None:
    SchedulerJob.objects.filter(job=outside_id).update(replacement=job)
