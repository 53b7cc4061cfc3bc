"""Exchange rates from plain sheets, and typed in."""

from datetime import date
from decimal import Decimal

import pytest

from core.models import Installation
from fleet.currencies import Converter
from fleet.models import ExchangeRate

DAY = "2026-03-02"


def stored():
    return dict(ExchangeRate.objects.filter(day=DAY).values_list("currency", "per_euro"))


def sheet(header, *rows):
    return "\n".join([f"date,{header}", *(f"{DAY},{row}" for row in rows)]) + "\n"


def test_every_layout_and_direction_gives_the_same_rates(take):
    for content in [
        sheet("USD,GBP", "1.25,0.8"),
        sheet("base,EUR,GBP,USD", "USD,0.8,0.64,1"),
        sheet("EUR/USD,GBPEUR", "1.25,1.25"),
        sheet("USD per EUR,GBP in EUR", "1.25,1.25"),
        sheet("currency,rate", "USD,1.25", "gbp,0.8", "EUR,1"),
        sheet("currency,rate", "USD,0.8", "GBP,1.25"),
        sheet("currency,per_euro", "USD,1.25", "GBP,0.8"),
        sheet("currency,Rate in EUR", "USD,0.8", "GBP,1.25"),
        sheet("currency,units,in euros", "USD,100,80", "GBP,1,1.25"),
        sheet("currency,units per USD", "GBP,0.64", "EUR,0.8"),
        sheet("base,currency,rate", "EUR,USD,1.25", "EUR,GBP,0.8"),
        sheet("from,to,rate", "GBP,USD,1.5625", "USD,EUR,0.8", "EUR,USD,1.25"),
        sheet("pair,rate", "EUR/USD,1.25", "EURGBP,0.8"),
        "Datum;Währung;Kurs\n02.03.2026;USD;1,25\n02.03.2026;GBP;0,8\n",
    ]:
        ExchangeRate.objects.all().delete()
        assert take("rates", content)["errors"] == [], content
        assert stored() == {"USD": Decimal("1.25"), "GBP": Decimal("0.8")}, content


def test_a_sheet_that_is_unclear_or_gives_no_rate_is_refused(take):
    for content, message in [
        (sheet("Dollar,Pound", "1.25,0.8"), "No rate was read"),
        (sheet("USD,GBP", "N/A,"), "No rate was read"),
        (sheet("currency,rate", "USD,"), "No rate was read"),
        (sheet("rate", "1.25"), "names no currency"),
        (sheet("currency,rate", "USD,1.02"), "could be USD for one EUR, or EUR for one USD"),
        (sheet("currency,rate", "CHF,0.93"), "could be CHF"),
        (sheet("USD/EUR", "1.25"), "wrong way round"),
        (sheet("base,currency,rate", "EUR,JPY,0.006"), "wrong way round"),
        (sheet("from,to,rate", "USD,GBP,0.64"), "needs a rate between USD and the euro"),
        (sheet("from,to,rate", "USD,EUR,0.8", "EUR,USD,1.5"), "contradicts"),
        (sheet("from,to,rate", "EUR,USD,1.2", "EUR,USD,1.5"), "other rates for the same day"),
        (sheet("from,to,rate", "EUR,XYZ,2"), "ISO 4217"),
        (sheet("from,to,rate", "USD,EUR,0"), "above 0"),
    ]:
        for apply in (False, True):
            assert message in take("rates", content, apply=apply)["errors"][0]["message"], content
    assert not ExchangeRate.objects.exists()


def test_outside_the_euro_a_rate_must_name_its_base_and_is_crossed_with_the_last_one(take):
    Installation.objects.update(currency="USD")
    assert "“per USD” or “in USD”" in take("rates", sheet("currency,rate", "JPY,150"))["errors"][0]["message"]
    take("rates", "date,USD\n2026-02-27,1.25\n2026-03-03,2\n")
    assert not take("rates", sheet("currency,per USD", "JPY,160"))["errors"]
    assert stored() == {"JPY": 200}
    assert Converter("USD", date(2026, 3, 2)).conversion("JPY").of(Decimal(160)) == 1


def test_an_admin_types_in_corrects_and_deletes_a_rate(company):
    browser, rate = company.browser(company.admin), {"day": DAY, "currency": "usd", "per_euro": "1.25"}
    assert "/prices/rates/add/" in browser.get("/prices/rates/").content.decode()
    assert browser.post("/prices/rates/add/", rate).status_code == 302
    assert stored() == {"USD": Decimal("1.25")}
    assert "already" in browser.post("/prices/rates/add/", rate).content.decode()
    page = f"/prices/rates/{ExchangeRate.objects.get().pk}/"
    assert page in browser.get("/prices/rates/").content.decode()
    assert f'value="{DAY}"' in browser.get(page).content.decode()
    planner = company.browser(company.planner)
    assert page not in planner.get("/prices/rates/").content.decode()
    assert planner.post(page, rate).status_code == 403

    api, route = company.api(company.admin), "/api/v1/exchange-rates/"
    own = f"{route}{api.get(route).json()['results'][0]['id']}/"
    assert api.patch(own, {"per_euro": "1.1"}, format="json").status_code == 200
    assert stored() == {"USD": Decimal("1.1")}
    assert api.delete(own).status_code == 204
    assert stored() == {}


@pytest.mark.parametrize(
    ("field", "value"), [("currency", "EUR"), ("currency", "XYZ"), ("per_euro", "0"), ("day", "1026-03-02")]
)
def test_a_typed_rate_is_checked(company, field, value):
    rate = {"day": DAY, "currency": "USD", "per_euro": "1.25", field: value}
    answer = company.api(company.admin).post("/api/v1/exchange-rates/", rate, format="json")
    assert (answer.status_code, list(answer.json()["errors"])) == (400, [field])
