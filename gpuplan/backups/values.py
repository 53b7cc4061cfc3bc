"""How a column's values are written in a backup, so that either database gets them back exactly."""

import base64
import json
import re
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.functions import Cast

from core.encryption import EncryptedTextField
from core.fields import ExactDecimalField

ModelField = models.Field[Any, Any]
AMOUNT = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
NOT_A_VALUE = (TypeError, ValueError, OverflowError, RecursionError, ValidationError)


def selected(column: ModelField) -> Any:
    """Secrets and JSON are selected as stored: still encrypted, and with JSON's null apart from SQL's."""
    as_stored = isinstance(column, models.JSONField | EncryptedTextField)
    return Cast(column.attname, models.TextField()) if as_stored else column.attname


def to_json(value: Any) -> str:
    """For the values that JSON has no type for. `str` keeps a time's microseconds and offset."""
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, bytes | memoryview):
        return base64.b64encode(value).decode()
    return str(value)


def reader(column: ModelField, database: BaseDatabaseWrapper) -> Callable[[Any], Any]:
    """Turns a value that is not null into what the database takes, or raises one of NOT_A_VALUE.

    SQLite would store anything in any column, so every type is checked here.
    """
    if isinstance(column, models.ForeignKey):
        return reader(column.target_field, database)
    if isinstance(column, models.DateTimeField):
        return lambda text: database.ops.adapt_datetimefield_value(_aware_datetime(text))
    for kind, read in READERS.items():
        if isinstance(column, kind):
            return read
    return lambda text: column.get_db_prep_save(column.to_python(_text(text)), database)


def _only(*kinds: type) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if type(value) not in kinds:
            raise TypeError(f"it is not of type {kinds[0].__name__}")
        return value

    return check


_text = _only(str)


def _aware_datetime(text: str) -> datetime:
    if (moment := datetime.fromisoformat(text)).tzinfo is None:
        raise ValueError("it has no time zone")
    return moment


def _amount(text: str) -> str:
    if not AMOUNT.fullmatch(text):
        raise ValueError("it is not an amount")
    return text


def _json_text(text: str) -> str:
    json.loads(text)
    return text


READERS: dict[type[ModelField], Callable[[Any], Any]] = {
    models.CharField: _text,
    models.TextField: _text,
    models.IntegerField: _only(int),
    models.FloatField: _only(float, int),
    models.BooleanField: _only(bool),
    models.BinaryField: lambda text: base64.b64decode(text, validate=True),
    models.JSONField: _json_text,
    ExactDecimalField: _amount,
}
