"""Real price lists and node lists, against the figures recorded beside them."""

import json
from collections import Counter
from datetime import date, timedelta
from decimal import Decimal

import pytest
from django.utils import timezone

from core.services import audit
from fleet.currencies import Converter
from fleet.dominated_pools import PoolFilter
from fleet.models import ExchangeRate, GpuAlias, GpuType, Pool, Quote, Rack, Site
from fleet.selectors import load_fleet
from tests.company import fresh, local

SHEET = "provider,location,gpu_type,price_per_gpu_hour,currency"


def expected(shared, section):
    return json.loads((shared / "samples" / "expected.json").read_text())[section].items()


def test_every_sample_price_list_gives_its_recorded_figures(take, shared):
    assert {name for name, _ in expected(shared, "quotes")} == {
        f"quotes/{path.name}" for path in (shared / "samples/quotes").iterdir()
    }
    for name, figures in expected(shared, "quotes"):
        report = take("quotes", shared / "samples" / name, provider=name if "skypilot" in name else "")
        records = report["records"]
        assert (report["errors"], report["rows"], report["offers"]) == (
            [],
            figures["rows"],
            figures["gpu_offers"],
        ), name
        assert {record["currency"] for record in records} <= {"USD"}
        assert Counter(record["purchase"] for record in records)["spot"] == figures.get(
            "offers_by_option", {}
        ).get("spot", 0)
        for check in figures["spot_checks"]:
            assert [
                record
                for record in records
                if (record["gpu_name"], record["instance_gpus"])
                == (check["gpu_model"], check["gpus_per_instance"] or 1)
                and Decimal(record["price_per_gpu_hour"]) == Decimal(check["price_per_gpu_hour"])
                and check["purchase_option"].startswith(record["purchase"].replace("_", "-"))
                and check["location"] in (None, record["location"])
            ], check
        assert take("quotes", shared / "samples" / name, provider=name if "skypilot" in name else "")[
            "summary"
        ]["unchanged"] == len(records)
    assert Pool.objects.count() == 3  # Nothing from a catalog is planned on until it is allowed.


def test_every_sample_of_exchange_rates_gives_its_recorded_figures(take, shared):
    for name, figures in expected(shared, "rates"):
        ExchangeRate.objects.all().delete()
        report = take("rates", shared / "samples" / name)
        assert report["rows"] == figures["rows"]
        assert all(report[key] == figures[key] for key in ("first_date", "last_date") if key in figures)
        for check in figures["spot_checks"]:
            assert ExchangeRate.objects.get(
                day=check["date"], currency=check["currency"]
            ).per_euro == Decimal(check["rate"])


def test_a_conversion_takes_the_last_rate_before_the_day_and_crosses_through_the_euro(take):
    take("rates", "Date,USD,GBP\n2024-09-02,9,9\n2024-08-30,1.25,0.75")
    conversion = Converter("GBP", date(2024, 9, 1)).conversion("USD")
    assert (conversion.of(Decimal(10)), conversion.note) == (6, "1 USD = 0.6 GBP, at the rate of 2024-08-30")


@pytest.mark.parametrize(
    ("name", "nodes", "gpus"),
    [
        ("alibaba_openb_nodes.csv", 1213, 6212),
        ("k8s_labels_h100.json", 1, 1),
        ("k8s_labels_h100_mig_mixed.json", 1, 1),
        ("slurm_sinfo_gres_osc.txt", 5, 19),
        ("slurm_scontrol_node_mila.txt", 1, 8),
        ("k8s_alibaba_openb_nodes.yaml", 122, None),
    ],
)
def test_real_node_lists(take, shared, name, nodes, gpus):
    reports = [take("fleet", shared / "traces" / "nodes" / name, site="Lab")["summary"] for _ in range(2)]
    racks = Rack.objects.filter(pool__site__name="Lab")
    assert (reports[0]["new"], reports[1]["unchanged"]) == (nodes, nodes)
    assert sum(rack.num_gpus for rack in racks) == (gpus or reports[0]["gpus"])
    assert all(rack.num_gpus == sum(node.num_gpus for node in rack.nodes.all()) <= 64 for rack in racks)


def test_kubernetes_nodes_count_cards_and_not_time_slices(take):
    labels = {
        "nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB-SHARED",
        "nvidia.com/gpu.count": "4",
        "topology.kubernetes.io/zone": "lab",
    }
    node = {
        "kind": "Node",
        "metadata": {"name": "a", "labels": labels},
        "status": {"capacity": {"nvidia.com/gpu": "16"}},
    }
    report = take(
        "fleet", json.dumps({"kind": "List", "items": [node, {"kind": "Node", "metadata": {"name": "cpu"}}]})
    )
    assert [(record["site"], record["gpu_type"], record["gpus"]) for record in report["records"]] == [
        ("lab", "A100 40GB", 4)
    ]
    assert report["skipped"][0]["reason"] == "cpu has no GPU."


