"""On the month's page, a line agrees with the rows behind its link, and the tables with each other."""

from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import pytest

from billing.models import Dispute, MonthMail
from core.models import Installation, Team
from planner.models import Job
from tests.billing.books import FEBRUARY, at, charge
from tests.billing.reports.test_month import february, summed, tables  # noqa: F401
from tests.billing.reports.test_reports import picked
from tests.billing.selectors.test_commitments import commit


@pytest.fixture
def month(february):  # noqa: F811
    return february


def opened(books, url="/reports/month/"):
    page = books.company.browser(books.company.admin).get(url)
    return page.context["result"]


def sections(books, url="/reports/month/"):
    return {each.name: each for each in opened(books, url).sections}


def totals(section, column):
    return {row[section.columns[0].key]: row.get(column) for row in section.totals}


def test_the_rows_behind_a_line_add_up_to_it(month):
    commit(month)
    Job.objects.filter(team=month.company.vision).update(kind="experiment")
    page = sections(month)
    for table, rows, column in [
        ("spend", "charges", "total"),
        ("idleness", "idle", "cost"),
        ("teams", "totals", "confirmed"),
    ]:
        assert len(page[table].rows) > 1
        for line in page[table].rows:
            behind = sections(month, line["url"])[rows].rows
            assert summed(behind, "total" if table == "teams" else column) == (line[column] or 0), line
    for line in page["rates"].rows:
        (behind,) = sections(month, line["url"]).values()
        assert summed(behind.rows, "confirmed") == line["confirmed"] > 0
    jobs = [len(sections(month, line["url"])["jobs"].rows) for line in page["waiting"].rows]
    assert sorted(jobs) == [2, 3]


def test_unallocated_spend_is_explained_and_every_table_reaches_the_confirmed_spend(month):
    company = month.company
    month.close(FEBRUARY.replace(month=1))
    late = charge("Late VAT", "4", category="Tax")
    month.result(month.bill([replace(late, start=at(2, month=1), end=at(3, month=1))], month=1))
    month.dispute(month.invoice, "a", amount=Decimal(30))
    result, page = opened(month), sections(month)
    assert totals(page["spend"], "confirmed") == {"Total": 230}
    assert totals(page["teams"], "confirmed") == {"All teams": 186, "Unallocated": 44, "Total": 230}
    assert totals(page["projects"], "confirmed") == {"All teams": 186}
    assert totals(page["rates"], "confirmed") == {"All": 226, "Corrections": 4, "Total": 230}
    last = page["rates"].rows[-1]
    assert (last["source"], last["confirmed"]) == ("Unallocated, before corrections", 40)
    reasons = sections(month, last["url"])["unallocated"].rows
    assert [(row["reason"], row["charged"], row["corrections"]) for row in reasons] == [
        ("Disputed", 30, 0),
        ("Tax and credits", 10, 4),
    ]
    (note,) = (each for each in result.notes if "no team" in each)
    assert "€44.00 is unallocated" in note and note.endswith(
        "disputed €30.00, tax and credits €14.00 after corrections."
    )
    assert totals(sections(month, "/reports/month/?rows=claims")["claims"], "claimed") == {"Total in EUR": 30}
    assert "no team" not in company.browser(company.lead).get("/reports/month/").text


def test_a_dispute_that_is_refused_after_closing_is_shown_once_more(month):
    company = month.company
    month.dispute(month.invoice, "a", amount=Decimal(30))
    month.close(FEBRUARY)
    company.clock.shift(timedelta(minutes=1))
    company.browser(company.admin).post(f"/bills/disputes/{Dispute.objects.get().pk}/", {"state": "refused"})
    month.result(month.invoice)
    assert picked(tables(month)["claims"], "state", "outstanding") == [("Open", "30.00")]
    assert picked(tables(month, "2026-03")["claims"], "state", "outstanding") == [("Refused", "0.00")]
    company.clock.shift(timedelta(days=31))
    month.close(FEBRUARY.replace(month=3))
    assert tables(month, "2026-04")["claims"] == []


def test_the_budget_figure_has_its_line_when_a_team_has_no_budget(month):
    Team.objects.filter(pk=month.company.vision.pk).update(monthly_rent_budget=None)
    (figure,) = (each for each in opened(month).figures if each.label == "Rent against budget")
    rents = totals(sections(month, figure.url)["budgets"], "rent")
    assert figure.hint == "€96.00 of €100"
    assert (rents["Teams with a budget"], rents["All teams"]) == (96, Decimal("151.20"))


def test_short_waits_are_not_rounded_away_and_a_median_of_nothing_is_explained(books):
    for day, waited in enumerate([0, 0, 900], 3):
        books.run(at(day), at(day, 1), purchase="own", waited_seconds=waited)
    result = opened(books)
    (figure,) = (each for each in result.figures if each.label == "Median wait")
    assert (figure.value, figure.hint) == ("0 min", "2 of 3 jobs started at once, 90\u202f% within 15 min")
    ((_, cells),) = sections(books)["waiting"].shown_totals()
    assert [text for _, text in cells[2:4]] == ["0.00", "0.25"]


def test_the_charts_panels_are_named(month):
    chart = sections(month)["months"].chart
    page = month.company.browser(month.company.admin).get("/reports/month/").text
    assert '"text":"Own GPUs"' in page.replace(": ", ":") and '"text":"Rented and other"' in page.replace(
        ": ", ":"
    )
    assert '"~s"' not in page  # Amounts this small get no SI prefix.
    estimated = [row[0] for row in chart.table if "Estimated" in row[0]]
    assert estimated == ["Own GPUs: Estimated", "Rented and other: Estimated"]


def test_recipients_can_be_pasted_from_a_mail_program_and_closing_says_that_it_mails(books, settings):
    browser, settings.SENDS_EMAIL = books.company.browser(books.company.admin), True
    refused = browser.post("/reports/e-mail/", {"recipients": "a@example.org Bo <b@example.org>"})
    assert "is not an e-mail address" in refused.text
    pasted = '"Lee, Ann" <ann@example.org>; Bo Berg <bo@example.org>\r\nANN@example.org'
    browser.post("/reports/e-mail/", {"recipients": pasted})
    assert MonthMail.load().recipients == ["ann@example.org", "bo@example.org"]
    page = browser.post("/reports/chargeback/close/", {"month": "2026-02"}, follow=True)
    assert "February 2026 is closed, and on its way to 2 recipients." in page.text


def test_the_demo_does_not_ask_for_a_mail_server_that_it_would_ignore(books):
    books.close(FEBRUARY)
    company = books.company
    browser = company.browser(company.admin)  # Signing in outside the demo's settings clears the flag.
    Installation.objects.update(is_demo=True)
    answer = company.api(company.admin).post("/api/v1/closed-months/send/", {"month": "2026-02"})
    assert answer.json()["detail"] == "The demo sends no e-mail."
    assert "EMAIL_URL" not in browser.get("/reports/e-mail/").text
