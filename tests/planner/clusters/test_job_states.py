"""Jobs that vanish, are held or are queued again between two reports. All data is invented."""

import os
import time
import urllib.error

import pytest

from core.slots import instant
from fleet.backends.slurm import collect
from planner.models import Job, Run
from tests.company import fresh, local, runs
from tests.planner.clusters import test_sync
from tests.planner.clusters.test_history import row

slurm = test_sync.slurm


def attempt(key, start, end, state, node="n00"):
    return row(key, f"2026-03-03 {start}", f"2026-03-03 {end}", State=state, NodeList=node)


def spans():
    return [(run.state, run.starts_at, run.ends_at) for run in Run.objects.order_by("starts_at")]


def test_a_job_that_vanishes_has_no_outcome_and_holds_those_after_it_until_one_is_reported(company, slurm):
    job = company.submit(gpus=8)
    later = company.submit(gpus=8, name="later")
    later.after.add(job)
    slurm.show("1", Comment=f"gpuplan:{job.pk}", start="09:00")
    slurm.show("2", nodes="n01", start="09:00")
    for at in ("09:10", "09:30"):
        company.go_to(at)
        slurm.sync()
    company.go_to("10:00")
    slurm.post(squeue="")
    assert spans() == [("unknown", local("09:00"), local("09:30"))] * 2
    assert (Job.objects.get(name="2").state, later.pk in company.plan().placements) == ("unknown", False)
    assert "Ended, outcome not known" in company.browser(company.lead).get(job.get_absolute_url()).text
    answer = company.api(company.lead).post(f"/api/v1/jobs/{job.pk}/report/", {"event": "finished"})
    assert (answer.status_code, fresh(job).state) == (200, "completed")
    assert (runs(job)[0].ends_at, later.pk in company.plan().placements) == (local("09:30"), True)


def test_jobs_that_were_missing_from_one_report_go_on(company, slurm):
    slurm.show("1")
    slurm.show("2", "PENDING", "", SubmitTime=instant(local("09:00")))
    slurm.sync()
    company.go_to("09:20")
    slurm.post(squeue="")
    assert set(Job.objects.values_list("state", flat=True)) == {"unknown"}
    slurm.sync()
    assert sorted(Job.objects.values_list("name", "state")) == [("1", "running"), ("2", "waiting")]
    assert Run.objects.get().state == "running"


def test_a_running_job_has_the_time_limit_that_slurm_now_gives_it(company, slurm):
    for limit, hours in (("4:00:00", 4), ("10:00:00", 10), ("365-00:00:00", None), ("2:00:00", 2)):
        slurm.show("1", TimeLimit=limit)
        slurm.sync()
        end = Run.objects.get().ends_at
        slurm.sync()
        assert (Job.objects.get().hours, Run.objects.get().ends_at) == (hours, end)


def test_a_held_job_is_listed_as_open_and_not_as_ended(company, slurm):
    for reason in ("Priority", "JobHeldUser"):
        slurm.show("1", "PENDING", "", Reason=reason)
        slurm.sync()
    api, browser = company.api(company.admin), company.browser(company.admin)
    assert [api.get(f"/api/v1/jobs/?open={is_open}").json()["count"] for is_open in (True, False)] == [1, 0]
    pages = (browser.get(f"/jobs/?show={show}").text for show in ("open", "closed"))
    assert ["Held in its scheduler" in page for page in pages] == [True, False]


def test_a_held_job_is_the_same_job_when_it_is_released(company, slurm):
    for reason, state in (("Priority", "waiting"), ("JobHeldUser", "held"), ("Priority", "waiting")):
        slurm.show("1", "PENDING", "", Reason=reason)
        slurm.sync()
        assert (Job.objects.get().state, len(company.plan().placements)) == (state, state == "waiting")
    for reason in ("JobHeldUser", "Dependency"):
        slurm.show("1", "PENDING", "", Reason=reason)
        slurm.sync()
        page = company.browser(company.admin).get(Job.objects.get().get_absolute_url()).text
        assert f"as job 1 ({reason}). Free GPUs would not start it" in page
    slurm.show("1", "CANCELLED", "")
    slurm.sync()
    assert Job.objects.get().state == "cancelled"


@pytest.mark.parametrize("was_seen", [False, True])
@pytest.mark.parametrize(
    ("last", "state"), [("PENDING", "waiting"), ("RUNNING", "running"), ("", "completed")]
)
def test_attempts_that_were_requeued_between_two_reports_are_runs(company, slurm, was_seen, last, state):
    if was_seen:
        company.go_to("09:12")
        slurm.show("1", start="09:10")
        slurm.sync()
    company.go_to("10:00")
    attempts = [attempt(1, "09:10", "09:20", "NODE_FAIL"), attempt(1, "09:25", "09:40", "REQUEUED", "n01")]
    if last:
        slurm.show("1", last, "n02" * (last == "RUNNING"), start="09:45")
    else:
        slurm.jobs.clear()
        attempts.append(attempt(1, "09:45", "09:55", "COMPLETED", "n02"))
    slurm.sacct = collect.packed(attempts)
    for _ in range(2):
        slurm.sync()
        assert spans()[:2] == [
            ("retryable", local("09:10"), local("09:20")),
            ("retryable", local("09:25"), local("09:40")),
        ]
        assert [each[:2] for each in spans()[2:]] == [(state, local("09:45"))] * (state != "waiting")
        assert Job.objects.get().state == state


def test_the_script_asks_for_the_time_since_its_last_report(tmp_path, monkeypatch):
    asked = []

    def post(address, token, hours):
        asked.append(hours)
        if hours > 50:
            raise urllib.error.HTTPError(address, 413, "Too large", None, None)

    monkeypatch.setattr(collect, "post", post)
    (token := tmp_path / "token").write_text("secret")
    for hours in (5.5, None, 1000):
        if hours:
            os.utime(token, (time.time() - hours * 3600,) * 2)
        collect.report("http://127.0.0.1", token, 1)
    assert asked == [6, 1, 73, 1]
