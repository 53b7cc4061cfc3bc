from typing import Any

from django.core.exceptions import ValidationError
from django.dispatch import receiver

from core.models import Installation
from core.signals import changed
from fleet.models import Quote


@receiver(changed, sender=Installation)
def keep_currency_of_quotes(instance: Installation, **_: Any) -> None:
    if quote := Quote.objects.exclude(currency=instance.currency).first():
        raise ValidationError({"currency": f"There are quotes in {quote.currency}, so it cannot change."})
