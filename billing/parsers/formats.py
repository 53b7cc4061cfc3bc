"""How an invoice format declares its columns and its properties."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from typing import Literal

from core.imports.formats import Column, Format

TIMES = {"start", "end", "period_start", "period_end", "issued"}
NUMBERS = {"amount", "amortized", "quantity", "gpus"}


@dataclass(frozen=True)
class InvoiceFormat:
    """`keys` gives the column for each of our fields. Without a zone, times are in the installation's."""

    table: Format
    keys: Mapping[str, str]
    provider: str = ""
    zone: tzinfo | None = UTC
    month_zone: tzinfo | None = UTC
    date_order: str = ""  # `day` or `month`, whichever the maker puts first
    defaults: Mapping[str, str] = field(default_factory=dict)  # for a field without a column
    is_gpu_cloud: bool = False  # Every line is in scope, not only those of GPU machines.
    has_amortized_cost: bool = False
    is_free_text: bool = False  # People write the descriptions, so words alone may say tax or credit.
    is_pod: bool = False
    is_keyed_by_number: bool = False  # An invoice's number identifies it, whatever months it covers.

    @property
    def name(self) -> str:
        """Stored with each invoice."""
        return self.table.name


def value_type(name: str) -> Literal["text", "number", "time"]:
    if name in TIMES:
        return "time"
    return "number" if name in NUMBERS or name.endswith("_amount") else "text"


def columns(title: str, **headers: str) -> tuple[Format, dict[str, str]]:
    """Each field's headers, the best first. A required one begins with `!`.

    A format's own fields are read as numbers if their names end in `_amount`.
    """
    by_field = {}
    for name, text in headers.items():
        first, *others = text.lstrip("!").split()
        by_field[name] = Column(first, "", tuple(others), text.startswith("!"), value_type(name))
    return Format(title, tuple(by_field.values())), {name: column.key for name, column in by_field.items()}
