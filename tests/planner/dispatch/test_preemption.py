"""Stops and starts between quarter hours, and how soon the dispatcher follows them."""

from datetime import timedelta
from itertools import pairwise

import pytest
from django.utils import timezone

from core.models import Notification
from core.slots import HOUR
from fleet.backends.interface import WorkerState
from fleet.models import Backend, Pool, Site, Tenancy
from fleet.services.backends import backend_save
from planner import tasks
from planner.models import Launch, LaunchRules
from planner.plans.overrides import proposal_answer
from planner.runs.unit_of_work import working_copy_at
from planner.scheduling.advance import commit
from planner.scheduling.snapshot import Placement, Segment
from tests.company import fresh, runs
from tests.planner.dispatch.cloud import Program

WHY = "It yields to an urgent job"


@pytest.fixture
def own(company, cloud):
    """Eight own GPUs behind a scheduler, which the same invented provider plays."""
    pool = company.add_pool(company.north, "H100", 8)
    backend = backend_save(
        Backend(name="Own", kind="slurm", root=company.backend.root), by=None, pools=[pool]
    )
    Tenancy.objects.create(backend=backend, team=company.language, name="eyes", unix_user="eyes")
    return pool


def submit(company, cloud, *programs, **fields):
    fields = {"name": "j", "image": "x", "command": "work", "checkpointable": True, "retry_limit": 0} | fields
    job = company.submit("training", 8, 6, **fields)
    cloud.programs[job.pk] = list(programs)
    return job


def start_now(job, pool, *, preempt=None):
    """As the fast path does, with its nudge."""
    with working_copy_at(timezone.now()) as working:
        now = working.before.now
        if preempt:
            working.stop_at(preempt.pk, now, WHY)
        placement = Placement(job.pk, 0, pool.pk, 8, now, (), (Segment(now, now + 6 * HOUR),), completes=True)
        commit(working, placement, now, "It can start at once")
    tasks.dispatch()
    return job.launches.first()


def stop_now(job):
    with working_copy_at(timezone.now()) as working:
        working.stop_at(job.pk, working.before.now, WHY)
    tasks.dispatch()


def tick(company, cloud, seconds):
    for _ in range(seconds):
        company.clock.shift(timedelta(seconds=1))
        cloud.live_on()
        tasks.dispatch()


def report(company, launch, outcome):
    receipt = {"key": launch.key, "rank": 0, "outcome": outcome, "started_at": 1, "at": 2}
    answer = company.browser(company.lead).post(
        "/api/v1/runner-reports/",
        receipt,
        content_type="application/json",
        headers={"Authorization": f"Bearer {launch.token}"},
    )
    return answer.json()["stop"]


def test_a_job_is_preempted_and_goes_on_from_own_gpus_to_spot_and_back(company, cloud, own):
    job = submit(company, cloud, Program(end="hang"), Program(end="hang"), Program(60), preemptible=True)
    for pool in (own, Pool.objects.get(purchase="spot")):
        company.clock.shift(timedelta(seconds=7))
        launch = start_now(job, pool)
        assert (launch.state, launch.sent_at) == ("requested", timezone.now())
        company.run_for(40)
        company.run_for(1800, step=600)
        stop_now(job)
        assert report(company, launch, "running")
        company.run_for(60)
        assert (fresh(launch).ending, fresh(job).state, cloud.billed()) == ("paused", "waiting", [])
    start_now(job, own)
    company.run_for(160)
    assert fresh(job).state == "completed"
    assert [(run.work_kept > 0, run.work_lost) for run in runs(job)[:2]] == [(True, 0)] * 2
    assert len({machine.order.checkpoints for machine in cloud.machines}) == 1
    told = Notification.objects.filter(user=company.lead, title="j was paused")
    assert [each.body.startswith(f"{WHY}. No work is lost") for each in told] == [True, True]


def test_stops_that_come_before_any_checkpoint_do_not_fail_a_rented_job(company, cloud):
    job = submit(company, cloud, *[Program(end="hang", hears_stop=False)] * 3)
    for _ in range(3):
        start_now(job, Pool.objects.get(purchase="spot"))
        company.run_for(40)
        stop_now(job)
        company.run_for(240, step=60)
        assert (job.launches.first().ending, fresh(job).state) == ("paused", "waiting")


