"""Secrets that gpuplan must be able to read again, stored under a key that is derived from SECRET_KEY."""

import base64
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from django.db import models
from django.utils.crypto import salted_hmac

PREFIX = "sealed "
SALT = "core.sealing"  # Stored secrets depend on it.
FERNET_START = "gAAAAA"  # Its version byte and the high bytes of its time. Free text may start with "sealed".


def is_undecryptable(text: str) -> bool:
    return text.startswith(PREFIX + FERNET_START)


def encrypt(text: str) -> str:
    return text if not text or is_undecryptable(text) else PREFIX + _cipher().encrypt(text.encode()).decode()


def decrypt(text: str) -> str:
    """What another key has encrypted is returned as it is, so that its row loads and nothing is lost."""
    try:
        return _cipher().decrypt(text.removeprefix(PREFIX)).decode() if is_undecryptable(text) else text
    except (InvalidToken, ValueError):
        return text


class EncryptedTextField(models.TextField):
    """Plain in Python, and encrypted in the database and in dumps. It cannot be searched."""

    def from_db_value(self, value: str | None, *context: Any) -> str | None:
        return None if value is None else decrypt(value)  # None comes from an outer join.

    def get_prep_value(self, value: Any) -> str:
        return encrypt(super().get_prep_value(value))

    def value_to_string(self, obj: models.Model) -> str:
        return encrypt(self.value_from_object(obj))


def _cipher() -> Fernet:
    return Fernet(base64.urlsafe_b64encode(salted_hmac(SALT, "", algorithm="sha256").digest()))
