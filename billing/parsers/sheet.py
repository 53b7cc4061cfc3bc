"""gpuplan's own invoice sheet. Any table in no provider's format is read as one."""

import re
from datetime import timedelta
from decimal import Decimal

from billing.parsers.base import InvoiceParser, Quantity, RowType
from billing.parsers.classify import LineType, unit_seconds
from billing.parsers.formats import InvoiceFormat, value_type
from billing.parsers.staging import StagedInvoice
from billing.states import LineKind
from core.imports.errors import Unreadable
from core.imports.formats import Column, Format, plain
from core.imports.tables import Row, Table
from core.money import CENT, ZERO, exact_text
from core.slots import DAY, HOUR, Instant, day_of, midnight
from core.text import listing

TOTAL = re.compile(
    r"\b(?:(?:invoice|grand|net|gross|sub-?) ?)?total\b(?: due)?|\b(?:amount|balance) (?:due|payable)"
    r"|\b(?:gesamt|netto|brutto|rechnungs|end|zwischen)(?:betrag|summe)|\bsumme?\b",
    re.IGNORECASE,
)
# Beside these, a column called cost or amount need not be what was billed.
MONEY_HEADER = re.compile(r"cost|amount|total|credit|discount|tax|vat|betrag|kosten|mwst|netto|brutto|gross")
NOT_A_SUM = re.compile(r"unit|per|rate|type|cent(er|re)|id$|currency|usage|stelle|eligible|privat|reservat")


def _column(key: str, about: str, other_headers: str, *, required: bool = False) -> Column:
    return Column(key, about, tuple(other_headers.split(", ")), required, value_type(key))


COLUMNS = (
    _column("provider", "Who sent the invoice.", "vendor, supplier, cloud, Anbieter"),
    _column(
        "number", "The invoice's number.", "invoice, invoice number, invoice no, invoice id, Rechnungsnummer"
    ),
    _column("period_start", "The first day of the billing period.", "billing period start, period start"),
    _column("issued", "The invoice's date.", "invoice date, Rechnungsdatum"),
    _column("account", "The account or project.", "project, account id, Konto"),
    _column(
        "start",
        "When the use began. Tax and credits need none.",
        "from, start time, start date, usage start, usage start date, usage date, "
        "date, day, von, Beginn, Datum",
        required=True,
    ),
    _column(
        "end",
        "Empty: it follows from the quantity.",
        "to, until, end time, end date, usage end, usage end date, bis, Ende",
    ),
    _column("description", "", "item, SKU description, product, SKU, Beschreibung, Leistung"),
    _column(
        "category",
        "gpu, storage, transfer, commitment, tax, credit or other. Empty: from the description.",
        "kind, type, charge type, cost type",
    ),
    _column("service", "", "service description, service name"),
    _column("resource", "The machine's id.", "resource id, instance id, pod id, machine, instance"),
    _column("attached_to", "For a disk: its machine's id.", "attached instance, attached machine"),
    _column("gpu", "A GPU's name or an instance type.", "GPU type, GPU model, instance type, GPU Typ"),
    _column("gpus", "In the machine.", "GPU count, number of GPUs"),
    _column("location", "", "region, zone, Standort"),
    _column("pricing", "on demand, spot or commitment.", "purchase, purchase option, pricing model"),
    _column("quantity", "", "GPU hours, hours, usage, usage amount, qty, Menge, Stunden, minutes"),
    _column("unit", "Such as hours, GPU hours or GB.", "usage unit, Einheit"),
    _column(
        "amount",
        "What is billed for the line; a credit is negative.",
        "cost, total, line total, charge, Betrag, Kosten",
        required=True,
    ),
    _column("currency", "Such as EUR.", "currency code, Währung"),
    _column("tags", "JSON, or key=value with commas between.", "labels"),
)


class SheetParser(InvoiceParser):
    format = InvoiceFormat(
        Format("Invoice sheet", COLUMNS),
        {column.key: column.key for column in COLUMNS},
        zone=None,
        month_zone=None,
        is_gpu_cloud=True,
        is_free_text=True,
        is_keyed_by_number=True,
    )
    reads_in_order = True

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.last_invoice: StagedInvoice | None = None
        self.total = ZERO
        self.subtotal = ZERO  # of the lines since the last row with a total
        self.summed_rows = 0

    def check_header(self) -> None:
        table = self.table
        money = [name for name in table.layout.unused if MONEY_HEADER.search(plain(name))]
        others = [name for name in money if not NOT_A_SUM.search(plain(name))]
        if others and "amount" not in table.options.mapping:
            table.report.mapping.pop("amount", None)
            names = listing([f"“{name}”" for name in (table.heading("amount"), *others[:8])])
            raise Unreadable(
                f"{table.sheet.name} is in no format that gpuplan knows, and has several columns of money: "
                f"{names}. Say which is the amount. Only that one is added up."
            )

    def unit(self, row: Row) -> str:
        """Without a unit of its own, a row has that in the quantity's header."""
        unit = super().unit(row)
        if unit or not self.cells.text(row, "quantity"):
            return unit
        heading = re.sub(r"(?i)quantity|usage|menge|qty", "", self.table.heading("quantity")).strip("()[] ")
        return heading if unit_seconds(heading) else ""

    def is_total(self, row: Row, row_type: RowType, quantity: Quantity, amount: Decimal) -> bool:
        """Whether the row sums up those above it, judged by its description and its amount."""
        words = self.cells.text(row, "description")
        is_dated = row.raw("start") is not None
        is_named = bool(TOTAL.fullmatch(words) or (not is_dated and quantity is None and TOTAL.search(words)))
        fewest_rows = 2 if words and not is_named else 1
        difference = min(abs(amount - self.total), abs(amount - self.subtotal))
        is_sum = self.summed_rows >= fewest_rows and difference < CENT
        if is_sum and (is_named or (not is_dated and row_type.line_type.kind == LineKind.OTHER)):
            row.skip("It is a total.")
            self.table.report.rows -= 1
            self.subtotal = ZERO
            return True
        if is_named:
            row.error("amount", f"It looks like a total, but the lines add up to {exact_text(self.total)}.")
            return True
        self.total += amount
        self.subtotal += amount
        self.summed_rows += 1
        return False

    def invoice_of(self, row: Row, stated: StagedInvoice) -> StagedInvoice:
        """A row of tax without a date or a number belongs to the invoice above it."""
        last = self.last_invoice
        if last and row.raw("start") is None and row.raw("number") is None:
            is_alike = row.raw("provider") is None or stated.key.provider == last.key.provider
            if is_alike and stated.key.currency == last.key.currency:
                return last
        self.last_invoice = stated
        return stated

    def end(self, start: Instant, stated: Instant | None, quantity: Quantity, line_type: LineType) -> Instant:
        zone = self.cells.zone
        if stated and stated - start < 26 * DAY:
            return stated
        day = day_of(start, zone)
        if stated:  # People write a month as from its first day to its last.
            after = day_of(stated, zone) + timedelta(days=1)
            return midnight(after, zone) if day.day == after.day == 1 else stated
        used = 0
        if line_type.kind == LineKind.GPU and not line_type.is_per_gpu:
            used = min(366 * DAY, round(float(quantity or 0) * (line_type.unit_seconds or 0)))
        if start == midnight(day, zone):
            return max(start + used, midnight(day, zone, 1))
        return start + (used if used > 0 else HOUR)
