import hashlib
import secrets
from contextlib import suppress
from datetime import datetime, timedelta

from django.db import OperationalError, transaction

from core.models import ApiToken, User
from core.prepared import prepared
from core.services.audit import log


@transaction.atomic
def token_create(
    user: User,
    *,
    name: str,
    scope: str = ApiToken.Scope.API,
    expires_at: datetime | None = None,
    by_owner: bool = True,
) -> str:
    """Return the new secret. Only its digest is stored."""
    secret = f"gpt_{secrets.token_urlsafe(32)}"
    token = user.tokens.create(name=name, scope=scope, digest=digest_of(secret), expires_at=expires_at)
    log(token, "added", by=user if by_owner else None, after={"of": str(user), "expires_at": expires_at})
    return secret


@transaction.atomic
def token_revoke(token: ApiToken, *, by: User | None) -> None:
    log(token, "revoked", by=by, before={"of": str(token.user)})
    token.delete()


def token_find(secret: str, *, scope: str) -> ApiToken | None:
    """The token with this secret, even if it has expired."""
    tokens = prepared(ApiToken).filter(digest=digest_of(secret), scope=scope, user__is_active=True)
    return tokens.select_related("user").first()


def token_use(secret: str, *, scope: str, now: datetime) -> ApiToken | None:
    token = token_find(secret, scope=scope)
    if token is None or token.is_expired(now):
        return None
    # Noting every use would turn each read into a write.
    if token.last_used_at is None or now - token.last_used_at > timedelta(minutes=5):
        with suppress(OperationalError):  # A full disk must not stop reading.
            ApiToken.objects.filter(pk=token.pk).update(last_used_at=now)
    return token


def digest_of(secret: str) -> str:
    # 256 random bits need no slow hash.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
