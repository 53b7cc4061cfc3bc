"""Replays from the page and the API. A worker plays them, one at a time."""

import hashlib
import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.core.files.uploadedfile import UploadedFile
from django.db import transaction
from django.db.models import F, Q

from core.errors import Conflict
from core.files import store
from core.intake.errors import Unreadable
from core.intake.tables import Options
from core.leases import LEASE, OUTAGES, kept_alive
from core.models import User
from core.services import changes
from core.tasks import nudge
from planner.models import Replay
from planner.replay.asking import question_from
from planner.replay.assumptions import Question
from planner.replay.logs import read_log
from planner.replay.playing import replay

logger = logging.getLogger(__name__)

MAX_WAITING, MAX_ATTEMPTS = 10, 3


class _Deleted(Exception):
    pass


def replay_ask(
    log: "UploadedFile[Any] | Replay", question: Question, *, by: User | None, now: datetime
) -> Replay:
    """`log` is a file, or an earlier replay whose log is played again."""
    from planner.tasks import play_replays  # The tasks import the services.

    if Replay.objects.filter(state=Replay.State.QUEUED).count() >= MAX_WAITING:
        raise Conflict(f"{MAX_WAITING} replays are waiting already, which is the limit.", code="limit")
    asked = Replay(question=asdict(question), asked_by=by, asked_at=now)
    if isinstance(log, Replay):
        asked.log_name, asked.log_digest = log.log_name, log.log_digest
    else:
        _keep(log, asked)
    with transaction.atomic():
        asked.save()
        changes.log(asked, "asked", by=by)
        nudge(play_replays)
    return asked


def replay_delete(asked: Replay, *, by: User | None) -> None:
    """One that is running stops."""
    changes.log(asked, "deleted", by=by)
    asked.delete()
    if not Replay.objects.filter(log_digest=asked.log_digest).exists():
        asked.log_path.unlink(missing_ok=True)


def play_next(clock: Callable[[], datetime]) -> bool:
    """False when none is waiting."""
    abandoned = Q(state=Replay.State.RUNNING, heartbeat_at__lt=clock() - LEASE)
    waiting = Replay.objects.filter(Q(state=Replay.State.QUEUED) | abandoned)
    if (asked := waiting.order_by("pk").first()) is None:
        return False
    row, shown_at = Replay.objects.filter(pk=asked.pk), 0.0

    def show_progress(share: float) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > 0.5:
            shown_at = time.monotonic()
            if not row.update(percent_done=int(share * 100)):
                raise _Deleted

    if waiting.filter(pk=asked.pk).update(
        state=Replay.State.RUNNING, heartbeat_at=clock(), attempts=F("attempts") + 1
    ):
        try:
            if asked.attempts >= MAX_ATTEMPTS:
                raise Unreadable(
                    f"The worker stopped {MAX_ATTEMPTS} times on it, and may be short of memory."
                )
            with kept_alive(row):
                log = read_log(asked.log_name, asked.log_path, Options())
                answer = replay(log, question_from(asked.question), clock(), show_progress)
        except OUTAGES:
            raise
        except Exception as error:
            if not isinstance(error, Unreadable | _Deleted):
                logger.exception("A replay failed")
            row.update(state=Replay.State.FAILED, error=str(error) or type(error).__name__)
        else:
            row.update(state=Replay.State.DONE, answer=answer, percent_done=100)
    return True


def _keep(file: "UploadedFile[Any]", asked: Replay) -> None:
    digest = hashlib.sha256()
    for chunk in file.chunks():
        digest.update(chunk)
    asked.log_name, asked.log_digest = (
        "".join(filter(str.isprintable, file.name or "log"))[-200:],
        digest.hexdigest(),
    )
    store(asked.log_path, file.chunks())
