"""A stand-in for a queryset, which notes the calls that make it and looks their SQL up."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, TypeVar, cast

from django.core.exceptions import ValidationError
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Func, IntegerField, Model, QuerySet
from django.utils import timezone

from core.prepared.shapes import Irregular, Shape, Value, filled, shape_of, stand_in
from core.prepared.statements import Compiled, Statement

M = TypeVar("M", bound=Model)
Step = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
KEPT_SHAPES = 2000


def prepared(model: type[M]) -> QuerySet[M]:
    """All rows of the model. A method that `PreparedQuery` lacks goes on with an ordinary queryset."""
    return cast("QuerySet[M]", PreparedQuery(model, ()))


def statement_of(rows: QuerySet[Any, Any]) -> Statement:
    """The SQL of a queryset of either kind."""
    given: Any = rows
    if isinstance(given, PreparedQuery):
        with suppress(Irregular):
            return given.statement()
        given = given.ordinary
    compiled = Compiled(given)
    return Statement(compiled, compiled.parameters)


def _noted(method: Callable[..., Any]) -> Callable[..., "PreparedQuery"]:
    def note(self: "PreparedQuery", /, *arguments: Any, **options: Any) -> "PreparedQuery":
        # A queryset, too, is not changed by what happens to its arguments later.
        options = {name: each.copy() if type(each) in (list, set) else each for name, each in options.items()}
        return PreparedQuery(self.model, (*self.steps, (method, arguments, options)))

    return note


def _first(rows: QuerySet[Any]) -> QuerySet[Any]:
    return (rows if rows.ordered else rows.order_by("pk"))[:1]


def _head(rows: QuerySet[Any], number: str) -> QuerySet[Any]:
    return rows[: int(number)]


def _unordered(rows: QuerySet[Any]) -> QuerySet[Any]:
    return rows if rows.query.is_sliced else rows.order_by()


def _number(rows: QuerySet[Any]) -> QuerySet[Any, Any]:
    # Django would group by a `Count`, which it knows to be an aggregate.
    return rows.order_by().values_list(Func(template="COUNT(*)", output_field=IntegerField()))


def _any_key(rows: QuerySet[Any]) -> QuerySet[Any, Any]:
    return _unordered(rows).values_list("pk")[:1]


@dataclass(eq=False)
class PreparedQuery:
    model: type[Model]
    steps: tuple[Step, ...]

    all, filter, exclude = _noted(QuerySet.all), _noted(QuerySet.filter), _noted(QuerySet.exclude)
    order_by, distinct = _noted(QuerySet.order_by), _noted(QuerySet.distinct)
    select_related, values_list = _noted(QuerySet.select_related), _noted(QuerySet.values_list)
    values, defer = _noted(QuerySet.values), _noted(QuerySet.defer)
    select_for_update = _noted(QuerySet.select_for_update)
    _first, _head, _unordered = _noted(_first), _noted(_head), _noted(_unordered)
    _any_key, _number = _noted(_any_key), _noted(_number)

    def first(self) -> Any:
        return next(iter(self._first()), None)

    def in_bulk(self, *given: Any, **options: Any) -> Any:
        return self.ordinary.in_bulk(*given, **options) if given or options else {row.pk: row for row in self}

    def count(self) -> int:
        is_plain = all(method in (QuerySet.filter, QuerySet.exclude) for method, *_ in self.steps)
        return sum(number for (number,) in self._number()) if is_plain else int(self.ordinary.count())

    def exists(self) -> bool:
        return bool(self._any_key())

    def get(self, *conditions: Any, **lookups: Any) -> Any:
        found = self.filter(*conditions, **lookups)._unordered()[:2].rows
        if len(found) == 1:
            return found[0]
        model: Any = self.model
        error = model.MultipleObjectsReturned if found else model.DoesNotExist
        raise error(f"{'More than one' if found else 'No'} {model.__name__} matches the query.")

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Any) -> Any:
        if "rows" in vars(self):
            return self.rows[which]
        if isinstance(which, slice) and which.start is None and which.step is None and which.stop:
            return self._head(str(which.stop))  # As text, the number counts as part of the shape.
        return self.ordinary[which]

    def __or__(self, other: Any) -> Any:
        return self.ordinary | other

    def __and__(self, other: Any) -> Any:
        return self.ordinary & other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("ordinary", "rows"):
            raise AttributeError(name)
        if name in ("update", "delete"):
            vars(self).pop("rows", None)
        return getattr(self.ordinary, name)

    @cached_property
    def rows(self) -> list[Any]:
        try:
            statement = self.statement()
        except Irregular:
            return list(self.ordinary)
        return list(statement.compiled.converted(statement.stored()))

    @cached_property
    def ordinary(self) -> Any:
        rows = self.model._default_manager.all()
        for method, arguments, options in self.steps:
            rows = method(rows, *arguments, **options)
        return rows

    def query_shape(self, values: list[Value]) -> Shape:
        def of_argument(given: Any) -> Shape:  # Text in this place names a field.
            return ("constant", str, given) if isinstance(given, str) else shape_of(given, values)

        def of_option(name: str, given: Any) -> Shape:  # A pattern is escaped, so it cannot be swapped.
            return of_argument(given) if name.endswith("__startswith") else shape_of(given, values)

        steps = (
            (
                method,
                tuple(map(of_argument, arguments)),
                tuple([(name, of_option(name, given)) for name, given in options.items()]),
            )
            for method, arguments, options in self.steps
        )
        return (self.model, *steps)

    def statement(self) -> Statement:
        values: list[Value] = []
        connection = connections[DEFAULT_DB_ALIAS]
        template = _template(self.query_shape(values), connection.vendor, timezone.get_current_timezone())
        return template.statement(self, values, connection)


class _Template:
    """The SQL of all queries of one shape, and where their values go."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.is_irregular = False
        self.learned: tuple[Compiled, dict[int, int]] | None = None

    def statement(self, query: PreparedQuery, values: list[Value], connection: Any) -> Statement:
        if self.learned is None and not self.is_irregular:
            self.learned = self._learn(Compiled(query.ordinary), values, connection)
            self.is_irregular = self.learned is None
        if (learned := self.learned) is None:
            raise Irregular
        if learned[0].compiler.query.select_for_update and not connection.in_atomic_block:
            raise Irregular  # Django refuses it as it writes the SQL.
        return Statement(learned[0], _parameters(*learned, values, connection))

    def _learn(
        self, real: Compiled, values: list[Value], connection: Any
    ) -> tuple[Compiled, dict[int, int]] | None:
        """Finds stand-ins among the parameters. None unless Django sends the real values in just that way."""
        stand_ins = [stand_in(value, number) for number, value in enumerate(values)]
        try:
            trial = Compiled(filled(("query", self.shape), iter(stand_ins))) if values else real
        except (TypeError, ValueError, ValidationError):  # such as text for a number
            return None
        numbers = {_adapted(each, connection): number for number, each in enumerate(stand_ins)}
        places = {
            place: numbers[sent]
            for place, sent in enumerate(trial.parameters)
            if isinstance(sent, Value) and sent in numbers
        }
        is_complete = set(places.values()) == set(numbers.values()) or not trial.sql
        is_same = trial.sql == real.sql and _parameters(trial, places, values, connection) == [
            *real.parameters
        ]
        return (trial, places) if is_complete and is_same else None


@lru_cache(maxsize=KEPT_SHAPES)
def _template(shape: Shape, *settings_that_sql_depends_on: object) -> _Template:
    return _Template(shape)


def _parameters(
    compiled: Compiled, places: dict[int, int], values: list[Value], connection: Any
) -> list[Any]:
    parameters: list[Any] = list(compiled.parameters)
    for place, number in places.items():
        parameters[place] = _adapted(values[number], connection)
    return parameters


def _adapted(value: Value, connection: Any) -> Any:
    return connection.ops.adapt_datetimefield_value(value) if isinstance(value, datetime) else value
