"""The dispatcher on records that are older than what the back end has done."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from django.db import transaction
from django.utils import timezone

from planner.dispatch.alarms import active_alarms
from planner.dispatch.copies import detect_copy
from planner.dispatch.create import create_due_launches
from planner.dispatch.services import launches_hold_after_restore, launches_switch
from planner.models import Job, Launch, LaunchRules
from planner.runs.tick import follow_clock
from tests.company import fresh, runs
from tests.planner.dispatch.cloud import Program, leave_output
from tests.planner.dispatch.test_life import submit


@contextmanager
def lost_by_a_restore():
    detect_copy(now=timezone.now())  # The backup has the id, and is restored into the same database.
    made_at = timezone.now()
    with transaction.atomic():
        yield
        transaction.set_rollback(True)
    launches_hold_after_restore(made_at=made_at, now=timezone.now())


def resume(company, job):
    launches_switch(stop=False, by=company.planner)
    launch = company.start(job)
    company.run_for(40)
    return fresh(launch)


def test_a_job_that_was_launched_after_the_backup_is_neither_doubled_nor_stopped(company, cloud):
    job = submit(company, cloud, Program(1500))
    with lost_by_a_restore():
        company.start(job)
        company.run_for(60)
    assert resume(company, job).ending == "already_running"
    (machine,) = cloud.machines
    assert [machine.id in alarm.text for alarm in active_alarms()] == [True]

    company.run_for(900, step=300)
    assert resume(company, job).ending == "already_complete"
    assert (fresh(job).state, cloud.machines, cloud.touched) == ("completed", [machine], [])


@pytest.mark.parametrize("has_journal", [True, False])
def test_a_job_whose_marker_exists_does_not_run_again(company, cloud, tmp_path, has_journal):
    job = submit(company, cloud, Program(60), gpus=16)
    follower = submit(company, cloud)
    follower.after.add(job)
    with lost_by_a_restore():
        company.start(job)
        company.run_for(180)
    if not has_journal:
        shutil.rmtree(tmp_path / ".gpuplan-jobs", ignore_errors=True)
    launch = resume(company, job)
    assert (fresh(job).state, len(cloud.machines), runs(job)[0].cost) == ("completed", 2, 0)
    for page in (job, launch):
        assert cloud.machines[0].order.key in company.browser(company.lead).get(page.get_absolute_url()).text
    assert company.start(follower).sends == 1


def test_a_marker_without_its_output_completes_nothing(company, cloud):
    job = submit(company, cloud, Program(60, "lie"), Program())
    with lost_by_a_restore():
        company.start(job)
        company.run_for(240)
    assert resume(company, job).sends == 1


def test_a_retry_is_not_sent_when_the_marker_has_turned_up_late(company, cloud):
    first = company.start(job := submit(company, cloud, Program(60, "vanish"), rerunnable=True))
    company.run_for(300)
    assert fresh(job).state == "waiting"
    leave_output(first.order)
    resume(company, job)
    assert (fresh(job).state, len(cloud.machines)) == ("completed", 1)


@pytest.mark.parametrize("has_own_output", [False, True])
def test_a_job_with_a_lost_jobs_id_gets_neither_its_marker_nor_its_folders(
    company, cloud, tmp_path, has_own_output
):
    fields = {"checkpointable": True, "output_location": f"{tmp_path}/results" if has_own_output else ""}
    with lost_by_a_restore():
        company.start(lost := submit(company, cloud, Program(60), **fields))
        company.run_for(180)
    job = submit(company, cloud, **fields)
    Job.objects.filter(pk=job.pk).update(id=lost.pk)  # PostgreSQL does not roll its counters back.
    job.pk = lost.pk
    launch, theirs = resume(company, job), cloud.machines[0].order
    assert (launch.sends, launch.order.job_id) == (1, theirs.job_id)
    assert launch.order.checkpoints != theirs.checkpoints
    assert (launch.order.output == theirs.output) == has_own_output


@pytest.mark.parametrize("key", ["gp-{installation_id}-{other}-abcdef", "gp-aaaaaaaa-{id}-abcdef"])
def test_the_marker_of_another_job_or_installation_completes_nothing(company, cloud, tmp_path, key):
    job = submit(company, cloud, output_location=f"{tmp_path}/results")
    key = key.format(installation_id=LaunchRules.load().installation_id, id=job.pk, other=job.pk + 1)
    leave_output(SimpleNamespace(key=key, machines=1, output=job.output_location, state=tmp_path / "state"))
    assert company.start(job).sends == 1


@pytest.mark.parametrize("text", ["{", "[]", '{"job": "%s", "launches": [1, {"key": 2}]}'])
def test_a_damaged_journal_is_written_anew_and_closed_to_jobs(company, cloud, tmp_path, text):
    job = submit(company, cloud, Program(60, "fail"), rerunnable=True)
    company.start(job)
    company.run_for(200)
    path = tmp_path / ".gpuplan-jobs" / f"{job.pk}.json"
    path.write_text(text.replace("%s", json.loads(path.read_text())["job"]))
    assert [company.start(job).key] == [each["key"] for each in json.loads(path.read_text())["launches"]]
    assert path.stat().st_mode & 0o007 == 0


def test_nothing_is_launched_while_the_marker_cannot_be_looked_for(company, cloud, tmp_path):
    shutil.move(tmp_path, away := f"{tmp_path}-away")
    company.start(submit(company, cloud))
    assert cloud.machines == [] and "cannot check" in active_alarms().get().text
    shutil.move(away, tmp_path)
    company.run_for(20)
    assert (len(cloud.machines), active_alarms().count()) == (1, 0)


def test_a_launch_that_was_sent_after_the_backup_is_left_alone(company, cloud):
    job = submit(company, cloud, Program(10**6))
    company.plan()
    company.clock.move_to(fresh(job).planned_start)
    follow_clock(now=timezone.now())
    create_due_launches(timezone.now())
    with lost_by_a_restore():
        company.run_for(60)
    company.run_for(180, step=60)
    assert Launch.objects.get().ending == "withdrawn"
    resume(company, job)
    assert (len(cloud.machines), cloud.touched) == (1, [])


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
