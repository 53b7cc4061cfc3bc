"""The life of a launched run, against an invented provider."""

import shutil
from datetime import timedelta
from decimal import Decimal

import pytest
from django.test import Client
from django.utils import timezone

from core.errors import Conflict
from core.services import audit
from fleet.backends.errors import NeedsAdmin, NoCapacity, Rejected, Unreachable
from fleet.backends.interface import Worker, WorkerState
from fleet.models import Pool, Quote, StorageRoot, Window
from planner.dispatch import prices
from planner.dispatch.alarms import active_alarms, alarm_acknowledge
from planner.dispatch.limits import cost_at
from planner.dispatch.reconciler import reconcile
from planner.dispatch.services import launch_discard_disks, launches_switch
from planner.dispatch.status import checks_of
from planner.jobs.services import job_cancel
from planner.models import Alarm, Launch, LaunchRules, Rental
from planner.plans.approvals import rent_approve
from planner.plans.replan_requests import replan_now
from planner.plans.snapshots import live_snapshot
from planner.scheduling.action_items import due_actions
from tests.company import fresh, local, runs
from tests.planner.dispatch.cloud import Program


def submit(company, cloud, *programs, gpus=8, hours=1, **fields):
    job = company.submit(
        "batch", gpus, hours, **{"name": "j", "image": "x", "command": "work", "urgent": True} | fields
    )
    cloud.programs[job.pk] = list(programs)
    return job


def verdicts(launch):
    return [check.is_fine for check in checks_of(fresh(launch), timezone.now())]


def test_a_job_is_complete_after_its_marker_and_closed_after_its_release(company, cloud):
    job = submit(company, cloud, Program(300))
    launch = company.start(job)
    assert (launch.state, runs(job)[0].state) == ("requested", "provisioning")
    assert due_actions(live_snapshot(timezone.now()), 0, 2**40) == []
    company.run_for(280)
    assert (fresh(job).state, verdicts(launch)) == ("running", [True, True, None, None])
    with pytest.raises(Conflict, match="follows it by itself"):
        company.report(job, "finished")
    company.run_for(20)
    assert (fresh(launch).state, fresh(job).state) == ("releasing", "running")
    company.run_for(20)
    (run,), rental = runs(job), Rental.objects.get()
    assert (fresh(job).state, run.trust, verdicts(launch)) == (
        "completed",
        "confirmed",
        [True, True, True, None],
    )
    assert (
        round(run.cost, 6)
        == round(cost_at(fresh(launch), timezone.now()), 6)
        == round(Decimal(24 * 320) / 3600, 6)
    )
    assert (rental.resource_id, list(rental.runs.all()), rental.released_at) == (
        "i-00000000",
        [run],
        run.ends_at,
    )
    assert cloud.touched == [("i-00000000", False)] and "j finished" in company.news()


def test_the_clock_never_ends_a_launched_run(company, cloud):
    job = submit(company, cloud, Program(end="hang"), hours=0.25)
    company.start(job)
    company.run_for(3600, step=600)
    assert fresh(job).state == "running" and runs(job)[0].ends_at > timezone.now()
    replan_now(by=company.planner, now=timezone.now())
    assert company.plan().placements[job.pk].started


def test_a_job_without_a_command_is_left_to_people(company, cloud):
    job = submit(company, cloud, command=None)
    assert company.start(job) is None
    assert (runs(job)[0].state, runs(job)[0].trust, cloud.machines) == ("running", "assumed", [])


def test_a_job_that_was_started_by_hand_is_not_launched(company, cloud):
    job = submit(company, cloud)
    company.plan()
    company.report(job, "started")
    company.run_for(1200, step=300)
    assert cloud.machines == [] and fresh(job).state == "running"


@pytest.mark.parametrize("end", ["lie", "unsaved"])
def test_without_its_output_it_fails_and_its_disks_are_kept_until_discarded(company, cloud, end):
    launch = company.start(job := submit(company, cloud, Program(60, end), rerunnable=True))
    company.run_for(240)
    assert (fresh(job).state, cloud.machines[0].state, verdicts(launch)[2]) == ("failed", "stopped", False)
    assert "Its disks are kept" in active_alarms().get().text
    launch_discard_disks(fresh(launch), by=company.lead)
    company.run_for(180)
    assert (cloud.machines[0].state, fresh(launch).has_disks, Alarm.objects.count()) == ("gone", False, 1)


