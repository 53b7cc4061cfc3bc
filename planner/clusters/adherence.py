"""How closely the observed pools followed the plan."""

from collections import Counter
from datetime import datetime, timedelta
from statistics import median
from typing import Any

from django.db.models import Q, QuerySet

from core.charts import stacked_bars
from core.dates import local_moment
from core.models import User
from core.report_sections import Column, Figure, Section
from core.slots import HOUR, SLOT
from core.text import count, duration
from planner.models import Run, SchedulerJob
from planner.states import JobState, Trust

ON_TIME = "On time, ±15 min"
# The longest delay in each bar of the chart, in seconds.
DELAYS = {
    "Early": -SLOT - 1,
    ON_TIME: SLOT,
    "Up to 1 h late": HOUR,
    "Up to 4 h late": 4 * HOUR,
    "Later": float("inf"),
}
COLUMNS = [
    Column("job", "Job"),
    Column("team", "Team"),
    Column("planned", "Planned start"),
    Column("started", "Real start"),
    Column("delay", "Late by, min", "number"),
    Column("pool", "Pool"),
    Column("as_planned", "As planned"),
    Column("length", "Run time, % of estimate", "number"),
]


def adherence(user: User, days: int, now: datetime) -> tuple[list[Figure], list[Section]]:
    since = now - timedelta(days=days)
    seen = SchedulerJob.objects.filter(job__team__in=user.visible_teams()).exclude(started_at=None)
    planned = seen.filter(started_at__gte=since).exclude(planned_start=None).order_by("-started_at")
    planned = planned.select_related("job__team", "job__gpu_type", "pool__site", "pool__gpu_type")
    rows = [_row(each, now) for each in planned]
    runs = Run.objects.filter(team__in=user.visible_teams(), pool__cluster__isnull=False)
    dismissed = runs.filter(
        trust=Trust.DISMISSED,
        starts_at__gte=since,
        job__is_external=False,
        job__scheduler_jobs__started_at=None,
    )
    used = _gpu_seconds(seen.filter(Q(ended_at=None) | Q(ended_at__gt=since)), since, now)
    if not (used or dismissed):
        return [], []
    delays = Counter(
        next(label for label, most in DELAYS.items() if row["delay"] * 60 <= most) for row in rows
    )
    lengths = [row["length"] for row in rows if row["length"] is not None]
    deviation = duration(60 * median(abs(row["delay"]) for row in rows)) if rows else "–"
    never_started = dismissed.values("job").distinct().count()
    figures = [
        Figure("Through gpuplan", _percent(used[False], used.total()), "Of the GPU hours seen"),
        Figure(
            "Started on time", _percent(delays[ON_TIME], len(rows)), f"Of {count(len(rows), 'planned job')}"
        ),
        Figure("Median deviation", deviation, "The median, early or late"),
        Figure("On the planned pool", _percent(sum(row["as_planned"] == "Yes" for row in rows), len(rows))),
        Figure("Median run time", _percent(median(lengths), 100) if lengths else "–", "Of the estimate"),
        Figure("Never started", f"{never_started:,}", "Past their planned start"),
    ]
    chart = stacked_bars(list(DELAYS), {"Jobs": [delays[label] for label in DELAYS]}, "jobs", places=0)
    about = "Against the first start that came due for each job."
    return figures, [Section("starts", "Starts", about, COLUMNS, rows, "", chart)]


def _percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}".replace("%", "\u202f%") if whole else "–"


def _row(seen: SchedulerJob, now: datetime) -> dict[str, Any]:
    assert seen.started_at and seen.planned_start
    job = seen.job
    length = None
    if seen.ended_at and seen.pool and job.state == JobState.COMPLETED and job.hours:
        speeds = (seen.pool.gpu_type.speed or 1) / ((job.gpu_type and job.gpu_type.speed) or 1)
        length = (seen.ended_at - seen.started_at).total_seconds() / HOUR * speeds / job.hours * 100
    return {
        "job": job.name,
        "url": job.get_absolute_url(),
        "team": job.team.name,
        "planned": local_moment(seen.planned_start, now),
        "started": local_moment(seen.started_at, now),
        "delay": round((seen.started_at - seen.planned_start).total_seconds() / 60),
        "pool": seen.pool and str(seen.pool),
        "as_planned": "Yes" if seen.pool_id == seen.planned_pool_id else "No",
        "length": length and round(length),
    }


def _gpu_seconds(seen: QuerySet[SchedulerJob], since: datetime, now: datetime) -> Counter[bool]:
    """The GPU seconds used since `since`, by whether the job is external."""
    used = Counter[bool]()
    rows = seen.values_list("job__is_external", "num_gpus", "started_at", "ended_at")
    for is_external, gpus, start, end in rows:
        used[is_external] += gpus * int(((end or now) - max(since, start or since)).total_seconds())
    return used
