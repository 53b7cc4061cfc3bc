"""What each rented run should be billed, from its frozen quotes: as planned, and for the times really run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from itertools import pairwise

from django.db.models import F, Q, QuerySet

from core.models import Installation
from core.money import to_fine, total
from core.queries import before
from core.slots import HOUR, Instant, instant
from fleet.currencies import Converter
from fleet.expected_charges import Charge, RentalUsage, charges_for
from fleet.models import Quote
from fleet.tariff import Tariff
from planner.models import Run
from planner.states import RunState

# Held GPUs for some time. A run that was dismissed, or cancelled before it began, has no length.
HAS_RUN = Q(ends_at__gt=F("starts_at")) & ~Q(state__in=(RunState.QUEUED, RunState.PROVISIONING))


@dataclass(frozen=True)
class Estimate:
    """A rented run's expected charges, as planned and as run. An open run counts up to now in both."""

    run: Run
    tariff: Tariff
    start: Instant
    end: Instant
    planned: list[Charge]
    actual: list[Charge]

    def within(self, start: Instant, end: Instant) -> "Estimate":
        """Its part in a period. The planned charges are split pro rata, so periods add up to the whole."""
        if start <= self.start and all(charge.end <= end for charge in self.actual):
            return self
        share = Decimal(max(0, min(end, self.end) - max(start, self.start))) / (self.end - self.start)
        actual = [part for charge in self.actual if (part := charge.within(start, end))]
        return replace(self, planned=_scaled(self.planned, share), actual=actual)


def own_total(charges: Iterable[Charge], kinds: Sequence[str] = ()) -> Decimal:
    return total(charge.own_amount for charge in charges if not kinds or charge.kind in kinds)


def runs_between(start: datetime, end: datetime) -> QuerySet[Run]:
    return Run.objects.filter(HAS_RUN, before("starts_at", end), ends_at__gt=start)


def estimates_of(runs: QuerySet[Run], now: datetime) -> list[Estimate]:
    """The estimates of the runs that are rented and have begun, in order of their start."""
    begun = runs.filter(HAS_RUN, before("starts_at", now.replace(microsecond=0)), tariff__isnull=False)
    # Sorted here, since for the order's sake the database would go through all runs.
    rows = sorted(
        begun.select_related("job").prefetch_related("pool__site__provider", "pool__gpu_type").order_by(),
        key=lambda run: (run.starts_at, run.pk),
    )
    used = {offer["quote_id"] for run in rows for offer in (*(run.tariff or ()), *(run.planned_tariff or ()))}
    quotes = Quote.objects.select_related("commitment").defer("forecast").in_bulk(used)
    currency = Installation.load().currency
    prices = (quotes, prepaid_rates(quotes.values(), currency), currency)
    resumptions = _resumptions(begun)
    estimates = []
    for run in rows:
        if (tariff := Tariff.from_json(run.tariff)) is None:
            continue
        start, end = instant(run.starts_at), instant(run.ends_at)
        resumes_at, planned_resumption = resumptions.get(run.pk, (None, None))
        stay = RentalUsage(
            tariff=tariff,
            num_gpus=run.num_gpus,
            start=start,
            end=min(end, instant(now)),
            resumes_at=resumes_at and min(resumes_at, instant(now)),
            container_disk=run.container_disk_gb,
            volume_disk=run.volume_disk_gb,
            network_volume=run.network_volume_gb,
            copied=Decimal(str(run.copied_gb)),
            copy_cost=run.copy_cost,
        )
        as_planned = replace(
            stay,
            tariff=Tariff.from_json(run.planned_tariff) or tariff,
            start=instant(run.planned_start),
            end=instant(run.planned_end),
            resumes_at=planned_resumption,
        )
        actual = charges_for(stay, *prices)
        planned = actual if as_planned == stay else charges_for(as_planned, *prices)
        if stay.end < end:
            planned = _scaled(planned, Decimal(stay.end - start) / (end - start))
        estimates.append(Estimate(run, tariff, start, stay.end, planned, actual))
    return estimates


def prepaid_rates(quotes: Iterable[Quote], currency: str) -> dict[int, Decimal]:
    """By quote, its commitment's price spread over its GPU hours, converted at the day it began."""
    rates = {}
    for quote in quotes:
        if terms := quote.commitment:
            gpu_seconds = terms.num_gpus * (instant(terms.ends_at) - instant(terms.starts_at))
            if conversion := Converter(currency, terms.starts_at.date()).conversion(terms.currency):
                rates[quote.pk] = to_fine(conversion.of(terms.total_price * HOUR / gpu_seconds))
    return rates


def _scaled(charges: list[Charge], share: Decimal) -> list[Charge]:
    return [replace(charge, quantity=charge.quantity * share) for charge in charges if share]


def _resumptions(runs: QuerySet[Run]) -> dict[int, tuple[Instant, Instant]]:
    """By run, when the next one in the same pool began and was planned to, for jobs that keep a volume."""
    keeping = runs.filter(Q(volume_disk_gb__gt=0) | Q(network_volume_gb__gt=0)).values("job")
    siblings = Run.objects.filter(job__in=keeping, ends_at__gt=F("starts_at")).order_by("starts_at")
    by_job = defaultdict(list)
    for run in siblings.values_list("pk", "job", "pool", "starts_at", "planned_start", named=True):
        by_job[run.job].append(run)
    return {
        run.pk: (instant(later.starts_at), instant(later.planned_start))
        for each in by_job.values()
        for run, later in pairwise(each)
        if run.pool == later.pool
    }
