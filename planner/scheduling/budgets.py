"""What the daily budget and the teams' budgets have left while jobs are placed one by one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from planner.engine import Job, Pool, SlotPlacement, copy_cost, shape
from planner.engine.rules import TOLERANCE, billed_gpus
from planner.scheduling import durations
from planner.scheduling.free_capacity import Amounts
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.scenario_pools import Counts
from planner.scheduling.snapshot import Placement
from planner.scheduling.teams import money_left, spent_in


@dataclass(frozen=True)
class _Period:
    """A budget for some slots. `left[rank]` is what the jobs ahead of that rank leave of it."""

    first: int
    end: int
    left: Amounts


class Budgets:
    """Counted by the slot, as the checker does. Teams' months are also counted in exact money."""

    def __init__(self, problem: PlanningProblem, ranks: int) -> None:
        self.scenario = problem.scenario
        self.snapshot = problem.snapshot
        self.months = money_left(problem.snapshot)
        self.periods: dict[str | None, list[_Period]] = {}  # by team; None for the company
        by_team = ((team.id, team.budgets) for team in self.scenario.teams)
        for team, budgets in [(None, self.scenario.period_budgets), *by_team]:
            firsts = [0, *(budget.end for budget in budgets)]
            self.periods[team] = [
                _Period(first, budget.end, np.full(ranks + 1, budget.amount))
                for first, budget in zip(firsts, budgets, strict=False)
            ]

    def shared_by(self, job: Job, other: Job) -> bool:
        return bool(self.periods[None] or (job.team == other.team and self.periods.get(job.team)))

    def affordable(self, job: Job, pool: Pool, starts: Counts, rank: int) -> NDArray[np.bool_]:
        """For each start of an unbroken run, whether the jobs ahead of `rank` leave enough for it."""
        fits = np.ones(len(starts), dtype=np.bool_)
        ends = starts + shape(self.scenario, job, pool)[1]
        for period in self._periods_of(job):
            spent = self._rent(job, pool, period, starts, ends) + self._copying(job, pool, period, starts)
            fits &= spent <= max(0.0, period.left[rank]) + TOLERANCE / 2
        return fits

    def allow(self, slot_placement: SlotPlacement, placements: Sequence[Placement]) -> bool:
        by_slot = all(
            spent <= max(0.0, period.left[-1]) + TOLERANCE / 2
            for period, spent in self._by_slot(slot_placement)
        )
        return by_slot and all(
            not spent or round(spent - self.months[team_id][at][1], 6) <= 0
            for team_id, at, spent in self._exactly(placements)
        )

    def spend(
        self, slot_placement: SlotPlacement, placements: Sequence[Placement], rank: int, times: int = 1
    ) -> None:
        """With `times=-1` the money is given back."""
        for period, spent in self._by_slot(slot_placement):
            period.left[rank + 1 :] -= times * spent
        for team_id, at, amount in self._exactly(placements):
            month, left = self.months[team_id][at]
            self.months[team_id][at] = (month, left - times * amount)

    def _periods_of(self, job: Job) -> list[_Period]:
        return [*self.periods[None], *self.periods.get(job.team, ())]

    def _by_slot(self, slot_placement: SlotPlacement) -> Iterator[tuple[_Period, float]]:
        job, pool = self.scenario.job_by_id[slot_placement.job], self.scenario.pool_by_id[slot_placement.pool]
        if pool.purchase == "own" and not job.data_gb:
            return
        starts, ends = np.array(slot_placement.runs).T
        for period in self._periods_of(job):
            rent = self._rent(job, pool, period, starts, ends).sum()
            yield period, float(rent + self._copying(job, pool, period, starts)[0])

    def _exactly(self, placements: Sequence[Placement]) -> Iterator[tuple[int, int, Decimal]]:
        """The team, the month's index and the amount, for one job or one bundle."""
        jobs, paid = self.snapshot.jobs, [each for each in placements if each.cost]
        if not paid or (team_id := jobs[paid[0].job_id].team_id) not in self.months:
            return
        runs = [
            run
            for each in paid
            for run in durations.runs_for(
                each, jobs[each.job_id], self.snapshot.runs_of(each.job_id), self.snapshot
            )
        ]
        for at, (month, _) in enumerate(self.months[team_id]):
            yield team_id, at, spent_in(month, runs)

    def _rent(self, job: Job, pool: Pool, period: _Period, starts: Counts, ends: Counts) -> Amounts:
        before = np.concatenate(([0.0], np.cumsum(pool.price)))
        prices = before[ends.clip(period.first, period.end)] - before[starts.clip(period.first, period.end)]
        gpus = billed_gpus(pool, shape(self.scenario, job, pool)[0])
        return np.asarray(prices * gpus * self.scenario.slot_hours * (1 + pool.surcharge))

    def _copying(self, job: Job, pool: Pool, period: _Period, starts: Counts) -> Amounts:
        is_inside = (starts >= period.first) & (starts < period.end)
        return np.asarray(copy_cost(self.scenario, job, pool) * is_inside)
