from collections.abc import Iterable
from datetime import datetime

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from core.errors import Conflict
from core.models import Installation, User
from core.money import ZERO
from core.services import changes
from fleet.models import FleetDefaults, Pool, Purchase, Quote
from fleet.services.hardware import pool_save, refuse_edits

FROZEN_ONCE_USED = [
    "site",
    "gpu_type",
    "purchase",
    "price_per_gpu_hour",
    "currency",
    "surcharge_percent",
    "instance_gpus",
    "max_gpus",
    "valid_from",
]


@transaction.atomic
def quote_save(quote: Quote, *, by: User | None, now: datetime | None = None) -> Quote:
    now = now or timezone.now()
    currency = Installation.load().currency
    quote.currency = quote.currency or currency
    if quote.currency != currency:
        raise ValidationError({"currency": f"Plans are made in {currency}, so give the price in {currency}."})
    quote.valid_from = quote.valid_from or now
    if quote.surcharge_percent is None:
        is_spot = quote.purchase == Purchase.SPOT
        quote.surcharge_percent = FleetDefaults.load().spot_surcharge_percent if is_spot else ZERO
    quote.is_used = Quote.objects.filter(pk=quote.pk, is_used=True).exists()
    if quote.is_used:
        refuse_edits(quote, FROZEN_ONCE_USED, "A run has used this quote: add a new one instead.")
    changes.save(quote, by=by, now=now)
    key = {"site": quote.site, "gpu_type": quote.gpu_type, "purchase": quote.purchase}
    if not Pool.objects.filter(**key, retired_at=None).exists():
        pool_save(Pool(**key), by=by, now=now)
    _drop_unquoted_pools()
    return quote


@transaction.atomic
def quote_withdraw(quote: Quote, *, by: User | None, now: datetime | None = None) -> None:
    """Delete it, or end it now when a run has used it."""
    now = now or timezone.now()
    quote.refresh_from_db()
    if not quote.is_used:
        changes.delete(quote, by=by, now=now)
        _drop_unquoted_pools()
    elif quote.valid_until and quote.valid_until <= now:
        raise Conflict("This quote has ended, and stays on record because a run used it.", code="in_use")
    else:
        before = changes.values_of(quote)
        quote.valid_until = max(now, quote.valid_from)
        quote.save(update_fields=["valid_until"])
        changes.announce(quote, by=by, now=now, fields=changes.record(quote, "ended", by=by, before=before))


def quotes_mark_used(quote_ids: Iterable[int]) -> None:
    Quote.objects.filter(pk__in=list(quote_ids), is_used=False).update(is_used=True)


def _drop_unquoted_pools() -> None:
    # A used quote is never deleted, so no run is in these pools.
    quoted = set(Quote.objects.values_list("site", "gpu_type", "purchase"))
    for pool in Pool.objects.exclude(purchase=Purchase.OWN):
        if (pool.site_id, pool.gpu_type_id, pool.purchase) not in quoted:
            pool.delete()
