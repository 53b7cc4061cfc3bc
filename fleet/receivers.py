from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.dispatch import receiver

from core.models import Installation, Team, User
from core.signals import changed
from fleet.models import Backend, Cluster, GpuType, Pool, Provider, Quote, Site
from fleet.services.backends import team_prefixes_store
from fleet.services.connections import connections_join
from fleet.services.quotes import sync_rented_pools


@receiver(changed, sender=Installation)
def refuse_currency_change(fields: set[str], **_: Any) -> None:
    if "currency" in fields and Quote.objects.filter(is_used=True).exists():
        raise ValidationError(
            {"currency": "Runs have been priced in the present currency, so it cannot change."}
        )


@receiver(changed, sender=GpuType)
@receiver(changed, sender=Provider)
@receiver(changed, sender=Site)
def sync_pools_after_change(fields: set[str], **_: Any) -> None:
    if fields & {"speed", "is_allowed"}:
        sync_rented_pools()


@receiver(changed, sender=Backend)
@receiver(changed, sender=Team)
def store_team_prefixes(**_: Any) -> None:
    team_prefixes_store()


@receiver(changed, sender=Backend)
@receiver(changed, sender=Cluster)
@receiver(changed, sender=Pool)
def join_connections(sender: type, by: User | None, now: datetime, fields: set[str], **_: Any) -> None:
    if fields & ({"backend"} if sender is Pool else {"name"}):
        connections_join(by=by, now=now)
