"""An owner hears what happens to their job, and who did it. Their colleagues do not."""

import pytest
from django.utils import timezone

from core.models import Channel, Delivery, Notification, Role
from planner.plans.overrides import job_pin
from tests.company import local, runs


@pytest.fixture
def alice(company):
    return company.person("alice")


def latest(user):
    return Notification.objects.filter(user=user).values_list("title", "body").first()


def test_the_owner_and_the_leads_hear_of_an_end_and_nobody_else(company, alice):
    bob, viewer = company.person("bob"), company.person("viewer", Role.VIEWER)
    viewer.teams.add(company.language)
    job = company.submit(name="train", by=alice)
    company.plan()
    company.go_to("10:00")
    company.report(job, "failed")
    assert [company.news(user) for user in (alice, company.lead, bob, viewer)] == [["train failed"]] * 2 + [
        []
    ] * 2
    assert latest(alice)[1].endswith("This follows an action by planner.")


def test_only_the_owner_hears_who_edited_pinned_and_cancelled(company, alice):
    Channel.objects.create(name="chat", address="json://127.0.0.1:9/", team=company.language)
    job = company.submit(name="train", by=alice)
    lead, path = company.api(company.lead), f"/api/v1/jobs/{job.pk}/"
    for _ in range(2):  # The second changes nothing.
        lead.patch(path, {"hours": 3, "project": "atlas"})
    assert latest(alice)[1] == "Changed: hours and project."
    job_pin(job, pool=None, start=local("14:00"), by=company.planner, now=timezone.now())
    for _ in range(2):
        lead.post(f"{path}cancel/")
    assert company.news(alice) == [
        "train was edited by lead",
        "train was pinned by planner",
        "train was cancelled by lead",
    ]
    assert (company.news(company.lead), Delivery.objects.count()) == ([], 0)


def test_nobody_is_told_of_their_own_changes(company, alice):
    api, path = company.api(alice), f"/api/v1/jobs/{company.submit(by=alice).pk}/"
    assert (api.patch(path, {"hours": 3}).status_code, api.post(f"{path}cancel/").status_code) == (200, 200)
    assert company.news(alice) == []


def test_the_owner_hears_who_put_off_the_start(company, alice):
    company.submit(name="train", by=alice)
    company.plan()
    lead = company.api(company.lead)
    step = lead.get("/api/v1/do-next/").json()["results"][0]
    lead.post(f"/api/v1/do-next/{step['key']}/decline/")
    assert company.news(alice) == ["train had a step declined by lead"]


def test_the_owner_hears_whose_cancellation_holds_their_job(company, alice):
    bob = company.person("bob")
    first = company.submit("training", 8, name="first", by=bob)
    second = {"name": "second", "team": "language", "kind": "training", "gpus": 8, "after": [first.pk]}
    company.api(alice).post("/api/v1/jobs/", second)
    company.api(bob).post(f"/api/v1/jobs/{first.pk}/cancel/")
    title, body = latest(alice)
    assert (title, body.endswith("This follows an action by bob.")) == ("second is held", True)


def test_the_owner_hears_who_paused_their_job(company, alice):
    company.stop_renting()
    running = company.submit("training", 120, 10, name="train", checkpointable=True, by=alice)
    company.plan()
    company.go_to("11:05")
    urgent = company.submit(gpus=32, urgent=True, deadline="14:00")
    company.plan()
    answer = {"accept": True, "pause": [running.pk]}
    company.api(company.admin).post(f"/api/v1/jobs/{urgent.pk}/proposal/", answer)
    title, body = latest(alice)
    assert (title, body.endswith("This follows an action by admin.")) == ("train will be paused", True)


def test_a_report_and_a_dismissed_sweep_are_one_message_each(company, alice):
    sweep = company.submit(gpus=8, name="sweep", count=3, by=alice)
    company.plan()
    company.go_to("10:00")
    jobs = list(sweep.members.order_by("pk"))
    company.report(jobs[0], "needs_longer", hours=1)
    company.api(company.lead).post("/api/v1/runs/dismiss/", {"runs": [runs(job)[0].pk for job in jobs[1:]]})
    first, second = company.news(alice)
    assert first == "sweep #1 was reported as “needs more time” by planner"
    assert second.endswith("had a run dismissed by lead")
    assert "1 other job in its group" in latest(alice)[1]


def test_a_member_hears_once_that_the_plan_leaves_their_jobs_out(company, alice, settings):
    bob = company.person("bob")
    company.submit("training", 8, count=4, by=alice)
    settings.MAX_PLAN_JOBS = 2
    company.plan()
    company.rules(max_pauses=3)
    company.plan()
    assert [company.news(user) for user in (alice, bob)] == [["The plan leaves out 2 of your jobs"], []]


def test_an_owner_who_has_left_the_team_hears_nothing(company, alice):
    job = company.submit(by=alice)
    alice.teams.clear()
    assert company.api(company.lead).post(f"/api/v1/jobs/{job.pk}/cancel/").status_code == 200
    assert company.news(alice) == []
