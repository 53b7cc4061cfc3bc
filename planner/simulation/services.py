"""Queueing, answering and deleting a simulation of any kind."""

import hashlib
import logging
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from django.apps import apps
from django.core.files.uploadedfile import UploadedFile
from django.db import connection, transaction
from django.db.models import QuerySet

from core.errors import Conflict
from core.files import store
from core.imports.errors import Unreadable
from core.leases import OUTAGES, Columns, throttled, work_off_next
from core.models import User
from core.queues import enqueue_on_commit
from core.services import audit
from planner.simulation.models import Simulation

logger = logging.getLogger(__name__)

MAX_WAITING = 10
# An answer may have taken hours, so it waits this often and this long for a busy or absent database.
STORE_TRIES, STORE_PAUSE_SECONDS = 60, 10

S = TypeVar("S", bound=Simulation)


class _ClaimLost(Exception):
    """The simulation was deleted, or another worker has taken it over."""


def simulation_ask(asked: S, log: "UploadedFile[Any] | Simulation | None" = None) -> S:
    """Save and queue a simulation. `log` is a file, or an earlier simulation whose log is used again."""
    if type(asked)._default_manager.filter(state=Simulation.State.QUEUED).count() >= MAX_WAITING:
        kind = asked._meta.verbose_name_plural
        raise Conflict(f"{MAX_WAITING} {kind} are waiting already, which is the limit.", code="limit")
    if isinstance(log, Simulation):
        asked.log_name, asked.log_digest = log.log_name, log.log_digest
    elif log is not None:
        _store_log(asked, log)
    with transaction.atomic():
        asked.save()
        audit.log(asked, "asked", by=asked.asked_by)
        enqueue_on_commit("planner.tasks.start_simulations")
    return asked


def _store_log(asked: Simulation, log: "UploadedFile[Any]") -> None:
    digest = hashlib.sha256()
    for chunk in log.chunks():
        digest.update(chunk)
    asked.log_name = "".join(filter(str.isprintable, log.name or "log"))[-200:]
    asked.log_digest = digest.hexdigest()
    store(asked.log_path, log.chunks())


def simulation_delete(asked: Simulation, *, by: User | None) -> None:
    """Delete a simulation, which stops it if it is running, and its log if no other one uses that."""
    audit.log(asked, "deleted", by=by)
    asked.delete()
    kinds = (model for model in apps.get_models() if issubclass(model, Simulation))
    users = (model._default_manager.filter(log_digest=asked.log_digest) for model in kinds)
    if asked.log_digest and not any(rows.exists() for rows in users):
        asked.log_path.unlink(missing_ok=True)


def simulate_next(
    rows: QuerySet[S],
    clock: Callable[[], datetime],
    answer: Callable[[S, datetime, Callable[[float], object]], dict[str, Any]],
) -> bool:
    """Store `answer(row, now, on_progress)` in the oldest row that waits. Returns False if there is none.

    `on_progress` takes the share that is done, and raises once the row is deleted. The message of an
    Unreadable becomes the row's error.
    """

    def work(asked: S, claimed: QuerySet[S]) -> Columns:
        try:
            found = answer(asked, clock(), _progress_of(claimed))
        except (Unreadable, _ClaimLost) as error:
            return {"state": Simulation.State.FAILED, "error": str(error)}
        _store_answer(claimed, found)
        return {}

    return work_off_next(rows, Simulation.State.RUNNING, clock, work)


def _progress_of(claimed: QuerySet[S]) -> Callable[[float], None]:
    stored_percent = 0

    @throttled
    def show(share: float) -> None:
        nonlocal stored_percent
        percent = int(share * 100)
        try:
            # On SQLite a write waits for imports, and holds up all others. So most calls only read.
            is_held = claimed.exists() if percent == stored_percent else claimed.update(percent_done=percent)
        except OUTAGES as error:
            logger.warning("A simulation's progress was not stored: %s", error)
            connection.close_if_unusable_or_obsolete()
            is_held = True
        stored_percent = percent
        if not is_held:
            raise _ClaimLost

    return show


def _store_answer(claimed: QuerySet[S], answer: dict[str, Any]) -> None:
    for tries_left in reversed(range(STORE_TRIES)):
        try:
            claimed.update(state=Simulation.State.DONE, answer=answer, percent_done=100)
            return
        except OUTAGES as error:
            if not tries_left:
                raise
            logger.warning("A simulation's answer was not stored yet: %s", error)
            connection.close_if_unusable_or_obsolete()
            time.sleep(STORE_PAUSE_SECONDS)
