"""Every format, as published and as spreadsheets save it."""

import csv
import gzip
import io
import json
import re
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest

from billing.lines import unpack_lines
from billing.models import Invoice, Item
from core.money import total
from core.slots import HOUR
from tests.billing.books import at, totals
from tests.conftest import SHARED
from tests.files import SAVINGS, delimited, zipped

EXPECTED_FILE = SHARED / "samples" / "expected.json"
EXPECTED = json.loads(EXPECTED_FILE.read_text())["invoices"] if EXPECTED_FILE.exists() else {"missing": {}}
MONEY_COLUMN = re.compile(r"(?i)(billed|effective|blended_?|^)cost$")


def expected_totals(name):
    return {
        currency.replace("unstated", "USD"): Decimal(amount)
        for currency, amount in EXPECTED[name]["total_billed"].items()
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_gives_its_rows_and_exact_totals(shared, books, name):
    report = books.take("invoice", shared / "samples" / name, currency="USD")
    assert (report["rows"], totals(report)) == (EXPECTED[name]["rows"], expected_totals(name))
    assert report["summary"]["gpu_rows"] == EXPECTED[name]["gpu_rows"]
    gpu_total = total(Decimal(each["gpu_total"]) for each in report["summary"]["invoices"])
    assert gpu_total == Decimal(EXPECTED[name].get("gpu_billed", 0))
    assert total(each.total for each in Invoice.objects.all()) == total(expected_totals(name).values())
    for invoice in Invoice.objects.all():
        books.parts(invoice)
    assert books.take("invoice", shared / "samples" / name, currency="USD")["summary"]["new"] == 0


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_gives_the_same_however_it_was_saved(shared, take, name, saving):
    content = (shared / "samples" / name).read_bytes()
    text = (gzip.decompress(content) if name.endswith(".gz") else content).decode("utf-8-sig")
    header, *rows = filter(None, csv.reader(io.StringIO(text)))
    rows = [row + [""] * (len(header) - len(row)) for row in rows]
    if "Excel" in saving:
        is_money = [bool(MONEY_COLUMN.search(column)) for column in header]
        rows = [
            [
                Decimal(cell)
                if money and re.match(r"-?\d", cell)
                else cell.encode("cp1252", "replace").decode("cp1252")
                for money, cell in zip(is_money, row, strict=True)
            ]
            for row in rows
        ]
    report = take("invoice", SAVINGS[saving]([header, *rows]), currency="USD", apply=False)
    assert (totals(report), report["rows"]) == (expected_totals(name), EXPECTED[name]["rows"])


CUR_2 = [
    {
        "bill_billing_period_start_date": "2026-02-01T00:00:00Z",
        "bill_payer_account_id": "012345678901",
        "line_item_usage_start_date": "2026-02-03T10:00:00Z",
        "line_item_usage_end_date": "2026-02-03T11:00:00Z",
        "line_item_line_item_type": kind,
        "line_item_usage_type": usage,
        "line_item_resource_id": resource,
        "line_item_usage_amount": 1.0,
        "pricing_unit": unit,
        "line_item_currency_code": "USD",
        "line_item_unblended_cost": amount,
        "savings_plan_savings_plan_effective_cost": 40.0,
        "resource_tags": '{"user_gpuplan_team": "vision"}' if resource else "",
    }
    for kind, usage, resource, unit, amount in [
        ("Usage", "BoxUsage:p5.48xlarge", "i-1", "Hrs", 55.04),
        ("SavingsPlanCoveredUsage", "BoxUsage:p5.48xlarge", "i-2", "Hrs", 55.04),
        ("SavingsPlanNegation", "BoxUsage:p5.48xlarge", "", "Hrs", -55.04),
        ("Usage", "EBSOptimized:p5.48xlarge", "i-1", "Hrs", 0.1),
        ("Tax", "", "", "", 11.0),
    ]
]


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "save", [parquet, json.dumps, lambda rows: zipped(a=parquet(rows[:2]), b=parquet(rows[2:]))]
)
def test_cur_2_keeps_tax_and_commitments_out_of_gpu_time_and_amortized_cost_apart(books, save):
    invoice = books.upload(save(CUR_2))
    assert (invoice.total, invoice.amortized_total) == (Decimal("66.14"), Decimal("106.14"))
    assert sorted(Item.objects.values_list("kind", flat=True)) == ["commitment", "gpu", "gpu", "other", "tax"]
    assert books.machine(invoice, "i-1").details["rate"] == "6.88"
    assert books.payers(invoice)["Vision"] == Decimal("95.14")  # The covered hour at its amortized 40.


