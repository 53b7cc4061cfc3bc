"""Invented fair shares and budgets, a nightly job, and three jobs that depend on each other."""

from datetime import datetime, time, timedelta
from decimal import Decimal

from django.db import transaction

from core.models import Installation, Team, User
from core.slots import day_of, instant, midnight, on_the_clock, to_datetime
from fleet.models import GpuType
from gpuplan.demo.reference_day import LEAD_TEAM, NAMED_TYPE
from planner.jobs.services import job_save
from planner.models import Job, TopUp
from planner.plans.snapshots import load_snapshot
from planner.scheduling.teams import budget_uses
from planner.teams.services import top_up_ask

# Of the own GPU hours, split evenly. Low, so that it does not change the reference day.
GUARANTEED_PERCENT = 20
# What each budget leaves at least, so that it does not change the reference day on any date.
HEADROOM = 25_000


@transaction.atomic
def add_teams_and_workflows(*, now: datetime) -> None:
    zone, teams = Installation.load().zone, list(Team.objects.all())
    today = day_of(instant(now), zone)
    start = to_datetime(midnight(today, zone))
    uses = budget_uses(load_snapshot(start))
    for team in teams:
        team.guaranteed_percent, team.priority_hours = GUARANTEED_PERCENT // len(teams), 200_000
        team.monthly_rent_budget = max(uses[team.pk].limit, round(uses[team.pk].spent + HEADROOM, -3) + 0)
        team.save()
    team = Team.objects.get(slug=LEAD_TEAM)
    top_up = TopUp(team=team, amount=Decimal(5000), reason="The next release needs one more evaluation.")
    top_up_ask(top_up, by=User.objects.get(username="lead"), now=start)

    common = {"team": team, "gpu_type": GpuType.objects.get(name=NAMED_TYPE), "gpus": 8, "rerunnable": True}
    nightly = Job(
        name="nightly-retraining", kind="finetune", hours=2, cron="30 2 * * *", due_hours=5, **common
    )
    job_save(nightly, by=None, now=start)
    evening = to_datetime(on_the_clock(today, time(20), zone))
    due = to_datetime(on_the_clock(today + timedelta(days=1), time(9), zone))
    earlier: list[Job] = []
    for job in (
        Job(name="release-prepare-data", kind="training", hours=2, not_before=evening, **common),
        Job(name="release-train", kind="training", hours=6, **common),
        Job(name="release-evaluate", kind="batch", hours=1, deadline=due, **common),
    ):
        earlier = [job_save(job, by=None, related={"after": earlier}, now=start)]
