"""A queryset's SQL, and how its rows become what the queryset would give."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import query as django_query
from django.db.models.utils import create_namedtuple_class

Row = tuple[Any, ...]


class Compiled:
    def __init__(self, rows: Any) -> None:
        self.compiler = rows.query.get_compiler(DEFAULT_DB_ALIAS)
        self.sql = ""
        self.parameters: Sequence[Any] = ()
        with suppress(EmptyResultSet):
            self.sql, self.parameters = self.compiler.as_sql()
        if self.sql:
            columns = [column for column, *_ in self.compiler.select[: self.compiler.col_count]]
            self.converters = self.compiler.get_converters(columns)
            self.make = _maker(rows, self.compiler)

    def converted(self, stored: Sequence[Row]) -> Iterator[Any]:
        if not stored:
            return iter(())
        rows: Iterable[Any] = stored
        if self.compiler.has_extra_select:
            rows = (row[: self.compiler.col_count] for row in rows)
        return map(self.make, self.compiler.apply_converters(rows, self.converters))


@dataclass
class Statement:
    compiled: Compiled
    parameters: Sequence[Any]

    def stored(self) -> list[Row]:
        """The rows as the database gives them."""
        if not self.compiled.sql:
            return []
        with connections[DEFAULT_DB_ALIAS].cursor() as cursor:
            cursor.execute(self.compiled.sql, self.parameters)
            return list(cursor.fetchall())


def _maker(rows: Any, compiler: Any) -> Callable[[Any], Any]:
    match rows._iterable_class:
        case django_query.ValuesListIterable:
            return tuple
        case django_query.ValuesIterable:
            keys = list(rows.query.selected or rows.query.values_select)
            return lambda row: dict(zip(keys, row, strict=True))
        case django_query.FlatValuesListIterable:
            return lambda row: row[0]
        case django_query.NamedValuesListIterable:
            named: Any = create_namedtuple_class(*rows._fields or rows.query.values_select)
            return lambda row: tuple.__new__(named, row)
    model, places = compiler.klass_info["model"], compiler.klass_info["select_fields"]
    own = slice(places[0], places[-1] + 1)
    names = [column.target.attname for column, *_ in compiler.select[own]]
    populators_for: Any = django_query.get_related_populators  # The stubs are those of a later Django.
    related = populators_for(compiler.klass_info, compiler.select, DEFAULT_DB_ALIAS)

    def instance(row: Row) -> Any:
        made = model.from_db(DEFAULT_DB_ALIAS, names, row[own])
        for name, place in compiler.annotation_col_map.items():
            setattr(made, name, row[place])
        for each in related:
            each.populate(row, made)
        return made

    return instance
