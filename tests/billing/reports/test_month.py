"""The month on one page: figures worked out by hand, their agreement with other reports, and closing."""

import io
import re
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from html import unescape

import openpyxl
import pytest
from django.core import mail
from django.utils import timezone

from billing.models import BillRule, ClosedMonth, InternalRate, MonthMail
from billing.selectors.commitments import commitment_uses
from core.models import Delivery, Role, Team
from core.services.notifications import deliver_due
from core.slots import HOUR, to_datetime
from fleet.models import ExchangeRate, Rack
from gpuplan.demo.focus import machine_lines
from gpuplan.demo.history import PastJob, record_history
from planner.models import IdleCost, Job, TopUp
from planner.usage.utilization import use_since
from tests.billing.books import FEBRUARY, at, charge, hours, tag
from tests.billing.reports.test_reports import picked
from tests.billing.selectors.test_commitments import commit
from tests.planner.usage.measuring import node, ran, scrapes

AMOUNTS = ("confirmed", "uninvoiced", "assumed")


def tables(books, month="2026-02", report="month", user=None, **options):
    query = ({"month": month} if month else {}) | options
    answer = books.company.api(user or books.company.admin).get(f"/api/v1/reports/{report}/", query)
    assert answer.status_code == 200, answer.json()
    return answer.json()["tables"]


def figures(books, month="2026-02", user=None):
    page = books.company.browser(user or books.company.admin).get("/reports/month/", {"month": month})
    return {each.label: (each.value, each.hint) for each in page.context["result"].figures}


def summed(rows, column):
    return sum(Decimal(row[column] or 0) for row in rows)


def spend(found):
    return {row["purchase"]: tuple(Decimal(row[name]) for name in AMOUNTS) for row in found["spend"]}


@pytest.fixture
def february(books):
    """Own GPUs cost 1.50 an hour, and 0.50 when they idle. The invoice ends with the 6th.

    Language: 64 own hours (96.00), 24 on demand (72.00), and 8 more on the 20th (24.00, not invoiced).
    Vision: 40 as spot (48.00), 16 own ones that are assumed (24.00). Tax is 10.00. January had 12.00.
    """
    company = books.company
    Rack.objects.update(added_at=to_datetime(at(1, month=1)))
    InternalRate.objects.create(gpu_type=company.h100, rate=Decimal("1.5"))
    IdleCost.objects.create(gpu_type=company.h100, ownership=Decimal("0.5"))
    Team.objects.update(monthly_rent_budget=50)
    TopUp.objects.create(team=company.language, amount=50, month=FEBRUARY, state="approved")

    def due(day, hour, **more):
        return {"deadline": to_datetime(at(day, hour)), **more}

    books.run(at(10, month=1), at(10, 1, month=1), purchase="own")
    books.run(at(5), at(5, 8), purchase="own", waited_seconds=HOUR, fields=due(5, 8, project="=atlas"))
    rented = books.run(at(3), at(3, 3), waited_seconds=2 * HOUR, fields=due(3, 2, project="=atlas"))
    books.run(at(20), at(20, 1), waited_seconds=10 * HOUR)
    spot = books.run(at(6), at(6, 5), purchase="spot", team=company.vision, fields=due(7, 0))
    books.run(at(8), at(8, 2), purchase="own", team=company.vision, is_confirmed=False)
    books.lines = [
        *hours("a", at(3), at(3, 3), tags=tag(rented)),
        *machine_lines(spot, "b", is_tagged=True),
        charge("VAT", "10", category="Tax"),
    ]
    books.invoice = books.bill(books.lines)
    return books


