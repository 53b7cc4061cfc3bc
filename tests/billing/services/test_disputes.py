from collections import Counter
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError

from billing.models import BillRule, Dispute, Item
from billing.selectors.disputes import open_amounts
from billing.services.decisions import decisions_carry
from billing.services.invoices import invoice_withdraw
from core.errors import Conflict
from core.models import ChangeRecord
from core.services import audit
from planner.models import Rental
from tests.billing.books import FEBRUARY, MARCH, at, charge, hours
from tests.company import fresh

VISION = '{"gpuplan-team": "vision"}'


def day(length=24):
    return hours("vm", at(3), at(3, length), tags=VISION)


def refund(books, amount, **options):
    invoice = books.bill([charge("Refund", -amount, category="Credit", tags=VISION)], month=3, **options)
    return invoice, Item.objects.get(batch__invoice=invoice)


def rows(books, month):
    amounts = Counter()
    for key, amount in books.chargeback(month).items():
        amounts[key.for_month.month, key.remainder or "team"] += amount
    return {key: amount for key, amount in amounts.items() if amount}


def test_some_hours_are_held_back_until_the_provider_removes_them(books):
    invoice = books.bill(day())
    dispute = books.dispute(invoice, "vm", hours=Decimal(4))
    assert books.payers(invoice) == {"Vision": 480, "Disputed": 96}
    books.settle(dispute, "sent")
    for length, payers, state, recovered in (
        (23, {"Vision": 480, "Disputed": 72}, "sent", 24),
        (20, {"Vision": 480}, "credited", 96),
        (24, {"Vision": 480, "Disputed": 96}, "sent", 0),
    ):
        assert books.payers(books.bill(day(length), earlier="replace")) == payers
        assert (fresh(dispute).state, fresh(dispute).recovered) == (state, recovered)
        assert sum(each.amount for each in open_amounts(MARCH)) == payers.get("Disputed", 0)
    books.bill(hours("other", at(3), at(3, 1), tags=VISION), earlier="replace")
    assert (fresh(dispute).state, fresh(dispute).recovered) == ("credited", 96)


def test_a_refused_amount_is_charged_and_a_second_dispute_recovers_only_once(books):
    invoice = books.bill(day())
    first = books.settle(books.dispute(invoice, "vm", amount=Decimal(100)), "refused", answer="No")
    assert books.payers(invoice) == {"Vision": 576}
    spent = books.result(invoice).spend
    assert sum(Decimal(row[-2]) for row in spent if row[1]) == 576
    second = books.dispute(invoice, "vm", hours=Decimal(2))
    assert books.payers(books.bill(day(22), earlier="replace")) == {"Vision": 528}
    assert (fresh(first).recovered, fresh(second).recovered) == (0, 48)
    assert ChangeRecord.objects.filter(object_type="dispute", action="refused").exists()


def test_a_later_credit_line_counts_once_and_only_while_it_is_there(books):
    february = books.bill(day())
    dispute = books.dispute(february, "vm", hours=Decimal(4))
    march, line = refund(books, 70)
    books.settle(dispute, "credited", credit_line=line, amount=Decimal(60))
    assert books.payers(february) == {"Vision": 516, "Disputed and credited": 60}
    assert books.payers(march) == {"Vision": -10, "Disputed and credited": -60}
    march, _ = refund(books, 80, earlier="replace")
    assert books.payers(march) == {"Vision": -20, "Disputed and credited": -60}
    invoice_withdraw(march, by=None)
    assert books.payers(february) == {"Vision": 516, "Disputed": 60}


def test_settling_after_the_close_is_a_correction(books):
    books.run(at(3), at(3, 24), fields={"submitted_by": books.company.admin, "project": "p"})
    dispute = books.dispute(books.bill(day()), "vm", hours=Decimal(4))
    books.close(FEBRUARY)
    closed = books.chargeback(FEBRUARY)
    assert rows(books, MARCH) == {}
    books.settle(dispute, "refused")
    assert rows(books, MARCH) == {(2, "team"): 96, (2, "disputed"): -96}
    assert {key.project for key in books.chargeback(MARCH) if key.team_id} == {"p"}
    books.settle(dispute, "open")
    assert rows(books, MARCH) == {}
    books.settle(dispute, "credited", credit_line=refund(books, 96)[1])
    assert rows(books, MARCH) == {(2, "credited"): 96, (2, "disputed"): -96, (3, "credited"): -96}
    assert books.chargeback(FEBRUARY) == closed


