"""Rows of cells from CSV, XLSX and JSON. What the rows mean is decided later."""

import csv
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, time
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import Any, Self, TextIO
from xml.parsers import expat

import openpyxl
from django.conf import settings
from openpyxl.styles.numbers import STRIP_RE
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import SHEET_MAIN_NS

from core.imports import parquet
from core.imports.documents import is_json, read_json
from core.imports.errors import Unreadable
from core.imports.unpacking import MB, UnpackedFile, too_large, too_many_rows

Cells = Sequence[Any]
NumberedRows = Iterator[tuple[int, Cells]]
HEADER_SEARCH_ROWS = 60
DELIMITERS = ",;\t|"
csv.field_size_limit(16 * MB)  # The limit on a row is checked here, with a better message.


@dataclass
class Sheet:
    """`rows` can be called repeatedly. `num_rows` is an estimate for the progress bar, or 0 if unknown."""

    name: str
    rows: Callable[[], NumberedRows]
    dot_is_decimal: bool = True
    num_rows: int = 0

    @classmethod
    def of_records(
        cls, name: str, records: Sequence[dict[str, Any]], numbers: Iterable[int] | None = None
    ) -> Self:
        header = list(dict.fromkeys(key for record in records for key in record))
        row_numbers = list(numbers or range(1, len(records) + 1))

        def rows() -> NumberedRows:
            yield 0, header
            for number, record in zip(row_numbers, records, strict=True):
                yield number, [record.get(key) for key in header]

        return cls(name, rows, num_rows=max(row_numbers, default=0))


def sheets_of(part: UnpackedFile, known_headers: Callable[[Cells], int]) -> list[Sheet]:
    """The file's tables. `known_headers` counts the cells of a row that name a column."""
    if part.is_workbook:
        return list(_worksheets(part))
    if part.is_parquet:
        return [Sheet(part.name, partial(parquet.read_rows, part), num_rows=parquet.count_rows(part))]
    if is_json(part):
        return [_from_json(part, known_headers)]
    if part.head.startswith("<"):
        raise Unreadable(f"{part.name} is a web page or XML, not a table. Use CSV, TSV, XLSX or JSON.")
    declared = re.match(r'"?sep=(.)"?\s', part.head, re.IGNORECASE)
    delimiter = declared[1] if declared else max(DELIMITERS, key=lambda mark: _fit(part, mark, known_headers))
    sample = part.head.encode(part.encoding)
    num_rows = len(part.head.splitlines()) * part.path.stat().st_size // max(1, len(sample))
    return [Sheet(part.name, partial(_delimited_rows, part, delimiter), delimiter == ",", num_rows)]


def _fit(part: UnpackedFile, delimiter: str, known_headers: Callable[[Cells], int]) -> tuple[int, int]:
    """How well a delimiter fits: the headers that it reveals, then the rows that it gives one width."""
    lines = [line for line in part.head.splitlines() if line.strip()][:HEADER_SEARCH_ROWS]
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(map(known_headers, rows), default=0), max(widths.values(), default=0)


def _delimited_rows(part: UnpackedFile, delimiter: str) -> NumberedRows:
    limit, last_line, num_lines = settings.MAX_ROW_BYTES, "", 0

    def lines(file: TextIO) -> Iterator[str]:
        nonlocal last_line, num_lines
        while line := file.readline(limit + 1):
            if len(line) > limit:
                raise too_large(f"A row of {part.name}", limit, "for one row")
            last_line = line
            num_lines += 1
            yield "" if line.startswith("```") else line.strip("\ufeff\x1a\0")

    with part.open_text() as file:
        number, widths = 1, Counter[int]()
        for cells in _split(lines(file), delimiter):
            has_line_breaks = num_lines > number
            if has_line_breaks and sum(map(len, cells)) > limit:
                raise too_large(f"Row {number} of {part.name}", limit, "for one row")
            if has_line_breaks and _holds_further_rows(cells, delimiter, widths):
                raise Unreadable(f"In row {number} of {part.name} a quotation mark is never closed.")
            # Its last number could be missing digits.
            if not last_line.endswith(("\n", "\r")) and _ends_early(cells, widths):
                raise Unreadable(f"{part.name} seems to be cut off: its last row, {number}, ends early.")
            widths[len(cells)] += any(cells)
            yield number, cells
            number = num_lines + 1


