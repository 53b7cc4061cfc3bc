"""Totals in the installation's currency, GPU hours, corrections, closing, and the files."""

import csv
import io
import re
from dataclasses import replace
from datetime import date, timedelta
from decimal import Decimal
from importlib import import_module

import pytest
from django.apps import apps
from django.utils import timezone

from billing.models import BillRule, ChargebackEntry, ClosedMonth, Dispute, InternalRate, Invoice
from billing.selectors.chargeback import chargeback_of, month_holding
from billing.services.disputes import dispute_change
from billing.services.invoices import invoice_withdraw
from billing.services.months import month_close
from billing.services.reconciliations import mark_stale
from core.errors import Conflict
from core.models import Team
from fleet.models import ExchangeRate
from tests.billing.books import FEBRUARY, MARCH, at, charge, focus, hours
from tests.billing.reports.test_reports import picked, table
from tests.company import fresh

SUMS = ("payer", "own", "rented", "corrections", "total")


def rate(day, per_euro):
    ExchangeRate.objects.create(day=date.fromisoformat(day), currency="USD", per_euro=Decimal(per_euro))


def close(books, month=FEBRUARY):
    month_close(month, by=None, now=timezone.now())
    books.company.clock.shift(timedelta(minutes=1))


def report(books, month="2026-02"):
    return books.company.api(books.company.admin).get("/api/v1/reports/chargeback/", {"month": month}).json()


@pytest.fixture
def dollars(books):
    """Language has 16 own GPU hours for €24, and 24 rented ones for $72."""
    InternalRate.objects.create(gpu_type=books.company.h100, rate=Decimal("1.5"))
    rate("2026-02-02", "1")
    rate("2026-02-27", "1.2")
    rate("2026-03-02", "2")
    books.run(at(3), at(3, 3))
    books.run(at(5), at(5, 2), purchase="own")
    books.lines = [*hours("a", at(3), at(3, 3)), charge("VAT", "10", category="Tax")]
    books.invoice = books.bill(books.lines, currency="USD")
    return books


def reissue(books):
    lines = [replace(line, price=Decimal(20)) if line.resource else line for line in books.lines]
    return books.bill(lines, currency="USD")


def test_a_team_has_a_total_with_hours_and_rates_at_the_months_last_exchange_rate(dollars):
    found = report(dollars)
    totals = found["tables"]["totals"]
    assert picked(totals, *SUMS) == [
        ("Language", "24.00", "60.00", "0.00", "84.00"),
        ("Unallocated: Tax and credits", "0.00", "8.33", "0.00", "8.33"),
    ]
    assert picked(totals, "own_hours", "own_rate", "rented_hours", "rented_rate")[0] == (
        *("16.00", "1.5000", "24.00", "2.5000"),
    )
    assert picked(found["tables"]["rates"], "source", "gpu_type", "gpu_hours", "rate", "currency") == [
        ("Cloudco", "H100", "24.00", "3.0000", "USD"),
        ("Own GPUs", "H100", "16.00", "1.5000", "EUR"),
    ]
    assert "Charges in USD count as 1 USD = 0.833333 EUR, at the rate of 2026-02-27." in found["notes"]


def test_a_closed_month_keeps_its_rate_and_hours_and_a_correction_takes_that_rate(dollars):
    before = report(dollars)["tables"]
    close(dollars)
    rate("2026-02-28", "3")
    dollars.run(at(7), at(7, 1), purchase="own")
    again = reissue(dollars)
    assert report(dollars)["tables"] == before
    march = report(dollars, "2026-03")["tables"]
    assert picked(march["usd"], "for_month", "invoice", "amount") == [
        ("2026-02-01", "B-2, version 2", "-12.00")
    ]
    assert picked(march["totals"], *SUMS) == [("Language", "0.00", "0.00", "2.00", "2.00")]  # 12 - 10
    assert (month_holding(again), month_holding(Invoice.objects.get(version=1))) == (MARCH, FEBRUARY)
    dollars.company.clock.shift(timedelta(days=31))
    close(dollars, MARCH)
    assert report(dollars, "2026-03")["tables"] == march
    assert month_holding(again) == MARCH
    assert dollars.chargeback(april := date(2026, 4, 1)) == {}
    invoice_withdraw(again, by=None)
    assert sum(chargeback_of(april, timezone.now()).converted.values()) == Decimal("-58.33")


def test_a_missing_rate_is_said_and_makes_no_total_even_after_closing(dollars):
    ExchangeRate.objects.filter(day__lt=MARCH).delete()
    found = report(dollars)
    expected = ("Language", "24.00", None, "0.00", None, "$72.00")
    assert picked(found["tables"]["totals"], *SUMS, "unconverted")[0] == expected
    assert any("no exchange rate from USD to EUR" in note for note in found["notes"])
    close(dollars)
    rate("2026-02-27", "1.2")
    assert report(dollars)["tables"] == found["tables"]


def test_a_month_closed_without_hours_and_rates_keeps_its_amounts_and_needs_no_correction(dollars):
    before = picked(report(dollars)["tables"]["totals"], *SUMS)
    close(dollars)
    ClosedMonth.objects.update(usage=None, exchange_rates={})
    ChargebackEntry.objects.update(invoice=None)
    import_module("billing.migrations.0010_chargeback_totals").freeze_rates(apps, None)
    rate("2026-02-28", "3")
    totals = report(dollars)["tables"]["totals"]
    assert (picked(totals, *SUMS), totals[0]["own_hours"]) == (before, None)
    assert dollars.chargeback(MARCH) == {}
    reissue(dollars)
    rows = table(dollars, "chargeback", "usd", month="2026-03")
    assert picked(rows, "invoice", "amount") == [("B-2, version 2", "-12.00")]


