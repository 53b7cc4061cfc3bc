"""Keeps what a preview has read for its import, and deletes what nobody will import."""

import json
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet

from billing.models import Item, RawBlock, Source
from core.bulk import delete_rows
from core.errors import Conflict
from core.models import Upload, User

KEPT_FOR = timedelta(days=1)


def preview_keep(source: Source, state: dict[str, Any]) -> None:
    source.staged = json.dumps(state)
    source.save()


def preview_resume(
    upload_key: UUID, context: str, *, by: User | None, now: datetime
) -> tuple[Source, dict[str, Any]] | None:
    """What was read of the upload, if that was with the same options and settings."""
    kept = Source.objects.filter(upload_key=upload_key).exclude(staged="")
    for source in kept:
        state = json.loads(source.staged)
        if state["context"] != context:
            discard_hidden(source)
        elif kept.filter(pk=source.pk).update(user=by, imported_at=now):  # From now on it is not abandoned.
            return source, state
    return None


def preview_use(source: Source) -> None:
    """Call it in the import's transaction, so that the lines are imported once, and whole."""
    if not Source.objects.filter(pk=source.pk).exclude(staged="").update(staged="", upload_key=None):
        raise Conflict("What was read of this file is gone. Read it again.", code="stale")


def discard_hidden(source: Source) -> None:
    Source.objects.filter(pk=source.pk).update(staged="")
    for batch in source.batches.filter(invoice=None):
        delete_rows(Item.objects.filter(batch=batch))
        batch.delete()
    if not source.batches.exists():
        blocks = RawBlock.objects.filter(source=source)
        last = blocks.order_by("number").values_list("number", flat=True).last() or 0
        for first in range(0, last + 1, 200):
            blocks.filter(number__lt=first + 200).delete()
        Source.objects.filter(pk=source.pk).delete()


def discard_previews(upload_keys: Collection[UUID]) -> None:
    _discard(Source.objects.filter(upload_key__in=upload_keys))


def discard_abandoned(now: datetime) -> None:
    """Delete the lines of discarded uploads, of previews that nobody imported, and of killed imports."""
    waiting = Upload.objects.exclude(state=Upload.State.APPLIED).values("key")
    is_orphan = Q(upload_key__isnull=False) & ~Q(upload_key__in=waiting)
    _discard(Source.objects.filter(is_orphan | Q(imported_at__lt=now - KEPT_FOR)))


def _discard(sources: QuerySet[Source]) -> None:
    for source in list(sources.filter(batches__invoice=None).defer("staged").distinct()):
        if sources.filter(pk=source.pk).update(staged=""):  # Unless an import has just taken it up.
            discard_hidden(source)
