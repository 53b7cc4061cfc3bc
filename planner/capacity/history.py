"""The demand of a question: a log's jobs, or those that the installation has run."""

import math
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import groupby
from operator import attrgetter
from typing import Any

from core.imports.errors import Unreadable
from core.slots import DAY, HOUR, instant
from fleet.choices import Platform
from planner.capacity.demand import MAX_DAYS, Demand, demand_of_log, recent_part
from planner.models import PlanningRules, Run
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replay.logs import Log
from planner.simulation.replay.workload import Arrival, arrivals_in
from planner.states import Kind, Trust

NO_HISTORY = "No run is on record for the last year. Choose a job log, or import a cluster's history."
RUN_COLUMNS = ("job", "starts_at", "ends_at", "num_gpus", "gpu_share", "speed", "trust", "team__name")
JOB_COLUMNS = (
    "submitted_at",
    "not_before",
    "deadline",
    "kind",
    "checkpointable",
    "min_memory_gb",
    "platform",
)


def logged_demand(log: Log) -> Demand:
    """What the log does not say is filled in as for a replay, but every job may rent."""
    rules = PlanningRules.load()
    rules.experiments_may_rent = True
    demand = demand_of_log(
        arrivals_in(log.jobs, ReplayConfig(days=int(log.jobs[-1].submit // DAY) + 1), rules)
    )
    return replace(demand, notes=(*log.notes, *demand.notes))


def past_runs(now: datetime) -> Any:
    runs = Run.objects.filter(starts_at__lt=now, ends_at__gt=now - timedelta(days=MAX_DAYS))
    return runs.exclude(trust=Trust.DISMISSED)


def own_demand(now: datetime, speed: float) -> Demand:
    """Each job at the time when it could first have started, with its run time on GPUs of that speed."""
    rules = PlanningRules.load()
    values = {kind.value: float(rules.value_of(kind)) for kind in Kind}
    columns = (*RUN_COLUMNS, *(f"job__{name}" for name in JOB_COLUMNS))
    rows = past_runs(now).order_by("job", "starts_at").values_list(*columns, named=True)
    arrivals, assumed = [], 0
    for _, group in groupby(rows.iterator(), attrgetter("job")):
        if runs := [each for each in group if each.ends_at > each.starts_at and each.num_gpus]:
            assumed += runs[0].trust == Trust.ASSUMED
            is_service = runs[0].job__kind == Kind.INFERENCE
            arrivals += (
                [_service(each, speed, values) for each in runs]
                if is_service
                else [_job(runs, speed, values)]
            )
    if not arrivals:
        raise Unreadable(NO_HISTORY)
    arrivals.sort(key=attrgetter("submit"))
    end = instant(now)
    days = min(MAX_DAYS, max(1, (end - arrivals[0].submit) // DAY))
    note = f"{assumed:,} of the past jobs are only assumed to have run as planned."
    return recent_part(arrivals, end - days * DAY, end, (note,) if assumed else ())


def _work(run: Any, speed: float) -> float:
    """In GPU seconds at that speed. A slice counts as its fraction."""
    return float(
        (run.ends_at - run.starts_at).total_seconds() * run.num_gpus * run.gpu_share * run.speed / speed
    )


def _job(runs: list[Any], speed: float, values: dict[str, float]) -> Arrival:
    first, gpus = runs[0], max(each.num_gpus for each in runs)
    ready = max(first.job__submitted_at, first.job__not_before or first.job__submitted_at)
    platform = first.job__platform if first.job__platform in Platform.values else ""
    seconds = max(1, round(sum(_work(each, speed) for each in runs) / gpus))
    return Arrival(
        submit=instant(min(ready, first.starts_at)),
        seconds=seconds,
        estimate=seconds,
        gpus=gpus,
        team=first.team__name,
        kind=first.job__kind,
        value=values[first.job__kind],
        deadline=first.job__deadline and instant(first.job__deadline),
        checkpointable=first.job__checkpointable,
        needs={"min_memory_gb": first.job__min_memory_gb or 0, "platform": platform},
    )


def _service(run: Any, speed: float, values: dict[str, float]) -> Arrival:
    """Online inference cannot be put off, so it is a job that is due an hour after its end."""
    gpus = math.ceil(run.num_gpus * run.gpu_share * run.speed / speed - 1e-9)
    submit, seconds = instant(run.starts_at), max(1, round(_work(run, speed) / gpus))
    return Arrival(
        submit=submit,
        seconds=seconds,
        estimate=seconds,
        gpus=gpus,
        team=run.team__name,
        kind=Kind.FINETUNE,
        value=values[Kind.FINETUNE],
        deadline=submit + seconds + HOUR,
    )
