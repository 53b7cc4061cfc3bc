"""Changes to the fleet, teams and rules ask for a new plan, in the transaction that made them."""

from datetime import datetime
from typing import Any

from django.db.models import Model
from django.dispatch import receiver

from core.models import Installation, Team, User
from core.signals import changed
from fleet.models import GpuType, Outage, Pool, Quote, Rack, Reservation, Site
from planner.models import PlanningRules
from planner.services.requests import request_replan

CAUSES: dict[type[Model], str] = {
    GpuType: "A GPU type changed",
    Installation: "The time zone or currency changed",
    PlanningRules: "A planning rule changed",
    Pool: "A pool changed",
    Quote: "Prices changed",
    Rack: "Racks changed",
    Reservation: "A reservation changed",
    Site: "A site changed",
    Team: "A team changed",
}
NEVER_PLANNED = {"name", "note", "digest_time", "solve_seconds"}


@receiver(changed)
def replan_after_change(instance: Model, by: User | None, now: datetime, fields: set[str], **_: Any) -> None:
    if fields and fields <= NEVER_PLANNED:
        return
    if isinstance(instance, Outage):
        request_replan(_outage_cause(instance, now), by=by, now=now, at_once=True)
    elif cause := CAUSES.get(type(instance)):
        request_replan(
            cause, by=by, now=now, at_once=isinstance(instance, Rack) and bool(instance.retired_at)
        )


def _outage_cause(outage: Outage, now: datetime) -> str:
    subject = f"Rack {outage.rack}" if outage.rack else str(outage.pool)
    if outage.pk is None or (outage.ends_at and outage.ends_at <= now):
        return f"{subject} is back in service"
    return f"{subject} failed" if outage.kind == Outage.Kind.FAILURE else f"Maintenance of {subject}"
