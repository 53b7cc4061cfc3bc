"""Rules, disputes and closed months of an earlier release keep their results."""

from importlib import import_module

from django.apps import apps

from billing.models import BilledCostMonth, BillRule, Dispute, Reconciliation, Subject
from billing.services.reconciliations import mark_stale
from tests.billing.books import FEBRUARY, MARCH, at, charge, hours


def migrate():
    import_module("billing.migrations.0009_stored_disputes_and_rules").keep_results(apps, None)


def test_rules_keep_their_results(books):
    BillRule.objects.create(field="tag", value="env=live", effect="include")
    BillRule.objects.create(field="service", value="*", effect="team", team=books.company.vision)
    migrate()
    lines = [*hours("a", at(3), at(3, 2), tags='{"env": "live"}'), *hours("b", at(3), at(3, 1))]
    invoice = books.bill([*lines, charge("Bucket", 9), charge("VAT", 10, category="Tax")])
    assert books.payers(invoice) == {"Vision": 48, "Outside gpuplan": 43}


def test_a_closed_months_dispute_makes_no_correction_until_it_is_settled(books):
    books.run(at(3), at(3, 4))
    invoice = books.bill(hours("vm", at(3), at(3, 4), "30"))
    books.dispute(invoice, "vm")
    books.close(FEBRUARY)
    Dispute.objects.all().delete()
    machine = Subject.objects.get(label="vm")
    for newer in ("charges", "flagged", "moves", "status", "spent_as", "charged", "stated", "gpu_billed"):
        del machine.details[newer]
    machine.save()
    before = Reconciliation.objects.get().chargeback
    migrate()
    mark_stale()
    dispute = books.settle(Dispute.objects.get(), "sent")
    assert (dispute.amount, dispute.reason) == (24, "Rate above the quote")
    assert (Reconciliation.objects.get().chargeback, books.chargeback(MARCH)) == (before, {})
    assert BilledCostMonth.objects.get().month == FEBRUARY
    books.settle(dispute, "refused")
    assert {key.remainder: amount for key, amount in books.chargeback(MARCH).items()} == {
        "": 24,
        "disputed": -24,
    }
