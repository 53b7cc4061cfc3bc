"""The jobs in the replayed days of a log, completed with the assumptions."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from core.imports.errors import Unreadable
from core.slots import DAY, HOUR
from planner.models import PlanningRules
from planner.simulation.replay.assumptions import Assumptions, ReplayConfig
from planner.simulation.replay.logs import LoggedJob
from planner.states import KINDS_WITH_DEADLINE, Kind

MAX_JOBS = 300_000  # A replay needs about 5 kB for each.


@dataclass(frozen=True, slots=True, kw_only=True)
class Arrival:
    """A job in the replay. Times are seconds from its start. No policy sees the true run time, `seconds`.

    `needs` has further fields of its `JobSnapshot`, such as its memory and its sites.
    """

    submit: int
    seconds: int
    estimate: int | None
    gpus: int
    team: str
    kind: str
    value: float
    deadline: int | None = None
    checkpointable: bool = False
    preemptible: bool = False
    own_only: bool = False
    is_time_limit: bool = False  # The estimate is one.
    name: str = ""
    needs: Mapping[str, Any] = field(default_factory=dict)


def arrivals_in(jobs: Sequence[LoggedJob], config: ReplayConfig, rules: PlanningRules) -> list[Arrival]:
    """The jobs of the chosen days. An earlier one that still runs arrives at the start, with its rest."""
    start, end = config.from_day * DAY, (config.from_day + config.days) * DAY
    arrivals = [
        _arrival(job, start, config.assumptions, rules, random.Random(f"{config.assumptions.seed} {number}"))
        for number, job in enumerate(jobs)
        if job.submit < end and (job.submit >= start or job.submit + job.seconds > start)
    ]
    if not any(start <= job.submit < end for job in jobs):
        last = int(jobs[-1].submit // DAY)
        raise Unreadable(f"No job was submitted in those days. The log has days 0 to {last}.")
    if len(arrivals) > MAX_JOBS:
        message = f"Those days have {len(arrivals):,} jobs, and the limit is {MAX_JOBS:,}. Take fewer days."
        raise Unreadable(message)
    return arrivals


def gpu_hours(arrivals: Sequence[Arrival], days: int) -> float:
    """The GPU hours that the jobs would use in those days if none waited."""
    return sum(each.gpus * min(each.seconds, days * DAY - each.submit) for each in arrivals) / HOUR


def _arrival(
    job: LoggedJob, start: int, assumed: Assumptions, rules: PlanningRules, rng: random.Random
) -> Arrival:
    shares = {Kind.TRAINING: assumed.training, Kind.FINETUNE: assumed.finetune, Kind.BATCH: assumed.batch}
    shares[Kind.EXPERIMENT] = max(0, 100 - sum(shares.values()))
    drawn = rng.choices(list(shares), list(shares.values()))[0]
    kind = job.kind or (Kind.BATCH if job.deadline and drawn not in KINDS_WITH_DEADLINE else drawn)
    has_checkpoints = rng.random() * 100 < assumed.checkpoints and kind in (Kind.TRAINING, Kind.BATCH)
    team = rng.randrange(assumed.teams) + 1
    error = rng.lognormvariate(0, assumed.estimate_error / 100)
    done = max(0, start - job.submit)
    submit = int(max(0, job.submit - start))
    seconds = math.ceil(job.seconds - done)
    limit = max(0, (job.limit or 0) - done)
    estimate = math.ceil(limit or seconds * error)
    deadline = None
    if job.deadline:
        deadline = max(submit, int(job.deadline - start))
    elif kind in KINDS_WITH_DEADLINE:
        deadline = int(submit + assumed.deadline_factor * estimate + assumed.deadline_hours * HOUR)
    return Arrival(
        submit=submit,
        seconds=seconds,
        estimate=estimate,
        gpus=job.gpus,
        team=job.team or f"team-{team}",
        kind=str(kind),
        value=float(rules.value_of(kind)),
        deadline=deadline,
        checkpointable=has_checkpoints,
        preemptible=has_checkpoints and assumed.preemptible,
        own_only=kind == Kind.EXPERIMENT and not rules.experiments_may_rent,
        is_time_limit=limit > 0,
        needs={"checkpoint_seconds": 60 * rules.checkpoint_minutes},
    )
