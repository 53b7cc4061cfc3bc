"""Pages of very long lists."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from django.core.paginator import Page, Paginator
from django.db.models import QuerySet

HEAD = 200


class KeyedRows:
    """Slices a query in two steps: first the keys, which an index can often give, and then those rows.

    With a plain offset, the database would join and sort every whole row that it skips.
    """

    def __init__(self, rows: QuerySet[Any]) -> None:
        order = list(rows.query.order_by or rows.model._meta.ordering)
        if not {"pk", "-pk", "id", "-id"} & set(order):
            # Rows that sort alike must not change places between pages. An index has them in this order.
            order.append("-pk" if order and str(order[-1]).startswith("-") else "pk")
        self.rows = rows.order_by(*order)
        self._keys = self.rows.values_list("pk", flat=True)
        self._head: list[Any] | None = None

    def read_head(self) -> None:
        """For one of the first pages. A search that finds little then goes through the table only once."""
        self._head = list(self._keys[:HEAD])

    @cached_property
    def _length(self) -> int:
        return self.rows.count() if self._head is None or len(self._head) == HEAD else len(self._head)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice) -> list[Any]:
        start, stop, _ = part.indices(len(self))
        if self._head is not None and stop <= len(self._head):
            keys: Iterable[Any] = self._head[start:stop]
        elif start > len(self) - stop:  # It is nearer from the end.
            keys = self._keys.reverse()[len(self) - stop : len(self) - start]
        else:
            keys = self._keys[start:stop]
        return list(self._with_keys(keys))

    def _with_keys(self, keys: Iterable[Any]) -> QuerySet[Any]:
        """The keys have passed the filters already, and a search would be made all over again."""
        rows = self.rows.all()
        if not rows.query.annotations:
            rows.query.clear_where()
        return rows.filter(pk__in=list(keys))


class KeyedPaginator(Paginator[Any]):
    """For a query or a list. `wrap` may put something around the rows, such as a table's own sequence."""

    def __init__(self, rows: Any, per_page: int, wrap: Callable[[Any], Any] = lambda rows: rows) -> None:
        self._keyed = KeyedRows(rows) if isinstance(rows, QuerySet) else None
        super().__init__(wrap(rows if self._keyed is None else self._keyed), per_page)

    def page(self, number: Any) -> "Page[Any]":
        if self._keyed is not None and str(number) in map(str, range(1, HEAD // self.per_page + 1)):
            self._keyed.read_head()
        return super().page(number)