def test_each_correction_names_its_own_invoice(books):
    def bill(account, amount):
        text = focus([charge("VAT", amount, category="Tax", service=account)])
        return books.upload(text.replace("invented-account", account).replace("B-2", account))

    kept, withdrawn = bill("one", "10"), bill("two", "20")
    close(books)
    invoice_withdraw(withdrawn, by=None)
    late = bill("three", "35")
    rows = table(books, "chargeback", "eur", month="2026-03")
    assert picked(rows, "invoice", "amount") == [("two", "-20.00"), ("three", "35.00")]
    assert (month_holding(fresh(kept)), month_holding(late)) == (FEBRUARY, MARCH)
    Invoice.objects.filter(pk=late.pk).update(stale_marks=1)
    with pytest.raises(Conflict, match="February 2026 waits"):
        month_close(MARCH, by=None, now=timezone.now() + timedelta(days=31))


def test_hours_follow_an_admins_split(books):
    company = books.company
    invoice = books.bill(hours("a", at(3), at(3, 5)))
    assert table(books, "chargeback", "rates") == []
    shares = {company.language: Decimal(75), company.vision: Decimal(25)}
    books.decide(invoice, "a", status="accepted", shares=shares)
    books.result(invoice)
    assert picked(table(books, "chargeback", "rates"), "payer", "gpu_hours", "rate") == [
        ("Language", "30.00", "3.0000"),
        ("Vision", "10.00", "3.0000"),
    ]


def test_covered_hours_count_even_where_they_cost_nothing(books):
    books.run(at(3), at(3, 2))
    covered = hours("a", at(3), at(3, 2), "0", pricing="Committed")
    books.run(at(4), at(4, 1), team=books.company.vision)
    books.bill([*covered, *hours("b", at(4), at(4, 1), "0", pricing="Committed", amortized=Decimal(16))])
    rows = picked(table(books, "chargeback", "rates"), "payer", "gpu_hours", "amount")
    assert rows == [("Language", "16.00", "0.00"), ("Vision", "8.00", "16.00")]


def test_a_dispute_that_is_refused_after_closing_is_a_correction_with_its_share_of_tax(dollars):
    BillRule.objects.create(field="kind", value="tax", effect="share")
    mark_stale()
    dollars.decide(dollars.invoice, "a", status="disputed", comment="Too long", amount=Decimal(18))
    dollars.result(dollars.invoice)
    assert picked(table(dollars, "chargeback", "open"), "amount", "currency") == [("18.00", "USD")]
    close(dollars)
    before = report(dollars)["tables"]
    assert sum(Decimal(row["amount"]) for row in before["usd"]) == dollars.invoice.total
    dispute_change(Dispute.objects.get(), "refused", by=None, now=timezone.now())
    assert report(dollars)["tables"] == before
    assert picked(report(dollars, "2026-03")["tables"]["usd"], "payer", "invoice", "amount") == [
        ("Language", "B-2", "20.50"),
        ("Unallocated: Disputed", "B-2", "-18.00"),
        ("Unallocated: Shared costs that fall on no team", "B-2", "-2.50"),
    ]


def test_closing_shows_what_is_open_first(books):
    books.run(at(3), at(3, 2))
    books.bill([*hours("dear", at(3), at(3, 2), "48"), *hours("nobodys", at(9), at(9, 1))])
    api, browser = books.company.api(books.company.admin), books.company.browser(books.company.admin)
    answer = api.post("/api/v1/closed-months/", {"month": "2026-02", "dry_run": True}, format="json")
    assert (answer.status_code, picked(answer.json()["open_amounts"], "amount")) == (200, [("48.00",)])
    assert answer.json()["warnings"] == [
        "€24.00 is charged to no team, since no run or rule says whose it is."
    ]
    assert picked(table(books, "chargeback", "open"), "amount") == [("48.00",)]
    assert table(books, "chargeback", "open", books.company.lead) == []
    asked = browser.post("/reports/chargeback/close/", {"month": "2026-02"})
    assert "in review, €48.00" in asked.text
    assert not ClosedMonth.objects.exists()
    browser.post("/reports/chargeback/close/", dict(asked.context["values"]))
    assert ClosedMonth.objects.get().month == FEBRUARY


def test_the_page_has_every_row_and_the_files_its_headers_and_period(books):
    InternalRate.objects.create(gpu_type=books.company.h100, rate=Decimal(1))
    for number in range(33):
        books.run(
            at(5),
            at(5, 1),
            1,
            "own",
            Team.objects.create(name=f"T{number}", slug=f"t{number}", home_site=books.company.north),
        )
    browser = books.company.browser(books.company.admin)
    page = browser.get("/reports/chargeback/").text
    assert (page.count(">T32</td>"), 'table-responsive capped"><table' in page) == (3, False)
    file = browser.get("/reports/chargeback/totals.csv")
    header = next(csv.reader(io.StringIO(file.content.decode("utf-8-sig"))))
    assert header == [*re.findall(r"<th\b[^>]*>([^<]+)</th>", page)[: len(header) - 1], "Currency"]
    for path, name in {
        "chargeback/totals.csv": "chargeback-2026-02-totals.csv",
        "chargeback/eur.xlsx?month=2026-01": "chargeback-2026-01-eur.xlsx",
        "spend/spend.csv": "spend-2026-02-01-to-2026-03-03.csv",
        "deferral/jobs.csv?last=2026-02-28": "deferral-2026-02-01-to-2026-02-28-jobs.csv",
        "forecast/teams.csv": "forecast-2026-03-teams.csv",
    }.items():
        assert browser.get(f"/reports/{path}")["Content-Disposition"] == f'attachment; filename="{name}"'