def test_the_figures_are_those_worked_out_by_hand(february):
    found = tables(february)
    assert spend(found) == {
        "Own": (96, 0, 24),
        "Committed": (0, 0, 0),
        "On demand": (72, 24, 0),
        "Spot": (48, 0, 0),
        "Tax and other": (10, 0, 0),
    }
    assert picked(found["months"], "month", "confirmed", "estimated", "rent", "budget") == [
        ("2026-01-01", "12.00", "0.00", "0.00", "100.00"),
        ("2026-02-01", "226.00", "48.00", "151.20", "150.00"),  # Budgets count spot with 15 % more.
    ]
    assert picked(found["teams"], "team", "gpu_hours", "confirmed", "estimated", "rent", "budget") == [
        ("Language", "88.00", "168.00", "24.00", "96.00", "100.00"),
        ("Vision", "40.00", "48.00", "24.00", "55.20", "50.00"),
    ]
    assert picked(found["projects"], "project", "gpu_hours", "confirmed") == [
        ("=atlas", "88.00", "168.00"),
        ("No project", "40.00", "48.00"),
    ]
    assert figures(february) == {
        "Confirmed spend": ("€226", "All of January: €12.00 confirmed"),
        "Estimated, in addition": ("€48.00", "€24.00 not invoiced, €24.00 assumed"),
        "Rent against budget": ("100.8\u202f%", "€151 of €150; 1 over budget"),
        "Cost per GPU hour": ("€1.77", "Over 128 confirmed GPU hours"),
        # 80 of 128 × 672 hours, and the others at 0.50.
        "Own GPUs allocated": ("0.1\u202f%", "20.0\u202f% of that assumed. Use inside jobs is not measured"),
        "Cost of idleness": ("€42,968", "Estimated, for 85,936 GPU hours"),
        "Median wait": ("1 h", "90\u202f% of 5 jobs started within 10 h"),
        "Deadlines met": ("66.7\u202f%", "2 of 3"),
    }
    jobs = tables(february, rows="jobs")["jobs"]
    assert picked(jobs, "waited_hours", "deadline")[:3] == [("2.00", "No"), ("10.00", None), ("1.00", "Yes")]


def test_it_agrees_with_the_chargeback_the_spend_report_and_the_forecast(february):
    found, charged = tables(february), tables(february, report="chargeback")["totals"]
    assert (
        summed(found["spend"], "confirmed")
        == summed(found["charges"], "confirmed")
        == summed(charged, "total")
    )
    assert picked(found["teams"], "team", "confirmed") == picked(charged, "payer", "total")[:2]
    assert summed(found["rates"], "gpu_hours") == summed(charged, "own_hours") + summed(
        charged, "rented_hours"
    )
    project = tables(february, report="chargeback", by="project", project="=atlas")["totals"]
    assert Decimal(found["projects"][0]["confirmed"]) == summed(project, "total")
    days = {"first": "2026-02-01", "last": "2026-02-28", "step": "month"}
    by_purchase = {row["group"]: row for row in tables(february, "", "spend", **days)["spend"]}
    for name, column in {"On demand": "invoiced", "Spot": "invoiced", "Own": "run"}.items():
        assert spend(found)[name][0] == Decimal(by_purchase[name][column])
    february.run(at(2, month=3), at(2, 1, month=3))
    forecast = tables(february, "", "forecast")
    assert tables(february)["outlook"] == forecast["outlook"][:3]
    assert Decimal(forecast["outlook"][0]["rent"]) == summed(forecast["teams"], "expected")
    assert summed(tables(february, "2026-03")["teams"], "rent") == summed(forecast["teams"], "certain") == 24


def test_the_outlook_continues_the_last_28_days_and_counts_commitments_to_their_end(february):
    commit(february)
    march, april, may = tables(february)["outlook"]
    # From 3 February on, there were 120.00 on own GPUs and 151.20 of rent.
    assert picked([april, may], "own", "rent", "budget") == [
        ("128.57", "162.00", "100.00"),
        ("132.86", "167.40", "100.00"),
    ]
    # It ends with March in UTC, two hours into April here. March has 743 hours.
    assert [row["committed"] for row in (march, april, may)] == ["5944.00", "16.00", "0.00"]
    assert "outlook" not in tables(february, "2026-01")


def test_a_commitment_counts_at_its_share_of_the_month_before_and_after_its_invoice(books):
    pool = commit(books).quote.site.pools.get(product="Deal")
    (run,) = record_history([PastJob("job", books.company.language, pool, 8, [(at(3), at(3, 10))])])
    found = tables(books)
    assert spend(found)["Committed"] == (0, 672 * 8, 0)
    assert picked(found["teams"], "estimated", "rent") == [("80.00", "0.00")]

    covered = [
        replace(line, pricing="Committed", amortized=Decimal(8))
        for line in machine_lines(run, "a", is_tagged=True)
    ]
    fee = charge("Reservation fee", "10000", category="Purchase", amortized=Decimal(672 * 8 - 80))
    books.result(books.bill([*covered, fee]))
    found = tables(books)
    assert spend(found)["Committed"] == (672 * 8, 0, 0)
    assert picked(found["teams"], "team", "confirmed") == [("Language", "80.00")]
    page = books.company.browser(books.company.admin).get("/reports/month/?rows=charges").text
    assert "also has €4,624 of fees paid in advance" in page
    (use,) = commitment_uses(timezone.now())
    (row,) = found["commitments"]
    assert (row["price"], Decimal(row["waste"])) == ("5376.00", use.waste)
    assert float(row["used_percent"]) == round(100 * use.share_used, 2)


