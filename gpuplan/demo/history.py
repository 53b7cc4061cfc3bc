"""Invented jobs that are over, stored with their runs as if gpuplan had followed them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from core.models import Installation, Team
from core.slots import HOUR, Instant, to_datetime
from fleet.currencies import Converter
from fleet.models import Pool, Purchase, Quote
from fleet.models.quotes import POOL_KEY
from fleet.quote_schedule import by_pool_key, offers_of
from fleet.services.quotes import quotes_mark_used
from fleet.tariff import Tariff
from planner.jobs.models import DISKS
from planner.models import Job, Run
from planner.states import JobState, Kind, RunState, Trust


@dataclass
class PastJob:
    """`stays` has the start and end of each run. All but the last failed and lost `lost_seconds`."""

    name: str
    team: Team
    pool: Pool
    gpus: int
    stays: Sequence[tuple[Instant, Instant]]
    kind: str = Kind.FINETUNE
    waited_seconds: int = 0
    overrun_seconds: int = 0
    lost_seconds: int = 0
    is_confirmed: bool = True
    fields: dict[str, Any] = field(default_factory=dict)  # of the job


def record_history(past: Sequence[PastJob]) -> list[Run]:
    installation = Installation.load()
    lines, runs = by_pool_key(Quote.objects.all(), to_datetime(0)), list[Run]()
    converters: dict[object, Converter] = {}
    for each, job in zip(past, Job.objects.bulk_create(map(_job, past)), strict=True):
        for start, end in each.stays:
            tariff, day = None, to_datetime(start).date()
            if each.pool.purchase != Purchase.OWN:
                converter = converters.setdefault(day, Converter(installation.currency, day))
                quotes = lines[tuple(getattr(each.pool, name) for name in POOL_KEY)]
                offers = offers_of(quotes, converter, installation.zone, start, start)
                tariff = Tariff.covering(offers, start, end)
            runs.append(_run(each, job, start, end, tariff))
        job.planned_cost = sum(run.cost for run in runs[-len(each.stays) :])
    Job.objects.bulk_update({run.job for run in runs if run.cost}, ["planned_cost"], batch_size=200)
    quotes_mark_used({offer["quote_id"] for run in runs for offer in run.tariff or ()})
    return Run.objects.bulk_create(runs)


def _job(past: PastJob) -> Job:
    start, end = past.stays[0][0], past.stays[-1][1]
    lost = past.lost_seconds * (len(past.stays) - 1)
    hours = (sum(until - since for since, until in past.stays) - lost) / HOUR
    return Job(
        name=past.name,
        team=past.team,
        kind=past.kind,
        gpus=past.gpus,
        work=hours * past.gpus * (past.pool.gpu_type.speed or 1),
        platform="any",
        submitted_at=to_datetime(start - past.waited_seconds),
        state=JobState.COMPLETED,
        closed_at=to_datetime(end),
        planned_start=to_datetime(start),
        planned_finish=to_datetime(end),
        planned_pool=past.pool,
        **{"gpu_type": past.pool.gpu_type, "hours": round(hours, 2), "min_memory_gb": 0} | past.fields,
    )


def _run(past: PastJob, job: Job, start: Instant, end: Instant, tariff: Tariff | None) -> Run:
    is_last, speed = end == past.stays[-1][1], past.pool.gpu_type.speed or 1
    lost = 0 if is_last else past.lost_seconds
    return Run(
        job=job,
        team=past.team,
        owner=job.submitted_by,
        project=job.project,
        **{name: getattr(job, name) for name in DISKS},
        pool=past.pool,
        num_gpus=past.gpus,
        speed=speed,
        state=RunState.COMPLETED if is_last else RunState.FAILED,
        trust=Trust.CONFIRMED if past.is_confirmed else Trust.ASSUMED,
        end_confirmed=past.is_confirmed,
        prepared_at=to_datetime(start),
        starts_at=to_datetime(start),
        ends_at=to_datetime(end),
        planned_start=to_datetime(start),
        planned_end=to_datetime(end - past.overrun_seconds if is_last else end),
        resume_seconds=0,
        completes=is_last,
        work_kept=(end - start - lost) / HOUR * past.gpus * speed,
        work_lost=lost / HOUR * past.gpus * speed,
        tariff=tariff.to_json() if tariff else None,
        cost=round(tariff.cost(past.gpus, start, end), 6) if tariff else Decimal(0),
    )
