"""Puts each day and week on record once it has ended, so that later edits leave its figures alone."""

from collections.abc import Iterator
from datetime import date, datetime, timedelta
from itertools import islice

from core.models import Installation
from core.prepared import prepared
from core.slots import day_of, instant, midnight, to_datetime
from planner.dashboard.day_results import first_day_with_jobs
from planner.models import FinishedPeriod
from planner.plans.models import pack
from planner.plans.snapshots import period_snapshot
from planner.scheduling.finished_periods import record_of
from planner.scheduling.kpis import period_of

# A long history is worked off over several ticks, since each period is planned once by quota.
MOST_AT_ONCE = 8


def record_finished_periods(*, now: datetime) -> None:
    zone = Installation.load().zone
    if (since := first_day_with_jobs(zone)) is None:
        return
    known = set(prepared(FinishedPeriod).values_list("first_day", "days"))
    missing = (each for each in _finished(since, day_of(instant(now), zone)) if each not in known)
    for first_day, days in islice(missing, MOST_AT_ONCE):
        start, end = midnight(first_day, zone), midnight(first_day, zone, days)
        snapshot = period_snapshot(now, start, end)
        record = record_of(period_of(snapshot, max(start, midnight(since, zone)), end), snapshot)
        values = {"starts_at": to_datetime(start), "ends_at": to_datetime(end), "packed": pack(record)}
        FinishedPeriod.objects.get_or_create(first_day=first_day, days=days, defaults=values)


def _finished(since: date, today: date) -> Iterator[tuple[date, int]]:
    """The first day and the length of each day and week, the latest first."""
    for ago in range(1, (today - since).days + 1):
        day = today - timedelta(days=ago)
        yield day, 1
        if day.isoweekday() == 7:
            yield day - timedelta(days=6), 7
