"""What an app provides for a kind of file, and the steps that every file goes through."""

import csv
import hashlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import ClassVar, NoReturn
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db import transaction

from core.errors import Conflict
from core.imports.errors import Unreadable
from core.imports.formats import Format, Layout, count_known, find_layout, plain
from core.imports.report import Report
from core.imports.sheets import Sheet, sheets_of
from core.imports.tables import Options, Table
from core.imports.unpacking import UnpackedFile, Unpacker
from core.locks import lock_writes
from core.models import ChangeRecord, Installation, SavedMapping, User
from core.services import audit
from core.text import listing


@dataclass
class Importer(ABC):
    """One instance handles one file: `read` for each table, then `compare`, then perhaps `apply`."""

    kind: ClassVar[str]
    label: ClassVar[str]
    about: ClassVar[str]
    role: ClassVar[str]
    formats: ClassVar[Sequence[Format]]  # Our own sheet first.
    examples: ClassVar[Sequence[dict[str, object]]]  # Invented rows for the template.
    asks_for: ClassVar[Sequence[str]] = ()  # The options that apply to it.
    shown: ClassVar[Sequence[str]]  # The fields of a record that the preview shows.
    # False for long files of rows that nobody edits, which must not hold up planning and other writers.
    edits_records: ClassVar[bool] = True

    name: str
    options: Options
    by: User | None
    now: datetime
    report: Report
    path: Path
    upload_key: UUID | None  # if it is an upload, whose preview and import are two calls
    digest: str = field(init=False, default="")
    is_repeat: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.begin()

    def begin(self) -> None:  # noqa: B027 - optional
        """Set up what `read` gathers into."""

    def resume(self) -> bool:
        """Take up what the upload's preview has read, with its `digest`. False if it must be read."""
        return False

    def convert(self, part: UnpackedFile) -> Sheet | None:
        """A sheet from a file that is no table, such as a command's output."""
        return None

    @abstractmethod
    def read(self, table: Table) -> None:
        """Gather the rows. Runs outside any transaction."""

    def after_reading(self) -> None:  # noqa: B027 - optional
        """Runs once all tables are read, outside any transaction."""

    @abstractmethod
    def compare(self) -> None:
        """Put each record into the report as new, changed or unchanged. Writes nothing."""

    def before_applying(self) -> None:  # noqa: B027 - optional
        """Slow work that needs no lock, before the transaction."""

    @abstractmethod
    def apply(self) -> None:
        """Runs in the same transaction as `compare`, and only if there is no error."""

    def finish(self) -> None:  # noqa: B027 - optional
        """Runs last, outside any transaction, whether or not the file was applied."""

    @classmethod  # noqa: B027 - optional
    def discard(cls, upload_key: UUID) -> None:
        """Delete what was kept for `resume`."""

    @classmethod
    @abstractmethod
    def export(cls, user: User) -> Iterable[dict[str, object]]:
        """Rows of our own sheet, which import as unchanged."""


IMPORTERS: dict[str, type[Importer]] = {}


def register(*importers: type[Importer]) -> None:
    IMPORTERS.update({importer.kind: importer for importer in importers})


def import_file(
    kind: str,
    name: str,
    path: Path,
    options: Options,
    *,
    by: User | None,
    now: datetime,
    apply: bool,
    upload_key: UUID | None = None,
    approves: Callable[[Report], bool] = lambda report: True,
    on_progress: Callable[[float], None] = lambda share: None,
    on_applied: Callable[[Report], None] = lambda report: None,
) -> Report:
    """Preview a file, or apply all of it. With any error in the report, nothing has changed.

    Unless `approves` accepts what would change, the report is a preview.
    `on_applied` runs in the import's transaction, and cancels it by raising Conflict.
    """
    report = Report(kind)
    importer = IMPORTERS[kind](name, options, by, now, report, path, upload_key)
    try:
        if not importer.resume():
            with path.open("rb") as file:
                importer.digest = hashlib.file_digest(file, "sha256").hexdigest()
            _read(importer, on_progress)
            importer.after_reading()
        imports = ChangeRecord.objects.filter(action="imported", after__sha256=importer.digest)
        importer.is_repeat = imports.exists()
        if not apply or report.errors:
            _compare(importer)
            return report
        importer.before_applying()
        with transaction.atomic():
            # One import at a time, so that none is applied twice.
            Installation.objects.select_for_update().get()
            if importer.edits_records:
                lock_writes()
            _compare(importer)
            if is_approved := not report.errors and approves(report):
                importer.apply()
                _save_mapping_and_log(importer)
                on_applied(report)
        report.applied = is_approved
    except (Unreadable, Conflict) as error:
        report.error(str(error))
    except ValidationError as error:
        report.error(" ".join(error.messages))
    except UnicodeError:
        report.error(f"{name} is not in UTF-8, UTF-16 or Windows-1252 throughout. Save it as UTF-8.")
    except csv.Error as error:
        report.error(f"{name} cannot be read as CSV: {error}.")
    finally:
        importer.finish()
    return report


