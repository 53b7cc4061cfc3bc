from decimal import Decimal
from functools import cached_property
from typing import Any

from core.models import Installation
from core.money import format_money
from core.web.tables import Amount, Cell, Table


class Money(Amount):
    def render(self, value: Decimal, table: "MoneyTable") -> str:  # type: ignore[override]
        return format_money(value, table.currency) if value else "–"


class MoneyTable(Table):
    @cached_property
    def currency(self) -> str:
        return Installation.load().currency


def cell(name: str, **options: Any) -> Cell:
    return Cell(f"planner/cells/{name}.html", **options)
