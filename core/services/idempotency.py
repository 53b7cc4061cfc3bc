"""Carrying out a write request at most once, however often it is sent."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.core.files.uploadedfile import UploadedFile
from django.db import DatabaseError, InterfaceError
from django.utils import timezone
from django.utils.crypto import salted_hmac
from django.utils.datastructures import MultiValueDict

from core.encryption import is_undecryptable
from core.errors import Conflict
from core.models import IdempotencyRecord

# Longer than a session lasts, so that no form outlives its record.
KEPT_FOR = timedelta(days=30)
LONGEST_WAIT = timedelta(seconds=30)
POLL_SECONDS = 0.05
SERVER_ERROR = 500


class KeyReused(Exception):
    """The key was first sent with another request."""


@dataclass(frozen=True)
class Answer:
    status: int
    content: Any  # Whatever the caller needs to answer again, as JSON values.
    is_kept: bool = True  # False: nothing was done, and a repeat is carried out afresh.
    lifetime: timedelta | None = None  # After it, a repeat still does nothing, but its content is None.
    is_repeat: bool = False


def once(key: str, fingerprint: str, act: Callable[[], Answer]) -> Answer:
    """Calls `act`, unless the key has been seen. A repeat waits for the first request's answer.

    Raises KeyReused, or Conflict when the first request left no answer.
    """
    rows, deadline = IdempotencyRecord.objects.filter(key=key), time.monotonic() + LONGEST_WAIT.seconds
    while True:
        defaults = {"fingerprint": fingerprint, "received_at": timezone.now()}
        record, is_first = IdempotencyRecord.objects.get_or_create(key=key, defaults=defaults)
        if is_first:
            break
        if record.fingerprint != fingerprint:
            raise KeyReused
        age = timezone.now() - record.received_at
        if record.status is not None or age > LONGEST_WAIT or time.monotonic() > deadline:
            return _stored_answer(record)
        time.sleep(POLL_SECONDS)
    try:
        answer = act()
    except Exception:
        with suppress(DatabaseError, InterfaceError):  # The database may be what failed.
            rows.update(status=SERVER_ERROR)
        raise
    if answer.is_kept:
        expiry = timezone.now() + answer.lifetime if answer.lifetime else None
        rows.update(status=answer.status, answer=json.dumps(answer.content), answer_expires_at=expiry)
    else:
        rows.delete()
    return answer


def digest(*parts: object) -> str:
    """A keyed hash of texts, parsed JSON, form data and uploaded files."""
    values = [dict(part.lists()) if isinstance(part, MultiValueDict) else part for part in parts]
    text = json.dumps(values, sort_keys=True, default=_file_digest)
    return salted_hmac("core.idempotency", text, algorithm="sha256").hexdigest()


def forget_old_requests(*, now: datetime) -> None:
    IdempotencyRecord.objects.filter(received_at__lt=now - KEPT_FOR).delete()
    expired = IdempotencyRecord.objects.filter(answer_expires_at__lt=now)
    expired.update(answer=json.dumps(None), answer_expires_at=None)


def _stored_answer(record: IdempotencyRecord) -> Answer:
    if record.status is None:
        raise Conflict(
            "This was sent before, and is still running or was cut off. Check whether it took effect.",
            code="in_progress",
        )
    if not record.answer or is_undecryptable(record.answer):
        raise Conflict(
            "This was sent before, and the server failed while it ran. Check whether it took effect.",
            code="outcome_unknown",
        )
    is_expired = record.answer_expires_at and record.answer_expires_at < timezone.now()
    return Answer(record.status, None if is_expired else json.loads(record.answer), is_repeat=True)


def _file_digest(file: "UploadedFile[bytes]") -> str:
    content = hashlib.sha256()
    for chunk in file.chunks():
        content.update(chunk)
    file.seek(0)
    return f"{file.name} {content.hexdigest()}"
