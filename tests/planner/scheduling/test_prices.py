"""Off-peak prices, windows, caps, commitments and large catalogs, as the plan uses them."""

from datetime import datetime, timedelta
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from billing.selectors.commitments import commitment_uses
from core.errors import Conflict
from core.services import audit
from fleet.models import Commitment, Site, Window
from fleet.services.quotes import commitment_delete, commitment_save
from tests.company import fresh, local, runs

SHEET = "provider,location,gpu_type,instance_gpus,purchase,price_per_gpu_hour,currency\n"


def test_deferrable_work_waits_for_the_night_price_in_the_sites_zone(company):
    company.cloud.time_zone = "America/New_York"
    audit.save(company.cloud, by=None)
    company.quote("1.00", weekly="weekdays 22-6")
    company.go_to("12:05")
    job = company.submit(gpus=256, hours=8, deadline="2026-03-04 23:00")
    company.plan()
    assert (fresh(job).planned_start, fresh(job).planned_cost) == (local("2026-03-04 04:00"), 2048)
    assert "for a lower price, which saves €4,096" in company.why(job).text


def test_a_job_in_a_window_drains_while_it_is_open_and_goes_on_in_the_next(company, check_plan):
    company.stop_renting()
    nights = Window.objects.create(name="Nights", weekly="22:00-06:00")
    job = company.submit("training", 64, 20, checkpointable=True, window=nights)
    for hours in range(0, 96, 2):
        company.go_to(f"{datetime.fromisoformat('2026-03-03 10:00') + timedelta(hours=hours)}")
        plan = company.plan()
    check_plan(plan.scenario, plan.answer["plan"])
    assert fresh(job).state == "completed"
    assert (runs(job)[0].starts_at, runs(job)[0].ends_at) == (local("22:00"), local("2026-03-04 06:00"))
    for run in runs(job):
        assert (run.starts_at - local("22:00")) % timedelta(days=1) + (
            run.ends_at - run.starts_at
        ) <= timedelta(hours=8)


def test_a_weekend_job_is_planned_days_ahead_and_must_fit_without_checkpoints(company):
    weekends = Window.objects.create(name="Weekends", weekly="Sat-Sun")
    with pytest.raises(ValidationError, match="its window stays open for 2 d"):
        company.submit("experiment", hours=50, window=weekends)
    job = company.submit("experiment", hours=40, window=weekends)
    company.plan()
    assert fresh(job).planned_start == local("2026-03-07 00:00")


def test_a_cap_on_each_spot_pool_spreads_jobs_over_regions(company, take):
    take("quotes", SHEET + "".join(f"Sky,r{number},H100,1,spot,1.{number},EUR\n" for number in range(3, 6)))
    company.api(company.planner).patch("/api/v1/fleet-defaults/", {"max_spot_gpus": 256})
    sweep = company.submit("batch", 256, checkpointable=True, count=3, deadline="12:00")
    company.plan()
    assert sorted(job.planned_pool.site.name for job in sweep.members.all()) == ["Cloud", "Sky r3", "Sky r4"]


def test_offers_that_another_beats_are_dropped_but_not_where_a_job_must_run(company, take):
    rows = (
        f"Sky,r{region},H100,{size},on demand,{2 + region / 100},EUR\n"
        for region in range(100)
        for size in (1, 8)
    )
    take("quotes", SHEET + "".join(rows))
    anywhere, bound = (
        company.submit(gpus=256),
        company.submit(gpus=256, sites=[Site.objects.get(location="r50")]),
    )
    pools = [pool["id"] for pool in company.plan().scenario["pools"]]
    assert sorted(pools) == [
        "cloud-h100-on-demand",  # Only it bills a job of 2 GPUs for 2.
        "cloud-h100-spot",
        "north-h100",
        "sky-r0-8xh100-on-demand",
        "sky-r0-h100-on-demand",
        "sky-r50-8xh100-on-demand",
        "sky-r50-h100-on-demand",
    ]
    assert [fresh(job).planned_cost for job in (anywhere, bound)] == [1024, 1280]


def test_a_job_goes_to_its_replica_when_copying_costs_more_than_the_dearer_gpus(company, take):
    take("quotes", f"{SHEET}Sky,far,H100,1,on demand,3.50,EUR")
    Site.objects.exclude(provider=None).update(copy_price_per_gb=Decimal("0.10"))
    far = Site.objects.get(location="far")
    small, large = (
        company.submit(gpus=256, data_gb=size, data_sites=[company.north, far]) for size in (100, 10_000)
    )
    company.plan()
    assert (fresh(small).planned_cost, fresh(large).planned_cost, fresh(large).planned_start) == (
        1546,
        1792,
        local("09:15"),
    )


def test_the_least_billed_time_is_paid_and_counts_against_a_ceiling(company):
    company.quote("3.00", min_billed_seconds=3600, valid_from=local("09:00"))
    job, capped = (
        company.submit(gpus=256, hours=0.25, cost_ceiling=ceiling) for ceiling in (None, Decimal(500))
    )
    company.plan()
    assert [fresh(each).planned_cost for each in (job, capped)] == [768, None]


