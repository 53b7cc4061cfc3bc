import json
from decimal import Decimal

from billing.models import BilledCostMonth
from billing.services.invoices import invoice_withdraw
from tests.billing import same_month
from tests.billing.books import FEBRUARY

PREPAID = "Fees paid in advance, less their amortization"


def test_a_month_is_charged_back_alike_from_cur_and_from_focus(books, tmp_path):
    chargebacks = []
    for form in ("cur2", "focus"):
        invoice = books.upload(same_month.write_month(tmp_path, form).read_text())
        books.parts(invoice)
        chargebacks.append(
            {key._replace(invoice_id=None): row for key, row in books.chargeback(FEBRUARY).items()}
        )
        payers = books.payers(invoice)
        for team in ("vision", "language"):
            machines = [each for each in same_month.MACHINES if each.team == team]
            assert payers[team.title()] == sum(m.amortized + m.hours * same_month.DISK_RATE for m in machines)
        assert payers["Unused commitment"] == same_month.UNUSED
        assert payers["Commitment fees"] == same_month.BLOCK_FEE
        assert sum(payers.values()) == same_month.BILLED
        invoice_withdraw(invoice, by=None)
    assert chargebacks[0] == chargebacks[1]


def test_a_month_that_was_closed_on_billed_cost_keeps_that_method(books, tmp_path):
    BilledCostMonth.objects.create(month=FEBRUARY)
    payers = books.payers(books.upload(same_month.write_month(tmp_path, "focus").read_text()))
    assert (payers["Language"], PREPAID in payers) == (80 + 19 * same_month.DISK_RATE, False)


def azure(*rows):
    header = "Date,BillingAccountId,BillingCurrency,MeterCategory,ChargeType,PricingModel,Product,ResourceId,"
    lines = (f"02/13/2026,1,EUR,Virtual Machines,{row}" for row in rows)
    return "\n".join([f"{header}Quantity,UnitOfMeasure,Tags,CostInBillingCurrency", *lines])


def test_azures_amortized_export_prices_the_actual_ones_covered_hours(books):
    used = 'Usage,Reservation,ND96isr H100 v5,vm,10,1 Hour,"""gpuplan-team"": ""vision""",'
    actual = books.upload(azure(f"{used}0", "Purchase,Reservation,Reserved VM,,1,1 Hour,,5000"))
    assert books.payers(actual) == {"Commitment fees": 5000}
    export = books.upload(azure(f"{used}300", "UnusedReservation,Reservation,Reserved VM,,4,1 Hour,,120"))
    assert books.payers(actual) == {"Vision": 300, "Unused commitment": 120, PREPAID: 4580}
    books.parts(actual)
    invoice_withdraw(export, by=None)
    assert books.payers(actual) == {"Commitment fees": 5000}


def test_gcps_fee_goes_to_the_machines_that_its_credits_name(books):
    def row(description, cost, name="", team="", credit=0):
        return {
            "sku": {"description": description},
            "usage_start_time": "2026-02-10 10:00:00",
            "usage_end_time": "2026-02-10 11:00:00",
            "usage": {"amount_in_pricing_units": 8, "pricing_unit": "hour"},
            "resource": {"name": name},
            "labels": [{"key": "gpuplan-team", "value": team}] if team else [],
            "currency": "EUR",
            "cost": cost,
            "credits": [{"type": "COMMITTED_USAGE_DISCOUNT", "amount": -credit}] if credit else [],
        }

    gpu = "Nvidia H100 80GB GPU running in Americas"
    rows = [row(gpu, 80, "a", "vision", 80), row(gpu, 80, "b", "language", 40), row("Commitment v1: GPU", 72)]
    invoice = books.upload(json.dumps(rows))
    assert books.payers(invoice) == {"Vision": 48, "Language": Decimal(64)}
    books.parts(invoice)
