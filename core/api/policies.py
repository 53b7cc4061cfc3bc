"""Roles, paging and parsing. DRF loads these while it loads its views, so none of those is imported here."""

import json
from datetime import datetime, timedelta
from typing import IO, Any, cast

from django import forms
from django_filters.rest_framework import DjangoFilterBackend
from django_filters.widgets import BooleanWidget
from rest_framework import exceptions, filters
from rest_framework.pagination import PageNumberPagination
from rest_framework.parsers import JSONParser
from rest_framework.permissions import SAFE_METHODS, BasePermission
from rest_framework.request import Request

from core.imports.documents import MAX_DEPTH, is_too_deep
from core.models import Role, User
from core.pagination import DeferredJoinPaginator

MAX_SEARCH_WORDS = 50
# In the first and the last year, a change of zone can leave the calendar.
TIME_OUT_OF_RANGE = "This time is too far in the past or the future."


def user_of(request: Request) -> User:
    return cast(User, request.user)


class HasRole(BasePermission):
    """A view names its `read_role` and `write_role`. One that names none is for admins."""

    def has_permission(self, request: Request, view: Any) -> bool:
        role = getattr(view, "read_role" if request.method in SAFE_METHODS else "write_role", Role.ADMIN)
        if getattr(view, "action", None) in getattr(view, "viewer_actions", ()):
            role = Role.VIEWER
        self.message = f"This needs the role {Role(role).label.lower()}."
        return request.user.is_authenticated and user_of(request).has_role(role)


class Pagination(PageNumberPagination):
    django_paginator_class = DeferredJoinPaginator
    page_size = 200
    page_size_query_param = "page_size"
    max_page_size = 1000


class FilterBackend(DjangoFilterBackend):  # type: ignore[misc]
    def get_filterset(self, request: Request, queryset: Any, view: Any) -> Any:
        filterset = super().get_filterset(request, queryset, view)
        for name, field in filterset.form.fields.items() if filterset else ():
            if isinstance(field, forms.DateTimeField):
                field.validators.append(_within_calendar)
            elif isinstance(field, forms.NullBooleanField):  # It would take any other word as no filter.
                field.widget = BooleanWidget()
                if request.query_params.get(name, "").lower() not in ("", "true", "false", "1", "0"):
                    raise exceptions.ValidationError({name: "Give true or false."})
        return filterset


class SearchFilter(filters.SearchFilter):
    def get_schema_operation_parameters(self, view: Any) -> list[Any]:
        return super().get_schema_operation_parameters(view) if hasattr(view, "search_fields") else []

    def get_search_terms(self, request: Request) -> list[str]:
        """Each word is a condition, and SQLite takes only so many."""
        words = list(dict.fromkeys(super().get_search_terms(request)))
        if len(words) > MAX_SEARCH_WORDS:
            raise exceptions.ValidationError({"search": f"Search for at most {MAX_SEARCH_WORDS} words."})
        return words


def _within_calendar(when: datetime) -> None:
    if when.year in (1, 9999):
        raise forms.ValidationError(TIME_OUT_OF_RANGE)
    if abs(when.utcoffset() or timedelta()) >= timedelta(hours=16):  # PostgreSQL cannot read it.
        raise forms.ValidationError("No time zone is that far from UTC.")


class BoundedJSONParser(JSONParser):
    def parse(self, stream: IO[Any], media_type: str | None = None, parser_context: Any = None) -> Any:
        too_deep = exceptions.ParseError(f"The JSON is nested deeper than the limit of {MAX_DEPTH} levels.")
        try:
            data = super().parse(stream, media_type, parser_context)
        except RecursionError:
            raise too_deep from None
        if is_too_deep(data):
            raise too_deep
        try:
            json.dumps(data, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise exceptions.ParseError("The JSON holds half a surrogate pair, which is not text.") from None
        return data
