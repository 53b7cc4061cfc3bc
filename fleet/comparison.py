"""The price page: every product side by side in the installation's currency, and its price over time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import plotly.graph_objects as go
from django.db.models import QuerySet

from core.charts import PALETTE, SYMBOLS, Chart, as_text, cell, figure, now_line
from core.models import Installation
from core.slots import DAY, Instant, instant, round_up
from fleet.currencies import Converter
from fleet.dominated_pools import PoolFilter
from fleet.models import FleetDefaults, GpuType, Pool, Purchase, Quote, Site, SpotHistory
from fleet.models.quotes import POOL_KEY
from fleet.quote_schedule import by_pool_key, offers_of
from fleet.selectors import load_fleet

DAYS_BACK, DAYS_AHEAD = 30, 7
MAX_POINTS = 2000
Steps = list[tuple[str, float | None]]  # local time, and price per GPU hour


@dataclass(frozen=True)
class PriceRow:
    """One product. `price` applies next and `lowest` is the coming week's; both are converted."""

    quote_id: int
    pool_key: tuple[Any, ...]
    name: str
    site: str
    gpu_type: str
    purchase: str
    product: str
    instance_gpus: int
    price: Decimal | None
    lowest: Decimal | None
    per_work: Decimal | None
    as_quoted: tuple[Decimal, str]
    conversion: str
    observed_at: datetime
    is_stale: bool
    is_forecast: bool
    is_planned: bool
    dominated_by: str
    blocker: str


def price_rows(quotes: QuerySet[Quote], now: datetime) -> list[PriceRow]:
    """List the products on offer: the eligible ones first, and then by the price of work."""
    installation, at = Installation.load(), round_up(instant(now))
    converter = Converter(installation.currency, now.date())
    stale = now - timedelta(days=FleetDefaults.load().stale_days)
    sites, types = Site.objects.select_related("provider").in_bulk(), GpuType.objects.in_bulk()
    fleet = load_fleet(now, now, PoolFilter())
    pool_ids = {tuple(key): pk for pk, *key in Pool.objects.values_list("pk", *POOL_KEY)}
    rows = []
    for key, newest_first in by_pool_key(quotes, now, "observed_at", "not_planned").items():
        site, gpu_type = sites[key[0]], types[key[1]]
        zone = ZoneInfo(site.time_zone or installation.time_zone)
        ahead = [offer for offer in offers_of(newest_first, converter, zone, at, at) if offer.end > at]
        this_week = [each.price_per_gpu_hour for each in ahead if each.start < at + DAYS_AHEAD * DAY]
        offer = ahead[0] if ahead else None
        quote = next((each for each in newest_first if offer and each.pk == offer.quote_id), newest_first[0])
        blocker = _blocker(quote, site, gpu_type, has_price=offer is not None)
        purchase = Purchase(quote.purchase).label
        speed = Decimal(str(gpu_type.speed or 0))
        rows.append(
            PriceRow(
                quote_id=quote.pk,
                pool_key=key,
                name=" ".join(filter(None, [site.name, gpu_type.name, purchase.lower(), quote.product])),
                site=site.name,
                gpu_type=gpu_type.name,
                purchase=purchase,
                product=quote.product,
                instance_gpus=quote.instance_gpus,
                price=offer.price_per_gpu_hour if offer else None,
                lowest=min(this_week, default=None),
                per_work=offer.price_with_surcharge / speed if offer and speed else None,
                as_quoted=(quote.price_per_gpu_hour, quote.currency),
                conversion=offer.conversion if offer else "",
                observed_at=quote.observed_at,
                is_stale=quote.observed_at < stale and not quote.commitment_id,
                is_forecast=quote.forecast is not None,
                is_planned=not blocker and pool_ids.get(key) in fleet.pools,
                dominated_by=fleet.dominated_by.get(pool_ids.get(key, 0), ""),
                blocker=blocker,
            )
        )
    return sorted(
        rows, key=lambda row: (bool(row.blocker), row.per_work is None, row.per_work or row.price or 0)
    )


