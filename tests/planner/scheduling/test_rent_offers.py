"""Pausing running jobs in place of a rent."""

from decimal import Decimal

import pytest
from django.utils import timezone

from core.errors import Conflict
from planner import tasks
from planner.dashboard.action_items import open_proposals
from planner.plans.overrides import proposal_answer
from planner.scheduling.proposals import PauseProposal
from tests.company import fresh, local, runs


def fill(company, **fields):
    """Two best-effort jobs hold all 128 own GPUs."""
    fields = {"checkpointable": True} | fields
    jobs = [company.submit("experiment", gpus, 10, name=f"holds-{gpus}", **fields) for gpus in (32, 96)]
    for job in jobs:
        company.report(job, "started", pool=company.pool)
    company.go_to("10:05")
    return jobs


def accept(company, job, *pause):
    proposal_answer(
        job, accept=True, pause=[each.pk for each in pause], by=company.planner, now=timezone.now()
    )


def rented_urgent_job(company):
    job = company.submit(gpus=32, urgent=True, deadline="15:00")
    company.plan()
    assert not fresh(job).planned_pool.is_own
    return fresh(job)


def test_the_offer_stands_beside_the_rent_with_its_saving(company):
    small, _ = fill(company)
    urgent = rented_urgent_job(company)
    (row,) = company.api(company.planner).get("/api/v1/do-next/proposals/").json()["results"]
    restart = Decimal(32 * company.h100.speed / 4)  # A quarter of an hour, at 1.00 for an A100 hour.
    assert (row["job"], row["pause"]) == (urgent.pk, [small.pk])
    assert Decimal(row["saving"]) == urgent.planned_cost - restart and Decimal(row["waiting_cost"]) > 0
    for path in ("/do-next/", urgent.get_absolute_url()):
        page = company.browser(company.planner).get(path).text
        assert "holds-32</a> (32 GPUs)" in page and "<strong>save €" in page
    page = company.browser(company.lead).get(urgent.get_absolute_url()).text
    assert "A planner can pause" in page and "holds-32" not in page
    assert any(title.startswith("Pausing 1 job would save €") for title in company.news(company.planner))
    assert runs(small)[0].state == "running"


def test_accepting_while_the_data_is_copied_withdraws_the_rent_and_starts_the_job(company):
    small, large = fill(company)
    urgent = rented_urgent_job(company)
    tasks.start_jobs()
    assert fresh(urgent).state == "provisioning" and len(open_proposals()) == 1
    company.go_to("10:22:07")
    company.rules(move_price=Decimal(4))
    company.plan()
    assert fresh(urgent).state == "provisioning" and len(open_proposals()) == 1
    accept(company, urgent, small)
    at = timezone.now()
    assert open_proposals() == []
    tasks.start_jobs()
    company.plan()
    own, rented = runs(urgent)
    assert (own.pool, own.starts_at, own.state) == (company.pool, at, "running")
    assert (rented.state, rented.cost) == ("cancelled", 0)
    assert (runs(small)[0].ends_at, runs(small)[0].work_lost, fresh(large).state) == (at, 0, "running")
    assert "holds-32 was paused" in company.news()


def test_once_the_rented_run_has_begun_nothing_is_paused(company):
    small, _ = fill(company)
    urgent = rented_urgent_job(company)
    company.clock.move_to(urgent.planned_start)
    with pytest.raises(Conflict, match="has begun"):
        accept(company, urgent, small)
    company.go_to("11:30")
    assert open_proposals() == [] and fresh(small).state == "running"


def test_if_others_have_taken_the_gpus_the_rent_stays(company):
    small, _ = fill(company)
    other = company.submit("experiment", 32, 10)
    urgent = rented_urgent_job(company)
    company.report(small, "paused")
    company.report(other, "started", pool=company.pool)
    with pytest.raises(Conflict, match="no longer make room"):
        accept(company, urgent, small)
    assert all(run.state != "cancelled" for run in runs(urgent)) and fresh(other).state == "running"


@pytest.mark.parametrize("fields", [{"checkpointable": False}, {"deadline": "20:00"}])
def test_jobs_that_would_lose_work_or_a_deadline_are_not_named(company, fields):
    fill(company, **fields)
    rented_urgent_job(company)
    assert open_proposals() == []


@pytest.mark.parametrize(("value", "offers"), [("0.1", 1), ("2", 0)])
def test_other_rent_must_clearly_outweigh_the_wait(company, value, offers):
    fill(company, value=Decimal(value))
    job = company.submit(gpus=32, deadline="15:00")
    company.plan()
    assert (fresh(job).planned_pool.is_own, len(open_proposals())) == (False, offers)


def test_for_a_block_of_inference_jobs_pause_only_at_its_start(company):
    small, _ = fill(company)
    profile = [{"from": "00:00", "gpus": 0}, {"from": "14:00", "gpus": 32}, {"from": "16:00", "gpus": 0}]
    service = company.submit("inference", None, None, profile=profile, sites=[company.north, company.cloud])
    company.plan()
    block = service.members.order_by("not_before").first()
    accept(company, block, small)
    company.plan()
    assert (runs(small)[0].ends_at, fresh(block).planned_pool) == (local("14:00"), company.pool)
    company.go_to("14:00")
    assert (fresh(block).state, runs(small)[0].state) == ("running", "retryable")


def test_a_stored_proposal_without_a_saving_loads():
    stored = {"job_id": 1, "pool_id": 2, "pause": [3], "finish": 4}
    assert PauseProposal.from_json(stored) == PauseProposal(1, 2, (3,), 4, saving=None)
