"""Work is claimed by a time in its row. The claim lapses soon after its process dies, and not before."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django.db import Error, InterfaceError, OperationalError, connection
from django.db.models import QuerySet
from django.utils import timezone

logger = logging.getLogger(__name__)

LEASE = timedelta(seconds=20)
BEAT_SECONDS = 3
# These say nothing about the work, so it is left to be claimed again rather than marked as failed.
OUTAGES = (OperationalError, InterfaceError)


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
