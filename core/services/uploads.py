"""Uploads: small ones are read at once, large ones by a worker."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.core.exceptions import PermissionDenied, ValidationError
from django.core.files.uploadedfile import UploadedFile
from django.db import transaction
from django.db.models import F, Q, QuerySet
from django.utils import timezone

from core.errors import Conflict
from core.intake.importers import IMPORTERS, take_in
from core.intake.parts import too_large
from core.intake.report import Report
from core.intake.tables import Options
from core.models import Role, Upload, User

logger = logging.getLogger(__name__)

# Up to this size, even a packed file is read in about a second.
INLINE_BYTES = 40_000
LEASE = timedelta(minutes=2)
MAX_ATTEMPTS = 3


def visible_uploads(user: User) -> QuerySet[Upload]:
    kinds = [kind for kind, importer in IMPORTERS.items() if user.has_role(importer.role)]
    uploads = Upload.objects.filter(kind__in=kinds).select_related("user")
    return uploads if user.is_planner else uploads.filter(user=user)


def upload_create(
    kind: str, file: "UploadedFile[Any]", options: Options, *, by: User, now: datetime
) -> Upload:
    if not by.has_role(role := IMPORTERS[kind].role):
        raise PermissionDenied(f"This needs the role {Role(role).label.lower()}.")
    name = "".join(filter(str.isprintable, file.name or "file"))[-200:]
    if (file.size or 0) > settings.MAX_UPLOAD_BYTES:
        raise ValidationError({"file": str(too_large(name, settings.MAX_UPLOAD_BYTES, "as sent"))})
    upload = Upload(
        kind=kind, name=name, size=file.size or 0, user=by, uploaded_at=now, options=asdict(options)
    )
    try:
        upload.path.parent.mkdir(exist_ok=True)
        with upload.path.open("wb") as stored:
            stored.writelines(file.chunks())
    except OSError as error:
        upload.path.unlink(missing_ok=True)
        raise Conflict(f"The file could not be stored: {error.strerror}.", code="storage") from None
    upload.save()
    return _start(upload)


def upload_reread(upload: Upload, options: Options) -> Upload:
    return _move(
        upload, [Upload.State.READY, Upload.State.REFUSED], Upload.State.READING, options=asdict(options)
    )


def upload_apply(upload: Upload, *, by: User) -> Upload:
    """The file is read and checked again, against the data of this moment."""
    return _move(upload, [Upload.State.READY], Upload.State.APPLYING, user=by)


def upload_discard(upload: Upload) -> None:
    if not Upload.objects.filter(pk=upload.pk, state__in=[Upload.State.READY, Upload.State.REFUSED]).delete()[
        0
    ]:
        raise Conflict("Only a file that waits can be discarded.", code="stale")
    transaction.on_commit(lambda: upload.path.unlink(missing_ok=True))


def work_on_next(clock: Callable[[], datetime], only: int | None = None) -> bool:
    """False when no upload waits."""
    waiting = Upload.objects.filter(
        Q(heartbeat_at=None) | Q(heartbeat_at__lt=clock() - LEASE), state__in=Upload.AT_WORK
    )
    upload = (waiting.filter(pk=only) if only else waiting).order_by("pk").first()
    if upload is None:
        return False
    if waiting.filter(pk=upload.pk, state=upload.state).update(
        heartbeat_at=clock(), attempts=F("attempts") + 1
    ):
        report = _take_in(upload, clock)
        state = (
            Upload.State.APPLIED
            if report.applied
            else Upload.State.REFUSED
            if report.errors
            else Upload.State.READY
        )
        Upload.objects.filter(pk=upload.pk).update(state=state, report=report.to_json(), percent_done=100)
    return True


def _take_in(upload: Upload, clock: Callable[[], datetime]) -> Report:
    shown_at, failure = time.monotonic(), Report(upload.kind)

    def show_progress(share: float) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > 0.5:
            shown_at = time.monotonic()
            Upload.objects.filter(pk=upload.pk).update(percent_done=int(share * 95), heartbeat_at=clock())

    if upload.attempts >= MAX_ATTEMPTS:
        failure.error(
            f"The worker stopped {MAX_ATTEMPTS} times while it read this file. It may be short of memory."
        )
        return failure
    try:
        applying, options = upload.state == Upload.State.APPLYING, Options(**upload.options)
        return take_in(
            upload.kind,
            upload.name,
            upload.path,
            options,
            by=upload.user,
            now=clock(),
            apply=applying,
            on_progress=show_progress,
        )
    except Exception as error:
        logger.exception("Reading %s failed", upload)
        failure.error(f"Reading failed, and nothing was changed: {error}")
        return failure


def _move(upload: Upload, allowed: list[Upload.State], state: str, **fields: Any) -> Upload:
    rows = Upload.objects.filter(pk=upload.pk, state__in=allowed)
    if not rows.update(state=state, heartbeat_at=None, attempts=0, percent_done=0, **fields):
        upload.refresh_from_db()
        raise Conflict(
            f"That is not possible now. This file's state is: {upload.get_state_display().lower()}.",
            code="stale",
        )
    return _start(upload)


def _start(upload: Upload) -> Upload:
    from core.tasks import nudge, read_uploads  # The tasks import the services.

    if upload.size <= INLINE_BYTES:
        work_on_next(timezone.now, only=upload.pk)
    else:
        nudge(read_uploads)
    upload.refresh_from_db()
    return upload
