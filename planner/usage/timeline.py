"""Measured use for the timeline of the daily plan."""

from django.db.models import Q

from core.slots import DAY, SLOT
from fleet.metrics.readings import TICK
from planner.dashboard.selectors import Days
from planner.usage.series import MEASURED, USED, summed
from planner.usage.utilization import visible_days


def measured_load(days: Days) -> dict[str, list[float | None]] | None:
    """By slot, the GPUs that were measured and their use. None stands for not measured."""
    start, end = days.source.start, days.source.end
    chosen = days.selection
    rows = visible_days(days.user).filter(day__range=(start // DAY, (end - 1) // DAY))
    rows = rows.exclude(run=None, pool=None, rental=None)
    if chosen.team:
        rows = rows.filter(run__team__slug=chosen.team)
    if chosen.kind:
        rows = rows.filter(run__job__kind=chosen.kind)
    if chosen.site:
        rows = rows.filter(Q(run__pool__site__slug=chosen.site) | Q(pool__site__slug=chosen.site))
    series = summed(rows.values_list("day", "packed"), start // TICK, end // TICK)
    series = series.reshape(3, -1, SLOT // TICK)
    ticks = (series[MEASURED] > 0).sum(axis=1)
    if not ticks.any():
        return None

    def means(row: int) -> list[float | None]:
        sums = series[row].sum(axis=1)
        return [round(float(gpus / n), 2) if n else None for gpus, n in zip(sums, ticks, strict=True)]

    return {"measured": means(MEASURED), "used": means(USED)}
