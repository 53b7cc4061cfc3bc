"""Run times are learned from a team's confirmed jobs, whichever way a job comes in."""

from datetime import datetime
from decimal import Decimal

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from core.imports.importers import import_file
from core.imports.tables import Options
from core.services import audit
from core.slots import DAY, HOUR, instant
from fleet.models import Pool, Window
from gpuplan.demo.history import PastJob, record_history
from planner.dispatch.selectors import launch_request_for
from planner.jobs.forecasts import history_of, history_runs
from planner.jobs.importer import JobImporter
from planner.models import Job, Run
from planner.plans.snapshots import load_snapshot
from planner.scheduling.run_times import (
    HISTORY_JOBS,
    PRIOR_HOURS,
    PRIOR_SPREAD,
    Finished,
    Submission,
    factor_at,
    forecast,
)
from tests.company import fresh, local, runs

JOB = {"name": "tune", "team": "language", "kind": "training", "gpus": 8, "gpu_type": "H100", "hours": 4}


def finish(company, took=2, *, times=20, days_ago=3, team=None, is_confirmed=True, **fields):
    """Jobs named tune, which were estimated at 4 hours on H100."""
    start = instant(timezone.now()) - days_ago * DAY
    stays = [(start, start + round(took * HOUR))]
    pool = company.pool if company.pool.pk else Pool.objects.get(purchase="on_demand")
    job = PastJob("tune", team or company.language, pool, 8, stays, is_confirmed=is_confirmed)
    job.fields = {"hours": 4} | fields
    return record_history([job] * times)


def submit(company, hours=4, **fields):
    return company.submit("training", 8, hours, **{"name": "tune", "sites": [company.north]} | fields)


def edit(company, job, **fields):
    answer = company.api(company.planner).patch(f"/api/v1/jobs/{job.pk}/", fields, format="json")
    assert answer.status_code == 200, answer.text
    return fresh(job)


def page(company, path):
    return " ".join(company.browser(company.lead).get(path).text.split())


def half(hours=4):
    return pytest.approx(hours / 2, rel=0.1)


def test_without_a_history_the_work_is_as_stated_and_uncertain(company):
    job = submit(company, 3.3)
    assert job.work == 8 * 3.3 * company.h100.speed
    assert load_snapshot(timezone.now()).jobs[job.pk].spread == pytest.approx(PRIOR_SPREAD)
    assert "similar jobs took" not in page(company, job.get_absolute_url())


def test_online_inference_is_certain(company):
    finish(company)
    service = company.submit("inference", 8, None)
    assert {(job.spread, job.expected_hours) for job in (service, *service.members.all())} == {(0, None)}


def test_the_work_follows_the_history_and_the_estimate_stays(company):
    finish(company)
    job = submit(company)
    assert (job.hours, job.expected_hours, job.work / 8 / company.h100.speed) == (4, half(), half())
    assert job.spread < PRIOR_SPREAD / 2
    assert "similar jobs took 0.5 times their estimate" in page(company, job.get_absolute_url())
    assert [row["hours"] for row in JobImporter.export(company.lead)] == [4]


def test_other_teams_and_assumed_runs_do_not_count(company):
    finish(company, team=company.vision)
    finish(company, is_confirmed=False)
    assert submit(company).expected_hours == 4


@pytest.mark.parametrize(("ends", "hours"), [("10:15", 1), ("12:15", 3)])
def test_a_reported_end_counts_with_its_real_time_whether_early_or_late(company, ends, hours):
    job = submit(company, 2)
    company.plan()
    company.go_to("09:20")
    company.report(job, "started", at=local("09:15"))
    began = runs(job)[-1].starts_at
    company.go_to(ends)
    assert history_of(company.language.pk) == []
    company.report(job, "finished")
    [learned], speed = history_of(company.language.pk), company.h100.speed
    assert learned.submission.hours == 2 * speed
    assert learned.hours / speed == pytest.approx((local(ends) - began).total_seconds() / HOUR)
    assert learned.hours / speed == pytest.approx(hours, abs=0.25)


