from decimal import Decimal

import pytest
from django.utils import timezone

from billing.models import BillRule
from billing.selectors import rule_effects
from core.services import audit
from tests.billing.books import FEBRUARY, at, charge, hours
from tests.planner.jobs.test_confirmations import agree

USUAL = {"Language": 48, "Vision": 24, "Tax and credits": 10, "Outside gpuplan": 28}


@pytest.fixture
def invoice(books):
    return books.bill(
        [
            *hours("a", at(3), at(3, 2), tags='{"gpuplan-team": "language"}'),
            *hours("b", at(3), at(3, 1), tags='{"gpuplan-team": "vision", "env": "test"}'),
            charge("Bucket", 9, service="Store", tags='{"env": "live"}'),
            charge("Queue", 19, service="Queue"),
            charge("VAT", 10, category="Tax", service="Tax"),
        ]
    )


def add(books, field, value, effect):
    return audit.save(BillRule(field=field, value=value, effect=effect, team=books.company.vision), by=None)


def test_each_rule_moves_only_what_it_names_as_its_preview_said(books, invoice):
    for field, value, effect, lines, machines, moves in (
        ("service", "Store", "team", 1, 0, {"Vision": 9, "Outside gpuplan": -9}),
        ("service", "Store", "team_in_scope", 0, 0, {}),
        ("service", "Store", "include", 1, 0, {"Without a team": 9, "Outside gpuplan": -9}),
        ("tag", "env=test", "exclude", 1, 1, {"Vision": -24, "Outside gpuplan": 24}),
    ):
        rule = BillRule(field=field, value=value, effect=effect, team=books.company.vision)
        rule.full_clean()
        seen = rule_effects.rule_effect(rule, timezone.now())
        assert (seen.lines, seen.machines) == (lines, machines)
        assert {each.team or each.unallocated: each.amount for each in seen.moves} == moves
        audit.save(rule, by=None)
        expected = {name: USUAL.get(name, 0) + moves.get(name, 0) for name in USUAL | moves}
        assert books.payers(invoice) == {name: amount for name, amount in expected.items() if amount}
        audit.delete(rule, by=None)


def test_a_more_detailed_charge_overrules_an_exclusion(books, invoice):
    add(books, "service", "Store", "exclude"), add(books, "service", "Store", "team")
    assert books.payers(invoice) == USUAL
    add(books, "tag", "env=live", "team")
    assert books.payers(invoice)["Vision"] == 33


def test_a_large_invoice_gets_an_estimate(books, invoice, monkeypatch):
    monkeypatch.setattr(rule_effects, "MATCHED_LINES", 1)
    seen = rule_effects.rule_effect(BillRule(field="tag", value="env=test", effect="exclude"), timezone.now())
    assert (seen.is_estimate, seen.machines, [each.amount for each in seen.moves]) == (True, 1, [-24, 24])


def test_tax_is_shared_in_proportion_and_follows_a_refused_amount(books, invoice):
    add(books, "kind", "tax", "share")
    shared = {"Language": Decimal("52.8"), "Vision": Decimal("26.4"), "Outside gpuplan": 28}
    shared["Shared costs that fall on no team"] = Decimal("2.8")
    assert books.payers(invoice) == shared
    dispute = books.dispute(invoice, "a", amount=Decimal("3.33"))
    assert (books.payers(invoice)["Language"], sum(books.payers(invoice).values())) == (Decimal("49.14"), 110)
    books.close(FEBRUARY)
    books.settle(dispute, "refused")
    assert books.payers(invoice) == shared


def test_the_form_and_the_api_show_the_effect_first(books, invoice):
    browser, api = books.company.browser(books.company.admin), books.company.api(books.company.admin)
    fields = {"field": "service", "value": "Store", "effect": "team", "team": books.company.vision.pk}
    asked = browser.post("/bills/rules/add/", fields)
    assert ("February 2026, Vision: +€9.00" in asked.text, BillRule.objects.exists()) == (True, False)
    agree(browser, asked)
    rule = BillRule.objects.get()
    assert "Vision: +€10.00" in browser.post(f"/bills/rules/{rule.pk}/", fields | {"value": "Queue"}).text
    assert "Vision: −€9.00" in browser.post(f"/bills/rules/{rule.pk}/delete/").text
    seen = api.post("/api/v1/bill-rules/preview/", {"rule": rule.pk, "delete": True}, format="json").json()
    assert (seen["lines"], seen["moves"][0]["amount"]) == (1, "-9.00")
    wrong = api.post("/api/v1/bill-rules/preview/", {"field": "kind", "value": "vat", "effect": "share"})
    assert (wrong.status_code, BillRule.objects.get().value) == (400, "Store")
