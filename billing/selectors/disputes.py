"""Disputes, the credit lines that can settle them, and the amounts that nobody is charged yet."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from django.db.models import Q, QuerySet
from django.urls import reverse

from billing.models import Dispute, Invoice, Item, Subject
from billing.selectors.invoices import current_results, result_of
from billing.states import Basis, DisputeState, LineKind, Remainder
from core.money import ZERO, to_cents, total
from core.slots import to_datetime

PENDING = (DisputeState.OPEN, DisputeState.SENT)
MOST_CREDIT_LINES = 200
MACHINE_COLUMNS = ("provider", "invoice", "account", "resource", "machine", "from", "to")
CLAIM_COLUMNS = ("finding", "explanation", "billed", "disputed", "currency", "comment")
DISPUTE_COLUMNS = (*MACHINE_COLUMNS, *CLAIM_COLUMNS, "state", "hours", "claimed", "recovered", "answer")


@dataclass(frozen=True)
class OpenAmount:
    label: str
    amount: Decimal
    currency: str
    url: str


def all_disputes() -> QuerySet[Dispute]:
    return Dispute.objects.select_related("provider", "invoice")


def disputes_on(invoice: Invoice) -> QuerySet[Dispute]:
    """Its own, and those from earlier versions whose machine it no longer has."""
    earlier = Q(provider=invoice.provider_id, month=invoice.month, currency=invoice.currency)
    earlier &= Q(invoice__basis=invoice.basis, invoice__lt=invoice.pk)
    return all_disputes().filter(Q(invoice=invoice) | (earlier & ~Q(invoice__state=Invoice.State.CURRENT)))


def open_amounts(month: date) -> list[OpenAmount]:
    """Open and sent disputes, and what waits for review, in this month and earlier ones."""
    amounts = []
    results = current_results().filter(invoice__month__lte=month, invoice__basis=Basis.BILLED)
    billed = set()
    for result in results.defer("spend").order_by("invoice__month", "invoice"):
        invoice = result.invoice
        billed.add((invoice.provider_id, invoice.month))
        held = total(Decimal(amount) for _, why, amount in result.chargeback if why == Remainder.REVIEW)
        if cents := to_cents(held):
            url = f"{reverse('invoice-machines', args=[invoice.pk])}?status=review"
            amounts.append(OpenAmount(f"{invoice}: in review", cents, invoice.currency, url))
    for dispute in all_disputes().filter(month__lte=month).order_by("month", "pk"):
        if (cents := to_cents(dispute.outstanding)) and (dispute.provider_id, dispute.month) in billed:
            state = f"{dispute.state} dispute" if dispute.is_pending else "missing credit"
            label = f"{dispute.provider}, {dispute.month:%B %Y}: {state} for {dispute}"
            amounts.append(OpenAmount(label, cents, dispute.currency, dispute.get_absolute_url()))
    return amounts


def credit_items(dispute: Dispute) -> QuerySet[Item]:
    """The provider's credits on the current invoices of the dispute's month and later ones."""
    invoices = Invoice.objects.current().filter(
        provider=dispute.provider_id, currency=dispute.currency, basis=Basis.BILLED, month__gte=dispute.month
    )
    items = Item.objects.filter(batch__invoice__in=invoices, kind=LineKind.CREDIT)
    return items.select_related("batch__invoice__provider").defer("lines").order_by("pk")


def unclaimed_credit(item: Item, dispute: Dispute) -> Decimal:
    """What other disputes leave of the credit line."""
    others = Dispute.objects.filter(credit_line=item).exclude(pk=dispute.pk)
    return max(ZERO, -item.amount - total(each.credited for each in others))


def credit_lines(dispute: Dispute) -> list[Item]:
    """The likeliest credit lines: those that name its machine, then those closest to its amount."""
    items = [item for item in credit_items(dispute) if item.amount < 0]
    items.sort(key=lambda item: (item.resource != dispute.label, abs(item.amount + dispute.uncorrected)))
    return items[:MOST_CREDIT_LINES]


def machine_of(dispute: Dispute) -> Subject | None:
    result = result_of(dispute.invoice)
    return result.subjects.filter(key=dispute.subject_key).first() if result else None


def dispute_rows(disputes: Iterable[Dispute]) -> Iterator[tuple[object, ...]]:
    """The export. `disputed` is what is still claimed."""
    for each in disputes:
        machine = machine_of(each)
        times = [machine.details[name] if machine else None for name in ("start", "end")]
        yield (
            *(each.provider.name, each.invoice.number, each.invoice.account, each.label),
            *(machine.about if machine else "", *(at and to_datetime(at) for at in times)),
            *(each.reason, each.explanation, to_cents(each.billed), to_cents(each.outstanding)),
            *(each.currency, each.comment, each.state, each.hours),
            *(to_cents(each.amount), to_cents(each.recovered), each.answer),
        )
