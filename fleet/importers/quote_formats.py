"""The price lists that gpuplan reads. Each reader turns one row into its offers."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC
from decimal import Decimal
from functools import partial
from typing import Any

from core.imports.formats import Column, Format, plain
from core.imports.numbers import Amount, parse_measure
from core.imports.tables import Row
from fleet.importers.cards import LARGEST_CARD_GB, card_in
from fleet.models import Purchase, Unit
from fleet.models.quotes import RATES_PER_GB

ON_DEMAND, SPOT = Purchase.ON_DEMAND.value, Purchase.SPOT.value
ON_DEMAND_WORDS = ["ondemand", "od", "payasyougo", "payg", "standard", "regular", "aufabruf"]
SPOT_WORDS = ["spot", "preemptible", "interruptible"]
PURCHASES = dict.fromkeys(ON_DEMAND_WORDS, ON_DEMAND) | dict.fromkeys(SPOT_WORDS, SPOT)
INSTANCE_WORDS = ["instance", "perinstance", "node", "vm", "machine"]
PER = {"gpu": "gpu", "pergpu": "gpu"} | dict.fromkeys(INSTANCE_WORDS, "instance")
RATE_NAMES = (
    *("price per GPU hour", "price per instance hour", "price", "price per hour", "hourly price"),
    *("hourly rate", "price per GPU", "price/GPU/h", "price/h", "price/hour", "price per month"),
    *("unit price", "cost", "Preis"),
)
GPU_NAMES = ("GPU", "GPU model", "GPU name", "accelerator", "model", "GPU Typ")
END_NAMES = ("valid to", "until", "to", "end", "expires", "gültig bis")
TEXT_LIMITS = {"product": 100, "weekly": 300, "not_planned": 200, "source": 300}
PART_OF_A_GPU = "it is for part of a GPU"
Number = partial(Column, holds="number")
Time = partial(Column, holds="time")


@dataclass
class Quoted:
    """One offer as a file states it. `terms` holds values for the fields of a Quote."""

    provider: str
    location: str
    gpu_name: str
    memory_gb: int | None = None
    terms: dict[str, Any] = field(default_factory=dict)


OUR_COLUMNS = (
    Column("provider", "Who offers it.", ("cloud", "vendor", "supplier", "Anbieter")),
    Column("location", "Region or zone.", ("zone", "availability zone", "region", "site", "Standort")),
    Column(
        "product",
        "Such as the instance type.",
        ("instance type", "instance", "instance name", "SKU", "Produkt"),
    ),
    Column("gpu_type", "As the provider names it.", GPU_NAMES, required=True),
    Number("memory_gb", "Of one GPU; it tells cards of one name apart.", ("GPU memory", "VRAM", "VRAM GB")),
    Number("instance_gpus", "GPUs in an instance. Empty: 1.", ("GPUs per instance", "GPU count", "GPUs")),
    Column(
        "interconnect", "yes if a job can span instances. Empty: by instance type.", ("InfiniBand", "RDMA")
    ),
    Column(
        "purchase", "on demand or spot. Empty: on demand.", ("purchase option", "option", "pricing model")
    ),
    Number("rate", "The price; it may carry its currency and unit.", RATE_NAMES, required=True),
    Column("currency", "Such as EUR.", ("currency code", "Währung")),
    Column("unit", "second, minute, hour or month.", ("billing unit", "price unit", "Einheit")),
    Column("per", "gpu or instance.", ("price per", "basis")),
    Number("surcharge_percent", "For spot reruns. Empty: the default.", ("surcharge", "spot surcharge")),
    Number("max_gpus", "Capacity on offer. Empty: no limit.", ("capacity", "available GPUs", "Kapazität")),
    Number(
        "min_billed_seconds", "Or with a unit: 10 min.", ("minimum billed time", "minimum billed", "minimum")
    ),
    Number(
        "billing_step_seconds", "Time is rounded up to it. Empty: 1.", ("billing step", "billing increment")
    ),
    Number("storage_per_gb_month", "In the same currency.", ("storage", "storage rate")),
    Number("stopped_storage_per_gb_month", "For the volume of a stopped pod."),
    Number("network_storage_per_gb_month", "For a network volume."),
    Number("large_network_storage_per_gb_month", "For what it holds past 1 TB."),
    Number("transfer_per_gb", "In the same currency.", ("transfer", "transfer rate", "egress")),
    Time("valid_from", "Empty: now.", ("from", "start", "gültig ab")),
    Time("valid_until", "A date includes that day. Empty: until a newer quote.", END_NAMES),
    Column("weekly", "Only in these hours: Mon-Fri 22:00-06:00; Sat-Sun.", ("window", "weekly window")),
    Column("not_planned", "A reason to keep it for comparison only."),
    Column("source", "Empty: the file's name."),
    Time("observed_at", "When the price was seen. Empty: now.", ("quoted at", "as of")),
)
OUR_SHEET = Format("Quote sheet", OUR_COLUMNS)
SKYPILOT = Format(
    "SkyPilot catalog",
    (
        *(Column(key, required=True) for key in ("AcceleratorName", "Region")),
        *(Number(key, required=True) for key in ("AcceleratorCount", "Price")),
        *(Column(key) for key in ("InstanceType", "AvailabilityZone", "GpuInfo")),
        Number("SpotPrice"),
    ),
)
RUNPOD = Format(
    "RunPod GPU list",
    (
        *(Column(key, required=True) for key in ("id", "secureCloud", "communityCloud")),
        *(Number(key, required=True) for key in ("securePrice", "communityPrice")),
        *(Number(key) for key in ("memoryInGb", "secureSpotPrice", "communitySpotPrice")),
    ),
)
# RunPod's published prices, in USD. Its GPU list does not carry them.
RUNPOD_RATES = dict(zip(RATES_PER_GB, map(Decimal, ("0.10", "0.20", "0.07", "0.05", "0")), strict=True))
SURVEY = Format(
    "Price survey",
    (
        *(Column(key, required=True) for key in ("provider", "gpu", "kind")),
        Number("usd_hr", required=True),
        *(Number(key) for key in ("vram_gb", "min_gpus")),
        Column("source_url"),
        Time("fetched_at"),
    ),
)
SURVEY_KINDS = PURCHASES | {kind: kind for kind in ("secure", "community", "serverless")}


def read_our_sheet(row: Row) -> Iterator[Quoted]:
    rate = row.amount("rate", required=True)
    provider = row.text("provider", limit=60) or row.table.options.provider
    location, gpu_name = row.text("location"), row.text("gpu_type", required=True)
    memory_gb = row.whole("memory_gb", "gb")
    heading = plain(row.table.heading("rate"))
    in_heading = (option for word, option in PURCHASES.items() if len(word) > 3 and word in heading)
    is_unlimited = plain(str(row.raw("max_gpus"))) in ("unlimited", "nolimit")
    terms: dict[str, Any] = {
        **{key: row.text(key, limit=limit) for key, limit in TEXT_LIMITS.items()},
        "valid_from": row.time("valid_from"),
        "observed_at": row.time("observed_at"),
        "valid_until": row.time("valid_until", is_end=True),
        "purchase": row.choice("purchase", PURCHASES) or next(in_heading, ON_DEMAND),
        "instance_gpus": row.whole("instance_gpus"),
        "interconnect": None if row.raw("interconnect") in (None, "") else row.flag("interconnect"),
        "max_gpus": None if is_unlimited else row.whole("max_gpus"),
        "min_billed_seconds": row.whole("min_billed_seconds", "second") or 0,
        "billing_step_seconds": row.whole("billing_step_seconds", "second") or 1,
        "surcharge_percent": row.number_in("surcharge_percent", "percent"),
    }
    per_gb = {key: amount for key in RATES_PER_GB if (amount := row.amount(key))}
    for key, amount in per_gb.items():
        terms[key] = amount.value
        if amount.measure.unit not in ("", "gb", "month"):
            row.error(key, "Give it for one GB, and storage for one month.")
    if rate:
        stated = [amount.measure.currency for amount in (rate, *per_gb.values())]
        terms |= {"rate": rate.value, "currency": row.currency("currency", stated, of="rate")}
        terms |= _rate_basis(row, rate)
        if not rate.value:
            row.error("rate", "A price of 0 is no offer. Enter what is paid for already as a commitment.")
    yield Quoted(provider, location, gpu_name, memory_gb, terms)


def _rate_basis(row: Row, rate: Amount) -> dict[str, Any]:
    """Return the rate's unit, and whether it is per instance or None if the file does not say.

    The cell, its header and the columns `unit` and `per` must agree.
    """
    column = row.read("unit", lambda cell: parse_measure(str(cell)))
    heading = plain(row.table.heading("rate"))
    per_in_heading = next((word for word in ("gpu", "instance") if word in heading), "")
    unit_in_heading = "hour" if heading.endswith("hour") else ""
    units = {rate.measure.unit or unit_in_heading, column.unit if column else ""} - {""}
    pers = {rate.measure.per or per_in_heading, column.per if column else "", row.choice("per", PER)} - {""}
    if re.search(r"(?<![a-zA-Z\d])\d", row.table.heading("rate")):
        row.error(
            "rate", "The header has a number, which may say what the price is for. Use the columns for that."
        )
    elif len(units) > 1 or len(pers) > 1:
        conflicting = " and per ".join(sorted(units if len(units) > 1 else pers))
        row.error("rate", f"The price is given both per {conflicting}.")
    elif units - set(Unit.values):
        row.error("rate", "A price is per second, minute, hour or month.")
    elif not units:
        row.table.report.note("Prices that name no unit are taken as per hour.")
    per = pers.pop() if pers else row.table.options.per
    return {"unit": units.pop() if units else Unit.HOUR, "per_instance": per == "instance" if per else None}


def read_skypilot(row: Row) -> Iterator[Quoted]:
    name, instance = row.text("AcceleratorName"), row.text("InstanceType")
    if not name or re.match(r"tpu|inferentia|trainium", name.lower()):
        row.skip(f"{name} is not a GPU." if name else "It has no GPU.")
        return
    count = row.number_in("AcceleratorCount", required=True)
    location = row.text("AvailabilityZone") or row.text("Region", required=True)
    prices = {ON_DEMAND: catalog_price(row, "Price"), SPOT: catalog_price(row, "SpotPrice")}
    if count is None or row.failed:
        return
    if count <= 0:
        row.error("AcceleratorCount", "It must be above 0.")
        return
    memory_gb = _catalog_memory(row.text("GpuInfo", limit=5000), name, instance, float(count))
    # In these catalogs the larger card is always called A100-80GB.
    memory_gb = {"a100": memory_gb or 40, "a10080gb": 80}.get(plain(name), memory_gb)
    terms = {"product": instance, "per_instance": True, "instance_gpus": int(count)}
    if count != int(count):
        terms |= {"instance_gpus": 1, "not_planned": PART_OF_A_GPU}
        prices = {purchase: price and price / count for purchase, price in prices.items()}
    elif not instance:
        terms["not_planned"] = "the price leaves out the host machine"
    if not (provider := row.table.options.provider):
        provider = "Unnamed provider"
        row.table.report.note(
            f"The catalog does not say whose it is. Name the provider, or it is filed under “{provider}”."
        )
    if not any(prices.values()):
        row.skip("It has no price.")
    for purchase, price in prices.items():
        if price:
            priced = {"purchase": purchase, "rate": price, "currency": catalog_currency(row)}
            yield Quoted(provider, location, name, memory_gb, terms | priced)


def _catalog_memory(info: str, name: str, instance: str, count: float) -> int | None:
    """One GPU's memory. Vast gives the machine's as the GPU's, and Lambda the GPU's as the machine's."""
    size, total = (re.search(rf"{key}InMiB\W+(\d{{4,8}})", info) for key in ("Size", "TotalGpuMemory"))
    if not size or count < 1:
        return None
    stated = int(size[1]) / 1024
    if card := card_in(name):
        readings = (stated / count, stated) if total and total[1] == size[1] else (stated, stated / count)
        return next(filter(None, map(card.real_size, (card.named_gb, *readings))), None)
    is_machines = stated > LARGEST_CARD_GB or re.match(r"\d+x-", instance)  # Such as 2x-RTX_3060-32-65536.
    return round(stated / count if is_machines else stated)


