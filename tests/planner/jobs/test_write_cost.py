"""Submitting, editing and cancelling read only the job's own rows, and still follow the clock."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.db import connection
from django.utils import timezone

from core.errors import Conflict
from core.models import Team
from core.services import audit
from fleet.models import GpuType, Pool
from planner.jobs import services
from planner.jobs.services import job_cancel
from planner.models import Job
from tests.company import fresh, local, runs

JOB = {"name": "one", "team": "language", "kind": "training", "gpus": 8, "hours": 1, "sites": ["north"]}


@contextmanager
def rows_read():
    """Yields a list of each SELECT with the number of rows that it gives."""
    found = []

    def count(execute, sql, parameters, many, context):
        if sql.startswith("SELECT"):
            execute(sql, parameters, many, context)
            found.append((sql, len(context["cursor"].fetchall())))
        return execute(sql, parameters, many, context)

    with connection.execute_wrapper(count):
        yield found


def submit_edit_and_cancel(api):
    with rows_read() as found:
        path = f"/api/v1/jobs/{api.post('/api/v1/jobs/', JOB).json()['id']}/"
        assert api.patch(path, {"hours": 2}).status_code == 200
        assert api.post(f"{path}cancel/").json()["state"] == "cancelled"
    assert not [sql for sql, _ in found if "packed_answer" in sql]
    return len(found), sum(rows for _, rows in found)


def test_the_rows_read_do_not_grow_with_other_jobs(company):
    api, first = company.api(company.lead), company.submit("training", 8)
    company.plan()
    company.go_to("09:20")
    submit_edit_and_cancel(api)  # The first use of a token is recorded.
    among_few = submit_edit_and_cancel(api)
    company.submit("training", 1, count=30, sites=[company.north])
    for _ in range(3):
        company.submit("training", 8, sites=[company.north]).after.add(first)
    company.plan()
    company.go_to("09:50")
    submit_edit_and_cancel(api)
    assert Job.objects.filter(state="running").count() > 30
    assert submit_edit_and_cancel(api) == among_few


@pytest.fixture
def due(company):
    """Planned for 09:15. It is 09:20, and no periodic task has run."""
    company.go_to("09:05")
    job = company.submit("training", 8)
    company.plan()
    company.clock.move_to(local("09:20"))
    assert fresh(job).state == "waiting"
    return job


def test_a_job_that_is_due_to_have_started_cannot_be_resized(company, due):
    answer = company.api(company.lead).patch(f"/api/v1/jobs/{due.pk}/", {"gpus": 16})
    assert answer.status_code == 400 and "has started" in answer.text


def test_a_job_that_is_due_to_have_started_keeps_its_run_when_cancelled(due):
    job_cancel(due, by=None, now=timezone.now())
    assert [(run.state, run.starts_at, run.ends_at) for run in runs(due)] == [
        ("cancelled", local("09:15"), local("09:20"))
    ]


def test_a_deadline_that_passed_inside_the_slot_has_closed_the_job(company):
    company.go_to("09:02")
    job = company.submit(deadline="09:07", useless_after_deadline=True)
    company.clock.move_to(local("09:10"))
    assert company.api(company.lead).post(f"/api/v1/jobs/{job.pk}/cancel/").status_code == 409


def test_cancelling_a_running_job_leaves_the_others_as_they_are(company):
    cancelled, kept = company.submit("training", 64), company.submit("training", 64)
    follower = company.submit("training", 8, name="follower")
    follower.after.add(cancelled)
    company.plan()
    company.go_to("09:20")
    job_cancel(cancelled, by=None, now=timezone.now())
    assert [run.state for run in (*runs(cancelled), *runs(kept))] == ["cancelled", "running"]
    assert "follower is held" in company.news()


def test_a_submission_sees_what_changed_while_it_was_validated(company, monkeypatch):
    def submit_during(change, *after, **fields):
        monkeypatch.setattr(services, "refuse_if_impossible", lambda *_: change())
        fields = {"team": company.language, "gpu_type": company.h100, **fields}
        job = Job(name="new", kind="training", gpus=2, hours=1, **fields)
        return services.job_save(job, by=None, related={"after": after})

    earlier = company.submit()
    with pytest.raises(ValidationError, match="is cancelled"):
        submit_during(lambda: job_cancel(fresh(earlier), by=None, now=timezone.now()), earlier)
    with pytest.raises(Conflict, match="Vision has just been deleted"):
        submit_during(Team.objects.filter(name="Vision").delete, team=company.vision)
    assert submit_during(lambda: GpuType.objects.filter(name="H100").update(speed=4)).work == 8


def test_a_burst_of_submissions_reads_the_fleet_again_only_after_a_change_or_a_second(company):
    api = company.api(company.lead)

    def reads_fleet(after_seconds):
        company.clock.shift(timedelta(seconds=after_seconds))
        with rows_read() as found:
            assert api.post("/api/v1/jobs/", JOB).status_code == 201
        return any("fleet_quote" in sql for sql, _ in found)

    assert [reads_fleet(seconds) for seconds in (5, 0.1, 0.1, 1)] == [True, False, False, True]
    pool = Pool.objects.filter(site=company.north).first()
    pool.lead_minutes += 1
    audit.save(pool, by=None)
    assert reads_fleet(0.1)
