"""What the plan does with jobs, prices and the fleet."""

from datetime import timedelta
from decimal import Decimal

import pytest
from django.utils import timezone

from core.errors import Conflict
from core.services import audit
from fleet.models import Outage, Reservation, Site
from fleet.services.hardware import pool_save
from fleet.services.outages import outage_save
from fleet.services.quotes import quote_withdraw
from planner.models import Job, Plan
from planner.plans.overrides import job_pin
from planner.plans.replan_requests import replan_now
from tests.company import fresh, local, runs


def test_a_job_starts_in_the_next_slot_on_own_gpus(company):
    job = company.submit()
    company.plan()
    job = fresh(job)
    assert (job.planned_start, job.planned_finish) == (local("09:15"), local("11:15"))
    assert (job.planned_pool, job.planned_cost) == (company.pool, 0)


def test_a_faster_generation_finishes_sooner(company):
    company.add_pool(company.north, "B200", 64)
    job = company.submit(hours=4, deadline="11:30")
    company.plan()
    assert fresh(job).planned_finish == local("11:15")


@pytest.mark.parametrize(("checkpointable", "cost"), [(False, "1536"), (True, "706.56")])
def test_only_a_job_with_checkpoints_gets_spot_and_pays_its_surcharge(company, checkpointable, cost):
    job = company.submit(gpus=256, checkpointable=checkpointable)
    company.plan()
    assert fresh(job).planned_cost == Decimal(cost)
    assert fresh(job).planned_start == local("09:45")  # after half an hour of copying


def test_rent_is_for_whole_instances_and_includes_copying(company):
    quote_withdraw(company.on_demand, by=None)
    company.quote("2.00", instance_gpus=8, valid_from=timezone.now() - timedelta(hours=1))
    Site.objects.filter(pk=company.cloud.pk).update(copy_price_per_gb=Decimal("0.09"))
    job = company.submit(gpus=3, hours=1, data_gb=100, sites=[company.cloud])
    company.plan()
    assert fresh(job).planned_cost == 8 * 2 + 9


def test_a_job_waits_for_a_cheaper_quote_that_is_known_ahead(company):
    company.quote("1.00", valid_from=local("16:00"), valid_until=local("18:00"))
    job = company.submit(gpus=256, deadline="23:00")
    company.plan()
    assert (fresh(job).planned_start, fresh(job).planned_cost) == (local("16:00"), 512)


def test_experiments_and_teams_that_may_not_leave_are_never_rented(company):
    company.vision.may_rent = False
    company.vision.save()
    jobs = [company.submit("experiment", 128, 6), company.submit(gpus=128, hours=6, team=company.vision)]
    jobs.append(company.submit(gpus=128, hours=6, team=company.vision))
    company.plan()
    assert [fresh(job).planned_pool for job in jobs] == [company.pool] * 3
    assert sum(fresh(job).is_late for job in jobs) == 1


def test_the_horizon_ends_tomorrow_and_stretches_to_deadlines_up_to_a_week(company):
    company.submit()
    assert company.plan().ends_at == local("2026-03-05 00:00")
    company.submit(deadline="2026-03-06 12:00")
    assert company.plan().ends_at == local("2026-03-07 00:00")
    company.submit(deadline="2026-05-01 12:00")
    assert company.plan().ends_at == local("2026-03-10 00:00")


def test_finish_and_cost_cover_a_job_that_is_longer_than_the_horizon(company):
    job = company.submit(gpus=256, hours=240, deadline="2026-03-13 12:00")
    company.plan()
    job = fresh(job)
    assert job.planned_finish - job.planned_start == timedelta(hours=240)
    assert (job.planned_cost, job.is_late) == (256 * 240 * 3, False)


def test_a_long_job_keeps_clear_of_maintenance_past_the_horizon(company):
    outage_save(
        Outage(pool=company.pool, starts_at=local("2026-03-06 08:00"), ends_at=local("2026-03-06 10:00")),
        by=None,
    )
    job = company.submit("experiment", 64, 100)
    company.plan()
    assert fresh(job).planned_start is None