def test_runpods_replies_tell_gpu_time_from_the_disks_of_a_stopped_pod(books):
    pod = {"podId": "abc", "gpuTypeId": "NVIDIA H100 80GB HBM3", "diskSpaceBilledGb": 500}
    first = [
        pod | {"amount": 47.84, "time": "2026-02-03 00:00:00", "timeBilledMs": 7_200_000},
        pod | {"amount": 3.3, "time": "2026-02-05 00:00:00", "timeBilledMs": 0},
    ]
    assert books.flags(books.upload(json.dumps(first))) == {("abc", "stopped_storage"): Decimal("3.30")}
    times = {"startTime": "2026-01-03T00:00:00Z", "endTime": "2026-01-04T00:00:00Z"}
    second = {
        "records": [
            times | {"podId": "abc", "totalAmount": 0.30000000000000004, "gpuAmount": 0.2, "diskAmount": 0.1}
        ]
    }
    items = Item.objects.filter(batch__invoice=books.upload(json.dumps(second)))
    assert {item.kind: round(item.amount, 9) for item in items} == {
        "gpu": Decimal("0.2"),
        "storage": Decimal("0.1"),
    }


def test_azures_amortized_export_stands_beside_the_actual_one_and_is_charged_to_nobody(books):
    header = ["Date", "MeterCategory", "ChargeType", "PricingModel", "Cost", "BillingCurrency"]
    actual, amortized = (
        books.upload(
            delimited([header, ["2026-02-13", "Virtual Machines", kind, "Reservation", cost, "EUR"]])
        )
        for kind, cost in (("Purchase", 1200), ("Usage", 100))
    )
    assert (actual.basis, amortized.basis, Invoice.objects.filter(state="current").count()) == (
        "billed",
        "amortized",
        2,
    )
    assert sum(books.chargeback(actual.month).values()) == 1200


@pytest.mark.parametrize(
    ("times", "length"),
    [
        (["2026-02-03 00:00:00", "2026-02-03 05:00:00"], 1),
        (["2026-02-03 00:00:00", "2026-02-10 00:00:00"], 24),
        (["2026-02-03 00:00:00", "2026-02-10 00:00:00", "2026-02-17 00:00:00"], 7 * 24),
        (["2026-02-01 00:00:00"], 28 * 24),
    ],
)
def test_the_starts_of_runpods_buckets_show_their_length(books, times, length):
    books.upload(json.dumps([{"podId": "a", "time": time, "amount": 1, "timeBilledMs": 9} for time in times]))
    assert {line.end - line.start for line in unpack_lines(Item.objects.get().lines)} == {length * HOUR}


@pytest.mark.parametrize(("period", "day"), [("2/1/2026", "2/3/2026"), ("1/2/2026", "3/2/2026")])
def test_the_billing_period_settles_the_order_of_day_and_month(books, period, day):
    header = "BillingPeriodStartDate,Date,MeterCategory,Cost,BillingCurrency"
    invoice = books.upload(f"{header}\n{period},{day},Storage,5,EUR\n")
    (line,) = unpack_lines(Item.objects.get().lines)
    assert (invoice.month.month, line.start) == (2, at(3))


@pytest.mark.parametrize("save", [json.dumps, lambda records: "\n".join(map(json.dumps, records))])
def test_gcps_json_export_has_its_credits_and_labels(books, save):
    record = {
        "sku": {"description": "Nvidia Tesla A100 GPU running in Americas"},
        "usage_start_time": "2026-02-03T10:00:00Z",
        "usage": {"amount_in_pricing_units": 2, "pricing_unit": "hour"},
        "labels": [{"key": "team", "value": "vision"}],
        "cost": 6,
        "currency": "EUR",
    }
    credited = record | {"credits": [{"type": "PROMOTION", "amount": -1.5}]}
    assert books.upload(save([record, credited])).total == Decimal("10.5")
    assert set(Item.objects.values_list("kind", "gpu", "tags")) == {
        ("gpu", "A100 40GB", '{"team": "vision"}'),
        ("credit", "", '{"team": "vision"}'),
    }
