"""Queueing, answering and deleting a simulation of any kind."""

import hashlib
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from django.apps import apps
from django.core.files.uploadedfile import UploadedFile
from django.db import transaction
from django.db.models import QuerySet

from core.errors import Conflict
from core.files import store
from core.imports.errors import Unreadable
from core.leases import Columns, throttled, work_off_next
from core.models import User
from core.queues import enqueue_on_commit
from core.services import audit
from planner.simulation.models import Simulation

MAX_WAITING = 10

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
        @throttled
        def show_progress(share: float) -> None:
            if not claimed.update(percent_done=int(share * 100)):
                raise _ClaimLost

        try:
            return {"answer": answer(asked, clock(), show_progress), "percent_done": 100}
        except (Unreadable, _ClaimLost) as error:
            return {"state": Simulation.State.FAILED, "error": str(error)}

    return work_off_next(rows, Simulation.State.RUNNING, clock, work)
