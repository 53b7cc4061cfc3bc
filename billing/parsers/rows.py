"""Turns each row of an invoice into lines, by its format's rules. What many rows share is cached."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any, TypeVar

from billing.parsers.base import InvoiceParser, ParsedLine, RowType
from billing.parsers.classify import classify
from billing.parsers.machine_parts import MachineParts
from billing.parsers.providers import UNNAMED, Providers
from billing.parsers.staging import InvoiceKey, StagedInvoice, StagedItem, Staging
from billing.states import LineKind
from core.currency_codes import is_currency
from core.imports.formats import plain
from core.imports.report import MOST_LISTED
from core.imports.tables import Row
from core.money import ZERO, to_fine
from core.slots import DAY, HOUR, Instant, day_of, to_datetime

T = TypeVar("T")
Span = tuple[Instant, Instant, date]  # A row's start and end, and the month of its start.
MAX_CACHED = 30_000
UNTIMED_KINDS = (LineKind.TAX, LineKind.CREDIT)
KEY_FIELDS = ("provider", "host", "issuer", "payer", "period_start", "month", "number", "currency")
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
    "reservation_status",
    "meter",
    "part",
)


@dataclass(slots=True)
class Charge:
    """What a row's text cells mean, and the lines of the last row that had them."""

    row_type: RowType
    resource: str
    tags: str
    numbers: Any = None  # that row's cells
    month: date | None = None
    staged: StagedInvoice | None = None
    lines: Sequence[ParsedLine] = ()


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
        self.machines = MachineParts(cells, self._row_type)
        self.words = (*TEXT_FIELDS, *parser.more_words)
        # These pick the cells that are the keys of the caches below.
        words = (*self.words, "unit", "details", "gpus")
        texts = (*words, *KEY_FIELDS, "tags", "resource", "attached_to")
        self.key_cells = cells.getter(KEY_FIELDS)
        self.word_cells = cells.getter(words)
        self.tag_cells = cells.getter(["tags"], list(cells.tag_columns))
        self.text_cells = cells.getter(texts, list(cells.tag_columns))
        self.time_cells = cells.getter(["start", "end"])
        self.number_cells = cells.getter([name for name in cells.at if name not in (*texts, "start", "end")])
        self.invoices: dict[Any, StagedInvoice] = {}
        self.row_types: dict[Any, RowType] = {}
        self.tags: dict[Any, str] = {}
        self.charges: dict[Any, Charge] = {}
        self.spans: dict[Any, Span] = {}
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
        """Most rows repeat an earlier one at another time, and then only their cells are compared."""
        values = row.cells
        texts = self.text_cells(values)
        try:
            charge = self.charges.get(texts)
            span = self.spans.get(self.time_cells(values))
        except TypeError:  # A cell that holds a list or an object.
            charge, span = self.charges.get(texts := repr(texts)), None
        if charge and span and charge.numbers == self.number_cells(values) and charge.month == span[2]:
            self.last_start = span[0]
        else:
            charge = charge or self._charge(row, texts)
            if not (span := self._read_numbers(row, charge, span)):
                return
        staging, staged, shared = self.staging, charge.staged, charge.row_type.line_type
        assert staged
        start, end, _ = span
        staging.add_row(row.number, values)
        staged.num_lines += 1
        for line_type, quantity, billed, amortized in charge.lines:
            # By id where the type is the shared one: the item keeps it alive, and hashing it is slow.
            key = (staged, id(shared) if line_type is shared else line_type, charge.resource, charge.tags)
            if (item := staging.items.get(key)) is None:
                item = StagedItem(staged, line_type, charge.row_type.sku, charge.resource, charge.tags)
                staging.items[key] = item
            staging.add_line(item, start, end, quantity, billed, amortized)
        if staging.position < MOST_LISTED:
            self.records.append((staged, row.number, _record(charge, staged, start, end)))

    def _charge(self, row: Row, texts: Any) -> Charge:
        row_type = self._row_type(row)
        tags = _cached(self.tags, self.tag_cells(row.cells), self.cells.tags, row)
        resource = self.cells.text(row, "resource")
        row_type, resource = self.machines.place(row, row_type, resource, tags)
        charge = Charge(row_type, resource + row_type.machine, tags)
        if not (row.failed or self.parser.reads_in_order):
            _remember(self.charges, texts, charge)
        return charge

    def _read_numbers(self, row: Row, charge: Charge, span: Span | None) -> Span | None:
        """Give the charge this row's lines. None if the row is at fault or is a total."""
        cells, parser, row_type = self.cells, self.parser, charge.row_type
        cells.stated_currency = ""
        amount = parser.billed_cost(row, row_type)
        quantity = cells.number(row, "quantity")
        may_be_undated = self.last_start is not None and not row_type.is_gpu
        stated = span[0] if span else cells.time(row, "start", required=not may_be_undated)
        start = self.last_start = stated or self.last_start
        if amount is None or start is None or row.failed or parser.is_total(row, row_type, quantity, amount):
            return None
        if span is None:
            end = cells.time(row, "end")
            if end and end < start:
                row.error(cells.keys["end"], "It ends before it begins.")
            end = parser.end(start, end if end and end > start else None, quantity, row_type.line_type)
            span = (start, end, self.months.get(start) or self._month(start))
            if stated and not (row.failed or parser.reads_in_order):
                _remember(self.spans, self.time_cells(row.cells), span)
        key_cells = (self.key_cells(row.cells), span[2], cells.stated_currency)
        staged = parser.invoice_of(row, _cached(self.invoices, key_cells, self._invoice, row))
        if basis := parser.basis_shown_by(row_type, amount):
            staged.bases.add(basis)
        lines = parser.lines(row, row_type, quantity, amount)
        if row.failed:
            return None
        charge.numbers, charge.month = self.number_cells(row.cells), span[2]
        charge.staged, charge.lines = staged, lines
        return span

    def _row_type(self, row: Row) -> RowType:
        has_quantity = self.format.is_free_text and row.raw("quantity") is not None
        return _cached(self.row_types, (self.word_cells(row.cells), has_quantity), self._classify, row)

    def _classify(self, row: Row) -> RowType:
        cells = self.cells
        words = {name: cells.text(row, name) for name in self.words}
        words["quantity"] = cells.text(row, "quantity")
        words["unit"] = self.parser.unit(row)
        words |= self.parser.words(row, words)
        details = self.parser.details(row)
        gpus = row.whole(cells.keys.get("gpus", ""))
        if gpus is not None and not 0 <= gpus <= 10**6:
            row.error("gpus", "It must be from 0 to 1,000,000.")
        line_type = classify(words, details, gpus or None, self.instances, self.format)
        name = str(details.get("VMName") or "")
        machine = f"/{name[:100]}" if re.fullmatch(r"[\w.-]+_\w+", name) else ""
        is_gpu = line_type.kind == LineKind.GPU
        return RowType(line_type, is_gpu, words["sku"], plain(words["category"]), machine)

    def _provider(self, row: Row) -> str:
        """A seller in a cloud's marketplace is on that cloud's invoice."""
        seller, host, issuer = (self.cells.text(row, name)[:100] for name in ("provider", "host", "issuer"))
        if host and issuer and self.providers.named(host).name == self.providers.named(issuer).name:
            return host
        return seller or issuer

    def _invoice(self, row: Row) -> StagedInvoice:
        cells, options, note = self.cells, self.table.options, self.table.report.note
        name = self._provider(row) or options.provider or self.format.provider
        if not name:
            note(
                f"The invoice does not say whose it is. Name the provider, or it is filed under “{UNNAMED}”."
            )
        stated = [cells.stated_currency, cells.heading_currency]
        if fixed := self.format.defaults.get("currency"):
            stated.append(options.currency or fixed)
            note(f"This format names no currency, and is taken to be in {stated[-1]}.")
        elif above := cells.defaults.get("currency", "").upper():
            stated.append(above)
            if not is_currency(above):
                row.error("", f"The currency above the header, {above[:20]}, is not an ISO 4217 code.")
        currency = row.currency(cells.keys.get("currency", ""), stated, of=cells.keys["amount"])
        number = cells.text(row, "number")[:100]
        # Without a payer, a provider or a number, nothing says that two files are one invoice.
        payer = cells.text(row, "payer")[:200] or ("" if name or number else self.table.sheet.name[:200])
        key = InvoiceKey(self.providers.named(name or UNNAMED).name, payer, self._period(row), "", currency)
        if self.format.is_keyed_by_number and number:
            key = key._replace(month=None, number=number)
        staged = self.staging.invoice(key, self.format)
        staged.numbers |= {number} - {""}
        if cells.time(row, "period_start") or cells.text(row, "month"):
            staged.stated_month = staged.stated_month or self._period(row)
        if issued := cells.time(row, "issued"):
            staged.issued_month = self._month(issued)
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


