"""More than a plan may hold, and jobs on which planning fails, stop it for nobody else."""

from datetime import timedelta
from decimal import Decimal

import pytest
from django.utils import timezone

from core.services import audit
from fleet.models import Outage, Quote, Site
from fleet.services.quotes import quote_save
from planner.jobs.services import job_cancel, job_save
from planner.models import Job, Plan, ReplanRequest, WhatIf
from planner.plans import replanning, solver_lease
from planner.simulation.what_ifs import answer_next, what_if_ask
from tests.company import fresh, local


def outside(company, user=None):
    found = company.api(user or company.planner).get("/api/v1/jobs/?is_outside_plan=true").json()["results"]
    return {job["id"] for job in found}


def planned_ids(plan):
    return {int(job["id"]) for job in plan.scenario["jobs"]}


def test_a_profile_at_the_limit_is_served_and_a_rack_failure_is_planned_for(company, settings):
    settings.MAX_PLAN_JOBS = 20
    sweep = company.submit("experiment", 8, 1, count=19)
    service = company.submit("inference", 64, None, team=company.vision)
    plan = company.plan()
    assert (len(plan.scenario["jobs"]), plan.jobs_outside) == (20, 1)
    assert outside(company) == {sweep.pk, sweep.members.latest("pk").pk}
    company.go_to("09:20")
    rack = company.pool.racks.get(pk=service.members.earliest("pk").runs.get().racks[0][0])
    audit.save(Outage(pool=company.pool, rack=rack, kind="failure", starts_at=timezone.now()), by=None)
    assert company.plan() != plan and service.members.earliest("pk").planned_start


def test_the_most_pressing_jobs_are_planned_with_what_they_wait_for(company, settings):
    idle = company.submit("experiment", 8, 1)
    late, soon = (company.submit(gpus=8, deadline=at) for at in ("23:00", "15:00"))
    first = company.submit("experiment", 8, 1)
    urgent = job_save(company.submit(gpus=8, urgent=True), by=None, related={"after": [first]})
    settings.MAX_PLAN_JOBS = 3
    assert planned_ids(company.plan()) == {urgent.pk, first.pk, soon.pk}
    assert outside(company) == {idle.pk, late.pk}


def test_one_teams_pressing_jobs_do_not_take_the_whole_plan(company, settings):
    company.submit(gpus=1, urgent=True, count=12)
    theirs = company.submit("experiment", 8, 1, team=company.vision)
    settings.MAX_PLAN_JOBS = 8
    assert theirs.pk in company.plan().placements


def test_a_job_outside_says_so_everywhere_and_is_planned_when_another_ends(company, settings):
    company.submit(gpus=8, hours=0.5, urgent=True, team=company.vision)
    job, hidden = (
        company.submit("experiment", 8, 1, team=team) for team in (company.language, company.vision)
    )
    settings.MAX_PLAN_JOBS = 1
    company.plan()
    browser, api = company.browser(company.lead), company.api(company.lead)
    assert api.get(f"/api/v1/jobs/{job.pk}/explanation/").json()["code"] == "outside"
    assert api.get("/api/v1/plans/current/").json()["jobs_outside"] == 2
    assert outside(company, company.lead) == {job.pk} and company.news() == ["The plan leaves out 1 job"]
    assert "waits outside the plan" in browser.get(job.get_absolute_url()).text
    assert "leaves out 1 job" in browser.get("/?day=2026-03-03").text
    assert job.get_absolute_url() in browser.get("/jobs/?show=outside").text
    body = {"name": "j", "team": "language", "kind": "experiment", "gpus": 8, "hours": 1}
    assert "outside the plan" in api.post("/api/v1/jobs/preview/", body).json()["note"]
    company.go_to("10:00")
    assert job.pk in company.plan().placements and outside(company) == {hidden.pk}
    job_cancel(hidden, by=None, now=timezone.now())
    assert not outside(company)


def test_a_far_deadline_does_not_pass_the_limit_of_slots(company, settings):
    settings.MAX_PLAN_SLOTS = 200
    job = company.submit(urgent=True, deadline="2026-03-08 12:00")
    plan = company.plan()
    assert plan.ends_at == local("2026-03-05 00:00") and job.pk in plan.placements


