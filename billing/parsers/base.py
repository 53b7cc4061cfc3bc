"""What most invoice formats have in common. A format overrides the rules in which it differs."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any, ClassVar, NamedTuple

from billing.parsers.cells import Cells
from billing.parsers.classify import LineType
from billing.parsers.formats import InvoiceFormat
from billing.parsers.staging import StagedInvoice
from billing.states import Basis, LineKind
from core.imports.report import Report
from core.imports.sheets import Sheet
from core.imports.tables import Options, Row, Table
from core.imports.unpacking import UnpackedFile
from core.slots import HOUR, Instant, day_of, midnight

Quantity = Decimal | None
# Its type, quantity, billed cost and amortized cost.
ParsedLine = tuple[LineType, Quantity, Decimal, Decimal]


class RowType(NamedTuple):
    """What a row's text cells say. Rows with the same text share one."""

    line_type: LineType
    is_gpu: bool
    sku: str
    category: str
    machine: str  # within a scale set


class InvoiceParser:
    """One instance reads one table."""

    format: ClassVar[InvoiceFormat]
    # The format's own text fields that `words` reads. Rows that agree in all texts are classified once.
    more_words: ClassVar[tuple[str, ...]] = ()
    # Whether a row's meaning can depend on the rows above it, so that equal cells are no shortcut.
    reads_in_order: ClassVar[bool] = False

    def __init__(self, table: Table) -> None:
        self.table = table
        self.cells = Cells(table, self.format)

    @classmethod
    def convert(cls, part: UnpackedFile) -> Sheet | None:
        """A sheet from a file of this format that is not a table."""
        return None

    @classmethod
    def basis(cls, staged: StagedInvoice, options: Options, report: Report) -> str:
        """Whether the amounts are billed or amortized cost."""
        return Basis.BILLED.value

    def check_header(self) -> None:
        """Raises Unreadable if the table must not be read as it is mapped."""

    def unit(self, row: Row) -> str:
        return self.cells.text(row, "unit")

    def words(self, row: Row, stated: Mapping[str, str]) -> Mapping[str, str]:
        """The text fields that this format means otherwise than they are `stated`."""
        return {}

    def details(self, row: Row) -> dict[str, Any]:
        return self.cells.details(row, "details")

    def billed_cost(self, row: Row, row_type: RowType) -> Decimal | None:
        return self.cells.number(row, "amount", required=True)

    def is_total(self, row: Row, row_type: RowType, quantity: Quantity, amount: Decimal) -> bool:
        return False

    def basis_shown_by(self, row_type: RowType, amount: Decimal) -> str:
        """The basis that this row proves its file to have, if any."""
        return ""

    def invoice_of(self, row: Row, stated: StagedInvoice) -> StagedInvoice:
        """`stated` is the invoice that the row's own cells name."""
        return stated

    def end(self, start: Instant, stated: Instant | None, quantity: Quantity, line_type: LineType) -> Instant:
        """When the row ends. Without a `stated` end after its start, it covers a day, or else an hour."""
        if stated:
            return stated
        zone = self.cells.zone
        day = day_of(start, zone)
        return midnight(day, zone, 1) if start == midnight(day, zone) else start + HOUR

    def amortized_cost(self, row: Row, row_type: RowType) -> Decimal | None:
        """None if it is the billed cost."""
        return self.cells.number(row, "amortized")

    def lines(self, row: Row, row_type: RowType, quantity: Quantity, amount: Decimal) -> list[ParsedLine]:
        line_type = row_type.line_type
        if row_type.is_gpu and amount < 0:
            line_type = reclassified(line_type, LineKind.CREDIT, line_type.description)
        amortized = self.amortized_cost(row, row_type)
        return [(line_type, quantity, amount, amount if amortized is None else amortized)]


def reclassified(line_type: LineType, kind: LineKind, description: str) -> LineType:
    gpu = line_type.gpu if kind == LineKind.GPU else ""
    return replace(line_type, kind=kind.value, description=description, gpu=gpu, is_host=False)
