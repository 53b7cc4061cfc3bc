"""Quotes, the rented pools that follow from them, and commitments."""

from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from core.errors import Conflict
from core.models import Installation, User
from core.money import ZERO
from core.services import audit
from core.slots import HOUR, SLOT, instant, slot_of, to_datetime
from core.weekly_windows import tidy_week
from fleet.currencies import Converter
from fleet.models import Commitment, FleetDefaults, Pool, Purchase, Quote, Unit
from fleet.models.quotes import POOL_KEY, RATES_PER_GB
from fleet.quote_schedule import plannable_quotes
from fleet.selectors import usable_sites
from fleet.services.hardware import refuse_edits

TERMS = [
    *("site", "gpu_type", "purchase", "product", "instance_gpus", "rate", "currency", "unit", "per_instance"),
    *("surcharge_percent", "max_gpus", "min_billed_seconds", "billing_step_seconds", "weekly", "valid_from"),
    *RATES_PER_GB,
]


def complete_quote(quote: Quote, *, now: datetime, currency: str, surcharge_percent: Decimal) -> None:
    """Fill in the defaults, check each field but the relations, and derive the price."""
    quote.currency = quote.currency.upper() or currency
    quote.is_undated |= quote.valid_from is None
    quote.valid_from = quote.valid_from or now.replace(microsecond=0)
    quote.observed_at = quote.observed_at or now
    if quote.surcharge_percent is None:
        quote.surcharge_percent = surcharge_percent if quote.purchase == Purchase.SPOT else ZERO
    quote.clean_fields(exclude=["site", "gpu_type", "commitment", "price_per_gpu_hour"])
    quote.clean()
    quote.weekly = tidy_week(quote.weekly) if quote.weekly else ""
    quote.derive_price()


@transaction.atomic
def quote_save(
    quote: Quote, *, by: User | None, now: datetime | None = None, price: Decimal | None = None
) -> Quote:
    """Save the quote and update the rented pools. `price` sets the rate for one GPU and one hour."""
    now = now or timezone.now()
    if quote.commitment_id:
        raise Conflict("This quote stands for a commitment. Edit the commitment instead.", code="commitment")
    if price is not None:
        quote.rate, quote.unit, quote.per_instance = price, Unit.HOUR, False
    quote.observed_at = now
    surcharge = FleetDefaults.load().spot_surcharge_percent
    complete_quote(quote, now=now, currency=Installation.load().currency, surcharge_percent=surcharge)
    quote.is_used = Quote.objects.filter(pk=quote.pk, is_used=True).exists()
    if quote.is_used:
        refuse_edits(quote, TERMS, "A run has used this quote: add a new one instead.")
    elif quote.forecast:
        refuse_edits(quote, ["rate", "unit", "per_instance"], "This is a forecast: add a quote instead.")
    stored = Quote.objects.filter(pk=quote.pk).first()
    audit.save(quote, by=by, now=now)
    if stored:
        _rename_pool(stored, quote.product)
    sync_rented_pools()
    return quote


@transaction.atomic
def quote_withdraw(quote: Quote, *, by: User | None, now: datetime | None = None) -> None:
    """Delete it, or end it now when a run has used it."""
    now = now or timezone.now()
    quote.refresh_from_db()
    check_quote_can_go(quote, now=now)
    if not quote.is_used:
        audit.delete(quote, by=by, now=now)
        sync_rented_pools()
    else:
        before = audit.values_of(quote)
        quote.valid_until = max(now, quote.valid_from)
        quote.save(update_fields=["valid_until"])
        audit.announce(quote, by=by, now=now, fields=audit.record(quote, "ended", by=by, before=before))


def check_quote_can_go(quote: Quote, *, now: datetime) -> None:
    if quote.commitment_id:
        raise Conflict(
            "This quote stands for a commitment. Delete the commitment instead.", code="commitment"
        )
    if quote.is_used and quote.valid_until_or_never <= now:
        raise Conflict("This quote has ended, and stays on record because a run used it.", code="in_use")


