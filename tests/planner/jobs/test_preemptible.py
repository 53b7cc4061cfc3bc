"""Marking a job preemptible, by itself or through its team's default."""

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from core.models import Team
from planner.jobs.services import job_save
from planner.models import Job
from planner.plans.snapshots import load_snapshot
from tests.company import fresh

TRAINING = {"name": "t", "kind": "training", "gpus": 8, "hours": 2}


def in_snapshot():
    return [job.preemptible for job in load_snapshot(timezone.now()).jobs.values()]


def edit(job, **values):
    job = fresh(job)
    vars(job).update(values)
    return job_save(job, by=None)


@pytest.mark.parametrize(
    ("default", "given", "expected"),
    [
        (False, {"checkpointable": True}, False),
        (False, {"checkpointable": True, "preemptible": True}, True),
        (True, {"checkpointable": True}, True),
        (True, {"checkpointable": True, "preemptible": False}, False),
        (True, {}, False),
    ],
)
def test_a_job_that_does_not_say_gets_its_teams_default(company, default, given, expected):
    api, team = company.api(company.lead), company.language.pk
    saved = api.post(f"/api/v1/teams/{team}/job-defaults/", {"preemptible_by_default": default})
    assert saved.json()["preemptible_by_default"] is default
    assert (
        api.post("/api/v1/jobs/", TRAINING | given | {"team": "language"}).json()["preemptible"] is expected
    )
    typed = {"preemptible": "unknown"} | {name: str(value).lower() for name, value in given.items()}
    company.browser(company.lead).post("/jobs/add/", TRAINING | typed | {"team": team})
    assert in_snapshot() == [expected, expected]


def test_a_lead_sets_the_default_of_their_own_team_for_new_jobs_only(company):
    earlier, browser = company.submit(checkpointable=True), company.browser(company.lead)
    on = {"preemptible_by_default": "on"}
    assert browser.post(f"/teams/{company.vision.pk}/job-defaults/", on).status_code == 404
    browser.post(f"/teams/{company.language.pk}/job-defaults/", on)
    assert list(Team.objects.filter(preemptible_by_default=True)) == [company.language]
    assert edit(earlier, hours=3, preemptible=None).preemptible is False
    browser.post(f"/teams/{company.language.pk}/job-defaults/")
    assert not fresh(company.language).preemptible_by_default


def test_it_is_refused_without_checkpoints_for_inference_and_for_a_schedulers_own_jobs(company):
    with pytest.raises(ValidationError, match="Only a checkpointable job"):
        company.submit(preemptible=True)
    with pytest.raises(ValidationError, match="never preempted"):
        company.submit("inference", 4, None, preemptible=True)
    with pytest.raises(ValidationError, match="Only a checkpointable job"):
        edit(company.submit(checkpointable=True, preemptible=True), checkpointable=False)
    external = company.submit(checkpointable=True, is_external=True)
    with pytest.raises(ValidationError, match="straight to a scheduler"):
        edit(external, preemptible=True)


def test_its_owner_switches_it_while_it_runs(company):
    job, api = company.submit(checkpointable=True), company.api(company.lead)
    company.report(job, "started", pool=company.pool)
    for wanted in (True, False):
        assert api.patch(f"/api/v1/jobs/{job.pk}/", {"preemptible": wanted}).json()["state"] == "running"
        assert in_snapshot() == [wanted]


@pytest.mark.parametrize("group", [{"count": 3}, {"cron": "0 22 * * *"}])
def test_members_and_duplicates_have_it(company, group):
    job = company.submit("training", checkpointable=True, preemptible=True, **group)
    assert set(in_snapshot()) == {True}
    page = company.browser(company.lead).get(f"/jobs/add/?like={job.pk}")
    assert '<option value="true" selected>' in str(page.context["form"]["preemptible"])
    edit(job, preemptible=False)
    assert set(in_snapshot()) == {False}


def test_a_member_that_started_without_checkpoints_stays_fixed(company):
    sweep = company.submit(count=2)
    company.report(sweep.members.order_by("pk").first(), "started", pool=company.pool)
    edit(sweep, checkpointable=True, preemptible=True)
    assert in_snapshot() == [False, True]


def test_a_job_from_before_the_choice_is_not_preemptible(company):
    job = company.submit(checkpointable=True)
    Job.objects.update(preemptible=None)
    assert company.api(company.lead).get(f"/api/v1/jobs/{job.pk}/").json()["preemptible"] is False
    assert in_snapshot() == [False]
