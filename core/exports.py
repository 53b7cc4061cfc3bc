"""Tables to download. Text in them never becomes a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from decimal import Decimal

import openpyxl
from django.http import HttpResponse
from django.utils import timezone
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

Rows = Iterable[Sequence[object]]
XLSX_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
# With any apostrophes before it, so that reading the file back can take off exactly one.
LIKE_A_FORMULA = re.compile(r"'*\s*[=+\-@]|[\t\r]")
EXCEL_DIGITS = 15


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
        cells = [WriteOnlyCell(sheet, _for_xlsx(cell)) for cell in row]  # type: ignore[arg-type]
        for cell in cells:
            if isinstance(cell.value, str):
                cell.data_type = "s"
        sheet.append(cells)
    response = _download(filename, XLSX_TYPE)
    book.save(response)
    return response


RESPONSES = {"csv": csv_response, "xlsx": xlsx_response}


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
