"""The internal rates of own GPUs, over time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from billing.models import ClosedMonth, FormerRate, InternalRate
from core.slots import Instant, instant


@dataclass(frozen=True)
class Rates:
    """By GPU type id. `former` has each earlier rate after the time at which it ended, in order."""

    latest: Mapping[int, Decimal]
    former: Mapping[int, Sequence[tuple[Instant, Decimal]]] = field(default_factory=dict)

    def during(self, type_id: int, start: Instant, end: Instant) -> Iterator[tuple[Decimal | None, int]]:
        """Each rate that held from `start` to `end`, with its seconds. None: the type had no rate."""
        for ended, rate in self.former.get(type_id, ()):
            if (until := min(ended, end)) > start:
                yield rate, until - start
                start = until
        if start < end:
            yield self.latest.get(type_id), end - start


def internal_rates() -> dict[int, Decimal]:
    return dict(InternalRate.objects.values_list("gpu_type", "rate"))


def rates_over_time(closed: ClosedMonth | None = None) -> Rates:
    """The rates as they are known now, or as they were when that month was closed."""
    rows = FormerRate.objects.order_by("ended_at", "pk")
    former = defaultdict(list)
    for each in rows.filter(ended_at__lte=closed.closed_at) if closed else rows:
        former[each.gpu_type_id].append((instant(each.ended_at), each.rate))
    if closed is None:
        return Rates(internal_rates(), former)
    return Rates({int(pk): Decimal(rate) for pk, rate in closed.internal_rates.items()}, former)
