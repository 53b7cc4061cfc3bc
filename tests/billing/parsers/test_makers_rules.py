"""What a column means in one maker's format, and in no other. All files are invented."""

import json
from decimal import Decimal

import pytest

from billing.lines import unpack_lines
from billing.models import Invoice, Item
from billing.selectors.invoices import machines_of
from tests.billing.books import at, totals
from tests.files import delimited

HOUR = {"start": "2026-02-03T10:00:00Z", "end": "2026-02-03T11:00:00Z"}


def table(*records):
    header = list(dict.fromkeys(name for record in records for name in record))
    return delimited([header, *([str(record.get(name, "")) for name in header] for record in records)])


def read(take, content, *fields):
    report = take("invoice", content, apply=False)
    assert report["errors"] == []
    return [tuple(_number(record[name]) for name in fields) for record in report["records"]]


def _number(value):
    is_number = isinstance(value, str) and value.lstrip("-").replace(".", "").isdecimal()
    return float(value) if is_number else value


def machines(books, invoice):
    books.parts(invoice)
    return {each.label: each.amount for each in machines_of(books.result(invoice))}


def azure(**cells):
    return {
        "date": "02/03/2026",
        "meterCategory": "Virtual Machines",
        "ProductName": "NC24ads A100 v4",
        "quantity": 24,
        "unitOfMeasure": "100 Hours",
        "costInBillingCurrency": 96,
        "billingCurrency": "EUR",
        "chargeType": "Usage",
        "ResourceId": "/subscriptions/a/resourceGroups/ml/providers/Microsoft.Compute/virtualMachines/t1",
        "additionalInfo": '{"ServiceType": "Standard_NC24ads_A100_v4"}',
    } | cells


def test_azure_counts_plain_hours_month_first_and_software_is_no_gpu_time(take):
    rows = [
        azure(),
        azure(unitOfMeasure="1/Hour"),
        azure(publisherType="Marketplace", ProductName="Some image"),
        azure(meterCategory="Virtual Machines Licenses", ProductName="SUSE Support"),
        azure(meterCategory="Storage", ProductName="Operations", unitOfMeasure="10K"),
    ]
    assert read(take, table(*rows), "kind", "hours") == [
        *[("gpu", 24)] * 2,
        *[("other", 24)] * 2,
        ("storage", None),
    ]
    mid_month = azure(billingPeriodStartDate="01/05/2026", date="01/07/2026")
    for row, day in ((azure(), "2026-02-03"), (mid_month, "2026-01-07")):
        assert read(take, table(row), "start")[0][0].startswith(day)


def test_disks_belong_to_the_machine_that_the_file_names_and_two_alike_are_no_duplicate(books):
    vm = azure()["ResourceId"]
    disk = {"meterCategory": "Storage", "ProductName": "P30 Disks", "unitOfMeasure": "1/Month"}
    disk |= {"quantity": "0.03", "costInBillingCurrency": 4, "additionalInfo": ""}
    names = ("t1_OsDisk_1_0123", "t1_DataDisk_0", "data", "loose")
    disks = [azure(**disk, ResourceId=vm.replace("virtualMachines/t1", f"disks/{name}")) for name in names]
    disks[2]["tags"] = json.dumps({"cm-resource-parent": vm.lower()})
    invoice = books.upload(table(*disks, azure()))
    assert machines(books, invoice) == {vm: 108}
    assert books.flags(invoice) == {}


def cur(kind, usage, cost, **cells):
    return {
        "line_item_usage_start_date": HOUR["start"],
        "line_item_line_item_type": kind,
        "line_item_usage_type": usage,
        "line_item_usage_amount": 1,
        "pricing_unit": "Hrs",
        "line_item_currency_code": "USD",
        "line_item_unblended_cost": cost,
    } | cells


def test_aws_discounts_count_once_however_they_are_stated(take):
    box, net = "BoxUsage:p5.48xlarge", "line_item_net_unblended_cost"
    for rows in [
        [cur("Usage", box, 100, discount_total_discount=-15)],
        [cur("Usage", box, 100), cur("EdpDiscount", box, -15)],
        [cur("Usage", box, 100, **{net: ""}), cur("EdpDiscount", box, -15)],
        [cur("EdpDiscount", box, -15), cur("Usage", box, 100, **{net: 85})],
    ]:
        assert totals(take("invoice", table(*rows), apply=False)) == {"USD": 85}, rows


