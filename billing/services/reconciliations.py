"""Keeps reconciliations up to date. A provider's invoices for the same days are matched together."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from django.db import transaction
from django.db.models import F, Max, Min, QuerySet
from django.utils import timezone

from billing.matching.allocation import CONFIRMING_SHARE, Ledger, book_runs
from billing.matching.findings import MachineChecker
from billing.matching.machines import mark_seen, prepare, separate_disks
from billing.matching.matcher import Matcher
from billing.matching.types import ExpectedRun, Machine, MatchLimits, Span
from billing.models import Batch, ClosedMonth, Invoice, Item, Reconciliation, Tolerances
from billing.selectors.expected_charges import QuoteBook, expected_runs
from billing.selectors.grouping import ItemGrouper
from billing.selectors.invoices import current_results
from billing.selectors.lines import add_days, billed_earlier, with_items
from billing.selectors.runs import current_matches
from billing.services.results import discard, write_hidden
from billing.states import LineKind, Part
from core.leases import Columns, work_under_lease
from core.models import Installation
from core.money import exactly, total
from core.slots import DAY, day_of, instant, to_datetime
from core.text import count
from fleet.currencies import Converter
from planner.models import RunEvent
from planner.runs.estimates import runs_between
from planner.runs.rentals import runs_mark_billed

# How far outside its period an invoice's late lines are still matched.
LATE_MARGIN = 35 * DAY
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
    stale = open_invoices().filter(stale_marks__gt=0, error="")
    for provider_id in sorted(set(stale.values_list("provider", flat=True))):
        if only is not None and provider_id not in only:
            continue
        for invoices in _overlapping_groups(provider_id):
            if sum(each.num_lines for each in invoices) <= (most_lines or 10**12):
                _reconcile_if_free(invoices, stale.filter(pk__in=[each.pk for each in invoices]), now)


def _reconcile_if_free(invoices: Sequence[Invoice], stale: QuerySet[Invoice], now: datetime) -> None:
    """Match them under a lease. Doing it twice at once is harmless, but wastes minutes of a worker."""
    released = {"matching_since": None, "matching_attempts": 0}

    def match(claimed: QuerySet[Invoice]) -> Columns:
        _reconcile(invoices, now)
        return released

    def failed(error: str) -> Columns:
        stale.update(error=error[:300])
        return released

    work_under_lease(
        Invoice.objects.filter(pk__in=list(stale.values_list("pk", flat=True))),
        timezone.now(),  # `now` may be the start of a long import.
        match,
        failed,
        heartbeat="matching_since",
        attempts="matching_attempts",
    )


def discard_outdated(now: datetime) -> None:
    """Delete the hidden results that a killed process left behind."""
    hidden = Reconciliation.objects.filter(is_current=False, made_at__lt=now - timedelta(hours=6))
    for result in hidden.only("pk"):
        discard(result)


def _overlapping_groups(provider_id: int) -> Iterator[list[Invoice]]:
    """The provider's current invoices, in groups of one basis that cover the same days."""
    invoices = Invoice.objects.current().filter(provider=provider_id).order_by("basis", "starts_at", "pk")
    for _, (first, *others) in groupby(invoices, lambda invoice: invoice.basis):
        group = [first]
        for invoice in others:
            # Months in different zones overlap by some hours, and are still different months.
            is_later = invoice.starts_at + timedelta(hours=15) >= max(each.ends_at for each in group)
            if is_later and invoice.month != group[-1].month:
                yield group
                group = []
            group.append(invoice)
        yield group


def _gpu_total(invoice: Invoice) -> Decimal:
    items = Item.objects.filter(kind=LineKind.GPU, batch__invoice=invoice)
    return total(items.values_list("amount", flat=True))


