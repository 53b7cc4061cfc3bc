"""Rolls readings up into days. Each tick of each GPU counts once, whichever way it arrives."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from statistics import fmean

from django.conf import settings
from django.db import transaction
from django.db.models import Q

from core.bulk import CHUNK, delete_rows
from core.models import Installation
from core.slots import DAY, Instant, instant
from fleet.metrics.readings import TICK, Reading
from planner.models import Meter, UseDay
from planner.usage.attribution import Attribution, Attributor, Owner
from planner.usage.series import DAY_TICKS, IDLE, MEASURED, USED, Series, add_series, blank

FIGURES = [field.name for field in UseDay._meta.fields if not (field.primary_key or field.is_relation)]


@dataclass(slots=True)
class Point:
    """One GPU or instance during one tick. Without an attribution, it adds nothing to the use."""

    key: str
    tick: int
    readings: list[Reading]
    attribution: Attribution | None = None
    is_new: bool = True


def kept_since(now: datetime) -> Instant:
    return (instant(now) // DAY - int(settings.METRIC_DAYS)) * DAY


def points_of(readings: Sequence[Reading], site_id: int | None = None) -> list[Point]:
    if not readings:
        return []
    grouped = defaultdict[tuple[str, int], list[Reading]](list)
    for reading in readings:
        grouped[reading.labels.key, reading.at // TICK].append(reading)
    ticks = [tick for _, tick in grouped]
    attributor = Attributor(min(ticks) * TICK, (max(ticks) + 1) * TICK, site_id)
    # A GPU that is split would count twice: once whole, and once through its instances.
    split = {(each.labels.gpu, each.at // TICK) for each in readings if each.labels.instance}
    points = [Point(key, tick, group) for (key, tick), group in grouped.items()]
    for point in points:
        users = [each.labels for each in point.readings if each.compute is not None]
        if users and (point.key, point.tick) not in split:
            point.attribution = attributor.attribute(users, point.tick)
    return points


def mark_known(points: Sequence[Point]) -> dict[str, Meter]:
    """Mark the points that are counted already, and return the meters by key."""
    keys = sorted({point.key for point in points})
    meters: dict[str, Meter] = {}
    for first in range(0, len(keys), CHUNK):
        meters |= {meter.key: meter for meter in Meter.objects.filter(key__in=keys[first : first + CHUNK])}
    for point in points:
        if (meter := meters.get(point.key)) and bisect_right(meter.spans, point.tick) % 2:
            point.is_new = False
    return meters


@transaction.atomic
def record(points: Sequence[Point], *, now: datetime) -> None:
    Installation.objects.select_for_update().first()  # The lock of imports, so that no addition is lost.
    meters = mark_known(points)
    fresh = [point for point in points if point.is_new]
    _update_meters(fresh, meters, kept_since(now) // TICK)
    by_day = defaultdict[int, list[Point]](list)
    for point in fresh:
        by_day[point.tick // DAY_TICKS].append(point)
    for day, of_day in by_day.items():
        _roll_up(day, of_day)


def forget_old(*, now: datetime) -> None:
    delete_rows(UseDay.objects.filter(day__lt=kept_since(now) // DAY))
    delete_rows(Meter.objects.filter(last_tick__lt=kept_since(now) // TICK))


def _update_meters(points: Sequence[Point], meters: dict[str, Meter], oldest_tick: int) -> None:
    by_key = defaultdict[str, list[Point]](list)
    for point in points:
        by_key[point.key].append(point)
    changed = []
    for key, own in by_key.items():
        meter = meters.get(key) or Meter(key=key, last_tick=0)
        last = max(own, key=lambda point: point.tick)
        edges = set(meter.spans)
        for point in own:
            edges ^= {point.tick, point.tick + 1}  # Spans that touch are merged.
        spans = sorted(edges)
        meter.spans = spans[bisect_right(spans, oldest_tick) // 2 * 2 :]
        if last.tick > meter.last_tick:
            meter.last_tick, meter.latest = last.tick, asdict(last.readings[-1])
        changed.append(meter)
    Meter.objects.bulk_create(
        changed, update_conflicts=True, unique_fields=["id"], update_fields=["spans", "last_tick", "latest"]
    )


def _roll_up(day: int, points: Sequence[Point]) -> None:
    run_ids = {point.attribution.owner.run_id for point in points if point.attribution} - {None}
    stored = UseDay.objects.filter(Q(run=None) | Q(run__in=run_ids), day=day)
    rows = {Owner(row.run_id, row.rental_id, row.pool_id): row for row in stored}
    added = defaultdict[Owner, Series](blank)
    for point in points:
        if point.attribution is None:
            continue
        owner, _, part, slice_gpus = point.attribution
        if owner not in rows:
            rows[owner] = UseDay(day=day, **owner._asdict())
        row, series = rows[owner], added[owner]
        at = point.tick % DAY_TICKS
        size = point.readings[0].labels.size
        gpus = (slice_gpus or size) * part
        compute = fmean([each.compute for each in point.readings if each.compute is not None])
        series[MEASURED, at] += gpus
        series[USED, at] += gpus * compute
        if compute * 100 < settings.IDLE_PERCENT:
            series[IDLE, at] += gpus
        row.peak_compute = max(row.peak_compute, compute * size)
        for each in point.readings:
            if each.memory_gb is not None:
                row.peak_memory_gb = max(row.peak_memory_gb or 0, each.memory_gb)
    for owner, series in added.items():
        add_series(rows[owner], series)
    UseDay.objects.bulk_create(
        [rows[owner] for owner in added], update_conflicts=True, unique_fields=["id"], update_fields=FIGURES
    )
