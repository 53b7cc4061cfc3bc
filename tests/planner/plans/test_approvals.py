"""Rent is shown and approved as a job's whole rent, and nothing starts on more than was approved."""

import csv
import re
from decimal import Decimal

import pytest
from django.utils import timezone

from core.errors import Conflict
from fleet.models import Window
from planner.runs.services import job_report
from tests.company import fresh, local, runs


def steps(company, action):
    rows = company.api(company.planner).get("/api/v1/do-next/").json()["results"]
    return [row for row in rows if row["action"] == action]


def form_on(page, path):
    """The hidden fields of the form that posts to `path`."""
    form = re.search(rf'action="{path}".*?</form>', page.text, re.S)[0]
    found = {}
    for name, value in re.findall(r'type="hidden" name="([^"]+)" value="([^"]*)"', form):
        found.setdefault(name, []).append(value)
    return found


def approve(company, job, rent):
    return company.api(company.planner).post(f"/api/v1/jobs/{job.pk}/approve/", {"rent": rent}, format="json")


def raise_prices(company, price):
    company.quote(price, valid_from=local("09:00"))
    company.quote(price, purchase="spot", valid_from=local("09:00"))


def test_a_plans_rent_covers_what_lies_past_its_horizon(company):
    job = company.submit("training", 256, 120, value=Decimal(9))
    plan, whole = company.plan(), 256 * 120 * 3
    assert (plan.rent, fresh(job).planned_cost) == (whole, whole)
    assert plan.horizon_rent == 256 * Decimal("38.25") * 3
    browser = company.browser(company.planner)
    assert "€92,160" in browser.get("/").text
    (row,) = csv.DictReader(browser.get("/plan.csv").content.decode("utf-8-sig").splitlines())
    assert (Decimal(row["cost_in_period"]), Decimal(row["whole_rent"])) == (10_944, whole)


def test_a_preview_shows_the_whole_rent(company):
    job = {
        "name": "long",
        "team": "language",
        "kind": "training",
        "gpus": 256,
        "gpu_type": "H100",
        "hours": 120,
    }
    preview = company.api(company.lead).post("/api/v1/jobs/preview/", job, format="json").json()
    assert Decimal(preview["earliest"]["cost"]) == 256 * 120 * 3


def test_a_job_that_is_booked_piece_by_piece_is_approved_for_all_its_work(company):
    # Under a daily budget, it stops at the end of each plan's horizon.
    company.rules(approval_above=Decimal(20_000), daily_rent_budget=Decimal(10_000))
    job = company.submit("training", 256, 120, value=Decimal(9), checkpointable=True)
    plan = company.plan()
    assert plan.placements[job.pk].cost < 20_000
    # Spot with its surcharge, and a quarter hour to resume on each of the four days that are not booked.
    whole = 256 * 121 * Decimal("1.38")
    (step,) = steps(company, "rent")
    assert step["needs_approval"]
    assert {plan.rent, fresh(job).planned_cost, Decimal(step["whole_rent"])} == {whole}
    assert company.news(company.planner) == ["Rent of €42,747 for 1 job waits for approval"]
    assert "for €42,747" in company.why(job).text
    assert approve(company, job, step["rent_to_approve"]).status_code == 200
    for day in ("05", "07", "09"):
        company.go_to(f"2026-03-{day} 00:01")
        company.plan()
    assert fresh(job).state == "completed"
    assert sum(run.cost for run in runs(job)) <= whole


def test_approve_is_refused_once_the_rent_on_the_page_has_risen(company):
    company.rules(approval_above=Decimal(1000))
    job, browser = company.submit(gpus=256), company.browser(company.planner)
    company.plan()
    shown = form_on(browser.get("/do-next/"), path := f"/jobs/{job.pk}/approve/")
    raise_prices(company, "30.00")
    company.plan()
    assert "from €1,536.00 to €15,360.00" in browser.post(path, shown, follow=True).text
    answer = approve(company, job, "1536")
    assert (answer.status_code, fresh(job).approved_rent) == (409, 0)
    assert company.api(company.planner).post(f"/api/v1{path}").status_code == 400
    browser.post(path, form_on(browser.get("/do-next/"), path))
    assert fresh(job).approved_rent == 15_360


