from datetime import datetime

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from core.models import User
from core.services import audit
from fleet.models import Reservation
from fleet.signals import reservation_asked


@transaction.atomic
def reservation_save(
    reservation: Reservation, *, by: User | None, now: datetime | None = None
) -> Reservation:
    """Save the reservation, unless it cannot be honoured. Reducing one is always allowed."""
    now = now or timezone.now()
    stored = Reservation.objects.filter(pk=reservation.pk).first()
    audit.save(reservation, by=by, now=now)
    if stored and _is_within(reservation, stored):
        return reservation
    if reservation.ends_at <= now:
        raise ValidationError({"ends_at": "This time has passed, so no job could use the reservation."})
    reservation_asked.send(Reservation, instance=reservation, now=now)
    return reservation


def _is_within(edited: Reservation, stored: Reservation) -> bool:
    return (
        (edited.pool_id, edited.team_id) == (stored.pool_id, stored.team_id)
        and edited.num_gpus <= stored.num_gpus
        and stored.starts_at <= edited.starts_at
        and edited.ends_at <= stored.ends_at
    )
