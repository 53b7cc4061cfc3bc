"""The demo's invented past: runs from the start of last month, and that month's two bills."""

import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import cycle
from pathlib import Path
from zoneinfo import ZoneInfo

from dateutil.relativedelta import relativedelta
from django.conf import settings
from django.db import transaction

from billing.models import InternalRate, Subject
from billing.services.decisions import decide
from billing.states import Flag, Status
from core.imports.importers import import_file
from core.imports.tables import Options
from core.models import Installation, Team
from core.slots import DAY, HOUR, SLOT, Instant, day_of, instant, midnight, on_the_clock, to_datetime
from fleet.models import GpuType, Pool, Purchase, Quote
from fleet.services.quotes import quote_save
from gpuplan.demo.focus import MACHINE_GPUS, BillLine, cut, machine_lines, write_focus
from gpuplan.demo.history import PastJob, record_history
from gpuplan.demo.people import hand_out_jobs
from planner.models import Run
from planner.states import Kind

FIRST_PROVIDER = "Example Cloud"
SECOND_BILL = "invoices/invented-example-nights.csv"
RATE_PER_A100_HOUR = Decimal("0.45")
LARGEST_OWN_JOB = 512
MONTHLY_BUDGET = 35_000
RUN_TIME_BY_ESTIMATE = (0.6, 0.7, 1.25, 0.65)
TAX = Decimal("0.19")
OTHER_SERVICES = [("Object storage", "Buckets", "0.021"), ("Managed database", "Databases", "0.009")]
Machines = dict[str, list[BillLine]]


def add_past_month(*, now: datetime) -> None:
    zone, rng = Installation.load().zone, random.Random(6)
    today = day_of(instant(now), zone)
    month = today.replace(day=1) - relativedelta(months=1)
    period = (midnight(month, UTC), midnight(month + relativedelta(months=1), UTC))
    with transaction.atomic():
        _add_on_demand_baseline(midnight(today, zone), now)
        Quote.objects.update(valid_from=to_datetime(period[0] - 2 * DAY))
        Team.objects.update(monthly_rent_budget=MONTHLY_BUDGET)
        for gpu_type in GpuType.objects.filter(pools__purchase=Purchase.OWN).distinct():
            rate = round(RATE_PER_A100_HOUR * Decimal(str(gpu_type.speed)), 2)
            InternalRate.objects.create(gpu_type=gpu_type, rate=rate)
        days = (month + timedelta(days=number) for number in range((today - month).days))
        jobs = (job for day in days for job in _jobs_of(day, zone, rng))
        over = [job for job in jobs if job.stays[-1][1] <= midnight(today, zone)]
        add_estimates(over)
        runs = record_history(over)
        hand_out_jobs()  # Before the invoice is matched, which notes who pays.
    bills = {
        FIRST_PROVIDER: Path("invented-example-cloud.csv"),
        "Example Nights": settings.DATA_FOLDER / SECOND_BILL,
    }
    with tempfile.TemporaryDirectory(prefix="gpuplan-") as folder:
        for provider, name in bills.items():
            (path := folder / name).parent.mkdir(exist_ok=True)
            lines = _bill([run for run in runs if str(run.pool.site.provider) == provider], period, rng)
            number = f"INVENTED-{provider.split()[-1].upper()}-{month:%Y-%m}"
            with path.open("w", newline="") as file:
                write_focus(file, lines, provider, number, period, Installation.load().currency)
            if not name.is_absolute():
                import_file("invoice", path.name, path, Options(), by=None, now=now, apply=True)


