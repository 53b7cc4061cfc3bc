"""Requests, leases and publishing."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.utils import timezone

from core.errors import Conflict
from fleet.services.outages import rack_fail
from planner.jobs.services import job_cancel
from planner.models import Plan, ReplanRequest, Solve
from planner.plans import replanning, solver_lease
from planner.plans.replan_requests import replan_now, request_replan
from planner.plans.services import draft_discard, draft_publish
from planner.runs import unit_of_work
from planner.runs.fast_path import start_ready_jobs
from tests.company import ITERATIONS, fresh, local


def replan_once():
    return replanning.replan_if_due(timezone.now, iterations=ITERATIONS)


@pytest.fixture
def during_search(monkeypatch):
    """Lets things happen between the real search and the publishing of its answer."""
    happenings, search = [], replanning.search

    def interleaved(*arguments, **options):
        answer = search(*arguments, **options)
        if happenings:
            happenings.pop(0)()
        return answer

    monkeypatch.setattr(replanning, "search", interleaved)
    return happenings


def test_ordinary_jobs_are_gathered_and_urgent_ones_are_not(company):
    company.submit()
    assert not replan_once()
    company.submit(urgent=True)
    assert replan_once()
    assert Plan.objects.get().jobs_placed == 2


@pytest.fixture
def searches(company, monkeypatch):
    """The limits of each search that has ended, after a first plan."""
    company.submit()
    company.plan()
    ended, search = [], replanning.search

    def recorded(problem, limits, *arguments, **options):
        answer = search(problem, limits, *arguments, **options)
        ended.append(limits)
        return answer

    monkeypatch.setattr(replanning, "search", recorded)
    return ended


def test_an_urgent_job_is_published_after_a_short_search_and_the_longer_one_adds_the_bound(company, searches):
    job = company.submit(urgent=True)
    assert replanning.replan_if_due(timezone.now)
    assert [each.seconds for each in searches] == [replanning.URGENT_SECONDS, 10]
    plan = Plan.objects.current()
    assert job.pk in plan.placements and Plan.objects.count() == 2
    assert plan.lower_bound <= plan.cost and plan.gap is not None


def test_the_search_is_short_also_if_the_urgent_job_has_started_already(company, searches):
    job = company.submit(urgent=True)
    start_ready_jobs(now=timezone.now())
    assert fresh(job).state == "running" and replanning.replan_if_due(timezone.now)
    assert searches[0].seconds == replanning.URGENT_SECONDS


def test_a_due_request_ends_the_longer_search_without_an_answer(company, searches, monkeypatch):
    def interrupted(problem, limits, *arguments, cancelled, **options):
        if searches:
            request_replan("Something happened", by=None, now=timezone.now(), at_once=True)
            cancelled()
        return search(problem, limits, *arguments, cancelled=cancelled, **options)

    search = replanning.search
    monkeypatch.setattr(replanning, "search", interrupted)
    monkeypatch.setattr(solver_lease, "POLL_SECONDS", 0)
    company.submit(urgent=True)
    assert replanning.replan_if_due(timezone.now)
    assert (len(searches), Solve.objects.first().state) == (1, Solve.State.DONE)
    assert ReplanRequest.objects.get().solve is None


def test_a_burst_of_200_events_makes_one_plan(company):
    for _ in range(200):
        company.submit("experiment", 1, 1)
    plan = company.plan()
    assert (Plan.objects.count(), plan.jobs_placed, plan.cause) == (1, 200, "A job was submitted (200×)")


def test_a_steady_stream_of_jobs_never_holds_a_plan_back(company, during_search):
    first = company.submit(urgent=True)
    during_search.extend([lambda: company.submit(urgent=True)] * 10)
    assert replan_once()
    assert list(Plan.objects.get().placements) == [first.pk]
    assert ReplanRequest.objects.count() == 1
    assert company.news() == []  # The newcomer is not taken for late.


def test_a_steady_stream_of_failures_never_holds_a_plan_back(company, during_search):
    company.stop_renting()
    pool = company.add_pool(company.north, "H200", 320)
    company.submit(count=7, urgent=True)
    during_search.extend(
        lambda rack=rack: rack_fail(rack, by=None, now=timezone.now()) for rack in pool.racks.all()
    )
    assert replan_once()
    assert Plan.objects.get().scenario["pools"][1]["gpus"] == 128
    assert company.plan().jobs_placed == 7


def test_a_job_that_starts_during_the_search_stays_where_it_started(company, during_search):
    company.stop_renting()
    ordinary = company.submit(gpus=128)
    company.plan()
    company.go_to("09:14:59")
    urgent = company.submit(gpus=128, urgent=True)
    during_search.append(lambda: company.go_to("09:15:01"))
    assert replan_once()
    assert [fresh(job).planned_start for job in (ordinary, urgent)] == [local("09:15"), local("11:15")]


def test_a_job_cancelled_during_the_search_is_not_in_the_plan(company, during_search):
    job = company.submit(urgent=True)
    during_search.append(lambda: job_cancel(job, by=None, now=timezone.now()))
    assert replan_once()
    assert Plan.objects.get().placements == {}


def test_when_solving_fails_the_last_plan_stays_and_a_banner_says_so(company, during_search):
    company.submit()
    plan = company.plan()
    during_search.append(lambda: 1 / 0)
    company.submit(urgent=True, deadline="2026-03-08 12:00")
    assert replan_once()
    assert Plan.objects.current() == plan
    assert "division by zero" in company.browser(company.planner).get("/").text
    company.clock.shift(solver_lease.RETRY_AFTER)
    assert company.plan() != plan
    assert "Planning failed" not in company.browser(company.planner).get("/").text


def test_a_worker_that_lost_its_lease_publishes_nothing(company, during_search):
    def another_worker_takes_over():
        assert not replan_once()
        company.clock.shift(solver_lease.LEASE + timedelta(seconds=1))
        assert replan_once()

    company.submit(urgent=True)
    during_search.append(another_worker_takes_over)
    replan_once()
    assert Plan.objects.count() == 1
    assert [solve.state for solve in Solve.objects.all()] == ["done", "lost"]


def test_a_draft_does_nothing_until_it_is_published(company):
    company.rules(review_first=True)
    job = company.submit(not_before="12:00")
    assert company.plan() is None
    assert fresh(job).planned_start is None
    company.go_to("09:40")
    draft_publish(Plan.objects.draft(), by=company.planner, now=timezone.now())
    assert (fresh(job).planned_start, Plan.objects.current().published_by) == (
        local("12:00"),
        company.planner,
    )
    with pytest.raises(Conflict, match="not a draft"):
        draft_discard(Plan.objects.current(), by=company.planner, now=timezone.now())


def test_a_draft_whose_start_has_passed_is_made_afresh(company):
    company.rules(review_first=True)
    job = company.submit()
    company.plan()
    company.go_to("09:20")
    with pytest.raises(Conflict, match="no longer fits"):
        draft_publish(Plan.objects.draft(), by=company.planner, now=timezone.now())
    company.plan()
    draft_publish(Plan.objects.draft(), by=company.planner, now=timezone.now())
    assert fresh(job).planned_start == local("09:30")


def test_a_request_that_arrives_while_the_snapshot_is_read_is_left_to_the_next_plan(company, monkeypatch):
    """On PostgreSQL a new quote can commit at that moment."""
    arrivals, load = ["Too late for the snapshot"], unit_of_work.load_snapshot

    def overtaken(*arguments, **options):
        snapshot = load(*arguments, **options)
        while arrivals:
            request_replan(arrivals.pop(), by=None, now=timezone.now())
        return snapshot

    company.submit(urgent=True)
    monkeypatch.setattr(unit_of_work, "load_snapshot", overtaken)
    assert replan_once()
    assert [request.cause for request in ReplanRequest.objects.all()] == ["Too late for the snapshot"]


def test_a_discarded_draft_strands_no_interrupted_job_and_its_causes_carry_over(company):
    job = company.submit(gpus=128, hours=4)
    company.plan()
    company.rules(review_first=True)
    company.go_to("10:00")
    company.report(job, "failed", retry=True)
    company.plan()
    first = Plan.objects.draft()
    for _ in range(2):
        company.submit(not_before="16:00")
        company.plan()
    assert Plan.objects.draft().cause == f"{first.cause}; A job was submitted (2×)"
    draft_discard(Plan.objects.draft(), by=company.planner, now=timezone.now())
    company.plan()
    assert Plan.objects.draft().cause.startswith(first.cause)
    draft_publish(Plan.objects.draft(), by=company.planner, now=timezone.now())
    assert fresh(job).planned_start == local("10:15")

    replan_now(by=company.planner, now=timezone.now())
    company.plan()
    assert Plan.objects.draft().cause == "A planner asked for a new plan"
    draft_discard(Plan.objects.draft(), by=company.planner, now=timezone.now())
    assert not ReplanRequest.objects.exists()


def test_blocks_beyond_a_shorter_horizon_are_not_reported_as_moved(company):
    company.submit("inference", 8, None)
    distant = company.submit(deadline="2026-03-07 12:00", not_before="2026-03-06 12:00")
    longer = company.plan()
    job_cancel(distant, by=None, now=timezone.now())
    assert company.plan().ends_at < longer.ends_at
    assert not any("moved" in title for title in company.news())


@pytest.fixture
def checks(monkeypatch):
    """Counts the checks of an answer, and lets things happen after the first, which holds no lock."""
    seen, recheck = SimpleNamespace(count=0, after_first=lambda: None), replanning.recheck

    def interleaved(*arguments):
        checked = recheck(*arguments)
        seen.count += 1
        if seen.count == 1:
            seen.after_first()
        return checked

    monkeypatch.setattr(replanning, "recheck", interleaved)
    return seen


def test_a_submission_does_not_have_the_answer_checked_again_under_the_lock(company, checks):
    company.go_to("09:05")
    first = company.submit(urgent=True)
    checks.after_first = lambda: (company.clock.shift(timedelta(seconds=2)), company.submit())
    assert replan_once()
    assert (checks.count, list(Plan.objects.get().placements)) == (1, [first.pk])


def test_a_job_cancelled_after_the_check_is_not_in_the_plan(company, checks):
    job = company.submit(urgent=True)
    checks.after_first = lambda: job_cancel(job, by=None, now=timezone.now())
    assert replan_once()
    assert (checks.count, Plan.objects.get().placements) == (2, {})


def test_a_rack_that_fails_after_the_check_is_not_planned_on(company, checks):
    company.stop_renting()
    rack = company.add_pool(company.north, "H200", 320).racks.first()
    company.submit(count=7, urgent=True)
    checks.after_first = lambda: rack_fail(rack, by=None, now=timezone.now())
    assert replan_once()
    assert Plan.objects.get().scenario["pools"][1]["gpus"] == 320 - rack.num_gpus
