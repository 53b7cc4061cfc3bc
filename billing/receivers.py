"""Marks open invoices as stale when their inputs change, and protects what chargeback rests on."""

from typing import Any

from django.db.models import Model
from django.db.models.signals import pre_delete, pre_save
from django.dispatch import receiver
from django.utils import timezone

from billing import models
from billing.services.reconciliations import mark_stale
from core.errors import Conflict
from core.models import Installation, Team
from core.queues import enqueue_on_commit
from core.signals import changed
from fleet.models import ExchangeRate, GpuAlias, GpuType, Quote
from planner.models import Rental

MATCHING_INPUTS = (models.BillRule, models.Tolerances, ExchangeRate, GpuAlias, Quote, Installation)


@receiver(changed)
def match_after_change(instance: Model, **_: Any) -> None:
    if isinstance(instance, Rental):
        mark_stale(provider=instance.provider_id)
    elif isinstance(instance, MATCHING_INPUTS):
        mark_stale()
    else:
        return
    enqueue_on_commit("billing.tasks.reconcile")


@receiver(changed, sender=Installation)
def keep_currency_of_closed_months(fields: set[str], **_: Any) -> None:
    if "currency" in fields and models.ClosedMonth.objects.exists():
        raise Conflict("A month is closed in the present currency, so that stays.", code="closed")


@receiver(pre_delete, sender=Team)
def keep_teams_that_pay(instance: Team, **_: Any) -> None:
    charged = models.Reconciliation.objects.filter(is_current=True).values_list("chargeback", flat=True)
    splits = models.Decision.objects.values_list("shares", flat=True)
    is_charged = any(row[0] == instance.pk for rows in charged for row in rows)
    # A team's whole share may be held back for a dispute, and return to it.
    disputed = models.Subject.objects.filter(
        reconciliation__is_current=True, key__in=models.Dispute.objects.values("subject_key")
    )
    held = (
        row for details in disputed.values_list("details", flat=True) for row in details.get("charges", ())
    )
    is_charged = is_charged or any(row[0] == instance.pk for row in held)
    if is_charged or any(str(instance.pk) in shares for shares in splits):
        raise Conflict(f"{instance} cannot be deleted, because an invoice is charged to it.", code="in_use")


@receiver(pre_save, sender=models.InternalRate)
def keep_rate_that_is_changed(instance: models.InternalRate, **_: Any) -> None:
    stored = models.InternalRate.objects.filter(pk=instance.pk or 0).first()
    if stored and (stored.gpu_type_id, stored.rate) != (instance.gpu_type_id, instance.rate):
        _end_rate(stored)


@receiver(pre_delete, sender=models.InternalRate)
def keep_rate_that_is_deleted(instance: models.InternalRate, origin: object, **_: Any) -> None:
    if not isinstance(origin, GpuType):  # A type that can be deleted has had no runs.
        _end_rate(instance)


def _end_rate(rate: models.InternalRate) -> None:
    models.FormerRate.objects.create(gpu_type_id=rate.gpu_type_id, rate=rate.rate, ended_at=timezone.now())
