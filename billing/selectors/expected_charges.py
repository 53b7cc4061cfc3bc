"""What a provider's invoice should hold: its runs and its quotes, in the invoice's currency."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from functools import cache

from billing.matching.types import ExpectedRun, Machine, Span, TimedPrice, is_same_location
from billing.models import Invoice
from billing.selectors.runs import current_matches
from billing.states import COMMITTED, Part
from core.imports.formats import plain
from core.money import ZERO, to_fine, total
from core.slots import FOREVER, instant, to_datetime
from fleet.currencies import Converter
from fleet.expected_charges import DISK_KINDS, GPU_KINDS, Charge, ChargeKind
from fleet.models import Quote
from planner.runs.estimates import Estimate, estimates_of, own_total, runs_between
from planner.states import Trust

POD_DISKS = (ChargeKind.CONTAINER_DISK, ChargeKind.VOLUME_DISK)
PARTS = {Part.HOURS: GPU_KINDS, Part.STORAGE: DISK_KINDS, Part.TRANSFER: (ChargeKind.TRANSFER,)}


class MissingRate(Exception):
    pass


def expected_runs(
    invoices: Sequence[Invoice], period: Span, late_window: Span, converter: Converter, now: datetime
) -> tuple[list[ExpectedRun], int]:
    """The provider's runs, and how many more are left out for want of an exchange rate."""
    rows = runs_between(*map(to_datetime, late_window)).filter(pool__site__provider=invoices[0].provider_id)
    matches = current_matches().filter(run__in=rows, reconciliation__invoice__basis=invoices[0].basis)
    others = matches.exclude(reconciliation__invoice__in=invoices)
    elsewhere = Counter[int]()
    for run_id, seconds in others.values_list("run", "gpu_seconds"):
        elsewhere[run_id] += seconds
    runs = []
    unpriced = 0
    for estimate in estimates_of(rows, now):
        try:
            runs.append(_expected(estimate, period, converter, elsewhere[estimate.run.pk]))
        except MissingRate:
            unpriced += 1
    return runs, unpriced


def _expected(estimate: Estimate, period: Span, converter: Converter, elsewhere: int) -> ExpectedRun:
    def factor(charge: Charge) -> Decimal:
        if (conversion := converter.conversion(charge.currency)) is None:
            raise MissingRate
        return conversion.factor

    def billed(charges: Iterable[Charge], kinds: Sequence[str]) -> Decimal:
        return total(to_fine(charge.amount * factor(charge)) for charge in charges if charge.kind in kinds)

    run = estimate.run
    due = estimate.within(*period)
    offer = estimate.tariff.offers[0]
    gpus = offer.billed_gpus(run.num_gpus)
    covered = {charge.start for charge in estimate.actual if charge.kind == ChargeKind.COVER}
    hours = [charge for charge in estimate.actual if charge.kind == ChargeKind.GPU]
    paused = (charge.end for charge in estimate.actual if charge.kind == ChargeKind.STOPPED_VOLUME)
    return ExpectedRun(
        id=run.pk,
        job_id=run.job_id,
        group_id=run.job.group_id,
        name=run.job.name,
        team_id=run.team_id,
        owner_id=run.owner_id,
        project=run.project,
        kind=run.job.kind,
        gpu_type=run.pool.gpu_type.name,
        location=plain(run.pool.site.location),
        purchase=COMMITTED if offer.is_prepaid else run.pool.purchase,
        gpus=gpus,
        start=estimate.start,
        end=hours[-1].end,
        kept_until=max(paused, default=hours[-1].end),
        prices=[
            (each.start, each.end, ZERO if each.start in covered else each.rate * factor(each))
            for each in hours
        ],
        planned={part: billed(due.planned, kinds) for part, kinds in PARTS.items()},
        own_planned=own_total(due.planned),
        actual_gpu=billed(due.actual, GPU_KINDS),
        disk_price=billed(estimate.actual, POD_DISKS) / gpus / (estimate.end - estimate.start),
        is_forecast=any(each.is_forecast for each in estimate.tariff.offers),
        is_confirmed=run.trust == Trust.CONFIRMED,
        is_released=run.end_confirmed,
        billed_elsewhere=elsewhere,
    )


class QuoteBook:
    """A provider's quotes, for checking the machines that no run accounts for."""

    def __init__(self, provider_id: int, converter: Converter) -> None:
        self.converter = converter
        self.by_type: defaultdict[tuple[str, str], list[Quote]] = defaultdict(list)
        self.products: dict[str, Quote] = {}
        quotes = Quote.objects.filter(site__provider=provider_id, commitment=None)
        for quote in quotes.select_related("site", "gpu_type").order_by("valid_from", "pk"):
            self.products[plain(quote.product)] = quote
            if quote.forecast is None:
                self.by_type[quote.gpu_type.name, quote.purchase].append(quote)
        self._prices = cache(self._look_up_prices)

    def highest_price(self, machine: Machine, purchase: str, span: Span) -> Decimal | None:
        """The highest quoted price, so that no flag comes from picking the wrong quote."""
        prices = self._prices(machine.gpu_type, purchase, machine.location, plain(machine.product))
        return max((price for start, end, price in prices if start < span[1] and end > span[0]), default=None)

    def _look_up_prices(self, gpu_type: str, purchase: str, location: str, product: str) -> list[TimedPrice]:
        of_type = self.by_type[gpu_type, purchase]
        quotes = [quote for quote in of_type if is_same_location(location, plain(quote.site.location))]
        lines = defaultdict(list)
        for quote in [quote for quote in quotes if plain(quote.product) == product] or quotes:
            lines[*quote.pool_key, quote.weekly].append(quote)
        periods = []
        for line in lines.values():
            for index, quote in enumerate(line):
                # A price list without dates is the best there is for the time before it came, too.
                start = 0 if quote.is_undated and not index else instant(quote.valid_from)
                successors = (instant(each.valid_from) for each in line[index + 1 :] if not each.valid_until)
                end = min(instant(quote.valid_until_or_never), next(successors, FOREVER))
                if conversion := self.converter.conversion(quote.currency):
                    periods.append((start, end, quote.price_per_gpu_hour * conversion.factor))
        return periods
