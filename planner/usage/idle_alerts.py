"""The alarm for rented GPUs that idle."""

from collections import defaultdict
from datetime import datetime

import numpy as np
from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.urls import reverse

from core.money import format_money
from core.services.notifications import Message, notify
from core.slots import instant
from core.text import count, duration
from fleet.metrics.readings import TICK
from fleet.tariff import Tariff
from planner.dispatch.alarms import alarm_raise, alarms_clear
from planner.models import Alarm, Rental, Run, UseDay
from planner.states import RunState
from planner.usage.prices import IdlePrices
from planner.usage.series import DAY_TICKS, IDLE, MEASURED, Series, summed

PREFIX = "idle:"
# Older measurements say nothing about now.
FRESH_TICKS = 4


def watch_rented(*, now: datetime) -> None:
    """Raise alarms for idle rented GPUs. One lasts until the GPUs are seen working or are released."""
    needed = max(1, settings.IDLE_MINUTES * 60 // TICK)
    end = instant(now) // TICK + 1
    first = end - needed - 2 * FRESH_TICKS
    runs = Run.objects.filter(state=RunState.RUNNING, tariff__isnull=False)
    rentals = Rental.objects.filter(Q(released_at=None) | Q(released_at__gt=now))
    rows = UseDay.objects.filter(Q(run__in=runs) | Q(rental__in=rentals), day__gte=first // DAY_TICKS)
    days = defaultdict[tuple[int | None, int | None], list[tuple[int, bytes | memoryview]]](list)
    for row in rows:
        days[row.run_id, row.rental_id].append((row.day, row.packed))
    active = {_subject(pk, None) for pk in runs.values_list("pk", flat=True)}
    runless = rentals.exclude(runs__state=RunState.RUNNING)
    active |= {_subject(None, pk) for pk in runless.values_list("pk", flat=True)}
    for (run_id, rental_id), packed_days in days.items():
        idle = _idle_gpus(summed(packed_days, first, end), needed)
        subject = _subject(run_id, rental_id)
        if idle == 0:
            active.discard(subject)
        elif (
            idle and subject in active and not Alarm.objects.filter(subject=subject, cleared_at=None).exists()
        ):
            _raise_alarm(run_id, rental_id, idle, now)
    alarms_clear(PREFIX, now=now, but=frozenset(active))


def _subject(run_id: int | None, rental_id: int | None) -> str:
    return f"{PREFIX}run {run_id}" if run_id else f"{PREFIX}rental {rental_id}"


def _idle_gpus(series: Series, needed: int) -> int | None:
    """The fewest that idled at any time in the last `needed` ticks. None if too little is measured."""
    ticks = np.flatnonzero(series[MEASURED])
    if not len(ticks) or ticks[-1] < series.shape[1] - FRESH_TICKS:
        return None
    if series[IDLE, ticks[-1]] == 0:
        return 0
    before = ticks[ticks <= ticks[-1] - needed + 1]
    if not len(before):
        return None
    return int(series[IDLE, ticks[ticks >= before[-1]]].min() + 0.01) or None


@transaction.atomic
def _raise_alarm(run_id: int | None, rental_id: int | None, gpus: int, now: datetime) -> None:
    prices = IdlePrices()
    team_id: int | None
    owner_id = None
    if run_id:
        run = Run.objects.select_related("job").get(pk=run_id)
        price = prices.of_run(Tariff.from_json(run.tariff), 0, instant(now), instant(now))
        whose, path, team_id = f"of {run.job}", run.job.get_absolute_url(), run.team_id
        owner_id = run.owner_id
    else:
        rental = Rental.objects.get(pk=rental_id or 0)
        price = prices.of_rental(rental, now)
        whose, path, team_id = f"of the machine {rental}", reverse("efficiency"), rental.team_id
    cost = f", at {format_money(price * gpus, prices.currency)} an hour" if price else ""
    verb = "has" if gpus == 1 else "have"
    how_long = duration(settings.IDLE_MINUTES * 60)
    text = f"{count(gpus, 'rented GPU')} {whose} {verb} idled for {how_long}{cost}."
    alarm_raise(_subject(run_id, rental_id), text, path, now=now)
    if team_id:
        notify([Message(text, path, team_id=team_id, owner_id=owner_id)], now=now)
