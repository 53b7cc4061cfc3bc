"""Closing a month."""

from datetime import date, datetime

from django.db import transaction

from billing.models import ChargebackEntry, ClosedMonth, Invoice
from billing.selectors.chargeback import chargeback_of, span_of
from billing.selectors.rates import internal_rates
from billing.services.reconciliations import is_closed
from core.errors import Conflict
from core.models import Installation, User
from core.money import exact_text
from core.services import audit
from core.slots import to_datetime


@transaction.atomic
def month_close(month: date, *, by: User | None, now: datetime) -> ClosedMonth:
    """Freeze the month's chargeback and its invoices' reconciliations for good."""
    Installation.objects.select_for_update().get()
    starts_at, ends_at = map(to_datetime, span_of(month))
    if is_closed(month):
        raise Conflict(f"{month:%B %Y} is closed already.", code="closed")
    if now < ends_at:
        raise Conflict(f"{month:%B %Y} has not ended.", code="not_ended")
    if Invoice.objects.current().filter(month=month, stale_marks__gt=0).exists():
        raise Conflict("One of its invoices waits to be matched again. Try in a minute.", code="stale")
    rows = chargeback_of(month, now).rows
    rates = {str(gpu_type): exact_text(rate) for gpu_type, rate in internal_rates().items()}
    closed = ClosedMonth.objects.create(
        month=month, starts_at=starts_at, ends_at=ends_at, closed_at=now, user=by, internal_rates=rates
    )
    ChargebackEntry.objects.bulk_create(
        ChargebackEntry(closed=closed, **key._asdict(), amount=amount) for key, amount in rows.items()
    )
    Invoice.objects.current().filter(month=month).update(is_frozen=True)
    audit.log(closed, "closed", by=by)
    return closed