def test_the_successor_waits_for_a_checkpoint_that_outlasts_its_start_timeout(company, cloud, own):
    LaunchRules.objects.update(start_minutes=3, grace_seconds=600)
    slow = submit(company, cloud, Program(end="hang", hears_stop=False), preemptible=True)
    start_now(slow, own)
    company.run_for(1800, step=600)
    cloud.boot_seconds = HOUR  # It is queued.
    successor = start_now(urgent := submit(company, cloud, Program(end="hang")), own, preempt=slow)
    cloud.machines[1].state = WorkerState.PENDING
    assert (successor.state, slow.launches.get().ending) == ("requested", "paused")
    company.run_for(480, step=60)
    company.plan()
    assert (fresh(successor).ending, fresh(slow).state) == ("", "running")
    cloud.machines[0].program = Program(end="hang")
    company.run_for(40)
    cloud.machines[1].state, cloud.boot_seconds = WorkerState.STARTING, 0
    company.run_for(20)
    assert (fresh(slow).state, fresh(urgent).state, len(runs(urgent))) == ("waiting", "running", 1)
    assert runs(slow)[0].work_lost == 0 and runs(urgent)[0].racks


def test_a_runners_last_report_closes_its_run_within_two_seconds(
    company, cloud, own, monkeypatch, django_capture_on_commit_callbacks
):
    launch = start_now(job := submit(company, cloud, Program(300)), own)
    company.run_for(280)
    assert not report(company, launch, "running")
    company.clock.shift(timedelta(seconds=19))
    tasks.dispatch()
    tick(company, cloud, 1)
    assert (cloud.machines[0].outcome, fresh(launch).ending) == ("completed", "")
    sent = []
    monkeypatch.setattr("core.queues.current_app.send_task", lambda name, **_: sent.append(name))
    with django_capture_on_commit_callbacks(execute=True):
        report(company, launch, "completed")
    assert sent == ["planner.tasks.dispatch"]
    tasks.dispatch()
    cloud.machines[0].goes_at = launch.order.issued  # The scheduler sees the runner exit.
    tick(company, cloud, 1)
    assert (fresh(job).state, cloud.touched) == ("completed", [])


def test_an_accepted_offer_stops_a_launched_job_and_sends_the_rented_one_to_its_gpus(company, cloud, own):
    Site.objects.filter(pk=company.cloud.pk).update(copy_minutes=30)
    start_now(holder := submit(company, cloud, Program(end="hang")), own)
    company.run_for(600, step=300)
    urgent = company.submit(gpus=8, urgent=True, deadline="12:30", image="x", command="work")
    company.plan()
    tasks.start_jobs()
    assert not runs(urgent)[0].pool.is_own
    proposal_answer(urgent, accept=True, pause=[holder.pk], by=company.planner, now=timezone.now())
    tasks.dispatch()
    assert (holder.launches.get().ending, urgent.launches.get().run.pool) == ("paused", own)
    company.run_for(60)
    assert (fresh(urgent).state, company.news().count("j was paused")) == ("running", 1)


def test_a_retry_and_the_next_job_of_a_chain_follow_within_seconds(company, cloud, own):
    first = submit(company, cloud, Program(40, "fail"), Program(40), retry_limit=1)
    second = submit(company, cloud, Program(40))
    second.after.add(first)
    for _ in range(100):
        tasks.start_jobs()
        tick(company, cloud, 1)
        company.clock.shift(timedelta(seconds=1))
    launches = list(Launch.objects.order_by("pk"))
    assert [each.ending for each in launches] == ["failed", "completed", "completed"]
    gaps = [later.sent_at - earlier.released_at for earlier, later in pairwise(launches)]
    assert max(gaps) <= timedelta(seconds=2)


def test_a_provider_is_polled_every_ten_seconds_however_often_the_task_runs(company, cloud):
    start_now(submit(company, cloud, Program(end="hang")), Pool.objects.get(purchase="on_demand"))
    calls = []
    cloud.hazard = calls.append
    tick(company, cloud, 60)
    assert 10 < len(calls) < 20 and Launch.objects.get().state == "running"
    calls.clear()
    tick(company, cloud, 60)
    assert calls == ["list"] * 6
