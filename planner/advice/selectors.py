from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from statistics import median
from typing import Any

from django.db.models import F, FloatField, Q, QuerySet
from django.db.models.functions import Cast

from core.models import User
from core.money import total
from planner.advice.models import StoredMove
from planner.advice.past import PERIOD
from planner.models import Advice, Job, PastAdvice
from planner.states import JobState

# A job that would otherwise never start has no figure, and comes first.
RANKINGS = {
    "hours": F("saved_seconds").desc(nulls_first=True),
    "money": Cast("net_saving", FloatField()).desc(nulls_first=True),
}


@dataclass(frozen=True)
class Totals:
    jobs: int
    saved_seconds: int
    cost: Decimal
    net_saving: Decimal


@dataclass(frozen=True)
class Review:
    """The jobs that waited, and started in the last week."""

    unfollowed: Totals
    followed: int
    forecasts: int
    median_error_seconds: float | None


def visible_advice(user: User) -> QuerySet[Advice]:
    rows = Advice.objects.filter(job__state=JobState.WAITING)
    return rows if user.sees_all_teams else rows.filter(job__team__in=user.team_ids)


def moves_of(job: Job) -> list[StoredMove]:
    advice = (
        Advice.objects.filter(job=job).first() if job.is_external and job.state == JobState.WAITING else None
    )
    return advice.stored_moves if advice else []


def ranked(advice: QuerySet[Advice], by: str) -> QuerySet[Advice]:
    """The advised moves, then those that cost more than they save, then the jobs without a move."""
    ordered = advice.order_by("-is_advised", "-has_moves", RANKINGS[by], "likely_start", "job")
    return ordered.select_related("cluster", "pool__site", "pool__gpu_type", "job__team", "job__submitted_by")


def advised_totals(advice: QuerySet[Advice]) -> Totals:
    return _totals(advice.filter(is_advised=True))


def last_week(user: User, now: datetime, jobs: Q) -> Review:
    """`jobs` is a condition on `job`."""
    past = PastAdvice.objects.filter(jobs, started_at__gte=now - PERIOD)
    past = past if user.sees_all_teams else past.filter(job__team__in=user.team_ids)
    starts: Any = (
        past.filter(was_followed=False).exclude(likely_start=None).values_list("likely_start", "started_at")
    )
    errors = [abs(likely - real).total_seconds() for likely, real in starts]
    return Review(
        _totals(past.exclude(saved_seconds=None)),
        past.filter(was_followed=True).count(),
        len(errors),
        median(errors) if errors else None,
    )


def _totals(rows: QuerySet[Any]) -> Totals:
    found = list(rows.values_list("saved_seconds", "cost", "net_saving"))
    return Totals(
        len(found),
        sum(seconds or 0 for seconds, _, _ in found),
        total(cost for _, cost, _ in found),
        total(net for _, _, net in found if net is not None),
    )
