"""A step that removes something from the fleet says what goes with it, and what it removes stays away."""

import html
import re
from decimal import Decimal

import pytest

from core.services import audit
from fleet.models import (
    Backend,
    Commitment,
    GpuAlias,
    GpuType,
    Outage,
    Pool,
    Provider,
    Quote,
    Rack,
    Reservation,
    StorageRoot,
)
from planner.models import Job
from tests.company import fresh, local, runs
from tests.planner.clusters.test_sync import Slurm
from tests.planner.scheduling.test_prices import commit


def ask(company, path):
    """What the confirmation says, and a function that agrees to it."""
    browser = company.browser(company.admin)
    page = browser.post(path).text
    digest = re.search(r'name="confirmed" value="(\w+)"', page)[1]
    said = html.unescape(" ".join(re.findall("<li>(.*?)</li>", page[page.index(digest) :])))
    return said, lambda: browser.post(path, {"confirmed": digest})


def launch_on(pool):
    root = StorageRoot.objects.create(location="s3://bucket")
    pool.backend = Backend.objects.create(name="Launcher", kind="slurm" if pool.is_own else "ec2", root=root)
    pool.save()


def start(company, **fields):
    job = company.submit(name="long-job", **fields)
    company.plan()
    company.go_to("10:00")
    return job


def rack_of(job):
    return Rack.objects.get(pk=runs(job)[0].racks[0][0])


@pytest.mark.parametrize("kind", ["pools", "racks"])
def test_what_a_scheduler_still_lists_cannot_be_removed(company, kind):
    launch_on(company.pool)
    slurm = Slurm(company)
    slurm.sync()
    pk = company.pool.pk if kind == "pools" else company.pool.racks.first().pk
    answer = company.api(company.planner).delete(f"/api/v1/{kind}/{pk}/?cascade=true")
    assert (answer.status_code, answer.json()["code"]) == (409, "observed")
    page = company.browser(company.planner).post(f"/fleet/{kind}/{pk}/delete/", follow=True)
    assert "Slurm still lists" in page.text
    slurm.sync()
    pool = Pool.objects.get(purchase="own")
    assert (pool.backend.name, pool.gpus, pool.racks.count()) == ("Launcher", 128, 2)


def test_once_its_nodes_have_left_the_scheduler_a_rack_is_removed_for_good(company):
    slurm = Slurm(company)
    slurm.sync()
    slurm.nodes = dict(list(slurm.nodes.items())[:8])
    slurm.sync()
    assert company.api(company.planner).delete(f"/api/v1/racks/{Rack.objects.last().pk}/").status_code == 204
    slurm.sync()
    assert fresh(company.pool).gpus == 64
    assert not Outage.objects.filter(ends_at=None).exists()


def test_an_observed_site_cannot_be_deleted(company):
    Slurm(company).sync()
    answer = company.api(company.admin).delete(f"/api/v1/sites/{company.north.pk}/?cascade=true")
    assert (answer.status_code, "1 connection" in answer.json()["detail"]) == (409, True)


def test_a_rack_is_retired_and_names_the_jobs_that_it_interrupts(company):
    rack = rack_of(job := start(company))
    Outage.objects.create(pool=company.pool, rack=rack, starts_at=local("20:00"))
    said, agree = ask(company, f"/fleet/racks/{rack.pk}/delete/")
    assert "goes from 128 to 64 GPUs" in said
    assert "interrupts 1 running job: long-job" in said
    assert "deletes" not in said
    agree()
    company.go_to("10:15")
    assert (rack.nodes.count(), rack.outages.count(), runs(job)[0].ends_at) == (8, 1, local("10:00"))


def test_marking_a_rack_as_failed_names_the_jobs_that_it_interrupts(company):
    rack = rack_of(start(company))
    said, agree = ask(company, f"/fleet/racks/{rack.pk}/fail/")
    assert "interrupts 1 running job: long-job" in said
    assert not Outage.objects.exists()
    agree()
    assert Outage.objects.get().rack == rack
    assert (
        "long-job" not in ask(company, f"/fleet/racks/{Rack.objects.exclude(pk=rack.pk).get().pk}/fail/")[0]
    )


def test_a_pool_that_has_run_something_is_retired_and_lets_go_of_pinned_jobs(company):
    launch_on(company.pool)
    start(company)
    pinned = company.submit(name="pinned-job", not_before="15:00")
    Job.objects.filter(pk=pinned.pk).update(pinned_pool=company.pool)
    window = {"starts_at": local("15:00"), "ends_at": local("16:00")}
    Reservation.objects.create(pool=company.pool, team=company.vision, num_gpus=8, **window)
    said, agree = ask(company, f"/fleet/pools/{company.pool.pk}/delete/")
    for words in ("is retired", "long-job", "1 reservation", "Launcher", "pinned-job"):
        assert words in said
    assert "deletes" not in said
    agree()
    company.plan()
    assert fresh(company.pool).retired_at
    assert fresh(pinned).planned_pool.site == company.cloud


