"""What a fleet costs whether or not it is used. A comparison that leaves this out always favours buying."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from core.money import ZERO, format_rate, to_cents, total
from core.slots import HOUR, Instant, instant, to_datetime
from core.text import listing
from fleet.currencies import Converter
from fleet.models import Commitment
from fleet.snapshot import PoolSnapshot
from planner.models import IdleCost

# For an hour of an own GPU, written off and with power and space, where nobody has entered its cost.
ASSUMED_OWN_PRICE = Decimal("1.10")


@dataclass(frozen=True)
class FixedCost:
    """`notes` say what is assumed or missing in the amount."""

    amount: Decimal = ZERO
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class OwnPrices:
    """For an hour of an own GPU. `entered` is by the name of its type."""

    entered: Mapping[str, Decimal] = field(default_factory=dict)
    assumed: Decimal = ASSUMED_OWN_PRICE

    def of(self, gpu_type: str) -> Decimal:
        return self.entered.get(gpu_type, self.assumed)


def entered_own_prices() -> dict[str, Decimal]:
    return {cost.gpu_type.name: cost.hourly for cost in IdleCost.objects.select_related("gpu_type")}


def owning_cost(
    pools: Iterable[PoolSnapshot], prices: OwnPrices, start: Instant, end: Instant, currency: str
) -> FixedCost:
    """Racks are paid for until they are retired, also while they are down."""
    amount, unpriced = ZERO, set()
    for pool in pools:
        gpu_seconds = sum(
            rack.num_gpus * max(0, min(end, rack.retired) - max(start, rack.added)) for rack in pool.racks
        )
        amount += prices.of(pool.gpu_type) * gpu_seconds / HOUR
        if gpu_seconds and pool.gpu_type not in prices.entered:
            unpriced.add(pool.gpu_type)
    note = (
        f"No idle cost is entered for {listing(sorted(unpriced))}, so owning one of those GPUs "
        f"is taken to cost {format_rate(prices.assumed, currency)} an hour."
    )
    return FixedCost(to_cents(amount), (note,) if unpriced else ())


def committed_cost(
    start: Instant, end: Instant, currency: str, new_rates: Mapping[int, Decimal] | None = None
) -> FixedCost:
    """Each commitment's price, spread over its term. `new_rates` are for a GPU hour, by commitment."""
    amounts, notes = [], []
    for each in Commitment.objects.filter(starts_at__lt=to_datetime(end), ends_at__gt=to_datetime(start)):
        since, until = instant(each.starts_at), instant(each.ends_at)
        seconds = min(end, until) - max(start, since)
        if new_rates and each.pk in new_rates:
            amounts.append(new_rates[each.pk] * each.num_gpus * seconds / HOUR)
        elif conversion := Converter(currency, each.starts_at.date()).conversion(each.currency):
            amounts.append(conversion.of(each.total_price * seconds / (until - since)))
        else:
            notes.append(f"The cost leaves out the commitment {each}: {each.currency} has no exchange rate.")
    return FixedCost(to_cents(total(amounts)), tuple(notes))