def test_naming_many_sites_does_not_pass_the_limit_of_pools(company, settings):
    sites = [audit.save(Site(name=f"R{n}", provider=company.cloud.provider), by=None) for n in range(6)]
    for number, site in enumerate(sites):
        since = timezone.now() - timedelta(days=1)
        quote_save(
            Quote(site=site, gpu_type=company.h100, rate=Decimal(4 + number), valid_from=since), by=None
        )
    settings.MAX_PLAN_POOLS = 5
    picky, other = company.submit(sites=sites), company.submit(gpus=256, team=company.vision)
    plan = company.plan()
    assert (len(plan.scenario["pools"]), plan.pools_outside) == (5, 4)
    assert [fresh(job).planned_pool.site for job in (picky, other)] == [sites[0], company.cloud]
    assert "4 rented pools" in company.browser(company.planner).get("/").text


def test_a_stored_block_that_crosses_the_plans_end_stops_nothing(company):
    """Released versions left such blocks after a change of time zone."""
    service = company.submit("inference", 8, None)
    service.members.filter(not_before=local("2026-03-04 00:00")).update(deadline=local("2026-03-05 01:00"))
    assert len(company.plan().placements) == 2


class Killed(BaseException):
    pass


@pytest.fixture
def fail_with(monkeypatch):
    """Makes the search fail whenever `when` holds for the ids of its jobs."""

    def arrange(error, when):
        def search(problem, *arguments, **options):
            if when({int(job.id) for job in problem.scenario.jobs}):
                raise error
            return real(problem, *arguments, **options)

        monkeypatch.setattr(replanning, "search", search)

    real = replanning.search
    return arrange


def attempt(company):
    company.clock.shift(solver_lease.RETRY_AFTER)
    try:
        replanning.replan_if_due(timezone.now, iterations=50)
    except Killed:
        return


@pytest.mark.parametrize("error", [MemoryError(), Killed()], ids=["raises", "kills"])
def test_a_job_on_which_planning_fails_is_set_aside_until_it_is_edited(company, fail_with, error):
    later = {"not_before": "15:00", "gpus": 8}
    old = company.submit(**later)
    company.plan()
    theirs, bad = company.submit(team=company.vision, **later), company.submit(**later)
    fail_with(error, lambda ids: bad.pk in ids and fresh(bad).gpus == 8)
    for _ in range(4):
        attempt(company)
    assert set(Plan.objects.current().placements) == {old.pk, theirs.pk} and outside(company) == {bad.pk}
    assert "Planning failed with it" in company.why(bad).text
    for _ in range(5):
        attempt(company)
    assert fresh(bad).set_aside_until > timezone.now() + timedelta(minutes=50)
    bad = fresh(bad)
    bad.gpus = 4
    job_save(bad, by=company.lead)
    assert bad.pk in company.plan().placements and not outside(company)


def test_planning_never_gives_up_and_a_passing_fault_leaves_no_job_aside(company, fail_with):
    job = company.submit(not_before="15:00")
    fail_with(Killed(), lambda ids: True)
    for _ in range(12):
        attempt(company)
    assert "The worker stopped" in company.browser(company.planner).get("/jobs/").text
    fail_with(Killed(), lambda ids: False)
    for _ in range(4):
        attempt(company)
    assert job.pk in Plan.objects.current().placements and not ReplanRequest.objects.exists()
    assert not Job.objects.exclude(set_aside_until=None) and not outside(company)


def test_a_job_outside_the_plan_is_late_once_its_deadline_has_passed(company, settings):
    company.submit(gpus=8, urgent=True, not_before="15:00")
    job = company.submit(gpus=8, deadline="10:00")
    settings.MAX_PLAN_JOBS = 1
    company.go_to("10:05")
    company.plan()
    assert fresh(job).is_outside_plan and fresh(job).is_late


def test_a_what_if_counts_the_jobs_outside_its_plan_as_waiting(company, settings):
    company.submit(gpus=8, count=2)
    settings.MAX_PLAN_JOBS = 4
    question = what_if_ask(WhatIf(demand_percent=300), by=company.planner)
    answer_next(timezone.now, iterations=50)
    assert [fresh(question).answer[side]["waiting"] for side in ("baseline", "changed")] == [0, 2]
