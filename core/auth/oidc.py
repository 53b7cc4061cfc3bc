"""OpenID Connect: mozilla-django-oidc's code flow, with discovery and the checks that it leaves out."""

import logging
from typing import Any, cast

import jwt
import requests
from django.conf import settings
from django.contrib.auth import login
from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import SuspiciousOperation
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET
from mozilla_django_oidc.auth import OIDCAuthenticationBackend
from mozilla_django_oidc.views import OIDCAuthenticationRequestView

from core.errors import Conflict
from core.models import User
from core.services import audit
from core.services.identities import user_for
from core.web.proxy import client_address

logger = logging.getLogger(__name__)

ENDPOINTS = {
    "OIDC_OP_AUTHORIZATION_ENDPOINT": "authorization_endpoint",
    "OIDC_OP_TOKEN_ENDPOINT": "token_endpoint",
    "OIDC_OP_USER_ENDPOINT": "userinfo_endpoint",
    "OIDC_OP_JWKS_ENDPOINT": "jwks_uri",
}
# The library lets through whatever a malformed answer raises.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
PROVIDER_ERRORS = (OSError, jwt.PyJWTError, SuspiciousOperation, *MALFORMED)
CLOCK_SLACK_SECONDS = 60


class DiscoveryMixin:
    """Gives the library its endpoints from the provider's own description, which is read for each use."""

    def __init__(self) -> None:
        address = f"{settings.OIDC_ISSUER.rstrip('/')}/.well-known/openid-configuration"
        self.provider: dict[str, Any] = _fetch(address)
        if self.provider["issuer"].rstrip("/") != settings.OIDC_ISSUER.rstrip("/"):
            raise ValueError(f"The provider calls itself {self.provider['issuer']}.")
        self.redirect_uri = settings.BASE_URL + reverse("oidc-callback")
        super().__init__()

    def get_settings(self, name: str, *default: Any) -> Any:
        if name == "OIDC_TOKEN_USE_BASIC_AUTH":
            return "client_secret_post" not in self.provider.get("token_endpoint_auth_methods_supported", ())
        return self.provider[ENDPOINTS[name]] if name in ENDPOINTS else getattr(settings, name, *default)


class AuthorizationView(DiscoveryMixin, OIDCAuthenticationRequestView):  # type: ignore[misc]
    def get_extra_params(self, request: HttpRequest) -> dict[str, str]:
        return {"redirect_uri": self.redirect_uri}


class OidcBackend(DiscoveryMixin, OIDCAuthenticationBackend):  # type: ignore[misc]
    def get_token(self, payload: dict[str, str]) -> Any:
        return super().get_token(payload | {"redirect_uri": self.redirect_uri})

    def retrieve_matching_jwk(self, token: str) -> jwt.PyJWK:
        """A provider with one key need not name it, which the library does not allow for."""
        if "kid" in jwt.get_unverified_header(token):
            return cast(jwt.PyJWK, super().retrieve_matching_jwk(token))
        (key,) = jwt.PyJWKSet.from_dict(_fetch(self.provider["jwks_uri"])).keys
        return key

    def get_payload_data(self, token: str, key: jwt.PyJWK) -> dict[str, Any]:
        """The library checks neither whom a token is for nor who issued it."""
        return jwt.decode(
            token,
            key,
            algorithms=[settings.OIDC_RP_SIGN_ALGO],
            audience=settings.OIDC_RP_CLIENT_ID,
            issuer=self.provider["issuer"],
            leeway=CLOCK_SLACK_SECONDS,
            options={"require": ["exp", "sub"]},
        )

    def get_or_create_user(self, access_token: str, id_token: str, payload: dict[str, Any]) -> User:
        if "email" not in payload:  # Some providers tell it only when asked.
            details = self.get_userinfo(access_token, id_token, payload)
            if details["sub"] != payload["sub"]:
                raise ValueError("The provider's details are another subject's.")
            payload = details | {"iss": payload["iss"]}
        return user_for(payload)


@login_not_required
@require_GET
@never_cache
def start(request: HttpRequest) -> HttpResponse:
    if not settings.OIDC_ISSUER:
        raise Http404
    try:
        return cast(HttpResponse, AuthorizationView().get(request))
    except PROVIDER_ERRORS as error:
        return _provider_error(request, error)


@login_not_required
@require_GET
@never_cache
def callback(request: HttpRequest) -> HttpResponse:
    if not settings.OIDC_ISSUER:
        raise Http404
    begun = request.session.get("oidc_states", {}).pop(request.GET.get("state"), None)
    if begun is None:
        return _refusal(request, "This sign-in was not begun in this browser, or is used up.", 400)
    request.session.save()
    if not request.GET.get("code"):
        return _refusal(request, "The provider did not sign you in.", 403)
    try:
        user = OidcBackend().authenticate(request, nonce=begun["nonce"], code_verifier=begun["code_verifier"])
    except Conflict as conflict:
        reason = {"reason": str(conflict)}
        audit.log_access("sign-in failed", None, by=None, address=client_address(request), after=reason)
        return _refusal(request, str(conflict), 403)
    except PROVIDER_ERRORS as error:
        return _provider_error(request, error)
    wanted = request.session.get("oidc_login_next")
    # Django's back end ends the session of a user who is deactivated later. The library's would not.
    login(request, user, backend="django.contrib.auth.backends.ModelBackend")
    return redirect(wanted if wanted and wanted.startswith("/") else settings.LOGIN_REDIRECT_URL)


def _fetch(address: str) -> Any:
    answer = requests.get(address, timeout=settings.OIDC_TIMEOUT)
    answer.raise_for_status()
    return answer.json()


def _provider_error(request: HttpRequest, error: Exception) -> HttpResponse:
    logger.warning("OpenID Connect with %s failed: %r", settings.OIDC_ISSUER, error)
    reason = "The provider cannot be reached, or its answer is not valid. The server's log has the cause."
    return _refusal(request, reason, 502)


def _refusal(request: HttpRequest, reason: str, status: int) -> HttpResponse:
    return render(request, "core/sign_in_refused.html", {"reason": reason}, status=status)
