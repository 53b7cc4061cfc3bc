"""The effects of steps that cannot be undone, as sentences for their confirmation pages."""

from collections.abc import Collection

from django.db.models import QuerySet

from core.models import Installation, User
from core.money import format_money, total
from core.text import count, listing
from planner.jobs.dependencies import followers_of, held_by_cancelling
from planner.jobs.models import PLANNED
from planner.models import Job, Run
from planner.states import OPEN_JOB_STATES, STARTED_JOB_STATES, JobState

MOST_NAMED = 10


def of_failure(job: Job, user: User) -> list[str]:
    final = "The job ends and is not planned again. To rerun it, duplicate it."
    return [final, *_held(followers_of([job.pk]), user)]


def of_cancelling(job: Job, user: User) -> list[str]:
    if not job.is_open:
        return []
    effects = []
    if job.is_group:
        members = job.members.filter(state__in=OPEN_JOB_STATES)
        effects.append(f"This cancels {count(members.count(), 'open job')} of the group.")
    if job.repeats:
        effects.append("It does not recur any more.")
    if job.state in STARTED_JOB_STATES:
        effects.append("What has started is stopped, and cannot be resumed.")
    return [*effects, *_held(held_by_cancelling(job), user)]


def of_dismissing(runs: QuerySet[Run]) -> list[str]:
    costs = list(runs.values_list("cost", flat=True))
    if not costs:
        return []
    effects = [f"{count(len(costs), 'run')} will count as never started, and the work is planned again."]
    if rent := total(costs):
        effects.append(f"Rent of {format_money(rent, Installation.load().currency)} leaves the figures.")
    return effects


def _held(job_ids: Collection[int], user: User) -> list[str]:
    """Names the waiting jobs that would be held. Other teams' jobs are only counted."""
    waiting = Job.objects.filter(PLANNED, pk__in=job_ids, state=JobState.WAITING).order_by("pk")
    rows = list(waiting.values_list("name", "team"))
    if not rows:
        return []
    names = [name for name, team_id in rows if user.sees_team(team_id)][:MOST_NAMED]
    if others := len(rows) - len(names):
        names.append(count(others, "more job" if names else "job"))
    return [f"Jobs that depend on it are held until someone edits or cancels them: {listing(names)}."]
