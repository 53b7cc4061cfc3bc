"""What waiting and spot have saved: each finished job is compared with starting at once, on demand."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from functools import cache
from itertools import chain
from zoneinfo import ZoneInfo

from django.db.models import Exists, OuterRef, QuerySet, prefetch_related_objects

from billing.models import Entry
from billing.selectors.runs import EXTRA_KINDS, current_matches
from billing.states import Basis, Part
from core.models import Installation
from core.money import ZERO, total
from core.slots import HOUR, Instant, instant, round_up, to_datetime
from fleet.currencies import Converter
from fleet.expected_charges import ChargeKind, RentalUsage, charges_for
from fleet.models import Pool, Purchase, Quote
from fleet.models.quotes import POOL_KEY
from fleet.quote_schedule import by_pool_key, offers_of
from fleet.tariff import Tariff
from planner.models import Job, Run
from planner.runs.estimates import HAS_RUN, Estimate, estimates_of, own_total
from planner.states import JobState, Kind, RunState, Trust

WAITED_SECONDS = HOUR
AMOUNTS = ("expected", "amortized", "gpu_amount", *EXTRA_KINDS)


@dataclass(frozen=True)
class JobSavings:
    """In the installation's currency. A saving is None where `doubt` says that nothing is comparable."""

    job: Job
    waited_hours: float
    gpu_hours: Decimal
    useful_hours: Decimal
    recomputed_hours: Decimal
    interruptions: int
    met_deadline: bool | None
    paid: Decimal
    is_billed: bool
    from_timing: Decimal | None = None
    from_spot: Decimal | None = None
    baseline: str = ""
    doubt: str = ""

    @property
    def saving(self) -> Decimal | None:
        if self.from_timing is None or self.from_spot is None:
            return None
        return self.from_timing + self.from_spot


def outcomes_between(
    jobs: QuerySet[Job], start: datetime, end: datetime, now: datetime
) -> tuple[list[JobSavings], int]:
    """The savings of completed jobs that used spot or waited, and how many more have assumed runs."""
    done = jobs.filter(state=JobState.COMPLETED, closed_at__gte=start, closed_at__lt=end)
    runs = Run.objects.filter(job__in=done.exclude(kind=Kind.INFERENCE))
    by_job = defaultdict(list)
    for estimate in estimates_of(runs, now):
        if not estimate.tariff.offers[0].is_prepaid:
            by_job[estimate.run.job].append(estimate)
    deferred = [each for each in by_job.values() if _used_spot(each) or _waited(each) >= WAITED_SECONDS]
    certain = [each for each in deferred if all(estimate.run.is_certain for estimate in each)]
    prefetch_related_objects([each[0].run.job for each in certain], "team")
    calculator = _SavingsCalculator(certain, now)
    return [calculator.outcome(each) for each in certain], len(deferred) - len(certain)


def _submitted(job: Job) -> Instant:
    """When it was submitted, or its earliest start: waiting for that is not the planner's doing."""
    return round_up(instant(max(job.submitted_at, job.not_before or job.submitted_at)))


def _waited(estimates: Sequence[Estimate]) -> int:
    return max(0, estimates[0].start - _submitted(estimates[0].run.job))


def _used_spot(estimates: Sequence[Estimate]) -> bool:
    return any(estimate.run.pool.purchase == Purchase.SPOT for estimate in estimates)


def _hours(estimate: Estimate) -> tuple[Decimal, Decimal]:
    """Its GPU hours, and those of them that were lost."""
    run = estimate.run
    lost = Decimal(str(round(run.work_lost / run.speed, 6)))
    return Decimal(run.num_gpus * (estimate.end - estimate.start)) / HOUR, lost


