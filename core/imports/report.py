"""What a file would change, or did."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Any, Literal

from core.money import exact_text

Outcome = Literal["new", "changed", "unchanged"]
MOST_LISTED = 1000
# A report quotes the file, and PostgreSQL stores neither a null character nor half a surrogate pair.
UNSTORABLE = re.compile("[\0\ud800-\udfff]")


@dataclass
class Report:
    """It lists the first 1,000 records, errors and skipped rows, and counts all of them."""

    kind: str
    format: str = ""
    rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    summary: dict[str, Any] = field(default_factory=dict)
    records: list[dict[str, Any]] = field(default_factory=list)
    pools: list[dict[str, Any]] = field(default_factory=list)  # with their GPUs before and after
    errors: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    questions: dict[str, None] = field(default_factory=dict)  # the options that would settle some errors
    offered: dict[str, None] = field(default_factory=dict)  # those that would overrule what was concluded
    header: list[str] = field(default_factory=list)  # of a sheet in our own format, or in none that is known
    mapping: dict[str, str] = field(default_factory=dict)
    applied: bool = False
    changes_nothing: bool = False  # All of it is on record, so applying it stores nothing.
    links: dict[str, str] = field(default_factory=dict)  # pages that show what was imported, by address
    # Where a file replaces stored lines: those that differ. The preview then shows them, and not `records`.
    differences: list[dict[str, Any]] | None = None
    replaces: list[str] = field(default_factory=list)  # what is imported only once a preview has shown it

    def record(self, outcome: Outcome, row: int, **values: Any) -> None:
        self.counts[outcome] += 1
        if len(self.records) < MOST_LISTED:
            self.records.append({"row": row, "outcome": outcome, **values})

    def error(self, message: str, *, sheet: str = "", row: int | None = None, column: str = "") -> None:
        self.counts["errors"] += 1
        if len(self.errors) < MOST_LISTED:
            self.errors.append({"file": sheet, "row": row, "column": column, "message": message})

    def skip(self, reason: str, *, sheet: str, row: int) -> None:
        self.counts["skipped"] += 1
        if len(self.skipped) < MOST_LISTED:
            self.skipped.append({"file": sheet, "row": row, "reason": reason})

    def note(self, text: str) -> None:
        if len(self.notes) < 100:
            self.notes[text] = None

    def to_json(self) -> dict[str, Any]:
        summary = {name: self.counts[name] for name in ("new", "changed", "unchanged", "skipped", "errors")}
        report = {
            "kind": self.kind,
            "format": self.format,
            "applied": self.applied,
            "changes_nothing": self.changes_nothing,
            "rows": self.rows,
            **self.summary,
            "summary": summary | self.summary,
            "notes": list(self.notes),
            "links": self.links,
            "questions": list(self.questions),
            "offered": list(self.offered),
            "errors": sorted(self.errors, key=lambda error: (error["file"], error["row"] or 0)),
            "skipped": self.skipped,
            "header": self.header,
            "mapping": self.mapping,
            "pools": self.pools,
            "records": self.records,
            "differences": self.differences,
            "replaces": self.replaces,
        }
        return {name: storable(value) for name, value in report.items()}

    def restore(self, stored: dict[str, Any]) -> None:
        """Take up what `to_json` gave when the file had been read without an error, and not yet compared."""
        for name in ("format", "rows", "skipped", "header", "mapping"):
            setattr(self, name, stored[name])
        for name in ("notes", "questions", "offered"):
            setattr(self, name, dict.fromkeys(stored[name]))
        self.counts["skipped"] = stored["summary"]["skipped"]


def storable(value: Any) -> Any:
    if isinstance(value, str):
        return UNSTORABLE.sub("\ufffd", value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {storable(key): storable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [storable(each) for each in value]
    if isinstance(value, Decimal):
        return exact_text(value)
    return value.isoformat() if isinstance(value, date) else value
