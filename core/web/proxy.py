"""Where a request comes from, and whether it came over TLS, when reverse proxies stand in front."""

import ipaddress
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.http.request import split_domain_port

SCHEME = "HTTP_X_FORWARDED_PROTO"


class ProxyMiddleware:
    """Sets the client's address and the scheme. It goes before Django's SecurityMiddleware.

    That one redirects whatever is not marked as https, which loops behind a proxy that marks nothing.
    So a request counts as plain http only when a declared proxy says so.
    """

    def __init__(self, handler: Callable[[HttpRequest], HttpResponse]) -> None:
        self.handler = handler

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if address := _forwarded_address(request):
            request.META["REMOTE_ADDR"] = address
        if settings.SECURE_SSL_REDIRECT:
            said = request.META.get(SCHEME, "").split(",")[0].strip().lower()
            host, _ = split_domain_port(request.META.get("HTTP_HOST", ""))
            request.META["gpuplan.direct"] = not said and host != settings.PUBLIC_HOST
            request.META[SCHEME] = "http" if settings.NUM_PROXIES and said == "http" else "https"
        return self.handler(request)

    def process_view(self, request: HttpRequest, *view: Any) -> None:
        """A script that calls the port itself, past the proxy, needs links that it can follow."""
        if request.META.get("gpuplan.direct"):
            request.META.pop(SCHEME, None)


def client_address(request: HttpRequest | None) -> str:
    return str(request.META.get("REMOTE_ADDR", ""))[:45] if request else ""


def _forwarded_address(request: HttpRequest) -> str:
    """Each proxy appends its caller. What stands further left, the client may have made up."""
    hops = request.META.get("HTTP_X_FORWARDED_FOR", "").split(",")
    if not 0 < settings.NUM_PROXIES <= len(hops):
        return ""
    hop = hops[-settings.NUM_PROXIES].strip()
    for text in (hop, split_domain_port(hop)[0].strip("[]")):  # Some proxies add the port.
        try:
            return str(ipaddress.ip_address(text.partition("%")[0]))
        except ValueError:
            continue
    return ""
