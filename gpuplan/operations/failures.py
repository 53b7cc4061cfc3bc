"""The answer to a request that raised. It names an outage or a full disk, which are worth a second try."""

import errno
import sys
from contextlib import suppress

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.template.loader import render_to_string

from core.leases import OUTAGES

RETRY_SECONDS = 10


def server_error(request: HttpRequest) -> HttpResponse:
    error = sys.exception()
    if _is_full_disk(error):
        for handler in request.upload_handlers:  # Half an upload would keep the disk full.
            with suppress(OSError):
                handler.upload_interrupted()
        status, code, title = 507, "storage", "The server's disk is full"
        detail = "This could not be stored. Send it again when an admin has made room."
    elif isinstance(error, OUTAGES):
        status, code, title = 503, "unavailable", "The database does not answer"
        detail = "Try again in a moment. If you were saving something, look first whether it is there."
    else:
        status, code, title = 500, "error", "Something went wrong"
        detail = f"The server's log has the details, under request {getattr(request, 'id', 'unknown')}."
    headers = {"Retry-After": str(RETRY_SECONDS)} if status == 503 else {}
    if request.path.startswith("/api/v1/"):
        return JsonResponse({"code": code, "detail": f"{title}. {detail}"}, status=status, headers=headers)
    page = render_to_string("gpuplan/failure.html", {"title": title, "detail": detail})
    return HttpResponse(page, status=status, headers=headers)


def _is_full_disk(error: BaseException | None) -> bool:
    cause = error and error.__cause__
    return (
        getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or getattr(cause, "sqlite_errorname", None) == "SQLITE_FULL"
        or getattr(cause, "sqlstate", None) == "53100"
    )
