"""What a month's chargeback lacks, and whether the month can be closed."""

from collections import defaultdict
from datetime import date, datetime
from decimal import Decimal

from billing.models import ClosedMonth, Invoice
from billing.selectors.chargeback import Chargeback, ChargebackKey, corrected_in, span_of
from billing.selectors.payers import PayerFilter
from billing.states import Remainder
from core.errors import Conflict
from core.models import Installation
from core.money import format_money, total
from core.slots import instant
from core.text import count


def check_can_close(month: date, now: datetime) -> None:
    closed = set(ClosedMonth.objects.values_list("month", flat=True))
    if month in closed:
        raise Conflict(f"{month:%B %Y} is closed already.", code="closed")
    if instant(now) < span_of(month)[1]:
        raise Conflict(f"{month:%B %Y} has not ended.", code="not_ended")
    # A correction that waits would miss the month that its invoice's page names.
    invoices = Invoice.objects.current().filter(month__in=[month, *corrected_in(month, closed)])
    if stale := invoices.filter(stale_marks__gt=0).first():
        advice = "Match it again, or withdraw it." if stale.error else "Try in a minute."
        raise Conflict(f"The invoice of {stale} waits to be matched again. {advice}", code="stale")


def chargeback_gaps(
    chargeback: Chargeback, payers: PayerFilter | None = None, *, with_teamless: bool = True
) -> list[str]:
    """What is not charged or not converted, of all payers or those that the filter admits."""

    def admits(key: ChargebackKey) -> bool:
        return payers is None or payers.admits(key.team_id, key.owner_id, key.project)

    own, gaps = Installation.load().currency, []
    unconverted = chargeback.rows.keys() - chargeback.converted.keys()
    for currency in sorted({key.currency for key in unconverted if admits(key)}):
        lack = f"exchange rate from {currency} to {own}"
        gaps.append(
            f"It was closed without an {lack}, so the amounts in {currency} are in no total."
            if chargeback.closed
            else f"There is no {lack} dated {chargeback.month:%B %Y} or earlier, so the amounts in "
            f"{currency} are in no total. Add one before the month is closed."
        )
    ownerless = defaultdict[str, Decimal](Decimal)
    for key, amount in chargeback.rows.items() if with_teamless and not chargeback.closed else ():
        if key.remainder == Remainder.NO_TEAM and key.for_month == chargeback.month and admits(key):
            ownerless[key.currency] += amount
    gaps += [
        f"{format_money(amount, currency, 2)} is charged to no team, since no run or rule says whose it is."
        for currency, amount in sorted(ownerless.items())
    ]
    if assumed := total(amount for key, amount in chargeback.assumed.items() if admits(key)):
        gaps.append(
            f"Assumed runs on own GPUs, worth {format_money(assumed, own, 2)}, "
            "are not charged until they are confirmed."
        )
    if chargeback.unpriced_hours and (payers is None or payers.user.sees_all_teams):
        gaps.append(
            f"{count(chargeback.unpriced_hours, 'hour')} on own GPUs are not charged, "
            "because they have no internal rate. An admin sets one under Invoices → Internal rates."
        )
    if chargeback.unmatched_invoices:
        gaps.append(f"Left out until matched: {count(chargeback.unmatched_invoices, 'invoice')}.")
    return gaps