def test_aws_rows_that_repeat_a_machines_hour_are_no_gpu_time(take):
    rows = [
        cur("Usage", "BoxUsage:g6f.large", 1, resource_tags="{user_team=vision}"),
        cur("Usage", "USE2-Reservation:p5.48xlarge", 0),
        cur("Usage", "UnusedDed:p5.48xlarge", 50),
        cur("Usage", "EKS-EC2-GPU-Hours", "", split_line_item_parent_resource_id="i-1"),
        cur("SavingsPlanNegation", "BoxUsage:p5.48xlarge", -50),
    ]
    report = take("invoice", table(*rows))
    assert [each["kind"] for each in report["records"]] == ["gpu", *["commitment"] * 2, "other", "commitment"]
    assert [each["hours"] for each in report["records"][3:]] == [None, None]
    assert Item.objects.get(kind="gpu").tags == '{"team": "vision"}'


def focus(**cells):
    return {
        "ProviderName": "Cloudco",
        "ChargeCategory": "Usage",
        "ChargePeriodStart": HOUR["start"],
        "ChargePeriodEnd": HOUR["end"],
        "ChargeDescription": "8x H100 machine",
        "ResourceId": "vm-1",
        "PricingQuantity": "0.25",
        "PricingUnit": "Hours",
        "BilledCost": 6,
        "BillingCurrency": "EUR",
    } | cells


@pytest.mark.parametrize(("copies", "flags"), [(1, {}), (2, {("vm-1", "duplicate"): 24})])
def test_a_split_charge_is_one_hour_and_a_repeated_one_still_a_duplicate(books, copies, flags):
    run = books.run(at(3, 10), at(3, 11))
    rows = [focus(AllocatedResourceId=pod, AllocatedMethodId="m") for pod in ("a", "b", "c", "")]
    invoice = books.upload(table(*rows * copies))
    assert books.flags(invoice) == flags
    assert books.payers(invoice)[str(run.team)] == 24
    assert "hours" not in books.parts(invoice)


def test_two_currencies_in_a_month_are_two_invoices_and_a_marketplace_seller_is_none(books):
    names = {"HostProviderName": "AWS", "InvoiceIssuerName": "Amazon Web Services, Inc."}
    rows = [
        focus(ServiceProviderName="AWS", **names),
        focus(ServiceProviderName="AWS", BillingCurrency="USD", **names),
        focus(ServiceProviderName="Seller", ChargeDescription="Software", **names),
    ]
    books.upload(table(*rows))
    found = Invoice.objects.current().values_list("provider__name", "currency", "total")
    assert sorted(found) == [("AWS", "EUR", 12), ("AWS", "USD", 6)]


def test_equal_rows_in_another_month_are_on_that_months_invoice(books):
    january = {"ChargePeriodStart": "2026-01-03T10:00:00Z", "ChargePeriodEnd": "2026-01-03T11:00:00Z"}
    books.upload(table(focus(), focus(**january), focus(), focus(**january), focus(**january, BilledCost=1)))
    assert {each.month.month: each.total for each in Invoice.objects.all()} == {1: 13, 2: 12}


def gcp(description, cost, quantity, unit="hour", name=""):
    return {
        "sku.description": f"{description} running in Americas",
        "usage_start_time": HOUR["start"],
        "usage_end_time": HOUR["end"],
        "project.id": "lab",
        "resource.name": name,
        "usage.amount_in_pricing_units": quantity,
        "usage.pricing_unit": unit,
        "cost": cost,
        "currency": "EUR",
        "credits": "[]",
    }


@pytest.mark.parametrize("name", ["", "projects/1/instances/vm-1"])
def test_gcps_cores_and_memory_are_in_the_rate_of_their_gpus(books, name):
    rows = [
        gcp("A2 Instance Core", 3, 96, name=name),
        gcp("A2 Instance Ram", 5, 1360, "gibibyte hour", name),
        gcp("N2 Instance Core", 7, 200, name=name and "web"),
        gcp("Nvidia Tesla A100 80GB GPU", 32, 8, name=name),
    ]
    invoice = books.upload(table(*rows))
    ((label, amount),) = machines(books, invoice).items()
    assert (amount, Decimal(books.machine(invoice, label).details["rate"])) == (40, 5)
    assert books.flags(invoice) == {}


def test_a_gcp_machine_of_any_family_has_its_cores_and_its_boot_disk(books):
    name = "projects/1/instances/vm-1"
    rows = [
        gcp("N1 Predefined Instance Core", 1, 8, name=name),
        gcp("Balanced PD Capacity", 2, 1, "gibibyte month", "vm-1"),
        gcp("Nvidia Tesla T4 GPU", 4, 1, name=name),
        gcp("G2 Instance Core", 8, 4, name="without-its-gpus"),
    ]
    assert machines(books, books.upload(table(*rows))) == {name: 7, "without-its-gpus": 8}


