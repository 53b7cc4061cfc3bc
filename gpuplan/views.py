"""Routes that belong to no app: probes, metrics, and the answers to unknown routes and to errors."""

import errno
import sys
from contextlib import suppress

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.crypto import constant_time_compare
from django.views.decorators.csrf import csrf_exempt

from core.leases import OUTAGES
from core.models import Installation
from gpuplan.operations.metrics import exposition
from planner.plans.solver_lease import solver_is_alive

RETRY_SECONDS = 10


@login_not_required
def health(request: HttpRequest) -> JsonResponse:
    try:
        Installation.objects.exists()
    except DatabaseError:
        return JsonResponse({"status": "The database cannot be read."}, status=503)
    return JsonResponse({"status": "ok"})


@login_not_required
def readiness(request: HttpRequest) -> JsonResponse:
    response = health(request)
    if response.status_code == 200 and not solver_is_alive(now=timezone.now()):
        return JsonResponse({"status": "No worker is ready to solve."}, status=503)
    return response


@login_not_required
def metrics(request: HttpRequest) -> HttpResponse:
    if not settings.METRICS_TOKEN:
        return JsonResponse({"status": "Metrics are off. Set GPUPLAN_METRICS_TOKEN."}, status=404)
    sent = request.headers.get("Authorization", "")
    if not constant_time_compare(sent, f"Bearer {settings.METRICS_TOKEN}"):
        challenge = {"WWW-Authenticate": "Bearer"}
        return JsonResponse({"status": "Send the metrics token."}, status=401, headers=challenge)
    return HttpResponse(exposition(), content_type="text/plain; version=0.0.4; charset=utf-8")


@csrf_exempt
@login_not_required
def no_such_route(request: HttpRequest) -> JsonResponse:
    detail = "There is no such route. /api/ lists them."
    return JsonResponse({"code": "not_found", "detail": detail}, status=404)


def server_error(request: HttpRequest) -> HttpResponse:
    """The answer to a request that raised. It names an outage or a full disk, which are worth a retry."""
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
