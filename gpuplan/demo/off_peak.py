"""A second, invented provider with night and weekend prices, and jobs that wait for them."""

from datetime import datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

from core.models import Team
from core.slots import on_the_clock, to_datetime
from fleet.models import GpuType, Provider, Quote, Site, Window
from fleet.services.quotes import quote_save
from planner.jobs.services import job_save
from planner.models import Job

NIGHTS, WEEKENDS = "Mon-Sun 22:00-06:00", "Sat-Sun"
# Of two quotes with weekly hours the later holds, so the nights come last.
PRICES = {"": "2.60", WEEKENDS: "1.60", NIGHTS: "0.90"}


def add_off_peak_example(team: Team, gpu_type: GpuType, midnight: datetime, zone: ZoneInfo) -> None:
    provider = Provider.objects.create(name="Example Nights", slug="example-nights")
    site = Site.objects.create(
        name="Harbour", slug="harbour", provider=provider, copy_minutes=30, copy_price_per_gb=Decimal("0.02")
    )
    terms = {"purchase": "spot", "instance_gpus": 8, "max_gpus": 128, "source": "Invented"}
    for weekly, price in PRICES.items():
        quote = Quote(site=site, gpu_type=gpu_type, rate=Decimal(price), weekly=weekly, **terms)
        quote_save(quote, by=None, now=midnight)
    nights = Window.objects.create(name="Nights", weekly=NIGHTS)
    Window.objects.create(name="Weekends", weekly=WEEKENDS)

    def at(hour: int, days_later: int = 0) -> datetime:
        day = midnight.astimezone(zone).date() + timedelta(days=days_later)
        return to_datetime(on_the_clock(day, time(hour), zone))

    common = {"team": team, "gpu_type": gpu_type, "gpus": 64, "not_before": at(8), "data_gb": 40_000}
    flexible = {"asynchronous": True, "rerunnable": True, "checkpointable": True}
    noon = at(12, days_later=1)  # It leaves a run in the night its margin.
    for job in (
        Job(name="archive-backfill", kind="batch", hours=6, deadline=noon, **common, **flexible),
        Job(name="nights-only-distillation", kind="training", hours=9.5, window=nights, **common, **flexible),
    ):
        job_save(job, by=None, related={"sites": [site], "data_sites": [site]}, now=midnight)
