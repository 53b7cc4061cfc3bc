"""`aws ec2 describe-spot-price-history`: stored as series, and planned on as a forecast."""

import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import numpy as np

from core.imports.formats import Column, Format
from core.imports.report import MOST_LISTED, Outcome, Report
from core.imports.sheets import NumberedRows, Sheet
from core.imports.tables import Table
from core.imports.unpacking import UnpackedFile
from core.slots import HOUR, Instant, instant, to_datetime
from fleet.importers.names import GpuNames, SiteNames
from fleet.importers.quote_formats import SPOT, Number, Time, catalog_currency, catalog_price
from fleet.models import GpuType, Purchase, Quote, SpotHistory
from fleet.quote_schedule import hour_of_week

COLUMNS = ["AvailabilityZone", "InstanceType", "ProductDescription", "SpotPrice", "Timestamp"]
AWS_SPOT = Format(
    "AWS spot price history",
    (
        *(Column(key, required=True) for key in COLUMNS[:3]),
        Number("SpotPrice", required=True),
        Time("Timestamp", required=True),
    ),
)
TEXT_TAG = "SPOTPRICEHISTORY"
AWS_MIN_BILLED_SECONDS = 60
WEEK_HOURS = 168
WEEKS = 4  # that a forecast is learned from


def from_text_output(part: UnpackedFile) -> Sheet | None:
    """Read `--output text`, which has no header. Newer versions put the zone's id second."""
    if not part.head.startswith(TEXT_TAG):
        return None

    def rows() -> NumberedRows:
        yield 0, COLUMNS
        with part.open_text() as file:
            for number, line in enumerate(file, start=1):
                cells = line.rstrip("\r\n").split("\t")
                if cells[0].endswith(TEXT_TAG):
                    yield number, [*cells[1:2], *cells[2:][-4:]]

    return Sheet(part.name, rows)


class SpotSeries:
    def __init__(self, report: Report, names: GpuNames) -> None:
        self.report, self.names = report, names
        self.provider = self.currency = ""
        # By zone and instance type: the price and the row, by time.
        self.read_prices: defaultdict[tuple[str, str], dict[Instant, tuple[Decimal, int]]] = defaultdict(dict)
        # Each changed history, with its GPU type, the GPUs of an instance, and all its prices.
        self.changed: list[tuple[SpotHistory, GpuType, int, dict[Instant, Decimal]]] = []

    def read(self, table: Table) -> None:
        self.provider = table.options.provider or "AWS"
        for row in table:
            zone, instance, system = (row.text(key, required=True) for key in COLUMNS[:3])
            price = catalog_price(row, "SpotPrice", required=True)
            at = row.time("Timestamp", required=True, zone=UTC)
            self.currency = self.currency or catalog_currency(row)
            instance = instance.lower()
            if row.failed or at is None:
                continue
            if not self.names.instance_gpus(instance):
                may_have_gpus = re.match(r"[gp]r?\d", instance)
                reason = "is not in the GPU aliases. Add it there." if may_have_gpus else "has no GPU."
                row.skip(f"{instance} {reason}")
            elif not system.lower().startswith("linux/unix"):
                row.skip(f"It is for {system}, whose price includes a licence.")
            elif not price:
                row.skip("It has no price.")
            elif not (earlier := self.read_prices[zone, instance].get(instant(at))):
                self.read_prices[zone, instance][instant(at)] = price, row.number
            elif earlier[0] == price:
                row.skip(f"It repeats row {earlier[1]}.")
            else:
                fault = f"Row {earlier[1]} has another price for the same zone, type and time."
                row.error("SpotPrice", fault)

    def compare(self, sites: SiteNames, *, allowed: bool) -> None:
        for (zone, instance), read in self.read_prices.items():
            site = sites.rented_site(self.provider, zone, allowed=allowed)
            gpu_type, gpus = self.names.gpu_type(instance), self.names.instance_gpus(instance) or 1
            histories = SpotHistory.objects.select_related("site")
            history = histories.filter(site=site.pk or 0, product=instance).first()
            history = history or SpotHistory(site=site, product=instance)
            stored = history.prices
            common: dict[str, Any] = {"provider": self.provider, "location": zone, "product": instance}
            common |= {"gpu_type": gpu_type.name, "purchase": SPOT, "currency": self.currency}
            for at, (price, number) in read.items():
                outcome: Outcome = "new"
                if at in stored:
                    outcome = "unchanged" if stored[at] == price else "changed"
                if len(self.report.records) < MOST_LISTED:
                    terms = {"price_per_gpu_hour": price / gpus, "valid_from": to_datetime(at)}
                    self.report.record(outcome, number, **common, instance_gpus=gpus, **terms)
                else:
                    self.report.counts[outcome] += 1
            if (merged := stored | {at: price for at, (price, _) in read.items()}) != stored:
                self.changed.append((history, gpu_type, gpus, merged))
        if self.read_prices:
            self.report.note(
                "A week or more of history is planned on as a forecast for each "
                "hour of the week; less, at its last price."
            )

    def apply(self, *, source: str, now: datetime) -> list[Quote]:
        """Store the series, and return the quotes that follow from them, to be completed and saved."""
        quotes = []
        for history, gpu_type, gpus, prices in self.changed:
            history.prices = prices
            history.save()
            last = max(prices)
            quote = Quote(
                site=history.site,
                gpu_type=gpu_type,
                purchase=Purchase.SPOT,
                product=history.product,
                instance_gpus=gpus,
                rate=prices[last],
                per_instance=True,
                currency=self.currency,
                min_billed_seconds=AWS_MIN_BILLED_SECONDS,
                valid_from=min(now, to_datetime(last)),
                observed_at=min(now, to_datetime(last)),
                forecast=weekly_profile(prices, gpus),
                source=source,
            )
            unused = Quote.objects.filter(site=history.site, product=history.product, is_used=False)
            unused.filter(forecast__isnull=False).delete()
            quotes.append(quote)
        return quotes


def weekly_profile(prices: Mapping[Instant, Decimal], instance_gpus: int) -> list[str] | None:
    """Return each hour of the week's mean price per GPU over four weeks. None with less than one week.

    A price holds until the next, so each counts for the time that it held.
    """
    times = np.array(sorted(prices), dtype=np.int64)
    last = int(times[-1]) // HOUR * HOUR
    first = max(-(-int(times[0]) // HOUR) * HOUR, last - WEEKS * WEEK_HOURS * HOUR)
    if last - first < WEEK_HOURS * HOUR:
        return None
    values = np.array([float(prices[at]) for at in times.tolist()])
    paid = np.concatenate(([0.0], np.cumsum(values[:-1] * np.diff(times))))
    edges = np.arange(first, last + 1, HOUR)
    hourly = np.diff(np.interp(edges, times, paid)) / HOUR / instance_gpus
    hours = (hour_of_week(first) + np.arange(len(hourly))) % WEEK_HOURS
    return [f"{mean:.5g}" for mean in np.bincount(hours, hourly) / np.bincount(hours)]
