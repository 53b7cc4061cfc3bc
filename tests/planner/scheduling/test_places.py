"""Where a job may run: machines that work together, the time that data takes, and residency."""

from datetime import UTC, timedelta
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from django.db.models import Q
from django.utils import timezone

from billing.selectors.run_costs import rented_costs
from core.services import audit
from core.slots import DAY, instant
from fleet.machines import has_interconnect
from fleet.models import Pool, Provider, Quote, Site
from fleet.services.quotes import quote_save, sync_rented_pools
from planner.jobs.services import job_cancel
from planner.plans.snapshots import live_snapshot
from planner.scheduling.durations import data_sites
from tests.company import fresh, runs


@pytest.fixture
def full(company):
    """The own GPUs are taken for days, and the cloud has no quotes yet."""
    company.submit("training", gpus=128, hours=200)
    company.work()
    Quote.objects.all().delete()
    sync_rented_pools()
    return company


def pool_of(company, **fields):
    job = company.submit(**fields)
    return Pool.objects.get(pk=company.plan().placements[job.pk].pool_id)


def region(company, name, provider=None, **fields):
    provider = provider or company.cloud.provider
    return audit.save(Site(name=name, provider=provider, copy_minutes=15, **fields), by=None)


def quote_at(company, site, price, **fields):
    since = timezone.now() - timedelta(days=1)
    quote = Quote(site=site, gpu_type=company.h100, rate=Decimal(price), valid_from=since, **fields)
    return quote_save(quote, by=None)


@pytest.mark.parametrize("names", [("", "", ""), ("gpu-1x", "gpu-4x", "gpu-8x")])
def test_a_job_gets_one_machine_or_else_the_largest(full, names):
    for product, size in zip(names, (1, 4, 8), strict=True):
        full.quote("3.00", product=product, instance_gpus=size)
    sizes = {gpus: pool_of(full, gpus=gpus).instance_gpus for gpus in (1, 2, 4, 8, 64)}
    assert sizes == {1: 1, 2: 4, 4: 4, 8: 8, 64: 8}


def test_only_independent_workers_get_cheaper_single_gpus(full):
    full.quote("2.00", product="p5.4xlarge")
    full.quote("3.00", product="p5.48xlarge", instance_gpus=8)
    assert pool_of(full, gpus=64).product == "p5.48xlarge"
    assert pool_of(full, gpus=64, independent_workers=True).product == "p5.4xlarge"


def test_a_job_that_would_span_machines_without_an_interconnect_is_refused_until_they_have_one(full):
    quote = full.quote("3.00", product="gpu_8x_h100_sxm5", instance_gpus=8)
    assert pool_of(full, gpus=8).instance_gpus == 8
    with pytest.raises(ValidationError, match="fewer than 256 GPUs, and no interconnect"):
        full.submit(gpus=256)
    Quote.objects.filter(pk=quote.pk).update(is_used=True)
    answer = full.api(full.admin).patch(f"/api/v1/quotes/{quote.pk}/", {"interconnect": True}, format="json")
    assert answer.status_code == 200
    assert pool_of(full, gpus=256).instance_gpus == 8


def test_a_job_with_a_choice_of_sizes_gets_only_those_that_stay_together(full):
    full.quote("3.00", instance_gpus=8, interconnect=False)
    job = full.submit(gpus=8, gpu_choices=[8, 64], hours=30)
    assert full.plan().placements[job.pk].num_gpus == 8
    assert fresh(job).is_late


def test_a_runpod_price_is_for_pods_of_up_to_eight_gpus(full):
    pods = region(full, "Secure cloud", audit.save(Provider(name="RunPod"), by=None))
    quote_at(full, pods, "2.00", product="NVIDIA H100 80GB HBM3")
    full.quote("3.00", instance_gpus=8)
    assert [pool_of(full, gpus=gpus).site for gpus in (3, 8, 16)] == [pods, pods, full.cloud]


def test_larger_machines_that_are_too_few_leave_large_jobs_to_smaller_ones(full):
    full.quote("3.00", instance_gpus=4, interconnect=True)
    full.quote("3.10", instance_gpus=8, max_gpus=32)
    assert [pool_of(full, gpus=gpus).instance_gpus for gpus in (32, 64)] == [8, 4]


@pytest.mark.parametrize(
    ("product", "gpus", "expected"),
    [
        ("p5.48xlarge", 8, True),
        ("p4de.24xlarge", 8, True),
        ("p6-b200.48xlarge", 8, True),
        ("p5.4xlarge", 1, False),
        ("p3.16xlarge", 8, False),
        ("g5.12xlarge", 4, False),
        ("a3-megagpu-8g", 8, True),
        ("a3-highgpu-4g", 4, False),
        ("a2-ultragpu-8g", 8, False),
        ("Standard_ND96isr_H100_v5", 8, True),
        ("Standard_NC24ads_A100_v4", 1, False),
        ("gpu.8x.a100", 8, False),
        ("8x_H100_SECURE", 8, False),
        ("gpu-h100x1-80gb", 1, False),
        ("1x H100 SXM", 1, False),
        ("h100-sxm", 1, True),
        ("", 4, False),
        ("HGX", 8, True),
    ],
)
def test_defaults_by_instance_type(product, gpus, expected):
    assert has_interconnect(product, gpus) is expected


