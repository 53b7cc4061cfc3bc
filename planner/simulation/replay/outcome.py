"""A policy's figures, from what became of each job."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from core.money import ZERO, to_cents, total
from core.slots import HOUR, Instant
from planner.scheduling.lateness import is_late
from planner.scheduling.snapshot import RunSnapshot
from planner.simulation.replay.fleets import SimulatedFleet
from planner.simulation.replay.simulation import SimulatedJob


def outcome_of(played: Sequence[SimulatedJob], simulated: SimulatedFleet, end: Instant) -> dict[str, Any]:
    """The figures at `end`. Undone work is what would have been done by then had no job waited."""
    start, runs = simulated.empty.now, [run for each in played for run in each.runs]
    rent, undone = to_cents(total(run.cost for run in runs)), ZERO
    for each in played:
        reachable = min(each.true_work, each.job.num_gpus * simulated.speed * (end - each.job.release) / HOUR)
        lost = max(0, reachable - sum(run.work_by(end) for run in each.runs))
        undone += Decimal(f"{lost * each.job.value:.6f}")
    final = replace(simulated.empty, now=end, runs=tuple(runs))
    due = [each.job for each in played if each.job.deadline is not None and each.job.deadline <= end]
    first_starts = [each.runs[0].start if each.runs else end for each in played]
    waits = np.subtract(first_starts, [each.job.release for each in played]) / HOUR
    own = [run for run in runs if run.tariff is None]
    rented = [run for run in runs if run.tariff is not None]
    own_gpu_hours = sum(run.gpu_hours(start, end) for run in own)
    return {
        "cost": float(rent + to_cents(undone)),
        "rent": float(rent),
        "undone_value": float(to_cents(undone)),
        "deadlines": len(due),
        "missed": sum(is_late(job, final) for job in due),
        "own_busy": round(own_gpu_hours / simulated.own_gpus / (end - start) * HOUR, 4),
        "mean_wait_hours": round(float(waits.mean()), 3),
        "p95_wait_hours": round(float(np.quantile(waits, 0.95)), 3),
        "finished": sum(any(run.completes for run in each.runs) for each in played),
        "never_started": sum(not each.runs for each in played),
        "hourly": {"own": _by_hour(own, start, end), "rented": _by_hour(rented, start, end)},
    }


def _by_hour(runs: Sequence[RunSnapshot], start: Instant, end: Instant) -> list[float]:
    """The mean number of GPUs in use."""
    changes = np.zeros(end - start + 1, np.int64)
    for run in runs:
        changes[run.start - start] += run.num_gpus
        changes[run.end - start] -= run.num_gpus
    hourly: list[float] = changes.cumsum()[:-1].reshape(-1, HOUR).mean(axis=1).round(1).tolist()
    return hourly