def _read(importer: Importer, on_progress: Callable[[float], None]) -> None:
    report, zone = importer.report, Installation.load().zone
    with tempfile.TemporaryDirectory(prefix="gpuplan-") as folder:
        found = []
        for part in Unpacker(Path(folder)).parts(importer.name, importer.path):
            converted = None if part.is_workbook or part.is_parquet else importer.convert(part)
            sheets = [converted] if converted else sheets_of(part, partial(count_known, importer.formats))
            found += [(sheet, layout) for sheet in sheets if (layout := _layout(sheet, importer))]
        if not found:
            raise Unreadable(f"{importer.name} is empty.")
        known = [(sheet, layout) for sheet, layout in found if layout.is_complete]
        for sheet, layout in found:
            if layout.is_complete:
                continue
            # A sheet that is nearly right is meant to be read. One of notes or a manifest is not.
            if not known or len(layout.positions) > 2:
                _refuse_incomplete(sheet, layout, importer)
            report.note(f"{sheet.name} is passed over: it is not a table of {importer.label.lower()}.")
        for index, (sheet, layout) in enumerate(known):
            report.format = report.format or layout.format.name
            if layout.format is importer.formats[0] and not layout.format.more_columns and not converted:
                _show_mapping(layout, report)
                if layout.unused:
                    report.note(f"These columns are not used: {', '.join(layout.unused[:20])}.")

            def advance(share: float, done: int = index) -> None:
                on_progress((done + min(1, share)) / len(known))

            importer.read(Table(sheet, layout, importer.options, zone, report, advance))
    if not report.rows:
        raise Unreadable(f"{importer.name} has a header and no rows.")


def _layout(sheet: Sheet, importer: Importer) -> Layout | None:
    """The sheet's layout, with the uploader's column mapping and the one that was saved last time."""
    options = importer.options
    layout = find_layout(sheet, importer.formats, options.mapping)
    if layout is None or layout.format is not importer.formats[0]:
        return layout
    names, keys = set(map(plain, layout.header)), {column.key for column in layout.format.columns}
    for key, name in options.mapping.items():
        if key not in keys:
            raise Unreadable(f"There is no column “{key}” to map. There are: {', '.join(sorted(keys))}.")
        if name and plain(name) not in names:
            importer.report.note(f"{sheet.name} has no column “{name}”.")
    where = {"provider": plain(options.provider)} if options.provider else {"header": _digest(layout.header)}
    earlier = SavedMapping.objects.filter(kind=importer.kind, **where).order_by("pk").last()
    if earlier and {plain(name) for name in earlier.mapping.values() if name} <= names:
        importer.report.note("The columns are mapped as they were last time.")
        importer.options = replace(options, mapping=earlier.mapping | dict(options.mapping))
        return find_layout(sheet, importer.formats, importer.options.mapping)
    return layout


def _refuse_incomplete(sheet: Sheet, layout: Layout, importer: Importer) -> NoReturn:
    for other in IMPORTERS.values():
        theirs = find_layout(sheet, other.formats, {}) if other.kind != importer.kind else None
        if not (theirs and theirs.is_complete):
            continue
        # Only when nearly all of it fits the other kind: a sheet may just need its columns mapped.
        if theirs.format is not other.formats[0] or len(theirs.unused) < 2 < len(theirs.positions):
            kind = f"{other.label.lower()} ({theirs.format.name})"
            raise Unreadable(f"{sheet.name} looks like {kind}. Import it as that kind.")
    _show_mapping(layout, importer.report)
    lacking = listing([f"“{column.key}”" for column in layout.format.lacks(layout.positions)])
    has = ", ".join(filter(None, layout.header))[:300]
    raise Unreadable(
        f"{sheet.name} has no column for {lacking}. Say which it is, or rename it. It has: {has}."
    )


def _show_mapping(layout: Layout, report: Report) -> None:
    if not report.header:
        report.header = layout.header
        report.mapping = {key: layout.header[index] for key, index in layout.positions.items()}


def _digest(header: Sequence[str]) -> str:
    return hashlib.sha256("|".join(sorted(filter(None, map(plain, header)))).encode()).hexdigest()


def _compare(importer: Importer) -> None:
    """An upload from which nothing was read is not ready to import. A command lists what it has skipped."""
    importer.compare()
    report = importer.report
    is_empty = not any(report.counts[each] for each in ("new", "changed", "unchanged"))
    if is_empty and not report.errors and (importer.upload_key or not report.skipped):
        reason = f" {report.skipped[0]['reason']}" if report.skipped else ""
        report.error(f"Nothing in {importer.name} can be imported.{reason}")


def _save_mapping_and_log(importer: Importer) -> None:
    report, options = importer.report, importer.options
    if options.mapping and report.header:
        where = {"kind": importer.kind, "provider": plain(options.provider), "header": _digest(report.header)}
        SavedMapping.objects.filter(**where).delete()
        SavedMapping.objects.create(**where, mapping=options.mapping)
    counts = {outcome: report.counts[outcome] for outcome in ("new", "changed")}
    if any(counts.values()) or not importer.is_repeat:
        after = {"sha256": importer.digest, **counts}
        audit.log_action("imported", importer.label.lower(), importer.name[:250], by=importer.by, after=after)
