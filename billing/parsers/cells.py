"""Reads an invoice's cells by gpuplan's field names, with fast paths for common values."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import date, timedelta, tzinfo
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import islice
from operator import itemgetter
from typing import Any

from billing.parsers.formats import InvoiceFormat
from core.imports.errors import BadValue
from core.imports.numbers import parse_measure
from core.imports.tables import NOTHING, Row, Table
from core.imports.times import parse_time
from core.slots import Instant, instant

# A number that needs no locale: any but the likes of `1.234`, whose point may separate thousands.
IS_PLAIN = re.compile(r"-?(?![1-9]\d{0,2}\.\d{3}$)\d{1,15}(?:\.\d{1,40})?(?:[eE]-\d)?", re.ASCII).fullmatch
# AWS marks the tags that its customers made.
USER_PREFIX = re.compile(r"^(resource.?tags[/_ ]|tags/)?(user[:_ ])?", re.IGNORECASE)
TAG_COLUMN = re.compile(r"resource.?tags[/_ ].|tags/.", re.IGNORECASE)
HASHABLE_TIMES = (str, date)
LARGEST, SMALLEST = Decimal("1e15"), Decimal("1e-45")


class Cells:
    def __init__(self, table: Table, invoice_format: InvoiceFormat) -> None:
        self.table = table
        self.format = invoice_format
        positions = table.layout.positions
        self.keys = invoice_format.keys
        self.at = {name: positions[key] for name, key in self.keys.items() if key in positions}
        self.zone: tzinfo = invoice_format.zone or table.zone
        self.tag_columns = {
            index: tag_key(name) for index, name in enumerate(table.layout.header) if TAG_COLUMN.match(name)
        }
        self.defaults = dict(invoice_format.defaults)  # A parser adds what its file says above the header.
        self.instants: dict[Any, Instant] = {}
        self.stated_currency = ""  # by the amount that was read last

    def getter(self, names: Sequence[str], more: Sequence[int] = ()) -> Callable[[Sequence[Any]], Any]:
        indexes = [*(self.at[name] for name in names if name in self.at), *more]
        return itemgetter(*indexes) if indexes else lambda cells: None

    def text(self, row: Row, name: str) -> str:
        """The field's text. It is cut rather than refused, so that a long one holds up no invoice."""
        text = row.text(self.keys[name], limit=10**6)[:500] if name in self.at else ""
        return text or self.defaults.get(name, "")

    @cached_property
    def heading_currency(self) -> str:
        try:
            return parse_measure(self.table.heading(self.keys["amount"]), strict=False).currency
        except BadValue as fault:
            self.table.report.error(f"The amounts cannot be read: {fault}.", sheet=self.table.sheet.name)
            return ""

    def number(self, row: Row, name: str, *, required: bool = False) -> Decimal | None:
        if name not in self.at:
            return None
        cell = row.cells[self.at[name]]
        if type(cell) is str and (plain := _plain_number(cell)) is not None:
            return plain
        amount = row.amount(self.keys[name], required=required)
        if amount is None:
            return None
        if amount.value and not SMALLEST <= abs(amount.value) < LARGEST:
            row.error(self.keys[name], "It is far too large or too small.")
        if name == "amount":
            self.stated_currency = amount.measure.currency
        return amount.value if amount.value else Decimal(0)

    def time(self, row: Row, name: str, *, required: bool = False) -> Instant | None:
        if name not in self.at:
            return None
        cell = row.cells[self.at[name]]
        if isinstance(cell, HASHABLE_TIMES) and (known := self.instants.get(cell)):
            return known
        when = row.time(self.keys[name], required=required, zone=self.zone, usual_order=self.date_order)
        if when is None:
            return None
        if len(self.instants) > 100_000:
            self.instants.clear()
        self.instants[cell] = instant(when)
        return self.instants[cell]

    @cached_property
    def date_order(self) -> str:
        """The order in which a row lies in its billing period, which settles `4/1/25`.

        The maker's own order comes first. Another needs a period that begins on the first of a month.
        """
        usual = self.format.date_order
        if "period_start" not in self.at:
            return usual
        fitting = set()
        for cells in islice(self.rows_with("period_start", "start"), 20):
            for order in ("month", "day"):
                first, day = (
                    day_or_none(cells[self.at[name]], self.zone, order) for name in ("period_start", "start")
                )
                is_inside = first and day and first <= day <= first + timedelta(days=31)
                if order == usual and is_inside:
                    return usual
                if first and first.day == 1 and (is_inside or not usual):
                    fitting.add(order)
        return fitting.pop() if len(fitting) == 1 else usual

    def rows_with(self, *names: str) -> Iterator[Sequence[Any]]:
        """The raw rows below the header that are long enough to have these fields."""
        header = self.table.layout.header_number
        last = max(self.at[name] for name in names)
        return (cells for number, cells in self.table.sheet.rows() if number > header and len(cells) > last)

    def details(self, row: Row, name: str) -> dict[str, Any]:
        """The object in a cell. Empty if it cannot be read, since the line's cost does not depend on it."""
        try:
            details = parse_nested(row.raw(self.keys.get(name, "")))
            return dict(details) if isinstance(details, dict | list) else {}
        except (BadValue, TypeError, ValueError):
            return {}

    def tags(self, row: Row) -> str:
        """The row's tags as JSON. Unreadable tags are left out, so that the line's cost still counts."""
        tags = {
            key: str(cell).strip()
            for index, key in self.tag_columns.items()
            if str(cell := row.cells[index] or "").strip().lower() not in NOTHING
        }
        if "tags" in self.at and (cell := row.raw(self.keys["tags"])):
            try:
                tags |= parse_tags(cell)
            except BadValue:
                self.table.report.note("Some tags cannot be read. Their lines count, without tags.")
        return json.dumps(tags, sort_keys=True) if tags else ""


@lru_cache(maxsize=10_000)
def _plain_number(text: str) -> Decimal | None:
    return Decimal(text) if IS_PLAIN(text) else None


def day_or_none(cell: Any, zone: tzinfo, date_order: str = "") -> date | None:
    try:
        return parse_time(cell, zone, date_order).date()
    except BadValue:
        return None


def parse_nested(cell: Any) -> Any:
    """A list or an object inside one cell, written as JSON or as a Python literal."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(f"{{{cell}}}" if cell.startswith('"') else cell, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError):
        pass
    try:
        return ast.literal_eval(cell)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise BadValue("it is neither JSON nor a list") from None


def tag_key(name: str) -> str:
    return USER_PREFIX.sub("", name.strip()).lower()


def parse_tags(cell: Any) -> dict[str, str]:
    if isinstance(cell, str) and re.match(r"\{?[\w.:/ -]+=", cell):  # Athena writes a map as {a=1, b=2}.
        pairs: Any = [pair.partition("=")[::2] for pair in re.split("[,;]", cell.strip("{}")) if pair.strip()]
    else:
        pairs = parse_nested(cell)
    try:
        if isinstance(pairs, dict):
            pairs = pairs.items()
        items = ((each["key"], each["value"]) if isinstance(each, dict) else each for each in pairs)
        return {tag_key(str(key)): str(value).strip() for key, value in items if value not in (None, "")}
    except (TypeError, ValueError, KeyError):
        raise BadValue("it is not a list of keys and values") from None