@exactly()
def _reconcile(invoices: Sequence[Invoice], now: datetime) -> None:
    last_event = RunEvent.objects.aggregate(last=Max("pk"))["last"] or 0
    end = max(instant(each.ends_at) for each in invoices)
    period = (min(instant(each.starts_at) for each in invoices), end)
    rate_day = min(now, to_datetime(end - 1)).date()
    to_own_currency = Converter(Installation.load().currency, rate_day)
    main = max(invoices, key=_gpu_total) if len(invoices) > 1 else invoices[0]
    may_change = set(open_invoices().values_list("pk", flat=True))
    results = []
    try:
        for currency in dict.fromkeys(invoice.currency for invoice in invoices):
            alike = [invoice for invoice in invoices if invoice.currency == currency]
            ledgers, notes = _match(alike, main, period, Converter(currency, rate_day), now)
            conversion = to_own_currency.conversion(currency)
            for invoice in (invoice for invoice in alike if invoice.pk in may_change):
                result = Reconciliation(invoice=invoice, made_at=now, last_event=last_event, notes=notes)
                if conversion:
                    result.exchange_rate, result.conversion = conversion.factor, conversion.note
                results.append(result)
                write_hidden(result, ledgers[invoice.pk])
        outdated = _swap_in(results)
    except BaseException:
        for result in (result for result in results if result.pk):
            discard(result)
        raise
    for result in outdated:
        discard(result)
    confirm_runs(main.provider_id, period)


def _match(
    invoices: Sequence[Invoice], main: Invoice, period: Span, converter: Converter, now: datetime
) -> tuple[dict[int, Ledger], list[str]]:
    """Match invoices of one currency. Return their ledgers by id, and notes for their pages."""
    tolerances = Tolerances.load()
    limits = MatchLimits(
        tolerances.rate_percent / 100, tolerances.grace_minutes * 60, tolerances.least_amount
    )
    batches = Batch.objects.filter(invoice__in=invoices)
    first, last = batches.aggregate(Min("first_at"), Max("last_at")).values()
    start, end = period
    late_window = (max(start - LATE_MARGIN, min(start, first)), min(end + LATE_MARGIN, max(end, last)))
    runs: list[ExpectedRun] = []
    notes = []
    if main in invoices:
        runs, unpriced = expected_runs(invoices, period, late_window, converter, now)
        if unpriced:
            notes.append(
                f"Left out without an exchange rate into {converter.currency}: {count(unpriced, 'run')}."
            )
    else:
        notes.append(f"Runs are matched with the invoice in {main.currency}, which has most of the GPU time.")
    quotes = QuoteBook(main.provider_id, converter)
    matcher = Matcher(runs, period, late_window, limits)
    grouper = ItemGrouper(main.provider_id, runs, quotes)
    zone = Installation.load().zone
    day = lru_cache(maxsize=10_000)(partial(day_of, zone=zone))
    ledgers = {invoice.pk: Ledger(period, limits) for invoice in invoices}
    machines: list[Machine] = []
    for invoice in invoices:
        own_machines, groups = grouper.group(invoice)
        machines += own_machines
        for group in groups:
            if group.part != Part.OUTSIDE:
                add_days(group, day)
            ledgers[invoice.pk].book_group(group)
    machines.sort(key=lambda machine: (machine.key, machine.invoice_id))
    for _, same in groupby(with_items(machines), lambda pair: pair[0].key):
        seen: set[Any] = set()
        for machine, items in same:
            if first < start and any(line.start < start for item in items for line in item.lines):
                mark_seen(seen, billed_earlier(machine, invoices[0]))
            prepare(machine, items, seen, matcher.likeliest_run, day)
    matcher.match(machines)
    checker = MachineChecker(limits, quotes.highest_price, converter.currency, zone)
    for machine in machines:
        separate_disks(machine)
        checker.inspect(machine)
        ledgers[machine.invoice_id].book_machine(machine)
    if main in invoices:
        book_runs(matcher.run_hours.values(), ledgers, main.pk, last)
    return ledgers, notes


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