def test_an_inference_profile_repeats_and_needs_fewer_fast_gpus(company):
    company.add_pool(company.north, "B200", 64)
    profile = [{"from": "06:00", "gpus": 128}, {"from": "22:00", "gpus": 0}]
    service = company.submit("inference", None, None, profile=profile, min_memory_gb=141)
    plan = company.plan()
    today, tomorrow = service.members.order_by("pk")[:2]
    assert (today.planned_start, today.planned_finish) == (local("09:15"), local("22:00"))
    assert tomorrow.planned_start == local("2026-03-04 06:00")
    assert plan.placements[today.pk].num_gpus == 64
    company.go_to("2026-03-04 00:00")
    assert service.members.latest("deadline").deadline == local("2026-03-10 22:00")
    assert company.plan().cause == "A new day began"


def test_an_urgent_job_goes_ahead_of_waiting_work_but_not_of_inference(company):
    company.stop_renting()
    service = company.submit("inference", 64, 1)
    ordinary = company.submit(gpus=128, important=True)
    company.plan()
    urgent = company.submit(gpus=128, urgent=True)
    company.plan()
    starts = [fresh(job).planned_start for job in (service, urgent, ordinary)]
    assert starts == [local("09:15"), local("10:15"), local("12:15")]
    assert "finetune was moved" in company.news()


def test_an_urgent_job_is_rented_rather_than_interrupt_a_running_one(company):
    running = company.submit("training", 128, 8, checkpointable=True, value=Decimal("0.1"))
    company.plan()
    company.go_to("10:00")
    before = runs(running)[0]
    urgent = company.submit(urgent=True, deadline="13:00")
    company.plan()
    assert fresh(urgent).planned_pool.purchase == "on_demand"
    assert not fresh(urgent).is_late
    assert (runs(running)[0].racks, runs(running)[0].ends_at) == (before.racks, before.ends_at)


def test_replanning_with_nothing_changed_moves_nothing(company):
    for hours in (1, 2, 3, 4, 5):
        company.submit("experiment", 48, hours)
    before = company.plan()
    replan_now(by=company.planner, now=timezone.now())
    after = company.plan()
    assert (after.pk > before.pk, after.author) == (True, company.planner)
    assert after.placements == before.placements


@pytest.mark.parametrize(("threshold", "moves"), [(10_000, False), (10, True)])
def test_the_button_moves_jobs_only_for_a_saving_above_the_threshold(company, threshold, moves):
    company.rules(saving_threshold=threshold, move_price=0)
    job = company.submit(gpus=256, checkpointable=True)
    job_pin(
        job,
        pool=company.on_demand.site.pools.get(purchase="on_demand"),
        start=None,
        by=None,
        now=timezone.now(),
    )
    company.plan()
    Job.objects.update(pinned_pool=None)  # Unnoticed, so that only the button can find the saving.
    replan_now(by=company.planner, now=timezone.now())
    company.plan()
    assert (fresh(job).planned_pool.purchase == "spot") == moves


@pytest.mark.parametrize(("price", "moves"), [("2.90", False), ("1.00", True)])
def test_a_promised_job_moves_only_when_that_saves_more_than_its_price(company, price, moves):
    job = company.submit(gpus=256, deadline="23:00")
    company.plan()
    company.quote(price, valid_from=local("16:00"))
    company.plan()
    assert (fresh(job).planned_start == local("16:00")) == moves


def test_the_rent_budget_is_for_each_day_less_what_is_spent(company):
    company.rules(daily_rent_budget=Decimal(2000))
    first = company.submit(gpus=256)
    company.plan()
    company.go_to("13:00")
    second = company.submit(gpus=256, deadline="2026-03-04 20:00")
    company.plan()
    assert fresh(first).state == "completed"
    # 464 is left today, which pays for half an hour.
    assert fresh(second).planned_start >= local("23:30")


def test_a_lowered_budget_does_not_stop_planning_around_started_jobs(company):
    job = company.submit(gpus=256)
    company.plan()
    company.go_to("10:00")
    company.rules(daily_rent_budget=Decimal(1))
    assert company.plan().placements[job.pk].started


def test_a_ceiling_counts_whole_instances(company):
    quote_withdraw(company.on_demand, by=None)
    company.quote("3.00", instance_gpus=8, valid_from=timezone.now() - timedelta(hours=1))
    job = company.submit(gpus=1, hours=1, cost_ceiling=Decimal(10), sites=[company.cloud])
    company.plan()
    assert fresh(job).planned_start is None
    assert "would cost €24.00, and its cost limit leaves €10.00" in company.why(job).text


