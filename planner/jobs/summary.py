"""Jobs counted by owner or by project."""

from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

from django.db.models import Count, Q, QuerySet

from core.money import ZERO
from planner.models import Job
from planner.states import STARTED_JOB_STATES, JobState

GROUPINGS = {"owner": "submitted_by__username", "project": "project"}


@dataclass(frozen=True)
class JobCounts:
    name: str  # Empty: the jobs without an owner, or without a project.
    jobs: int
    waiting: int
    started: int
    late: int
    cost: Decimal  # rent and copying, spent and planned


def summary_of(jobs: QuerySet[Job], by: str) -> list[JobCounts]:
    """A group counts as one job. Those of its jobs that are among `jobs` too are not counted again."""
    field = GROUPINGS[by]
    groups = jobs.filter(group=None).order_by().values("pk")
    jobs = jobs.filter(Q(group=None) | ~Q(group__in=groups)).order_by()
    costs = defaultdict[str | None, Decimal](Decimal)
    # SQLite stores exact amounts as text, and would add them as floats.
    for name, cost in jobs.exclude(planned_cost=ZERO).values_list(field, "planned_cost"):
        costs[name] += cost or ZERO
    rows = jobs.values_list(field).annotate(
        Count("pk"),
        waiting=Count("pk", filter=Q(state=JobState.WAITING)),
        started=Count("pk", filter=Q(state__in=STARTED_JOB_STATES)),
        late=Count("pk", filter=Q(is_late=True)),
    )
    counts = (
        JobCounts(name or "", number, waiting, started, late, costs[name])
        for name, number, waiting, started, late in rows
    )
    return sorted(counts, key=lambda row: (not row.name, row.name.casefold()))
