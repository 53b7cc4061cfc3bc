"""Spares a process that loads many snapshots from converting unchanged rows. Never change its values."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from django.db.models import QuerySet

from core.prepared import statement_of

T = TypeVar("T")
SPARE_ROWS = 20_000


class RowMemo(Generic[T]):
    """Reads all rows every time, so it cannot go stale, but converts only those that it has not seen."""

    def __init__(self) -> None:
        self._kept: tuple[object, dict[Hashable, T]] = (None, {})

    def read(
        self,
        rows: QuerySet[Any, Any],
        make: Callable[[tuple[Any, ...]], T],
        *,
        context: object = None,
        linked: Callable[[tuple[Any, ...]], Hashable] | None = None,
    ) -> list[T]:
        """`rows` is a `values_list`. All else that `make` reads is in `context`, or `linked` to the row."""
        earlier, known = self._kept
        known = known if earlier == context else {}
        statement = statement_of(rows)
        stored = statement.stored()
        keys = [(row, linked(row)) for row in stored] if linked else stored
        values = list(map(known.get, keys))
        new = [index for index, value in enumerate(values) if value is None]
        converted = statement.compiled.converted([stored[index] for index in new])
        for index, row in zip(new, converted, strict=True):
            values[index] = known[keys[index]] = make(row)
        found = [value for value in values if value is not None]
        is_cluttered = len(known) > len(keys) + SPARE_ROWS
        self._kept = (context, dict(zip(keys, found, strict=True)) if is_cluttered else known)
        return found
