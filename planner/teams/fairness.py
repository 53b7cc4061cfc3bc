"""What fairness costs: the current plan's scenario, solved with and without it."""

from dataclasses import replace
from datetime import datetime, timedelta
from decimal import Decimal

from core.models import Installation
from core.slots import day_of, instant, midnight, to_datetime
from planner.engine import SlotPlacement, parse_scenario, solve, without_fairness
from planner.models import FairnessAttempt, FairnessCost, Plan
from planner.scheduling.scenario_builder import NO_LIMITS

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
    scenario = parse_scenario(plan.scenario, NO_LIMITS)
    scenario = replace(scenario, jobs=tuple(replace(job, promised=None) for job in scenario.jobs))
    start = [
        SlotPlacement(row["job"], row["pool"], tuple(map(tuple, row["runs"])))
        for row in plan.answer["plan"]["placements"]
    ]
    fair, unfair = (
        solve(each, seconds=None, iterations=iterations, workers=1, warm_start=start, needs_bound=False).score
        for each in (scenario, without_fairness(scenario))
    )
    values = {
        "measured_at": now,
        "amount": Decimal(f"{max(0.0, fair.cost - unfair.cost):.2f}"),
        "more_late": max(0, len(fair.late_jobs) - len(unfair.late_jobs)),
    }
    FairnessCost.objects.get_or_create(plan=plan, defaults=values)


def cost_today(now: datetime) -> FairnessCost | None:
    zone = Installation.load().zone
    today = to_datetime(midnight(day_of(instant(now), zone), zone))
    return FairnessCost.objects.filter(measured_at__gte=today).first()
