"""What a finished job should ask for next time."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from django.db.models import Q, QuerySet
from django.urls import reverse

from core.models import User
from core.money import format_money, to_cents
from core.slots import HOUR, SLOT
from core.text import count, duration
from fleet.models import GpuType, SharedNodes
from fleet.sharing.mig import profiles_for, smallest_profile
from fleet.sharing.slices import Size
from fleet.tariff import Tariff
from planner.jobs.forecasts import working_hours
from planner.jobs.selectors import visible_jobs
from planner.models import Job, Run
from planner.runs.estimates import HAS_RUN
from planner.states import JobState, Kind, Trust
from planner.usage.prices import IdlePrices
from planner.usage.utilization import RunUse, UseTotals, runs_with_members, uses_of

HEADROOM = 1.1
# With less of a job measured, its peak may have been missed.
LEAST_COVERAGE = 0.8
# An estimate that is off by less than this share is as good as estimates get.
TOLERANCE = 0.25
MOST_JOBS = 1000
# What would do, the fields that ask for it, and the GPUs that it counts as.
SmallerSize = tuple[str, dict[str, Any], float]


@dataclass(frozen=True)
class SizingFinding:
    text: str
    changes: dict[str, Any]
    saved_gpu_hours: float = 0
    saving: Decimal | None = None


@dataclass(frozen=True)
class SizingAdvice:
    """`changes` are fields of the next submission. Savings are for one like it."""

    job: Job
    findings: list[str]
    changes: dict[str, Any]
    saved_gpu_hours: float
    saving: Decimal | None

    @property
    def submit_url(self) -> str:
        return f"{reverse('job-add')}?like={self.job.pk}&right-sized=1"


def recent_advice(user: User, since: datetime, now: datetime) -> list[SizingAdvice]:
    """Advice on the latest job of each name, if that is completed."""
    jobs = visible_jobs(user).filter(group=None).exclude(kind=Kind.INFERENCE)
    recent = jobs.filter(Q(closed_at=None) | Q(closed_at__gte=since)).exclude(state=JobState.CANCELLED)
    rows = recent.order_by("submitted_at", "pk").values_list("pk", "team", "name", "state")
    latest = {(team, name): (pk, state) for pk, team, name, state in rows}
    done = sorted(pk for pk, state in latest.values() if state == JobState.COMPLETED)[-MOST_JOBS:]
    found = advice_for(list(jobs.filter(pk__in=done)), now)
    return sorted(found, key=lambda each: (-(each.saving or 0), -each.saved_gpu_hours, -each.job.pk))


def advice_on(job: Job, now: datetime) -> SizingAdvice | None:
    """A part of a sweep is submitted again with all of it, so the advice is the sweep's."""
    return next(advice_for([job.group or job], now), None)


def advice_for(jobs: Sequence[Job], now: datetime) -> Iterator[SizingAdvice]:
    jobs = [job for job in jobs if job.state == JobState.COMPLETED and job.kind != Kind.INFERENCE]
    if not jobs:
        return
    runs = runs_with_members(jobs)
    prices = IdlePrices()
    types = GpuType.objects.in_bulk()
    groups = list(SharedNodes.objects.filter(pool__retired_at=None).select_related("pool__gpu_type"))
    confirmed = confirmed_runs(runs)
    uses = defaultdict[int, list[RunUse]](list)
    for use in uses_of(runs, prices, 0, now):
        uses[use.run.job__group or use.run.job].append(use)
    for job in jobs:
        # Without a type, the size is for an A100, whose speed is 1.
        speed = (job.gpu_type and job.gpu_type.speed) or 1
        parts = {use.run.job for use in uses[job.pk]}
        timing = _timing(job, speed, [confirmed[part] for part in parts if part in confirmed])
        size = _size(job, uses[job.pk], types, groups, prices.currency)
        if not (findings := list(filter(None, (size, timing)))):
            continue
        changes = {name: value for finding in findings for name, value in finding.changes.items()}
        if (gpu_type := changes.get("gpu_type")) and gpu_type.speed and job.hours:
            hours = float(changes.get("hours") or job.hours)
            changes["hours"] = max(0.01, round(hours * speed / gpu_type.speed, 2))
        saved = (size.saved_gpu_hours, size.saving) if size else (0, None)
        yield SizingAdvice(job, [finding.text for finding in findings], changes, *saved)


def confirmed_runs(runs: QuerySet[Run]) -> dict[int, list[Any]]:
    """The runs of completed jobs, by job, if all are confirmed: an assumed one only repeats the estimate."""
    columns = ["job", "trust", "end_confirmed", "completes", "starts_at", "ends_at", "resume_seconds"]
    columns += ["num_gpus", "speed", "slice", "work_lost", "pool__gpu_type"]
    by_job = defaultdict[int, list[Any]](list)
    run: Any
    for run in runs.filter(HAS_RUN, job__state=JobState.COMPLETED).values_list(*columns, named=True):
        by_job[run.job].append(run)
    return {
        job: own
        for job, own in by_job.items()
        if all(run.trust == Trust.CONFIRMED and run.end_confirmed for run in own)
        and any(run.completes for run in own)
    }


