"""Closing a month."""

from datetime import date, datetime

from django.db import transaction

from billing.models import ChargebackEntry, ClosedMonth, Invoice
from billing.selectors.chargeback import chargeback_of, span_of
from billing.selectors.closing import check_can_close
from billing.selectors.month_rates import rates_to_freeze
from billing.selectors.month_rules import rules_to_freeze
from billing.selectors.month_summary import summary_of
from billing.selectors.rates import internal_rates
from billing.services.month_mail import can_mail, month_mail
from core.models import Installation, User
from core.money import exact_text
from core.services import audit
from core.slots import to_datetime


@transaction.atomic
def month_close(month: date, *, by: User | None, now: datetime) -> ClosedMonth:
    """Freeze the month's chargeback for good, with its GPU hours, exchange rates and summary, and mail it."""
    Installation.objects.select_for_update().get()
    check_can_close(month, now)
    starts_at, ends_at = map(to_datetime, span_of(month))
    chargeback = chargeback_of(month, now)
    closed = ClosedMonth.objects.create(
        month=month,
        starts_at=starts_at,
        ends_at=ends_at,
        closed_at=now,
        user=by,
        internal_rates={str(gpu_type): exact_text(rate) for gpu_type, rate in internal_rates().items()},
        exchange_rates=rates_to_freeze(month, chargeback.conversions),
        rules=rules_to_freeze(),
        summary=summary_of(chargeback, now).to_json(),
        usage=[each.to_json() for each in chargeback.usage or ()],
    )
    ChargebackEntry.objects.bulk_create(
        ChargebackEntry(closed=closed, **key._asdict(), amount=amount)
        for key, amount in chargeback.rows.items()
    )
    Invoice.objects.current().filter(month=month).update(is_frozen=True)
    audit.log(closed, "closed", by=by)
    if can_mail():
        month_mail(month, by=by, now=now)
    return closed
