"""A copy of the database beside the original, with the same credentials."""

import pytest
from django.utils import timezone

from fleet.backends.interface import Worker, WorkerState
from planner.dispatch import copies
from planner.dispatch.alarms import active_alarms
from planner.dispatch.services import launch_discard_disks, launches_switch
from planner.jobs.services import job_cancel
from planner.models import Launch, LaunchRules
from tests.company import fresh
from tests.planner.dispatch.cloud import Program
from tests.planner.dispatch.test_life import submit


@pytest.fixture
def become_a_copy(monkeypatch):
    return lambda: monkeypatch.setattr(copies, "database_identity", lambda: "elsewhere")


@pytest.mark.parametrize("state", [WorkerState.RUNNING, WorkerState.EXITED, WorkerState.STOPPED])
def test_a_machine_without_a_record_raises_an_alarm_and_is_never_touched(company, cloud, state):
    cloud.strangers = [Worker("i-unknown", f"gp-{LaunchRules.load().installation_id}-9-abcdef", state)]
    company.run_for(180, step=60)
    assert cloud.touched == []
    assert "i-unknown" in active_alarms().get().text


def test_a_copy_ends_no_machine_of_which_it_has_a_record(company, cloud, become_a_copy, tmp_path):
    cancelled = submit(company, cloud, Program(end="hang"))
    submit(company, cloud, Program(end="hang"), hours=0.1, max_active_hours=0.25, checkpointable=True)
    submit(company, cloud, Program(200))
    company.start(cancelled)
    company.run_for(60)
    become_a_copy()
    job_cancel(cancelled, by=company.lead, now=timezone.now())
    company.run_for(900, step=60)
    assert (len(cloud.billed()), cloud.touched, list(tmp_path.rglob("stop"))) == (3, [], [])
    assert active_alarms().filter(text__contains="is a copy").exists()

    launches_switch(stop=False, by=company.planner)
    company.run_for(180, step=60)
    assert cloud.billed() == [] and not active_alarms().filter(text__contains="is a copy").exists()


def test_a_copy_deletes_no_disks_and_launches_nothing(company, cloud, become_a_copy):
    launch = company.start(submit(company, cloud, Program(60), cleanup="stop"))
    company.run_for(180)
    cloud.touched.clear()
    become_a_copy()
    launch_discard_disks(fresh(launch), by=company.lead)
    company.start(submit(company, cloud))
    company.run_for(180, step=60)
    assert ([machine.state for machine in cloud.machines], cloud.touched) == (["stopped"], [])


def test_stopping_launches_after_a_takeover_leaves_releases_on(company, cloud, become_a_copy):
    company.start(job := submit(company, cloud, Program(200)))
    become_a_copy()
    company.run_for(20)
    for stop in (False, True):
        launches_switch(stop=stop, by=company.planner)
    company.run_for(300, step=60)
    assert (fresh(job).state, cloud.billed()) == ("completed", [])


def test_the_page_asks_before_a_copy_takes_over(company, cloud, become_a_copy):
    company.start(submit(company, cloud))
    become_a_copy()
    company.run_for(20)
    browser = company.browser(company.planner)
    asked = browser.post("/launches/switch/", {"resume": ""})
    assert "takes over 1 open launch" in asked.text and LaunchRules.load().is_stopped
    browser.post("/launches/switch/", dict(asked.context["values"]))
    assert not LaunchRules.load().is_copy and Launch.objects.get().closed_at is None
