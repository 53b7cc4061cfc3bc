"""Alarms about pools that count GPUs twice, and reservations that cannot be honoured."""

from datetime import datetime

from django.urls import reverse

from core.prepared import prepared
from core.services.notifications import Message, notify
from core.slots import to_datetime
from core.text import count
from fleet.models import Reservation
from fleet.services.placeholders import repairs
from planner.dispatch.alarms import alarm_raise, alarms_clear
from planner.models import Alarm
from planner.scheduling.reservations import shortage
from planner.scheduling.snapshot import Snapshot

COUNTED_TWICE = "counted twice:"
RESERVATION = "reservation:"


def check_pool_sizes(*, now: datetime) -> None:
    texts = {
        f"{COUNTED_TWICE}{repair.pool.pk}": (
            f"{repair.pool} may count {repair.surplus_gpus:,} GPUs twice. "
            f"Repairing it takes it from {repair.gpus_before:,} to {repair.gpus_after:,} GPUs."
        )
        for repair in repairs()
    }
    for subject, text in texts.items():
        alarm_raise(subject, text, reverse("pool-repairs"), now=now)
    alarms_clear(COUNTED_TWICE, now=now, but=frozenset(texts))


def check_reservations(snapshot: Snapshot) -> None:
    """Tells planners and the team, once, of a reservation without room. As in a plan, the oldest wins."""
    now = to_datetime(snapshot.now)
    short = {}
    for pool in snapshot.fleet.pools.values():
        for index, held in enumerate(pool.reservations):
            if cause := shortage(snapshot, pool, held, pool.reservations[:index]):
                short[held.id] = cause
    rows = prepared(Reservation).filter(pk__in=list(short))
    for row in rows.select_related("team", "pool__site", "pool__gpu_type"):
        subject = f"{RESERVATION}{row.pk}"
        if Alarm.objects.filter(subject=subject, cleared_at=None).exists():
            continue
        text = f"The reservation of {row} cannot be honoured. {short[row.pk]}"
        alarm_raise(subject, text, reverse("reservation-list"), now=now)
        title = f"A reservation of {count(row.num_gpus, 'GPU')} on {row.pool} cannot be honoured"
        notify([Message(title, reverse("upcoming"), short[row.pk], row.team_id)], now=now)
    alarms_clear(RESERVATION, now=now, but=frozenset(f"{RESERVATION}{pk}" for pk in short))
