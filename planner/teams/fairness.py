"""What fairness costs: the open jobs, planned with and without it."""

from datetime import datetime, timedelta
from decimal import Decimal

from core.models import Installation
from core.slots import day_of, instant, midnight, to_datetime
from planner.models import FairnessAttempt, FairnessCost, Plan
from planner.plans.snapshots import live_snapshot
from planner.scheduling.scenario_builder import build_problem
from planner.scheduling.search import cost_of_fairness

INTERVAL = timedelta(minutes=15)  # between two measurements
ITERATIONS = 150_000


def measure_fairness(now: datetime, *, iterations: int = ITERATIONS) -> None:
    """Stores what fairness costs in the current plan. Both searches start from it, with equal effort."""
    plan = Plan.objects.current()
    last = FairnessAttempt.load()
    if plan is None or last.plan_id == plan.pk or (last.begun_at and last.begun_at > now - INTERVAL):
        return
    teams, jobs = plan.scenario.get("teams", ()), plan.scenario["jobs"]
    if not (any("share" in team for team in teams) or any("waited_hours" in job for job in jobs)):
        return
    FairnessAttempt.objects.update_or_create(pk=1, defaults={"plan": plan, "begun_at": now})
    amount, more_late = cost_of_fairness(build_problem(live_snapshot(now, plan=plan)), iterations)
    values = {"measured_at": now, "amount": Decimal(f"{amount:.2f}"), "more_late": more_late}
    FairnessCost.objects.get_or_create(plan=plan, defaults=values)


def cost_today(now: datetime) -> FairnessCost | None:
    zone = Installation.load().zone
    today = to_datetime(midnight(day_of(instant(now), zone), zone))
    return FairnessCost.objects.filter(measured_at__gte=today).first()
