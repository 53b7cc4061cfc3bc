from decimal import Decimal

import pytest

from billing.models import Invoice
from tests.billing.books import totals


def test_an_unknown_sheet_with_several_sums_goes_to_the_mapping(take):
    sheet = "Date,Item,Cost,Discount,Total\n2026-02-03,H100,100,-10,90\n"
    assert "Say which is the amount" in take("invoice", sheet, currency="EUR")["errors"][0]["message"]
    assert totals(take("invoice", sheet, currency="EUR", mapping={"amount": "Total"})) == {"EUR": 90}


@pytest.mark.parametrize(
    "sheet",
    [
        "ChargePeriodStart,ChargeCategory,EffectiveCost,ListCost\n2026-02-03,Usage,1,2",
        "lineItem/UsageStartDate,lineItem/LineItemType,lineItem/BlendedCost\n2026-02-03,Usage,1",
        "usage_start_time,sku.description,cost,credit_total\n2026-02-03,A100,5,-5",
    ],
)
def test_a_look_alike_is_not_totalled(take, sheet):
    assert take("invoice", sheet, currency="USD")["errors"]
    assert not Invoice.objects.exists()


def test_totals_are_by_currency(take):
    sheet = "provider,date,description,amount,currency\nX,2026-02-03,a,1.10,EUR\nX,2026-02-03,b,2.20,USD\n"
    assert totals(take("invoice", sheet)) == {"EUR": Decimal("1.10"), "USD": Decimal("2.20")}


VENDOR = {"provider": "Cloudco", "currency": "EUR"}


@pytest.mark.parametrize(
    ("footer", "amount"),
    [
        (",Amount due,,96", 96),
        (",,,96", 96),
        (",Nettobetrag,,96\n,MwSt,,4\n,Rechnungsbetrag,,100", 100),
        (",Support,,7", 103),
    ],
)
def test_a_sheets_own_totals_are_not_lines(take, footer, amount):
    sheet = f"Date,Description,GPU hours,Amount\n2026-02-03,H100,16,48\n2026-02-04,H100,16,48\n{footer}\n"
    assert totals(take("invoice", sheet, **VENDOR)) == {"EUR": amount}
    assert (
        "looks like a total" in take("invoice", sheet + ",Balance due,,5\n", **VENDOR)["errors"][0]["message"]
    )


def test_tax_without_a_number_belongs_to_the_invoice_above_it(books):
    sheet = "Invoice,Date,Item,Amount\n1-23,2026-02-03,H100,48\n,,VAT,9\n12-3,2026-02-03,H100,100\n,,VAT,19\n"
    books.upload(sheet, **VENDOR)
    assert dict(Invoice.objects.values_list("number", "total")) == {"1-23": 57, "12-3": 119}
