"""Roles, paging and parsing. DRF loads these while it loads its views, so none of those is imported here."""

import json
from collections.abc import Mapping
from typing import IO, Any, cast

from rest_framework import exceptions
from rest_framework.pagination import PageNumberPagination
from rest_framework.parsers import JSONParser
from rest_framework.permissions import SAFE_METHODS, BasePermission
from rest_framework.request import Request

from core.intake.documents import MAX_DEPTH, is_too_deep
from core.models import Role, User
from core.paging import KeyedPaginator


def user_of(request: Request) -> User:
    return cast(User, request.user)


class HasRole(BasePermission):
    """A view names its `read_role` and `write_role`. One that names none is for admins."""

    def has_permission(self, request: Request, view: Any) -> bool:
        role = getattr(view, "read_role" if request.method in SAFE_METHODS else "write_role", Role.ADMIN)
        self.message = f"This needs the role {Role(role).label.lower()}."
        return request.user.is_authenticated and user_of(request).has_role(role)


class Pages(PageNumberPagination):
    django_paginator_class = KeyedPaginator
    page_size = 200
    page_size_query_param = "page_size"
    max_page_size = 1000


class BoundedJSONParser(JSONParser):
    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Mapping[str, Any] | None = None
    ) -> Any:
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
