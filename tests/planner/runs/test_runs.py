"""Runs follow the plan and the clock, and give way to what people report."""

from datetime import timedelta
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from core.errors import Conflict
from fleet.models import Outage, Rack
from fleet.services.hardware import rack_remove
from fleet.services.outages import outage_save, rack_fail
from fleet.services.quotes import quote_save, quote_withdraw
from planner.jobs.services import job_cancel
from planner.models import ReplanRequest
from planner.runs.services import runs_review
from tests.company import fresh, local, runs


def running(company, *arguments, at="10:25", **fields):
    job = company.submit(*arguments, **fields)
    company.plan()
    company.go_to(at)
    return fresh(job)


def rack_of(job):
    return Rack.objects.get(pk=runs(job)[-1].racks[0][0])


def steps(run):
    return [(event.state, event.at) for event in run.events.all()]


def test_a_run_goes_through_its_states_across_downtime(company):
    job = running(company, gpus=256, at="2026-03-05 08:00")
    (run,) = runs(job)
    prepared, start, end = local("09:15"), local("09:45"), local("11:45")
    assert steps(run) == [
        ("queued", prepared),
        ("provisioning", prepared),
        ("running", start),
        ("completed", end),
    ]
    assert (job.state, run.trust, run.cost) == ("completed", "assumed", 1536)
    assert "finetune finished" not in company.news()


def test_a_rented_run_keeps_its_price_and_freezes_its_quote(company):
    job = running(company, gpus=256)
    company.quote("9.00", valid_from=local("10:30"))
    company.plan()
    company.go_to("12:00")
    assert runs(job)[0].cost == 1536
    company.on_demand.rate = Decimal(1)
    with pytest.raises(ValidationError, match="A run has used this quote"):
        quote_save(company.on_demand, by=None)


def test_a_job_does_not_start_on_a_quote_that_was_withdrawn(company):
    job = company.submit(gpus=256)
    company.plan()
    quote_withdraw(company.on_demand, by=None)
    company.go_to("10:00")
    assert (fresh(job).state, runs(job)) == ("waiting", [])


def test_an_expired_quote_asks_for_a_plan(company):
    company.quote("2.00", valid_until=local("09:40"))
    ReplanRequest.objects.all().delete()
    company.go_to("09:45")
    assert [request.cause for request in ReplanRequest.objects.all()] == ["A quote expired"]


@pytest.mark.parametrize(
    ("checkpointable", "kept", "lost", "hours_more"), [(True, 128, 128 / 6, 3.25), (False, 0, 128 * 7 / 6, 4)]
)
def test_a_failed_rack_interrupts_only_its_jobs(company, checkpointable, kept, lost, hours_more):
    bystander = company.submit(hours=4, name="bystander")
    job = running(company, hours=4, checkpointable=checkpointable)
    untouched = runs(bystander)[0]
    rack_fail(rack_of(job), by=None, now=timezone.now())
    company.plan()
    (run,) = runs(job)
    assert (run.state, run.ends_at, run.work_kept) == ("retryable", local("10:25"), kept)
    assert run.work_lost == pytest.approx(lost)
    assert ("checkpointed" in dict(steps(run))) == checkpointable
    assert (fresh(job).planned_finish - fresh(job).planned_start).total_seconds() == hours_more * 3600
    assert (fresh(untouched).state, fresh(untouched).racks) == ("running", untouched.racks)
    assert [title for title in company.news() if "interrupted" in title] == ["finetune was interrupted"]


def test_removing_a_rack_interrupts_and_maintenance_does_not(company):
    job = running(company)
    outage_save(Outage(pool=company.pool, rack=rack_of(job)), by=None)
    company.plan()
    assert fresh(job).state == "running"
    rack_remove(rack_of(job), by=None)
    company.plan()
    assert runs(job)[0].events.last().cause.endswith("was removed")


def test_inference_that_lost_its_rack_is_served_again_as_soon_as_there_is_room(company):
    service = company.submit("inference", 64, 6)
    running(company, hours=3, checkpointable=True)
    block = service.members.get()
    rack_fail(rack_of(block), by=None, now=timezone.now())
    plan = company.plan()
    assert (fresh(block).planned_start, fresh(block).planned_finish) == (local("12:15"), local("15:15"))
    assert (plan.late_jobs, [proposal.job_id for proposal in plan.proposals]) == ({block.pk}, [block.pk])
    assert "served only from today 12:15" in company.why(block).text
    assert "inference 00:00 cannot be served in full" in company.news()


