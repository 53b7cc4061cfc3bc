"""Asks providers for their prices."""

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta
from decimal import Decimal

from core.errors import Conflict
from core.models import Installation
from core.slots import FOREVER, instant
from fleet.backends.errors import BackendError, NoCapacity
from fleet.currencies import Converter
from fleet.dominated_pools import PoolFilter
from fleet.models import Backend, Pool, Quote
from fleet.selectors import load_fleet
from fleet.services.backends import connect
from fleet.services.quotes import quote_refresh
from fleet.tariff import Offer
from planner.dispatch.orders import product_of
from planner.models import LaunchRules

logger = logging.getLogger(__name__)
REFRESH_AFTER = timedelta(hours=1)


def usd_rate_at(now: datetime) -> Decimal:
    currency = Installation.load().currency
    if conversion := Converter(currency, now.date()).conversion("USD"):
        return conversion.factor
    raise Conflict(f"There is no exchange rate from USD to {currency}. Upload one.", code="no_rate")


def offer_at(pool: Pool, now: datetime) -> Offer | None:
    snapshot = load_fleet(now, now, PoolFilter(pools=frozenset([pool.pk]))).pools.get(pool.pk)
    offers = snapshot.offers if snapshot else ()
    return next((each for each in offers if each.start <= instant(now) < each.end), None)


def store_price(offer: Offer, usd_per_gpu_hour: Decimal, backend: Backend, now: datetime) -> Offer:
    """Stores the price as a quote, for later plans. Returns an offer at that price for a whole run."""
    old = Quote.objects.get(pk=offer.quote_id)
    quote = quote_refresh(old, usd_per_gpu_hour, f"Asked of {backend}", now=now)
    price = round(usd_per_gpu_hour * usd_rate_at(now), 9)
    return replace(offer, quote_id=quote.pk, end=FOREVER, price_per_gpu_hour=price, is_forecast=False)


def refresh_all(clock: Callable[[], datetime]) -> None:
    for backend in Backend.objects.exclude(priced_at__gt=clock() - REFRESH_AFTER):
        if backend.rules.spends_money:
            try:
                refresh(backend, clock)
            except Conflict as error:
                logger.warning("Could not refresh the prices of %s: %s", backend, error)


def refresh(backend: Backend, clock: Callable[[], datetime]) -> int:
    """Returns the number of pools that have a fresh price. Raises Conflict."""
    Backend.objects.filter(pk=backend.pk).update(priced_at=clock())
    client = connect(backend, LaunchRules.load().installation_id)
    fresh = 0
    for pool in backend.pools.select_related("site", "gpu_type"):
        offer = offer_at(pool, clock())
        product, _ = product_of(pool, backend, 1)
        try:
            if offer and not offer.is_prepaid and (usd := client.price(product)) is not None:
                store_price(offer, usd / product.gpus, backend, clock())
                fresh += 1
        except NoCapacity:
            continue
        except BackendError as error:
            raise Conflict(str(error), code="no_price") from None
    return fresh
