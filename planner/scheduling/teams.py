"""The monthly budgets of teams and their members, and the teams' recent use of the own GPUs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from core.money import total
from core.slots import Instant
from planner.scheduling import durations
from planner.scheduling.dependencies import with_followers
from planner.scheduling.snapshot import (
    JobSnapshot,
    Month,
    Placement,
    Placements,
    RunSnapshot,
    Snapshot,
)

Payer = tuple[int, int | None]  # A team, and one of its members or None for all.


@dataclass(frozen=True)
class BudgetUse:
    month: Month
    spent: Decimal  # with all that started jobs will cost
    planned: Decimal

    @property
    def limit(self) -> Decimal:
        return self.month.limit

    @property
    def taken(self) -> Decimal:
        return self.spent + self.planned


class MonthlyBudgets:
    """What the budgets have left, in exact money, after all that their runs have cost or will."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        # By payer and month. Started jobs can make it negative.
        self.left: dict[Payer, dict[Month, Decimal]] = {}
        for team in snapshot.teams.values():
            if team.months:
                runs = (run for job_id in team.jobs for run in snapshot.runs_of(job_id))
                self._open((team.id, None), team.months, runs)
        by_owner = defaultdict(list)
        for run in snapshot.runs if snapshot.member_months else ():
            if job := snapshot.jobs.get(run.job_id):
                by_owner[job.owner_id].append(run)
        for (team_id, user_id), months in snapshot.member_months.items():
            self._open((team_id, user_id), months, by_owner[user_id])

    def _open(self, payer: Payer, months: Iterable[Month], runs: Iterable[RunSnapshot]) -> None:
        paid = [run for run in runs if run.team_id == payer[0] and (run.tariff or run.copy_cost)]
        self.left[payer] = {
            month: month.limit - month.spent_earlier - _spent_in(month, paid) for month in months
        }

    def left_for(self, job: JobSnapshot) -> dict[Payer, dict[Month, Decimal]]:
        payers = (job.team_id, None), (job.team_id, job.owner_id)
        return {payer: self.left[payer] for payer in payers if payer in self.left}

    def charged_runs(self, placements: Iterable[Placement]) -> list[RunSnapshot]:
        """The runs of those placements that count against a budget."""
        jobs = self.snapshot.jobs
        charged = (each for each in placements if each.cost and self.left_for(jobs[each.job_id]))
        return [run for each in charged for run in durations.future_runs(each, self.snapshot)]

    def allow(self, runs: Sequence[RunSnapshot]) -> bool:
        """`runs` are of one team and owner."""
        for months in self._months_of(runs):
            for month, left in months.items():
                if (cost := _spent_in(month, runs)) and round(cost - left, 6) > 0:
                    return False
        return True

    def spend(self, runs: Sequence[RunSnapshot], times: int = 1) -> None:
        """With `times=-1` the money is given back."""
        for left in self._months_of(runs):
            for month in left:
                left[month] -= times * _spent_in(month, runs)

    def _months_of(self, runs: Sequence[RunSnapshot]) -> Iterable[dict[Month, Decimal]]:
        return self.left_for(self.snapshot.jobs[runs[0].job_id]).values() if runs and self.left else ()


def budget_uses(snapshot: Snapshot) -> dict[int, BudgetUse]:
    """By team, for this month."""
    return {team_id: use for (team_id, user_id), use in uses_by_payer(snapshot).items() if user_id is None}


def uses_by_payer(snapshot: Snapshot) -> dict[Payer, BudgetUse]:
    """For this month."""
    budgets, planned = MonthlyBudgets(snapshot), defaultdict(list)
    for run in durations.planned_runs(snapshot) if budgets.left else ():
        for payer in budgets.left_for(snapshot.jobs[run.job_id]):
            planned[payer].append(run)
    uses = {}
    for payer, months in budgets.left.items():
        month, amount = next(iter(months.items()))
        uses[payer] = BudgetUse(month, month.limit - amount, _spent_in(month, planned[payer]))
    return uses


def over_budget(placements: Placements, snapshot: Snapshot) -> set[int]:
    """The jobs that a monthly budget has no room for in exact money, and their followers.

    The engine knows neither a provider's rounding, nor rent past the horizon, nor the members' limits.
    """

    def precedence(placement: Placement) -> tuple[int, ...]:
        job = snapshot.jobs[placement.job_id]
        return (job.priority, not job.urgent, job.deadline is None, placement.start, job.id)

    budgets = MonthlyBudgets(snapshot)
    out = set()
    for placement in sorted((each for each in placements.values() if each.cost), key=precedence):
        runs = [] if placement.started else budgets.charged_runs([placement])
        if budgets.allow(runs):
            budgets.spend(runs)
        else:
            out.add(placement.job_id)
    bundles = {placements[job_id].bundle for job_id in out} - {None}  # A bundle is placed as a whole.
    out |= {each.job_id for each in placements.values() if each.bundle in bundles}
    return with_followers(out, snapshot.jobs) & placements.keys() if out else out


def faded_gpus(gpus: float, start: Instant, end: Instant, now: Instant, half_life: float) -> float:
    """What a run adds to the mean of the GPUs in use, in which the past decays with a half-life."""
    end = min(end, now)
    if start >= end:
        return 0
    return gpus * (math.exp2((end - now) / half_life) - math.exp2((start - now) / half_life))


def _spent_in(month: Month, runs: Iterable[RunSnapshot]) -> Decimal:
    return total(run.cost_between(month.start, month.end) for run in runs)