def _timing(job: Job, speed: float, parts: list[list[Any]]) -> SizingFinding | None:
    """Correct the estimated run time. A sweep is judged by its longest member."""
    if job.is_external or not (parts and job.hours and job.gpus):
        return None
    work = max(sum(working_hours(run) * run.num_gpus * run.speed for run in runs) for runs in parts)
    hours = work / job.work_per_stated_hour
    if abs(hours - job.hours) < max(TOLERANCE * job.hours, SLOT / HOUR):
        return None
    is_plain = all(run.speed == speed and run.num_gpus == job.gpus for runs in parts for run in runs)
    took = duration(hours * HOUR) + ("" if is_plain else f", converted to {job.gpu_type or 'A100'}")
    subject = "Its longest job took" if job.is_group else "Took"
    text = f"{subject} {took}, not the {job.hours:g} h you estimated."
    return SizingFinding(text, {"hours": max(1, math.ceil(hours * 4 - 0.01)) / 4})


def _size(
    job: Job, uses: list[RunUse], types: dict[int, GpuType], groups: list[SharedNodes], currency: str
) -> SizingFinding | None:
    total = UseTotals()
    for use in uses:
        total.add(use.totals)
    ran_on = {use.run.pool__gpu_type for use in uses}
    if total.coverage < LEAST_COVERAGE or len(ran_on) != 1 or not job.gpus:
        return None
    gpu_type = types[ran_on.pop()]
    found = _fewer_gpus(job.gpus, total) if job.gpus > 1 else _part_of_gpu(job, total, gpu_type, groups)
    if found is None:
        return None
    text, changes, gpus = found
    freed = [
        (use.totals.allocated_hours * max(0, 1 - _paid_for(gpus, use) / use.gpus), use.price) for use in uses
    ]
    if not (hours := sum(each for each, _ in freed)):
        return None
    amounts = [price * Decimal(f"{each:.4f}") for each, price in freed if price is not None]
    saving = to_cents(sum(amounts, Decimal(0))) if amounts else None
    saved = format_money(saving, currency) if saving else f"{hours:,.1f} GPU hours"
    return SizingFinding(f"{text} would do, saving {saved}.", changes, hours, saving)


def _paid_for(gpus: float, use: RunUse) -> float:
    """The GPUs that would be billed: a rented machine is paid for whole, and a slice is never rented."""
    tariff = Tariff.from_json(use.run.tariff)
    return tariff.offers[0].billed_gpus(math.ceil(gpus)) if tariff and gpus >= 1 else gpus


def _fewer_gpus(gpus: int, total: UseTotals) -> SmallerSize | None:
    """The fewer GPUs that would do. One that was never measured may have worked, so it is kept."""
    unseen = math.floor(gpus * (1 - total.coverage) + 0.01)
    working = math.ceil((total.peak_working or 0) - 0.01)
    if not working or (needed := working + unseen) > gpus * (1 - TOLERANCE):
        return None
    text = f"At most {working} of its {gpus} GPUs worked at a time: {count(needed, 'GPU')}"
    return text, {"gpus": needed}, needed


def _part_of_gpu(
    job: Job, total: UseTotals, gpu_type: GpuType, groups: list[SharedNodes]
) -> SmallerSize | None:
    if total.peak_memory_gb is None or not total.peak_compute or not gpu_type.memory_gb:
        return None
    memory = max(1, math.ceil(total.peak_memory_gb * HEADROOM))
    share = math.ceil(total.peak_compute * HEADROOM * 100) / 100
    size = Size(memory, share, job.needs_isolation)
    on_offer = [
        kind
        for group in groups
        if group.pool.gpu_type == gpu_type and group.serves(job.team_id)
        for kind in group.kinds
        if not kind.blocker(size) and kind.gpu_fraction * kind.slowdown < 1
    ]
    # A slice that shared nodes offer now comes before one that they could be set up for.
    if kind := min(on_offer, key=lambda kind: kind.gpu_fraction, default=None):
        what, fraction = f"a {kind.name} slice", kind.gpu_fraction * kind.slowdown
    elif profile := smallest_profile(gpu_type.name, gpu_type.memory_gb, memory, share):
        what, fraction = f"a {profile.name} slice", profile.gpu_fraction
    elif (fraction := max(share, memory / gpu_type.memory_gb)) <= 0.5 and not (
        job.needs_isolation or profiles_for(gpu_type.name, gpu_type.memory_gb)
    ):
        what = f"{fraction * 100:.0f} % of a shared {gpu_type}"
    else:
        return None
    if job.gpu_share and share > job.gpu_share * (1 - TOLERANCE):
        return None
    changes: dict[str, Any] = {"gpu_share": share, "min_memory_gb": memory}
    changes |= {"gpu_type": gpu_type} if gpu_type != job.gpu_type else {}  # The share is of that type.
    peak = f"{round(total.peak_memory_gb, 1):g} GB and {total.peak_compute * 100:.0f} % compute"
    return f"Peaked at {peak}: {what}", changes, fraction