def test_restarts_lost_work_and_a_slices_slowdown_are_not_run_time(company):
    start, speed = instant(local("2026-03-01 08:00")), company.h100.speed
    stays = [(start, start + 3 * HOUR), (start + 5 * HOUR, start + 9 * HOUR)]
    first, last = record_history([PastJob("x", company.language, company.pool, 1, stays, lost_seconds=HOUR)])
    Run.objects.filter(pk=last.pk).update(resume_seconds=HOUR, slice="1g.10gb", speed=speed / 3)
    assert [each.hours for each in history_of(company.language.pk)] == [pytest.approx((2 + 1) * speed)]
    Run.objects.filter(pk=first.pk).update(trust="assumed")
    assert history_of(company.language.pk) == []


def test_only_the_latest_jobs_are_read_and_by_an_index(company):
    finish(company, 8, days_ago=9)
    finish(company, 2, times=HISTORY_JOBS)
    assert [each.hours for each in history_of(company.language.pk)] == [2 * company.h100.speed] * HISTORY_JOBS
    if connection.vendor == "sqlite":  # PostgreSQL rightly scans a table this small.
        steps = history_runs(company.language.pk).explain()
        assert "run_history" in steps and "SCAN" not in steps and "TEMP B-TREE" not in steps


def test_a_sweep_a_recurring_job_and_a_file_read_the_history_once(company, tmp_path):
    finish(company)
    rows = "".join(f"tune {number},language,training,8,H100,{'4' * (number > 0)}\n" for number in range(5))
    (path := tmp_path / "jobs.csv").write_text(f"name,team,kind,gpus,gpu_type,hours\n{rows}")
    for write in (
        lambda: submit(company, count=5),
        lambda: submit(company, cron="0 */6 * * *"),
        lambda: import_file("jobs", path.name, path, Options(), by=None, now=timezone.now(), apply=True),
    ):
        with CaptureQueriesContext(connection) as queries:
            write()
        assert sum(f"LIMIT {HISTORY_JOBS})" in query["sql"] for query in queries) == 1
    jobs = Job.objects.filter(closed_at=None)
    assert jobs.count() > 15 and jobs.get(hours=None).name == "tune 0"
    assert all(job.work / 8 / company.h100.speed == half() and job.spread for job in jobs)


@pytest.mark.parametrize("hours", [{"hours": 4}, {"hours": None}])
def test_the_preview_and_the_saved_job_agree(company, hours):
    finish(company, 1, times=3)
    finish(company, 3, times=3)
    api, fields = company.api(company.lead), JOB | hours | {"not_before": "2026-03-03T12:00"}
    preview = api.post("/api/v1/jobs/preview/", fields, format="json").json()
    pk = api.post("/api/v1/jobs/", fields, format="json").json()["id"]
    company.plan()
    saved = api.get(f"/api/v1/jobs/{pk}/").json()
    assert saved["hours"] == hours["hours"]
    assert saved["expected_hours"] == preview["expected_hours"] < 3
    assert saved["finish_range"] == preview["likely"]["finish_range"]
    assert saved["finish_range"]["p10"] < saved["planned_finish"] < saved["finish_range"]["p90"]
    assert api.get("/api/v1/jobs/?state=waiting").json()["results"] == [saved]


@pytest.mark.parametrize("group", [{}, {"count": 2}, {"cron": "0 22 * * *"}])
def test_only_an_edit_of_the_size_makes_a_new_forecast(company, group):
    job = submit(company, **group)
    jobs = Job.objects.filter(closed_at=None).values_list("expected_hours", "work", "spread")
    before = set(jobs.all())
    finish(company)
    edit(company, job, name="tune 2", data_gb=5)
    assert set(jobs.all()) == before
    assert edit(company, job, hours=5).expected_hours == half(5)
    assert len(set(jobs.all())) == 1


def test_a_job_that_has_outlasted_the_new_forecast_keeps_work_to_do(company):
    job = submit(company, checkpointable=True)
    company.plan()
    company.go_to("12:15")
    company.report(job, "paused")
    finish(company)
    assert edit(company, job, hours=5).work == 8 * 5 * company.h100.speed


def test_new_occurrences_learn_and_planned_ones_stay(company):
    series = submit(company, cron="0 22 * * *")
    finish(company)
    company.go_to("2026-03-04 00:05")
    edit(company, series, data_gb=5)
    coming = series.members.filter(not_before__gt=timezone.now()).order_by("not_before")
    assert [job.expected_hours for job in coming] == [4, half()]