def add_month_before(*, now: datetime) -> None:
    """Rented runs and a correct bill in the month before last, for last month to be compared with."""
    installation, rng = Installation.load(), random.Random(5)
    month = day_of(instant(now), installation.zone).replace(day=1) - relativedelta(months=2)
    start, end = period = (midnight(month, UTC), midnight(month + relativedelta(months=1), UTC))
    with transaction.atomic():
        Quote.objects.update(valid_from=to_datetime(start - 2 * DAY))
        days = (month + timedelta(days=number) for number in range(1, (end - start) // DAY - 2))
        jobs = [job for day in days for job in _jobs_of(day, installation.zone, rng)]
        jobs = [job for job in jobs if str(job.pool.site.provider) == FIRST_PROVIDER]
        add_estimates(jobs)
        runs = record_history(jobs)
        hand_out_jobs()
    lines = [
        line
        for run in runs
        for number in range(run.num_gpus // MACHINE_GPUS)
        for line in machine_lines(run, f"vm-{run.pk}-{number}", is_tagged=True, step=DAY)
    ]
    tax = round(TAX * sum(line.amount for line in lines), 2)
    lines.append(BillLine(*period, "VAT", Decimal(1), tax, "", category="Tax"))
    with tempfile.TemporaryDirectory(prefix="gpuplan-") as folder:
        with (path := Path(folder) / "invented-example-cloud.csv").open("w", newline="") as file:
            write_focus(
                file, lines, FIRST_PROVIDER, f"INVENTED-CLOUD-{month:%Y-%m}", period, installation.currency
            )
        import_file("invoice", path.name, path, Options(), by=None, now=now, apply=True)


def add_dispute(*, now: datetime) -> None:
    """One of the bill's errors is disputed already. The others are left for the visitor."""
    machines = Subject.objects.filter(reconciliation__is_current=True, flags__contains=Flag.AFTER_RELEASE)
    decide(
        list(machines[:1]),
        by=None,
        now=now,
        status=Status.DISPUTED,
        comment="Invented: it had been released.",
    )


def add_estimates(jobs: list[PastJob]) -> None:
    """Each team is off in its own way, and most ask for more time than they need."""
    rng = random.Random(18)
    habits = dict(zip(Team.objects.order_by("pk"), cycle(RUN_TIME_BY_ESTIMATE), strict=False))
    for job in jobs:
        hours = (job.stays[-1][1] - job.stays[0][0]) / HOUR
        job.fields["hours"] = round(hours / habits[job.team] * rng.lognormvariate(0, 0.25))


def _add_on_demand_baseline(until: Instant, now: datetime) -> None:
    """What the nights' spot runs are compared with. It has ended, so that today's plan stays as it is."""
    spot = Quote.objects.get(site__slug="harbour", weekly="")
    times = {"valid_from": to_datetime(until - DAY), "valid_until": to_datetime(until)}
    quote = Quote(
        site=spot.site, gpu_type=spot.gpu_type, instance_gpus=MACHINE_GPUS, source="Invented", **times
    )
    quote_save(quote, by=None, now=now, price=Decimal("3.40"))


def _jobs_of(day: date, zone: ZoneInfo, rng: random.Random) -> Iterator[PastJob]:
    teams = list(Team.objects.order_by("pk"))
    pools = list(Pool.objects.select_related("site__provider", "gpu_type").order_by("pk"))
    own = [pool for pool in pools if pool.purchase == Purchase.OWN]
    cloud = [pool for pool in pools if pool.site.provider and pool.site.slug != "harbour"]
    nights = [pool for pool in pools if pool.site.slug == "harbour" and pool.purchase == Purchase.SPOT]
    chosen = [*rng.sample(own, 3), *rng.choices(cloud, k=rng.randint(4, 9)), *nights]
    for index, pool in enumerate(chosen):
        kind = rng.choice([Kind.TRAINING, Kind.FINETUNE, Kind.BATCH])
        if is_night := pool in nights:
            start = on_the_clock(day, time(22), zone)
        else:
            start = midnight(day, zone) + rng.randrange(8, 64) * SLOT
        overrun = rng.choice([-600, 0, 0, 420, 1500])
        end = start + rng.randint(3, 7) * HOUR + overrun
        stays = [(start, end)]
        if pool.purchase == Purchase.SPOT and rng.random() < 0.2:  # It is interrupted.
            stays = [(start, start + 2 * HOUR), (start + 2 * HOUR + SLOT, end + 2 * SLOT)]
        yield PastJob(
            f"invented-{kind}-{day:%m%d}-{index + 1}",
            rng.choice(teams),
            pool,
            rng.choice([256, LARGEST_OWN_JOB] if pool in own else [16, 32, 64, 96]),
            stays,
            kind,
            waited_seconds=rng.randint(6, 12) * HOUR if is_night else rng.choice([0, SLOT]),
            overrun_seconds=overrun,
            lost_seconds=SLOT,
            fields={
                "deadline": to_datetime(end + rng.randint(1, 6) * HOUR),
                "checkpointable": True,
                "rerunnable": True,
            },
        )


def _bill(runs: list[Run], period: tuple[Instant, Instant], rng: random.Random) -> list[BillLine]:
    """Two runs in three carry gpuplan's tag. The last run is left for next month's bill."""
    machines: Machines = {}
    for run in [run for run in runs if instant(run.starts_at) < period[1]][:-1]:
        for _ in range(run.num_gpus // MACHINE_GPUS):
            name = f"vm-{rng.getrandbits(32):08x}"
            machines[name] = machine_lines(run, name, is_tagged=run.pk % 3 > 0)
    # Two providers' invoices with the same machine or the same charges would be taken for one.
    _add_billing_errors(machines, period, notebook=f"vm-notebook-{runs[0].pool.site.slug}")
    lines = [line for each in machines.values() for line in each if period[0] <= line.start < period[1]]
    for description, service, price in OTHER_SERVICES:
        whole = BillLine(
            *period, description, Decimal(100 + len(runs)), Decimal(price), "Units", service=service
        )
        lines += cut(whole, DAY)
    lines.append(BillLine(*period, "Service credit", Decimal(1), Decimal(-250), "", category="Credit"))
    tax = round(TAX * sum(line.amount for line in lines), 2)
    lines.sort(key=lambda line: line.start)
    return [*lines, BillLine(*period, "VAT", Decimal(1), tax, "", category="Tax")]


def _add_billing_errors(machines: Machines, period: tuple[Instant, Instant], notebook: str) -> None:
    tagged = [lines for lines in machines.values() if lines[0].tags and period[0] + 2 * DAY < lines[0].start]
    relabelled = next(lines for lines in tagged if lines[0].pricing == "Dynamic")
    tagged.remove(relabelled)
    overpriced, doubled, forgotten, stopped = (tagged[len(tagged) * step // 6] for step in range(1, 5))
    overpriced[:] = [replace(line, price=line.price * Decimal("1.35")) for line in overpriced]
    doubled += doubled[1:3]
    last = forgotten.pop()
    forgotten += cut(replace(last, end=last.end + 61 * HOUR, quantity=Decimal(1)))
    last = stopped[-1]
    disk = replace(
        last, description="Volume disk", quantity=Decimal(4000), price=Decimal("0.0003"), unit="GB-Hours"
    )
    stopped += cut(replace(disk, start=last.end + HOUR, end=last.end + 3 * DAY))
    plain = relabelled[0].description.removesuffix(", spot")
    relabelled[:] = [
        replace(line, price=line.price * Decimal("2.5"), pricing="Standard", description=plain)
        for line in relabelled
    ]
    times = (period[0] + 9 * DAY, period[0] + 20 * DAY)
    by_hand = BillLine(*times, "1x L4 GPU machine", Decimal(1), Decimal("0.80"), region=last.region)
    machines[notebook] = list(cut(replace(by_hand, resource=notebook), DAY))
