"""Matches a provider's invoices for the same days with its runs, and stores nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from django.db.models import Max, Min

from billing.lines import Line
from billing.matching.allocation import Ledger, book_runs
from billing.matching.currencies import RunsByCurrency
from billing.matching.findings import MachineChecker
from billing.matching.machines import mark_seen, prepare, separate_disks
from billing.matching.matcher import Matcher
from billing.matching.types import ExpectedRun, Machine, MatchLimits, Span
from billing.models import Batch, BillRule, Invoice, Item, Tolerances
from billing.selectors.amortization import amortize
from billing.selectors.expected_charges import QuoteBook, expected_runs
from billing.selectors.grouping import ItemGrouper
from billing.selectors.lines import add_days, billed_earlier, with_items
from billing.selectors.month_rules import frozen_rules
from billing.selectors.scope import Scope
from billing.states import LineKind, Part
from core.models import Installation
from core.money import exactly, total
from core.slots import DAY, day_of, instant, to_datetime
from core.text import count
from fleet.currencies import Converter

# How far outside its period an invoice's late lines are still matched.
LATE_MARGIN = 35 * DAY


@dataclass(frozen=True)
class Matched:
    ledgers: dict[int, Ledger]  # by invoice id
    notes: dict[str, list[str]]  # for the invoices' pages, by currency


def overlapping_groups(provider_id: int) -> Iterator[list[Invoice]]:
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


def period_of(invoices: Sequence[Invoice]) -> Span:
    return min(instant(each.starts_at) for each in invoices), max(instant(each.ends_at) for each in invoices)


def rate_day(period: Span, now: datetime) -> date:
    return min(now, to_datetime(period[1] - 1)).date()


@exactly()
def match(invoices: Sequence[Invoice], now: datetime, rules: Sequence[BillRule] | None = None) -> Matched:
    """`rules` take the place of the present ones."""
    tolerances = Tolerances.load()
    limits = MatchLimits(
        tolerances.rate_percent / 100, tolerances.grace_minutes * 60, tolerances.least_amount
    )
    main = max(invoices, key=_gpu_total) if len(invoices) > 1 else invoices[0]
    batches = Batch.objects.filter(invoice__in=invoices)
    first, last = batches.aggregate(Min("first_at"), Max("last_at")).values()
    start, end = period = period_of(invoices)
    late_window = (max(start - LATE_MARGIN, min(start, first)), min(end + LATE_MARGIN, max(end, last)))
    zone = Installation.load().zone
    priced, quotes, notes = {}, {}, defaultdict(list)
    for currency in dict.fromkeys(invoice.currency for invoice in (main, *invoices)):
        converter = Converter(currency, rate_day(period, now))
        quotes[currency] = QuoteBook(main.provider_id, converter)
        priced[currency], unpriced = expected_runs(invoices, period, late_window, converter, now)
        if unpriced:
            notes[currency].append(
                f"Not estimated without an exchange rate into {currency}: {count(unpriced, 'run')}."
            )
    runs = RunsByCurrency(priced)
    matcher = Matcher(runs.all, period, late_window, limits)
    grouper = ItemGrouper(main.provider_id, runs.all, quotes[main.currency], rules)
    day = lru_cache(maxsize=10_000)(partial(day_of, zone=zone))
    ledgers = {invoice.pk: Ledger(period, limits, invoice.currency) for invoice in invoices}
    machines: list[Machine] = []
    for invoice in invoices:
        frozen = frozen_rules(invoice)
        grouper.scope = Scope(main.provider_id, rules if frozen is None else frozen)
        own_machines, groups = grouper.group(invoice)
        machines += own_machines
        for payer, amount in amortize(invoice, own_machines, groups, grouper):
            ledgers[invoice.pk].book_cover(payer, amount)
        for group in groups:
            if group.part != Part.OUTSIDE:
                add_days(group, day)
            ledgers[invoice.pk].book_group(group)

    def likeliest_run(machine: Machine, lines: Sequence[Line]) -> ExpectedRun | None:
        run = matcher.likeliest_run(machine, lines)
        return run and runs.priced_in(machine.currency, run)

    machines.sort(key=lambda machine: (machine.key, machine.invoice_id))
    for _, same in groupby(with_items(machines), lambda pair: pair[0].key):
        seen: set[Any] = set()
        for machine, items in same:
            if first < start and any(line.start < start for item in items for line in item.lines):
                mark_seen(seen, billed_earlier(machine, invoices[0]))
            prepare(machine, items, seen, likeliest_run, day)
    matcher.match(machines)
    checkers = {each: MachineChecker(limits, book.highest_price, each, zone) for each, book in quotes.items()}
    for machine in machines:
        runs.convert(machine)
        separate_disks(machine)
        checkers[machine.currency].inspect(machine)
        ledgers[machine.invoice_id].book_machine(machine)
    book_runs(matcher.run_hours.values(), ledgers, main.pk, last, runs)
    return Matched(ledgers, notes)
