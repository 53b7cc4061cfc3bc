"""Uploads: small ones are read at once, large ones by a worker."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.conf import settings
from django.core.exceptions import PermissionDenied, ValidationError
from django.core.files.uploadedfile import UploadedFile
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from core.errors import Conflict
from core.files import store
from core.imports.importers import IMPORTERS, import_file
from core.imports.report import Report
from core.imports.tables import Options
from core.imports.unpacking import too_large
from core.leases import OUTAGES, Columns, throttled, unclaimed, work_under_lease
from core.models import Role, Upload, User
from core.queues import enqueue_on_commit

# Up to this size, even a packed file is read in about a second.
INLINE_BYTES = 40_000
WAITING = [Upload.State.READY, Upload.State.REFUSED]
# In the report of an upload that is being imported: it was made with other options.
OUTDATED = "is_outdated"
NOT_AS_SEEN = (
    "Nothing is imported yet, since it would change more than the last preview showed. Check this one."
)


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
    store(upload.path, file.chunks())
    upload.save()
    return _start(upload)


def upload_reread(upload: Upload, options: Options) -> Upload:
    return _change_state(upload, WAITING, Upload.State.READING, options=asdict(options))


def upload_apply(upload: Upload, *, by: User, options: Options | None = None) -> Upload:
    """Import the file, with `options` if they were changed after the preview.

    It is checked against the data of this moment. If it would do harm that the preview did not show, the
    upload gets a new preview instead.
    """
    if options is None:
        return _change_state(upload, [Upload.State.READY], Upload.State.APPLYING, user=by)
    seen = (upload.report or {}) | {OUTDATED: True}
    return _change_state(
        upload, WAITING, Upload.State.APPLYING, user=by, options=asdict(options), report=seen
    )


def upload_discard(upload: Upload) -> None:
    deleted, _ = Upload.objects.filter(pk=upload.pk, state__in=WAITING).delete()
    if not deleted:
        raise Conflict("Only a file that waits can be discarded.", code="stale")
    transaction.on_commit(lambda: upload.path.unlink(missing_ok=True))
    if upload.size <= INLINE_BYTES:  # What was read of a larger one is left to a worker.
        IMPORTERS[upload.kind].discard(upload.key)


def work_on_next(clock: Callable[[], datetime], only: int | None = None) -> bool:
    """Read or import the oldest upload that waits. False when there is none."""
    waiting = Upload.objects.filter(unclaimed(clock()), state__in=Upload.AT_WORK)
    upload = (waiting.filter(pk=only) if only else waiting).order_by("pk").first()
    if upload is None:
        return False
    row = Upload.objects.filter(pk=upload.pk, state=upload.state)

    def failed(error: str) -> Columns:
        failure = Report(upload.kind)
        failure.error(f"Reading failed, and nothing was changed: {error}")
        return _outcome(_applied_report(row) or failure.to_json())

    def work(claimed: QuerySet[Upload]) -> Columns:
        return _outcome(_applied_report(claimed) or _import(upload, claimed, clock).to_json())

    work_under_lease(row, clock(), work, failed)
    return True


def _applied_report(row: QuerySet[Upload]) -> dict[str, Any] | None:
    """An earlier worker may have imported the file, and died before it could store the state."""
    report = row.values_list("report", flat=True).first()
    return report if report and report["applied"] else None


def _outcome(report: dict[str, Any]) -> Columns:
    checked = Upload.State.REFUSED if report["errors"] else Upload.State.READY
    state = Upload.State.APPLIED if report["applied"] else checked
    return {"state": state, "report": report, "percent_done": 100}


def _import(upload: Upload, claimed: QuerySet[Upload], clock: Callable[[], datetime]) -> Report:
    def note_applied(report: Report) -> None:
        if not claimed.update(report=report.to_json() | {"applied": True}, heartbeat_at=clock()):
            raise Conflict("Another worker has taken this file over.", code="stale")

    def approves(report: Report) -> bool:
        if not (is_seen := _was_seen(report.to_json(), upload.report or {})):
            report.notes = {NOT_AS_SEEN: None} | report.notes
        return is_seen

    return import_file(
        upload.kind,
        upload.name,
        upload.path,
        Options(**upload.options),
        by=upload.user,
        now=clock(),
        apply=upload.state == Upload.State.APPLYING,
        upload_key=upload.key,
        approves=approves,
        on_progress=throttled(lambda share: claimed.update(percent_done=int(share * 95))),
        on_applied=note_applied,
    )


def _was_seen(report: dict[str, Any], seen: dict[str, Any]) -> bool:
    """Whether the preview showed all that the import replaces, and under other options, changes or skips."""
    if not set(report["replaces"]) <= set(seen.get("replaces", ())):
        return False
    if not seen.get(OUTDATED):
        return True
    if any(report["summary"][name] > seen["summary"][name] for name in ("changed", "skipped")):
        return False
    changed = (record for record in report["records"] if record["outcome"] == "changed")
    return all(record in seen["records"] for record in changed)


def _change_state(upload: Upload, allowed: list[Upload.State], state: str, **fields: Any) -> Upload:
    rows = Upload.objects.filter(pk=upload.pk, state__in=allowed)
    if not rows.update(state=state, heartbeat_at=None, attempts=0, percent_done=0, **fields):
        upload.refresh_from_db()
        present = upload.get_state_display().lower()
        raise Conflict(
            f"Nothing was done, since this file has changed meanwhile. Its state is: {present}.", code="stale"
        )
    return _start(upload)


def _start(upload: Upload) -> Upload:
    if upload.size <= INLINE_BYTES:
        with suppress(*OUTAGES):  # It is stored, and a worker will come to it.
            work_on_next(timezone.now, only=upload.pk)
    else:
        enqueue_on_commit("core.tasks.read_uploads")
    upload.refresh_from_db()
    return upload
