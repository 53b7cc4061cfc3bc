"""Splits a query's arguments into their shape, which decides the SQL, and the values that it is sent with."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from enum import Enum
from typing import Any

from django.db import DEFAULT_DB_ALIAS
from django.db.models import F, Func, Model, OrderBy, Q

# The kind of argument, and what it consists of.
Shape = tuple[Any, ...]
Value = int | str | datetime
MOST_VALUES = 200
# Django leaves out a comparison with a number that no column could hold.
PLAIN_NUMBERS = range(1, 2**31)


class Irregular(Exception):
    """The query must be written anew each time."""


def shape_of(given: Any, values: list[Value]) -> Shape:
    """Appends the values that it leaves out."""
    kind = type(given)
    if (
        (kind is int and given in PLAIN_NUMBERS)
        or (kind is str and given)
        or (kind is datetime and given.tzinfo)
    ):
        values.append(given)
        return ("value", kind)
    if (
        given is None
        or isinstance(given, bool | Enum | F | Func | OrderBy)
        or (kind in (int, str) and not given)
    ):
        return ("constant", kind, given)
    if kind is Q and all(isinstance(child, Q | tuple) for child in given.children):
        children = (
            (None, shape_of(child, values))
            if isinstance(child, Q)
            else (child[0], shape_of(child[1], values))
            for child in given.children
        )
        return ("condition", given.connector, given.negated, *children)
    if kind in (list, tuple, set, frozenset) and len(values) + len(given) <= MOST_VALUES:
        return ("list", kind, *(shape_of(each, values) for each in given))
    if isinstance(given, Model) and given.pk is not None:
        return ("row", given._meta.model, shape_of(given.pk, values))
    if "query_shape" in vars(kind):
        return ("query", given.query_shape(values))
    raise Irregular


def filled(shape: Shape, values: Iterator[Value]) -> Any:
    """The argument of this shape that has these values."""
    match shape:
        case ("value", _):
            return next(values)
        case ("constant", _, constant):
            return constant
        case ("condition", connector, negated, *children):
            parts = [
                (name, filled(each, values)) if name else filled(each, values) for name, each in children
            ]
            return Q(*parts, _connector=connector, _negated=negated)
        case ("list", kind, *members):
            return kind([filled(each, values) for each in members])
        case ("row", model, key):
            return model.from_db(DEFAULT_DB_ALIAS, [model._meta.pk.attname], [filled(key, values)])
        case ("query", (model, *steps)):
            rows = model._default_manager.all()
            for method, arguments, options in steps:
                given = [filled(each, values) for each in arguments]
                rows = method(rows, *given, **{name: filled(each, values) for name, each in options})
            return rows
    raise ValueError(shape)


def stand_in(value: Value, number: int) -> Value:
    """A value of the same type that can be found in a statement's parameters, unless a lookup changes it."""
    if isinstance(value, datetime):
        return datetime(2199, 1, 1, 1, 1, 1, 1, tzinfo=UTC) + timedelta(seconds=number)
    return 30_000 + number if isinstance(value, int) else f" %_\\'\"Aa e\u0301 {number} "
