"""Placements on GPUs that go out of service, while no new plan is published."""

import pytest
from django.urls import reverse
from django.utils import timezone

from fleet.models import Node, Outage, Rack
from fleet.services.outages import outage_save, rack_fail
from planner.dashboard.action_items import compute_action_list
from planner.models import Plan, Run
from planner.plans.services import draft_discard, draft_publish
from tests.company import fresh, local


def fail_pool(company):
    outage_save(Outage(kind="failure", pool=company.pool), by=None)


def maintain_pool(company):
    outage_save(Outage(pool=company.pool, starts_at=local("13:00"), ends_at=local("15:00")), by=None)


def drain_a_node(company):
    node = Node.objects.filter(rack__pool=company.pool).first()
    outage_save(Outage(pool=company.pool, rack=node.rack, node=node), by=None)


def retire_racks(company):
    Rack.objects.update(retired_at=timezone.now())
    company.rules(max_pauses=2)


def plan_under_review(company):
    company.plan()
    company.rules(review_first=True)


@pytest.mark.parametrize("take_gpus", [fail_pool, maintain_pool, drain_a_node, retire_racks])
def test_a_job_loses_its_place_with_its_gpus_and_a_discarded_draft_is_made_again(company, take_gpus):
    job = company.submit(gpus=128, urgent=True, not_before="12:00")
    plan_under_review(company)
    assert fresh(job).planned_pool == company.pool
    take_gpus(company)
    company.plan()
    assert (fresh(job).planned_start, fresh(job).planned_pool) == (None, None)
    assert company.why(job).code == "pending"
    assert not compute_action_list(timezone.now()).rows

    draft_discard(Plan.objects.draft(), by=company.planner, now=timezone.now())
    company.plan()
    assert Plan.objects.draft()
    company.go_to("12:05")
    assert not Run.objects.exists()


def test_the_day_is_not_covered_until_the_draft_is_published(company):
    profile = [{"from": "18:00", "gpus": 16}]
    company.submit("inference", None, None, profile=profile, not_before="18:00", deadline="22:00")
    plan_under_review(company)
    browser = company.browser(company.planner)
    assert "Today is covered" in browser.get(reverse("daily-plan")).text
    fail_pool(company)
    company.plan()
    page = browser.get(reverse("daily-plan")).text
    assert "Today is covered" not in page
    assert "100 %" not in page.replace("\N{NO-BREAK SPACE}", " ").replace("\N{NARROW NO-BREAK SPACE}", " ")


def test_a_job_keeps_its_start_if_the_rest_of_the_pool_has_room(company):
    job = company.submit(not_before="12:00")
    plan_under_review(company)
    [(rack_id, _)] = Plan.objects.current().placements[job.pk].segments[0].racks
    rack_fail(Rack.objects.get(pk=rack_id), by=None, now=timezone.now())
    company.plan()
    company.go_to("12:05")
    run = job.runs.get()
    assert (run.state, run.starts_at) == ("running", local("12:00"))
    assert rack_id not in dict(run.racks)


def test_only_the_jobs_on_the_failed_rack_and_their_followers_lose_their_place(company):
    company.stop_renting()
    lost, kept = (company.submit(not_before="12:00", deadline="14:00") for _ in range(2))
    follower = company.submit(gpus=8)
    follower.after.add(lost)
    plan_under_review(company)
    assert fresh(follower).planned_start >= local("14:00")
    [(rack_id, _)] = Plan.objects.current().placements[lost.pk].segments[0].racks
    rack_fail(Rack.objects.get(pk=rack_id), by=None, now=timezone.now())
    company.plan()
    assert [fresh(job).planned_start for job in (lost, follower, kept)] == [None, None, local("12:00")]


def test_its_team_hears_where_the_next_plan_puts_it(company):
    company.stop_renting()
    job = company.submit(not_before="12:00")
    plan_under_review(company)
    maintain_pool(company)
    company.plan()
    draft_publish(Plan.objects.draft(), by=company.planner, now=timezone.now())
    assert fresh(job).planned_start == local("15:00")
    assert "finetune was moved" in company.news()
