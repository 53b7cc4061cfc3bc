"""Teams' guarantees and monthly budgets, as a scenario has them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from core.money import ZERO, total
from core.slots import HOUR, Instant
from planner.scheduling import durations
from planner.scheduling.dependencies import with_followers
from planner.scheduling.horizon import Horizon
from planner.scheduling.snapshot import JobSnapshot, Month, Placement, Rules, RunSnapshot, Snapshot
from planner.states import Kind

DAY = 24 * HOUR


@dataclass(frozen=True)
class BudgetUse:
    limit: Decimal
    spent: Decimal  # with all that started jobs will cost
    planned: Decimal

    @property
    def taken(self) -> Decimal:
        return self.spent + self.planned


def days_waited(job: JobSnapshot, now: Instant) -> int:
    return max(0, now - job.release) // DAY if job.is_waiting else 0


def value_at(job: JobSnapshot, now: Instant, rules: Rules) -> float:
    """A waiting experiment gains value each day."""
    gain = rules.aging_per_day * days_waited(job, now) if job.kind == Kind.EXPERIMENT else 0
    return job.value * (1 + gain)


def spent_in(month: Month, runs: Iterable[RunSnapshot]) -> Decimal:
    return total(run.cost_between(month.start, month.end) for run in runs)


def money_left(snapshot: Snapshot) -> dict[int, list[tuple[Month, Decimal]]]:
    """By team and month, after what its runs have cost or will. Started jobs can make it negative."""
    budgeted = {team.id: team for team in snapshot.teams.values() if team.months}
    runs = {
        team.id: [
            run
            for job_id in team.jobs
            for run in snapshot.runs_of(job_id)
            if run.team_id == team.id and (run.tariff or run.copy_cost)
        ]
        for team in budgeted.values()
    }
    return {
        team.id: [
            (month, month.limit - month.spent_earlier - spent_in(month, runs[team.id]))
            for month in team.months
        ]
        for team in budgeted.values()
    }


def budget_uses(snapshot: Snapshot) -> dict[int, BudgetUse]:
    """By team, for this month."""
    left, planned = money_left(snapshot), defaultdict(list)
    for run in durations.planned_runs(snapshot) if left else ():
        planned[snapshot.jobs[run.job_id].team_id].append(run)
    return {
        team_id: BudgetUse(month.limit, month.limit - amount, spent_in(month, planned[team_id]))
        for team_id, ((month, amount), *_) in left.items()
    }


def team_rows(
    snapshot: Snapshot, horizon: Horizon, pinned_cost: Callable[[slice, str], float]
) -> list[dict[str, Any]]:
    """`pinned_cost` gives what the scenario will count for a team's started jobs in some slots."""
    left, rows = money_left(snapshot), []
    for team in snapshot.teams.values():
        row: dict[str, Any] = {"id": team.slug}
        if team.share:
            row |= {"share": team.share, "recent_use": team.recent_use}
        spans = [
            (horizon.touching(month.start, month.end), amount) for month, amount in left.get(team.id, ())
        ]
        if budgets := [
            {"end": slots.stop, "amount": float(max(ZERO, amount)) + pinned_cost(slots, team.slug)}
            for slots, amount in spans
            if slots.start < slots.stop
        ]:
            row["budgets"] = budgets
        rows += [row] * (len(row) > 1)
    return rows


def over_budget(placements: Mapping[int, Placement], snapshot: Snapshot) -> set[int]:
    """The jobs that exact money has no room for, and their followers.

    The engine knows neither a provider's rounding nor rent past the horizon.
    """
    left, out = money_left(snapshot), set()

    def turn(placement: Placement) -> tuple[int, ...]:
        job = snapshot.jobs[placement.job_id]
        return (job.priority, not job.urgent, job.deadline is None, placement.start, job.id)

    rented = (each for each in placements.values() if left and each.cost and not each.started)
    for placement in sorted(rented, key=turn):
        job = snapshot.jobs[placement.job_id]
        if job.team_id in left:
            runs = durations.runs_for(placement, job, snapshot.runs_of(job.id), snapshot)
            if after := less(left[job.team_id], runs):
                left[job.team_id] = after
            else:
                out.add(job.id)
    bundles = {placements[job_id].bundle for job_id in out} - {None}  # A bundle is placed as a whole.
    out |= {each.job_id for each in placements.values() if each.bundle in bundles}
    return with_followers(out, snapshot.jobs) & placements.keys() if out else out


def less(left: list[tuple[Month, Decimal]], runs: list[RunSnapshot]) -> list[tuple[Month, Decimal]] | None:
    """None if the runs do not fit."""
    costs = [spent_in(month, runs) for month, _ in left]
    if any(cost and round(cost - amount, 6) > 0 for cost, (_, amount) in zip(costs, left, strict=True)):
        return None
    return [(month, amount - cost) for cost, (month, amount) in zip(costs, left, strict=True)]


def faded_gpus(gpus: float, start: Instant, end: Instant, now: Instant, half_life: float) -> float:
    """What a stay adds to the mean of the GPUs in use, in which the past fades with a half-life."""
    end = min(end, now)
    return (
        gpus * (0.5 ** ((now - end) / half_life) - 0.5 ** ((now - start) / half_life)) if start < end else 0
    )