def _record(charge: Charge, staged: StagedInvoice, start: Instant, end: Instant) -> dict[str, Any]:
    """A row as the import's report lists it."""
    line_type, quantity, _, _ = charge.lines[0]
    hours = None
    if quantity is not None and line_type.unit_seconds and line_type.kind not in UNTIMED_KINDS:
        hours = to_fine(quantity * Decimal(str(line_type.unit_seconds)) / HOUR)
    return vars(line_type) | {
        "start": to_datetime(start),
        "end": to_datetime(end),
        "resource": charge.resource,
        "quantity": quantity,
        "hours": hours,
        "amount": sum((line[2] for line in charge.lines), ZERO),
        "amortized": sum((line[3] for line in charge.lines), ZERO),
        "currency": staged.key.currency,
    }


def _remember(known: dict[Any, T], key: Any, value: T) -> None:
    if len(known) > MAX_CACHED:
        known.clear()
    known[key] = value


def _cached(known: dict[Any, T], key: Any, compute: Callable[[Row], T], row: Row) -> T:
    """`compute(row)`, cached by `key`. A row with an error is not cached, so that each one reports it."""
    try:
        found = known.get(key)
    except TypeError:  # A cell that holds a list or an object.
        found = known.get(key := repr(key))
    if found is None:
        found = compute(row)
        if not row.failed:
            _remember(known, key, found)
    return found
