"""A chart with its table, which is shown as a page, a CSV, a workbook or JSON."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from core.charts import Chart
from core.money import format_money, format_rate, to_cents

Kind = Literal["text", "money", "rate", "number", "percent", "day", "month"]
ShownRow = tuple[str, list[tuple["Column", str]]]  # Its link and its cells.
MOST_ROWS_SHOWN = 500


@dataclass(frozen=True)
class Column:
    key: str
    label: str
    kind: Kind = "text"
    is_rounded: bool = False  # On the page: a rate to cents, and others to whole numbers.

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("money", "rate", "number", "percent")

    def value(self, cell: Any) -> Any:
        if cell is None or not self.is_numeric:
            return cell
        exact = Decimal(str(cell))
        return round(exact, 4) if self.kind == "rate" else to_cents(exact)

    def shown(self, cell: Any, currency: str) -> str:
        if (value := self.value(cell)) in (None, ""):
            return "–"
        writers: dict[str, Callable[[], str]] = {
            "money": lambda: format_money(value, currency, 0 if self.is_rounded else 2),
            "rate": lambda: format_rate(to_cents(value) if self.is_rounded else value, currency),
            "number": lambda: f"{value:,.{0 if self.is_rounded else 1}f}".removesuffix(".0"),
            "percent": lambda: f"{value:,.1f}",
            "day": lambda: f"{value.day} {value:%b %Y}",
            "month": lambda: f"{value:%B %Y}",
        }
        return writers[self.kind]() if self.kind in writers else str(value)


@dataclass(frozen=True)
class Section:
    """A chart with its table. A row may have its own `currency`, and a `url` for its first cell."""

    name: str
    title: str
    about: str
    columns: Sequence[Column]
    rows: Sequence[Mapping[str, Any]]
    currency: str
    chart: Chart | None = None
    totals: Sequence[Mapping[str, Any]] = ()
    is_whole: bool = False  # The page shows every row, however many there are.
    url: str = ""  # Of the rows behind it.

    def records(self, rows: Sequence[Mapping[str, Any]] | None = None) -> Iterator[dict[str, Any]]:
        """The values for a file: of its rows, or of others such as its totals."""
        for row in self.rows if rows is None else rows:
            values = {column.key: column.value(row.get(column.key)) for column in self.columns}
            yield values | {"currency": row.get("currency", self.currency)}

    def shown_rows(self) -> list[ShownRow]:
        return [self._shown(row) for row in self.rows[: None if self.is_whole else MOST_ROWS_SHOWN]]

    def shown_totals(self) -> list[ShownRow]:
        return [self._shown(row) for row in self.totals]

    def _shown(self, row: Mapping[str, Any]) -> ShownRow:
        currency = row.get("currency", self.currency)
        texts = (each.shown(row[each.key], currency) if each.key in row else "" for each in self.columns)
        return row.get("url", ""), list(zip(self.columns, texts, strict=True))


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    hint: str = ""
    url: str = ""  # Of the rows behind it.
