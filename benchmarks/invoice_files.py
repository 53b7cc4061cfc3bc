"""Invents a provider, a month of its runs and their bill, for `benchmarks.invoices`."""

import gzip
import random
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, date
from decimal import Decimal
from itertools import chain, count, islice
from pathlib import Path

from django.conf import settings
from django.test import Client
from django.utils import timezone

from core.models import Team, User
from core.slots import HOUR, midnight, to_datetime
from fleet.models import GpuType, Pool, Provider, Quote, Site
from fleet.services.quotes import quote_save
from gpuplan.demo.focus import MACHINE_GPUS, BillLine, cut, machine_lines, write_focus
from gpuplan.demo.history import PastJob, record_history
from gpuplan.demo.reference_day import lay_out_reference_day
from planner.models import Run

MONTH = (midnight(date(2025, 1, 1), UTC), midnight(date(2025, 2, 1), UTC))
# With these a row is as wide as one of a real export.
MORE_COLUMNS = (
    "AvailabilityZone BillingAccountName ChargeClass ChargeFrequency CommitmentDiscountCategory "
    "CommitmentDiscountId CommitmentDiscountName CommitmentDiscountStatus CommitmentDiscountType "
    "ConsumedUnit ContractedCost ContractedUnitPrice InvoiceIssuerName ListCost PublisherName RegionName "
    "ResourceName ResourceType ServiceCategory SkuId SkuPriceId SubAccountName"
)


def reference_day() -> None:
    lay_out_reference_day(now=timezone.now(), zone="UTC")


def session_cookie() -> str:
    (client := Client()).force_login(
        User.objects.get(username="admin"), "django.contrib.auth.backends.ModelBackend"
    )
    return f"{settings.SESSION_COOKIE_NAME}={client.session.session_key}"


def invent(name: str, num_runs: int, num_lines: int, path: Path) -> None:
    chance, h100, teams = random.Random(1), GpuType.objects.get(name="H100"), list(Team.objects.all())
    provider = Provider.objects.create(name=name, slug=name)
    site = Site.objects.create(name=name, slug=name, provider=provider, copy_minutes=30)
    times = {"valid_from": to_datetime(MONTH[0]), "valid_until": to_datetime(MONTH[1])}
    for purchase, price in (("on_demand", "3.00"), ("spot", "1.20")):
        quote_save(Quote(site=site, gpu_type=h100, purchase=purchase, **times), by=None, price=Decimal(price))
    pools, past = list(Pool.objects.filter(site=site).select_related("site", "gpu_type")), []
    for number in range(num_runs):
        start = chance.randrange(MONTH[0], MONTH[1] - 30 * HOUR)
        stay = (start, start + chance.randrange(HOUR, 29 * HOUR))
        past.append(
            PastJob(
                f"job-{number}", chance.choice(teams), chance.choice(pools), chance.choice([8, 8, 32]), [stay]
            )
        )
    lines = islice(chain(_machines(record_history(past)), _other_services()), num_lines)
    more = {
        column: "" if column.startswith(("Avail", "Commit", "ChargeC")) else "invented-0123456789"
        for column in MORE_COLUMNS.split()
    }
    with gzip.open(path, "wt", newline="", compresslevel=3) as file:
        write_focus(file, lines, name, "INVENTED", MONTH, "EUR", **more)


def _machines(runs: list[Run]) -> Iterator[BillLine]:
    """Half have no tag, and are matched by time. Each has a disk."""
    for run in runs:
        for index in range(run.num_gpus // MACHINE_GPUS):
            for line in machine_lines(run, f"vm-{run.pk}-{index}", is_tagged=run.pk % 2 == 0):
                yield line
                yield replace(
                    line,
                    description="Disk",
                    quantity=500 * line.quantity,
                    price=Decimal("0.00013"),
                    unit="GB-Hours",
                )


def _other_services() -> Iterator[BillLine]:
    for number in count():
        yield from cut(
            BillLine(
                *MONTH,
                f"Requests of tier {number % 7}",
                Decimal(number),
                Decimal("4e-7"),
                "Requests",
                resource=f"thing-{number}",
                service=f"Service {number % 40}",
            )
        )
