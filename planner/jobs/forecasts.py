"""Gives a job its expected run time, from its team's finished jobs."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import quantiles
from typing import Any

from django.db.models import F, QuerySet

from core.prepared import prepared
from core.slots import HOUR
from planner.engine.rules import efficiency
from planner.jobs.models import MAX_HOURS
from planner.models import Job, Run
from planner.runs.models import CONFIRMED_COMPLETION
from planner.scheduling.run_times import HISTORY_JOBS, Finished, Submission, forecast
from planner.states import Trust

# A run time is compared with the estimate from this many jobs on.
FEWEST_COMPARED = 5


class Forecaster:
    """Reads each team's history once, however many of its jobs it is given."""

    def __init__(self) -> None:
        self._histories: dict[int, list[Finished]] = {}

    def history(self, team_id: int) -> list[Finished]:
        if team_id not in self._histories:
            self._histories[team_id] = history_of(team_id)
        return self._histories[team_id]

    def apply(self, job: Job, *, usual_hours: float | None = None) -> None:
        """Sets its `FORECAST_FIELDS`. `usual_hours` is what is assumed if it has no estimate."""
        speed, history = job.named_speed, self.history(job.team_id)
        stated = job.hours and job.hours * speed
        found = forecast(
            Submission(job.name, stated, job.is_external, job.is_due),
            history,
            usual_hours and usual_hours * speed,
        )
        if job.hours and stated:
            hours = job.hours * _allowed_factor(job, found.hours / stated)
        else:
            hours = found.hours / speed
        job.expected_hours, job.spread = min(hours, MAX_HOURS), found.spread
        job.work = job.expected_hours * job.work_per_stated_hour


def _allowed_factor(job: Job, learned: float) -> float:
    """A job that is right about its run time must not be refused or cut off for what others took."""
    if job.window_id and not job.checkpointable:  # It has to fit one opening.
        return 1.0
    can_be_cut_off = job.useless_after_deadline or (job.cost_ceiling is not None and not job.checkpointable)
    return max(1.0, learned) if can_be_cut_off else learned


def history_of(team_id: int) -> list[Finished]:
    """The team's latest jobs that were seen to complete. An assumed run only repeats what was expected."""
    by_job = defaultdict(list)
    for run in history_runs(team_id):
        by_job[run.job].append(run)
    known = (runs for _, runs in sorted(by_job.items()) if all(run.trust == Trust.CONFIRMED for run in runs))
    return [each for each in map(_finished, known) if each.hours > 0]


def history_runs(team_id: int) -> QuerySet[Run, Any]:
    latest = (
        prepared(Run).filter(CONFIRMED_COMPLETION, team=team_id, job__throughput=None).order_by("-ends_at")
    )
    runs = prepared(Run).filter(job__in=latest.values("job")[:HISTORY_JOBS], ends_at__gt=F("starts_at"))
    columns = ["job", "trust", "starts_at", "ends_at", "resume_seconds", "work_lost", "num_gpus", "speed"]
    columns += ["slice", "pool__gpu_type__speed", "job__gpu_type__speed"]
    columns += [f"job__{name}" for name in ("name", "gpus", "hours", "deadline", "is_external")]
    columns += ["job__chosen_gpus", "job__scaling_efficiency"]
    return runs.order_by().values_list(*columns, named=True)


def working_hours(run: Any) -> float:
    """The run's hours without the restart overhead and the lost work."""
    hours = ((run.ends_at - run.starts_at).total_seconds() - run.resume_seconds) / HOUR
    return float(max(0, hours - run.work_lost / (run.num_gpus * run.speed)))


def _finished(runs: list[Any]) -> Finished:
    row = runs[0]
    work = sum(working_hours(run) * run.num_gpus * _speed(run) for run in runs)
    if row.job__chosen_gpus:
        work *= efficiency(row.job__chosen_gpus, row.job__gpus, row.job__scaling_efficiency)
    # A time limit is by the clock, on whichever GPUs the scheduler chose.
    speed = _speed(row) if row.job__is_external else row.job__gpu_type__speed or 1
    stated = row.job__hours and row.job__hours * speed
    submission = Submission(row.job__name, stated, row.job__is_external, row.job__deadline is not None)
    return Finished(submission, work / (row.job__gpus or row.num_gpus))


def _speed(run: Any) -> float:
    """Today's, as for the estimate, so that a corrected speed skews no ratio. Only the run has a slice's."""
    return float(run.speed if run.slice else run.pool__gpu_type__speed or run.speed)


@dataclass(frozen=True)
class Accuracy:
    """Percentiles of the run time as a multiple of the estimate."""

    num_jobs: int
    p10: float
    median: float
    p90: float


def accuracy_of(team_id: int) -> Accuracy | None:
    """None while too few of the team's finished jobs have an estimate. A time limit is none."""
    pairs = ((each.submission, each.hours) for each in history_of(team_id))
    ratios = [hours / job.hours for job, hours in pairs if job.hours and not job.is_time_limit]
    if len(ratios) < FEWEST_COMPARED:
        return None
    deciles = quantiles(ratios, n=10, method="inclusive")
    return Accuracy(len(ratios), deciles[0], deciles[4], deciles[8])
