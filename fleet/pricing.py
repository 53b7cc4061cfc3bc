"""What renting costs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from typing import Any, Self

from core.money import ZERO
from core.slots import FOREVER, HOUR, Instant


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
    conversion: str = ""  # the exchange rate and its date, if the quote is in another currency
    is_forecast: bool = False
    is_prepaid: bool = False


@dataclass(frozen=True)
class Tariff:
    """The prices for one run, frozen when it starts. Each holds until the next, and the last for good."""

    offers: tuple[Offer, ...]

    @classmethod
    def covering(cls, offers: Sequence[Offer], start: Instant, end: Instant) -> Self | None:
        """None when nothing is on offer at `start`."""
        touched = tuple(offer for offer in offers if offer.start < end and offer.end > start)
        return cls(touched) if touched and touched[0].start <= start else None

    def cost(self, num_gpus: int, start: Instant, end: Instant) -> Decimal:
        """Whole instances, with the spot surcharge, unrounded."""
        changes = [-FOREVER, *(offer.start for offer in self.offers[1:]), FOREVER]
        total = ZERO
        for offer, since, until in zip(self.offers, changes, changes[1:], strict=False):
            billed_gpus = -(-num_gpus // offer.instance_gpus) * offer.instance_gpus
            seconds = max(0, min(end, until) - max(start, since))
            total += offer.price_per_gpu_hour * (1 + offer.surcharge) * billed_gpus * seconds
        return total / HOUR

    def lasts_until(self, end: Instant) -> bool:
        return self.offers[-1].end >= end and all(
            one.end == other.start for one, other in pairwise(self.offers)
        )

    @property
    def gets_dearer(self) -> bool:
        return any(offer.price_per_gpu_hour > self.offers[0].price_per_gpu_hour for offer in self.offers)

    def extended(self, offers: Sequence[Offer], end: Instant) -> Self:
        """For a run that outlasts what was frozen: from there on, the prices that are known now."""
        since = self.offers[-1].end
        later = (
            replace(offer, start=max(offer.start, since))
            for offer in offers
            if offer.end > since < end and offer.start < end
        )
        return type(self)((*self.offers, *later))

    def top_up(self, num_gpus: int, start: Instant, end: Instant) -> Decimal:
        """What a run shorter than the provider's minimum pays on top. One that never began pays nothing."""
        billed_until = start + self.offers[0].min_billed_seconds
        return self.cost(num_gpus, end, billed_until) if start < end < billed_until else ZERO

    def to_json(self) -> list[dict[str, Any]]:
        return [
            vars(offer)
            | {"price_per_gpu_hour": str(offer.price_per_gpu_hour), "surcharge": str(offer.surcharge)}
            for offer in self.offers
        ]

    @classmethod
    def from_json(cls, rows: list[dict[str, Any]] | None) -> Self | None:
        if not rows:
            return None
        offers = (Offer(**row) for row in rows)
        return cls(
            tuple(
                replace(o, price_per_gpu_hour=Decimal(o.price_per_gpu_hour), surcharge=Decimal(o.surcharge))
                for o in offers
            )
        )
