from collections.abc import Container
from datetime import datetime

from django.db import transaction
from django.db.models import QuerySet

from core.models import User
from core.prepared import prepared
from core.services import audit
from core.services.notifications import Message, notify
from planner.models import Alarm


def active_alarms() -> QuerySet[Alarm]:
    return Alarm.objects.filter(cleared_at=None, acknowledged_at=None)


def alarm_raise(subject: str, text: str, path: str, *, now: datetime) -> None:
    """Opens an alarm and notifies planners and admins, unless one with this subject is open."""
    found = {"subject": subject[:500], "cleared_at": None}
    if prepared(Alarm).filter(**found).exists():
        return
    with transaction.atomic():
        values = {"text": text[:800], "path": path, "raised_at": now}
        if Alarm.objects.get_or_create(**found, defaults=values)[1]:
            notify([Message(f"Alarm: {text}", path)], now=now)


def alarms_clear(
    prefix: str, *, now: datetime, but: Container[str] = (), only_acknowledged: bool = False
) -> None:
    """Closes the alarms whose subject begins with `prefix`, so that they can be raised again.

    Those whose subject is in `but` stay open.
    """
    rows = prepared(Alarm).filter(subject__startswith=prefix, cleared_at=None)
    if only_acknowledged:
        rows = rows.exclude(acknowledged_at=None)
    if over := [pk for pk, subject in rows.values_list("pk", "subject") if subject not in but]:
        Alarm.objects.filter(pk__in=over).update(cleared_at=now)


@transaction.atomic
def alarm_acknowledge(alarm: Alarm, *, by: User | None, now: datetime) -> None:
    if active_alarms().filter(pk=alarm.pk).update(acknowledged_at=now):
        audit.log(alarm, "acknowledged", by=by)
