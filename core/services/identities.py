"""Which user someone is, once an OpenID Connect provider has vouched for them."""

from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import transaction

from core.errors import Conflict
from core.locks import writing
from core.models import Role, User
from core.services import audit


@transaction.atomic
def user_for(claims: Mapping[str, Any]) -> User:
    """Find or create the user. Raises Conflict, with what to tell the person.

    A verified address finds the user once. From then on only the subject does, as addresses get reused.
    """
    identity = f"{claims['iss']} {claims['sub']}"
    user = User.objects.filter(oidc_identity=identity).first()
    if user is None:
        user = _by_email(_verified_email(claims), issuer=claims["iss"])
    if not user.is_active:
        raise Conflict("Your account is deactivated. Ask an admin.", code="inactive")
    if user.oidc_identity != identity:
        User.objects.filter(pk=user.pk).update(oidc_identity=identity)
        audit.log(user, "linked to provider", by=user, after={"oidc_identity": identity})
    return user


def _verified_email(claims: Mapping[str, Any]) -> str:
    email, verified = claims.get("email"), claims.get("email_verified", settings.OIDC_TRUST_EMAIL)
    # ASCII only: databases fold the case of other letters, so that two addresses would pass for one.
    if not (isinstance(email, str) and email.isascii() and email.isprintable() and "@" in email):
        raise Conflict("The provider gave no e-mail address that gpuplan can use.", code="no_email")
    if verified not in (True, "true"):
        raise Conflict(f"The provider has not verified your address {email}.", code="unverified")
    return email


def _by_email(email: str, *, issuer: str) -> User:
    users = list(User.objects.filter(email__iexact=email).select_for_update())
    if len(users) > 1:
        raise Conflict(f"Several users have the address {email}. Ask an admin.", code="ambiguous")
    if not users:
        return _new_user(email)
    if users[0].oidc_identity.startswith(f"{issuer} "):
        message = f"The user with the address {email} is linked to another person's sign-in. Ask an admin."
        raise Conflict(message, code="taken")
    return users[0]


def _new_user(email: str) -> User:
    """A team lead without a team, who sees no job until an admin gives them one."""
    if email.rpartition("@")[2].lower() not in settings.OIDC_NEW_USER_DOMAINS:
        raise Conflict(f"No user has the address {email}. Ask an admin to add you.", code="unknown")
    user = User(username=email.lower(), email=email, role=Role.LEAD)
    user.set_unusable_password()
    try:
        with writing(User):
            return audit.save(user, by=None)
    except ValidationError:
        raise Conflict(f"No user can be named {email}. Ask an admin to add you.", code="name") from None
