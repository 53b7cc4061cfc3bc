"""A job with a deadline, when the own GPUs are twice as fast as those that can be rented."""

from dataclasses import replace
from decimal import Decimal

import pytest
from django.utils import timezone

from core.slots import HOUR
from fleet.models import GpuType
from planner.models import PlanningRules
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replay.live import play_live
from planner.simulation.replay.run import simulated_fleet
from planner.simulation.replay.workload import Arrival
from tests.company import fresh, local


def arrival(hours, estimate, **fields):
    """Hours are on the rented GPUs."""
    fields = {"submit": 0, "gpus": 8, "team": "team", "kind": "training", "value": 2, **fields}
    return Arrival(seconds=hours * HOUR, estimate=estimate * HOUR, **fields)


def play_behind(ahead, hours, deadline, **fields):
    """Play a job whose estimate is right, behind one that fills the own pool."""
    job = arrival(hours, hours, submit=HOUR, kind="finetune", deadline=deadline * HOUR)
    arrivals = [replace(ahead, own_only=True), replace(job, **fields)]
    simulated = simulated_fleet(arrivals, ReplayConfig(gpus=8), PlanningRules(), timezone.now(), [])
    fleet = simulated.empty.fleet
    faster = replace(fleet.pools[1], gpu_type="B200", speed=2 * simulated.speed)
    empty = replace(simulated.empty, fleet=replace(fleet, pools={**fleet.pools, 1: faster}))
    return play_live(replace(simulated, empty=empty), arrivals, until=empty.now + (deadline + 1) * HOUR)[1]


@pytest.mark.parametrize("times", [1, 30], ids=["a day", "due past the horizon"])
@pytest.mark.parametrize("needs", [{}, {"urgent": True}], ids=["ordinary", "urgent"])
def test_it_is_rented_in_time_if_the_faster_gpus_never_come_free(company, times, needs):
    played = play_behind(arrival(140 * times, 48 * times), 20 * times, 60 * times, needs=needs)
    (run,) = played.runs
    assert run.tariff and run.completes
    assert played.job.deadline - run.end >= 4 * times * HOUR  # A quarter of its margin.


def test_it_waits_for_faster_gpus_while_it_could_still_be_rented(company):
    (run,) = play_behind(arrival(60, 60), 20, 60).runs
    assert not run.tariff


def test_it_waits_for_faster_gpus_if_renting_never_left_it_a_margin(company):
    (run,) = play_behind(arrival(8, 8), 20, 23).runs
    assert not run.tariff and run.completes


@pytest.fixture
def b200(company):
    """The own pools are full: that of B200 until 17:15, and that of H100 for days."""
    pool = company.add_pool(company.north, "B200", 64)
    kind = GpuType.objects.get(name="B200")
    company.submit("training", hours=8, gpu_type=kind, sites=[company.north])
    company.plan()
    company.submit("training", gpus=128, hours=90, sites=[company.north])
    company.plan()
    company.go_to("09:20")
    return pool


def test_the_plan_rents_it_and_says_why(company, b200):
    job = company.submit(hours=24, deadline="2026-03-04 21:00")
    company.plan()
    assert fresh(job).planned_cost == 64 * 24 * 3
    assert "faster own GPUs would come so late that it could no longer be rented" in company.why(job).text


@pytest.mark.parametrize("limit", ["budget", "cost limit"])
def test_without_the_money_to_rent_it_keeps_its_place_on_the_faster_gpus(company, b200, limit):
    if limit == "budget":
        company.language.monthly_rent_budget = 10
        company.language.save()
    ceiling = Decimal(10) if limit == "cost limit" else None
    job = company.submit(hours=24, deadline="2026-03-04 21:00", cost_ceiling=ceiling)
    company.plan()
    job = fresh(job)
    assert (job.planned_start, job.planned_cost, job.is_late) == (local("17:15"), 0, False)
