import csv
import io
from dataclasses import replace
from decimal import Decimal

import openpyxl
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from billing.models import InternalRate
from billing.services.invoices import invoice_withdraw
from billing.services.months import month_close
from core.errors import Conflict
from core.models import Team
from core.slots import HOUR
from fleet.models import Quote
from tests.billing.books import FEBRUARY, MARCH, at, charge, hours, tag
from tests.company import fresh


def table(books, report, name, user=None, **asked):
    answer = books.company.api(user or books.company.admin).get(f"/api/v1/reports/{report}/", asked)
    assert answer.status_code == 200, answer.json()
    return answer.json()["tables"].get(name, [])


def picked(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


@pytest.fixture
def february(books):
    company = books.company
    InternalRate.objects.create(gpu_type=company.h100, rate=Decimal("1.5"))
    books.run(at(3), at(3, 3), overrun_seconds=HOUR)
    books.run(at(4), at(4, 5), purchase="spot", team=company.vision)
    books.run(at(5), at(5, 2), purchase="own")
    books.run(at(6), at(6, 1), purchase="own", is_confirmed=False)
    lines = [*hours("a", at(3), at(3, 3)), *hours("b", at(4), at(4, 5), "9.6", pricing="Dynamic")]
    books.lines = [*lines, charge("VAT", "22.80", category="Tax")]
    books.invoice = books.bill(books.lines)
    return books


def test_spend_has_planned_run_and_invoiced_side_by_side(february):
    assert picked(
        table(february, "spend", "spend", step="month"), "group", "planned", "run", "assumed", "invoiced"
    ) == [
        ("On demand", "48.00", "72.00", "0.00", "72.00"),
        ("Own", "36.00", "24.00", "12.00", "0.00"),
        ("Spot", "48.00", "48.00", "0.00", "48.00"),
        ("Tax and other charges", "0.00", "0.00", "0.00", "22.80"),
    ]
    for by in ("team", "kind", "provider", "gpu_type"):
        assert sum(
            Decimal(row["invoiced"]) for row in table(february, "spend", "spend", by=by, step="day")
        ) == Decimal("142.8")


def test_chargeback_adds_up_to_the_invoice_and_leaves_assumed_runs_out(february):
    assert picked(table(february, "chargeback", "eur"), "payer", "source", "amount") == [
        ("Language", "Cloudco", "72.00"),
        ("Language", "Own GPUs", "24.00"),
        ("Vision", "Cloudco", "48.00"),
        ("Unallocated: Tax and credits", "Cloudco", "22.80"),
    ]


def test_a_lead_sees_only_their_own_teams(february):
    lead = february.company.lead
    assert {row["payer"] for row in table(february, "chargeback", "eur", lead)} == {"Language"}
    assert {row["group"] for row in table(february, "spend", "spend", lead, by="team")} == {"Language"}
    assert {row["team"] for row in table(february, "forecast", "teams", lead)} == {"Language"}
    assert table(february, "deferral", "jobs", lead) == []


def test_a_closed_month_stays_as_it_is_and_later_changes_are_corrections(february):
    with pytest.raises(Conflict, match="has not ended"):
        month_close(MARCH, by=None, now=timezone.now())
    before = table(february, "chargeback", "eur")
    month_close(FEBRUARY, by=None, now=timezone.now())
    with pytest.raises(Conflict, match="February 2026 is closed"):
        february.decide(february.invoice, "a", status="accepted")
    InternalRate.objects.update(rate=9)
    again = february.bill(
        [replace(line, price=Decimal(20)) if line.resource == "a" else line for line in february.lines]
    )
    assert table(february, "chargeback", "eur") == before
    march = picked(
        table(february, "chargeback", "eur", month="2026-03"), "payer", "for_month", "entry", "amount"
    )
    assert march == [("Language", "2026-02-01", "Correction", "-12.00")]
    invoice_withdraw(again, by=None)
    assert sum(february.chargeback(MARCH).values()) == Decimal("-142.80")


def test_a_saving_has_two_parts_and_reruns_count_against_spot(books):
    company = books.company
    company.quote(
        "0.80", purchase="spot", weekly="Mon-Sun 20:00-06:00", valid_from=Quote.objects.first().valid_from
    )
    stays = [(at(3, 20), at(3, 22)), (at(3, 23), at(3, 26))]
    books.run(0, 0, 10, "spot", stays=stays, waited_seconds=10 * HOUR, lost_seconds=HOUR)
    books.run(at(5), at(5, 1), purchase="spot", is_confirmed=False)
    keys = (
        "paid",
        "rate",
        "interruptions",
        "recomputed_hours",
        "from_timing",
        "from_spot",
        "saving",
        "baseline",
    )
    assert picked(table(books, "deferral", "jobs"), *keys) == [
        ("40.00", "1.0000", "1.00", "10.00", "16.00", "64.00", "80.00", "Quotes")
    ]


def test_a_real_run_is_the_baseline_and_without_any_there_is_no_saving(books):
    books.run(at(2), at(2, 2), name="nightly")
    books.bill(hours("a", at(2), at(2, 2), "22"))
    Quote.objects.filter(purchase="on_demand").update(valid_until=timezone.now().replace(month=2, day=3))
    for name in ("nightly", "new"):
        books.run(at(9), at(9, 2), purchase="spot", name=name)
    assert picked(table(books, "deferral", "jobs"), "job", "saving", "baseline") == [
        ("new", None, "Nothing. Its site had no on-demand price for this GPU type."),
        ("nightly", "24.80", "A real on-demand run"),
    ]


@pytest.mark.parametrize(("finish", "met"), [("11:30", "Yes"), ("11:45", "No")])
def test_a_deadline_is_met_unless_the_planner_calls_the_job_late(books, finish, met):
    company = books.company
    job = company.submit(gpus=256, hours=2, checkpointable=True, deadline="11:30")
    company.plan()
    company.go_to("10:00")
    company.report(job, "started", pool=company.cloud.pools.get(purchase="spot"))
    company.go_to(finish)
    company.report(job, "finished")
    company.go_to("13:00")
    assert picked(table(books, "deferral", "jobs"), "deadline") == [(met,)]
    assert fresh(job).is_late == (met == "No")


def test_more_jobs_need_no_more_queries_for_their_savings(books):
    queries = []
    for _ in range(3):
        books.run(at(9), at(9, 2), purchase="spot")
        with CaptureQueriesContext(connection) as captured:
            rows = table(books, "deferral", "jobs")
        queries.append(len(captured))
    assert (len(rows), queries[2]) == (3, queries[1])


def test_the_forecast_has_a_range_and_is_held_against_the_budget(books):
    Team.objects.update(monthly_rent_budget=1400)
    for day in range(3, 31):
        books.run(at(1, 24 * (day - 1) + 8), at(1, 24 * (day - 1) + 9 + 2 * (day % 2)))
    language, vision = table(books, "forecast", "teams")
    low, expected, high = (float(language[key]) for key in ("low", "expected", "high"))
    assert (language["certain"], language["verdict"], vision["verdict"]) == ("96.00", "Over", "Within")
    assert low < expected == pytest.approx(96 + 28 * 48, rel=0.01)
    assert high - low == pytest.approx(2 * 1.28 * 24 * 28**0.5, rel=0.2)


def test_the_inference_base_load_grows_as_assumed(books):
    books.company.submit(
        "inference", None, None, profile=[{"from": "06:00", "gpus": 40}, {"from": "22:00", "gpus": 10}]
    )
    rows = table(books, "forecast", "inference", growth=10)
    assert [row["rented"] for row in rows[:3]] == ["21900.00", "24090.00", "26499.00"]


def test_the_files_have_the_pages_rows_and_no_formula(february):
    Team.objects.filter(slug="vision").update(name="=1+1")
    browser = february.company.browser(february.company.planner)
    rows = list(
        csv.reader(io.StringIO(browser.get("/reports/chargeback/eur.csv").content.decode("utf-8-sig")))
    )
    assert rows[1] == ["'=1+1", "Cloudco", "2026-02-01", "Charge", "B-2", "48.00", "EUR"]
    sheet = openpyxl.load_workbook(io.BytesIO(browser.get("/reports/chargeback/eur.xlsx").content)).active
    assert (sheet["A2"].data_type, sheet["F2"].value, sheet.max_row) == ("s", 48, len(rows))


@pytest.mark.parametrize(
    "query",
    ["first=x", "first=2026-03-02&last=2026-03-01", "last=9999-12-31", "month=0001-01", "growth=1e9", "by=x"],
)
def test_a_senseless_option_is_named(february, query):
    browser = february.company.browser(february.company.admin)
    pages = [
        browser.get(f"/reports/{name}/?{query}") for name in ("spend", "chargeback", "deferral", "forecast")
    ]
    assert {page.status_code for page in pages} == {200}
    assert any(page.context["filter"].errors for page in pages)


def test_neither_a_commitment_nor_unreported_hours_make_a_saving(books):
    books.run(at(3), at(3, 4), waited_seconds=5 * HOUR, name="covered")
    longer = books.run(at(5), at(5, 4), purchase="spot", is_confirmed=False, name="longer")
    books.bill(
        [
            *hours("a", at(3), at(3, 4), "0", pricing="Committed"),
            *hours("b", at(5), at(5, 12), "9.6", tags=tag(longer), pricing="Dynamic"),
        ]
    )
    assert picked(table(books, "deferral", "jobs"), "job", "saving") == [
        ("longer", None),
        ("covered", "0.00"),
    ]
