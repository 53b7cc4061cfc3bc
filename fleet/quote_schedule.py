"""From quotes to the price that holds at each time."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, tzinfo
from decimal import Decimal
from itertools import pairwise
from typing import Any

from django.db.models import Q, QuerySet

from core.prepared import prepared
from core.slots import DAY, FOREVER, HOUR, SLOT, Instant, instant, round_up, slot_of
from core.weekly_windows import openings
from fleet.currencies import Conversion, Converter
from fleet.models import Quote
from fleet.models.quotes import POOL_KEY
from fleet.tariff import Offer

# Weekly hours and forecasts are expanded this far. Beyond that, the all-week price applies.
DETAIL_DAYS = 15
FIRST_MONDAY = 4 * DAY
# Quotes are read as rows: a catalog has thousands, and model instances are several times slower.
COLUMNS = (
    *("pk", *POOL_KEY, "price_per_gpu_hour", "currency", "surcharge_percent", "max_gpus", "commitment_id"),
    *("min_billed_seconds", "billing_step_seconds", "valid_from", "valid_until", "weekly", "forecast"),
    "interconnect",
)


def ends_after(field: str, when: datetime) -> Q:
    return Q((f"{field}__isnull", True)) | Q((f"{field}__gt", when))


def plannable_quotes() -> QuerySet[Quote]:
    return prepared(Quote).filter(
        not_planned="", site__is_allowed=True, site__provider__is_allowed=True, gpu_type__speed__isnull=False
    )


def by_pool_key(quotes: QuerySet[Quote], since: datetime, *more: str) -> dict[tuple[Any, ...], list[Any]]:
    """Group the quotes that have not ended by `since` by their pool, newest first."""
    grouped = defaultdict(list)
    for quote in quotes.filter(ends_after("valid_until", since)).values_list(*COLUMNS, *more, named=True):
        grouped[quote[1 : 1 + len(POOL_KEY)]].append(quote)
    return grouped


def hour_of_week(at: Instant) -> int:
    return (at - FIRST_MONDAY) // HOUR % 168


def offers_of(
    newest_first: Sequence[Any], converter: Converter, zone: tzinfo, since: Instant, now: Instant
) -> tuple[Offer, ...]:
    """Return one product's offers from `since` on, in order. A missing exchange rate leaves a gap."""
    detail = (max(since, now - 2 * DETAIL_DAYS * DAY) // DAY * DAY, (now // DAY + DETAIL_DAYS) * DAY)
    layers = []
    for rank, quote in enumerate(sorted(newest_first, key=lambda quote: not quote.weekly)):
        conversion = converter.conversion(quote.currency if quote.price_per_gpu_hour else converter.currency)
        layers += [(rank, bool(conversion), offer) for offer in _expand(quote, conversion, zone, detail)]
        if not quote.weekly and quote.valid_until is None and instant(quote.valid_from) <= since - SLOT:
            break  # It hides all older quotes.
    if len(layers) == 1:
        _, has_price, offer = layers[0]
        return (offer,) if has_price else ()
    return _flatten(layers)


def _expand(
    quote: Any, conversion: Conversion | None, zone: tzinfo, detail: tuple[Instant, Instant]
) -> list[Offer]:
    """Turn a quote into offers: one for each weekly opening or forecast hour, or else one in all."""
    conversion = conversion or Conversion(Decimal(1))
    whole = Offer(
        quote_id=quote.pk,
        start=round_up(instant(quote.valid_from)),
        end=slot_of(instant(quote.valid_until)) * SLOT if quote.valid_until else FOREVER,
        price_per_gpu_hour=conversion.of(quote.price_per_gpu_hour),
        surcharge=quote.surcharge_percent / 100,
        instance_gpus=quote.instance_gpus,
        max_gpus=quote.max_gpus,
        min_billed_seconds=quote.min_billed_seconds,
        billing_step_seconds=quote.billing_step_seconds,
        exchange_rate=conversion.factor,
        conversion=conversion.note,
        is_forecast=quote.forecast is not None,
        is_prepaid=quote.commitment_id is not None,
    )
    if quote.weekly:
        spans = [(*span, whole.price_per_gpu_hour) for span in openings(quote.weekly, zone, *detail)]
    elif quote.forecast:
        prices = [conversion.of(Decimal(price)) for price in quote.forecast]
        mean = round(sum(prices, Decimal(0)) / len(prices), 6)
        spans = [(at, at + HOUR, prices[hour_of_week(at)]) for at in range(*detail, HOUR)]
        spans += [(0, detail[0], mean), (detail[1], FOREVER, mean)]
    else:
        return [whole] if whole.start < whole.end else []
    clipped = ((max(start, whole.start), min(end, whole.end), price) for start, end, price in spans)
    return [
        replace(whole, start=start, end=end, price_per_gpu_hour=price)
        for start, end, price in clipped
        if start < end
    ]


def _flatten(layers: list[tuple[int, bool, Offer]]) -> tuple[Offer, ...]:
    """Keep the offer of the lowest rank at each time. A layer is (rank, whether it has a price, offer)."""
    ahead = sorted(layers, key=lambda layer: -layer[2].start)
    begun: list[tuple[int, int, bool, Offer]] = []
    offers: list[Offer] = []
    for start, end in pairwise(sorted({edge for _, _, offer in layers for edge in (offer.start, offer.end)})):
        while ahead and ahead[-1][2].start <= start:
            rank, has_price, offer = ahead.pop()
            heapq.heappush(begun, (rank, len(ahead), has_price, offer))
        while begun and begun[0][3].end <= start:
            heapq.heappop(begun)
        if not (begun and begun[0][2]):
            continue
        offer = begun[0][3]
        last = offers[-1] if offers and offers[-1].end == start else None
        if last and (last.quote_id, last.price_per_gpu_hour) == (offer.quote_id, offer.price_per_gpu_hour):
            offers[-1] = replace(last, end=end)
        elif (offer.start, offer.end) == (start, end):
            offers.append(offer)
        else:
            offers.append(replace(offer, start=start, end=end))
    return tuple(offers)
