"""Reads a job log: Slurm's `sacct`, or any sheet with submit times, run times and GPUs."""

import csv
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from core.imports.errors import Unreadable
from core.imports.formats import Column, Format, count_known, find_layout, plain
from core.imports.report import Report
from core.imports.sheets import sheets_of
from core.imports.tables import Options, Row, Table
from core.imports.unpacking import UnpackedFile, Unpacker
from core.slots import DAY, HOUR
from core.text import count, listing
from fleet.backends.slurm.sacct import sacct_sheet
from fleet.backends.slurm.values import gpus_in, seconds_in, time_limit
from planner.states import Kind

SUBMIT_HEADERS = ("submit time", "submission time", "submitted", "submitted at")
ARRIVAL_HEADERS = ("arrival", "arrival time", "creation time", "created")
SHEET = Format(
    "Job log",
    (
        Column("submit", names=SUBMIT_HEADERS + ARRIVAL_HEADERS, required=True, holds="time"),
        Column(
            "gpus", "", ("num GPU", "num GPUs", "GPU num", "GPU count", "num chips", "GPU"), True, "number"
        ),
        # The run time is a duration (by default in seconds), hours, or a start and an end.
        Column("duration", names=("duration s", "run time", "elapsed", "seconds"), holds="number"),
        Column("hours", holds="number"),
        Column("start", names=("start time", "started", "scheduled time"), holds="time"),
        Column("end", names=("end time", "ended", "finished", "deletion time"), holds="time"),
        Column("limit", names=("time limit", "walltime limit s", "estimate"), holds="number"),
        Column("team", names=("tenant", "account", "vc", "project", "namespace", "group")),
        Column("deadline", holds="time"),  # On the clock of the submit time.
        Column("kind"),
    ),
)
SACCT = Format(
    "Slurm sacct",
    (
        Column("job", names=("JobID", "JobIDRaw"), required=True),
        Column("submit", required=True, holds="time"),
        Column("resources", names=("AllocTRES", "AllocGRES"), required=True),
        Column("duration", names=("ElapsedRaw", "Elapsed")),
        Column("start", holds="time"),
        Column("end", holds="time"),
        Column("limit", names=("TimelimitRaw", "Timelimit")),
        Column("team", names=("Account",)),
    ),
)
FORMATS = (SHEET, SACCT)
KINDS = {
    plain(word): kind.value for kind in Kind if kind != Kind.INFERENCE for word in (kind.value, kind.label)
}
TICKS = {1: "seconds", 10**3: "milliseconds", 10**6: "microseconds", 10**9: "nanoseconds"}
LONGEST = 5 * 366 * DAY
SERIAL_DAYS = (36_526, 55_000)  # the years 2000 to 2050
MAX_ERRORS = 10
NO_VALUE = ("unknown", "none", "unlimited", "partitionlimit", "invalid")  # as Slurm writes it
NUMBER = re.compile(r"[\d ]+(?:[.,]\d+)?(?:[eE]\+?\d+)?|\d{1,3}(?:[.,]\d{3})+(?:[.,]\d+)?")


@dataclass(frozen=True, slots=True)
class LoggedJob:
    """Times are seconds since the midnight before the log's first job."""

    submit: float
    seconds: float
    gpus: int
    limit: float | None = None
    deadline: float | None = None
    team: str = ""
    kind: str = ""


@dataclass(frozen=True)
class Log:
    jobs: list[LoggedJob]
    notes: list[str]


def read_log(name: str, path: Path, options: Options) -> Log:
    """Read a log file. Raises Unreadable, which names the rows at fault."""
    reader = _Reader(Report("log"))
    try:
        with tempfile.TemporaryDirectory(prefix="gpuplan-") as folder:
            for table in _tables(Unpacker(Path(folder)).parts(name, path), options, reader.report):
                reader.read(table)
    except (UnicodeError, csv.Error) as error:
        raise Unreadable(f"{name} cannot be read as text: {error}.") from None
    if errors := reader.report.errors[:MAX_ERRORS]:
        lines = [f"Row {each['row']}, column {each['column']}: {each['message']}" for each in errors]
        if more := reader.report.counts["errors"] - len(lines):
            lines.append(f"And {count(more, 'more error')}.")
        raise Unreadable("\n".join([f"{name} cannot be read.", *lines]))
    if not reader.jobs:
        raise Unreadable(f"{name} has no job that ran on GPUs.")
    return reader.log()


def _tables(parts: Iterator[UnpackedFile], options: Options, report: Report) -> Iterator[Table]:
    lacking = None
    for part in parts:
        output = sacct_sheet(part)
        for sheet in [output] if output else sheets_of(part, partial(count_known, FORMATS)):
            if (layout := find_layout(sheet, FORMATS, options.mapping)) is None:
                continue
            missing = [f"“{column.key}”" for column in layout.format.lacks(layout.positions)]
            present = set(layout.positions)
            if not (present & {"duration", "hours"} or present >= {"start", "end"}):
                missing.append("“duration”")
            if missing:
                has = ", ".join(filter(None, layout.header))[:300]
                lacking = f"{sheet.name} has no column for {listing(missing)}. It has: {has}."
            else:
                # Only the times of day matter, so a clock without a zone is left as it is.
                yield Table(sheet, layout, options, UTC, report, lambda share: None)
    if lacking and not report.rows:
        raise Unreadable(lacking)


