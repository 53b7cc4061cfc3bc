"""Requests for replays from the page and the API. A worker runs them, one at a time."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.core.files.uploadedfile import UploadedFile
from django.db import transaction
from django.db.models import QuerySet

from core.errors import Conflict
from core.files import store
from core.imports.errors import Unreadable
from core.imports.tables import Options
from core.leases import throttled, work_off_next
from core.models import User
from core.queues import enqueue_on_commit
from core.services import audit
from planner.models import Replay
from planner.simulation.own_log import own_log
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replay.comparison import Progress
from planner.simulation.replay.logs import read_log
from planner.simulation.replay.run import replay
from planner.simulation.replay.spot_traces import SpotTrace
from planner.simulation.replay.waiting_prices import compare_prices

MAX_WAITING = 10


class _ClaimLost(Exception):
    """The replay was deleted, or another worker has taken it over."""


def log_replays() -> QuerySet[Replay]:
    return Replay.objects.filter(kind=Replay.Kind.LOG)


def replay_ask(
    log: "UploadedFile[Any] | Replay | None",
    config: ReplayConfig,
    *,
    by: User | None,
    now: datetime,
    spot_trace: SpotTrace | None = None,
) -> Replay:
    """Queue a replay. `log` is a file, an earlier replay whose log is used again, or None for own runs."""
    if Replay.objects.filter(state=Replay.State.QUEUED).count() >= MAX_WAITING:
        raise Conflict(f"{MAX_WAITING} replays are waiting already, which is the limit.", code="limit")
    asked = Replay(question=asdict(config), asked_by=by, asked_at=now)
    asked.spot_trace = asdict(spot_trace) if spot_trace else None
    log = log or own_log(config, now)
    if isinstance(log, Replay):
        asked.log_name, asked.log_digest = log.log_name, log.log_digest
    else:
        digest = hashlib.sha256()
        for chunk in log.chunks():
            digest.update(chunk)
        asked.log_name = "".join(filter(str.isprintable, log.name or "log"))[-200:]
        asked.log_digest = digest.hexdigest()
        store(asked.log_path, log.chunks())
    return _queue(asked)


def price_comparison() -> Replay | None:
    return Replay.objects.filter(kind=Replay.Kind.WAITING_PRICES).first()


@transaction.atomic
def price_comparison_ask(*, by: User | None, now: datetime) -> Replay:
    """Queue a replay of the recent jobs in place of the last one, unless that is still in progress."""
    if (last := price_comparison()) and last.in_progress:
        return last
    Replay.objects.filter(kind=Replay.Kind.WAITING_PRICES).delete()
    return _queue(Replay(kind=Replay.Kind.WAITING_PRICES, question={}, asked_by=by, asked_at=now))


@transaction.atomic
def _queue(asked: Replay) -> Replay:
    asked.save()
    audit.log(asked, "asked", by=asked.asked_by)
    enqueue_on_commit("planner.tasks.play_replays")
    return asked


def replay_delete(asked: Replay, *, by: User | None) -> None:
    """Delete a replay, which stops it if it is running, and its log if no other replay uses that."""
    audit.log(asked, "deleted", by=by)
    asked.delete()
    if asked.log_digest and not Replay.objects.filter(log_digest=asked.log_digest).exists():
        asked.log_path.unlink(missing_ok=True)


def play_next(clock: Callable[[], datetime]) -> bool:
    """Run the oldest queued replay. Returns False if there is none."""

    def play(asked: Replay, claimed: QuerySet[Replay]) -> dict[str, Any]:
        @throttled
        def show_progress(share: float) -> None:
            if not claimed.update(percent_done=int(share * 100)):
                raise _ClaimLost

        try:
            answer = _answer(asked, clock(), show_progress)
        except (Unreadable, _ClaimLost) as error:
            return {"state": Replay.State.FAILED, "error": str(error)}
        return {"answer": answer, "percent_done": 100}

    return work_off_next(Replay.objects.all(), Replay.State.RUNNING, clock, play)


def _answer(asked: Replay, now: datetime, on_progress: Progress) -> dict[str, Any]:
    if asked.kind == Replay.Kind.WAITING_PRICES:
        return compare_prices(now, on_progress)
    log = read_log(asked.log_name, asked.log_path, Options())
    trace = SpotTrace.from_json(asked.spot_trace) if asked.spot_trace else None
    return replay(log, ReplayConfig.from_json(asked.question), now, on_progress, trace)
