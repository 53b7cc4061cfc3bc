"""The lines behind a figure, and the rows of the file behind a line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from billing.lines import Line, unpack_lines, unpack_rows
from billing.models import Invoice, Item, RawBlock, Source
from core.slots import to_datetime


@dataclass(frozen=True)
class RawRow:
    file: str
    number: int
    cells: list[tuple[str, str]]


class ItemLines:
    """A sequence for a paginator, which unpacks only the page that is asked for."""

    def __init__(self, item_ids: Sequence[int]) -> None:
        self.sizes: dict[int, int] = {}
        for first in range(0, len(item_ids), 900):
            self.sizes |= (
                Item.objects.filter(pk__in=item_ids[first : first + 900])
                .order_by("pk")
                .values_list("pk", "num_lines")
            )

    def __len__(self) -> int:
        return sum(self.sizes.values())

    def __getitem__(self, page: slice) -> list[tuple[Item, Line, RawRow]]:
        passed, wanted = 0, {}
        for pk, size in self.sizes.items():
            if passed < page.stop and passed + size > page.start:
                wanted[pk] = (max(0, page.start - passed), page.stop - passed)
            passed += size
        items, rows = Item.objects.select_related("batch__source").in_bulk(wanted), _RawRows()
        lines = [
            (items[pk], line)
            for pk, cut in wanted.items()
            for line in islice(unpack_lines(items[pk].lines), *cut)
        ]
        return [(item, line, rows.at(item.batch.source, line.position)) for item, line in lines]


class _RawRows:
    def __init__(self) -> None:
        self.blocks: dict[tuple[int, int], list[list[Any]]] = {}

    def at(self, source: Source, position: int) -> RawRow:
        block, index = divmod(position, RawBlock.ROWS)
        if (source.pk, block) not in self.blocks:
            self.blocks[source.pk, block] = unpack_rows(
                RawBlock.objects.get(source=source, number=block).packed
            )
        sheet, number, cells = self.blocks[source.pk, block][index]
        filled = [
            (name, str(cell))
            for name, cell in zip(source.sheets[sheet]["header"], cells, strict=False)
            if cell not in (None, "")
        ]
        return RawRow(source.sheets[sheet]["name"], number, filled)


def exported_lines(format_name: str) -> Iterator[dict[str, object]]:
    """The current invoices that came as our own sheet. The others are exported as their original files."""
    items = Item.objects.filter(
        batch__invoice__state=Invoice.State.CURRENT, batch__invoice__format=format_name
    )
    for item in items.select_related("batch__invoice__provider").order_by("pk").iterator():
        invoice = item.batch.invoice
        assert invoice
        same = ("account", "description", "service", "resource", "gpu", "gpus", "location", "unit", "tags")
        row = {name: getattr(item, name) for name in same} | {"category": item.kind, "pricing": item.purchase}
        row |= {"provider": invoice.provider.name, "number": invoice.number, "currency": invoice.currency}
        for line in unpack_lines(item.lines):
            yield row | {
                "start": to_datetime(line.start),
                "end": to_datetime(line.end),
                "quantity": line.quantity,
                "amount": line.amount,
            }
