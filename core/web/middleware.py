from collections.abc import Callable

from django.conf import settings
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils import timezone

from core.models import Installation

Handler = Callable[[HttpRequest], HttpResponse]

UPLOAD_PATHS = (
    *("/files/", "/api/v1/uploads/", "/bills/add/", "/replays/", "/api/v1/replays/"),
    *("/capacity/add/", "/api/v1/capacity-plans/"),
)

# Plotly sets inline styles.
POLICY = (
    "default-src 'self'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


def content_security_policy(handler: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponse:
        response = handler(request)
        response.setdefault("Content-Security-Policy", POLICY)
        return response

    return middleware


def body_limit(handler: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponse:
        is_upload = request.path in UPLOAD_PATHS and request.content_type == "multipart/form-data"
        limit = settings.MAX_UPLOAD_BYTES if is_upload else settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        length = str(request.META.get("CONTENT_LENGTH", ""))
        if length.isdecimal() and int(length) > limit:
            detail = f"The request is larger than the limit of {limit / 2**20:g} MB."
            return JsonResponse({"code": "too_large", "detail": detail}, status=413)
        if "\0" in request.path or "%00" in request.META.get("QUERY_STRING", ""):
            return JsonResponse({"code": "invalid", "detail": "The address holds a null byte."}, status=400)
        return handler(request)

    return middleware


def installation_time_zone(handler: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponse:
        with timezone.override(Installation.load().zone):
            return handler(request)

    return middleware
