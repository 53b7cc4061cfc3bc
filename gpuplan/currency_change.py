"""Most amounts are stored without a currency, and mean the installation's. It cannot change under them."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db.models import Model
from django.dispatch import receiver

from core.fields import ExactDecimalField
from core.models import Installation, Singleton
from core.signals import changed
from core.text import count, sample
from planner.models import Job
from planner.simulation_kinds import SIMULATION_KINDS

# Their amounts are in an invoice's currency, or are worked out again after a change.
INVOICE_MODULES = ("billing.models.invoices", "billing.models.results", "billing.models.rules")
MOST_NAMED = 10


@receiver(changed, sender=Installation)
def refuse_to_relabel_amounts(fields: set[str], **_: Any) -> None:
    if "currency" not in fields:
        return
    if num_jobs := Job.objects.count():
        message = f"It cannot change: the costs of {count(num_jobs, 'job')} are in the present currency."
    elif busy := [each.model for each in SIMULATION_KINDS.values() if each.unfinished().exists()]:
        kind = busy[0]._meta.verbose_name
        message = f"A {kind} is using prices in the present currency. Wait until it has finished."
    elif amounts := list(_entered_amounts()):
        named = sample(amounts[:MOST_NAMED], len(amounts))
        message = (
            f"These amounts are in the present currency: {named}. "
            "Remove them or set them back to their defaults, and enter them again afterwards."
        )
    else:
        return
    raise ValidationError({"currency": message})


def _entered_amounts() -> Iterator[str]:
    """Every decimal field counts unless it is known not to, so that a new one is safe from the start."""
    for model in apps.get_models():
        fields = model._meta.fields
        if model.__module__ in INVOICE_MODULES or any(field.name == "currency" for field in fields):
            continue
        amounts = [f for f in fields if isinstance(f, ExactDecimalField) and not f.name.endswith("percent")]
        for row in model._base_manager.order_by("pk") if amounts else ():
            for field in amounts:
                default, value = field.get_default(), getattr(row, field.name)
                if value and value != default:
                    yield f"{_name_of(row)} ({field.verbose_name})"


def _name_of(row: Model) -> str:
    kind = str(row._meta.verbose_name)
    if isinstance(row, Singleton):
        return kind
    return f"{kind} {row}" if hasattr(row, "name") else str(row)