def test_a_records_own_parts_need_no_cascade_in_the_api(company):
    api, deal = company.api(company.admin), commit(company, num_gpus=8, total_price=Decimal(1))
    company.submit(not_before="15:00")
    company.plan()
    Outage.objects.create(pool=company.pool, rack=Rack.objects.first(), starts_at=local("20:00"))
    slurm = Slurm(company)
    slurm.sync()
    for path in (f"clusters/{slurm.cluster.pk}", f"pools/{company.pool.pk}", f"commitments/{deal.pk}"):
        assert api.delete(f"/api/v1/{path}/").status_code == 204, path


def test_a_pools_reservations_do_need_it(company):
    window = {"starts_at": local("15:00"), "ends_at": local("16:00")}
    Reservation.objects.create(pool=company.pool, team=company.vision, num_gpus=8, **window)
    answer = company.api(company.admin).delete(f"/api/v1/pools/{company.pool.pk}/")
    assert (answer.json()["code"], "1 reservation" in answer.json()["detail"]) == ("has_dependents", True)


def test_a_cluster_says_what_becomes_of_its_nodes_and_jobs(company):
    slurm = Slurm(company)
    slurm.nodes["n05"] = ("gpu:h100:8", "down")
    slurm.show("running-job")
    slurm.show("waiting-job", "PENDING", "", StartTime="N/A")
    for reason in ("Priority", "JobHeldUser"):
        slurm.show("held-job", "PENDING", "", StartTime="N/A", Reason=reason)
        slurm.sync()
    said, _ = ask(company, f"/fleet/clusters/{slurm.cluster.pk}/delete/")
    for words in ("North H100", "8 GPUs that", "1 running job: running-job", "2 waiting outside jobs"):
        assert words in said


def test_the_last_quote_of_a_pool_says_that_its_back_end_loses_it(company):
    launch_on(Pool.objects.get(purchase="on_demand"))
    newer = company.quote("2.90")
    assert company.browser(company.admin).post(f"/prices/quotes/{newer.pk}/delete/").status_code == 302
    said, agree = ask(company, f"/prices/quotes/{company.on_demand.pk}/delete/")
    assert "Cloud H100 on demand" in said
    assert "Launcher" in said
    agree()
    assert not Pool.objects.filter(purchase="on_demand").exists()


def test_a_used_quote_says_that_it_only_ends(company):
    start(company, gpus=256)
    said, agree = ask(company, f"/prices/quotes/{company.on_demand.pk}/delete/")
    assert "ends now, and stays on record" in said
    agree()
    assert fresh(company.on_demand).valid_until == local("10:00")


def test_a_commitment_keeps_its_back_end_when_renamed_and_names_it_when_deleted(company):
    deal = commit(company, num_gpus=8, total_price=Decimal(1))
    launch_on(Pool.objects.get(product="Deal"))
    company.api(company.admin).patch(f"/api/v1/commitments/{deal.pk}/", {"name": "Block"}, format="json")
    assert Pool.objects.get(product="Block").backend.name == "Launcher"
    said, agree = ask(company, f"/prices/commitments/{deal.pk}/delete/")
    assert "Launcher" in said
    agree()
    assert not (Commitment.objects.exists() or Quote.objects.filter(product="Block").exists())


def test_what_past_runs_were_priced_with_cannot_be_edited(company):
    api, deal = company.api(company.admin), commit(company, num_gpus=256, total_price=Decimal(1))
    start(company, gpus=256)
    audit.save(Provider(name="Other"), by=None)
    for path, values in (
        (f"commitments/{deal.pk}", {"total_price": "2"}),
        (f"commitments/{deal.pk}", {"currency": "EUR"}),
        (f"sites/{company.cloud.pk}", {"provider": "other"}),
    ):
        assert api.patch(f"/api/v1/{path}/", values, format="json").json()["errors"].keys() == values.keys()


def test_a_gpu_type_names_the_aliases_that_would_bring_it_back(company):
    gpu_type = GpuType.objects.create(name="X9")
    GpuAlias.objects.create(alias="big one", gpu_name="X9")
    assert "big one" in ask(company, f"/fleet/gpu-types/{gpu_type.pk}/delete/")[0]


def test_a_storage_root_names_the_jobs_that_need_it(company):
    root = StorageRoot.objects.create(location="s3://data", team=company.language)
    company.submit(name="reader", input_location="s3://data/set")
    company.submit(name="unrelated")
    said, _ = ask(company, f"/launches/storage-roots/{root.pk}/delete/")
    assert ("reader" in said, "unrelated" in said, "No file is deleted" in said) == (True, False, True)