def commit(company, **fields):
    fields = {"name": "Deal", "starts_at": local("09:00"), "ends_at": local("2026-03-13 09:00"), **fields}
    return commitment_save(Commitment(site=company.cloud, gpu_type=company.h100, **fields), by=company.admin)


def test_a_commitment_is_used_first_and_its_use_is_shown(company):
    deal = commit(company, kind="capacity_block", num_gpus=256, total_price=Decimal(256 * 240))
    first, second = (company.submit(gpus=256, hours=hours, deadline="13:00") for hours in (3, 2))
    company.plan()
    assert [fresh(job).planned_cost for job in (first, second)] == [0, 1536]
    assert "paid for already" in company.why(first).text
    company.go_to("13:00")
    (use,) = commitment_uses(timezone.now())
    # The rented job's time counts too, in an hour that the first job does not fill.
    assert (use.used, use.unknown, use.waste, use.ends_soon) == (768 + 64, 0, 192, True)
    assert "832 of 1,024 GPU hours" in company.browser(company.planner).get("/prices/commitments/").text
    with pytest.raises(Conflict, match="no refund"):
        commitment_delete(deal, by=company.admin)


def test_no_job_outlasts_a_commitment_for_free(company):
    commit(company, num_gpus=256, total_price=Decimal(1))
    job = company.submit(gpus=256, hours=300, deadline="2026-03-16 12:00")
    company.plan()
    assert fresh(job).planned_cost == 256 * 300 * 3


def test_a_savings_plan_buys_whole_instances_and_a_runpod_plan_has_a_fixed_term(company):
    plan = commit(
        company,
        kind="savings_plan",
        money_per_hour=Decimal(100),
        rate_per_gpu_hour=Decimal(2),
        instance_gpus=8,
    )
    assert (plan.num_gpus, plan.total_price, plan.quote.max_gpus) == (48, 24_000, 48)
    term = {"name": "Pods", "kind": "runpod_savings_plan", "num_gpus": 4, "total_price": Decimal(9000)}
    with pytest.raises(ValidationError, match="months"):
        commit(company, **term)
    assert commit(company, months=6, **term).ends_at.date().isoformat() == "2026-09-03"


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"asynchronous": False}, "stable"),
        ({"kind": "experiment"}, "stable"),  # It may not rent.
        ({}, "off_peak_spot"),
        ({"kind": "batch", "deadline": "2026-03-04T12:00"}, "spot_with_fallback"),
        ({"hours": 100}, "weekend_spot"),
    ],
)
def test_the_preview_advises_how_to_buy(company, fields, code):
    job = {"name": "x", "team": "language", "kind": "training", "gpus": 64, "hours": 2}
    job |= dict.fromkeys(("asynchronous", "rerunnable", "checkpointable"), True) | fields
    assert company.api(company.lead).post("/api/v1/jobs/preview/", job).json()["advice"]["code"] == code


def test_a_long_job_is_not_lured_by_a_price_that_ends_or_rises_past_the_horizon(company, take):
    rows = "Brief,H100,0.5,EUR,2026-03-05 01:00,\nWeekly,H100,0.5,EUR,,Tue-Wed\nWeekly,H100,6,EUR,,"
    take("quotes", f"provider,gpu_type,price,currency,valid_until,weekly\n{rows}")
    job = company.submit("training", 256, 100)
    company.plan()
    assert fresh(job).planned_cost == 256 * 100 * 3


def test_a_night_run_that_overruns_pays_the_day_price(company):
    company.quote("0.50", weekly="22-6")
    job = company.submit(gpus=256, hours=8, deadline="2026-03-04 18:00")
    company.plan()
    company.go_to("2026-03-04 12:00")
    company.report(job, "finished")
    assert runs(job)[0].cost == 256 * (8 * Decimal("0.5") + 6 * 3)


def test_the_cap_on_spot_is_shared_by_a_regions_products(company, take):
    take("quotes", SHEET + "".join(f"Sky,r,H100,{size},spot,{1 - size / 100},EUR\n" for size in (1, 4, 8)))
    company.api(company.planner).patch("/api/v1/fleet-defaults/", {"max_spot_gpus": 256})
    sweep = company.submit("batch", 256, checkpointable=True, count=3, deadline="12:00")
    company.plan()
    assert sum(job.planned_pool.site.name == "Sky r" for job in sweep.members.all()) == 1


def test_a_run_that_overruns_its_commitment_pays_on_demand_from_then_on(company):
    commit(company, num_gpus=256, total_price=Decimal(1), ends_at=local("12:00"))
    job = company.submit(gpus=256, hours=2, deadline="11:15")
    company.plan()
    company.go_to("10:00")
    assert runs(job)[0].cost == 0
    company.report(job, "needs_longer", hours=2)
    assert (runs(job)[0].ends_at, runs(job)[0].cost) == (local("13:45"), Decimal("1.75") * 256 * 3)