class _SavingsCalculator:
    def __init__(self, by_job: Sequence[Sequence[Estimate]], now: datetime) -> None:
        jobs = [estimates[0].run.job for estimates in by_job]
        self.installation = Installation.load()
        since = to_datetime(min(map(_submitted, jobs), default=0))
        quotes = Quote.objects.filter(not_planned="")
        self._lines_at = cache(lambda site, gpu: by_pool_key(quotes.filter(site=site, gpu_type=gpu), since))
        self._converter_on = cache(lambda day: Converter(self.installation.currency, day))
        self._quote = cache(lambda pk: Quote.objects.get(pk=pk))
        names = {job.name for job in jobs if job.group_id is None}
        namesakes = Run.objects.filter(HAS_RUN, job__name__in=names, job__state=JobState.COMPLETED)
        on_demand = namesakes.filter(state=RunState.COMPLETED, pool__purchase=Purchase.ON_DEMAND)
        self.on_demand_runs = defaultdict(list)
        for estimate in estimates_of(on_demand, now):
            run = estimate.run
            if run.is_certain and run.work_kept and not estimate.tariff.offers[0].is_prepaid:
                self.on_demand_runs[run.team_id, run.job.name].append(estimate)
        matches = current_matches().filter(is_doubtful=False, reconciliation__invoice__basis=Basis.BILLED)
        estimates = chain(*by_job, *self.on_demand_runs.values())
        matches = matches.filter(run__in={estimate.run.pk for estimate in estimates})
        entries = Entry.objects.filter(
            reconciliation=OuterRef("reconciliation"), subject_key=OuterRef("subject_key")
        )
        has_more_hours = Exists(entries.filter(part=Part.HOURS, size__gte=1))
        overrun = matches.filter(has_more_hours, run__trust=Trust.ASSUMED)
        self.overrun_ids = set(overrun.values_list("run", flat=True))
        self.billed = defaultdict[tuple[int, str], Decimal](Decimal)
        for run_id, rate, *amounts in matches.values_list("run", "reconciliation__exchange_rate", *AMOUNTS):
            for name, amount in zip(AMOUNTS, amounts, strict=True):
                self.billed[run_id, name] += amount * (rate or ZERO)

    def outcome(self, estimates: Sequence[Estimate]) -> JobSavings:
        runs = [estimate.run for estimate in estimates]
        job = runs[0].job
        hours, lost = (total(column) for column in zip(*map(_hours, estimates), strict=True))
        resuming = Decimal(sum(run.num_gpus * run.resume_seconds for run in runs)) / HOUR
        outcome = JobSavings(
            job=job,
            waited_hours=_waited(estimates) / HOUR,
            gpu_hours=hours,
            useful_hours=max(ZERO, hours - lost - resuming),
            recomputed_hours=lost,
            interruptions=sum(run.work_lost > 0 for run in runs),
            met_deadline=not job.is_late if job.deadline else None,  # as `scheduling.lateness` decided
            paid=total(map(self._paid, estimates)),
            is_billed=all(run.is_billed for run in runs),
        )
        if any(run.pk in self.overrun_ids for run in runs):
            return replace(
                outcome, doubt="Its invoice has more hours than were assumed. Report its real times."
            )
        if len({(run.pool.site_id, run.pool.gpu_type_id) for run in runs}) > 1:
            return replace(outcome, doubt="It ran on several GPU types or sites.")
        return self._compared(outcome, estimates)

    def _paid(self, estimate: Estimate) -> Decimal:
        """Its cost at its frozen exchange rate, like its baseline, so that currencies save nothing."""
        billed = {name: self.billed[estimate.run.pk, name] for name in AMOUNTS}
        gpu = own_total(estimate.actual, (ChargeKind.GPU,))
        if billed["expected"]:
            gpu *= (billed["amortized"] or billed["gpu_amount"]) / billed["expected"]
        extras = (billed[name] or own_total(estimate.actual, kinds) for name, kinds in EXTRA_KINDS.items())
        return gpu + total(extras)

    def _compared(self, outcome: JobSavings, estimates: Sequence[Estimate]) -> JobSavings:
        """Add its savings. Reruns count against spot, and resuming after a planned pause against timing."""
        pool = max(estimates, key=lambda estimate: _hours(estimate)[0]).run.pool
        at_once = self._cost_at_once(outcome, estimates[0], pool, pool.purchase)
        if at_once is None:
            return replace(outcome, doubt="No quote for it held when it was submitted.")
        if not _used_spot(estimates):
            return replace(outcome, from_timing=at_once - outcome.paid, from_spot=ZERO, baseline="Quotes")
        reruns = outcome.paid * outcome.recomputed_hours / outcome.gpu_hours
        outcome = replace(outcome, from_timing=at_once - (outcome.paid - reruns))
        baseline = "A real on-demand run"
        if (on_demand := self._cost_of_namesake(outcome.job, estimates)) is None:
            baseline = "Quotes"
            on_demand = self._cost_at_once(outcome, estimates[0], pool, Purchase.ON_DEMAND)
        if on_demand is None:
            return replace(outcome, doubt="Its site had no on-demand price for this GPU type.")
        return replace(outcome, from_spot=on_demand - at_once - reruns, baseline=baseline)

    def _cost_of_namesake(self, job: Job, estimates: Sequence[Estimate]) -> Decimal | None:
        """What the nearest on-demand run of the same name, team and GPU type cost, for the same work."""
        first = estimates[0]
        others = (
            each
            for each in self.on_demand_runs[job.team_id, job.name]
            if each.run.job_id != job.pk and each.run.pool.gpu_type_id == first.run.pool.gpu_type_id
        )
        nearest = min(others, key=lambda each: abs(each.start - first.start), default=None)
        if nearest is None:
            return None
        scale = sum(each.run.work_kept for each in estimates) / nearest.run.work_kept
        return self._paid(nearest) * Decimal(str(round(scale, 9)))

    def _cost_at_once(self, job: JobSavings, first: Estimate, pool: Pool, purchase: str) -> Decimal | None:
        """The least that its useful hours would have cost in one go on submission, with disks and data."""
        run = first.run
        start = _submitted(run.job)
        end = start + max(1, round(job.useful_hours * HOUR / run.num_gpus))
        disks = (run.container_disk_gb, run.volume_disk_gb, run.network_volume_gb)
        copied = Decimal(str(run.copied_gb))
        converter = self._converter_on(to_datetime(first.start).date())
        zone = ZoneInfo(pool.site.time_zone) if pool.site.time_zone else self.installation.zone
        frozen = {self._quote(offer.quote_id).currency: offer.exchange_rate for offer in first.tariff.offers}
        costs = []
        for line, quotes in self._lines_at(pool.site_id, pool.gpu_type_id).items():
            is_same = line == tuple(getattr(pool, name) for name in POOL_KEY)
            if line[2] != purchase or (purchase == pool.purchase and not is_same):
                continue
            tariff = Tariff.covering(offers_of(quotes, converter, zone, start, start), start, end)
            if tariff and not tariff.offers[0].is_prepaid:
                stay = RentalUsage(tariff, run.num_gpus, start, end, None, *disks, copied, run.copy_cost)
                used = {offer.quote_id: self._quote(offer.quote_id) for offer in tariff.offers}
                charges = charges_for(stay, used, {}, self.installation.currency)
                amounts = (each.amount * frozen.get(each.currency, each.exchange_rate) for each in charges)
                costs.append(total(amounts))
        return min(costs, default=None)
