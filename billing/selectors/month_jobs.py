"""How long a month's jobs waited, and whether they met their deadlines. Online inference does not count."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from django.db.models import Max, Min, Q, QuerySet

from billing.selectors.chargeback import span_of
from core.models import User
from core.slots import instant, to_datetime
from planner.jobs.models import PLANNED
from planner.models import Job, Run
from planner.runs.estimates import HAS_RUN
from planner.states import JobState, Kind, Trust


@dataclass
class JobOutcome:
    id: int
    name: str
    team_id: int
    kind: str
    waited_seconds: int | None = None  # None: it did not first start in the month.
    met_deadline: bool | None = None  # None: it was not due in the month.
    is_assumed: bool = False


def job_outcomes(user: User, month: date, now: datetime) -> list[JobOutcome]:
    start, end = span_of(month)
    since, until = to_datetime(start), min(now, to_datetime(end))
    jobs = Job.objects.filter(PLANNED).exclude(kind=Kind.INFERENCE).order_by()
    jobs = jobs if user.sees_all_teams else jobs.filter(team__in=user.team_ids)
    started = jobs.filter(
        pk__in=Run.objects.filter(HAS_RUN, starts_at__gte=since, starts_at__lt=until).values("job")
    )
    due = jobs.filter(deadline__gt=since, deadline__lte=until).exclude(state=JobState.CANCELLED)
    outcomes: dict[int, JobOutcome] = {}
    freed = _freed_at(since)
    columns = ("pk", "name", "team", "kind")
    runs = _run_times(started)
    for *job, group_id, submitted_at, not_before in started.values_list(
        *columns, "group", "submitted_at", "not_before"
    ):
        first, _, is_assumed = runs[job[0]]
        if first and first >= since:
            ready = max(filter(None, [submitted_at, not_before, freed.get(job[0]), freed.get(group_id)]))
            outcomes[job[0]] = outcome = JobOutcome(*job)
            outcome.waited_seconds = max(0, instant(first) - instant(ready))
            outcome.is_assumed = is_assumed
    runs = _run_times(due)
    for *job, deadline in due.values_list(*columns, "deadline"):
        _, finish, is_assumed = runs.get(job[0], (None, None, False))
        outcome = outcomes.setdefault(job[0], JobOutcome(*job))
        outcome.met_deadline = finish is not None and finish <= deadline
        outcome.is_assumed = is_assumed
    return list(outcomes.values())


def _run_times(jobs: QuerySet[Job]) -> dict[int, tuple[datetime | None, datetime | None, bool]]:
    """By job: its first start, its finish, and whether one of its runs is only assumed."""
    runs = Run.objects.filter(job__in=jobs).order_by().values_list("job")
    rows: Iterable[Any] = runs.annotate(
        first=Min("starts_at", filter=HAS_RUN),
        finish=Max("ends_at", filter=Q(completes=True)),
        assumed=Max("pk", filter=Q(trust=Trust.ASSUMED, is_billed=False)),
    )
    return {job_id: (first, finish, assumed is not None) for job_id, first, finish, assumed in rows}


def _freed_at(since: datetime) -> dict[int | None, datetime]:
    """By job, when the last of those that it depends on ended. Until then it does not wait for GPUs."""
    links = Job.after.through.objects.filter(Q(from_job__closed_at=None) | Q(from_job__closed_at__gte=since))
    return dict(links.values_list("from_job").annotate(at=Max("to_job__closed_at")).order_by())
