from typing import Any

from django.core import exceptions as django_errors
from rest_framework import exceptions, serializers
from rest_framework.response import Response
from rest_framework.views import exception_handler, set_rollback

from core.errors import Conflict


def handle_exception(error: Exception, context: dict[str, Any]) -> Response | None:
    """Every error is `{"code", "detail"}`; invalid input adds `errors`, by field."""
    if isinstance(error, Conflict):
        set_rollback()
        return Response({"code": error.code, "detail": str(error)}, status=409)
    if isinstance(error, django_errors.ValidationError):
        error = exceptions.ValidationError(serializers.as_serializer_error(error))
    response = exception_handler(error, context)
    if response is None:
        return None
    if isinstance(error, exceptions.ValidationError):
        errors = serializers.as_serializer_error(error)
        if "__all__" in errors:
            errors["non_field_errors"] = errors.pop("__all__")
        response.data = {"code": "invalid", "detail": " ".join(_sentences(errors)), "errors": errors}
    else:
        detail = response.data["detail"]
        response.data = {"code": detail.code, "detail": detail}
    return response


def _sentences(errors: Any, field: str = "") -> list[str]:
    if isinstance(errors, dict):
        paths = {key: field if key == "non_field_errors" else f"{field}.{key}".lstrip(".") for key in errors}
        return [sentence for key, path in paths.items() for sentence in _sentences(errors[key], path)]
    if isinstance(errors, list):
        return [sentence for error in errors for sentence in _sentences(error, field)]
    return [f"{field}: {errors}" if field else str(errors)]
