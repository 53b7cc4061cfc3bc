"""What must not cost money or output, however seldom it happens."""

import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
from django.utils import timezone

from fleet.backends import storage
from fleet.backends.errors import NoCapacity, Unreachable
from fleet.backends.interface import WorkerState
from fleet.models import Backend, Pool, Tenancy
from planner.dispatch import run_sync
from planner.dispatch.alarms import active_alarms
from planner.dispatch.limits import cost_at
from planner.jobs.forecasts import history_of
from planner.models import Alarm, Job, Launch
from tests.company import fresh, local
from tests.planner.dispatch.cloud import Program, now
from tests.planner.dispatch.test_life import submit
from tests.planner.jobs.test_forecasts import finish


@pytest.mark.parametrize("sign", ["reported", "shut down", "uploading"])
def test_disks_are_kept_when_even_the_last_receipt_could_not_be_written(company, cloud, sign):
    launch = company.start(submit(company, cloud, Program(end="hang"), max_active_hours=0.25))
    company.run_for(60)
    machine = cloud.machines[0]
    if sign == "uploading":
        cloud._say(machine, "running", exit_code=0)
    elif sign == "reported":
        Launch.objects.update(reported_end="unsaved")
        machine.state = WorkerState.EXITED
    else:
        machine.state, machine.let_go = WorkerState.STOPPED, now()
    company.run_for(960, step=60)
    assert (fresh(launch).ending, machine.state) == ("unsaved", "stopped")


def test_a_machine_whose_runner_never_begins_is_ended(company, cloud):
    launch = company.start(submit(company, cloud, Program(end="mute")))
    company.run_for(1800, step=120)
    assert (fresh(launch).ending, cloud.billed()) == ("lost", [])


def test_a_runner_that_falls_silent_raises_an_alarm(company, cloud):
    company.start(submit(company, cloud, Program(end="hang")))
    company.run_for(1500, step=150)
    assert "stopped reporting" in active_alarms().get().text and cloud.billed()


def test_a_job_is_not_rented_again_and_again_for_nothing(company, cloud):
    cloud.granted, job = {"product": {"location": "us-9"}}, submit(company, cloud)
    for _ in range(3):
        company.start(job)
        company.run_for(60)
    assert fresh(job).state == "failed" and "several times in a row" in Alarm.objects.first().text


def test_in_a_scheduler_one_teams_refusal_holds_its_job_and_two_teams_the_pool(company, cloud):
    pool, cloud.refusals = company.add_pool(company.north, "H100", 64), [NoCapacity("Over quota.")] * 2
    backend = Backend.objects.create(name="k", root=company.backend.root)
    Pool.objects.filter(pk=pool.pk).update(backend=backend)
    company.stop_renting()
    for team, is_suspended in ((company.language, False), (company.vision, True)):
        Tenancy.objects.create(backend=backend, team=team, name=team.slug)
        company.start(job := submit(company, cloud, team=team))
        company.run_for(20)
        assert (bool(fresh(pool).unavailable_until), bool(fresh(job).held_until)) == (
            is_suspended,
            not is_suspended,
        )


def test_storage_that_hangs_is_waited_for_once_in_a_pass(company, cloud, monkeypatch):
    first, *_ = (submit(company, cloud) for _ in range(3))
    company.start(first)
    asked = []
    monkeypatch.setattr(storage, "TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(storage, "_is_mounted", lambda root: asked.append(root) or time.sleep(0.5))
    company.run_for(20)
    assert len(asked) == 1 and active_alarms().count() == 3


def test_a_run_that_began_and_ended_unseen_is_complete_and_charged_only_for_its_time(
    company, cloud, monkeypatch
):
    def time_out(where):
        if where == "launched":
            raise Unreachable("It timed out.")

    monkeypatch.setattr(cloud, "hazard", time_out)
    launch = company.start(job := submit(company, cloud, Program(300), cost_ceiling=30))
    for seconds in (20, 300):
        company.clock.shift(timedelta(seconds=seconds))
        cloud.live_on()
    cloud.machines[0].state, cloud.machines[0].let_go = WorkerState.GONE, now()
    company.clock.move_to(local("13:00"))
    company.run_for(40)
    assert (fresh(job).state, len(cloud.machines), Alarm.objects.count()) == ("completed", 1, 0)
    assert 2 < cost_at(fresh(launch), timezone.now()) < 3 and Path(launch.order.output, "out").exists()


def test_a_job_that_its_ceiling_would_cut_off_is_not_launched(company, cloud):
    launch = company.start(submit(company, cloud, cost_ceiling=25))
    assert (launch.ending, cloud.machines) == ("ceiling", []) and "cut off" in launch.detail


@pytest.mark.parametrize("hours", [1, None])
def test_a_low_forecast_launches_no_job_that_its_ceiling_may_cut_off(company, cloud, hours):
    finish(company, 0.25, hours=1, deadline=local("20:00"))
    job = submit(company, cloud, name="tune", hours=hours)
    assert job.expected_hours < 0.3
    Job.objects.update(cost_ceiling=25 if hours else 12.5, spread=1)
    launch = company.start(job)
    assert (launch.ending, cloud.machines) == ("ceiling", []) and "cut off" in launch.detail


def test_a_job_runs_on_past_a_low_forecast(company, cloud):
    finish(company, 0.1, hours=1, deadline=local("20:00"))
    job = submit(company, cloud, Program(1200), name="tune")
    launch = company.start(job)
    company.run_for(1500)
    assert job.expected_hours < 0.15
    assert (fresh(job).state, fresh(launch).ending) == ("completed", "completed")
    assert history_of(job.team_id)[-1].hours / company.h100.speed == pytest.approx(1200 / 3600, rel=0.2)


def test_one_list_that_omits_a_worker_ends_nothing(company, cloud):
    company.start(job := submit(company, cloud, Program(200)))
    company.run_for(60)
    cloud.machines[0] = replace(cloud.machines[0], listed_from=now() + 30)
    company.run_for(200)
    assert fresh(job).state == "completed"


def test_one_run_that_cannot_be_closed_does_not_hold_up_the_others(company, cloud, monkeypatch):
    bad, good = (submit(company, cloud, Program(40)) for _ in range(2))
    close = run_sync.close_run
    monkeypatch.setattr(
        run_sync, "close_run", lambda *given: close(*given[: None if given[2].job != bad else 1])
    )
    company.start(bad)
    company.run_for(100)
    assert (fresh(bad).state, fresh(good).state, active_alarms().count()) == ("running", "completed", 1)
