"""Leases: a worker claims a row and keeps a heartbeat in it. The claim lapses when the worker dies."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from django.db import Error, InterfaceError, OperationalError, connection
from django.db.models import Q, QuerySet
from django.utils import timezone

logger = logging.getLogger(__name__)

LEASE = timedelta(seconds=20)
BEAT_SECONDS = 3
# Work that kills its worker would otherwise be claimed for ever, ahead of all that waits behind it.
MAX_ATTEMPTS = 3
GIVEN_UP = f"The worker stopped {MAX_ATTEMPTS} times on it, and may be short of memory."
# These say nothing about the work, so it is left to be claimed again rather than marked as failed.
OUTAGES = (OperationalError, InterfaceError)

Columns = dict[str, Any]


def start_beating(beat: Callable[[], object]) -> threading.Event:
    """Calls `beat` every few seconds on a connection of its own, until the event is set."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(BEAT_SECONDS):
            try:
                beat()
            except Error as error:
                logger.warning("A heartbeat was not stored: %s", error)
                connection.close()
        connection.close()

    threading.Thread(target=repeat, name="heartbeat", daemon=True).start()
    return stop


@contextmanager
def kept_alive(rows: QuerySet[Any], field: str = "heartbeat_at") -> Iterator[None]:
    stop = start_beating(lambda: rows.update(**{field: timezone.now()}))
    try:
        yield
    finally:
        stop.set()


def attempt(claimed: QuerySet[Any], work: Callable[[], object], heartbeat: str = "heartbeat_at") -> str:
    """Call `work` while the claim is kept alive. Returns its error, or nothing if it succeeds."""
    try:
        with kept_alive(claimed, heartbeat):
            work()
    except OUTAGES:
        raise
    except Exception as error:
        logger.exception("The %s failed", claimed.model._meta.verbose_name)
        return str(error) or type(error).__name__
    return ""


def unclaimed(now: datetime, heartbeat: str = "heartbeat_at") -> Q:
    return Q(**{heartbeat: None}) | Q(**{f"{heartbeat}__lt": now - LEASE})


def work_under_lease(
    rows: QuerySet[Any],
    now: datetime,
    work: Callable[[QuerySet[Any]], Columns],
    failed: Callable[[str], Columns],
    *,
    heartbeat: str = "heartbeat_at",
    attempts: str = "attempts",
    **on_claim: Any,
) -> None:
    """Claim the rows unless another worker holds one, work on them, and store the outcome.

    `work` gets a query that finds the rows while the claim holds, and `failed` gets the error. Both return
    the columns to store. The number of the attempt is the fencing token: a worker that was taken for dead
    stores nothing.
    """
    if rows.exclude(unclaimed(now, heartbeat)).exists():
        return
    tried = max(rows.values_list(attempts, flat=True), default=0)
    free = rows.filter(unclaimed(now, heartbeat), **{f"{attempts}__lte": tried})
    if not free.update(**{heartbeat: now, attempts: tried + 1}, **on_claim):
        return
    claimed = rows.filter(**{attempts: tried + 1})
    outcome: Columns = {}
    if tried >= MAX_ATTEMPTS:
        error = GIVEN_UP
    else:
        error = attempt(claimed, lambda: outcome.update(work(claimed)), heartbeat)
    claimed.update(**failed(error) if error else outcome)


def work_off_next(
    rows: QuerySet[Any],
    at_work: str,
    clock: Callable[[], datetime],
    work: Callable[[Any, QuerySet[Any]], Columns],
) -> bool:
    """Work on the oldest row that is queued or abandoned. False when none waits.

    Its `state` goes from "queued" through `at_work` to "done", or to "failed" with an `error`.
    """
    unfinished = rows.filter(state__in=["queued", at_work])
    if (row := unfinished.filter(unclaimed(clock())).order_by("pk").first()) is None:
        return False
    work_under_lease(
        unfinished.filter(pk=row.pk),
        clock(),
        lambda claimed: {"state": "done"} | work(row, claimed),
        lambda error: {"state": "failed", "error": error[:500]},
        state=at_work,
    )
    return True


def throttled(store: Callable[[float], object]) -> Callable[[float], None]:
    """A progress callback that calls `store` at most twice a second."""
    stored_at = 0.0

    def report(share: float) -> None:
        nonlocal stored_at
        if time.monotonic() - stored_at > 0.5:
            stored_at = time.monotonic()
            store(share)

    return report