def test_nothing_is_terminated_while_the_durable_location_cannot_be_read(company, cloud, tmp_path):
    launch = company.start(job := submit(company, cloud, Program(60)))
    company.run_for(40)
    company.clock.shift(timedelta(seconds=40))
    cloud.live_on()
    cloud.machines[0].state = WorkerState.EXITED
    shutil.move(tmp_path, away := f"{tmp_path}-away")
    company.run_for(200)
    assert (cloud.machines[0].state, fresh(job).state, fresh(launch).state) == (
        "stopped",
        "running",
        "releasing",
    )
    shutil.move(away, tmp_path)
    company.run_for(40)
    assert (cloud.machines[0].state, fresh(job).state) == ("gone", "completed")


def test_a_dearer_price_is_not_paid_but_planned_with(company, cloud):
    cloud.prices["on_demand"] = Decimal(32)
    launch = company.start(job := submit(company, cloud))
    company.run_for(20)
    assert (fresh(launch).ending, cloud.machines, runs(job)[0].cost) == ("price", [], 0)
    assert "j was not launched" in company.news()
    assert company.plan().placements[job.pk].cost == 32
    assert company.start(job).rate == 32


def test_a_price_within_the_tolerance_is_paid_unless_a_planner_approved_less(company, cloud):
    cloud.prices["on_demand"] = Decimal("24.80")
    company.rules(approval_above=Decimal(30))
    small, large = submit(company, cloud), submit(company, cloud, hours=2)
    company.plan()
    rent_approve(large, shown=Decimal(48), by=company.planner, now=timezone.now())
    assert company.start(small).rate == Decimal("24.8")
    assert large.launches.get().ending == "price"


def test_rent_that_waits_for_approval_is_not_launched(company, cloud):
    company.rules(approval_above=Decimal(1))
    job = submit(company, cloud)
    company.plan()
    assert [item.action for item in due_actions(live_snapshot(timezone.now()), 0, 2**40)] == ["rent"]
    assert company.start(job) is None


@pytest.mark.parametrize(
    "granted", [{"usd": Decimal(40)}, {"product": {"location": "us-9"}}, {"product": {"gpus": 4}}]
)
def test_what_differs_from_the_order_is_given_back(company, cloud, granted):
    cloud.granted = granted
    launch = company.start(job := submit(company, cloud))
    company.run_for(60)
    assert (fresh(launch).ending, cloud.billed(), fresh(job).state) == ("mismatch", [], "waiting")
    assert verdicts(launch)[0] is False and runs(job)[0].cost > 0 and active_alarms().count() == 1


def test_after_a_time_out_the_machine_is_adopted_although_it_is_listed_late(company, cloud, monkeypatch):
    def time_out(where):
        if where == "launched":
            raise Unreachable("It timed out.")

    cloud.list_lag = 100
    monkeypatch.setattr(cloud, "hazard", time_out)
    company.start(job := submit(company, cloud))
    company.run_for(400)
    assert (len(cloud.machines), fresh(job).state) == (1, "completed")


def test_a_request_that_made_nothing_is_sent_again_under_its_key(company, cloud):
    cloud.refusals = [Unreachable("It timed out.")]
    launch = company.start(submit(company, cloud))
    company.run_for(100)
    assert cloud.machines == []
    company.run_for(40)
    assert [(each.order.key, each.order.token) for each in cloud.machines] == [(launch.key, launch.token)]


def test_part_of_a_gang_is_given_back_and_its_pool_avoided(company, cloud):
    cloud.room = 1
    company.start(job := submit(company, cloud, gpus=16))
    company.run_for(60)
    assert (len(cloud.machines), cloud.billed(), fresh(job).state) == (1, [], "waiting")
    assert company.plan().placements[job.pk].start == local("10:00").timestamp()