def test_sinfo_with_a_heading_and_ranges_of_nodes(take):
    report = take(
        "fleet",
        "PARTITION NODELIST GRES\nmain gpu[08-10,12] gpu:h100:8(S:0-1)\nlong gpu08 gpu:h100:8(S:0-1)\n",
    )
    assert [record["node"] for record in report["records"]] == ["gpu08", "gpu09", "gpu10", "gpu12"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("North,H100,64,", "only adds"),
        ("North,H200,64,\nNorth,H200,8,r1", "count twice"),
        ("Cloud,H100,8,", "provider's site"),
    ],
)
def test_a_fleet_file_neither_shrinks_nor_counts_twice(take, rows, cause):
    assert cause in take("fleet", f"site,gpu_type,gpus,rack\n{rows}")["errors"][0]["message"]


def test_providers_names_map_to_types_and_40_and_80_gb_cards_differ(take):
    GpuAlias.objects.create(alias="big one", gpu_name="B200", instance_gpus=8)
    names = {
        "NVIDIA H100 80GB HBM3": "H100",
        "A100-80GB": "A100",
        "p5.48xlarge": "H100",
        "NVIDIA A100-SXM4-40GB": "A100 40GB",
    }
    names |= {
        "p4d.24xlarge": "A100 40GB",
        "AMD Instinct MI300X OAM": "MI300X",
        "Big-One": "B200",
        "H100 NVL": "H100 NVL",
    }
    report = take(
        "quotes", "\n".join([SHEET, *(f"New,r{number},{name},2,EUR" for number, name in enumerate(names))])
    )
    assert [record["gpu_type"] for record in report["records"]] == list(names.values())
    assert report["records"][2]["instance_gpus"] == 8


def test_an_unknown_gpu_is_kept_and_planned_on_once_it_has_a_speed(company, take):
    job = company.submit(gpus=256)
    take("quotes", f"{SHEET}\nNew,here,X900 96GB,1.00,EUR")
    company.plan()
    assert fresh(job).planned_cost == 1536
    assert "1 GPU type without a speed" in company.browser(company.planner).get("/prices/").text
    gpu_type = GpuType.objects.get(name="X900")
    gpu_type.speed = 2
    audit.save(gpu_type, by=company.planner)
    company.plan()
    assert fresh(job).planned_cost == 512


def test_a_catalog_is_planned_on_once_its_region_is_allowed_and_its_currency_has_a_rate(company, take):
    job = company.submit(gpus=250)
    take(
        "quotes",
        "InstanceType,AcceleratorName,AcceleratorCount,Price,Region\nbig,H100,8,10,west",
        provider="Sky",
    )
    browser, states = company.browser(company.admin), []
    for step in (
        lambda: browser.post(f"/prices/regions/{Quote.objects.latest('pk').site_id}/allow/", {"allow": ""}),
        lambda: take("rates", "Date,USD\n2026-03-02,1.25"),
    ):
        company.plan()
        states.append(
            (fresh(job).planned_cost, browser.get("/prices/?q=sky").context["table"].data[0].blocker)
        )
        step()
    company.plan()
    assert states == [(1500, "Region not allowed"), (1500, "No exchange rate for USD")]
    assert fresh(job).planned_cost == 256 * 2
    assert "1 USD = 0.8 EUR, at the rate of 2026-03-02" in company.why(job).text
    company.go_to("10:00")
    take("rates", "Date,USD\n2026-03-03,2")
    company.plan()
    assert job.runs.get().cost == 256 * 2


def test_an_offer_that_is_left_out_names_the_better_one(company, take):
    take("quotes", f"{SHEET}\nCheap,here,H100,1,EUR\nCostly,there,H100,9,EUR")
    better = Pool.objects.get(site__provider__name="Cheap")
    assert f"No cheaper than {better}" in company.browser(company.planner).get("/prices/?q=costly").text


def test_a_new_price_is_a_new_quote_and_an_old_one_goes_stale_until_it_is_seen_again(company, take):
    def is_stale():
        return company.browser(company.planner).get("/prices/?q=new").context["table"].data[0].is_stale

    take("quotes", f"{SHEET}\nNew,here,H100,2,EUR")
    company.go_to("10:00")
    assert take("quotes", f"{SHEET}\nNew,here,H100,2.5,EUR")["summary"]["changed"] == 1
    assert [quote.rate for quote in Quote.objects.filter(site__location="here")] == [Decimal("2.5"), 2]
    company.go_to("2026-04-10 10:00")
    assert is_stale()
    take("quotes", f"{SHEET}\nNew,here,H100,2.50,EUR\n")
    assert not is_stale()


