"""What became of each job, and a policy's figures from that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from core.money import ZERO, to_cents, total
from core.slots import DAY, HOUR, Instant
from fleet.tariff import Tariff
from planner.scheduling.snapshot import JobSnapshot, Rules, RunSnapshot
from planner.simulation.replay.fleets import SimulatedFleet


@dataclass(frozen=True)
class SimulatedJob:
    """One job as it was submitted, its true work, and its runs. Only a run that ends the job `completes`."""

    job: JobSnapshot
    true_work: float
    runs: list[RunSnapshot]

    @property
    def finish(self) -> Instant | None:
        return next((run.end for run in self.runs if run.completes), None)

    def work_by(self, end: Instant) -> float:
        return sum(run.work_by(end) for run in self.runs)

    def wait_by(self, end: Instant) -> float:
        """The seconds since its submission in which it was not doing work that it has kept."""
        working = sum(run.work_by(end) / run.work_per_second for run in self.runs)
        return max(0.0, min(end, self.finish or end) - self.job.release - working)

    def price_of_waiting(self, rules: Rules) -> float:
        """For a second. A job with a deadline waits for free."""
        if self.job.deadline is not None:
            return 0.0
        return rules.wait_price / HOUR + rules.wait_value_share * self.job.value * self.true_work / DAY


def costs_of(played: Sequence[SimulatedJob], simulated: SimulatedFleet, end: Instant) -> dict[str, Any]:
    """The figures at `end` that rank policies. Undone work would have been done had no job waited."""
    runs = (run for each in played for run in each.runs if run.tariff)
    rent = to_cents(total((_bare(run) if simulated.spot_trace else run).cost for run in runs))
    undone = waiting = 0.0
    for each in played:
        waiting += each.wait_by(end) * each.price_of_waiting(simulated.empty.rules)
        if each.finish is None:
            reachable = each.job.num_gpus * simulated.speed * (end - each.job.release) / HOUR
            undone += max(0, min(each.true_work, reachable) - each.work_by(end)) * each.job.value
    undone_value, waiting_cost = (to_cents(Decimal(f"{amount:.6f}")) for amount in (undone, waiting))
    due = [(each.finish, at) for each in played if (at := each.job.deadline) is not None and at <= end]
    return {
        "total_cost": float(rent + undone_value + waiting_cost),
        "cost": float(rent + undone_value),
        "rent": float(rent),
        "waiting_cost": float(waiting_cost),
        "undone_value": float(undone_value),
        "deadlines": len(due),
        "missed": sum(finish is None or finish > deadline for finish, deadline in due),
    }


def waits_of(played: Sequence[SimulatedJob], end: Instant) -> dict[str, Any]:
    waits = np.array([each.wait_by(end) for each in played]) / HOUR
    is_priced = [each.job.deadline is None for each in played]
    priced, work = waits[is_priced], np.array([each.true_work for each in played])[is_priced]
    return {
        "mean_wait_hours": round(float(waits.mean()), 3),
        "p95_wait_hours": round(float(np.quantile(waits, 0.95)), 3),
        "mean_priced_wait_hours": round(float(priced.mean()), 3) if priced.size else None,
        "work_weighted_wait_hours": round(float(priced @ work / work.sum()), 3) if priced.size else None,
        "finished": sum(each.finish is not None for each in played),
        "never_started": sum(not any(run.start < run.end for run in each.runs) for each in played),
    }


def use_of(played: Sequence[SimulatedJob], simulated: SimulatedFleet, end: Instant) -> dict[str, Any]:
    start, runs = simulated.empty.now, [run for each in played for run in each.runs if run.start < end]
    own = [run for run in runs if run.tariff is None]
    rented = [run for run in runs if run.tariff is not None]
    own_gpu_hours = sum(run.gpu_hours(start, end) for run in own)
    return {
        "own_busy": round(own_gpu_hours / simulated.own_gpus / (end - start) * HOUR, 4),
        "hourly": {"own": _by_hour(own, start, end), "rented": _by_hour(rented, start, end)},
    }


def _bare(run: RunSnapshot) -> RunSnapshot:
    """The spot surcharge stands for reclaims, so it is not paid where those are played."""
    offers = (replace(offer, surcharge=ZERO) for offer in (run.tariff.offers if run.tariff else ()))
    return replace(run, tariff=Tariff(tuple(offers)))


def _by_hour(runs: Sequence[RunSnapshot], start: Instant, end: Instant) -> list[float]:
    """The mean number of GPUs in use."""
    hours = (end - start) // HOUR
    gpus = np.array([run.num_gpus for run in runs], np.int64)
    changes = np.concatenate([gpus, -gpus])
    times = np.array([run.start for run in runs] + [min(run.end, end) for run in runs], np.int64)
    hour, second = np.divmod(times - start, HOUR)
    # A change holds for its whole hour and all later ones, less the seconds of its hour before it.
    in_use = np.bincount(hour, changes, hours + 1).cumsum()
    too_much = np.bincount(hour, changes * second, hours + 1)
    hourly: list[float] = ((in_use * HOUR - too_much) / HOUR)[:hours].round(1).tolist()
    return hourly
