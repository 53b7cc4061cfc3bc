"""Refuses unknown query parameters: a misspelt filter must not return everything."""

from collections.abc import Iterable, Iterator
from typing import Any

from rest_framework import exceptions
from rest_framework.request import Request
from rest_framework.settings import api_settings

from core.api.policies import FilterBackend, Pagination, SearchFilter

PAGING = (Pagination.page_query_param, Pagination.page_size_query_param)


def filters_of(view: Any) -> Iterator[str]:
    """The parameters that the view's filter back ends read."""
    if FilterBackend in view.filter_backends and (
        filterset := FilterBackend().get_filterset_class(view, view.queryset)
    ):
        yield from filterset.base_filters
    if SearchFilter in view.filter_backends and hasattr(view, "search_fields"):
        yield SearchFilter.search_param


def refuse_unknown(request: Request, known: Iterable[str]) -> None:
    names = sorted({*known, str(api_settings.URL_FORMAT_OVERRIDE)})
    if unknown := sorted(request.query_params.keys() - set(names)):
        message = f"There is no such parameter. Known: {', '.join(names)}."
        raise exceptions.ValidationError({name: [message] for name in unknown})
