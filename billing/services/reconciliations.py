"""Keeps reconciliations up to date. A provider's invoices for the same days are matched together."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import date, datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import F, Max, QuerySet
from django.utils import timezone

from billing.matching.allocation import CONFIRMING_SHARE
from billing.matching.types import Span
from billing.models import ClosedMonth, Invoice, Reconciliation
from billing.selectors.invoices import current_results
from billing.selectors.ledgers import LATE_MARGIN, match, overlapping_groups, period_of, rate_day
from billing.selectors.runs import current_matches
from billing.services.dispute_bookings import disputes_book, disputes_book_credits
from billing.services.results import discard, write_hidden
from core.leases import Columns, work_under_lease
from core.models import Installation
from core.money import exactly
from core.slots import to_datetime
from fleet.currencies import Converter
from planner.models import RunEvent
from planner.runs.estimates import runs_between
from planner.runs.rentals import runs_mark_billed

# Up to this size, matching takes about a second, and a page waits for it.
INLINE_LINES = 20_000


def is_closed(month: date) -> bool:
    return ClosedMonth.objects.filter(month=month).exists()


def open_invoices() -> QuerySet[Invoice]:
    """Those that may be matched again. One that came after its month was closed is not frozen."""
    return Invoice.objects.current().filter(is_frozen=False)


def mark_stale(**which: Any) -> None:
    open_invoices().filter(**which).update(stale_marks=F("stale_marks") + 1, error="")


def mark_stale_by_runs() -> None:
    """Mark the invoices whose period has a run that changed since they were matched."""
    results = current_results().filter(invoice__is_frozen=False, invoice__stale_marks=0)
    for result in results.only("last_event", "invoice"):
        invoice = result.invoice
        events = RunEvent.objects.filter(
            pk__gt=result.last_event, run__pool__site__provider=invoice.provider_id
        )
        if events.filter(run__starts_at__lt=invoice.ends_at, run__ends_at__gte=invoice.starts_at).exists():
            mark_stale(pk=invoice.pk)


def reconcile_stale(
    now: datetime, *, only: Collection[int] | None = None, most_lines: int | None = None
) -> None:
    """Match the stale invoices, of the provider ids in `only`. Those above `most_lines` are left stale."""
    disputes_book_credits(now)
    stale = open_invoices().filter(stale_marks__gt=0, error="")
    for provider_id in sorted(set(stale.values_list("provider", flat=True))):
        if only is not None and provider_id not in only:
            continue
        for invoices in overlapping_groups(provider_id):
            if sum(each.num_lines for each in invoices) <= (most_lines or 10**12):
                _reconcile_if_free(invoices, stale.filter(pk__in=[each.pk for each in invoices]), now)


def _reconcile_if_free(invoices: Sequence[Invoice], stale: QuerySet[Invoice], now: datetime) -> None:
    """Match them under a lease. Doing it twice at once is harmless, but wastes minutes of a worker."""
    released = {"matching_since": None, "matching_attempts": 0}

    def work(claimed: QuerySet[Invoice]) -> Columns:
        _reconcile(invoices, now)
        return released

    def failed(error: str) -> Columns:
        stale.update(error=error[:300])
        return released

    work_under_lease(
        Invoice.objects.filter(pk__in=list(stale.values_list("pk", flat=True))),
        timezone.now(),  # `now` may be the start of a long import.
        work,
        failed,
        heartbeat="matching_since",
        attempts="matching_attempts",
    )


def discard_outdated(now: datetime) -> None:
    """Delete the hidden results that a killed process left behind."""
    hidden = Reconciliation.objects.filter(is_current=False, made_at__lt=now - timedelta(hours=6))
    for result in hidden.only("pk"):
        discard(result)


@exactly()
def _reconcile(invoices: Sequence[Invoice], now: datetime) -> None:
    last_event = RunEvent.objects.aggregate(last=Max("pk"))["last"] or 0
    period, provider_id = period_of(invoices), invoices[0].provider_id
    to_own_currency = Converter(Installation.load().currency, rate_day(period, now))
    may_change = set(open_invoices().values_list("pk", flat=True))
    matched = match(invoices, now)
    results = []
    try:
        for invoice in (invoice for invoice in invoices if invoice.pk in may_change):
            notes = matched.notes[invoice.currency]
            result = Reconciliation(invoice=invoice, made_at=now, last_event=last_event, notes=notes)
            if conversion := to_own_currency.conversion(invoice.currency):
                result.exchange_rate, result.conversion = conversion.factor, conversion.note
            results.append(result)
            write_hidden(result, matched.ledgers[invoice.pk])
        with transaction.atomic():
            outdated = _swap_in(results)
            disputes_book(provider_id, now)
    except BaseException:
        for result in (result for result in results if result.pk):
            discard(result)
        raise
    for result in outdated:
        discard(result)
    confirm_runs(provider_id, period)


@transaction.atomic
def _swap_in(results: Sequence[Reconciliation]) -> list[Reconciliation]:
    """Make the results current, and return the outdated ones. An invoice marked meanwhile stays stale."""
    Installation.objects.select_for_update().get()
    outdated = []
    for result in results:
        invoice = open_invoices().filter(pk=result.invoice_id).first()
        current = Reconciliation.objects.filter(invoice=result.invoice_id, is_current=True)
        earlier = current.only("made_at").first()
        if invoice is None or (earlier and earlier.made_at > result.made_at):
            outdated.append(result)
            continue
        if earlier:
            Reconciliation.objects.filter(pk=earlier.pk).update(is_current=False)
            outdated.append(earlier)
        Reconciliation.objects.filter(pk=result.pk).update(is_current=True)
        Invoice.objects.filter(pk=invoice.pk, stale_marks=result.invoice.stale_marks).update(stale_marks=0)
    return outdated


def confirm_runs(provider_id: int, period: Span) -> None:
    """Tell the planner which runs in and around the period are on current invoices."""
    start, end = to_datetime(period[0] - LATE_MARGIN), to_datetime(period[1] + LATE_MARGIN)
    runs = runs_between(start, end).filter(pool__site__provider=provider_id)
    matches = current_matches().filter(run__in=runs, is_doubtful=False)
    by_basis: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for run_id, basis, seconds in matches.values_list("run", "reconciliation__invoice__basis", "gpu_seconds"):
        by_basis[basis][run_id] += seconds
    changed: dict[bool, list[int]] = {True: [], False: []}
    for run in runs.values_list("pk", "num_gpus", "starts_at", "ends_at", "is_billed", named=True):
        used = run.num_gpus * (run.ends_at - run.starts_at).total_seconds()
        is_billed = any(each[run.pk] >= CONFIRMING_SHARE * used for each in by_basis.values())
        if is_billed != run.is_billed:
            changed[is_billed].append(run.pk)
    for is_billed, run_ids in changed.items():
        runs_mark_billed(run_ids, is_billed=is_billed)
