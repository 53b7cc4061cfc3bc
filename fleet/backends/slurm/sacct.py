"""Reads a file of `sacct --parsable2`. sacct quotes nothing, so free text can hold bars and line breaks."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from core.imports.sheets import NumberedRows, Sheet
from core.imports.unpacking import UnpackedFile

FREE_TEXT = {
    *("jobname", "comment", "admincomment", "systemcomment", "workdir", "submitline", "constraints"),
    *("container", "extra", "stdin", "stdout", "stderr", "wckey", "licenses", "mcslabel"),
}
# What the other fields look like tells where the free text around them ends.
SHAPES = {
    "jobid": r"\d[\w\[\]+,%:.-]*",
    "jobidraw": r"(\d[\w+.]*)?",
    "submit start end eligible": r"\d{9,}|\d[\d./-]+[T ]\d\d:\d\d\S*|Unknown|None",
    "state": r"[A-Z_]{4,}\+?( by \d+)?",
    "alloctres reqtres": r"([^=,\s]+=[^,\s]*,?)*",
    "elapsed timelimit cputime": r"[\d:.-]*|UNLIMITED|Partition_Limit|INVALID",
    "elapsedraw timelimitraw cputimeraw": r"\d*|UNLIMITED|Partition_Limit|INVALID",
    "nnodes ncpus alloccpus allocnodes reqcpus priority uid gid": r"[\d.]*[KMG]?",
    "exitcode derivedexitcode": r"(\d+:\d+)?",
    "user group partition nodelist qos cluster": r"\S*|None assigned",
}
PATTERNS = {name: re.compile(shape) for names, shape in SHAPES.items() for name in names.split()}
ONE_LINE = re.compile(".*")
# The fields that the monitoring tool Sonar asks sacct for, without a header.
SONAR = {0: "JobID", 3: "Account", 12: "ElapsedRaw", 22: "Submit", 25: "TimelimitRaw", 29: "AllocTRES"}
SONAR |= {31: "JobName"}
SONAR_WIDTH = 32
MOST_LINES = 1000  # of one row


def sacct_sheet(part: UnpackedFile) -> Sheet | None:
    """The file as sacct's output, if it is that."""
    if part.is_workbook or part.is_parquet:
        return None
    lines = _lines(part)
    top, line = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    first = [name.strip() for name in line.lstrip("\ufeff").split("|")]
    is_sonar = len(first) == SONAR_WIDTH and first[0][:1].isdecimal()
    if not (is_sonar or (first[1:] and {"alloctres", "allocgres"} & set(map(str.lower, first)))):
        return None
    header = [SONAR.get(index, f"field {index}") for index in range(SONAR_WIDTH)] if is_sonar else first

    # --parsable ends each row with a bar.
    if has_last_bar := header[-1] == "" and header[-2].lower() in FREE_TEXT:
        header.pop()

    def rows() -> NumberedRows:
        yield (0 if is_sonar else top), header
        # Files that were joined repeat the header.
        body = (each for each in _lines(part) if is_sonar or (each[0] > top and each[1] != line))
        for number, cells in _Rows(header).read(body):
            if has_last_bar:
                cells[-1] = cells[-1].removesuffix("|")
            yield number, cells

    return Sheet(part.name, rows, num_rows=part.path.stat().st_size // max(1, 2 * len(line)))


def _lines(part: UnpackedFile) -> Iterator[tuple[int, str]]:
    # sacct passes on whatever bytes a job's name has.
    with part.path.open(encoding=part.encoding, errors="replace") as file:
        for number, line in enumerate(file, start=1):
            yield number, line.rstrip("\n")


class _Rows:
    def __init__(self, header: Sequence[str]) -> None:
        self.width = len(header)
        names = [name.lower() for name in header]
        shapes = (None if name in FREE_TEXT else PATTERNS.get(name, ONE_LINE) for name in names)
        # Runs of free text, as their number of fields, alternate with runs of patterns.
        self.runs: list[int | list[re.Pattern[str]]] = [
            len(list(run)) if is_free else list(filter(None, run))
            for is_free, run in groupby(shapes, key=lambda shape: shape is None)
        ]
        self.lead = self.runs[0] if isinstance(self.runs[0], list) else []
        self.ends_freely = isinstance(self.runs[-1], int)

    def read(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
        """A row is held back until the next begins, since its last field may go on."""
        held: tuple[int, list[str]] | None = None
        loose: list[tuple[int, str]] = []  # the lines since then
        starts: list[int] = []  # those of them with which a row may begin
        for number, line in lines:
            if starts and self._is_full_row(line) and self._is_full_row(loose[starts[-1]][1]):
                starts = [len(loose)]  # A faulty row before it must not swallow it.
            elif self._may_begin(line) if self.lead else (not loose or self.ends_freely):
                starts.append(len(loose))
            loose.append((number, line))
            for start in reversed(starts[-3:]):
                if cells := self._aligned("\n".join(text for _, text in loose[start:]).split("|")):
                    yield from self._settled(held, loose[:start])
                    held, loose, starts = (loose[start][0], cells), [], []
                    break
            else:
                is_faulty = len(loose) > 1 and all(self._is_row(text) for _, text in loose[-2:])
                if is_faulty or len(loose) > MOST_LINES:
                    yield from self._settled(held, loose)
                    held, loose, starts = None, [], []
        yield from self._settled(held, loose)

    def _settled(
        self, held: tuple[int, list[str]] | None, loose: Sequence[tuple[int, str]]
    ) -> Iterator[tuple[int, list[str]]]:
        """The held row with the rest of its last field, then the lines that are rows with a fault."""
        rest = 0
        while held and self.ends_freely and rest < len(loose) and not self._is_row(loose[rest][1]):
            held[1][-1] += "\n" + loose[rest][1]
            rest += 1
        if held:
            yield held
        for number, line in loose[rest:]:
            yield number, line.split("|")

    def _may_begin(self, line: str) -> bool:
        cells = line.split("|", len(self.lead))
        return len(cells) >= len(self.lead) and _fit(self.lead, cells, 0)

    def _is_full_row(self, line: str) -> bool:
        return bool(self.lead) and line.count("|") >= self.width - 1 and self._is_row(line)

    def _is_row(self, line: str) -> bool:
        """Whether a line that makes no row is rather a faulty one than free text."""
        bars = line.count("|")
        return (bars == self.width - 1 and not self.ends_freely) or (
            bars > 2 and bool(self.lead) and _fit(self.lead[:1], line.split("|"), 0)
        )

    def _aligned(self, pieces: list[str]) -> list[str] | None:
        """One cell for each field, or None. Each run of patterns takes the first place at which it fits."""
        if (spare := len(pieces) - self.width) < 0:
            return None
        cells: list[str] = []
        at = free = 0
        for run in self.runs:
            if isinstance(run, int):
                free = run
                continue
            extras = range(spare if run is self.runs[-1] else 0, spare + 1) if free else range(1)
            if not (fitting := [each for each in extras if _fit(run, pieces, at + free + each)]):
                return None
            # Two bars in free text look like an empty field.
            extra = next(
                (each for each in fitting if any(pieces[at + free + each :][: len(run)])), fitting[0]
            )
            end = at + free + extra
            cells += _free_cells(pieces[at:end], free) + pieces[end : end + len(run)]
            at, free, spare = end + len(run), 0, spare - extra
        return cells + _free_cells(pieces[at:], free) if free or not spare else None


def _fit(patterns: Sequence[re.Pattern[str]], pieces: Sequence[str], at: int) -> bool:
    return all(map(re.Pattern.fullmatch, patterns, pieces[at : at + len(patterns)]))


def _free_cells(pieces: list[str], fields: int) -> list[str]:
    """Nothing tells neighbouring fields of free text apart, so the last gets the bars that are left."""
    return [*pieces[: fields - 1], "|".join(pieces[fields - 1 :])] if fields else []
