from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from core.errors import Conflict
from core.models import User
from core.services import audit
from fleet.models import Outage, Rack
from fleet.selectors import outages_at

CLOCK_TOLERANCE = timedelta(minutes=1)


@transaction.atomic
def outage_save(outage: Outage, *, by: User | None, now: datetime | None = None) -> Outage:
    now = now or timezone.now()
    _refuse_if_reserved(outage, now)
    outage.starts_at = outage.starts_at or now
    if outage.kind == Outage.Kind.FAILURE:
        if outage.starts_at > now + CLOCK_TOLERANCE:
            raise ValidationError({"starts_at": "A failure cannot lie ahead. Enter it as maintenance."})
        outage.starts_at = min(outage.starts_at, now)
    return audit.save(outage, by=by, now=now)


@transaction.atomic
def outage_delete(outage: Outage, *, by: User | None, now: datetime | None = None) -> None:
    _refuse_if_reserved(outage, now or timezone.now())
    audit.delete(outage, by=by, now=now)


def _refuse_if_reserved(outage: Outage, now: datetime) -> None:
    if outage.reservation and Outage.objects.get(pk=outage.pk).follows_slurm(now):
        raise Conflict(
            f"It is Slurm's reservation {outage.reservation}. Change it there.", code="is_observed"
        )


@transaction.atomic
def rack_fail(rack: Rack, *, by: User | None, now: datetime, note: str = "") -> Outage:
    """Record the rack's failure, unless it has failed already: a monitor may report it repeatedly."""
    known = outages_at(now).filter(rack=rack, kind=Outage.Kind.FAILURE).first()
    failure = Outage(kind=Outage.Kind.FAILURE, pool=rack.pool, rack=rack, note=note)
    return known or outage_save(failure, by=by, now=now)


@transaction.atomic
def rack_repair(rack: Rack, *, by: User | None, now: datetime) -> None:
    if outages_at(now).filter(pool=rack.pool, rack=None).exists():
        raise Conflict(f"All of {rack.pool} is out. End that outage instead.", code="pool_is_out")
    for outage in outages_at(now).filter(rack=rack):
        outage.ends_at = now
        audit.save(outage, by=by, now=now)
