"""Writes logs. A write locks only its own job's log."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta

from django.db import transaction

from core.prepared import prepared
from core.text import count
from fleet.backends.runner.receipts import LogPart
from fleet.backends.runner.runner import HEAD_PIECES, PIECE, TAIL_PIECES
from planner.logs.text import plain_text, redraws_line, remark
from planner.models import JobLog, Launch, LogChunk

# Characters that are kept of a log's beginning and of its end, rounded up to whole chunks.
HEAD, TAIL = HEAD_PIECES * PIECE, TAIL_PIECES * PIECE
# A smaller chunk takes the next text in, so that the number of rows is capped too.
FULL_CHUNK = 8192
LINE_START = re.compile(r"(?<=\n)(?!\Z)")


def log_receive(launch: Launch, part: LogPart, *, now: datetime) -> None:
    """Appends what is new in a runner's output. A part may come twice, or overlap with another."""
    with _log_for(launch, now) as log:
        session, received = log.position(part.rank)
        if log.launch_id != launch.pk or part.session < session:
            return
        if session and part.session > session:
            received = 0
            _add_remark(log, launch, f"{_machine(launch, part.rank)} restarted.")
        for offset, output in part.pieces:
            if offset > received:
                lost = count(offset - received, "character")
                _add_remark(log, launch, f"{_machine(launch, part.rank)} printed {lost} that were not kept.")
            _add_output(log, launch, part.rank, output[max(0, received - offset) :])
            received = max(received, offset + len(output))
        log.received[str(part.rank)] = [part.session, received]


def log_hold_backend_output(launch: Launch, outputs: Mapping[int, str], note: str, *, now: datetime) -> None:
    """Keeps the back end's own log, which the release deletes, in case the runners send nothing."""
    with _log_for(launch, now) as log:
        if log.launch_id == launch.pk and log.backend_output is None:
            log.backend_output = {str(rank): plain_text(output) for rank, output in outputs.items()}
            log.note = note[:500]


def log_close_attempt(
    launch: Launch, *, unfinished: Sequence[int], outputs: Mapping[int, str], note: str, now: datetime
) -> None:
    """Adds the back end's `outputs`, and says which machines' logs lack their end, or why there is none."""
    with _log_for(launch, now) as log:
        if log.launch_id != launch.pk or log.is_attempt_closed:
            return
        for rank in unfinished:
            if str(rank) in log.received:
                _add_remark(log, launch, f"{_machine(launch, rank)} may have printed more than arrived here.")
            elif outputs.get(rank, "").strip():
                source = f"This is the end of the log on {launch.backend}:"
                _add_remark(log, launch, f"{_machine(launch, rank)} sent no output. {source}")
                _add_output(log, launch, rank, outputs[rank])
        log.is_attempt_closed, log.backend_output, log.note = True, {}, note[:500]


def logs_expire(*, days: int, now: datetime) -> None:
    """Deletes the text of the logs of jobs that ended more than `days` ago. 0 keeps all."""
    if not days:
        return
    before = now - timedelta(days=days)
    old = JobLog.objects.filter(is_expired=False, written_at__lt=before, job__closed_at__lt=before)
    for pk in list(old.values_list("pk", flat=True)):
        with transaction.atomic():
            JobLog.objects.filter(pk=pk).update(is_expired=True)
            LogChunk.objects.filter(log=pk).delete()


@contextmanager
def _log_for(launch: Launch, now: datetime) -> Iterator[JobLog]:
    """The job's log, locked, and moved on to this launch unless a later one has it."""
    with transaction.atomic():
        log, is_new = JobLog.objects.select_for_update().get_or_create(
            job_id=launch.job_id, defaults={"launch": launch, "written_at": now}
        )
        if is_new or log.launch_id < launch.pk:
            earlier = prepared(Launch).filter(job=launch.job_id, pk__lt=launch.pk).exclude(held_at=None)
            log.launch, log.attempt, log.attempt_start = launch, earlier.count() + 1, log.length
            log.received, log.backend_output, log.note = {}, None, ""
            log.is_attempt_closed = log.is_expired = False
        yield log
        log.written_at = now
        log.save()


def _machine(launch: Launch, rank: int) -> str:
    return f"Machine {rank}" if launch.order.runners > 1 else "The program"


def _add_output(log: JobLog, launch: Launch, rank: int, output: str) -> None:
    if not (text := plain_text(output)):
        return
    _head_attempt(log, launch)
    label = f"[{rank}] " if launch.order.runners > 1 else ""
    continues = log.open_rank == rank and not redraws_line(output)
    start = "" if continues else label if log.open_rank is None else f"\n{label}"
    _append(log, start + LINE_START.sub(label, text))
    log.open_rank = None if text.endswith("\n") else rank


def _add_remark(log: JobLog, launch: Launch, sentence: str) -> None:
    _head_attempt(log, launch)
    _append_line(log, remark(sentence))


def _head_attempt(log: JobLog, launch: Launch) -> None:
    """Puts a heading before the first text of each attempt but the first."""
    if log.length > log.attempt_start or log.attempt == 1:
        return
    before = Launch.objects.filter(job=launch.job_id, pk__lt=launch.pk).exclude(held_at=None)[0]
    _append_line(log, remark(f"Attempt {log.attempt - 1} ended. {before.cause}."))
    _append_line(log, remark(f"Attempt {log.attempt} starts on {launch.backend}."))


def _append_line(log: JobLog, line: str) -> None:
    _append(log, line if log.open_rank is None else f"\n{line}")
    log.open_rank = None


def _append(log: JobLog, text: str) -> None:
    last = log.chunks.filter(end=log.length, attempt=log.attempt, start__gt=log.length - FULL_CHUNK).first()
    chunk = last or LogChunk(log=log, attempt=log.attempt, start=log.length)
    log.length += len(text)
    chunk.text, chunk.end = chunk.text + text, log.length
    chunk.save()
    if log.length > HEAD + TAIL:
        log.chunks.filter(start__gte=HEAD, end__gt=HEAD, end__lte=log.length - TAIL).delete()
