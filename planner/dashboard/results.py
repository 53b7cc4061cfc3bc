"""Storing and reading what the worker computes for pages. Services never read from here."""

import zlib
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import TypeVar

import msgspec
from django.db.models import QuerySet
from django.utils import timezone

from core.models import ChangeRecord
from core.prepared import prepared
from core.slots import instant, slot_of
from planner.models import Plan, RunEvent, StoredResult

T = TypeVar("T")
# Only a worker that is down leaves a result this long. Requests then compute it themselves.
MAX_AGE = timedelta(minutes=5)


def facts_version(now: datetime) -> str:
    """Changes with each edit, run event, plan and slot. Signing in is logged too, but changes no result."""
    changes = prepared(ChangeRecord).exclude(object_type="user")
    plans = (prepared(Plan).filter(state=state) for state in (Plan.State.CURRENT, Plan.State.DRAFT))
    latest = (
        rows.order_by("-pk").values_list("pk", flat=True).first()
        for rows in (changes, prepared(RunEvent), *plans)
    )
    return "-".join(map(str, [*latest, slot_of(instant(now))]))


def recent_results(now: datetime) -> QuerySet[StoredResult]:
    return prepared(StoredResult).filter(as_of__range=(now - MAX_AGE, now + MAX_AGE))


def store(results: Mapping[str, object], *, as_of: datetime, version: str) -> None:
    """In one statement, so that readers get all or none, and other writers hardly wait."""
    rows = [
        StoredResult(name, as_of, timezone.now(), version, zlib.compress(msgspec.json.encode(value), level=1))
        for name, value in results.items()
    ]
    StoredResult.objects.bulk_create(
        rows,
        update_conflicts=True,
        unique_fields=["name"],
        update_fields=["as_of", "stored_at", "version", "packed"],
    )


def unpack(result: StoredResult, shape: type[T]) -> T:
    return msgspec.json.decode(zlib.decompress(result.packed), type=shape)
