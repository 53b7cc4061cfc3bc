"""Every page and API route agrees on which jobs are late."""

import random
import re
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from core.services import audit
from fleet.models import Rack, Site
from fleet.services.outages import rack_fail
from planner.jobs.models import PLANNED
from planner.jobs.services import job_cancel, job_save
from planner.models import Job, Plan
from tests.company import fresh, local

# These name a cause that says more than "late" does.
CAUSES_OF_LATENESS = {"late", "held", "nowhere", "outside"}


def submit_at_random(company, chance, earlier):
    kind = chance.choice(["finetune", "finetune", "batch", "training", "experiment"])
    has_deadline = kind in ("finetune", "batch")
    with suppress(ValidationError):  # It fits no pool of this fleet.
        job = company.submit(
            kind,
            chance.choice([32, 64, 128]),
            chance.choice([1, 2.6, 5]),
            name=f"job {len(earlier)}",
            team=chance.choice([company.language, company.vision]),
            deadline=timezone.now() + timedelta(minutes=chance.randint(90, 600)) if has_deadline else None,
            urgent=kind == "finetune" and chance.random() < 0.4,
            checkpointable=(has_checkpoints := chance.random() < 0.4),
            preemptible=has_checkpoints,
        )
        if earlier and chance.random() < 0.4:
            job_save(fresh(job), by=company.planner, related={"after": [chance.choice(earlier)]})
        earlier.append(job)


def linked_jobs(html):
    return set(map(int, re.findall(r'href="/jobs/(\d+)/"', html)))


def assert_all_agree(company):
    """Returns the late jobs."""
    browser, api, now = company.browser(company.planner), company.api(company.planner), timezone.now()
    jobs = Job.objects.filter(PLANNED).in_bulk()
    late = {pk for pk, job in jobs.items() if job.is_late}
    still_open = {pk for pk in late if jobs[pk].is_open}
    for job in jobs.values():
        if job.deadline is None or job.state == "cancelled":
            assert not job.is_late
        elif job.planned_finish is None and job.deadline <= now:
            assert job.is_late
        elif job.planned_finish and job.throughput is None:
            assert job.is_late == (job.planned_finish > job.deadline)

    plan = Plan.objects.current()
    assert {pk for pk in plan.late_jobs if jobs[pk].is_open} == still_open
    assert api.get("/api/v1/plans/current/").json()["jobs_late"] == len(plan.late_jobs)
    # A service is late only by its blocks that are not over.
    listed = {jobs[pk].group_id or pk for pk in late if jobs[pk].is_open or not jobs[pk].group_id}
    assert {row["id"] for row in api.get("/api/v1/jobs/?is_late=true").json()["results"]} == late | listed
    assert linked_jobs(browser.get("/jobs/?show=late").text) == listed
    queued = {pk for pk in listed if Job.objects.get(pk=pk).is_open}
    assert linked_jobs(browser.get("/upcoming/?show=late").text) == queued
    for pk in (pk for pk, job in jobs.items() if job.is_open and job.deadline):
        assert (api.get(f"/api/v1/jobs/{pk}/explanation/").json()["code"] in CAUSES_OF_LATENESS) == (
            pk in late
        )
        heading = browser.get(f"/jobs/{pk}/").text.partition(f"Job {pk}:")[0]
        assert ("pill-late" in heading) == (pk in late)

    day_ends, page = local("2026-03-04 00:00"), browser.get("/").text
    rows = re.findall(r"<tr>.*?</tr>", page.partition('id="waiting"')[2], re.DOTALL)
    marked = linked_jobs("".join(row for row in rows if "pill-late" in row))
    missed = {pk for pk in late if jobs[pk].deadline <= day_ends}
    assert missed <= marked <= late
    important = [pk for pk in missed if jobs[pk].urgent or jobs[pk].throughput]
    figures = api.get("/api/v1/days/2026-03-03/").json()["plan"]
    assert figures["important_due"] - figures["important_on_time"] == len(important)
    assert ("is not covered" in page) == bool(important)
    return late


@pytest.mark.parametrize("seed", range(1, 5))
def test_pages_and_api_agree_on_what_is_late(company, seed):
    chance, jobs = random.Random(seed), []
    for number in range(chance.randint(0, 2)):
        site = audit.save(Site(name=f"Site {number}"), by=None)
        company.add_pool(site, chance.choice(["A100", "H100"]), chance.choice([64, 128]))
    company.rules(daily_rent_budget=Decimal(chance.choice([0, 500, 2000])))
    company.vision.monthly_rent_budget = Decimal(chance.choice([0, 400]))
    company.vision.save()
    company.submit("inference", chance.choice([16, 80]), 6)
    for _ in range(9):
        submit_at_random(company, chance, jobs)
    company.work()
    late = assert_all_agree(company)

    company.go_to("10:20")
    rack_fail(chance.choice(list(Rack.objects.order_by("pk"))), by=None, now=timezone.now())
    company.go_to("10:21")
    job_cancel(chance.choice([job for job in jobs if fresh(job).is_open]), by=None, now=timezone.now())
    company.work()
    late |= assert_all_agree(company)

    company.go_to("17:05")
    company.work()
    assert late | assert_all_agree(company)


def test_a_job_held_by_a_cancelled_predecessor_is_late(company):
    first, second = company.submit(), company.submit(important=True, deadline="2026-03-20 12:00")
    job_save(fresh(second), by=company.planner, related={"after": [first]})
    company.plan()
    assert not fresh(second).is_late
    job_cancel(first, by=None, now=timezone.now())
    assert company.plan().late_jobs == {second.pk}
    assert (fresh(second).is_late, company.why(second).code) == (True, "held")


def test_a_job_that_no_plan_has_becomes_late_when_its_deadline_passes(company):
    company.rules(review_first=True)
    job = company.submit(deadline="13:00")
    company.go_to("12:55")
    assert not fresh(job).is_late
    company.go_to("13:05")
    assert fresh(job).is_late
