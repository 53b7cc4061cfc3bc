"""Deleting old plan versions. What happened is in the runs, which stay."""

from datetime import datetime

from core.models import Installation
from core.slots import day_of, instant, midnight, to_datetime
from planner.models import Plan

AT_ONCE = 200  # So that other writers never wait long.


def prune_plans(*, days: int, now: datetime) -> int:
    """Delete plans older than `days`, except each day's last published one. With 0, all stay."""
    if days <= 0:
        return 0
    zone = Installation.load().zone
    old = Plan.objects.filter(made_at__lt=to_datetime(midnight(day_of(instant(now), zone), zone, -days)))
    published = old.exclude(published_at=None).order_by("pk").values_list("pk", "made_at")
    kept = set({day_of(instant(made_at), zone): pk for pk, made_at in published}.values())
    over = old.filter(state__in=[Plan.State.SUPERSEDED, Plan.State.DISCARDED]).values_list("pk", flat=True)
    pruned = [pk for pk in over if pk not in kept]
    for first in range(0, len(pruned), AT_ONCE):
        Plan.objects.filter(pk__in=pruned[first : first + AT_ONCE]).delete()
    return len(pruned)
