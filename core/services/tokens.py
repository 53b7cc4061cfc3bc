import hashlib
import secrets
from datetime import datetime, timedelta

from django.db import transaction

from core.models import ApiToken, User
from core.services.changes import log


@transaction.atomic
def token_create(user: User, *, name: str, scope: str = ApiToken.Scope.API) -> str:
    """Return the new secret. Only its digest is stored."""
    secret = f"gpt_{secrets.token_urlsafe(32)}"
    log(
        ApiToken.objects.create(user=user, name=name, scope=scope, digest=digest_of(secret)), "added", by=user
    )
    return secret


def token_use(secret: str, *, scope: str, now: datetime) -> ApiToken | None:
    tokens = ApiToken.objects.filter(digest=digest_of(secret), scope=scope)
    token = tokens.filter(user__is_active=True).select_related("user").first()
    # Noting every use would turn each read into a write.
    if token and (token.last_used_at is None or now - token.last_used_at > timedelta(minutes=5)):
        tokens.update(last_used_at=now)
    return token


def digest_of(secret: str) -> str:
    # 256 random bits need no slow hash.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