def test_foreign_invoices_shared_costs_and_unrelated_charges_still_add_up_to_the_chargeback(books):
    vision = books.company.vision
    first, second = books.run(at(3), at(3, 1)), books.run(at(4), at(4, 2), purchase="spot", team=vision)
    BillRule.objects.create(field="kind", value="tax", effect="share")
    BillRule.objects.create(field="service", value="Mail", effect="exclude")
    lines = [*machine_lines(first, "a", is_tagged=True), *machine_lines(second, "b", is_tagged=True)]
    books.bill(
        [*lines, charge("VAT", "10", category="Tax"), charge("Mail", "7", service="Mail")], currency="USD"
    )
    assert summed(tables(books)["spend"], "total") == 0
    assert (
        "no exchange rate from USD" in books.company.browser(books.company.admin).get("/reports/month/").text
    )

    ExchangeRate.objects.create(day=FEBRUARY, currency="USD", per_euro=Decimal("1.1"))
    found, charged = tables(books), tables(books, report="chargeback")["totals"]
    inside = [row for row in charged if "Outside" not in row["payer"]]
    assert len(inside) == len(charged) - 1
    assert summed(found["spend"], "confirmed") == summed(inside, "total")
    assert [spend(found)[name][0] for name in ("Committed", "On demand", "Spot")] == [
        0,
        Decimal("21.82"),
        Decimal("17.45"),
    ]


def test_measured_use_is_the_months_part_of_what_the_efficiency_page_has(books, take):
    company = books.company
    Rack.objects.update(added_at=to_datetime(at(1, month=1)))
    IdleCost.objects.create(gpu_type=company.h100, ownership=Decimal(2))
    ran(company, "2026-02-28 23:00", "2026-03-01 04:00", 8, nodes=[(host := node(company), 8)])
    take("metrics", scrapes("2026-02-28 23:00", "2026-03-01 04:00", [0.25] * 8, Hostname=host.name))
    months = [tables(books, month) for month in ("2026-02", "2026-03")]
    assert picked(months[0]["pools"], "measured", "busy_percent") == [("16.00", "25.00")]
    costs = [row["cost"] for each in months for row in each["idleness"] if row["cause"] == "Idle inside jobs"]
    assert costs == ["24.00", "36.00"]
    assert use_since(company.admin, at(1), timezone.now()).total.idle_cost == 60


def test_a_job_waits_from_the_end_of_those_before_it_and_only_its_first_start_counts(books):
    first = books.run(at(3), at(3, 4), purchase="own")
    books.run(at(3, 5), at(3, 6), purchase="own", waited_seconds=5 * HOUR).job.after.add(first.job)
    stays = [(at(30, month=1), at(31, month=1)), (at(2), at(3))]
    books.run(0, 0, purchase="own", stays=stays, waited_seconds=99 * HOUR)
    never, cancelled = books.company.submit(), books.company.submit()
    Job.objects.filter(pk__in=[never.pk, cancelled.pk]).update(deadline=to_datetime(at(9)))
    Job.objects.filter(pk=cancelled.pk).update(state="cancelled")
    assert picked(tables(books)["waiting"], "started", "long_wait", "due", "met") == [
        ("2.00", "1.00", "1.00", "0.00")
    ]


def test_a_closed_months_money_never_changes_and_the_next_month_has_what_came_later(february):
    company = february.company
    commit(february)
    february.dispute(february.invoice, "a", amount=Decimal(30))
    before = tables(february)
    assert picked(before["disputes"], "claimed", "recovered", "outstanding") == [("30.00", "0.00", "30.00")]
    february.close(FEBRUARY)
    company.clock.shift(timedelta(minutes=1))

    Team.objects.update(monthly_rent_budget=1)
    IdleCost.objects.update(ownership=9)
    Rack.objects.update(num_gpus=8)
    february.run(at(9), at(9, 1), purchase="own")
    february.run(at(21), at(21, 1))
    cheaper = [replace(line, price=Decimal(20)) if line.resource == "a" else line for line in february.lines]
    february.result(february.bill(cheaper))
    after = tables(february)
    assert {name for name in before if before[name] != after[name]} == {"months", "waiting", "outlook"}
    assert after["months"][1:] == before["months"][1:]  # January is open, and has the new budgets.

    march = tables(february, "2026-03")
    assert picked(march["disputes"], "claimed", "recovered", "outstanding") == [("0.00", "12.00", "18.00")]
    corrections = [row for row in march["charges"] if row["purchase"] == "Corrections"]
    assert picked(corrections, "provider", "confirmed") == [("", "12.00"), ("Cloudco", "-12.00")]
    company.clock.shift(timedelta(days=31))
    february.close(FEBRUARY.replace(month=3))
    april = tables(february, "2026-04")["disputes"]
    assert picked(april, "claimed", "recovered", "outstanding") == [("0.00", "0.00", "18.00")]


