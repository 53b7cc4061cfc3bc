"""Turns each row of an invoice into lines, by its format's rules. What many rows share is cached."""

import re
from collections.abc import Callable, Collection
from datetime import date
from typing import Any, TypeVar

from billing.parsers.base import InvoiceParser, RowType
from billing.parsers.cells import parse_nested
from billing.parsers.classify import classify
from billing.parsers.providers import UNNAMED, Providers
from billing.parsers.staging import InvoiceKey, StagedInvoice, StagedItem, Staging
from billing.states import LineKind
from core.imports.errors import BadValue
from core.imports.formats import plain
from core.imports.report import MOST_LISTED
from core.imports.tables import Row
from core.money import ZERO
from core.slots import DAY, Instant, day_of, to_datetime

T = TypeVar("T")
MAX_CACHED = 30_000
KEY_FIELDS = ("provider", "payer", "period_start", "month", "number", "currency")
TEXT_FIELDS = (
    "account",
    "account_name",
    "service",
    "family",
    "sku",
    "description",
    "gpu",
    "location",
    "zone",
    "category",
    "pricing",
    "correction",
    "commitment",
    "commitment_status",
)


class RowReader:
    def __init__(
        self, parser: InvoiceParser, staging: Staging, providers: Providers, instances: Collection[str]
    ) -> None:
        self.parser = parser
        self.table = parser.table
        self.format = parser.format
        self.cells = cells = parser.cells
        self.staging = staging
        self.providers = providers
        self.instances = instances
        self.month_zone = self.format.month_zone or self.table.zone
        # These pick the cells that are the keys of the caches below.
        self.key_cells = cells.getter(KEY_FIELDS)
        self.word_cells = cells.getter((*TEXT_FIELDS, "unit", "details", "gpus"))
        self.tag_cells = cells.getter(["tags"], list(cells.tag_columns))
        self.resource_cell = cells.getter(["resource"])
        self.invoices: dict[Any, StagedInvoice] = {}
        self.row_types: dict[Any, RowType] = {}
        self.tags: dict[Any, str] = {}
        self.resources: dict[Any, str] = {}
        self.months: dict[Instant, date] = {}
        self.last_start: Instant | None = None
        self.records: list[tuple[StagedInvoice, int, dict[str, Any]]] = []

    def read(self) -> None:
        self.staging.sheets.append({"name": self.table.sheet.name, "header": self.table.layout.header})
        width = self.table.width
        undated: list[Row] = []
        for row in self.table:
            if len(row.cells) < width:
                row.cells = [*row.cells, *[None] * (width - len(row.cells))]
            if self.last_start is None and len(undated) < 100 and row.raw(self.cells.keys["start"]) is None:
                undated.append(row)  # Such as a credit above the first dated line, on whose invoice it is.
            else:
                self._read_row(row)
        for row in undated:
            self._read_row(row)

    def _read_row(self, row: Row) -> None:
        cells, parser, staging = self.cells, self.parser, self.staging
        cells.stated_currency = ""
        amount = cells.number(row, "amount", required=True)
        quantity = cells.number(row, "quantity")
        words = (self.word_cells(row.cells), quantity is None)
        row_type = _cached(self.row_types, words, self._classify, row)
        may_be_undated = self.last_start is not None and not row_type.is_gpu
        start = self.last_start = cells.time(row, "start", required=not may_be_undated) or self.last_start
        if amount is None or start is None or row.failed or parser.is_total(row, row_type, quantity, amount):
            return
        end = cells.time(row, "end")
        if end and end < start:
            row.error(cells.keys["end"], "It ends before it begins.")
        end = parser.end(start, end if end and end > start else None, quantity, row_type.line_type)
        month = self.months.get(start) or self._month(start)
        key_cells = (self.key_cells(row.cells), month, cells.stated_currency)
        staged = parser.invoice_of(row, _cached(self.invoices, key_cells, self._invoice, row))
        tags = _cached(self.tags, self.tag_cells(row.cells), cells.tags, row)
        resource = _cached(self.resources, self.resource_cell(row.cells), self._resource, row)
        resource += row_type.machine
        if basis := parser.basis_shown_by(row_type, amount):
            staged.bases.add(basis)
        lines = parser.lines(row, row_type, quantity, amount)
        if row.failed:
            return
        staging.add_row(row.number, row.cells)
        staged.num_lines += 1
        for line_type, line_quantity, billed, amortized in lines:
            # By id where the type is the shared one: the item keeps it alive, and hashing it is slow.
            key = (staged, id(line_type) if line_type is row_type.line_type else line_type, resource, tags)
            if (item := staging.items.get(key)) is None:
                item = staging.items[key] = StagedItem(staged, line_type, row_type.sku, resource, tags)
            staging.add_line(item, start, end, line_quantity, billed, amortized)
        if staging.position < MOST_LISTED:
            record = {
                "start": to_datetime(start),
                "end": to_datetime(end),
                "resource": resource,
                "quantity": quantity,
                "amount": sum((line[2] for line in lines), ZERO),
                "currency": staged.key.currency,
            }
            self.records.append((staged, row.number, vars(lines[0][0]) | record))

    def _classify(self, row: Row) -> RowType:
        cells = self.cells
        words = {name: cells.text(row, name) for name in TEXT_FIELDS}
        words["quantity"] = cells.text(row, "quantity")
        words["unit"] = self.parser.unit(row)
        try:
            details = parse_nested(row.raw(cells.keys.get("details", "")))
            details = dict(details) if isinstance(details, dict | list) else {}
        except (BadValue, TypeError, ValueError):
            details = {}
        gpus = row.whole(cells.keys.get("gpus", ""))
        if gpus is not None and not 0 <= gpus <= 10**6:
            row.error("gpus", "It must be from 0 to 1,000,000.")
        line_type = classify(words, details, gpus or None, self.instances, self.format)
        name = str(details.get("VMName") or "")
        machine = f"/{name[:100]}" if re.fullmatch(r"[\w.-]+_\w+", name) else ""
        is_gpu = line_type.kind == LineKind.GPU
        return RowType(line_type, is_gpu, words["sku"], plain(words["category"]), machine)

    def _resource(self, row: Row) -> str:
        return self.cells.text(row, "resource")

    def _invoice(self, row: Row) -> StagedInvoice:
        cells, options, note = self.cells, self.table.options, self.table.report.note
        name = cells.text(row, "provider")[:100] or options.provider or self.format.provider
        if not name:
            note(
                f"The invoice does not say whose it is. Name the provider, or it is filed under “{UNNAMED}”."
            )
        stated = [cells.stated_currency, cells.heading_currency]
        if fixed := self.format.defaults.get("currency"):
            stated.append(options.currency or fixed)
            note(f"This format names no currency, and is taken to be in {stated[-1]}.")
        currency = row.currency(cells.keys.get("currency", ""), stated, of=cells.keys["amount"])
        number = cells.text(row, "number")[:100]
        # Without a payer, a provider or a number, nothing says that two files are one invoice.
        payer = cells.text(row, "payer")[:200] or ("" if name or number else self.table.sheet.name[:200])
        key = InvoiceKey(self.providers.named(name or UNNAMED).name, payer, self._period(row), "", currency)
        if self.format.is_keyed_by_number and number:
            key = key._replace(month=None, number=number)
        staged = self.staging.invoice(key, self.format)
        staged.numbers |= {number} - {""}
        return staged

    def _period(self, row: Row) -> date:
        """The month of the row's billing period, or else of its start."""
        if period_start := self.cells.time(row, "period_start"):
            return self._month(period_start + DAY // 2)  # It may be a local midnight.
        digits = re.sub(r"\D", "", self.cells.text(row, "month"))
        if stated := re.fullmatch(r"(20\d\d)(0[1-9]|1[012])", digits):
            return date(int(stated[1]), int(stated[2]), 1)
        return self._month(self.last_start or 0)

    def _month(self, at: Instant) -> date:
        if len(self.months) > MAX_CACHED:
            self.months.clear()
        return self.months.setdefault(at, day_of(at, self.month_zone).replace(day=1))


def _cached(known: dict[Any, T], key: Any, compute: Callable[[Row], T], row: Row) -> T:
    """`compute(row)`, cached by `key`. A row with an error is not cached, so that each one reports it."""
    try:
        found = known.get(key)
    except TypeError:  # A cell that holds a list or an object.
        found = known.get(key := repr(key))
    if found is None:
        found = compute(row)
        if len(known) > MAX_CACHED:
            known.clear()
        if not row.failed:
            known[key] = found
    return found
