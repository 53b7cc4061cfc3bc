"""A run keeps its team and its disks, whatever becomes of its job."""

from datetime import date
from decimal import Decimal

import pytest
from django.utils import timezone

from billing.models import InternalRate
from billing.selectors.chargeback import chargeback_of
from billing.selectors.payers import PayerFilter
from billing.selectors.runs import bill_of
from billing.selectors.spend import spend_between
from core.models import Team
from fleet.models import Quote
from planner.jobs.services import job_save
from planner.plans.snapshots import live_snapshot
from planner.scheduling.teams import budget_uses
from planner.teams.snapshots import own_gpu_runs
from tests.company import fresh, local, runs

TODAY = date(2026, 3, 3)


def interrupted(company, gpus, **fields):
    """It has run for an hour, and waits again."""
    job = company.submit(gpus=gpus, hours=4, rerunnable=True, **fields)
    company.plan()
    company.go_to("10:45" if gpus > 128 else "10:15")
    company.report(job, "failed")
    return job


def edit(company, job, **values):
    job = fresh(job)
    for name, value in values.items():
        setattr(job, name, value)
    job_save(job, by=company.planner)
    company.refresh()


def spend(company):
    found = spend_between(
        TODAY,
        TODAY,
        by="team",
        step="day",
        basis="billed",
        payers=PayerFilter(company.planner),
        now=timezone.now(),
    )
    return {team: amounts.run for (_, team), amounts in found.rows.items()}


def test_rent_stays_with_the_team_that_ran_it(company):
    Team.objects.update(monthly_rent_budget=Decimal(10_000))
    job = interrupted(company, 256)
    edit(company, job, team=company.vision)
    assert spend(company) == {"Language": 768}
    uses = budget_uses(live_snapshot(timezone.now()))
    assert (uses[company.language.pk].spent, uses[company.vision.pk].spent) == (768, 0)
    company.api(company.planner).post(f"/api/v1/jobs/{job.pk}/cancel/")
    assert budget_uses(live_snapshot(timezone.now()))[company.language.pk].spent == 768


def test_own_gpu_time_stays_with_the_team_that_used_it(company):
    InternalRate.objects.create(gpu_type=company.h100, rate=2)
    edit(company, interrupted(company, 64), team=company.vision)
    rows = chargeback_of(TODAY.replace(day=1), timezone.now()).rows
    assert {key.team_id: amount for key, amount in rows.items()} == {company.language.pk: 128}
    assert [run[0] for run in own_gpu_runs(0, int(local("11:00").timestamp()))] == [company.language.pk]


@pytest.mark.parametrize(("was", "becomes", "seen"), [("language", "vision", 1), ("vision", "language", 0)])
def test_a_lead_sees_the_runs_that_their_team_paid_for(company, was, becomes, seen):
    job = interrupted(company, 256, team=getattr(company, was))
    edit(company, job, team=getattr(company, becomes))
    api, browser = company.api(company.lead), company.browser(company.lead)
    assert api.get("/api/v1/runs/").json()["count"] == seen
    assert Decimal(api.get(f"/api/v1/days/{TODAY}/").json()["plan"]["rent_on_demand"]) == 768 * seen
    assert browser.get("/plan.csv").text.count(",language,") == seen
    assert "Estimate and invoice" not in browser.get(job.get_absolute_url()).text
    assert job.get_absolute_url() not in browser.get("/runs/").text


def test_a_run_keeps_the_disks_that_it_began_with(company):
    Quote.objects.update(storage_per_gb_month="0.10")
    job = company.submit(gpus=256, hours=4, rerunnable=True)
    company.plan()
    company.go_to("09:30")
    edit(company, job, container_disk_gb=7300)  # Its machines are still being prepared.
    company.go_to("10:00")
    edit(company, job, container_disk_gb=73_000)
    company.go_to("10:45")
    company.report(job, "failed")
    edit(company, job, volume_disk_gb=5000)
    charges = bill_of(runs(job)[0], timezone.now()).estimate.actual
    assert {charge.kind: charge.amount for charge in charges} == {"gpu": 768, "container_disk": 1}


def test_a_run_keeps_the_owner_and_project_that_it_began_with(company):
    job = company.submit(gpus=256, hours=4, rerunnable=True, project="typo", by=company.lead)
    company.plan()
    company.go_to("09:30")
    edit(company, job, project="atlas")  # Its machines are still being prepared.
    company.go_to("10:00")
    edit(company, job, project="borealis")
    company.go_to("10:45")
    company.report(job, "failed")
    company.plan()
    company.go_to("16:30")
    assert [(run.owner, run.project) for run in runs(job)] == [
        (company.lead, "atlas"),
        (company.lead, "borealis"),
    ]
    browser = company.browser(company.lead)
    assert "Charged to the project atlas" in browser.get(job.get_absolute_url()).text
    assert browser.get("/plan.csv").text.count(",lead,atlas") == 1
