"""Writes a table as people and spreadsheets save it."""

import csv
import gzip
import io
import json
import zipfile
from datetime import datetime
from decimal import Decimal

import openpyxl


def delimited(rows, delimiter=",", write=lambda cell: cell):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([write(cell) for cell in row] for row in rows)
    return text.getvalue()


def german(cell):
    if isinstance(cell, bool):
        return "ja" if cell else "nein"
    if isinstance(cell, Decimal):
        return f"{cell:,f}".translate(str.maketrans(",.", ".,"))
    return f"{cell:%d.%m.%Y %H:%M}" if isinstance(cell, datetime) else cell


def american(cell):
    if isinstance(cell, bool):
        return "x" if cell else ""
    if isinstance(cell, Decimal):
        return f"{cell:,f}"
    return f"{cell:%m/%d/%y %I:%M %p}" if isinstance(cell, datetime) else cell


def workbook(rows):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in rows:
        sheet.append(row)
    book.save(file)
    return file.getvalue()


def zipped(**files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def dressed(rows):
    header, *body = rows
    spaced = [f"  {name.replace('_', ' ').upper()} " for name in header]
    return [
        ["Prepared for gpuplan"],
        [],
        spaced,
        body[0],
        [],
        *body[1:],
        ["Total", *[""] * (len(header) - 2), 99],
        ["All figures are invented."],
    ]


def records(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


SAVINGS = {
    "clean": lambda rows: delimited(rows).encode(),
    "tabs in UTF-16": lambda rows: delimited(rows, "\t").encode("utf-16"),
    "UTF-16 without a mark": lambda rows: delimited(rows, "\t").encode("utf-16-le"),
    "German Excel": lambda rows: delimited(dressed(rows), ";", german).encode("cp1252"),
    "American Excel": lambda rows: delimited(dressed(rows), ",", american).encode("utf-8-sig"),
    "workbook": lambda rows: workbook(dressed(rows)),
    "JSON": lambda rows: json.dumps({"data": records(rows)}, default=str).encode(),
    "JSON Lines": lambda rows: "\n".join(
        json.dumps(record, default=str) for record in records(rows)
    ).encode(),
    "gzip": lambda rows: gzip.compress(delimited(rows).encode()),
    "zip in parts": lambda rows: zipped(
        a=delimited(rows[:2]), b=workbook([rows[0], *rows[2:]]), manifest='{"parts": 2}'
    ),
}
