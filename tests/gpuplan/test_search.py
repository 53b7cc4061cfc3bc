"""Each role's first page, the menu and the search."""

from datetime import date, timedelta
from decimal import Decimal

import pytest
from django.utils import timezone

from fleet.models import ExchangeRate, Quote
from tests.billing.books import at, focus, hours
from tests.company import local


def first_page(company, user):
    return company.browser(user).get("/start/", follow=True)


def test_each_role_lands_on_its_own_question(company):
    company.submit()
    company.plan()
    pages = [first_page(company, user) for user in (company.lead, company.planner, company.admin)]
    assert [page.redirect_chain[-1][0] for page in pages] == ["/upcoming/", "/", "/check-up/"]
    assert "Today is covered" in pages[1].text


@pytest.mark.parametrize("role", ["lead", "planner", "admin"])
def test_before_the_first_job_everyone_lands_on_the_first_steps(company, role):
    assert "Welcome to gpuplan" in first_page(company, getattr(company, role)).text


def test_a_late_important_job_leaves_the_day_uncovered(company):
    company.stop_renting()
    for _ in range(2):
        company.submit(gpus=128, hours=2, deadline="12:00", important=True)
    company.plan()
    page = company.browser(company.planner).get("/").text
    assert "Today is not covered" in page and "Only 1 of 2" in page


def test_coming_up_lists_late_jobs_then_the_next_to_start_and_explains_as_their_pages_do(company):
    company.stop_renting()
    running = company.submit(gpus=64, hours=3, name="running", urgent=True)
    company.plan()
    company.go_to("09:30")
    later = company.submit(gpus=8, name="later", not_before="15:00")
    sweep = company.submit("experiment", 8, 1, name="sweep", count=3)
    late = company.submit(gpus=128, hours=2, name="late", deadline="12:00")
    company.submit(gpus=8, team=company.vision)
    company.plan()
    answer = company.browser(company.lead).get("/upcoming/")
    rows = answer.context["rows"]
    assert [job for job, _ in rows] == [late, sweep, later, running]
    assert [why.text for _, why in rows] == [company.why(job).text for job, _ in rows]
    assert answer.context["counts"] == {"late": 1, "waiting": 3, "running": 1}
    for query, names in {"show=late": ["late"], "q=swe": ["sweep"], "whose=mine": []}.items():
        found = company.browser(company.lead).get(f"/upcoming/?{query}").context["rows"]
        assert [job.name for job, _ in found] == names


def test_the_check_up_says_what_is_wrong_with_the_prices(company):
    def problems():
        (row,) = company.browser(company.admin).get("/check-up/").context["prices"]
        return row.problems

    assert problems() == []
    Quote.objects.filter(pk=company.spot.pk).update(observed_at=timezone.now() - timedelta(days=90))
    Quote.objects.filter(pk=company.on_demand.pk).update(currency="USD", valid_until=local("23:00"))
    stale, ending, rate = problems()
    assert stale.startswith("1 offer not seen for over")
    assert (ending, rate) == ("1 offer ending within 7 days", "No exchange rate for USD")
    ExchangeRate.objects.create(day=date(2025, 1, 2), currency="USD", per_euro=Decimal("1.1"))
    assert problems()[-1] == "The exchange rate for USD is of 2025-01-02"
    Quote.objects.update(valid_until=local("09:00"))
    assert problems() == ["No valid price"]


def test_the_check_up_misses_last_months_bill_and_then_asks_to_review_it(company, take):
    def page():
        return company.browser(company.admin).get("/check-up/").text

    company.submit(gpus=256)
    company.plan()
    assert "No invoice is open" in page()
    company.go_to("2026-04-02 09:00")
    assert "Some invoices for March are missing" in page()
    take("invoice", focus(hours("unknown-machine", at(20, month=3), at(21, month=3)), month=3))
    assert "1 invoice to review" in page() and "no invoice is uploaded" not in page()


def test_the_search_finds_only_what_the_role_may_open(company):
    own, other = company.submit(name="rack test"), company.submit(name="rack secret", team=company.vision)

    def found(user, words):
        context = company.browser(user).get("/search/", {"q": words}).context
        return [way for way, _ in context["pages"]], context["jobs"]

    assert found(company.lead, "RACK") == ([], [own])
    assert found(company.planner, "RACK") == (["Fleet → Racks"], [other, own])
    assert [found(company.lead, job.pk)[1] for job in (own, other)] == [[own], []]
    for nonsense in ("9" * 40, "²", "<script>"):
        assert found(company.admin, nonsense) == ([], [])


def test_the_link_to_a_teams_waiting_jobs_opens_as_many_as_it_says(company):
    single, sweep = company.submit(), company.submit(count=3)
    company.submit(not_before="15:00")
    company.submit("inference", 8, 6)
    company.submit(team=company.vision)
    browser = company.browser(company.planner)
    assert '?show=ready&amp;team=language">4 jobs<' in browser.get(f"/teams/{company.language.pk}/").text
    listed = browser.get("/jobs/?show=ready&team=language").context["table"].data
    assert set(listed) == {single, *sweep.members.all()}


def test_a_sweeps_size_leaves_out_its_cancelled_jobs(company):
    sweep, browser = company.submit(count=12), company.browser(company.planner)
    browser.post(f"/jobs/{sweep.members.first().pk}/cancel/")
    assert "×11<" in browser.get("/jobs/").text
    browser.post(f"/jobs/{sweep.members.last().pk}/cancel/")
    assert "×10<" in browser.get("/upcoming/").text


def test_the_api_refuses_a_search_of_too_many_words_and_ignores_repeats(company):
    def found(words):
        return company.api(company.planner).get("/api/v1/sites/", {"search": " ".join(words)})

    assert [site["name"] for site in found(["north"] * 2000).json()["results"]] == ["North"]
    refused = found(map(str, range(2000)))
    assert refused.status_code == 400 and "at most 50 words" in refused.text
