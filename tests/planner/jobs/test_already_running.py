from datetime import timedelta

import pytest
from django.utils import timezone

from planner.models import Job
from planner.teams.selectors import standings
from tests.company import fresh, runs

BODY = {"name": "pretraining", "team": "language", "kind": "training", "gpu_type": "H100", "gpus": 128}


def ago(**time):
    return (timezone.now() - timedelta(**time)).isoformat()


def enter(company, **fields):
    return company.api(company.lead).post("/api/v1/jobs/", BODY | fields, format="json")


def hours_from_now(job):
    (run,) = runs(job)
    return tuple(round((at - timezone.now()) / timedelta(hours=1)) for at in (run.starts_at, run.ends_at))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"hours": 120, "started": True}, (-48, 72)),
        ({"hours": 120, "percent_done": 25}, (-30, 90)),
        ({"hours": 120, "started": True, "percent_done": 80}, (-48, 12)),
        ({"started": True}, (-48, 48)),
    ],
)
def test_a_job_is_entered_with_its_start_or_its_progress(company, fields, expected):
    fields = dict(fields)
    answer = enter(company, **({"started_at": ago(days=2)} if fields.pop("started", False) else {}), **fields)
    assert (answer.status_code, answer.json()["state"]) == (201, "running")
    job = Job.objects.get()
    company.work()
    assert hours_from_now(job) == expected
    assert (runs(job)[0].trust, sum(gpus for _, gpus in runs(job)[0].racks)) == ("confirmed", 128)
    behind = company.submit("experiment", gpus=8)
    company.work()
    assert not runs(behind)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"hours": 24, "days": 2}, "hours"),
        ({"hours": 24, "days": -1}, "started_at"),
        ({"hours": 24, "days": 0.5, "count": 3}, "started_at"),
        ({"percent_done": 50}, "started_at"),
        ({"hours": 24, "days": 0.5, "gpu_type": "A100"}, "running_on"),
    ],
)
def test_what_cannot_be_true_is_refused_and_nothing_is_stored(company, fields, field):
    fields = dict(fields)
    start = {"started_at": ago(days=fields.pop("days"))} if "days" in fields else {}
    answer = enter(company, **start, **fields)
    assert answer.status_code == 400
    assert field in answer.text
    assert not Job.objects.exists()


def test_the_form_takes_it_too_and_its_preview_says_so(company):
    values = {
        **BODY,
        "team": company.language.pk,
        "gpu_type": company.h100.pk,
        "hours": 100,
        "percent_done": 10,
    }
    browser = company.browser(company.lead)
    assert "recorded as running on North H100" in browser.post("/jobs/preview/", values).text
    assert browser.post("/jobs/add/", values).status_code == 302
    assert hours_from_now(Job.objects.get()) == (-10, 90)


def test_a_start_before_the_submission_can_be_reported(company):
    job = company.submit("training", hours=100)
    company.work()
    company.report(job, "started", at=timezone.now() - timedelta(days=2))
    run = runs(job)[0]
    assert (run.starts_at, run.trust) == (fresh(job).submitted_at.replace(microsecond=0), "confirmed")
    assert round((run.ends_at - timezone.now()) / timedelta(hours=1)) == 52


def test_the_estimate_of_a_running_job_can_be_changed(company):
    enter(company, hours=120, started_at=ago(days=2))
    job, api = Job.objects.get(), company.api(company.lead)
    for hours, left in ((200, 152), (50, 2)):
        assert api.patch(f"/api/v1/jobs/{job.pk}/", {"hours": hours}, format="json").status_code == 200
        assert hours_from_now(job) == (-48, left)
        assert fresh(job).planned_finish == runs(job)[0].ends_at
    refusal = api.patch(f"/api/v1/jobs/{job.pk}/", {"hours": 40}, format="json")
    assert (refusal.status_code, fresh(job).hours) == (400, 50)
    assert "It has run for 2 d" in refusal.text


def test_the_preview_warns_if_the_pool_is_full_on_record(company):
    enter(company, hours=120, started_at=ago(days=2))
    body = BODY | {"hours": 120, "percent_done": 5}
    preview = company.api(company.lead).post("/api/v1/jobs/preview/", body, format="json").json()
    assert preview["warning"].startswith("North H100 has 128 GPUs, and other runs on record hold 128.")
    assert standings(company.lead, 7, timezone.now())[0].used == pytest.approx(128 * 48)
