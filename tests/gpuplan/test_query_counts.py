"""Every list makes a pinned number of queries, however many rows it has.

After a change that is meant, `PIN_QUERIES=1 pytest tests/gpuplan/test_query_counts.py` writes the table anew.
"""

import json
import os
from pathlib import Path

from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import get_resolver, reverse

from fleet.models import GpuAlias
from tests.gpuplan.list_rows import add_rows

PINS = Path(__file__).with_name("query_counts.json")
ALSO_LISTS = ("notifications", "change-log", "do-next", "files", "upcoming", "advice")
ONLY_FOR_POSTING = ("/api/v1/runner-reports/", "/api/v1/slurm-reports/", "/api/v1/jobs/read-script/")
# Their rows are worked out from measurements, which these rows lack.
EMPTY = {"/api/v1/right-sizing/", "/api/v1/sharing-advice/", "/api/v1/speed-corrections/"}
# It makes two queries for each curve of its chart, which has only the first few rows.
WITH_CURVES = "/prices/"


def list_paths():
    names = [name for name in get_resolver().reverse_dict if isinstance(name, str) and name.endswith("-list")]
    return sorted(set(map(reverse, [*names, *ALSO_LISTS])) - set(ONLY_FOR_POSTING))


def opened(browser, path):
    """Its number of queries, and of rows."""
    with CaptureQueriesContext(connection) as queries:
        answer = browser.get(path)
    assert answer.status_code == 200, path
    if not path.startswith("/api/"):
        return len(queries), answer.text.count("<tr") + answer.text.count("<li")
    body = answer.json()
    return len(queries), len(body["results"] if isinstance(body, dict) else body)


def test_every_list_makes_its_pinned_number_of_queries(company):
    browser, passes = company.browser(company.admin), []
    GpuAlias.objects.all().delete()  # Those that are shipped fill a page by themselves.
    for number in (1, 2):
        add_rows(company, number)
        browser.get("/prices/")  # The first visit makes the rows of settings.
        passes.append({path: opened(browser, path) for path in list_paths()})
    few, more = passes
    assert {path for path in few if more[path][1] <= few[path][1]} == EMPTY
    counts = {path: queries for path, (queries, _) in more.items()}
    if os.environ.get("PIN_QUERIES"):
        PINS.write_text(json.dumps(counts, indent=2) + "\n")
    assert {path for path, count in counts.items() if count != few[path][0]} == {WITH_CURVES}
    assert counts == json.loads(PINS.read_text())
