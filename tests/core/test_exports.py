from decimal import Decimal
from io import BytesIO

import openpyxl

from core.exports import csv_response, sections_xlsx
from core.report_sections import Column, Section


def test_exported_text_cannot_become_a_formula():
    lines = csv_response("x.csv", ["a"], [["=1+1"], [" @x"], [-3]]).text.splitlines()
    assert lines[1:] == ["'=1+1", "' @x", "-3"]


def test_a_workbook_has_a_sheet_for_each_section_under_a_name_that_excel_accepts():
    columns = [Column("team", "Team"), Column("cost", "Cost", "money")]
    rows = [{"team": "=1+1", "cost": Decimal("1.005")}, {"team": "B", "cost": None, "currency": "USD"}]
    title = "Cost: own/rented [all teams] in the month"
    costs = Section("a", title, "", columns, rows, "EUR", totals=[{"team": "Total", "cost": 1.01}])
    words = Section("b", title.upper(), "", columns[:1], [], "EUR")
    book = openpyxl.load_workbook(BytesIO(sections_xlsx("x.xlsx", [costs, words]).content))
    assert book.sheetnames == ["Cost own rented all teams in th", "COST OWN RENTED ALL TEAMS IN 2"]
    first, second = book.worksheets
    assert list(first.values) == [
        ("Team", "Cost", "Currency"),
        ("=1+1", 1.01, "EUR"),
        ("B", None, "USD"),
        ("Total", 1.01, "EUR"),
    ]
    assert first["A2"].data_type == "s"
    assert list(second.values) == [("Team",)]
