"""Where each team stands: entitled, used, borrowed and waiting, and its budget."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from core.models import Team, User
from core.slots import HOUR, instant
from fleet.dominated_pools import PoolFilter
from fleet.selectors import load_fleet
from planner.jobs.workflow_validation import priority_hours_by_team
from planner.models import PlanningRules
from planner.plans.snapshots import live_snapshot
from planner.scheduling import durations
from planner.scheduling.teams import BudgetUse, budget_uses
from planner.teams.services import WARNING_SHARE
from planner.teams.snapshots import own_gpu_runs, recent_use


@dataclass(frozen=True)
class Standing:
    """`entitled` and `used` are own GPU hours in the period. `waiting_work` is in A100 hours."""

    team: Team
    entitled: float
    used: float
    used_share: float  # of all own GPU hours in the period
    recent_use: float
    waiting_jobs: int
    waiting_work: float
    longest_wait_seconds: int
    priority_hours: float
    budget: BudgetUse | None

    @property
    def borrowed(self) -> float:
        return max(0.0, self.used - self.entitled)

    @property
    def lent(self) -> float:
        return max(0.0, self.entitled - self.used)

    @property
    def budget_percent(self) -> Decimal | None:
        if self.budget is None:
            return None
        return 100 * self.budget.taken / self.budget.limit if self.budget.limit else Decimal(100)

    @property
    def is_short_of_money(self) -> bool:
        return (self.budget_percent or 0) >= 100 * WARNING_SHARE


def standings(user: User, days: int, now: datetime) -> list[Standing]:
    snapshot = live_snapshot(now)
    end = instant(now)
    fleet = load_fleet(now - timedelta(days=days), now, PoolFilter(), all_nodes=False)
    racks = [rack for pool in fleet.pools.values() for rack in pool.racks]
    # Before the first rack, nobody was entitled to anything.
    start = max(first := end - days * 24 * HOUR, min((rack.added for rack in racks), default=0))
    used, used_of_racks = Counter[int](), Counter[int]()
    for team_id, gpus, since, until in own_gpu_runs(first, end):  # A job may be older than its racks' record.
        used[team_id] += round(gpus * (min(end, until) - max(first, since)))
        used_of_racks[team_id] += round(gpus * max(0, min(end, until) - max(start, since)))
    waiting = defaultdict(list)
    for job in snapshot.jobs.values():
        if job.is_waiting and job.throughput is None and job.release <= end:
            waiting[job.team_id].append(job)
    # While each rack existed. Outages are not taken off.
    gpu_seconds = sum(
        each.num_gpus * max(0, min(end, each.retired) - max(start, each.added)) for each in racks
    )
    capacity = gpu_seconds / HOUR
    recent = recent_use(now, PlanningRules.load(), snapshot.fleet)
    budgets = budget_uses(snapshot)
    teams = list(user.visible_teams())
    priority_hours = priority_hours_by_team([team.pk for team in teams], now)
    return [
        Standing(
            team=team,
            entitled=capacity * team.guaranteed_percent / 100,
            used=used[team.pk] / HOUR,
            used_share=used_of_racks[team.pk] / HOUR / capacity if capacity else 0,
            recent_use=recent.get(team.pk, 0),
            waiting_jobs=len(waiting[team.pk]),
            waiting_work=sum(durations.work_left(job, snapshot.runs_of(job.id)) for job in waiting[team.pk]),
            longest_wait_seconds=max((end - job.release for job in waiting[team.pk]), default=0),
            priority_hours=priority_hours[team.pk],
            budget=budgets.get(team.pk),
        )
        for team in teams
    ]
