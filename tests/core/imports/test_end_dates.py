"""In a file, a date given as an end or a deadline means the end of that day."""

import io
from datetime import date, datetime

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from core.imports.tables import Options
from fleet.models import Quote
from planner.models import Job
from planner.simulation.replay.logs import DAY, read_log
from tests.company import local
from tests.files import delimited, workbook

HEADER = ["provider", "gpu_type", "rate", "currency", "valid_from", "valid_until"]
MIDNIGHT = datetime.fromisoformat("2026-03-04 00:00")


def prices(until, since=None):
    return [HEADER, ["Acme", "H100", "2.5", "EUR", since, until]]


def stored():
    return Quote.objects.get(site__provider__name="Acme")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *(
            (day, "2026-03-04 00:00")
            for day in ("2026-03-03", "03.03.2026", "3.3.26", "Mar 3, 2026", "46084")
        ),
        ("Di, 3. März 2026", "2026-03-04 00:00"),
        ("29.03.2026", "2026-03-30 00:00"),  # a day of 23 hours
        *((f"04.03.2026 {time}", "2026-03-04 00:00") for time in ("00:00", "0.00 Uhr", "12 AM")),
        ("2026-03-04T00:00", "2026-03-04 00:00"),
        ("2026-03-03 24:00", "2026-03-04 00:00"),
        ("Mar 3, 2026 6 PM", "2026-03-03 18:00"),
        ("46084.75", "2026-03-03 18:00"),
    ],
)
def test_a_price_holds_through_its_last_day_unless_a_time_is_given(take, written, meant):
    report = take("quotes", delimited(prices(written)))
    assert (report["errors"], report["skipped"]) == ([], [])
    assert stored().valid_until == local(meant)


def test_a_price_for_one_day_begins_and_ends_with_it(take):
    take("quotes", delimited(prices("2026-03-05", since="2026-03-05")))
    assert (stored().valid_from, stored().valid_until) == (local("2026-03-05"), local("2026-03-06"))


@pytest.mark.parametrize(
    ("cell", "shown_as", "meant"),
    [
        (MIDNIGHT, "DD.MM.YYYY", "2026-03-05"),
        (MIDNIGHT, "[$-x-sysdate]dddd, mmmm dd, yyyy", "2026-03-05"),
        (MIDNIGHT, "yyyy-mm-dd hh:mm", "2026-03-04"),
        (MIDNIGHT.replace(hour=18), "yyyy-mm-dd", "2026-03-04 18:00"),
    ],
)
def test_a_workbook_cell_is_a_date_if_it_shows_and_has_no_time(take, cell, shown_as, meant):
    book, file = openpyxl.load_workbook(io.BytesIO(workbook(prices(cell)))), io.BytesIO()
    book["Data"]["F2"].number_format = shown_as
    book.save(file)
    take("quotes", file.getvalue())
    assert stored().valid_until == local(meant)


@pytest.mark.parametrize(("cell", "meant"), [(date(2026, 3, 4), "2026-03-05"), (MIDNIGHT, "2026-03-04")])
def test_parquet_tells_dates_from_times_by_the_columns_type(take, cell, meant):
    columns = {name: [value] for name, value in zip(*prices(cell), strict=True)}
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    take("quotes", file.getvalue())
    assert stored().valid_until == local(meant)


def test_a_job_may_be_due_today(take):
    report = take("jobs", "name,team,kind,gpus,hours,not_before,deadline\na,Language,batch,8,1,3.3.26,3.3.26")
    assert report["errors"] == []
    job = Job.objects.get()
    assert (job.not_before, job.deadline) == (local("2026-03-03"), local("2026-03-04"))


@pytest.mark.parametrize(("submit", "deadline"), [("2026-03-03 12:00", "2026-03-03"), ("46084.5", "46084")])
def test_a_logged_jobs_deadline_includes_its_day(company, tmp_path, submit, deadline):
    (path := tmp_path / "log").write_text(f"submit,duration,gpus,deadline\n{submit},60,8,{deadline}\n")
    (job,) = read_log("log", path, Options()).jobs
    assert job.deadline - job.submit == DAY / 2


@pytest.mark.parametrize("ending", ["csv", "xlsx"])
def test_exports_keep_an_end_where_it_is(company, take, ending):
    rows = [*prices("2026-03-05"), ["Other", "H100", "2.5", "EUR", None, "31.12.2099"]]
    assert take("quotes", delimited(rows))["errors"] == []
    take("jobs", "name,team,kind,gpus,hours,deadline\na,Language,batch,8,1,2026-03-05")
    for kind, unchanged in (("quotes", 4), ("jobs", 1)):
        summary = take(kind, company.browser(company.admin).get(f"/files/{kind}/export.{ending}").content)[
            "summary"
        ]
        assert (summary["unchanged"], summary["changed"], summary["new"]) == (unchanged, 0, 0)
