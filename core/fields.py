"""Model fields for exact amounts and for short lists."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.core.validators import EmailValidator
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

from core.money import ZERO

LONGEST_EMAIL = 254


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


class ListInput(forms.CharField):
    def prepare_value(self, value: Any) -> Any:
        return ", ".join(map(str, value)) if isinstance(value, list) else value

    def to_python(self, value: Any) -> Any:
        return super().to_python(self.prepare_value(value))


class ListField(models.JSONField[Any, Any]):
    """A short, sorted list without repeats. People type it with commas, and programs send a JSON list."""

    MOST_ITEMS = 16

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"default": list, "blank": True, **kwargs})

    def item(self, value: object) -> Any:
        """Raises ValidationError."""
        raise NotImplementedError

    def to_python(self, value: Any) -> list[Any]:
        if isinstance(value, str):
            value = [word for word in re.split(r"[,;\s]+", value) if word.lower() not in ("", "or")]
        if not isinstance(value, list) or len(value) > self.MOST_ITEMS:
            raise ValidationError(f"Give a list of at most {self.MOST_ITEMS} entries.", code="invalid")
        return sorted({self.item(each) for each in value})

    def save_form_data(self, instance: models.Model, data: Any) -> None:
        super().save_form_data(instance, data or [])

    def formfield(self, *args: Any, **kwargs: Any) -> forms.Field | None:
        options: dict[str, Any] = {"form_class": ListInput, "initial": "", "show_hidden_initial": False}
        return models.Field.formfield(self, **options | kwargs)


class CountListField(ListField):
    """Whole numbers from 1 on."""

    def item(self, value: object) -> int:
        if not re.fullmatch(r"0*[1-9][0-9]{0,5}", str(value)):
            raise ValidationError(f"“{str(value)[:30]}” is not a whole number from 1 to 999,999.")
        return int(str(value))


class CodeListField(ListField):
    """Short codes such as EU, in capitals."""

    def item(self, value: object) -> str:
        short_code(value)
        return str(value).upper()


class EmailListField(ListField):
    """Also takes `Ann Lee <ann@example.org>`. Addresses that differ only in capitals count as one."""

    MOST_ITEMS = 50
    NAMED_ADDRESS = re.compile(r'(?:^|(?<=[,;\n]))(?: *"[^"]*")?[^,;\n<>@"]*<([^<>]*)>')

    def to_python(self, value: Any) -> list[Any]:
        if isinstance(value, str):
            value = self.NAMED_ADDRESS.sub(r"\1", value)
        return sorted({each.lower(): each for each in super().to_python(value)}.values())

    def item(self, value: object) -> str:
        EmailValidator(f"“{str(value)[:60]}” is not an e-mail address.")(
            value if isinstance(value, str) else ""
        )
        if len(str(value)) > LONGEST_EMAIL:
            raise ValidationError(f"An e-mail address has at most {LONGEST_EMAIL} characters.")
        return str(value)


def short_code(value: object) -> None:
    if not (isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9-]{1,20}", value)):
        raise ValidationError(f"“{str(value)[:30]}” is not a code of letters and digits, such as EU.")
