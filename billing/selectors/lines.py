"""Reads the lines of an invoice's items a few at a time, and the file's row behind a line."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cache
from itertools import islice
from typing import Any

from billing.lines import Line, unpack_lines, unpack_rows
from billing.matching.allocation import LineGroup
from billing.matching.machines import BilledItem, add_to_days
from billing.matching.types import Machine
from billing.models import Invoice, Item, RawBlock, Source, Subject
from billing.selectors.invoices import current_results
from billing.selectors.whole_lines import StoredItem, whole_lines
from core.money import ZERO
from core.slots import Instant, to_datetime

STORED_FIELDS = ("part", "is_host", *BilledItem._fields)


@dataclass(frozen=True)
class RawRow:
    file: str
    number: int
    cells: list[tuple[str, str]]


class ItemLines:
    """A sequence for a paginator, which unpacks only the page that is asked for."""

    def __init__(self, item_ids: Sequence[int]) -> None:
        self.sizes: dict[int, int] = dict(_rows(item_ids, "num_lines"))

    def __len__(self) -> int:
        return sum(self.sizes.values())

    def __getitem__(self, page: slice) -> list[tuple[Item, Line, RawRow]]:
        wanted = {}
        passed = 0
        for pk, size in self.sizes.items():
            if passed < page.stop and passed + size > page.start:
                wanted[pk] = (max(0, page.start - passed), page.stop - passed)
            passed += size
        items = Item.objects.select_related("batch__source").in_bulk(wanted)
        read_block = cache(_raw_block)
        lines = []
        for pk, cut in wanted.items():
            source = items[pk].batch.source
            for line in islice(unpack_lines(items[pk].lines), *cut):
                block, index = divmod(line.position, RawBlock.ROWS)
                lines.append((items[pk], line, _raw_row(source, *read_block(source, block)[index])))
        return lines


def _raw_block(source: Source, number: int) -> list[list[Any]]:
    return unpack_rows(RawBlock.objects.get(source=source, number=number).packed)


def _raw_row(source: Source, sheet: int, number: int, cells: Sequence[Any]) -> RawRow:
    named = zip(source.sheets[sheet]["header"], cells, strict=False)
    filled = [(name, str(cell)) for name, cell in named if cell not in (None, "")]
    return RawRow(source.sheets[sheet]["name"], number, filled)


def exported_lines(format_name: str) -> Iterator[dict[str, object]]:
    """The lines of the current invoices in this format. Others are exported as their original files."""
    items = Item.objects.filter(batch__invoice__in=Invoice.objects.current().filter(format=format_name))
    for item in items.select_related("batch__invoice__provider").order_by("pk").iterator():
        invoice = item.batch.invoice
        assert invoice
        same = ("account", "description", "service", "resource", "gpu", "gpus", "location", "unit", "tags")
        row = {name: getattr(item, name) for name in same} | {"category": item.kind, "pricing": item.purchase}
        row |= {"provider": invoice.provider.name, "number": invoice.number, "currency": invoice.currency}
        if item.part:
            row |= {"resource": item.part, "attached_to": item.resource}
        for line in unpack_lines(item.lines):
            times = {"start": to_datetime(line.start), "end": to_datetime(line.end)}
            yield row | times | {"quantity": line.quantity, "amount": line.amount}


def with_items(machines: Sequence[Machine]) -> Iterator[tuple[Machine, list[BilledItem]]]:
    """Each machine with its items, read a few at a time, since all lines would not fit in memory."""
    for first in range(0, len(machines), 200):
        some = machines[first : first + 200]
        item_ids = [pk for machine in some for pk in machine.item_ids]
        rows = {pk: values for pk, *values in _rows(item_ids, *STORED_FIELDS)}
        for machine in some:
            yield machine, whole_lines([_unpacked(rows[pk]) for pk in machine.item_ids])


def billed_earlier(machine: Machine, invoice: Invoice) -> list[BilledItem]:
    """The machine's items on the provider's invoices of earlier months."""
    results = current_results().filter(
        invoice__provider=invoice.provider_id, invoice__basis=invoice.basis, invoice__month__lt=invoice.month
    )
    result_ids = list(results.values_list("pk", flat=True))
    subjects = Subject.objects.filter(reconciliation__in=result_ids, key=machine.key)
    item_ids = [pk for details in subjects.values_list("details", flat=True) for pk in details["items"]]
    return whole_lines([_unpacked(values) for _, *values in _rows(item_ids, *STORED_FIELDS)])


def add_days(group: LineGroup, day_of: Callable[[Instant], date]) -> None:
    for _, lines in _rows(group.item_ids, "lines"):
        for line in unpack_lines(lines):
            add_to_days(group.days, line, day_of)


def amounts_of(item_ids: Sequence[int]) -> tuple[Decimal, Decimal]:
    """The items' billed and amortized cost."""
    billed = amortized = ZERO
    for _, lines in _rows(item_ids, "lines"):
        for line in unpack_lines(lines):
            billed += line.amount
            amortized += line.amortized
    return billed, amortized


def _unpacked(values: Sequence[Any]) -> StoredItem:
    part, is_host, *columns, lines = values
    return StoredItem(BilledItem._make((*columns, list(unpack_lines(lines)))), part, is_host)


def _rows(item_ids: Sequence[int], *names: str) -> Iterator[Any]:
    for first in range(0, len(item_ids), 900):
        items = Item.objects.filter(pk__in=item_ids[first : first + 900])
        yield from items.order_by("pk").values_list("pk", *names)
