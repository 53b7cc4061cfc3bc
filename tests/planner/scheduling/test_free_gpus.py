"""No job waits for paid GPUs beside free ones, and no time past a commitment's end is free."""

from decimal import Decimal

import pytest
from django.utils import timezone

from core.services import audit
from fleet.models import Quote, Site
from fleet.services.quotes import quote_save
from planner.models import Job, Run
from planner.plans.overrides import job_pin
from planner.plans.replan_requests import replan_now
from planner.runs.estimates import estimates_of, own_total
from tests.company import fresh, local, runs
from tests.planner.scheduling.test_prices import commit


def replan(company):
    replan_now(by=company.planner, now=timezone.now())
    return company.plan()


def test_a_rented_job_moves_to_a_new_commitment_for_less_than_the_price_of_moving(company):
    job = company.submit(gpus=256, hours=0.25, not_before="11:00", deadline="12:00")
    company.plan()
    assert fresh(job).planned_cost == 192
    commit(company, num_gpus=256, total_price=Decimal(1))
    moved = company.plan()
    assert fresh(job).planned_cost == 0
    assert replan(company).placements == moved.placements


@pytest.mark.parametrize("is_busy", [False, True])
def test_replan_takes_a_job_off_rent_below_the_threshold_only_if_own_gpus_are_free(company, is_busy):
    times = {"not_before": "11:00", "deadline": "11:30", "data_sites": [company.north, company.cloud]}
    if is_busy:
        company.submit(gpus=128, hours=0.5, **times)
    job = company.submit(gpus=8, hours=0.5, **times)
    rented = company.cloud.pools.get(purchase="on_demand")
    job_pin(job, pool=rented, start=None, by=None, now=timezone.now())
    before = company.plan()
    assert fresh(job).planned_cost == 12
    Job.objects.update(pinned_pool=None)  # Unnoticed, so that only the button can find the saving.
    after = replan(company)
    assert fresh(job).planned_pool == (rented if is_busy else company.pool)
    assert after.placements[job.pk].spans == before.placements[job.pk].spans


@pytest.mark.parametrize(("quoted", "rate"), [("here", 3), ("elsewhere", 4), ("nowhere", 2)])
@pytest.mark.parametrize("way", ["starts late", "needs longer"])
def test_the_time_past_a_commitments_end_has_a_price(company, quoted, rate, way):
    if quoted != "here":
        company.on_demand.delete()
    if quoted == "elsewhere":
        site = audit.save(Site(name="Far", provider=company.cloud.provider), by=None)
        quote_save(
            Quote(site=site, gpu_type=company.h100, rate=Decimal(4), valid_from=local("08:00")), by=None
        )
    commit(company, num_gpus=256, total_price=Decimal(256 * 3 * 2), currency="EUR", ends_at=local("12:00"))
    if way == "starts late":
        job = company.submit(gpus=256, hours=2, not_before="11:00", data_sites=[company.cloud])
        company.go_to("11:00")
        company.report(job, "started", pool=company.cloud.pools.get(product="Deal"))
    else:
        job = company.submit(gpus=256, hours=2, deadline="11:45")
        company.plan()
        company.go_to("10:00")
        company.report(job, "needs_longer", hours=2)
    (run,) = runs(job)
    past_the_end = Decimal((run.ends_at - local("12:00")).total_seconds()) / 3600
    expected = past_the_end * 256 * rate
    company.plan()
    assert 0 < expected == run.cost == fresh(job).planned_cost
    company.go_to("15:00")
    (estimate,) = estimates_of(Run.objects.all(), timezone.now())
    assert own_total(estimate.actual) == expected
    spend = company.api(company.admin).get("/api/v1/reports/spend/").json()["tables"]["spend"]
    assert sum(Decimal(row["run"]) + Decimal(row["assumed"]) for row in spend) == expected


@pytest.mark.parametrize(
    ("terms", "gpus", "price"),
    [
        ({"kind": "reservation", "num_gpus": 16, "total_price": "900"}, 16, 900),
        ({"kind": "spend", "money_per_hour": "20", "rate_per_gpu_hour": "2.5"}, 8, 480),
    ],
)
def test_a_commitment_is_entered_for_any_provider(company, terms, gpus, price):
    api = company.api(company.admin)
    terms |= {"name": "Deal", "site": company.cloud.slug, "gpu_type": "H100"}
    terms |= {"starts_at": local("09:00"), "ends_at": local("2026-03-04 09:00")}
    answer = api.post("/api/v1/commitments/", terms, format="json")
    assert answer.status_code == 201, answer.json()
    assert (answer.json()["num_gpus"], Decimal(answer.json()["total_price"])) == (gpus, price)
