"""Tables to download. Text in them never becomes a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import openpyxl
from django.http import HttpResponse
from django.utils import timezone
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, Cell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter

from core.report_sections import Section

Rows = Iterable[Sequence[object]]
XLSX_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
# With any apostrophes before it, so that reading the file back can take off exactly one.
LIKE_A_FORMULA = re.compile(r"'*\s*[=+\-@]|[\t\r]")
EXCEL_DIGITS = 15
NOT_IN_SHEET_NAMES = re.compile(r"[\\/?*\[\]:'\x00-\x1f]")
LONGEST_SHEET_NAME = 31
WIDEST_COLUMN = 80
NUMBER_FORMATS = {"money": "#,##0.00", "rate": "#,##0.0000"}
BOLD = Font(bold=True)


def csv_response(filename: str, header: Sequence[str], rows: Rows) -> HttpResponse:
    response = _download(filename, "text/csv; charset=utf-8")
    response.write("\ufeff")  # Without it Excel reads UTF-8 as the local code page.
    writer = csv.writer(response)
    writer.writerow(header)
    writer.writerows([_for_csv(cell) for cell in row] for row in rows)
    return response


def xlsx_response(filename: str, header: Sequence[str], rows: Rows) -> HttpResponse:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("gpuplan")
    sheet.freeze_panes = "A2"
    for row in (header, *rows):
        sheet.append([_xlsx_cell(sheet, cell) for cell in row])
    response = _download(filename, XLSX_TYPE)
    book.save(response)
    return response


RESPONSES = {"csv": csv_response, "xlsx": xlsx_response}


def sections_xlsx(filename: str, sections: Sequence[Section]) -> HttpResponse:
    """A workbook with a sheet for each section: its headings, rows and totals. `filename` ends in .xlsx."""
    book = openpyxl.Workbook(write_only=True)
    for section in sections:
        _write_section(book.create_sheet(_sheet_name(section.title, book.sheetnames)), section)
    response = _download(filename, XLSX_TYPE)
    book.save(response)
    return response


def _write_section(sheet: Any, section: Section) -> None:
    headings = {column.key: column.label for column in section.columns}
    formats = {column.key: NUMBER_FORMATS.get(column.kind) for column in section.columns}
    if any(formats.values()):
        headings["currency"] = "Currency"
    rows, totals = list(section.records()), list(section.records(section.totals))
    sheet.freeze_panes = "A2"
    for number, key in enumerate(headings, 1):
        longest = max(len(str(row[key] or "")) for row in (headings, *rows, *totals))
        sheet.column_dimensions[get_column_letter(number)].width = min(longest + 4, WIDEST_COLUMN)
    for part, is_bold in (([headings], True), (rows, False), (totals, True)):
        for row in part:
            cells = {key: _xlsx_cell(sheet, row[key]) for key in headings}
            for key, cell in cells.items():
                cell.number_format = formats.get(key) or "General"
                if is_bold:
                    cell.font = BOLD
            sheet.append(list(cells.values()))


def _sheet_name(title: str, taken: Sequence[str]) -> str:
    """Excel limits a name's length and characters, and ignores case when it compares names."""
    wanted = " ".join(NOT_IN_SHEET_NAMES.sub(" ", title).split()) or "Sheet"
    name, copy = wanted[:LONGEST_SHEET_NAME].rstrip(), 1
    while name.lower() in map(str.lower, taken):
        copy += 1
        name = f"{wanted[: LONGEST_SHEET_NAME - len(str(copy)) - 1].rstrip()} {copy}"
    return name


def _xlsx_cell(sheet: Any, value: object) -> Cell:
    cell = WriteOnlyCell(sheet, _for_xlsx(value))  # type: ignore[arg-type]
    if isinstance(cell.value, str):
        cell.data_type = "s"
    return cell


def _download(filename: str, content_type: str) -> HttpResponse:
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return HttpResponse(content_type=content_type, headers=headers)


def _for_csv(cell: object) -> object:
    cell = _written(cell)
    if isinstance(cell, Decimal):
        return f"{cell:f}"
    return f"'{cell}" if isinstance(cell, str) and LIKE_A_FORMULA.match(cell) else cell


def _for_xlsx(cell: object) -> object:
    cell = _written(cell)
    if isinstance(cell, Decimal) and len(cell.normalize().as_tuple().digits) > EXCEL_DIGITS:
        return f"{cell:f}"  # As a number it would lose digits.
    if isinstance(cell, str) and cell.startswith("'") and LIKE_A_FORMULA.match(cell):
        cell = f"'{cell}"
    return ILLEGAL_CHARACTERS_RE.sub(" ", cell) if isinstance(cell, str) else cell


def _written(cell: object) -> object:
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, datetime):  # As text, since a spreadsheet's own dates have no zone.
        return timezone.localtime(cell).isoformat()
    return cell.isoformat() if isinstance(cell, date) else cell
