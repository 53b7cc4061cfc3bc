"""What every report is made of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal

from dateutil.relativedelta import relativedelta
from django import forms

from core.models import Installation, User
from core.money import format_money, format_rate, to_cents
from core.slots import day_of, instant
from core.web.forms import DayField

Kind = Literal["text", "money", "rate", "number", "day", "month"]
LONGEST_DAYS = 2 * 366


@dataclass(frozen=True)
class Column:
    key: str
    label: str
    kind: Kind = "text"

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("money", "rate", "number")

    def value(self, cell: Any) -> Any:
        if cell is None or not self.is_numeric:
            return cell
        exact = Decimal(str(cell))
        return round(exact, 4) if self.kind == "rate" else to_cents(exact)

    def shown(self, cell: Any, currency: str) -> str:
        if (value := self.value(cell)) in (None, ""):
            return "–"
        writers: dict[str, Callable[[], str]] = {
            "money": lambda: format_money(value, currency, 2),
            "rate": lambda: format_rate(value, currency),
            "number": lambda: f"{value:,.1f}".removesuffix(".0"),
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
    chart: Mapping[str, Any] | None = None
    totals: Sequence[Mapping[str, Any]] = ()

    def records(self) -> Iterator[dict[str, Any]]:
        for row in self.rows:
            values = {column.key: column.value(row.get(column.key)) for column in self.columns}
            yield values | {"currency": row.get("currency", self.currency)}

    def shown(self, rows: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, list[tuple[Column, str]]]]:
        for row in rows:
            currency = row.get("currency", self.currency)
            yield (
                row.get("url", ""),
                [
                    (each, each.shown(row[each.key], currency) if each.key in row else "")
                    for each in self.columns
                ],
            )


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    hint: str = ""


@dataclass
class Findings:
    sections: list[Section]
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    month_to_close: date | None = None


class Question(forms.Form):
    """What is left out of the query string takes its default."""

    def __init__(self, given: Mapping[str, Any], now: datetime) -> None:
        self.today = day_of(instant(now), Installation.load().zone)
        super().__init__(
            self.defaults() | {name: given[name] for name in self.base_fields if given.get(name)}
        )

    def defaults(self) -> dict[str, Any]:
        return {}


class PeriodQuestion(Question):
    first = DayField(label="From")
    last = DayField(label="To")

    def defaults(self) -> dict[str, Any]:
        return {"first": self.today.replace(day=1) - relativedelta(months=1), "last": self.today}

    def clean(self) -> None:
        first, last = self.cleaned_data.get("first"), self.cleaned_data.get("last")
        if first and last and not 0 <= (last - first).days < LONGEST_DAYS:
            self.add_error("last", "It must lie from the first day to two years after it.")


@dataclass(frozen=True)
class Report:
    name: str
    title: str
    about: str
    question: type[Question]
    answer: Callable[[dict[str, Any], User, datetime], Findings]
