"""Reads logs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from django.conf import settings
from django.shortcuts import get_object_or_404

from core.errors import Conflict
from core.models import Role, User
from core.text import count
from core.web.access import require
from planner.jobs.selectors import visible_jobs
from planner.logs.text import remark
from planner.models import Job, JobLog, Launch, LogChunk
from planner.states import Ending

CHUNKS_PER_READ = 32
CHARACTERS_ON_PAGE = 100_000
LAST_LINES, LAST_CHARACTERS = 10, 1000


@dataclass(frozen=True)
class LogRead:
    text: str
    offset: int  # where the next read begins
    is_complete: bool
    note: str
    exit_code: int | None
    start: int = 0


def job_with_log(user: User, pk: int) -> Job:
    """Raises unless the user may read this job's log."""
    require(user, Role.MEMBER)
    job = get_object_or_404(visible_jobs(user), pk=pk)
    if job.is_group:
        raise Conflict(f"{job} is a group of jobs, and each of them has its own log.", code="is_group")
    return job


def log_read(job: Job, offset: int) -> LogRead:
    """Reads from `offset` on, or the last `-offset` characters. The job must have been loaded before."""
    # In this order: whatever was written before the launch closed is then read.
    launch = job.launches.first()
    has_ended = not job.is_open and (launch is None or launch.closed_at is not None)
    exit_code = launch.exit_code if launch else None
    log = JobLog.objects.filter(job=job).first() if launch else None
    if log is None or log.is_expired or not log.length:
        return LogRead("", log.length if log else 0, has_ended, _why_none(job, launch, log), exit_code)
    start = min(offset, log.length) if offset >= 0 else max(0, log.length + offset)
    chunks = list(log.chunks.filter(end__gt=start).order_by("end")[:CHUNKS_PER_READ])
    end = chunks[-1].end if chunks else start
    return LogRead("".join(_texts(chunks, start)), end, has_ended and end >= log.length, "", exit_code, start)


def log_on_page(user: User, job: Job) -> LogRead | None:
    """The end of the log of a job that the user sees. None if its page shows no log."""
    if not job.command or job.is_group or not user.has_role(Role.MEMBER):
        return None
    read = log_read(job, -CHARACTERS_ON_PAGE)
    return replace(read, text=read.text.partition("\n")[2] or read.text) if read.start else read


def whole_log(job: Job) -> str:
    return "".join(_texts(list(LogChunk.objects.filter(log__job=job).order_by("end")), 0))


def last_lines(launch: Launch) -> str:
    """The end of this attempt's output, short enough for a message."""
    log = JobLog.objects.filter(job=launch.job_id, launch=launch).first()
    if log is None:
        return ""
    start = max(log.attempt_start, log.length - LAST_CHARACTERS)
    text = "".join(_texts(list(log.chunks.filter(end__gt=start).order_by("end")), start))
    return "\n".join(text.strip("\n").split("\n")[-LAST_LINES:])


def _texts(chunks: list[LogChunk], offset: int) -> Iterator[str]:
    """The chunks' text from `offset` on, with a remark where the middle has been cut."""
    is_line_open = False
    for chunk in chunks:
        if chunk.start > offset:
            cut = f"{count(chunk.start - offset, 'character')} were cut here, as the log is too long."
            attempt = f" What follows is from attempt {chunk.attempt}." if chunk.attempt > 1 else ""
            yield "\n" * is_line_open + remark(cut + attempt)
        yield chunk.text[max(0, offset - chunk.start) :]
        offset, is_line_open = chunk.end, not chunk.text.endswith("\n")


def _why_none(job: Job, launch: Launch | None, log: JobLog | None) -> str:
    if log and log.is_expired:
        return f"The log was deleted, as logs are kept for {count(settings.JOB_LOG_DAYS, 'day')}."
    if launch is None:
        if job.command and job.is_open and not job.has_started:
            return "The job has not started yet."
        return "There is no log, as gpuplan has not launched this job."
    if launch.closed_at is None:
        if launch.has_begun or launch.heard_at:
            return "No output has arrived yet."
        return f"The job is starting on {launch.backend}."
    note = log.note if log and log.launch_id == launch.pk else ""
    if not launch.has_begun:
        note = f"The program did not start. {note}".strip()
    cause = "" if launch.ending == Ending.COMPLETED else f" {launch.cause}."
    return (note or "No output has reached gpuplan.") + cause
