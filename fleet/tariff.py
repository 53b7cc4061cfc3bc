"""What renting costs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from typing import Any, Self

from core.money import ZERO
from core.slots import FOREVER, HOUR, Instant

DECIMALS = ("price_per_gpu_hour", "surcharge", "exchange_rate")


@dataclass(frozen=True)
class Offer:
    """A quote, over a stretch of whole slots in which it holds."""

    quote_id: int
    start: Instant
    end: Instant
    price_per_gpu_hour: Decimal
    surcharge: Decimal  # a share: 0.15
    instance_gpus: int
    max_gpus: int | None
    min_billed_seconds: int = 0
    billing_step_seconds: int = 1
    exchange_rate: Decimal = Decimal(1)  # what one unit of the quote's currency was worth
    conversion: str = ""  # the exchange rate and its date, if the quote is in another currency
    is_forecast: bool = False
    is_prepaid: bool = False

    @property
    def price_with_surcharge(self) -> Decimal:
        return self.price_per_gpu_hour * (1 + self.surcharge)

    def billed_gpus(self, num_gpus: int) -> int:
        return -(-num_gpus // self.instance_gpus) * self.instance_gpus


@dataclass(frozen=True)
class Tariff:
    """The prices for one run, frozen when it starts. Each holds until the next, and the last for good."""

    offers: tuple[Offer, ...]

    @classmethod
    def covering(cls, offers: Sequence[Offer], start: Instant, end: Instant) -> Self | None:
        """Freeze the offers between `start` and `end`. None if nothing is on offer at `start`."""
        touched = tuple(offer for offer in offers if offer.start < end and offer.end > start)
        return cls(touched) if touched and touched[0].start <= start else None

    def stretches(self, start: Instant, end: Instant) -> Iterator[tuple[Offer, Instant, Instant]]:
        """The time from `start` to `end`, cut where the price changes."""
        changes = [-FOREVER, *(offer.start for offer in self.offers[1:]), FOREVER]
        for offer, since, until in zip(self.offers, changes, changes[1:], strict=False):
            if max(start, since) < min(end, until):
                yield offer, max(start, since), min(end, until)

    def cost(self, num_gpus: int, start: Instant, end: Instant) -> Decimal:
        """Return the unrounded cost of whole instances, with the spot surcharge."""
        total = ZERO
        for offer, since, until in self.stretches(start, end):
            total += offer.price_with_surcharge * offer.billed_gpus(num_gpus) * (until - since)
        return total / HOUR

    def lasts_until(self, end: Instant) -> bool:
        has_no_gaps = all(one.end == other.start for one, other in pairwise(self.offers))
        return has_no_gaps and self.offers[-1].end >= end

    @property
    def has_price_rise(self) -> bool:
        return any(offer.price_per_gpu_hour > self.offers[0].price_per_gpu_hour for offer in self.offers)

    def extended(self, offers: Sequence[Offer], end: Instant) -> Self:
        """Append the present offers, for a run that outlasts its frozen prices."""
        since = self.offers[-1].end
        later = (offer for offer in offers if offer.end > since < end and offer.start < end)
        return type(self)((*self.offers, *(replace(each, start=max(each.start, since)) for each in later)))

    def billed_until(self, start: Instant, end: Instant) -> Instant:
        """Apply the provider's minimum time and rounding. A run that never began pays nothing."""
        first = self.offers[0]
        steps = -(-max(end - start, first.min_billed_seconds) // first.billing_step_seconds)
        return start + steps * first.billing_step_seconds if start < end else start

    def top_up(self, num_gpus: int, start: Instant, end: Instant) -> Decimal:
        """Return the cost that the provider's minimum time and rounding add."""
        until = self.billed_until(start, end)
        return self.cost(num_gpus, end, until) if start < end < until else ZERO

    def to_json(self) -> list[dict[str, Any]]:
        return [vars(offer) | {name: str(getattr(offer, name)) for name in DECIMALS} for offer in self.offers]

    @classmethod
    def from_json(cls, rows: list[dict[str, Any]] | None) -> Self | None:
        if not rows:
            return None
        exact: list[dict[str, Any]] = [row | {name: Decimal(row[name]) for name in DECIMALS} for row in rows]
        return cls(tuple(Offer(**row) for row in exact))
