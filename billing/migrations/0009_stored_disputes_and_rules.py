"""Stored rules, disputes and closed months keep their results."""

from decimal import Decimal
from typing import Any

from django.db import migrations
from django.db.models import F

FLAGS = {
    "rate": "Rate above the quote",
    "spot": "Spot billed as on demand",
    "unit": "Wrong unit",
    "after_release": "Charged after release",
    "stopped_storage": "Storage on a stopped pod",
    "duplicate": "Likely duplicate",
}


def keep_results(apps: Any, schema_editor: Any) -> None:
    rules = apps.get_model("billing", "BillRule").objects
    rules.filter(effect="include").update(effect="only")
    rules.filter(effect="team").update(effect="team_in_scope")
    closed = set(apps.get_model("billing", "ClosedMonth").objects.values_list("month", flat=True))
    for month in sorted(closed):
        apps.get_model("billing", "BilledCostMonth").objects.create(month=month)
    for decision in apps.get_model("billing", "Decision").objects.filter(status="disputed").order_by("pk"):
        make_disputes(apps, decision, is_closed=decision.month in closed)
    invoices = apps.get_model("billing", "Invoice").objects.filter(state="current", stale_marks=0)
    invoices.filter(is_frozen=False).exclude(month__in=closed).update(stale_marks=F("stale_marks") + 1)


def make_disputes(apps: Any, decision: Any, *, is_closed: bool) -> None:
    """One for each current invoice that has the machine, or else for the last version that had it."""
    versions = apps.get_model("billing", "Subject").objects.filter(
        key=decision.subject_key,
        reconciliation__is_current=True,
        reconciliation__invoice__provider=decision.provider_id,
        reconciliation__invoice__month=decision.month,
    )
    versions = versions.select_related("reconciliation__invoice").order_by("reconciliation__invoice")
    versions = list(versions.filter(reconciliation__invoice__basis="billed")) or list(versions)
    current = [each for each in versions if each.reconciliation.invoice.state == "current"]
    seen = sum(map(Decimal, decision.seen.values()), Decimal(0))
    for machine in current or versions[-1:]:
        invoice = machine.reconciliation.invoice
        # The version on which it was last held back says what was claimed.
        earlier = [each for each in versions if each.reconciliation.invoice.series == invoice.series]
        claimed = next((each for each in reversed(earlier) if each.status == "disputed"), machine)
        held = sum(Decimal(amount) for _, why, amount in claimed.details["payers"] if why == "disputed")
        if (amount := held or min(seen or claimed.amount, claimed.amount)) <= 0:
            continue
        # In a closed month, a dispute that holds nothing back must not begin to.
        is_over = is_closed and machine.status != "disputed"
        corrected = min(amount, max(Decimal(0), claimed.amount - machine.amount))
        findings = claimed.details["findings"]
        apps.get_model("billing", "Dispute").objects.create(
            provider_id=decision.provider_id,
            month=decision.month,
            invoice=invoice,
            subject_key=decision.subject_key,
            label=decision.label,
            currency=invoice.currency,
            state="credited" if corrected == amount else "withdrawn" if is_over else "open",
            amount=amount,
            corrected=corrected,
            billed=claimed.amount,
            reason="; ".join(FLAGS[each["flag"]] for each in findings) or "The whole machine",
            explanation=" ".join(each["text"] for each in findings),
            comment=decision.comment,
            user_id=decision.user_id,
            opened_at=decision.decided_at,
        )


class Migration(migrations.Migration):
    dependencies = [("billing", "0008_disputes_and_rules")]
    operations = [migrations.RunPython(keep_results, migrations.RunPython.noop)]
