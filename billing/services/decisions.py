"""An admin's decisions on the machines of an invoice."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal

from django.core.exceptions import ValidationError
from django.db import transaction

from billing.models import Decision, Dispute, Invoice, Subject
from billing.selectors.disputes import disputes_on
from billing.selectors.invoices import decisions_on
from billing.services.disputes import dispute_open
from billing.services.reconciliations import INLINE_LINES, mark_stale, open_invoices, reconcile_stale
from billing.states import SPOT, Status
from core.errors import Conflict
from core.imports.report import Report
from core.models import Installation, Team, User
from core.money import exact_text, total
from core.queues import enqueue_on_commit
from core.services import audit
from core.slots import to_datetime
from fleet.importers.names import GpuNames, SiteNames
from fleet.models import Purchase, Quote
from fleet.services.quotes import quote_save
from planner.runs.rentals import runs_elsewhere


def decide(
    subjects: Sequence[Subject],
    *,
    by: User | None,
    now: datetime,
    status: str | None = None,
    run_ids: Sequence[int] | None = None,
    shares: Mapping[Team, Decimal] | None = None,
    comment: str | None = None,
    hours: Decimal | None = None,
    amount: Decimal | None = None,
) -> None:
    """Decide on machines of one invoice. What is None stays as it is; the status `review` reopens them.

    The status `disputed` opens a dispute, about `hours` or an `amount` of each machine if one is given.
    No other decision ends it: `disputes.dispute_change` does.
    """
    invoice = subjects[0].reconciliation.invoice
    if status == Status.DISPUTED and not (comment or "").strip():
        raise ValidationError({"comment": "Say what is wrong. It goes into the dispute list."})
    if status != Status.DISPUTED and (hours is not None or amount is not None):
        raise ValidationError("Only a dispute takes hours or an amount.")
    if shares and ((summed := total(shares.values())) != 100 or min(shares.values()) <= 0):
        raise ValidationError(f"The shares add up to {exact_text(summed)} %. They must make 100.")
    if stray := runs_elsewhere(run_ids or (), invoice.provider_id):
        raise ValidationError({"runs": f"There is no run {stray[0]} at {invoice.provider}."})
    with transaction.atomic():
        Installation.objects.select_for_update().get()  # Closing a month takes the same lock.
        _refuse_unless_open(invoice)
        for subject in subjects:
            if subject.kind != Subject.Kind.MACHINE:
                raise Conflict(
                    "Only a machine can be decided on. Other lines go by the invoice rules.",
                    code="no_machine",
                )
            where = {"provider": invoice.provider, "month": invoice.month, "subject_key": subject.key}
            decision = Decision.objects.filter(**where).first() or Decision(**where, status=Status.REVIEW)
            decision.label, decision.user, decision.decided_at = subject.label, by, now
            if status is not None:
                decision.status = status
                decision.seen = {each["flag"]: each["amount"] for each in subject.findings}
            if run_ids is not None:
                decision.run_ids = sorted(set(run_ids))
            if shares is not None:
                decision.shares = {str(team.pk): exact_text(share) for team, share in shares.items()}
            decision.comment = decision.comment if comment is None else comment
            audit.save(decision, by=by, now=now)
            if status == Status.DISPUTED:
                dispute_open(subject, by=by, now=now, comment=decision.comment, hours=hours, amount=amount)
        mark_stale(provider=invoice.provider_id, month=invoice.month)
    match_again(invoice, now=now)


@transaction.atomic
def decisions_carry(old: Invoice, new: Invoice) -> None:
    """Make what was decided on `old` hold for `new`, which replaces it under another provider or month."""
    if (old.provider_id, old.month) == (new.provider_id, new.month):
        return
    machines = Subject.objects.filter(reconciliation__is_current=True, kind=Subject.Kind.MACHINE)
    neighbours = (
        Invoice.objects.current().filter(provider=old.provider_id, month=old.month).exclude(pk=old.pk)
    )
    own = machines.filter(reconciliation__invoice=old).values("key")
    foreign = machines.filter(reconciliation__invoice__in=neighbours).exclude(key__in=own).values("key")
    present = {each.subject_key: each for each in decisions_on(new)}
    # Copies, since a neighbour may have a machine with the same key.
    for decision in decisions_on(old).exclude(subject_key__in=foreign):
        rival = present.get(decision.subject_key)
        if rival is None or rival.decided_at <= decision.decided_at:
            decision.pk = rival.pk if rival else None
            decision.provider_id, decision.month = new.provider_id, new.month
            decision.save()
    credits = Dispute.objects.filter(credit_line__batch__invoice=old)
    credits.update(credit_month=new.month)
    moving = list(disputes_on(old).exclude(subject_key__in=foreign).values_list("pk", flat=True))
    Dispute.objects.filter(pk__in=moving).update(provider=new.provider_id, month=new.month)
    mark_stale(provider=new.provider_id, month=new.month)


def match_again(invoice: Invoice, *, now: datetime) -> None:
    """Have the invoice matched again: at once if it is small, or else by the worker."""
    _refuse_unless_open(invoice)
    mark_stale(pk=invoice.pk)
    reconcile_stale(now, only={invoice.provider_id}, most_lines=INLINE_LINES)
    enqueue_on_commit("billing.tasks.reconcile")


@transaction.atomic
def quote_from(subject: Subject, *, by: User | None, now: datetime) -> Quote:
    """Make a quote at the machine's billed rate. A new region is not planned on until an admin allows it."""
    invoice = subject.reconciliation.invoice
    details = subject.details
    if not details.get("lacks_quote"):
        raise Conflict("This machine has a quote, or its invoice gives no GPU type or hours.", code="no_rate")
    names, places = GpuNames(Report("")), SiteNames()
    site = places.rented_site(invoice.provider.name, details["location"][:80], allowed=False)
    gpu_type = names.gpu_type(details["gpu_type"])
    names.save()
    places.save(allow=False)
    quote = Quote(
        site=site,
        gpu_type=gpu_type,
        purchase=Purchase.SPOT if details["purchase"] == SPOT else Purchase.ON_DEMAND,
        product=details["product"][:100],
        instance_gpus=min(details["gpus"] or 1, 4096),
        currency=invoice.currency,
        valid_from=min(invoice.starts_at, to_datetime(details["start"])),
        source=f"The invoice of {invoice}",
    )
    return quote_save(quote, by=by, now=now, price=Decimal(details["rate"]))


def _refuse_unless_open(invoice: Invoice) -> None:
    if not open_invoices().filter(pk=invoice.pk).exists():
        reason = "This is not the current version of the invoice"
        if Invoice.objects.current().filter(pk=invoice.pk).exists():
            reason = f"{invoice.month:%B %Y} is closed"
        raise Conflict(f"{reason}, so it stays as it is.", code="closed")