def test_a_planned_pause_stays_through_later_plans(company):
    company.stop_renting()
    company.submit(gpus=128, not_before="12:00", deadline="14:00")
    job = running(company, "training", 128, 11, checkpointable=True)
    planned = [(local("09:15"), local("12:00")), (local("14:00"), local("22:30"))]
    assert [(run.starts_at, run.ends_at) for run in runs(job)] == planned
    company.submit("experiment", 128, 1)
    company.plan()
    company.go_to("13:00")
    assert fresh(job).state == "paused"
    company.go_to("23:00")
    assert [(run.starts_at, run.ends_at) for run in runs(job)] == planned
    assert [run.state for run in runs(job)] == ["retryable", "completed"]


def test_an_overrun_moves_the_next_job_and_warns_when_late(company):
    company.stop_renting()
    first = company.submit(gpus=128, deadline="11:30", name="first")
    second = running(company, gpus=128, name="second")
    company.report(first, "needs_longer", hours=2)
    company.plan()
    assert (fresh(first).planned_finish, fresh(second).planned_start) == (local("13:15"), local("13:15"))
    assert {"first will be late", "second was moved"} <= set(company.news())


def test_a_job_assumed_complete_can_turn_out_to_need_longer(company):
    job = running(company, at="11:30")
    company.report(job, "needs_longer", hours=1)
    assert (fresh(job).state, fresh(job).planned_finish) == ("running", local("12:30"))


def test_progress_changes_the_estimate_and_repeating_it_asks_for_no_plan(company):
    job = running(company, at="10:15")
    company.report(job, "progress", percent=25)
    assert fresh(job).planned_finish == local("13:15")
    company.plan()
    company.report(job, "progress", percent=25.1)
    assert not ReplanRequest.objects.exists()


def test_finishing_early_stops_the_rent_and_tells_the_team_once(company):
    job = running(company, gpus=256, at="10:15")
    company.report(job, "finished")
    company.report(job, "finished")
    assert (runs(job)[0].cost, runs(job)[0].trust, fresh(job).state) == (384, "confirmed", "completed")
    assert company.news().count("finetune finished") == 1


@pytest.mark.parametrize(
    ("retry", "run_state", "job_state"), [(True, "retryable", "waiting"), (False, "failed", "failed")]
)
def test_a_failed_job_is_planned_again_only_when_asked(company, retry, run_state, job_state):
    job = running(company)
    company.report(job, "failed", retry=retry)
    plan = company.plan()
    assert (runs(job)[0].state, fresh(job).state, job.pk in plan.placements) == (run_state, job_state, retry)
    assert "finetune failed" in company.news()


def test_a_job_that_never_started_costs_nothing_and_is_planned_again(company):
    job = running(company, gpus=256, at="13:00")
    company.report(job, "never_started")
    company.plan()
    assert (runs(job)[0].trust, runs(job)[0].cost) == ("dismissed", 0)
    assert fresh(job).planned_start == local("13:45")


def test_a_reported_start_is_accepted_even_on_a_full_pool(company):
    company.stop_renting()
    company.submit(gpus=128, deadline="11:30")
    job = running(company, gpus=128)
    company.report(job, "started")
    plan = company.plan()
    assert (runs(job)[0].starts_at, runs(job)[0].ends_at, runs(job)[0].trust) == (
        local("10:25"),
        local("12:30"),
        "confirmed",
    )
    assert max(plan.scenario["pools"][0]["gpus"]) == 256


def test_a_start_on_another_pool_replaces_the_assumed_run(company):
    job = running(company)
    company.report(job, "started", pool=company.cloud.pools.get(purchase="on_demand"))
    assumed, real = runs(job)
    assert (assumed.trust, real.state, real.cost) == ("dismissed", "running", 64 * 3 * Decimal(125) / 60)


@pytest.mark.parametrize(
    "event", ["progress", "finished", "failed", "never_started", "needs_longer", "paused"]
)
def test_reports_about_a_job_that_has_not_started_are_refused(company, event):
    job = company.submit()
    with pytest.raises(Conflict, match="has not started"):
        company.report(job, event, percent=50, hours=1)


def test_assumed_runs_are_confirmed_or_dismissed_in_bulk(company):
    kept, denied = company.submit(), running(company, at="12:00")
    for job, confirm in ((kept, True), (denied, False)):
        ids = [run.pk for run in runs(job)]
        assert runs_review(ids, confirm=confirm, by=company.lead, now=timezone.now()) == 1
        assert runs_review(ids, confirm=not confirm, by=company.lead, now=timezone.now()) == 0
    assert [(fresh(job).state, runs(job)[0].trust) for job in (kept, denied)] == [
        ("completed", "confirmed"),
        ("waiting", "dismissed"),
    ]