def test_a_month_that_was_closed_without_a_summary_shows_its_chargeback(february):
    february.close(FEBRUARY)
    ClosedMonth.objects.update(summary=None)
    found = spend(tables(february))
    assert (found["Own"], found["Invoices, not split"], found["Spot"]) == ((96, 0, 0), (130, 0, 0), (0, 0, 0))
    assert figures(february)["Rent against budget"] == ("–", "Not recorded")


def test_a_viewer_can_follow_every_link_and_a_lead_sees_only_their_team(february):
    company = february.company
    commit(february)
    february.dispute(february.invoice, "b", amount=Decimal(8))
    browser, links = company.browser(company.person("reader", Role.VIEWER)), ["/reports/month/"]
    for link in links:
        page = browser.get(link)
        assert page.status_code == 200, link
        if link == links[0] or ("rows=" in link and page["Content-Type"].startswith("text/html")):
            found = re.findall(
                r'<a [^>]*href="(/[^"#]*)', page.text.partition('class="tabs"')[2].partition("</nav>")[2]
            )
            links += [
                each
                for each in dict.fromkeys(map(unescape, found))
                if each not in links and "xlsx" not in each
            ]
    assert {"charges", "budgets", "pools", "idle", "jobs", "claims", "unallocated"} == set(
        re.findall(r"rows=(\w+)", " ".join(links))
    )

    found = tables(february, user=company.lead)
    assert summed(found["spend"], "confirmed") == 168
    assert not re.search("Vision|Deal|Unallocated|42968", str(found))
    for rows in ("claims", "unallocated"):
        assert tables(february, user=company.lead, rows=rows) == {}
    assert {row["team"] for row in tables(february, user=company.lead, rows="jobs")["jobs"]} == {"Language"}


def test_closing_mails_the_page_with_its_workbook(february, settings):
    company, settings.SENDS_EMAIL = february.company, True
    api = company.api(company.admin)
    assert (
        api.patch("/api/v1/month-mail/", {"recipients": ["cfo@example.org"]}, format="json").status_code
        == 200
    )
    february.close(FEBRUARY)
    deliver_due(now=timezone.now())
    (sent,) = mail.outbox
    assert (sent.to, sent.subject) == (["cfo@example.org"], "GPU costs and use in February 2026")
    assert "Confirmed spend: €226" in sent.body and "/reports/month/?month=2026-02" in sent.body
    download = company.browser(company.admin).get("/reports/month/workbook.xlsx").content
    mailed, downloaded = (
        {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(io.BytesIO(each))}
        for each in (sent.attachments[0].content, download)
    )
    assert mailed == downloaded
    assert mailed["Spend"][-1] == ("Total", 226, 24, 24, 274, 12, "EUR")
    again = api.post("/api/v1/closed-months/send/", {"month": "2026-02"})
    assert (again.json()["recipients"], Delivery.objects.count()) == (["cfo@example.org"], 1)


def test_mail_is_refused_with_its_cause(books, settings):
    api = books.company.api(books.company.admin)

    def refusal():
        return api.post("/api/v1/closed-months/send/", {"month": "2026-02"}).json()["code"]

    assert refusal() == "not_closed"
    books.close(FEBRUARY)
    assert refusal() == "no_email"
    settings.SENDS_EMAIL = True
    assert refusal() == "no_recipients"
    page = books.company.browser(books.company.admin).post(
        "/reports/e-mail/", {"recipients": "a@example.org, b"}
    )
    assert "“b” is not an e-mail address" in page.text
    assert not MonthMail.load().recipients and not Delivery.objects.exists()


def test_an_empty_month_says_what_fills_it_and_a_bad_one_is_refused(books):
    browser = books.company.browser(books.company.admin)
    page = browser.get("/reports/month/").text
    assert "Nothing is recorded for February 2026" in page and "Upload an invoice" in page
    for query, error in {
        "month=2026-04": "has not begun",
        "month=x": "2026-03.",
        "rows=x": "Choose charges",
        "rows=idle&part=spot": "Choose no_job",
        "part=spot": "have parts",
    }.items():
        assert error in browser.get(f"/reports/month/?{query}").text