def test_a_gang_waits_for_its_slowest_rank(company, cloud):
    company.start(job := submit(company, cloud, Program(60), gpus=32))
    company.run_for(160)
    assert fresh(job).state == "completed" and job.pk in cloud.finished_jobs


def test_a_rejected_request_is_final(company, cloud):
    cloud.refusals = [Rejected("The image's name is invalid.")]
    company.start(job := submit(company, cloud, rerunnable=True))
    company.run_for(20)
    assert (fresh(job).state, runs(job)[0].state, job.launches.count()) == ("failed", "failed", 1)
    assert "image's name is invalid" in company.browser(company.lead).get(
        job.get_absolute_url()
    ).text.replace("&#x27;", "'")


def test_too_little_credit_alerts_the_admin(company, cloud):
    cloud.refusals = [NeedsAdmin("It needs an hour's worth of credit.")]
    company.start(job := submit(company, cloud))
    company.run_for(20)
    assert (
        company.news(company.admin)[-1]
        == "Alarm: Cloudco refuses to launch. It needs an hour's worth of credit."
    )
    assert fresh(job).state == "waiting"


@pytest.mark.parametrize("hears_stop", [True, False])
def test_it_checkpoints_and_stops_before_its_ceiling(company, cloud, hears_stop):
    Quote.objects.filter(purchase="spot").update(valid_until=local("09:00"))
    program = Program(end="hang", hears_stop=hears_stop)
    launch = company.start(
        job := submit(company, cloud, program, hours=0.5, cost_ceiling=13, checkpointable=True)
    )
    company.run_for(1500, step=300)
    company.run_for(500)
    assert 10 < cloud.machines[0].cost < 13 and not cloud.billed()
    assert (fresh(launch).ending, fresh(job).state, runs(job)[0].work_kept > 0) == (
        "ceiling",
        "waiting",
        hears_stop,
    )
    assert launch.order.stop_at < launch.order.kill_at < launch.order.issued + 13 / 24 * 3600
    assert job.pk not in company.plan().placements


def test_a_rate_that_rises_brings_the_stop_forward(company, cloud):
    company.start(submit(company, cloud, Program(end="hang"), hours=0.75, cost_ceiling=24))
    company.run_for(600, step=60)
    cloud.machines[0].usd *= 4
    company.run_for(800)
    assert not cloud.billed() and 18 < cost_at(Launch.objects.get(), timezone.now()) < 24


def test_billing_by_the_hour_ends_it_before_the_next_hour_begins(company, cloud):
    Quote.objects.update(billing_step_seconds=3600)
    launch = company.start(submit(company, cloud, Program(end="hang"), hours=0.5, cost_ceiling=47))
    assert launch.order.kill_at < launch.order.issued + 3600


def test_its_longest_active_time_counts_all_runs(company, cloud):
    job = submit(
        company, cloud, Program(600, "fail"), Program(end="hang"), max_active_hours=0.5, rerunnable=True
    )
    for seconds in (660, 1200):
        company.start(job)
        company.run_for(seconds, step=30)
    assert sum(each.let_go - each.created for each in cloud.machines) <= 1800
    assert (fresh(job).state, job.launches.first().ending) == ("failed", "time_limit")


def test_an_overrun_is_recorded_when_the_provider_cannot_be_reached(company, cloud):
    launch = company.start(submit(company, cloud, Program(end="hang"), hours=0.2, cost_ceiling=7))
    company.run_for(60)
    cloud.is_down = True
    company.run_for(1740, step=60)
    assert fresh(launch).overrun == 5 and runs(launch.job)[0].state == "running"
    assert [alarm.subject.split()[-1] for alarm in active_alarms()] == ["overrun", "fails"]
    cloud.is_down = False
    company.run_for(60)
    assert not cloud.billed() and fresh(launch).closed_at and active_alarms().count() == 1


def test_retries_end_at_their_limit(company, cloud):
    job = submit(company, cloud, *[Program(40, "fail")] * 3, retry_limit=1)
    for state in ("waiting", "failed"):
        company.start(job)
        company.run_for(120)
        assert fresh(job).state == state