def spot_history(days, system="Linux/UNIX"):
    """Eight H100 cost 16 an hour, and 4 from midnight to six."""
    midnight = local("00:00")
    changes = [
        (midnight - timedelta(days=day, hours=-hour), price)
        for day in range(days)
        for hour, price in ((0, 4), (6, 16))
    ]
    fixed = {"AvailabilityZone": "eu-1a", "InstanceType": "p5.48xlarge", "ProductDescription": system}
    return [fixed | {"SpotPrice": f"{price:.6f}", "Timestamp": at.isoformat()} for at, price in changes]


def test_spot_history_becomes_a_forecast_to_which_work_is_deferred(company, take):
    job = company.submit("batch", 256, 4, checkpointable=True, deadline="2026-03-04 12:00")
    rows = spot_history(15) + spot_history(1, "Windows")
    report = take("quotes", json.dumps({"SpotPriceHistory": rows}), currency="EUR", allow=True)
    assert (report["offers"], report["summary"]["skipped"]) == (30, 2)
    company.plan()
    assert (fresh(job).planned_start >= local("2026-03-04 00:00"), fresh(job).planned_cost) == (
        True,
        256 * 4 * Decimal("0.575"),
    )
    assert "The price is a forecast" in company.why(job).text
    curves = company.browser(company.planner).get("/prices/?q=aws").context["curves"].figure.data
    assert [curve.name.endswith("(forecast)") for curve in curves] == [False, True]
    assert take("quotes", json.dumps(rows), currency="EUR")["summary"]["unchanged"] == 30


def test_less_than_a_week_of_history_invents_no_cheap_hours(take):
    lines = ["\t".join(["SPOTPRICEHISTORY", *row.values()]) for row in spot_history(5)]
    take("quotes", "\n".join(lines))
    quote = Quote.objects.get(product="p5.48xlarge")
    assert (quote.forecast, quote.price_per_gpu_hour, quote.valid_from <= timezone.now()) == (None, 2, True)


def price_at(text):
    pools = load_fleet(
        local(text), local(text), PoolFilter(sites=frozenset(Site.objects.values_list("pk", flat=True)))
    ).pools
    offers = [offer for pool in pools.values() if pool.site.name == "New" for offer in pool.offers]
    return next(
        (offer.price_per_gpu_hour for offer in offers if offer.start <= local(text).timestamp() < offer.end),
        None,
    )


def test_a_later_file_takes_over_whether_it_gives_an_end_or_a_start(company, take):
    header = "provider,gpu_type,price,currency,valid_from,valid_until,observed_at\nNew,H100"
    take("quotes", f"{header},3,EUR,,,")
    company.go_to("11:05")
    take("quotes", f"{header},1,EUR,2026-03-03,,")
    assert price_at("12:00") == 1
    assert take("quotes", f"{header},9,EUR,,,2025-06-01")["summary"]["skipped"] == 1
    take("quotes", f"{header},2,EUR,,2026-03-06,")
    assert [price_at(at) for at in ("12:00", "2026-03-07 12:00")] == [2, None]


def test_a_file_that_comes_again_does_not_undo_its_own_later_price(company, take):
    content = "provider,gpu_type,price,currency,valid_from\nNew,H100,3,EUR,\nNew,H100,2,EUR,2026-03-04"
    take("quotes", content)
    company.go_to("2026-03-05 10:00")
    assert (take("quotes", content)["summary"]["unchanged"], price_at("2026-03-05 12:00")) == (2, 2)


def test_rates_on_another_base_than_the_euro_are_refused(take):
    assert "one euro" in take("rates", "Date,USD,EUR\n2026-03-02,1,0.92")["errors"][0]["message"]


def test_a_gres_that_sinfo_cut_off_is_refused(take):
    assert "cut off" in take("fleet", "node1 gpu:nvidia_h100_80gb\n")["errors"][0]["message"]


def test_a_standing_price_does_not_hide_an_offer_that_has_begun(take):
    take("quotes", "provider,gpu_type,price,from,until\nNew,H100,3 €,,\nNew,H100,1 €,2026-03-01,2026-03-10")
    assert [price_at(at) for at in ("12:00", "2026-03-11 12:00")] == [1, 3]
