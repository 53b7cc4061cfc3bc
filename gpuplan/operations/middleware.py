import logging
import re
import time
import uuid

from django.http import HttpRequest, HttpResponse

from core.web.middleware import Handler
from gpuplan import views
from gpuplan.operations import logs, metrics

logger = logging.getLogger("gpuplan.requests")

PROBES: dict[str, Handler] = {"/healthz": views.health, "/readyz": views.readiness, "/metrics": views.metrics}


def probes(handler: Handler) -> Handler:
    """Answers the probes. They come by address and without TLS, so before host and scheme are checked."""

    def middleware(request: HttpRequest) -> HttpResponse:
        if request.path not in PROBES:
            return handler(request)
        response = PROBES[request.path](request)
        # "Not ready" is an answer, which Django would log as an error.
        vars(response)["_has_been_logged"] = True
        return response

    return middleware


def observed(handler: Handler) -> Handler:
    """Gives each request an id, counts it and logs it: by its route, as a path may hold a secret."""

    def middleware(request: HttpRequest) -> HttpResponse:
        began = time.perf_counter()
        given = request.headers.get("X-Request-ID", "")
        request_id = given if re.fullmatch(r"[\w-]{1,64}", given, re.ASCII) else uuid.uuid4().hex
        vars(request)["id"] = request_id
        before = logs.request_id.set(request_id)
        try:
            response = handler(request)
            _record(request, response.status_code, time.perf_counter() - began)
        finally:
            logs.request_id.reset(before)
        response["X-Request-ID"] = request_id
        return response

    return middleware


def _record(request: HttpRequest, status: int, seconds: float) -> None:
    route = request.resolver_match.view_name if request.resolver_match else "none"
    metrics.REQUESTS.labels(route, status).inc()
    metrics.SECONDS.labels("api" if request.path.startswith("/api/") else "page").observe(seconds)
    if logger.isEnabledFor(level := logging.DEBUG if route == "planning-status" else logging.INFO):
        # Looking the user up could fail as the request just did.
        user = getattr(request, "user", None) if status < 500 else None
        fields = {"method": request.method, "route": route, "status": status, "ms": round(seconds * 1000)}
        fields["user"] = getattr(user, "username", "")
        logger.log(level, "%(method)s %(route)s %(status)s %(ms)s ms %(user)s", fields, extra=fields)