@pytest.mark.parametrize("is_useless", [False, True])
def test_at_its_deadline_retries_end_and_a_useless_job_stops(company, cloud, is_useless):
    fields = {"deadline": "09:30", "useless_after_deadline": is_useless, "rerunnable": True}
    company.start(job := submit(company, cloud, Program(1200, "fail"), hours=0.25, **fields))
    company.run_for(1020, step=60)
    assert bool(cloud.billed()) != is_useless
    company.run_for(360, step=60)
    assert (fresh(job).state, len(cloud.machines)) == ("failed", 1)


def test_a_postponed_deadline_lengthens_a_run_that_has_begun(company, cloud):
    job = submit(company, cloud, Program(1200), hours=0.25, deadline="09:30", useless_after_deadline=True)
    launch = company.start(job)
    order = launch.order
    assert (order.deadline, order.stop_at, order.kill_at) == (job.deadline.timestamp(), None, None)
    company.run_for(120, step=60)
    later = job.deadline + timedelta(hours=1)
    assert company.api(company.lead).patch(f"/api/v1/jobs/{job.pk}/", {"deadline": later}).status_code == 200
    receipt = {"rank": 0, "outcome": "running", "started_at": 1, "at": 1}
    headers = {"Authorization": f"Bearer {launch.token}"}
    answer = Client().post("/api/v1/runner-reports/", receipt, "application/json", headers=headers)
    assert answer.json() == {"stop": False, "deadline": later.timestamp()}
    company.run_for(1320, step=60)
    assert (fresh(job).state, len(cloud.machines)) == ("completed", 1)


def test_a_useless_job_that_still_waits_at_its_deadline_is_given_up(company, cloud):
    launches_switch(stop=True, by=company.planner)
    assert company.start(job := submit(company, cloud, deadline="11:00", useless_after_deadline=True)) is None
    company.go_to("11:00")
    assert (fresh(job).state, cloud.machines) == ("missed", [])


@pytest.mark.parametrize("passes", range(4))
def test_cancel_closes_the_job_only_once_it_is_released(company, cloud, passes):
    cloud.list_lag = 30
    company.start(job := submit(company, cloud, cleanup="terminate"))
    company.run_for(20 * passes)
    job_cancel(job, by=company.lead, now=timezone.now())
    assert job.is_open
    company.run_for(80)
    assert (fresh(job).state, runs(job)[0].state, cloud.machines[0].state) == (
        "cancelled",
        "cancelled",
        "gone",
    )


def test_the_switch_stops_new_launches_and_no_others(company, cloud):
    company.start(first := submit(company, cloud, Program(1000)))
    launches_switch(stop=True, by=company.planner)
    assert company.start(second := submit(company, cloud)) is None
    company.run_for(200)
    assert fresh(first).state == "completed"
    launches_switch(stop=False, by=company.planner)
    assert company.start(second).sends == 1


def test_a_start_that_was_missed_is_planned_again_not_launched_late(company, cloud):
    job = submit(company, cloud)
    company.plan()
    company.clock.move_to(local("15:00"))
    reconcile(timezone.now)
    assert (cloud.machines, fresh(job).state) == ([], "waiting")
    assert company.start(job).created_at == local("15:15")


def test_a_planned_pause_checkpoints_releases_and_resumes(company, cloud):
    Quote.objects.filter(purchase="spot").update(valid_until=local("09:00"))
    window = Window.objects.create(name="twice", weekly="Tue 09:15-09:45; Tue 10:30-12:00")
    job = submit(
        company,
        cloud,
        Program(end="hang"),
        Program(),
        hours=1.75,
        checkpointable=True,
        window=window,
        urgent=False,
    )
    first = company.start(job)
    company.run_for(1500, step=300)
    company.run_for(280)
    assert (fresh(first).ending, cloud.billed(), fresh(job).state) == ("paused", [], "paused")
    company.go_to("10:30")
    company.run_for(400)
    assert fresh(job).state == "completed"
    assert len({each.order.checkpoints for each in cloud.machines}) == 1 < len(cloud.machines)


