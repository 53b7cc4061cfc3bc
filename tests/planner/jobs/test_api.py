import pytest
from django.core.management import call_command

from planner.models import Job, Run
from tests.company import fresh, local

JOBS = "/api/v1/jobs/"
JOB = {
    "name": "tune",
    "team": "language",
    "kind": "finetune",
    "gpus": 64,
    "hours": 2,
    "gpu_type": "H100",
    "deadline": "2026-03-03T15:00:00+01:00",
}


@pytest.fixture
def api(company):
    return company.api(company.lead)


def test_a_submitted_job_is_in_the_exported_files_under_its_id(company, api, check_plan):
    assert api.get("/api/v1/plans/current/").status_code == 404
    answer = api.post(
        JOBS,
        JOB | {"urgent": True, "image": "trainer:1", "command": ["python", "t.py"], "checkpointable": True},
    )
    assert answer.status_code == 201
    company.plan()
    plan = f"/api/v1/plans/{api.get('/api/v1/plans/current/').json()['id']}/"
    files = [company.api(company.planner).get(f"{plan}{name}/").json() for name in ("scenario", "plan")]
    check_plan(*files)
    assert files[1]["placements"] == [
        {"job": str(answer.json()["id"]), "pool": "north-h100", "runs": [[1, 9]]}
    ]
    assert [api.get(f"{plan}{name}/").status_code for name in ("scenario", "plan")] == [403, 403]
    assert api.get(plan).json()["cost"] is None


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"gpus": 0}, "gpus", "from 1 to"),
        ({"gpus": 10**30}, "gpus", "from 1 to"),
        ({"hours": "NaN"}, "hours", "number"),
        ({"gpus": None}, "gpus", "required"),
        ({"kind": "mining"}, "kind", "not a valid choice"),
        ({"gpu_type": "H900"}, "gpu_type", "Known: A100"),
        ({"team": "vision"}, "team", "your own teams"),
        ({"deadline": "2026-03-01T10:00:00Z"}, "deadline", "has passed"),
        ({"deadline": "2200-01-01T10:00:00Z"}, "deadline", "2099"),
        ({"deadline": None}, "deadline", "needs a deadline"),
        ({"dedline": "x"}, "dedline", "no such field"),
        ({"value": "100"}, "value", "Only planners"),
        ({"command": {"a": 1}}, "command", "list of texts"),
        ({"min_memory_gb": 999}, "non_field_errors", "No pool can run this job"),
        (
            {"kind": "inference", "gpus": None, "profile": [{"from": "6:10", "gpus": 1}]},
            "profile",
            "quarter hour",
        ),
    ],
)
def test_a_bad_job_is_refused_by_field_and_nothing_is_saved(api, change, field, words):
    answer = api.post(JOBS, JOB | change)
    assert (answer.status_code, Job.objects.count()) == (400, 0)
    assert words in answer.json()["errors"][field][0]


@pytest.mark.parametrize(
    ("body", "status"),
    [("[]", 400), ("{", 400), ("[" * 9999, 400), (" " * 6_000_000, 413)],
    ids=["list", "cut", "deep", "large"],
)
def test_a_bad_body_gets_an_error_in_json(api, body, status):
    answer = api.post(JOBS, body, content_type="application/json")
    assert (answer.status_code, bool(answer.json()["detail"])) == (status, True)


def test_the_limit_on_jobs_is_named_and_leaves_no_part_of_the_sweep(api, settings):
    settings.MAX_PLAN_JOBS = 10
    assert "limit of 10 open jobs" in api.post(JOBS, JOB | {"count": 11}).json()["detail"]
    assert not Job.objects.exists()


def test_a_lead_cannot_reach_another_teams_job(company, api):
    job = company.submit(team=company.vision)
    company.plan()
    company.go_to("10:00")
    path = f"{JOBS}{job.pk}/"
    answers = [api.get(path), api.get(f"{path}explanation/"), api.patch(path, {}), api.post(f"{path}cancel/")]
    assert {answer.status_code for answer in answers} == {404}
    assert [api.get(f"/api/v1/{rows}/").json()["count"] for rows in ("jobs", "runs", "do-next")] == [0, 0, 0]
    assert api.post("/api/v1/runs/dismiss/", {"runs": [Run.objects.get().pk]}).status_code == 400


def test_an_edit_replans_and_a_started_job_keeps_its_size(company, api):
    job = company.submit()
    company.plan()
    assert api.patch(f"{JOBS}{job.pk}/", {"hours": 3}).status_code == 200
    company.plan()
    assert fresh(job).planned_finish == local("12:15")
    company.go_to("10:00")
    assert "has started" in api.patch(f"{JOBS}{job.pk}/", {"gpus": 8}).json()["errors"]["gpus"][0]
    assert api.patch(f"{JOBS}{job.pk}/", {"name": "renamed"}).json()["gpus"] == 64


def test_a_raised_profile_adds_the_difference_with_the_next_slot(company, api):
    service = company.submit("inference", 32, None)
    company.plan()
    company.go_to("10:00")
    api.patch(f"{JOBS}{service.pk}/", {"profile": [{"from": "00:00", "gpus": 64}]})
    placements = company.plan().placements.values()
    assert sorted((placement.start, placement.num_gpus) for placement in placements) == [
        (local("09:15").timestamp(), 32),
        (local("10:15").timestamp(), 32),
        *[(local("2026-03-04 00:00").timestamp(), 32)] * 2,
    ]


def test_a_script_previews_reports_and_reads_the_day(company, api):
    assert api.post(f"{JOBS}preview/", JOB).json()["cheapest"]["start"] == "2026-03-03T09:05:00+01:00"
    path = f"{JOBS}{api.post(JOBS, JOB | {'gpus': 256}).json()['id']}/"
    company.plan()
    assert api.get(f"{path}explanation/").json()["code"] == "rented"
    assert api.post(f"{path}report/", {"event": "finished"}).status_code == 409
    step = api.get("/api/v1/do-next/").json()["results"][0]
    assert api.post(f"/api/v1/do-next/{step['key']}/done/").json()["action"] == "rent"
    company.go_to("10:45")
    assert api.post(f"{path}report/", {"event": "finished"}).json()["state"] == "completed"
    assert api.get("/api/v1/runs/").json()["results"][0]["events"][-1]["state"] == "completed"
    company.refresh()
    assert api.get("/api/v1/days/2026-03-03/").json()["plan"]["rent_on_demand"] == "768.00"


def test_a_planner_pins_replans_compares_and_asks_what_if(company):
    api, job = company.api(company.planner), company.submit()
    company.plan()
    assert api.post(f"{JOBS}{job.pk}/pin/", {"pool": "cloud-h100-spot"}).status_code == 400
    assert api.post(f"{JOBS}{job.pk}/pin/", {"start": "2026-03-03T15:00+01:00"}).status_code == 200
    assert api.post("/api/v1/plans/replan/").status_code == 202
    assert api.get(f"/api/v1/plans/{company.plan().pk}/diff/").json()["moved"] == 1
    assert api.post("/api/v1/what-ifs/", {"lost_site": "north"}).json()["question"] == "Lose North"


def test_the_schema_is_valid_and_complete(db, tmp_path):
    call_command("spectacular", "--validate", "--fail-on-warn", "--file", tmp_path / "schema.yaml")
    assert "/api/v1/racks/{id}/fail/" in (tmp_path / "schema.yaml").read_text()