def test_no_other_decision_drops_a_dispute(books):
    run = books.run(at(3), at(3, 20))
    invoice = books.bill(day())
    assert books.flags(invoice) == {("vm", "after_release"): 96}
    books.dispute(invoice, "vm")
    rental = Rental(provider=invoice.provider, resource_id="vm", started_at=invoice.starts_at)
    for act in (
        lambda: audit.save(BillRule(field="tag", value="gpuplan-team=*", effect="exclude"), by=None),
        lambda: audit.save(rental, by=None),
        lambda: books.decide(invoice, "vm", run_ids=[run.pk]),
        lambda: books.decide(invoice, "vm", shares={books.company.vision: Decimal(100)}),
        lambda: books.decide(invoice, "vm", status="accepted"),
        lambda: books.decide(invoice, "vm", status="review"),
    ):
        act()
        assert (books.payers(invoice)["Disputed"], books.machine(invoice, "vm").status) == (96, "disputed")


def test_a_rule_does_not_take_a_pool_from_its_dispute(books):
    invoice = books.bill(hours("", at(3), at(3, 4)))
    books.dispute(invoice, books.result(invoice).subjects.get().label, amount=Decimal(10))
    audit.save(BillRule(field="service", value="*", team=books.company.vision), by=None)
    assert books.payers(invoice) == {"Vision": 86, "Disputed": 10}


def test_decisions_and_disputes_move_with_a_replacement(books):
    old = books.bill(lines := hours("vm", at(3), at(3, 4)))
    books.decide(old, "vm", shares={books.company.vision: Decimal(100)})
    books.dispute(old, "vm", hours=Decimal(1))
    invoice_withdraw(old, by=None)
    new = books.bill(lines, provider="Newco", earlier="add")
    decisions_carry(old, new)
    assert books.payers(new) == {"Vision": 72, "Disputed": 24}
    assert Dispute.objects.get().invoice == new


def test_bad_claims_and_settlements_are_refused_whole(books):
    invoice = books.bill(day())
    for part in ({"hours": 25}, {"hours": 0}, {"amount": 577}, {"amount": -1}, {"hours": 1, "amount": 1}):
        with pytest.raises(ValidationError, match=r"at most|not both|Dispute up to"):
            books.dispute(invoice, "vm", **{name: Decimal(value) for name, value in part.items()})
    assert not Dispute.objects.exists()
    dispute, line = books.dispute(invoice, "vm", hours=Decimal(4)), refund(books, 50)[1]
    for details, message in (
        ({}, "Choose the line"),
        ({"credit_line": Item.objects.get(batch__invoice=invoice)}, "It is no credit"),
        ({"credit_line": line, "amount": Decimal(51)}, "at most €50.00"),
    ):
        with pytest.raises(ValidationError, match=message):
            books.settle(dispute, "credited", **details)
    books.settle(dispute, "withdrawn")
    with pytest.raises(Conflict, match="Reopen"):
        books.settle(dispute, "refused")


def test_pages_and_api_take_a_dispute_through_its_life(books):
    invoice, admin = books.bill(day()), books.company.admin
    api, browser, key = (
        books.company.api(admin),
        books.company.browser(admin),
        books.machine(invoice, "vm").key,
    )
    claim = {"status": "disputed", "comment": "Idle"}
    api.post(f"/api/v1/invoices/{invoice.pk}/decide/", claim | {"machines": [key], "hours": 2}, format="json")
    browser.post(f"/bills/{invoice.pk}/decide/", claim | {"key": key, "amount": "50"})
    (listed,) = api.get("/api/v1/disputes/?state=open").json()["results"]
    assert Decimal(listed["outstanding"]) == 50
    accepted = {"status": "accepted", "key": key, "next": "/bills/disputes/"}
    assert "Still held back" in browser.post(f"/bills/{invoice.pk}/decide/", accepted, follow=True).text
    route, line = f"disputes/{listed['id']}/", refund(books, 30)[1]
    assert api.post(f"/api/v1/{route}state/", {"state": "sent"}, format="json").json()["state"] == "sent"
    assert [each["id"] for each in api.get(f"/api/v1/{route}credit-lines/").json()] == [line.pk]
    answer = browser.post(f"/bills/{route}", {"state": "credited", "credit_line": line.pk}, follow=True)
    assert "Credited in part" in answer.text
    assert ",credited,,50.00,30.00," in browser.get("/bills/disputes.csv").content.decode()