def read_runpod(row: Row) -> Iterator[Quoted]:
    name, memory_gb = row.text("id", required=True), row.whole("memoryInGb", "gb")
    prices = [
        (cloud, purchase, price)
        for cloud in ("secure", "community")
        if row.flag(f"{cloud}Cloud")  # Where its flag is false, a price is a placeholder.
        for purchase, key in ((ON_DEMAND, f"{cloud}Price"), (SPOT, f"{cloud}SpotPrice"))
        if (price := catalog_price(row, key))
    ]
    if not prices and not row.failed:
        row.skip(f"{name} is not on offer.")
    for cloud, purchase, price in prices:
        terms = {"purchase": purchase, "product": name, "rate": price, "currency": catalog_currency(row)}
        terms["not_planned"] = PART_OF_A_GPU if " MIG " in name.upper() else ""
        if terms["currency"] == "USD":
            terms |= RUNPOD_RATES
            row.table.report.note("The list has no disk prices, so RunPod's published ones are filled in.")
        yield Quoted(row.table.options.provider or "RunPod", f"{cloud} cloud", name, memory_gb, terms)


def read_survey(row: Row) -> Iterator[Quoted]:
    kind, name = row.choice("kind", SURVEY_KINDS, required=True), row.text("gpu", required=True)
    price = catalog_price(row, "usd_hr", required=True)
    terms = {
        "purchase": SPOT if kind == SPOT else ON_DEMAND,
        "product": f"{name} serverless" if kind == "serverless" else name,
        "not_planned": "serverless GPUs cannot be rented for a job" if kind == "serverless" else "",
        "instance_gpus": row.whole("min_gpus"),
        "rate": price,
        "currency": "USD",
        "source": row.text("source_url", limit=300),
        "observed_at": row.time("fetched_at", zone=UTC),
    }
    location = f"{kind} cloud" if kind in ("secure", "community") else ""
    provider, memory_gb = row.text("provider", required=True, limit=60), row.whole("vram_gb", "gb")
    if price:
        yield Quoted(provider, location, name, memory_gb, terms)
    elif not row.failed:
        row.skip("It has no price.")


def catalog_price(row: Row, key: str, *, required: bool = False) -> Decimal | None:
    """Read a price from a catalog, whose currency and unit are fixed."""
    if not (amount := row.amount(key, required=required)):
        return None
    unit, currency = amount.measure.unit, amount.measure.currency
    if amount.value < 0:
        row.error(key, "A price cannot be negative.")
    elif unit not in ("", "hour") or currency not in ("", "$", catalog_currency(row)):
        conflict = f"This list is in {catalog_currency(row)} per hour, and this price says otherwise."
        row.ask("currency", key, f"{conflict} Say which currency it is in.")
    return None if row.failed else amount.value


def catalog_currency(row: Row) -> str:
    if row.table.layout.format is SURVEY:
        return "USD"
    if not row.table.options.currency:
        row.table.report.note("This format names no currency, and is taken to be in USD.")
    return row.table.options.currency or "USD"


READERS: dict[str, Callable[[Row], Iterator[Quoted]]] = {
    OUR_SHEET.name: read_our_sheet,
    SKYPILOT.name: read_skypilot,
    RUNPOD.name: read_runpod,
    SURVEY.name: read_survey,
}