def test_a_sweep_is_submitted_shown_and_cancelled_as_one(company):
    sweep = running(company, "experiment", count=5)
    assert (sweep.state, sweep.planned_start, sweep.planned_finish) == (
        "running",
        local("09:15"),
        local("15:15"),
    )
    job_cancel(sweep, by=company.lead, now=timezone.now())
    assert {job.state for job in [fresh(sweep), *sweep.members.all()]} == {"cancelled"}
    assert company.plan().placements == {}


def test_a_run_that_stopped_unfinished_is_never_played_again(company):
    company.rules(daily_rent_budget=10**6)  # With a budget, rent stops at the horizon.
    job = running(company, "training", 256, 100, checkpointable=True, at="2026-03-04 00:00")
    for day in ("05", "06"):
        company.plan()
        company.go_to(f"2026-03-{day} 00:00")
    edges = [edge for run in runs(job) for edge in (run.starts_at, run.ends_at)]
    assert edges == sorted(edges)
    assert len(edges) == 4


def test_a_reported_pause_stands_and_its_work_is_kept(company):
    job = running(company, "training", 64, 4, checkpointable=True, at="10:15")
    company.submit("experiment", 8, 1)
    company.plan()
    company.report(job, "paused", at=local("10:15"))
    company.plan()
    company.go_to("20:00")
    assert [(run.starts_at, run.work_kept) for run in runs(job)] == [
        (local("09:15"), 128),
        (local("10:30"), 384),
    ]


def test_never_started_cannot_erase_a_confirmed_run(company):
    job = running(company, gpus=256, hours=4, checkpointable=True, at="11:45")
    company.report(job, "paused")
    with pytest.raises(Conflict, match="confirmed"):
        company.report(job, "never_started")
    company.plan()
    company.go_to("12:30")
    for _ in range(2):
        company.report(job, "never_started")
    assert [(run.trust, run.cost) for run in runs(job)] == [
        ("confirmed", Decimal("706.56")),
        ("dismissed", 0),
    ]


def test_a_confirmed_run_that_moves_to_another_pool_keeps_its_rent_and_checkpoints(company):
    job = running(company, gpus=256, hours=4, checkpointable=True, at="09:50")
    company.report(job, "started")
    company.go_to("11:45")
    company.report(job, "started", pool=company.cloud.pools.get(purchase="on_demand"))
    first, second = runs(job)
    assert (first.cost, first.work_kept, second.ends_at) == (Decimal("706.56"), 1024, local("14:00"))


def test_an_overrun_noticed_late_keeps_its_racks_and_the_follower_is_planned_again(company):
    company.stop_renting()
    first = company.submit(gpus=128, deadline="11:30")
    second = running(company, gpus=128, deadline="14:30", at="11:20")
    company.report(first, "needs_longer", hours=1)
    company.plan()
    assert sum(gpus for _, gpus in runs(first)[0].racks) == 128
    assert (runs(second)[0].trust, fresh(second).planned_start) == ("dismissed", local("12:30"))


@pytest.mark.parametrize("at", ["10:00", "12:00"])
def test_a_start_that_is_reported_late_replaces_the_assumed_one(company, at):
    job = running(company, at=at)
    company.report(job, "started")
    assert (fresh(job).state, fresh(job).planned_finish - local(at)) == ("running", timedelta(hours=2))


@pytest.mark.parametrize(("at", "cost"), [(None, 4032), ("11:15", 1152)])
def test_a_late_report_of_the_finish_says_when_it_was(company, at, cost):
    job = running(company, gpus=256, at="15:00")
    company.report(job, "finished", at=at and local(at))
    assert runs(job)[0].cost == cost


def test_a_start_before_the_assumed_one_and_a_pause_before_the_assumed_end_are_accepted(company):
    job = running(company, not_before="14:00", checkpointable=True, at="17:00")
    company.report(job, "started", at=local("10:00"))
    company.report(job, "paused", at=local("11:00"))
    real = next(run for run in runs(job) if run.trust == "confirmed")
    assert (real.starts_at, real.ends_at, real.work_kept, fresh(job).state) == (
        local("10:00"),
        local("11:00"),
        128,
        "waiting",
    )