def _split(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    """As `csv.reader` does. A line without quotes or padding is split directly, in a third of the time."""
    held: list[str] = []
    feed = iter(lambda: held.pop() if held else next(lines, None), None)
    reader = csv.reader(feed, delimiter=delimiter, skipinitialspace=True)
    padding = f"{delimiter} "
    for line in lines:
        if '"' in line or padding in line or line[:1] in " \r\n":
            held.append(line)
            yield next(reader)
        else:
            yield line.rstrip("\r\n").split(delimiter)


def _holds_further_rows(cells: Cells, delimiter: str, widths: Counter[int]) -> bool:
    width = widths.most_common(1)[0][0] if widths else 0
    later_lines = (line for cell in cells for line in cell.splitlines()[1:])
    return width > 2 and any(line.count(delimiter) >= width - 1 for line in later_lines)


def _ends_early(cells: Cells, widths: Counter[int]) -> bool:
    usual = {width for width, times in widths.items() if times and width > 1}
    return len(usual) == 1 and widths.total() > 2 and 2 < len(cells) < min(usual) and bool(cells[1])


def _worksheets(part: UnpackedFile) -> Iterator[Sheet]:
    with _opened_workbook(part) as book:
        pages = [page for page in book.worksheets if page.sheet_state == "visible"]
        for page in pages:
            name = f"{part.name}, {page.title}" if len(pages) > 1 else part.name
            rows = partial(_worksheet_rows, part, page.title, _merged_by_first_row(page))
            yield Sheet(name, rows, dot_is_decimal=False, num_rows=page.max_row or 0)


@contextmanager
def _opened_workbook(part: UnpackedFile) -> Iterator[Any]:
    try:
        with part.path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            yield book
    except Exception as error:  # openpyxl raises whatever its parsers do.
        raise Unreadable(f"{part.name} cannot be read as a workbook: {str(error)[:100]}") from None


def _worksheet_rows(part: UnpackedFile, title: str, merged: dict[int, list[CellRange]]) -> NumberedRows:
    """A merged cell's value is repeated in each of its rows."""
    with _opened_workbook(part) as book:
        book[title].reset_dimensions()  # Some programs state them wrongly.
        above: dict[int, tuple[int, Any]] = {}
        for number, cells in enumerate(book[title].iter_rows(), start=1):
            values = dict(enumerate(map(_cell_value, cells)))
            for span in merged.get(number, ()):
                above[span.min_col - 1] = (span.max_row, values.get(span.min_col - 1))
            values |= {column: value for column, (last_row, value) in above.items() if number <= last_row}
            yield number, [values.get(column) for column in range(max(values, default=-1) + 1)]


def _merged_by_first_row(page: Any) -> dict[int, list[CellRange]]:
    """Read from the XML, since openpyxl reports merged cells only if it holds the whole sheet in memory."""
    ranges = defaultdict(list)
    merge_tag = f"{SHEET_MAIN_NS} mergeCell"

    def on_element(tag: str, attributes: dict[str, str]) -> None:
        if tag == merge_tag:
            span = CellRange(attributes["ref"])
            ranges[span.min_row].append(span)

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = on_element
    with page._get_source() as xml:
        parser.ParseFile(xml)
    return ranges


def _cell_value(cell: Any) -> Any:
    if isinstance(cell.value, datetime) and cell.value.time() == time():
        # Only its format tells a date from the midnight with which it begins.
        shows_hours = "h" in STRIP_RE.sub("", cell.number_format).lower()
        return cell.value if shows_hours else cell.value.date()
    if isinstance(cell.value, bool) or not isinstance(cell.value, int | float):
        return cell.value
    number = Decimal(f"{cell.value:.15g}")  # What Excel shows, without binary rounding errors.
    if "%" in cell.number_format:
        return f"{number * 100:e} %"
    currency = re.search(r"[€£¥₹]|\$(?![^\[]*\])|(?<=\[\$)\$|\b(?:EUR|USD|GBP|CHF)\b", cell.number_format)
    return f"{number:e} {currency[0]}" if currency else number


def _from_json(part: UnpackedFile, known_headers: Callable[[Cells], int]) -> Sheet:
    documents = read_json(part)
    table = documents[0] if len(documents) == 1 else None
    if table and isinstance(table, list) and isinstance(table[0], list):
        rows = [row if isinstance(row, list) else [row] for row in table]
        return Sheet(part.name, lambda: enumerate(rows, start=1))
    records = [record for document in documents for record in _records(document, known_headers)]
    if len(records) > settings.MAX_FILE_ROWS:
        raise too_many_rows(part.name)
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict):
            raise Unreadable(f"Entry {number} of {part.name} is not an object.")
    if len(set(islice((key for record in records for key in record), 100_000))) > 2000:
        raise Unreadable(f"{part.name} has more than 2,000 different field names, so it is not a table.")
    return Sheet.of_records(part.name, records)


def _records(document: Any, known_headers: Callable[[Cells], int]) -> list[Any]:
    """The list of objects in a reply whose names are best known, or the document as one record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists, objects = [[document]], [document]
    while objects:
        values = [value for each in objects for value in each.values()]
        lists += [each for each in values if isinstance(each, list) and each and isinstance(each[0], dict)]
        objects = [value for value in values if isinstance(value, dict)]
    scores = [known_headers(list(rows[0])) for rows in lists]
    best = [rows for rows, score in zip(lists, scores, strict=True) if score == max(scores)]
    if len(best) > 1 and max(scores) > 1:
        raise Unreadable(
            "The JSON has several lists of such rows. Put them into one, with all that differs as fields."
        )
    return max(reversed(best), key=len)