def test_gcps_cost_table_is_one_invoice_in_the_currency_above_its_header(books):
    invoice = books.upload(
        "Invoice number,77\nInvoice date,2026-02-28\nBilling account ID,0A-1\nCurrency,AUD\n"
        "SKU description,Credit type,Cost type,Usage start date,Usage end date,Usage amount,Usage unit,"
        "Unrounded Cost ($),Cost ($)\n"
        "Nvidia L4 GPU running in Sydney,,Usage,2026-01-31,2026-02-01,48,hour,40.0040,40.00\n"
        "Nvidia L4 GPU running in Sydney,SUSTAINED_USAGE_DISCOUNT,Usage,2026-02-01,2026-02-01,,,-5,-5\n"
        "GST (10%),,Tax,,,,,3.50,3.50\n,,Rounding error,,,,,-0.004,0\n,,Filtered total,,,,,38.5,38.5\n"
    )
    assert (invoice.number, invoice.account, invoice.currency) == ("77", "0A-1", "AUD")
    assert (Invoice.objects.count(), invoice.month.month, invoice.total) == (1, 2, Decimal("38.5"))
    assert sorted(Item.objects.values_list("kind", flat=True)) == ["credit", "credit", "gpu", "tax"]
    (line,) = unpack_lines(Item.objects.get(kind="gpu").lines)
    assert (line.start, line.end) == (at(31, 8, month=1), at(2, 8))


ORACLE = [
    # description, unit, quantity, cost, the line that it corrects; kind, GPU, hours
    ("OCI - Compute - GPU - H100", "GPU Per Hour", 8, 80, "", "gpu", "H100", 8),
    ("Compute - GPU - A100 - v2", "GPU Per Hour", 8, 32, "", "gpu", "A100 80GB", 8),
    ("Compute - GPU Standard - V2", "GPU Per Hour", 1, 3, "", "gpu", "V100 16GB", 1),
    ("BM.GPU.L40S.4", "GPU Per Hour", 4, 14, "", "gpu", "L40S", 4),
    ("Compute - NVIDIA AI Enterprise - H100", "GPU Per Hour", 8, 20, "", "other", "", 8),
    ("Block Volume - Storage", "GB Months", 2, 1, "", "storage", "", None),
    ("OCI - Compute - GPU - H100", "GPU Per Hour", -8, -80, "r1", "credit", "", None),
    ("OCI - Compute - GPU - H100", "GPU Per Hour", 8, 72, "r1", "credit", "", None),
]


@pytest.mark.parametrize("is_focus", [False, True])
def test_oracles_reports_count_gpu_hours_and_corrections_add_none(take, is_focus):
    start, end = "2026-02-28T22:00Z", "2026-02-28T23:00Z"
    if is_focus:
        same = {"Provider": "Oracle", "ChargeCategory": "Usage", "BillingPeriodStart": start}
        same |= {"ChargePeriodStart": start, "ChargePeriodEnd": end, "BillingCurrency": "USD"}
        names = "ChargeDescription PricingUnit PricingQuantity BilledCost oci_BackReferenceNumber"
    else:
        same = {"lineItem/intervalUsageStart": start, "lineItem/intervalUsageEnd": end}
        same |= {"cost/currencyCode": "USD", "cost/myCostOverage": 1, "tags/team": "vision"}
        names = "product/Description cost/skuUnitDescription usage/billedQuantity cost/myCost"
        names += " lineItem/isCorrection"
    rows = [(*row[:4], row[4] if is_focus else str(bool(row[4])).lower()) for row in ORACLE]
    content = table(*(same | dict(zip(names.split(), row, strict=True)) for row in rows))
    assert read(take, content, "kind", "gpu", "hours") == [row[5:] for row in ORACLE]
    (invoice,) = take("invoice", content)["summary"]["invoices"]
    assert (invoice["provider"], invoice["month"], Decimal(invoice["total"])) == ("Oracle", "2026-02", 142)
    assert all(item.is_per_gpu for item in Item.objects.filter(kind="gpu"))
    assert is_focus or set(Item.objects.values_list("tags", flat=True)) == {'{"team": "vision"}'}


def test_runpods_account_reply_names_each_of_its_amounts(books):
    record = {"startTime": HOUR["start"], "endTime": HOUR["end"], "totalAmount": 63, "podGpuAmount": 1}
    record |= {"clusterGpuAmount": 2, "clusterDiskAmount": 4, "storageStandardAmount": 8}
    books.upload(json.dumps({"records": [record | {"clusterNetworkingAmount": 16, "endpointAmount": 32}]}))
    assert sorted(Item.objects.values_list("amount", "kind")) == list(
        zip((1, 2, 4, 8, 16, 32), ("gpu", "gpu", "storage", "storage", "transfer", "other"), strict=True)
    )
