"""The locks under which records are changed. Each is held until its transaction ends.

On PostgreSQL they are advisory locks. On SQLite, a transaction excludes all other writers already.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connection, transaction
from django.db.models import Model

from core.models import Installation

PLANNING_LOCK_ID = int.from_bytes(b"gpuplan")
SUBMISSION_LOCK_ID = PLANNING_LOCK_ID + 1


def lock_planning() -> None:
    """Excludes all who change stored jobs, runs or plans."""
    _take_advisory_lock(PLANNING_LOCK_ID)


def lock_submissions() -> None:
    """Excludes all who add jobs. Its holder must not go on to take the planning lock: that could deadlock."""
    _take_advisory_lock(SUBMISSION_LOCK_ID)


def lock_writes() -> None:
    """Excludes all other writers, so that an edit never waits for the rows of a plan or a submission."""
    lock_planning()
    lock_submissions()


@contextmanager
def writing(model: type[Model], pk: object = None) -> Iterator[None]:
    """A transaction in which the row, and whatever its validation compares it with, stay as they are read."""
    with transaction.atomic():
        if model is Installation:  # Imports lock this row first, and so must its editor.
            _lock_row(model, pk)
        lock_writes()
        _lock_row(model, pk)  # Workers update single columns without the other lock.
        yield


def _take_advisory_lock(lock_id: int) -> None:
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(%s)", [lock_id])


def _lock_row(model: type[Model], pk: object) -> None:
    if pk is not None and connection.vendor == "postgresql":
        list(model._base_manager.filter(pk=pk).select_for_update(no_key=True).order_by().values("pk"))
