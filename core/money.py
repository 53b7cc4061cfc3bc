"""Exact amounts: one database field, one rounding rule, one way to write them."""

from decimal import ROUND_HALF_UP, Decimal, InvalidOperation
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

ZERO = Decimal(0)
SYMBOLS = {"EUR": "€", "USD": "$", "GBP": "£"}


def to_cents(amount: Decimal) -> Decimal:
    return amount.quantize(Decimal("0.01"), rounding=ROUND_HALF_UP)


def format_money(amount: Decimal | float, currency: str, places: int | None = None) -> str:
    """`€1,234` or `CHF 12.50`. Unless `places` is given, only amounts under 100 show their cents."""
    exact = Decimal(str(amount))
    if places is None:
        places = 2 if 0 < abs(exact) < 100 else 0
    rounded = exact.quantize(Decimal(1).scaleb(-places), rounding=ROUND_HALF_UP)
    return f"{'−' if rounded < 0 else ''}{SYMBOLS.get(currency, f'{currency} ')}{abs(rounded):,f}"


def format_rate(price: Decimal, currency: str) -> str:
    """A unit price with at least cents, and up to six places."""
    return format_money(price, currency, places=min(6, max(2, -int(price.normalize().as_tuple().exponent))))


class ExactDecimalField(models.Field[Any, Any]):
    """A Decimal with every digit kept: text on SQLite, whose own decimals are floating point.

    Sum in Python, and sort through a cast: SQLite would compare the text.
    """

    empty_strings_allowed = False

    def db_type(self, connection: BaseDatabaseWrapper) -> str:
        return "text" if connection.vendor == "sqlite" else "numeric"

    def from_db_value(self, value: Any, expression: Any, connection: BaseDatabaseWrapper) -> Decimal | None:
        return None if value is None else Decimal(value)

    def to_python(self, value: Any) -> Decimal | None:
        if value is None:
            return None
        try:
            amount = Decimal(str(value))
        except InvalidOperation:
            raise ValidationError(f"{value!r} is not a number.", code="invalid") from None
        if not amount.is_finite():
            raise ValidationError(f"{value!r} is not a number.", code="invalid")
        if amount and not -30 <= amount.adjusted() <= 15:
            raise ValidationError("This number is too large or too small for an amount.", code="invalid")
        return amount or ZERO  # 0E-999999 would be stored with all its zeros.

    def get_db_prep_value(self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False) -> Any:
        amount = self.to_python(value)
        return f"{amount:f}" if amount is not None and connection.vendor == "sqlite" else amount

    def formfield(self, *args: Any, **kwargs: Any) -> forms.Field | None:
        return super().formfield(**{"form_class": forms.DecimalField, **kwargs})
