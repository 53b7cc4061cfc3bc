"""The model field for exact amounts."""

from decimal import Decimal, InvalidOperation
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

from core.money import ZERO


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
            amount = Decimal("NaN")
        if not amount.is_finite():
            raise ValidationError(f"{value!r} is not a number.", code="invalid")
        if amount and not -50 <= amount.adjusted() <= 24:
            raise ValidationError("This number is too large or too small for an amount.", code="invalid")
        return amount or ZERO  # 0E-999999 would be stored with all its zeros.

    def get_db_prep_value(self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False) -> Any:
        amount = self.to_python(value)
        return f"{amount:f}" if amount is not None and connection.vendor == "sqlite" else amount

    def formfield(self, *args: Any, **kwargs: Any) -> forms.Field | None:
        return super().formfield(**{"form_class": forms.DecimalField, **kwargs})
