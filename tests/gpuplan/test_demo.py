"""The demo's day, at several times of day, judged by the scenario format's own checker."""

from decimal import Decimal

import pytest
from django.utils import timezone

from billing.selectors.invoices import current_results
from core.imports.importers import import_file
from core.imports.tables import Options
from core.models import Team, User
from fleet.models import Rack
from gpuplan.demo.capacity import add_capacity_plan
from gpuplan.demo.past_month import SECOND_BILL, add_past_month
from gpuplan.demo.people import add_people
from gpuplan.demo.reference_day import LEAD_TEAM, lay_out_reference_day
from planner.capacity.services import answer_next
from planner.dashboard.selectors import load_days
from planner.jobs.forecasts import accuracy_of
from planner.models import CapacityPlan, Job, Plan
from planner.plans.replanning import replan_if_due
from tests.company import ZONE, local

TIMES = ["2026-03-03 00:05", "2026-03-03 14:00", "2026-03-03 23:50", "2026-03-29 14:00", "2026-10-25 02:35"]


@pytest.mark.parametrize("time", TIMES)
def test_the_demo_solves_as_of_midnight_and_catches_up(db, clock, check_plan, time):
    clock.move_to(local(time))
    lay_out_reference_day(now=timezone.now(), zone=ZONE.key)
    while replan_if_due(timezone.now, iterations=60_000):
        pass
    current, first = Plan.objects.all()
    assert first.starts_at == local(f"{time[:10]} 00:00")
    assert current.starts_at.timestamp() == local(time).timestamp() // 900 * 900
    assert any("pinned" in job for job in current.scenario["jobs"])
    for plan in (first, current):
        check_plan(plan.scenario, plan.answer["plan"])

    days = load_days(User.objects.get(username="planner"), None, now=timezone.now())
    ours, quota = days.figures()
    assert (len(days.source.period.wanted()), sum(rack.num_gpus for rack in Rack.objects.all())) == (
        480 + 2,
        9728,
    )
    assert ours.important_on_time == ours.important_due > quota.important_on_time
    backfill = Job.objects.get(name="archive-backfill")
    assert backfill.planned_start >= local(f"{time[:10]} 22:00")
    assert backfill.planned_cost == 64 * 6 * Decimal("0.90") * Decimal("1.15")
    assert ours.total_cost < quota.total_cost * 3 / 4


@pytest.mark.parametrize("time", ["2026-03-01 00:05", "2026-11-17 14:00"])
def test_the_demos_past_month_has_things_to_find_and_a_second_bill(db, clock, settings, time):
    clock.move_to(local(time))
    lay_out_reference_day(now=timezone.now(), zone=ZONE.key)
    add_people()
    add_past_month(now=timezone.now())
    import_file(
        "invoice", "b", settings.DATA_FOLDER / SECOND_BILL, Options(), by=None, now=timezone.now(), apply=True
    )
    habit = accuracy_of(Team.objects.get(slug=LEAD_TEAM).pk)
    assert habit.p10 < habit.median < 0.8
    results = list(current_results())
    assert [(each.invoice.is_invented, len(each.flags), each.to_review) for each in results] == [
        (True, 5, 6)
    ] * 2
    assert all(each.itemized for each in results)
    assert set(Job.objects.values_list("submitted_by__role", flat=True)) == {"member"}
    assert Job.objects.filter(submitted_by__username="member", project__startswith="invented-").exists()


def test_the_demos_capacity_plan_buys_and_pays_back(db, clock):
    lay_out_reference_day(now=timezone.now(), zone=ZONE.key)
    add_capacity_plan(now=timezone.now())
    assert answer_next(timezone.now)
    plan = CapacityPlan.objects.get()
    assert str(plan).startswith("Invented")
    assert plan.answer["best"]["buy"]["B200"] and plan.answer["best"]["payback_month"]
