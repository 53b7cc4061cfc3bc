"""A dispute's life: opened, sent, and then credited, refused or withdrawn."""

from datetime import datetime
from decimal import Decimal

from django.core.exceptions import ValidationError
from django.db import transaction

from billing.models import Dispute, Item, Subject
from billing.selectors.disputes import credit_items, disputes_on, unclaimed_credit
from billing.services.dispute_bookings import disputes_book
from billing.states import DisputeState
from core.errors import Conflict
from core.models import Installation, User
from core.money import ZERO, exactly, format_money, to_cents, to_fine, total
from core.services import audit


@exactly()
def dispute_open(
    machine: Subject,
    *,
    by: User | None,
    now: datetime,
    comment: str,
    hours: Decimal | None = None,
    amount: Decimal | None = None,
) -> Dispute:
    """Claim some hours or an amount; without either, what is flagged, or else the whole machine.

    It changes the machine's pending dispute, if there is one. `decisions.decide` calls it, and books it.
    """
    invoice, details = machine.reconciliation.invoice, machine.details
    earlier = list(disputes_on(invoice).filter(subject_key=machine.key))
    dispute = next((each for each in earlier if each.is_pending), None)
    if dispute and hours is None and amount is None:
        dispute.comment = comment
        return audit.save(dispute, by=by, now=now)
    settled = total(each.credited + each.outstanding for each in earlier if each is not dispute)
    most = Decimal(details.get("charged", machine.amount)) - settled
    is_about_flags = hours is None and amount is None
    if hours is not None:
        if amount is not None:
            raise ValidationError({"amount": "Give hours or an amount, not both."})
        amount = _cost_of(machine, hours)
    elif amount is None:
        amount = min(most, machine.flagged - settled if machine.flagged > settled else most)
    if most <= 0:
        raise ValidationError(f"Nothing is charged for {machine} that could be disputed.")
    if amount <= 0 or to_cents(amount) > to_cents(most):
        limit = format_money(most, invoice.currency, 2)
        raise ValidationError({"amount": f"It must be above 0, and at most the {limit} for {machine}."})
    dispute = dispute or Dispute(
        provider=invoice.provider, month=invoice.month, subject_key=machine.key, user=by, opened_at=now
    )
    dispute.invoice, dispute.currency, dispute.label = invoice, invoice.currency, machine.label
    # What has been corrected already stays on record as recovered.
    dispute.amount = min(amount, most) + dispute.corrected
    dispute.billed = Decimal(details.get("stated", machine.amount)) + dispute.corrected
    dispute.is_amortized = "stated" in details
    gpu_billed = details.get("gpu_billed") if hours else None
    dispute.gpu_billed = Decimal(gpu_billed) + dispute.corrected if gpu_billed else None
    dispute.hours, dispute.comment = hours, comment
    findings = machine.findings if is_about_flags else []
    whole = "The whole machine" if amount >= most else "Part of the machine"
    dispute.reason = "; ".join(each["label"] for each in findings) or whole
    dispute.explanation = " ".join(each["text"] for each in findings)
    return audit.save(dispute, by=by, now=now)


def _cost_of(machine: Subject, hours: Decimal) -> Decimal:
    """The cost of some of the machine's hours, at its mean rate."""
    if not (billed := machine.hours):
        raise ValidationError({"hours": f"The invoice gives no hours for {machine}. Dispute an amount."})
    if not 0 < hours <= round(billed, 2):
        raise ValidationError(
            {"hours": f"{machine} is billed for {billed:,.2f} hours. Dispute up to so many."}
        )
    details = machine.details
    cost = Decimal(details.get("gpu_cost") or Decimal(details["rate"]) * Decimal(str(details["gpu_hours"])))
    return to_fine(cost * min(Decimal(1), hours / billed))


@transaction.atomic
@exactly()
def dispute_change(
    dispute: Dispute,
    state: str,
    *,
    by: User | None,
    now: datetime,
    answer: str | None = None,
    credit_line: Item | None = None,
    amount: Decimal | None = None,
) -> Dispute:
    """Give it another state, also in a closed month. Whatever is not credited goes to the machine's payers.

    `credited` needs a corrected invoice, or a `credit_line`, of which `amount` is for this dispute.
    """
    Installation.objects.select_for_update().get()
    dispute.refresh_from_db()
    before = audit.values_of(dispute)
    if state not in DisputeState.values:
        raise ValidationError({"state": f"The states are {', '.join(DisputeState.values)}."})
    if state != DisputeState.CREDITED and (credit_line or amount is not None):
        raise ValidationError("Only a dispute that is credited takes a credit line or an amount.")
    if not dispute.uncorrected:
        raise Conflict("A corrected invoice has settled it, so nothing is claimed.", code="settled")
    if not dispute.is_pending and state not in (DisputeState.OPEN, dispute.state):
        raise Conflict(f"It is {dispute.state} already. Reopen it first.", code="settled")
    others = Dispute.objects.filter(invoice=dispute.invoice, subject_key=dispute.subject_key)
    if not dispute.is_pending and state == DisputeState.OPEN and others.filter(pk__gt=dispute.pk).exists():
        raise Conflict("Its machine has a later dispute. Change that one.", code="superseded")
    dispute.credit_agreed = _credit(dispute, credit_line, amount) if state == DisputeState.CREDITED else ZERO
    invoice = credit_line and credit_line.batch.invoice
    dispute.credit_line, dispute.credit_month = credit_line, invoice.month if invoice else None
    dispute.credited, dispute.state = dispute.credit_agreed, state
    dispute.settled_at = None if dispute.is_pending else dispute.settled_at or now
    if state == DisputeState.SENT:
        dispute.sent_at = dispute.sent_at or now
    dispute.answer = dispute.answer if answer is None else answer
    dispute.save()
    audit.record(dispute, "reopened" if state == DisputeState.OPEN else state, by=by, before=before)
    disputes_book(dispute.provider_id, now)
    dispute.refresh_from_db()
    return dispute


def _credit(dispute: Dispute, line: Item | None, amount: Decimal | None) -> Decimal:
    if line is None:
        if amount is not None or not dispute.corrected:
            advice = "Choose the line that holds the credit, or upload the corrected invoice first."
            raise ValidationError({"credit_line": advice})
        return ZERO
    if not credit_items(dispute).filter(pk=line.pk).exists():
        where = f"a current invoice of {dispute.provider} in {dispute.currency}"
        raise ValidationError({"credit_line": f"It is no credit on {where}, from {dispute.month:%B %Y} on."})
    if not (most := min(dispute.uncorrected, unclaimed_credit(line, dispute))):
        raise ValidationError({"credit_line": "Nothing is left of this credit."})
    if amount is not None and not 0 < amount <= max(most, to_cents(most)):
        limit = format_money(most, dispute.currency, 2)
        raise ValidationError({"amount": f"It must be above 0, and at most {limit}."})
    return min(amount or most, most)