@pytest.mark.parametrize(
    ("data_gb", "home_gbit", "minutes"),
    [(0, 10, 30), (50, 10, 30), (50_000, 10, 30 + 675), (50_000, 1, 30 + 6675), (50_000, None, 30 + 675)],
)
def test_copy_time_follows_from_the_size_and_the_slower_end(company, data_gb, home_gbit, minutes):
    Site.objects.filter(pk=company.north.pk).update(bandwidth_gbit=home_gbit)
    job = company.submit("training", data_gb=data_gb, sites=[company.cloud])
    company.work()
    (run,) = runs(job)
    assert run.starts_at - run.prepared_at == timedelta(minutes=minutes)


def test_a_job_whose_data_cannot_arrive_in_time_is_late_and_says_why(full):
    full.quote("3.00")
    job = full.submit(data_gb=50_000, deadline="2026-03-04 18:00")
    full.plan()
    assert "Copying its 50,000 GB to Cloud takes 11 h 45 min." in full.why(job).text
    late = full.submit(data_gb=50_000, deadline="18:00")
    full.plan()
    assert fresh(late).is_late


def test_a_copy_that_is_broken_off_costs_its_share_on_every_page_and_begins_anew(company):
    Site.objects.filter(pk=company.cloud.pk).update(copy_price_per_gb=Decimal("0.02"))
    job = company.submit("training", data_gb=50_000, sites=[company.cloud])
    company.work()
    assert "Its 50,000 GB are being copied to Cloud." in company.why(job).text
    (run,) = runs(job)
    company.clock.move_to(run.prepared_at + (run.starts_at - run.prepared_at) / 10)
    job_cancel(job, by=None, now=timezone.now())
    now = instant(timezone.now())
    spend = rented_costs(now - DAY, now + 1, UTC, timezone.now())
    assert [fresh(job).planned_cost, runs(job)[0].cost, *(each.run for each in spend)] == [100, 100, 100]
    snapshot = live_snapshot(timezone.now(), also=Q(pk=job.pk))
    assert data_sites(snapshot.jobs[job.pk], snapshot.runs_of(job.pk), snapshot.fleet) == (company.north.pk,)


def test_a_job_without_data_changes_to_a_new_own_site_at_once(full):
    south = audit.save(Site(name="South"), by=None)
    full.add_pool(south, "H100", 64)
    job, submitted = full.submit(), timezone.now()
    full.work()
    assert runs(job)[0].pool.site == south
    assert runs(job)[0].starts_at - submitted < timedelta(minutes=1)


@pytest.fixture
def regions(full):
    quote_at(full, region(full, "Ohio", region="US"), "2.00")
    quote_at(full, region(full, "Paris", region="eu"), "3.00")
    full.quote("1.00")
    return full


def test_a_job_or_its_team_is_held_to_regions(regions):
    assert pool_of(regions).site.name == "Cloud"
    assert pool_of(regions, regions=["eu"]).site.name == "Paris"
    assert pool_of(regions, regions=["EU", "US"]).site.name == "Ohio"
    regions.language.regions = ["EU"]
    audit.save(regions.language, by=None)
    assert pool_of(regions).site.name == "Paris"
    assert pool_of(regions, regions=["EU", "US"]).site.name == "Paris"
    with pytest.raises(ValidationError, match="none in common"):
        regions.submit(regions=["US"])


def test_a_region_without_gpus_is_refused(regions):
    with pytest.raises(ValidationError, match="It is held to CH, and no site there has GPUs"):
        regions.submit(regions=["CH"])


def test_a_planned_start_outside_a_new_residency_does_not_take_place(regions):
    job = regions.submit(not_before="12:00", deadline="15:00")
    regions.plan()
    regions.language.regions = ["EU"]
    regions.language.save()
    regions.go_to("13:30")
    assert not runs(job)


def test_a_quote_sheet_states_the_interconnect_and_a_later_one_without_it_keeps_that(full, take):
    head = "provider,product,gpu_type,instance_gpus,price_per_gpu_hour,currency"
    take("quotes", f"{head},InfiniBand\nSky,a,H100,8,2,EUR,no\nSky,b,H100,4,3,EUR,yes\nSky,c,H100,2,4,EUR,")
    assert dict(Quote.objects.values_list("product", "interconnect")) == {"a": False, "b": True, "c": None}
    full.clock.shift(timedelta(hours=1))
    take("quotes", f"{head}\nSky,b,H100,4,3.5,EUR")
    assert [pool_of(full, gpus=gpus).product for gpus in (8, 16)] == ["a", "b"]
