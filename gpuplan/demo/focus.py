"""Writes invented bills in the FOCUS format."""

import csv
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from typing import IO

from core.money import ZERO
from core.slots import HOUR, Instant, to_datetime
from fleet.models import Purchase
from fleet.tariff import Tariff
from planner.models import Run

MACHINE_GPUS = 8


@dataclass(frozen=True, slots=True)
class BillLine:
    start: Instant
    end: Instant
    description: str
    quantity: Decimal
    price: Decimal
    unit: str = "Hours"
    resource: str = ""
    region: str = ""
    service: str = "Compute"
    category: str = "Usage"
    pricing: str = "Standard"
    tags: str = ""
    amortized: Decimal | None = None  # None: as billed

    @property
    def amount(self) -> Decimal:
        return round(self.quantity * self.price, 10)


def cut(line: BillLine, step: int = HOUR) -> Iterator[BillLine]:
    """A line for each hour or day that it touches, with `quantity` for each hour of it."""
    for start in range(line.start // step * step, line.end, step):
        seconds = min(line.end, start + step) - max(line.start, start)
        yield replace(line, start=start, end=start + step, quantity=round(line.quantity * seconds / HOUR, 8))


def machine_lines(run: Run, resource: str, *, is_tagged: bool = False, step: int = HOUR) -> list[BillLine]:
    """The correct invoice lines for one of a run's machines."""
    tariff, is_spot = Tariff.from_json(run.tariff), run.pool.purchase == Purchase.SPOT
    assert tariff
    stretches = tariff.stretches(int(run.starts_at.timestamp()), int(run.ends_at.timestamp()))
    whole = (
        BillLine(
            start,
            end,
            f"{MACHINE_GPUS}x {run.pool.gpu_type} machine" + (", spot" if is_spot else ""),
            Decimal(1),
            offer.price_per_gpu_hour / offer.exchange_rate * MACHINE_GPUS,
            resource=resource,
            region=run.pool.site.location,
            pricing="Dynamic" if is_spot else "Standard",
            tags=json.dumps({"gpuplan-run": str(run.pk)}) if is_tagged else "",
        )
        for offer, start, end in stretches
    )
    return [part for line in whole for part in cut(line, step)]


def write_focus(
    file: IO[str],
    lines: Iterable[BillLine],
    provider: str,
    number: str,
    period: tuple[Instant, Instant],
    currency: str,
    **more_columns: str,
) -> None:
    same = {
        "ProviderName": provider,
        "InvoiceId": number,
        "BillingAccountId": "invented-account",
        "SubAccountId": "research",
        "BillingCurrency": currency,
        "BillingPeriodStart": _time(period[0]),
        "BillingPeriodEnd": _time(period[1]),
        **more_columns,
    }
    writer = csv.writer(file)
    writer.writerow([*same, *_cells(BillLine(0, 0, "", ZERO, ZERO))])
    writer.writerows([*same.values(), *_cells(line).values()] for line in lines)


def _cells(line: BillLine) -> dict[str, str]:
    return {
        "ChargePeriodStart": _time(line.start),
        "ChargePeriodEnd": _time(line.end),
        "ChargeCategory": line.category,
        "ChargeDescription": line.description,
        "ServiceName": line.service,
        "ResourceId": line.resource,
        "RegionId": line.region,
        "PricingCategory": line.pricing,
        "PricingQuantity": f"{line.quantity:f}",
        "PricingUnit": line.unit,
        "ListUnitPrice": f"{line.price:f}",
        "BilledCost": f"{line.amount:f}",
        "EffectiveCost": f"{line.amount if line.amortized is None else line.amortized:f}",
        "Tags": line.tags,
    }


@lru_cache(maxsize=2000)
def _time(at: Instant) -> str:
    return f"{to_datetime(at):%Y-%m-%dT%H:%M:%SZ}"
