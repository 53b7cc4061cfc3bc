"""The charges that a provider should bill for one rental."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Self

from django.db.models import TextChoices

from core.money import ZERO, to_fine
from core.slots import HOUR, Instant
from fleet.models import Quote, Unit
from fleet.models.quotes import SECONDS_IN
from fleet.tariff import Tariff

MONTH = SECONDS_IN[Unit.MONTH]
SMALL_VOLUME_GB = 1000


class ChargeKind(TextChoices):
    GPU = "gpu", "GPU time"
    COVER = "cover", "Covered by a commitment"
    CONTAINER_DISK = "container_disk", "Container disk"
    VOLUME_DISK = "volume_disk", "Volume disk, running"
    STOPPED_VOLUME = "stopped_volume", "Volume disk, stopped"
    NETWORK_VOLUME = "network_volume", "Network volume"
    TRANSFER = "transfer", "Data transfer"


GPU_KINDS = (ChargeKind.GPU, ChargeKind.COVER)
DISK_KINDS = tuple(kind for kind in ChargeKind if kind not in (*GPU_KINDS, ChargeKind.TRANSFER))


@dataclass(frozen=True, slots=True)
class Charge:
    """In the quote's currency. `exchange_rate` is the one that was frozen with it."""

    kind: ChargeKind
    start: Instant
    end: Instant
    quantity: Decimal
    rate: Decimal
    currency: str
    exchange_rate: Decimal = Decimal(1)

    @property
    def unit(self) -> str:
        if self.kind in GPU_KINDS:
            return "GPU hours"
        return "GB months" if self.kind in DISK_KINDS else "GB"

    @property
    def amount(self) -> Decimal:
        return to_fine(self.quantity * self.rate)

    @property
    def own_amount(self) -> Decimal:
        return to_fine(self.quantity * self.rate * self.exchange_rate)

    def within(self, start: Instant, end: Instant) -> Self | None:
        """Prorate the charge to a period. One without a duration belongs to the period that contains it."""
        if start <= self.start < end and self.end <= end:
            return self
        since, until = max(start, self.start), min(end, self.end)
        if since >= until:
            return None
        quantity = self.quantity * (until - since) / (self.end - self.start)
        return replace(self, start=since, end=until, quantity=quantity)


@dataclass(frozen=True)
class RentalUsage:
    """What one rental used. Sizes are in GB, for all its machines together."""

    tariff: Tariff
    num_gpus: int
    start: Instant
    end: Instant
    resumes_at: Instant | None = None  # Until then its pods are stopped, and keep their volumes.
    container_disk: int = 0
    volume_disk: int = 0
    network_volume: int = 0
    copied: Decimal = ZERO
    copy_cost: Decimal = ZERO  # at the site's price, which counts if the quote has none


def charges_for(
    usage: RentalUsage, quotes: Mapping[int, Quote], prepaid_rates: Mapping[int, Decimal], own_currency: str
) -> list[Charge]:
    """List the charges, without the spot surcharge. `prepaid_rates` is by quote, in the own currency."""
    if usage.end <= usage.start:
        return []
    charges = []
    billed_until = usage.tariff.billed_until(usage.start, usage.end)
    for offer, start, end in usage.tariff.stretches(usage.start, billed_until):
        quote = quotes[offer.quote_id]
        hours = Decimal(offer.billed_gpus(usage.num_gpus) * (end - start)) / HOUR
        gpu_time = partial(Charge, ChargeKind.GPU, start, end, hours)
        if offer.is_prepaid:
            charge = gpu_time(prepaid_rates.get(quote.pk, ZERO), own_currency)
            charges += [charge, replace(charge, kind=ChargeKind.COVER, rate=-charge.rate)]
        elif quote.commitment_id:  # Past its end, at its own rate.
            charges.append(gpu_time(offer.price_per_gpu_hour, own_currency))
        elif offer.is_forecast:
            forecast = to_fine(offer.price_per_gpu_hour / offer.exchange_rate)
            charges.append(gpu_time(forecast, quote.currency, offer.exchange_rate))
        else:
            charges.append(gpu_time(quote.price_per_gpu_hour, quote.currency, offer.exchange_rate))
    first = usage.tariff.offers[0]
    quote = quotes[first.quote_id]
    for kind, size, start, end, rate in _disks(usage, quote):
        if size > 0 and start < end and rate:
            gb_months = Decimal(size * (end - start)) / MONTH
            charges.append(Charge(kind, start, end, gb_months, rate, quote.currency, first.exchange_rate))
    copying = (ChargeKind.TRANSFER, usage.start, usage.start, usage.copied)
    if usage.copied and quote.transfer_per_gb:
        charges.append(Charge(*copying, quote.transfer_per_gb, quote.currency, first.exchange_rate))
    elif usage.copied and usage.copy_cost and quote.transfer_per_gb is None:
        charges.append(Charge(*copying, usage.copy_cost / usage.copied, own_currency))
    return charges


def _disks(
    usage: RentalUsage, quote: Quote
) -> Iterator[tuple[ChargeKind, int, Instant, Instant, Decimal | None]]:
    kept_until = max(usage.end, usage.resumes_at or 0)
    running, stopped = quote.storage_per_gb_month, quote.stopped_storage_per_gb_month
    yield ChargeKind.CONTAINER_DISK, usage.container_disk, usage.start, usage.end, running
    yield ChargeKind.VOLUME_DISK, usage.volume_disk, usage.start, usage.end, running
    stopped = running if stopped is None else stopped
    yield ChargeKind.STOPPED_VOLUME, usage.volume_disk, usage.end, kept_until, stopped
    # Billed by the hour. The last of a job's runs rounds up.
    whole_hours = math.ceil((usage.end - usage.start) / HOUR)
    until = kept_until if usage.resumes_at else usage.start + whole_hours * HOUR
    small_rate, large_rate = quote.network_storage_per_gb_month, quote.large_network_storage_per_gb_month
    small = usage.network_volume if large_rate is None else min(usage.network_volume, SMALL_VOLUME_GB)
    yield ChargeKind.NETWORK_VOLUME, small, usage.start, until, small_rate
    yield ChargeKind.NETWORK_VOLUME, usage.network_volume - small, usage.start, until, large_rate
