"""A rule that is changed later makes no correction for a closed month."""

from datetime import date, timedelta

from django.utils import timezone

from billing.models import BillRule
from billing.selectors.rule_effects import rule_effect
from core.services import audit
from tests.billing.books import FEBRUARY, MARCH, at, hours


def charged_to(team):
    return BillRule(field="service", value="Compute", team=team)


def by_team(books, month):
    return {key.team_id: amount for key, amount in books.chargeback(month).items()}


def test_a_re_issue_is_matched_under_the_rules_of_its_closed_month(books):
    vision = books.company.vision
    rule = audit.save(charged_to(vision), by=None)
    books.bill(hours("vm", at(3), at(3, 5)))
    books.close(FEBRUARY)
    audit.delete(rule, by=None)
    books.result(books.bill(hours("vm", at(3), at(3, 6))))
    assert (by_team(books, FEBRUARY), by_team(books, MARCH)) == ({vision.pk: 120}, {vision.pk: 24})


def test_a_late_invoice_follows_the_rules_until_the_month_that_holds_it_is_closed(books):
    company = books.company
    books.close(date(2026, 1, 1))
    company.clock.shift(timedelta(minutes=1))
    late = books.bill(hours("vm", at(3, 0, 1), at(3, 5, 1)), month=1)
    rule = audit.save(charged_to(company.vision), by=None)
    assert books.payers(late) == {"Vision": 120}
    company.clock.shift(timedelta(minutes=1))
    books.close(FEBRUARY)
    rule.team = company.language
    assert rule_effect(rule, timezone.now()).moves == []
    audit.save(rule, by=None)
    assert (books.payers(late), by_team(books, MARCH)) == ({"Vision": 120}, {})
