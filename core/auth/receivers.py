from typing import Any

from django.conf import settings
from django.contrib.auth import signals
from django.dispatch import receiver
from django.http import HttpRequest

from core.models import Installation, User
from core.services import audit
from core.web.proxy import client_address


@receiver(signals.user_logged_in)
def log_sign_in(request: HttpRequest, user: User, **details: Any) -> None:
    audit.log_access("signed in", user, by=user, address=client_address(request))
    if not settings.DEMO:  # It is in real use now, even if it began as the demo.
        Installation.objects.filter(is_demo=True).update(is_demo=False)


@receiver(signals.user_logged_out)
def log_sign_out(request: HttpRequest, user: User | None, **details: Any) -> None:
    if user:
        audit.log_access("signed out", user, by=user, address=client_address(request))


@receiver(signals.user_login_failed)
def log_failure(credentials: dict[str, Any], request: HttpRequest | None = None, **details: Any) -> None:
    # Tries during a block cost the caller nothing, so they must not fill the log.
    if not getattr(request, "axes_locked_out", False):
        user = User.objects.filter(username=credentials.get("username", "")).first()
        audit.log_access("sign-in failed", user, by=None, address=client_address(request))
