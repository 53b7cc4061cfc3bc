"""Corrected speeds of GPU types, from jobs that have run on several."""

import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from statistics import median
from typing import Any

from django.db import transaction

from core.errors import Conflict
from core.locks import lock_writes
from core.models import User
from core.services import audit
from core.slots import SLOT_HOURS
from fleet.models import GpuType
from planner.jobs.forecasts import working_hours
from planner.models import Job, Run
from planner.states import JobState, Kind
from planner.usage.sizing import confirmed_runs

LOOK_BACK = timedelta(days=90)
TOLERANCE = 0.1
# Jobs count as the same if they agree in all of these.
SAME_JOB_FIELDS = ("team", "name", "kind", "gpus", "hours", "gpu_type", "image", "command", "environment")
MOST_JOBS = 20_000


@dataclass(frozen=True)
class SpeedCorrection:
    """`lowest` and `highest` are what single jobs suggest."""

    gpu_type: GpuType
    speed: float
    lowest: float
    highest: float
    jobs: list[str]


def speed_corrections(now: datetime) -> list[SpeedCorrection]:
    types = GpuType.objects.exclude(speed=None).in_bulk()
    speeds = {pk: each.speed or 1 for pk, each in types.items()}
    implied = defaultdict[int, list[tuple[float, str]]](list)
    for (_, name, *_), by_type in _gpu_hours(now).items():
        hours = {pk: median(each) for pk, each in by_type.items() if pk in types}
        if len(hours) > 1:
            # Speeds are relative to the A100, so the type nearest to it is the reference.
            base = min(hours, key=lambda pk: (abs(math.log(speeds[pk])), pk))
            for pk in hours.keys() - {base}:
                implied[pk].append((speeds[base] * hours[base] / hours[pk], name))
    found = []
    for pk, evidence in implied.items():
        values = [round(speed, 2) for speed, _ in evidence]
        if abs((speed := round(median(values), 2)) / speeds[pk] - 1) > TOLERANCE and speed:
            names = sorted(name for _, name in evidence)
            found.append(SpeedCorrection(types[pk], speed, min(values), max(values), names))
    return sorted(found, key=lambda each: each.gpu_type.name)


@transaction.atomic
def speed_correct(gpu_type_id: int, *, by: User, now: datetime) -> SpeedCorrection:
    lock_writes()
    for correction in speed_corrections(now):
        if correction.gpu_type.pk == gpu_type_id:
            correction.gpu_type.speed = correction.speed
            audit.save(correction.gpu_type, by=by, now=now)
            return correction
    raise Conflict("The runs suggest no other speed for this GPU type.", code="stale")


def _gpu_hours(now: datetime) -> dict[tuple[Any, ...], dict[int, list[float]]]:
    """For each job that was repeated, by GPU type, what it took each time."""
    done = Job.objects.filter(state=JobState.COMPLETED, closed_at__gte=now - LOOK_BACK, is_external=False)
    alike = defaultdict[tuple[Any, ...], list[int]](list)
    for pk, *same in done.exclude(kind=Kind.INFERENCE).values_list("pk", *SAME_JOB_FIELDS)[:MOST_JOBS]:
        alike[tuple(map(str, same))].append(pk)
    repeated = {pk: same for same, jobs in alike.items() if len(jobs) > 1 for pk in jobs}
    found = defaultdict[tuple[Any, ...], dict[int, list[float]]](lambda: defaultdict(list))
    for pk, runs in confirmed_runs(Run.objects.filter(job__in=repeated)).items():
        is_comparable = len({run.pool__gpu_type for run in runs}) == 1 and not any(run.slice for run in runs)
        if is_comparable and sum(map(working_hours, runs)) >= SLOT_HOURS:  # Shorter ones mostly start up.
            gpu_hours = sum(working_hours(run) * run.num_gpus for run in runs)
            found[repeated[pk]][runs[0].pool__gpu_type].append(gpu_hours)
    return found