def test_reserved_gpus_serve_only_their_team(company):
    company.stop_renting()
    window = {"starts_at": local("09:00"), "ends_at": local("14:00")}
    audit.save(Reservation(pool=company.pool, team=company.vision, num_gpus=96, **window), by=None)
    outsider, holder = company.submit(), company.submit(team=company.vision)
    company.plan()
    assert [fresh(job).planned_start for job in (holder, outsider)] == [local("09:15"), local("14:00")]


def test_a_job_needs_the_same_racks_throughout_staggered_maintenance(company):
    company.stop_renting()
    for rack, start, end in zip(
        company.pool.racks.all(), ("10:00", "12:00"), ("11:00", "13:00"), strict=True
    ):
        outage_save(Outage(pool=company.pool, rack=rack, starts_at=local(start), ends_at=local(end)), by=None)
    job = company.submit(hours=4)
    company.plan()
    assert local("10:15") <= fresh(job).planned_start <= local("13:00")


def test_jobs_are_packed_onto_as_few_racks_as_possible(company):
    jobs = [company.submit(gpus=gpus) for gpus in (16, 64, 24, 24)]
    placements = company.plan().placements
    assert [len(placements[job.pk].segments[0].racks) for job in jobs] == [1, 1, 1, 1]


def test_nothing_is_rented_outside_staffed_hours_or_without_notice(company):
    pool = company.cloud.pools.get(purchase="on_demand")
    pool.staffed_from, pool.staffed_until, pool.lead_minutes = "08:00", "17:00", 60
    pool_save(pool, by=None)
    soon = company.submit(gpus=256)
    at_night = company.submit(gpus=256, not_before="2026-03-04 03:00", deadline="2026-03-04 12:00")
    company.plan()
    assert [fresh(job).planned_start for job in (soon, at_night)] == [
        local("10:15"),
        local("2026-03-04 09:00"),
    ]


def test_a_pin_holds_and_is_dropped_with_a_warning_when_it_cannot(company):
    job = company.submit()
    job_pin(job, pool=company.pool, start=local("15:00"), by=company.planner, now=timezone.now())
    company.plan()
    assert fresh(job).planned_start == local("15:00")
    outage_save(Outage(pool=company.pool, starts_at=local("14:00"), ends_at=local("16:00")), by=None)
    company.plan()
    assert fresh(job).pinned_start is None
    assert fresh(job).planned_finish <= local("20:00")
    assert "The pin on finetune was dropped" in company.news(company.planner)


def test_earlier_plans_never_change(company):
    company.submit()
    first = company.plan()
    stored = (first.scenario, first.answer, first.cost)
    company.go_to("10:00")
    company.submit(urgent=True)
    company.plan()
    first = Plan.objects.get(pk=first.pk)
    assert ((first.scenario, first.answer, first.cost), first.state) == (stored, "superseded")


def test_inference_is_rented_as_soon_as_the_pools_lead_time_allows(company):
    pool = company.cloud.pools.get(purchase="on_demand")
    pool.lead_minutes = 30
    pool_save(pool, by=None)
    service = company.submit("inference", 256, 6, sites=[company.north, company.cloud])
    company.plan()
    assert service.members.get().planned_start == local("09:45")


def test_a_pin_to_a_pool_that_has_failed_is_dropped(company):
    job = company.submit()
    job_pin(job, pool=company.pool, start=None, by=company.planner, now=timezone.now())
    outage_save(Outage(kind="failure", pool=company.pool), by=None)
    company.plan()
    assert (fresh(job).pinned_pool, fresh(job).planned_pool.purchase) == (None, "on_demand")


def test_hours_stay_hours_on_their_own_type_when_its_speed_is_corrected(company):
    job = company.submit()
    company.h100.speed = 3
    audit.save(company.h100, by=None)
    company.plan()
    assert fresh(job).planned_finish == local("11:15")


def test_a_site_that_an_open_job_names_cannot_be_deleted(company):
    west = audit.save(Site(name="West"), by=None)
    company.submit(sites=[west, company.north])
    with pytest.raises(Conflict, match="names it"):
        audit.delete(west, by=None)
