"""A form that was opened before someone else's change."""

import pytest

from core.models import Role
from planner.models import PlanningRules
from tests.company import fresh, local
from tests.html_forms import form_in, open_form


@pytest.fixture
def browser(company):
    return company.browser(company.admin)


def test_it_does_not_reactivate_a_user_nor_give_back_a_team(company, browser):
    lead = company.lead
    form = open_form(browser, f"/settings/users/{lead.pk}/")
    company.api(company.admin).patch(f"/api/v1/users/{lead.pk}/", {"is_active": False, "teams": ["vision"]})
    assert form.send(browser, role=Role.PLANNER).status_code == 302
    lead = fresh(lead)
    assert (lead.role, lead.is_active, lead.teams.get()) == (Role.PLANNER, False, company.vision)


def test_it_keeps_a_budget_that_was_set_meanwhile(company, browser):
    form = open_form(browser, "/settings/rules/")
    company.rules(daily_rent_budget=500, review_first=True)
    form.send(browser, max_pauses="3")
    rules = PlanningRules.load()
    assert (rules.max_pauses, rules.daily_rent_budget, rules.review_first) == (3, 500, True)


def test_it_keeps_a_jobs_new_deadline(company, browser):
    job = company.submit()
    form = open_form(browser, f"/jobs/{job.pk}/edit/")
    company.api(company.lead).patch(f"/api/v1/jobs/{job.pk}/", {"deadline": "2026-03-03T18:00"})
    form.send(browser, name="renamed")
    assert (fresh(job).name, fresh(job).deadline) == ("renamed", local("18:00"))


def test_it_does_not_shrink_a_pool_that_has_grown(company, browser):
    form = open_form(browser, f"/fleet/pools/{company.pool.pk}/")
    api = company.api(company.planner)
    api.post("/api/v1/racks/", {"pool": company.pool.slug, "num_gpus": 8})
    form.send(browser, lead_minutes="15")
    pool = api.get(f"/api/v1/pools/{company.pool.pk}/").json()
    assert (pool["gpus"], pool["lead_minutes"]) == (136, 15)


def test_a_field_that_both_changed_is_saved_only_after_a_second_look(company, browser):
    form = open_form(browser, "/settings/rules/")
    company.rules(max_pauses=2, resume_minutes=30)
    answer = form.send(browser, max_pauses="3")
    assert "this was changed to: 2." in answer.text
    assert PlanningRules.load().max_pauses == 2
    form_in(answer).send(browser)
    assert (PlanningRules.load().max_pauses, PlanningRules.load().resume_minutes) == (3, 30)


def test_a_box_can_be_unticked_and_a_value_cleared(company, browser):
    company.rules(daily_rent_budget=500, review_first=True)
    form = open_form(browser, "/settings/rules/")
    form.send(browser, daily_rent_budget="", review_first=[])
    assert (PlanningRules.load().daily_rent_budget, PlanningRules.load().review_first) == (None, False)


def test_a_damaged_form_changes_nothing(company, browser):
    answer = open_form(browser, "/settings/rules/").send(browser, shown_values="[1]", max_pauses="3")
    assert ("This form is damaged" in answer.text, PlanningRules.load().max_pauses) == (True, 1)


def test_going_back_to_undo_a_save_is_not_taken_for_no_change(company, browser):
    company.rules(daily_rent_budget=222)
    form = open_form(browser, "/settings/rules/")
    form.send(browser, daily_rent_budget="99999", max_pauses="3")
    answer = form.send(browser, max_pauses="3")
    assert "this was changed to: 99999." in answer.text
    form_in(answer).send(browser)
    assert (PlanningRules.load().daily_rent_budget, PlanningRules.load().max_pauses) == (222, 3)
