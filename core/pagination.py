from typing import Any

from django.core.paginator import Page, Paginator
from django.db.models import QuerySet


class DeferredJoinPaginator(Paginator[Any]):
    """Finds a page's keys first, so that the database does not join and sort the whole rows that it skips."""

    def __init__(self, rows: Any, per_page: int) -> None:
        super().__init__(_stably_ordered(rows) if isinstance(rows, QuerySet) else rows, per_page)

    def page(self, number: Any) -> "Page[Any]":
        page = super().page(number)
        if self.num_pages > 1 and isinstance(rows := self.object_list, QuerySet):
            keys = self._keys(rows, page.start_index() - 1, page.end_index())
            unfiltered = rows.order_by()
            unfiltered.query.clear_where()  # Otherwise the database may repeat the whole search.
            by_key = unfiltered.in_bulk(keys)
            page.object_list = [by_key[key] for key in keys if key in by_key]
        return page

    def _keys(self, rows: QuerySet[Any], start: int, stop: int) -> list[Any]:
        """Counted from the nearer end, since an offset costs as much as the rows that it skips."""
        keys = rows.values_list("pk", flat=True)
        if start <= self.count - stop:
            return list(keys[start:stop])
        return list(keys.reverse()[self.count - stop : self.count - start])[::-1]


def _stably_ordered(rows: QuerySet[Any]) -> QuerySet[Any]:
    """Break ties by primary key, so that rows which sort alike do not change places between pages."""
    order = list(rows.query.order_by or rows.model._meta.ordering)
    if {"pk", "-pk", "id", "-id"} & set(order):
        return rows
    # In the direction of the last column, so that one index serves both.
    is_descending = bool(order) and str(order[-1]).startswith("-")
    return rows.order_by(*order, "-pk" if is_descending else "pk")
