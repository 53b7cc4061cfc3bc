"""What members and viewers may do, whichever way they come in."""

import pytest
from django.core.exceptions import PermissionDenied
from django.utils import timezone

from core.models import Role
from planner.jobs.services import job_cancel, job_preview, job_save
from planner.models import Job
from planner.plans.overrides import declines_undo
from planner.runs.services import job_report, runs_review
from tests.company import fresh, runs

NEW = {"name": "mine", "team": "language", "kind": "training", "gpus": 8, "hours": 1}


@pytest.fixture
def alice(company):
    return company.person("alice")


@pytest.fixture
def bob(company):
    return company.person("bob")


@pytest.fixture
def viewer(company):
    return company.person("viewer", Role.VIEWER)


def test_a_member_submits_edits_and_cancels_for_their_own_team_only(company, alice):
    api = company.api(alice)
    job = api.post("/api/v1/jobs/", NEW | {"project": "atlas"}).json()
    assert (job["submitted_by"], job["project"]) == ("alice", "atlas")
    assert api.patch(path := f"/api/v1/jobs/{job['id']}/", {"hours": 2}).json()["hours"] == 2
    assert list(api.patch(path, {"team": "vision"}).json()["errors"]) == ["team"]
    assert list(api.post("/api/v1/jobs/", NEW | {"team": "vision"}).json()["errors"]) == ["team"]
    assert api.post(f"{path}cancel/").json()["state"] == "cancelled"


@pytest.mark.parametrize("fields", [{}, {"count": 3}, {"cron": "30 2 * * *"}])
def test_cancelling_a_colleagues_job_is_refused_and_names_the_owner(company, alice, bob, fields):
    job = company.submit("training", 8, by=alice, **fields)
    api = company.api(bob)
    for target in (job, *job.members.all()[:1]):
        for _ in range(2):
            answer = api.post(
                f"/api/v1/jobs/{target.pk}/cancel/", headers={"Idempotency-Key": str(target.pk)}
            )
            refusal = f"Job {target.pk} belongs to alice. Only they or a team lead can change it."
            assert (answer.status_code, answer.json()["detail"]) == (403, refusal)
    page = company.browser(bob).post(f"/jobs/{job.pk}/cancel/")
    assert (page.status_code, "belongs to alice" in page.text) == (403, True)
    assert not Job.objects.filter(state="cancelled")
    assert company.api(alice).post(f"/api/v1/jobs/{target.pk}/cancel/").json()["state"] == "cancelled"


def test_the_services_refuse_colleagues_viewers_and_other_teams_leads(company, alice, bob, viewer):
    job = company.submit(by=alice)
    company.plan()
    company.go_to("10:00")
    stranger = company.person("stranger", Role.LEAD)
    stranger.teams.set([company.vision])
    for user, words in ((bob, "belongs to alice"), (viewer, "A viewer cannot"), (stranger, "another team")):
        for service, arguments, options in (
            (job_save, [fresh(job)], {}),
            (job_preview, [fresh(job)], {}),
            (job_cancel, [fresh(job)], {}),
            (declines_undo, [fresh(job)], {}),
            (job_report, [fresh(job), "failed"], {}),
            (runs_review, [[runs(job)[0].pk]], {"confirm": False}),
        ):
            with pytest.raises(PermissionDenied, match=words):
                service(*arguments, by=user, now=timezone.now(), **options)
    with pytest.raises(PermissionDenied):
        company.submit(by=viewer)


def test_only_a_lead_changes_a_job_that_has_no_owner(company, alice):
    path = f"/api/v1/jobs/{company.submit().pk}/cancel/"
    Job.objects.update(submitted_by=None)
    assert "has no owner" in company.api(alice).post(path).json()["detail"]
    assert company.api(company.lead).post(path).status_code == 200


def test_a_members_sheet_never_edits_or_exports_a_colleagues_job(company, take, alice, bob):
    theirs = company.submit("training", 8, name="train", by=alice)
    sheet = "name,team,kind,gpus,hours\ntrain,language,training,16,1\n"
    assert take("jobs", sheet, by=bob)["summary"]["new"] == 1
    assert (fresh(theirs).gpus, Job.objects.get(submitted_by=bob).gpus) == (8, 16)
    export = company.browser(bob).get("/files/jobs/export.csv").content
    summary = take("jobs", export, by=bob)["summary"]
    assert (summary["new"], summary["changed"], summary["unchanged"]) == (0, 0, 1)


def test_a_members_actions_and_bulk_review_cover_their_own_jobs(company, alice, bob):
    hers, his = company.submit(by=alice), company.submit(by=bob)
    company.plan()
    assert {step["job"] for step in company.api(bob).get("/api/v1/do-next/").json()["results"]} == {his.pk}
    company.go_to("10:00")
    browser = company.browser(bob)
    assert browser.get("/runs/").text.count('name="run"') == 1
    browser.post("/runs/review/", {"all": ""})
    assert [runs(job)[0].trust for job in (hers, his)] == ["assumed", "confirmed"]


def test_a_jobs_page_offers_only_what_would_be_allowed(company, alice, bob, viewer):
    job = company.submit(by=alice, project="atlas", command="python train.py", image="torch")
    texts = (
        "Cancel job",
        "/edit/",
        "Report the job",
        "Duplicate",
        "train.py",
        "?owner=alice",
        "?project=atlas",
    )

    def shown(user):
        page = company.browser(user).get(job.get_absolute_url()).text
        return tuple(text for text in texts if text in page)

    assert [shown(user) for user in (alice, company.lead, bob, viewer)] == [
        texts,
        texts,
        texts[3:],
        texts[5:],
    ]


def test_a_viewer_reads_every_teams_jobs_and_money_but_no_program(company, viewer):
    program = {"command": "python train.py", "image": "torch", "environment": {"SEED": "7"}}
    job = company.submit(gpus=256, team=company.vision, **program)
    company.plan()
    api = company.api(viewer)
    for shown in (api.get("/api/v1/jobs/").json()["results"][0], api.get(f"/api/v1/jobs/{job.pk}/").json()):
        assert (shown["team"], shown["command"], shown["environment"]) == ("vision", None, {})
    assert float(api.get("/api/v1/plans/current/").json()["rent"]) > 0
    assert fresh(job).command == "python train.py"
    assert company.browser(viewer).get("/start/").url == "/reports/month/"