class _Reader:
    def __init__(self, report: Report) -> None:
        self.report, self.left_out = report, Counter[str]()
        self.jobs: list[LoggedJob] = []
        self.are_spans: list[bool] = []  # for each job, whether its run time is in ticks of the log's clock

    def read(self, table: Table) -> None:
        is_sacct = table.layout.format is SACCT
        for row in table:
            if is_sacct and len(row.cells) < table.width - 1:
                row.error("", "It has fewer cells than the header. Is the file cut off?")
                continue
            if is_sacct and "." in row.text("job", limit=10_000):
                continue  # A step repeats its job's GPUs.
            gpus = gpus_in(row.text("resources", limit=10_000))[0] if is_sacct else _gpus(row)
            submit, seconds = _moment(row, "submit", required=True), _length(row, "duration", "second")
            seconds = _length(row, "hours", "hour") if seconds is None else seconds
            if is_span := seconds is None:
                start, end = _moment(row, "start"), _moment(row, "end")
                seconds = None if start is None or end is None else end - start
            if not 0 <= (gpus or 0) <= 10**6:
                row.error("gpus", "It must be from 0 to 1,000,000.")
            if (seconds or 0) < -HOUR * is_span:  # An hour can come from clocks going back.
                row.error("end" if is_span else "duration", "The job ends before it starts.")
            if row.failed or submit is None:
                continue
            if not (gpus and seconds and seconds > 0):
                self.left_out["without GPUs" if (seconds or 0) > 0 else "without a run time"] += 1
                continue
            limit = time_limit(_length(row, "limit", "minute" if is_sacct else "second"))
            self.are_spans.append(is_span)
            deadline, team, kind = _moment(row, "deadline"), row.text("team"), row.choice("kind", KINDS)
            self.jobs.append(LoggedJob(submit, seconds, gpus, limit, deadline, team, kind))

    def log(self) -> Log:
        notes = [f"Left out: {count(number, 'job')} {reason}." for reason, number in self.left_out.items()]
        first, last = (pick(job.submit for job in self.jobs) for pick in (min, max))
        has_fractions = any(job.submit % 1 for job in self.jobs)
        is_serial = has_fractions and SERIAL_DAYS[0] < first <= last < SERIAL_DAYS[1]
        if (ticks := 1 / DAY if is_serial else _ticks_per_second(first, last)) != 1:
            unit = "days, as spreadsheets do" if is_serial else TICKS[int(ticks)]
            notes.append(f"The log's clock is taken to count {unit}.")
        origin = first / ticks // DAY * DAY
        jobs = [
            replace(
                job,
                submit=round(job.submit / ticks - origin, 3),
                seconds=job.seconds / ticks if is_span else job.seconds,
                deadline=job.deadline and _due(job.deadline, is_serial=is_serial) / ticks - origin,
            )
            for job, is_span in zip(self.jobs, self.are_spans, strict=True)
        ]
        if 2 * sum(job.limit == job.seconds for job in jobs) > len(jobs):
            notes.append("The log's time limits only repeat the run times, so they are not used.")
            jobs = [replace(job, limit=None) for job in jobs]
        return Log(sorted(jobs, key=lambda job: job.submit), notes)


def _due(deadline: float, *, is_serial: bool) -> float:
    """A spreadsheet's whole number of days is a date, which means the end of that day."""
    return deadline + 1 if is_serial and deadline % 1 == 0 else deadline


def _ticks_per_second(first: float, last: float) -> int:
    """The clock's unit: one that fits times since 1970, else one that makes the log about a month."""
    since_1970 = (ticks for ticks in TICKS if 10**9 < first / ticks <= last / ticks < 3 * 10**9)
    if ticks := next(since_1970, None):
        return ticks
    if last - first < LONGEST:
        return 1
    return min(TICKS, key=lambda ticks: abs(math.log((last - first) / ticks / (30 * DAY))))


def _gpus(row: Row) -> int | None:
    """A fraction of one GPU counts as a whole one."""
    cell = row.raw("gpus")
    return 1 if re.fullmatch(r"0[.,]\d*[1-9]\d*", str(cell)) else row.whole("gpus")


def _is_unknown(cell: Any) -> bool:
    return isinstance(cell, str) and plain(cell) in NO_VALUE


def _moment(row: Row, key: str, *, required: bool = False) -> float | None:
    cell = row.raw(key)
    if _is_unknown(cell) and not required:
        return None
    if isinstance(cell, Decimal | int) or (isinstance(cell, str) and NUMBER.fullmatch(cell)):
        number = row.number_in(key)
        return None if number is None else float(number)
    when: datetime | None = row.time(key, required=required, is_end=key in ("end", "deadline"))
    return when.timestamp() if when else None


def _length(row: Row, key: str, unit: str) -> float | None:
    """A duration in seconds. `unit` is that of a bare number."""
    cell = row.raw(key)
    if cell is None or _is_unknown(cell):
        return None
    is_slurms = isinstance(cell, str) and (row.table.layout.format is SACCT or "-" in cell)
    if is_slurms and (seconds := seconds_in(cell)) is not None:
        return seconds
    number = row.number_in(key, unit)
    seconds_each = timedelta(**{f"{unit}s": 1}).total_seconds()
    if number is not None and abs(float(number)) * seconds_each > LONGEST:
        row.error(key, "It is over five years.")
    return None if number is None else float(number) * seconds_each