def test_a_rise_after_the_approval_needs_a_new_one(company):
    company.rules(approval_above=Decimal(1000))
    job = company.submit(gpus=256)
    company.plan()
    assert approve(company, job, "9999").status_code == 200
    raise_prices(company, "4.00")
    company.plan()
    company.go_to("10:00")
    assert runs(job) == []


def test_a_paused_job_does_not_resume_at_a_price_that_nobody_approved(company):
    company.rules(approval_above=Decimal(1000))
    job = company.submit(
        gpus=256,
        hours=12,
        checkpointable=True,
        window=Window.objects.create(name="Late", weekly="22:00-06:00"),
        deadline="2026-03-05 12:00",
    )
    company.plan()
    assert approve(company, job, str(fresh(job).planned_cost)).status_code == 200
    company.go_to("2026-03-04 12:00")
    assert fresh(job).state == "paused"
    raise_prices(company, "30.00")
    company.go_to("2026-03-05 05:00")
    assert [run.cost > 0 for run in runs(job)] == [True, False]


def test_approving_a_sweep_carries_the_rent_of_all_its_jobs(company):
    company.rules(approval_above=Decimal(2000))
    member = company.submit(gpus=256, count=3).members.first()
    company.plan()
    assert "€4,608" in company.browser(company.planner).get("/do-next/").text
    assert [approve(company, member, rent).status_code for rent in ("1536", "4608")] == [409, 200]


@pytest.mark.parametrize("action", ["rent", "start"])
def test_done_does_not_begin_rent_that_waits_for_approval(company, action):
    company.rules(approval_above=Decimal(1000))
    job = company.submit(gpus=256)
    company.plan()
    answer = company.api(company.planner).post(f"/api/v1/do-next/{steps(company, action)[0]['key']}/done/")
    assert (answer.status_code, runs(job)) == (409, [])


def test_done_does_not_rent_at_a_price_that_the_step_did_not_show(company):
    job = company.submit(gpus=256)
    company.plan()
    (step,) = steps(company, "rent")
    raise_prices(company, "30.00")
    company.plan()
    answer = company.api(company.lead).post(f"/api/v1/do-next/{step['key']}/done/")
    assert (answer.status_code, runs(job)) == (409, [])


@pytest.mark.parametrize("role", ["lead", "planner"])
def test_a_reported_start_waits_for_the_approval_too(company, role):
    company.rules(approval_above=Decimal(1000))
    job, user = company.submit(gpus=256), getattr(company, role)
    company.plan()
    with pytest.raises(Conflict, match="approval"):
        job_report(job, "started", by=user, now=timezone.now())
    assert runs(job) == []
    approve(company, job, "1536")
    job_report(job, "started", by=user, now=timezone.now())
    assert fresh(job).state == "running"


def test_only_a_planner_reports_unplanned_rent_above_the_threshold(company):
    company.rules(approval_above=Decimal(100))
    job, pool = company.submit(), company.cloud.pools.get(purchase="on_demand")
    company.plan()
    with pytest.raises(Conflict, match="planner"):
        job_report(job, "started", pool=pool, by=company.lead, now=timezone.now())
    assert runs(job) == []
    company.report(job, "started", pool=pool)
    assert runs(job)[0].pool == pool


def test_accepting_a_proposal_pauses_only_the_jobs_that_it_showed(company):
    company.stop_renting()
    small, large = (company.submit("training", gpus, 10, checkpointable=True) for gpus in (32, 96))
    company.plan()
    company.go_to("10:05")
    urgent, browser = company.submit(gpus=32, urgent=True, deadline="13:00"), company.browser(company.planner)
    company.plan()
    shown = form_on(browser.get("/do-next/"), path := f"/jobs/{urgent.pk}/proposal/")
    company.api(company.planner).patch(f"/api/v1/jobs/{urgent.pk}/", {"gpus": 96}, format="json")
    company.plan()
    browser.post(path, shown | {"accept": ""})
    asked = {"accept": True, "pause": [small.pk]}
    assert company.api(company.planner).post(f"/api/v1{path}", asked, format="json").status_code == 409
    assert runs(large)[0].ends_at == local("19:15")
    browser.post(path, form_on(browser.get("/do-next/"), path) | {"accept": ""})
    assert runs(large)[0].ends_at == local("10:15")
