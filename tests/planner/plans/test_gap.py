"""How the pages show a plan's gap to its proven bound."""

import pytest

from planner.models import Plan


@pytest.mark.parametrize(
    ("gap", "in_history", "on_its_page"),
    [
        (0.25, "≤\u202f25.0\u202f%", "at most 25.0\u202f% above the best possible"),
        (2.744, "No useful bound", "the proven bound is too weak"),
    ],
)
def test_a_gap_is_given_only_where_the_bound_says_something(company, gap, in_history, on_its_page):
    company.submit()
    plan = company.plan()
    Plan.objects.filter(pk=plan.pk).update(gap=gap)
    browser = company.browser(company.planner)
    history, page = browser.get("/plans/").text, browser.get(plan.get_absolute_url()).text
    assert in_history in history
    assert on_its_page in page
    assert "274.4" not in history + page
