"""Saving a user, setting a password, and the e-mail with a link to reset one."""

import secrets
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.contrib.auth.hashers import check_password
from django.contrib.auth.password_validation import validate_password
from django.contrib.auth.tokens import PasswordResetTokenGenerator
from django.core.exceptions import ValidationError
from django.db import transaction
from django.urls import reverse
from django.utils.http import urlsafe_base64_encode

from core.auth.throttling import lift_blocks
from core.errors import Conflict
from core.models import ChangeRecord, Delivery, User
from core.services import audit
from core.services.tokens import token_revoke

RESET_ASKED = "password reset asked"
RESETS_PER_USER, RESETS_PER_ADDRESS = 3, 20  # In an hour.
RESET_EMAIL = """Someone asked for a new password for {name} at gpuplan. If that was you, set it here:

{link}

The link works once, within an hour. If it was not you, nothing needs doing."""


@transaction.atomic
def user_save(
    user: User, *, by: User | None, new_password: str = "", unlink: bool = False, **options: Any
) -> User:
    """Raises ValidationError, under `new_password` for a weak one."""
    stored = User.objects.filter(pk=user.pk).first()
    if new_password:
        _set_password(user, new_password)
    elif not user.password:
        user.set_unusable_password()
    elif stored and stored.username != user.username and check_password(user.username, user.password):
        raise ValidationError({"username": "With this name, the user needs a new password too."})
    if unlink:
        audit.log(user, "unlinked from provider", by=by, before={"oidc_identity": user.oidc_identity})
        user.oidc_identity = ""
    # On reactivation too, for users who were deactivated by an earlier release or in the database.
    if stored and stored.is_active != user.is_active:
        _revoke_access(user, by=by)
    return audit.save(user, by=by, **options)


def _set_password(user: User, password: str) -> None:
    try:
        validate_password(password, user)
    except ValidationError as error:
        raise ValidationError({"new_password": error.messages}) from None
    user.set_password(password)
    lift_blocks(user)


def _revoke_access(user: User, *, by: User | None) -> None:
    user.session_salt = secrets.token_hex(16)
    for token in user.tokens.all():
        token_revoke(token, by=by)


class ResetTokens(PasswordResetTokenGenerator):
    def _make_hash_value(self, user: Any, timestamp: int) -> str:
        return f"{super()._make_hash_value(user, timestamp)}{user.session_salt}"


@transaction.atomic
def password_set(user: User, password: str, *, action: str, address: str) -> None:
    """Set the password, which ends the user's other sessions and any reset link."""
    user.set_password(password)
    user.save(update_fields=["password"])
    lift_blocks(user)
    audit.log_access(action, user, by=user, address=address)


@transaction.atomic
def password_reset_request(email: str, *, address: str, now: datetime) -> None:
    """Queue the reset e-mail for a worker, so that a slow mail server does not tell who has an account.

    Raises Conflict when this caller has asked too often.
    """
    recent = ChangeRecord.objects.filter(action=RESET_ASKED, at__gt=now - timedelta(hours=1))
    if recent.filter(address=address).count() >= RESETS_PER_ADDRESS:
        raise Conflict("There were too many requests from here. Try again in an hour.", code="throttled")
    found = User.objects.filter(email__iexact=email, is_active=True).select_for_update().order_by("pk")
    users = [user for user in found if user.has_usable_password()]
    first = users[0] if users else None  # One request is one entry, however many share the address.
    # Only e-mails that were sent count, or a stranger who kept asking would stop them for good.
    mailed = recent.filter(after__mailed=True)
    is_mailed = first is not None and mailed.filter(object_id=first.pk).count() < RESETS_PER_USER
    if is_mailed:
        for user in users:
            body = RESET_EMAIL.format(name=user.username, link=_reset_link(user))
            Delivery.objects.create(email=user.email, title="Your gpuplan password", body=body, due_at=now)
    audit.log_access(RESET_ASKED, first, by=None, address=address, after={"mailed": is_mailed})


def _reset_link(user: User) -> str:
    """Built from GPUPLAN_URL, since the caller chooses the request's Host."""
    parts = [urlsafe_base64_encode(str(user.pk).encode()), ResetTokens().make_token(user)]
    return settings.BASE_URL + reverse("password-reset-confirm", args=parts)
