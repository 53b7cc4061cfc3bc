"""Whether the invoices of the open months have arrived, and what is left to review."""

from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal

from dateutil.relativedelta import relativedelta

from billing.models import ClosedMonth, Invoice
from billing.selectors.invoices import current_results
from core.models import Installation
from core.money import total
from core.slots import day_of, instant, midnight, to_datetime
from fleet.models import Provider
from planner.runs.estimates import runs_between


@dataclass(frozen=True)
class OpenInvoice:
    """`flagged` and `to_review` are None until it has been matched."""

    invoice: Invoice
    flagged: Decimal | None
    to_review: int | None

    @property
    def needs_attention(self) -> bool:
        return bool(self.invoice.error) or self.to_review != 0


@dataclass(frozen=True)
class InvoiceStatus:
    invoices: list[OpenInvoice]
    last_month: date
    is_closed: bool
    unbilled: list[Provider]  # They ran jobs last month, and have no invoice for it.


def invoice_status(now: datetime) -> InvoiceStatus:
    zone = Installation.load().zone
    this_month = day_of(instant(now), zone).replace(day=1)
    last_month = this_month - relativedelta(months=1)
    start, end = (to_datetime(midnight(day, zone)) for day in (last_month, this_month))
    current = Invoice.objects.current()
    rows = current_results().filter(invoice__is_frozen=False).values_list("invoice", "flags", "to_review")
    results = {
        pk: (total(Decimal(amount) for _, amount in flags.values()), to_review)
        for pk, flags, to_review in rows
    }
    invoices = [
        OpenInvoice(invoice, *results.get(invoice.pk, (None, None)))
        for invoice in current.filter(is_frozen=False).select_related("provider")
    ]
    invoices.sort(key=lambda each: not each.needs_attention)
    if ClosedMonth.objects.filter(month=last_month).exists():
        return InvoiceStatus(invoices, last_month, is_closed=True, unbilled=[])
    rented_from = runs_between(start, end).filter(tariff__isnull=False).values("pool__site__provider")
    invoiced = current.filter(month=last_month).values("provider")
    unbilled = Provider.objects.filter(pk__in=rented_from).exclude(pk__in=invoiced)
    return InvoiceStatus(invoices, last_month, is_closed=False, unbilled=list(unbilled))