def price_curves(shown: Sequence[PriceRow], now: datetime) -> Chart | None:
    """Chart the rows' prices per GPU hour at today's exchange rate. A step without a price is a gap."""
    installation, at = Installation.load(), instant(now)
    converter = Converter(installation.currency, now.date())
    start, end = at - DAYS_BACK * DAY, at + DAYS_AHEAD * DAY

    def clock(time: Instant) -> str:
        return f"{datetime.fromtimestamp(time, installation.zone):%Y-%m-%d %H:%M}"

    curves = []
    for row in shown:
        quotes = Quote.objects.filter(**dict(zip(POOL_KEY, row.pool_key, strict=True)))
        zone = ZoneInfo(Site.objects.get(pk=row.pool_key[0]).time_zone or installation.time_zone)
        newest_first = by_pool_key(quotes, now - timedelta(days=DAYS_BACK))[row.pool_key]
        offers = offers_of(newest_first, converter, zone, start, at)
        for is_forecast in (False, True):
            steps: Steps = []
            if not is_forecast:
                steps += ((clock(time), price) for time, price in _spot_history(row, converter))
            for offer in offers:
                if offer.is_forecast == is_forecast and offer.end > start and offer.start < end:
                    first, last = clock(max(offer.start, start)), clock(min(offer.end, end))
                    if steps and steps[-1][0] != first:
                        steps.append((first, None))
                    steps += ((time, float(offer.price_per_gpu_hour)) for time in (first, last))
            if steps:
                curves.append((row.name, is_forecast, steps))
    return _chart(curves, clock(at), installation.currency)


def _spot_history(row: PriceRow, converter: Converter) -> list[tuple[Instant, float]]:
    conversion = converter.conversion(row.as_quoted[1])
    histories = SpotHistory.objects.filter(site=row.pool_key[0], product=row.product)
    if not (conversion and row.purchase == Purchase.SPOT.label and (history := histories.first())):
        return []
    prices = list(history.prices.items())[-MAX_POINTS:]
    return [(time, float(conversion.of(price)) / row.instance_gpus) for time, price in prices]


def _blocker(quote: Any, site: Site, gpu_type: GpuType, *, has_price: bool) -> str:
    if quote.not_planned:
        return f"Not eligible: {quote.not_planned}"
    if not site.may_rent:
        return "Region not allowed"
    if gpu_type.speed is None:
        return "GPU type needs a speed"
    return "" if has_price else f"No exchange rate for {quote.currency}"


def _chart(curves: list[tuple[str, bool, Steps]], now: str, currency: str) -> Chart | None:
    """Draw a step line for each curve. A forecast has the colour and symbol of its offer."""
    if not curves:
        return None
    offers = list(dict.fromkeys(offer for offer, _, _ in curves))
    traces = []
    table = [["Offer", "From", f"{currency} a GPU hour"]]
    for offer, is_forecast, steps in curves:
        name = f"{offer} (forecast)" if is_forecast else offer
        style = offers.index(offer) % len(PALETTE)
        dash = "dot" if is_forecast else "solid"
        times, prices = zip(*steps, strict=True)
        traces.append(
            go.Scatter(
                name=as_text(name),
                x=times,
                y=prices,
                mode="lines+markers",
                marker={"symbol": SYMBOLS[style], "size": 8, "maxdisplayed": 8},
                line={"shape": "hv", "width": 2, "dash": dash, "color": PALETTE[style]},
                hovertemplate=f"%{{y:.3f}} {currency}",
            )
        )
        for time, price, before in zip(times, prices, (None, *prices), strict=False):
            if price not in (None, before):
                table.append([name, time, cell(price, 3)])
    drawing = figure(
        traces,
        height=340,
        margin={"l": 60, "r": 24, "t": 26, "b": 30},
        showlegend=True,
        legend={"y": -0.15, "yanchor": "top"},
        hovermode="x unified",
        xaxis={"type": "date", "tickformat": "%a %-d %b", "hoverformat": "%a %-d %b %Y %H:%M"},
        yaxis={"rangemode": "tozero", "tickformat": ".2f"},
        **now_line(now),
    )
    return Chart("curves", drawing, table)