def test_a_corrected_speed_keeps_the_expected_hours_and_what_was_learned(company):
    finish(company)
    jobs = [submit(company), submit(company, None)]
    company.h100.speed = 5
    audit.save(company.h100, by=None)
    assert [fresh(job).work for job in jobs] == pytest.approx([8 * job.expected_hours * 5 for job in jobs])
    assert submit(company).expected_hours == pytest.approx(jobs[0].expected_hours)


def test_the_form_takes_a_job_without_an_estimate(company):
    browser = company.browser(company.lead)
    fields = JOB | {"team": company.language.pk, "gpu_type": company.h100.pk, "hours": ""}
    preview = browser.post("/jobs/preview/", fields).text
    assert "It has no estimate. gpuplan expects" in preview and "Likely ends between" in preview
    path = browser.post("/jobs/add/", fields).url
    job = Job.objects.get()
    assert (job.hours, job.work) == (None, pytest.approx(8 * PRIOR_HOURS))
    company.plan()
    shown = page(company, path)
    assert "8 H100, no estimate" in shown and "gpuplan expects" in shown and "Likely ends between" in shown


def test_progress_narrows_the_range_and_repeating_it_does_not(company):
    job, api = submit(company), company.api(company.lead)
    company.plan()
    company.go_to("11:15")

    def width():
        found = api.get(f"/api/v1/jobs/{job.pk}/").json()["finish_range"]
        p10, p90 = (datetime.fromisoformat(found[name]) for name in ("p10", "p90"))
        assert timezone.now() < p10
        return p90 - p10

    before = width()
    company.report(job, "progress", percent=50)
    narrowed = width()
    company.report(job, "progress", percent=50)
    assert width() == narrowed < before / 2
    company.report(job, "finished")
    assert api.get(f"/api/v1/jobs/{job.pk}/").json()["finish_range"] is None


def test_an_assumed_end_before_the_estimate_is_explained(company):
    finish(company)
    job = submit(company)
    company.plan()
    assert "Its end is assumed" not in page(company, job.get_absolute_url())
    company.go_to("12:00")
    assert fresh(job).state == "completed" and "Its end is assumed" in page(company, job.get_absolute_url())


def test_a_job_that_can_be_cut_off_is_planned_with_at_least_its_estimate(company):
    finish(company, deadline=local("20:00"))
    due = {"name": "tune", "gpus": 8, "hours": 4}
    assert company.submit(**due, useless_after_deadline=True).expected_hours == 4
    assert company.submit(**due, cost_ceiling=Decimal(500)).expected_hours == 4
    assert company.submit(**due, cost_ceiling=Decimal(500), checkpointable=True).expected_hours == half()


def test_a_job_that_fits_its_window_is_not_refused_for_the_overruns_of_others(company):
    finish(company, 8)
    window = Window.objects.create(name="Evenings", weekly="Mon-Sun 18:00-23:00")
    assert submit(company).expected_hours > 5
    assert submit(company, window=window).expected_hours == 4


@pytest.mark.parametrize(("took", "hours", "minutes"), [(1, 4, 480), (8, 4, 960), (1, None, None)])
def test_a_scripts_time_limit_is_never_lowered_by_the_forecast(company, took, hours, minutes):
    finish(company, took)
    job = submit(company, hours)
    company.plan()
    script = launch_request_for(fresh(job), "slurm", timezone.now()).request["script"]
    limits = [int(line.partition("=")[2]) for line in script.splitlines() if "--time=" in line]
    assert limits == ([pytest.approx(minutes, rel=0.05)] if minutes else [])


def test_a_teams_page_compares_run_times_with_estimates(company):
    path = f"/teams/{company.language.pk}/"
    assert "Too few" in page(company, path)
    finish(company, 2, times=6)
    finish(company, 6, times=3)
    finish(company, 1, times=9, is_external=True)
    shown = page(company, path)
    assert "latest 9 jobs" in shown and "0.5 times" in shown and "between 0.5 and 1.5" in shown


def test_a_few_smoke_tests_leave_the_estimate_inside_the_range():
    job = Submission("train-4", 3.0)
    found = forecast(job, [Finished(Submission("train-1", 3.0), 0.01)] * 3)
    assert found.hours < 1 and found.hours * factor_at(0.99, found.spread) > 3
    settled = forecast(job, [Finished(Submission("train-1", 3.0), 0.1)] * 200)
    assert settled.spread < 0.2
