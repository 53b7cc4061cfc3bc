"""Limits on wrong passwords. django-axes counts them for each name and address, and limits each pair."""

import ipaddress
from datetime import timedelta
from typing import Any

from axes.handlers.database import AxesDatabaseHandler
from axes.models import AccessAttempt
from django.conf import settings
from django.db.models import Sum
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.crypto import constant_time_compare, salted_hmac

from core.models import ChangeRecord, User
from core.web.proxy import client_address

MAX_FAILURES_PER_NAME = 20
MAX_FAILURES_PER_ADDRESS = 30
IPV6_PREFIX_BITS = 64  # One subscriber has all of such a network.
DEVICE_COOKIE = "gpuplan_device"
DEVICE_KNOWN_FOR = timedelta(days=365)
ADDRESS_KNOWN_FOR = timedelta(days=90)
KNOWN_DEVICE_SUFFIX = " known device"


class LockoutHandler(AxesDatabaseHandler):
    """Adds a limit for a name across addresses, and one for an address across names."""

    def is_locked(self, request: Any, credentials: dict[str, Any] | None = None) -> bool:
        if super().is_locked(request, credentials):
            return True
        key = attempt_key(request, credentials)
        if not key.endswith(KNOWN_DEVICE_SUFFIX):
            if _failures(ip_address=request.axes_ip_address) >= MAX_FAILURES_PER_ADDRESS:
                return True
            if _has_signed_in_from(client_address(request), _username(request, credentials)):
                return False
        return _failures(username=key) >= MAX_FAILURES_PER_NAME


def attempt_key(request: HttpRequest, credentials: dict[str, Any] | None) -> str:
    """What failures are counted under. A user's known browsers have a count that no stranger can add to."""
    username, cookie = _username(request, credentials), request.COOKIES.get(DEVICE_COOKIE)
    user = User.objects.filter(username=username).first() if cookie else None
    if cookie and user and constant_time_compare(cookie, _device_token(user)):
        return _digest(username) + KNOWN_DEVICE_SUFFIX
    return _digest(username)


def attempt_address(request: HttpRequest) -> str | None:
    try:
        address = ipaddress.ip_address(client_address(request))
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv4Address):
        return str(address)
    network = ipaddress.IPv6Network((int(address), IPV6_PREFIX_BITS), strict=False)
    return str(address.ipv4_mapped or network.network_address)


def remember_device(response: HttpResponse, user: User) -> HttpResponse:
    """Mark the browser as known. For one that has just given the user's password, or set it."""
    response.set_cookie(
        DEVICE_COOKIE,
        _device_token(user),
        max_age=DEVICE_KNOWN_FOR,
        secure=settings.SESSION_COOKIE_SECURE,
        httponly=True,
        samesite="Strict",
    )
    return response


def lift_blocks(user: User) -> None:
    AccessAttempt.objects.filter(username__startswith=_digest(user.username)).delete()


def _username(request: HttpRequest, credentials: dict[str, Any] | None) -> str:
    return str((credentials or request.POST).get("username") or "")


def _digest(username: str) -> str:
    """The name is not stored or logged: it may be a password in the wrong field."""
    return salted_hmac("core.auth.name", username, algorithm="sha256").hexdigest()


def _device_token(user: User) -> str:
    """It ends with the user's sessions: at a new password, and at deactivation."""
    return salted_hmac("core.auth.device", user.get_session_auth_hash(), algorithm="sha256").hexdigest()


def _failures(**filters: str | None) -> int:
    since = timezone.now() - timedelta(hours=settings.AXES_COOLOFF_TIME)
    recent = AccessAttempt.objects.filter(attempt_time__gte=since, **filters)
    return int(recent.aggregate(total=Sum("failures_since_start", default=0))["total"])


def _has_signed_in_from(address: str, username: str) -> bool:
    since = timezone.now() - ADDRESS_KNOWN_FOR
    sign_ins = ChangeRecord.objects.filter(action="signed in", at__gt=since, user__username=username)
    return sign_ins.filter(address=address).exists()
