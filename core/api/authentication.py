from typing import Any

from django.db.models import Model
from django.utils import timezone
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request
from rest_framework.throttling import SimpleRateThrottle

from core.models import ApiToken, User
from core.services.tokens import token_find, token_use


class BearerAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[User, ApiToken] | None:
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        token = token_use(secret.strip(), scope=ApiToken.Scope.API, now=timezone.now())
        if token is None and token_find(secret.strip(), scope=ApiToken.Scope.API):
            raise AuthenticationFailed("This token has expired. Make a new one.", code="token_expired")
        if token is None:
            raise AuthenticationFailed("This token is unknown or revoked.")
        return token.user, token

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class BearerScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class: type[BaseAuthentication] = BearerAuthentication
    name = "token"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


class MachineAuthentication(BaseAuthentication):
    """A bearer token that belongs to no user, so it opens no other route. Its record is `request.auth`."""

    scheme_name: str  # in the OpenAPI description
    refusal: str

    def find(self, secret: str) -> Model | None:
        raise NotImplementedError

    def authenticate(self, request: Request) -> tuple[None, Model]:
        if record := self.find(request.headers.get("Authorization", "").partition(" ")[2].strip()):
            return None, record
        raise AuthenticationFailed(self.refusal)

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class MachineScheme(BearerScheme):  # type: ignore[no-untyped-call]
    target_class = MachineAuthentication
    match_subclasses = True

    def __init__(self, target: MachineAuthentication) -> None:
        self.target, self.name = target, target.scheme_name


class TokenThrottle(SimpleRateThrottle):
    scope = "token"

    def get_cache_key(self, request: Request, view: Any) -> str:
        caller: Any = request.auth or request.user
        return f"throttle-{caller.__class__.__name__}-{caller.pk}"
