"""The demo's invented reservation: billed in another currency, with a closed month and a won dispute."""

import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

from billing.models import Subject
from billing.selectors.chargeback import MONTH
from billing.services.decisions import decide
from billing.services.months import month_close
from billing.services.reconciliations import reconcile_stale
from billing.states import Status
from core.imports.importers import import_file
from core.imports.tables import Options
from core.models import Installation, Team
from core.money import total
from core.services import audit
from core.slots import DAY, HOUR, Instant, day_of, instant, midnight, to_datetime
from fleet.models import Commitment, ExchangeRate, GpuType, Provider, Quote, Site
from fleet.services.quotes import commitment_save, quote_save
from gpuplan.demo.focus import MACHINE_GPUS, BillLine, machine_lines, write_focus
from gpuplan.demo.history import PastJob, record_history
from gpuplan.demo.people import hand_out_jobs
from planner.models import Run

PROVIDER, CURRENCY, NAME = "Example Reserve", "USD", "Invented reservation"
RESERVED_RATE, ON_DEMAND_RATE = Decimal("2.10"), Decimal("3.60")
PER_EURO = (Decimal("1.08"), Decimal("1.10"))  # Invented, for the two months.


def add_reservation(*, now: datetime) -> None:
    """It ended with last month, so today's plan stays as it is. Nothing is known of its first ten days."""
    last = day_of(instant(now), Installation.load().zone).replace(day=1) - MONTH
    first = last - MONTH
    start, end = midnight(first, UTC), min(midnight(last + MONTH, UTC), instant(now) // DAY * DAY)
    for month, rate in zip((first, last), PER_EURO, strict=True):
        ExchangeRate.objects.get_or_create(day=month, currency=CURRENCY, defaults={"per_euro": rate})
    site = _add_site(start - 10 * DAY, end, now)
    runs = record_history(list(_jobs(site, start, end)))
    hand_out_jobs()
    reconcile_stale(now)  # The new quote concerns all invoices.
    lines = _bill(runs, first)
    before = now - timedelta(minutes=1)
    _upload(lines, first, before)
    refunded = next(line.resource for line in lines if line.resource and line.price)
    machine = Subject.objects.get(reconciliation__is_current=True, label=refunded)
    claim = {"amount": machine.amount / 2, "comment": "Invented: half the price was agreed."}
    decide([machine], by=None, now=before, status=Status.DISPUTED, **claim)
    month_close(first, by=None, now=before)
    cheaper = [replace(line, price=line.price / 2) if line.resource == refunded else line for line in lines]
    _upload(cheaper, first, now)
    _upload(_bill(runs, last), last, now)
    Provider.objects.filter(name=PROVIDER).update(is_allowed=False)


def _add_site(start: Instant, end: Instant, now: datetime) -> Site:
    provider = audit.save(Provider(name=PROVIDER), by=None, now=now)
    site = audit.save(Site(name=PROVIDER, provider=provider), by=None, now=now)
    what = {"site": site, "gpu_type": GpuType.objects.get(name="H100"), "instance_gpus": MACHINE_GPUS}
    since, until = to_datetime(start), to_datetime(end)
    quote = Quote(**what, rate=ON_DEMAND_RATE, valid_from=since, valid_until=until, source="Invented")
    quote.currency = CURRENCY
    quote_save(quote, by=None, now=now)
    price = RESERVED_RATE * MACHINE_GPUS * (end - start) / HOUR
    terms = Commitment(name=NAME, **what, num_gpus=MACHINE_GPUS, total_price=price, currency=CURRENCY)
    terms.starts_at, terms.ends_at = since, until
    commitment_save(terms, by=None, now=now)
    return site


def _jobs(site: Site, start: Instant, end: Instant) -> Iterator[PastJob]:
    """A long job on the reservation every third day, and now and then a second one on demand."""
    rng, teams = random.Random(21), list(Team.objects.order_by("pk"))
    reserved, on_demand = site.pools.get(product=NAME), site.pools.get(product="")
    for number, at in enumerate(range(start, end - 3 * DAY, 3 * DAY)):
        stay = (at, at + rng.randint(48, 70) * HOUR)
        yield PastJob(f"invented-reserved-{number + 1}", rng.choice(teams), reserved, MACHINE_GPUS, [stay])
        if number % 3 == 0:
            stay = (at + 9 * HOUR, at + 21 * HOUR)
            yield PastJob(f"invented-burst-{number + 1}", rng.choice(teams), on_demand, MACHINE_GPUS, [stay])


def _bill(runs: list[Run], month: date) -> list[BillLine]:
    start, end = midnight(month, UTC), midnight(month + MONTH, UTC)
    hourly = RESERVED_RATE * MACHINE_GPUS
    lines = [
        line if line.price else replace(line, pricing="Committed", amortized=hourly)
        for run in runs
        for line in machine_lines(run, f"node-{run.pk}", is_tagged=True)
        if start <= line.start < end
    ]
    hours = Decimal(end - start) / HOUR
    fee = BillLine(start, end, "Reservation fee", hours, hourly, "", category="Purchase")
    unused = fee.amount - total(line.amortized for line in lines if line.amortized)
    return [*lines, replace(fee, amortized=unused)]


def _upload(lines: list[BillLine], month: date, now: datetime) -> None:
    period = midnight(month, UTC), midnight(month + MONTH, UTC)
    with tempfile.TemporaryDirectory(prefix="gpuplan-") as folder:
        path = Path(folder) / "invented-example-reserve.csv"
        with path.open("w", newline="") as file:
            write_focus(file, lines, PROVIDER, f"INVENTED-R-{month:%Y-%m}", period, CURRENCY)
        import_file("invoice", path.name, path, Options(earlier="reissue"), by=None, now=now, apply=True)
    reconcile_stale(now)
