"""How often each back end is polled: quickly just after something has happened, and seldom otherwise."""

from datetime import datetime, timedelta
from typing import Any

from django.db.models import Count, Max, Q

from fleet.models import Backend
from planner.models import Launch

IDLE_INTERVAL = timedelta(minutes=1)
BUSY_INTERVAL = timedelta(seconds=10)
# Just under the dispatcher's period, and under two of them for a provider, whose API has a rate limit.
SCHEDULER_INTERVAL = timedelta(seconds=0.8)
PROVIDER_INTERVAL = timedelta(seconds=1.8)
# The interval grows as this share of the time since the latest event.
BACK_OFF = 0.2


def due_backends(backends: list[Backend], now: datetime) -> set[int]:
    """The ids of those that should be polled now."""
    launches = Launch.objects.filter(closed_at=None).exclude(state=Launch.State.RELEASED)
    is_news = Q(state=Launch.State.REQUESTED) | ~Q(reported_end="")
    is_overdue = Q(state=Launch.State.RUNNING, ending="", run__completes=False)
    is_overdue &= Q(run__ends_at__lte=now + timedelta(seconds=1))  # See `RunSnapshot.is_stopping`.
    events = {
        "created": Max("created_at"),
        "ended": Max("ending_at"),
        "heard": Max("heard_at", filter=is_news),
    }
    rows = launches.order_by().values("backend").annotate(stops=Count("pk", filter=is_overdue), **events)
    by_backend: dict[int, Any] = {row["backend"]: row for row in rows}
    due = set()
    for backend in backends:
        interval = IDLE_INTERVAL
        if row := by_backend.get(backend.pk):
            quiet_for = now - max(filter(None, (row[name] for name in events)))
            shortest = SCHEDULER_INTERVAL if backend.is_scheduler else PROVIDER_INTERVAL
            interval = min(BUSY_INTERVAL, max(shortest, quiet_for * BACK_OFF))
        # A system clock that was set back must not end the polling.
        if not backend.looked_at or abs(now - backend.looked_at) >= interval or (row and row["stops"]):
            due.add(backend.pk)
    return due