@transaction.atomic
def quote_refresh(quote: Quote, usd_per_gpu_hour: Decimal, source: str, *, now: datetime) -> Quote:
    """Return the quote if the provider's price is unchanged, or else a new one from this slot on."""
    conversion = Converter(quote.currency, now.date()).conversion("USD")
    if conversion is None:
        raise Conflict(f"There is no exchange rate from USD to {quote.currency}.", code="no_rate")
    price = round(conversion.of(usd_per_gpu_hour), 9)
    if not quote.forecast and round(quote.price_per_gpu_hour, 6) == round(price, 6):
        Quote.objects.filter(pk=quote.pk).update(observed_at=now)
        return quote
    start = slot_of(instant(now)) * SLOT
    terms = {name: getattr(quote, name) for name in (*TERMS, "valid_until", "not_planned", "commitment")}
    terms["interconnect"] = quote.interconnect
    fresh = Quote(**terms | {"valid_from": to_datetime(start)}, source=source)
    if quote.forecast:  # For later hours it says more than the price of this moment.
        fresh.valid_until = min(to_datetime(start + HOUR + SLOT), quote.valid_until_or_never)
    return quote_save(fresh, by=None, now=now, price=price)


def quotes_mark_used(quote_ids: Iterable[int]) -> None:
    Quote.objects.filter(pk__in=list(quote_ids), is_used=False).update(is_used=True)


@transaction.atomic
def commitment_save(commitment: Commitment, *, by: User | None, now: datetime | None = None) -> Commitment:
    now = now or timezone.now()
    quote = Quote.objects.filter(commitment=commitment.pk or 0).first()
    commitment.full_clean()
    if not (quote or usable_sites().filter(pk=commitment.site_id).exists()):
        raise ValidationError(
            {"site": "This region is not allowed, so no plan would use it. Allow it first."}
        )
    if commitment.gpu_type.speed is None:
        raise ValidationError(
            {"gpu_type": "This type has no speed, so no plan would use it. Give it one first."}
        )
    if quote and quote.is_used:
        fixed = ["site", "gpu_type", "num_gpus", "instance_gpus", "starts_at", "ends_at"]
        fixed += ["total_price", "currency"]
        refuse_edits(commitment, fixed, "A run has used this commitment.")
    audit.save(commitment, by=by, now=now)
    if not (quote and quote.is_used):
        if quote:
            _rename_pool(quote, commitment.name)
        quote = Quote(
            pk=quote.pk if quote else None,  # Plans refer to it.
            commitment=commitment,
            site=commitment.site,
            gpu_type=commitment.gpu_type,
            product=commitment.name,
            instance_gpus=commitment.instance_gpus,
            interconnect=True,  # Reserved GPUs are bought as a cluster.
            rate=ZERO,
            max_gpus=commitment.num_gpus,
            valid_from=commitment.starts_at,
            valid_until=commitment.ends_at,
            source=commitment.get_kind_display(),
        )
        complete_quote(quote, now=now, currency=commitment.currency, surcharge_percent=ZERO)
        quote.save()
        sync_rented_pools()
    return commitment


@transaction.atomic
def commitment_delete(commitment: Commitment, *, by: User | None, now: datetime | None = None) -> None:
    check_commitment_can_go(commitment)
    audit.delete(commitment, by=by, now=now)
    sync_rented_pools()


def check_commitment_can_go(commitment: Commitment) -> None:
    if Quote.objects.filter(commitment=commitment, is_used=True).exists():
        raise Conflict(
            "A run has used this commitment. It has no refund, so it stays until it ends.", code="in_use"
        )


def _rename_pool(quote: Quote, product: str) -> None:
    """Rename the quote's pool with it, so that the pool keeps its back end and settings."""
    key = quote.pool_lookup
    has_others = Quote.objects.filter(**key).exclude(pk=quote.pk).exists()
    if not (has_others or Pool.objects.filter(**key | {"product": product}).exists()):
        Pool.objects.filter(**key).update(product=product)


def sync_rented_pools() -> None:
    """Create a pool for each product that may be planned on, and delete pools without quotes."""
    rented = Pool.objects.exclude(purchase=Purchase.OWN).values_list("pk", *POOL_KEY)
    pools = {row[1:]: row[0] for row in rented}
    quoted = set(Quote.objects.order_by().values_list(*POOL_KEY).distinct())
    # A used quote is never deleted, so no run is in these pools.
    Pool.objects.filter(pk__in=[pk for key, pk in pools.items() if key not in quoted]).delete()
    plannable = plannable_quotes().order_by("site", "gpu_type", "purchase")
    taken = set(Pool.objects.values_list("slug", flat=True))
    new = []
    for *key, site, gpu_type in plannable.values_list(*POOL_KEY, "site__slug", "gpu_type__name").distinct():
        if tuple(key) not in pools:
            pool = Pool(**dict(zip(POOL_KEY, key, strict=True)))
            size = f"{pool.instance_gpus}x" if pool.instance_gpus > 1 else ""
            pool.slug = audit.free_slug(f"{site} {size}{gpu_type} {pool.purchase.replace('_', '-')}", taken)
            new.append(pool)
    Pool.objects.bulk_create(new)
