"""The dispatcher on records that are older than what the back end has done."""

from contextlib import contextmanager

from django.db import transaction
from django.utils import timezone

from planner.dispatch.intents import intend_due_runs
from planner.dispatch.sweep import LEFT_RUNNING
from planner.models import Launch, LaunchRules
from planner.services.alarms import ringing
from planner.services.clock import follow_clock
from planner.services.launches import launches_hold_after_restore, launches_switch
from tests.company import fresh
from tests.planner.dispatch.cloud import Program
from tests.planner.dispatch.test_life import submit


@contextmanager
def lost_by_a_restore():
    LaunchRules.load()  # With the mark.
    made_at = timezone.now()
    with transaction.atomic():
        yield
        transaction.set_rollback(True)
    launches_hold_after_restore(made_at=made_at, now=timezone.now())


def test_a_job_that_was_launched_after_the_backup_is_neither_doubled_nor_stopped_unasked(company, cloud):
    job = submit(company, cloud, Program(10**6))
    with lost_by_a_restore():
        company.start(job)
        company.run_for(60)
    company.plan()
    company.run_for(1800, step=300)
    (machine,) = cloud.machines
    assert cloud.touched == []
    assert [f"{machine.id}. {LEFT_RUNNING}" in alarm.text for alarm in ringing()] == [True, False]

    launches_switch(stop=False, by=company.planner)
    company.run_for(120, step=60)
    assert cloud.touched[0] == (machine.id, True)
    assert not ringing().filter(text__contains="was restored").exists()


def test_a_launch_that_was_sent_after_the_backup_keeps_its_disks(company, cloud):
    job = submit(company, cloud, Program(10**6))
    company.plan()
    company.clock.move_to(fresh(job).planned_start)
    follow_clock(now=timezone.now())
    intend_due_runs(timezone.now())
    with lost_by_a_restore():
        company.run_for(60)
    company.run_for(180, step=60)
    assert (len(cloud.machines), cloud.touched, Launch.objects.get().ending) == (1, [], "withdrawn")

    launches_switch(stop=False, by=company.planner)
    company.run_for(180, step=60)
    assert set(cloud.touched) == {(cloud.machines[0].id, True)}


def test_launches_in_the_backup_are_seen_through(company, cloud):
    over, capped = submit(company, cloud, Program(100)), submit(company, cloud, Program(10**6))
    capped.max_active_hours = 1.1
    capped.save()
    company.start(over)
    with lost_by_a_restore():
        company.run_for(300, step=60)
    company.run_for(4500, step=300)
    assert (fresh(over).state, fresh(capped).state) == ("completed", "failed")
    assert (len(cloud.machines), cloud.billed()) == (2, [])