def test_after_a_reclaim_it_resumes_elsewhere_and_falls_back_in_time(company, cloud):
    fields = {"hours": 4, "checkpointable": True, "deadline": "14:15", "urgent": False}
    job = submit(company, cloud, Program(1200, "reclaimed"), Program(), **fields, pinned_start=local("09:15"))
    first = company.start(job)
    company.run_for(1260, step=60)
    assert (first.run.pool.purchase, fresh(first).ending, fresh(job).avoids_spot) == (
        "spot",
        "reclaimed",
        True,
    )
    assert runs(job)[0].work_kept > runs(job)[0].work_lost > 0
    assert company.start(job).run.pool.purchase == "on_demand"
    assert fresh(job).planned_finish <= job.deadline


def test_too_many_interruptions_move_it_to_on_demand_until_spot_is_worth_a_try(company, cloud):
    LaunchRules.objects.update_or_create(pk=1, defaults={"most_interruptions": 2, "unavailable_minutes": 1})
    cloud.refusals = [NoCapacity("Sold out.")] * 2
    job = submit(
        company,
        cloud,
        Program(end="hang"),
        hours=20,
        checkpointable=True,
        deadline="2026-03-08 00:00",
        urgent=False,
    )
    bought = []
    for _ in range(3):
        bought.append(company.start(job).run.pool.purchase)
        company.run_for(60)
    assert bought == ["spot", "spot", "on_demand"]
    while fresh(job).state == "running":
        company.run_for(120, step=120)
    assert job.launches.first().ending == "paused"
    assert company.start(job).run.pool.purchase == "spot"


def test_the_sweep_ends_nothing_that_this_database_did_not_send(company, cloud):
    installation_id = LaunchRules.load().installation_id
    cloud.strangers = [
        Worker("i-forgotten", f"gp-{installation_id}-9-abcdef", WorkerState.RUNNING),
        Worker("i-other-gpuplan", "gp-aaaaaaaa-9-abcdef", WorkerState.RUNNING),
        Worker("i-by-hand", "", WorkerState.RUNNING),
        Worker("i-recorded", "", WorkerState.RUNNING),
    ]
    Rental.objects.create(
        provider=company.cloud.provider, resource_id="i-recorded", started_at=timezone.now()
    )
    company.run_for(120, step=60)
    assert cloud.touched == []
    assert sorted(alarm.subject.split()[-1] for alarm in active_alarms()) == [
        "i-by-hand",
        "i-forgotten",
        "i-other-gpuplan",
    ]
    for alarm in active_alarms():
        alarm_acknowledge(alarm, by=company.planner, now=timezone.now())
    company.run_for(120, step=60)
    assert (
        not active_alarms()
        and len([title for title in company.news(company.admin) if "orphaned" in title]) == 3
    )


def test_a_machine_that_turns_up_after_its_run_is_over_is_ended(company, cloud, monkeypatch):
    cloud.list_lag = 200
    monkeypatch.setattr(cloud, "launch", lambda order: type(cloud).launch(cloud, order) and [])
    company.start(job := submit(company, cloud))
    job_cancel(job, by=company.lead, now=timezone.now())
    company.run_for(360)
    assert not cloud.billed() and "Its run is over" in active_alarms().get().text


def test_prices_are_refreshed_each_hour(company, cloud):
    cloud.prices["spot"] = Decimal(8)
    for _ in range(2):
        prices.refresh_all(timezone.now)
        cloud.prices["spot"] = Decimal(4)
    assert [
        (quote.purchase, quote.price_per_gpu_hour)
        for quote in Quote.objects.filter(source="Asked of Cloudco")
    ] == [("spot", 1)]


def test_a_back_end_and_a_root_stay_as_they_are_while_runs_depend_on_them(company, cloud):
    company.start(submit(company, cloud))
    root, company.backend.profile = StorageRoot.objects.get(), "other"
    root.location = "/elsewhere"
    for row in (root, company.backend):
        with pytest.raises(Conflict, match="Running jobs depend"):
            audit.save(row, by=company.admin)
    with pytest.raises(Conflict, match="is used by 1 launch"):
        audit.delete(fresh(company.backend), by=company.admin)
    assert Pool.objects.filter(backend=None).count() == 0
