"""The pages' own behaviour."""

import csv
import io
import re
from datetime import timedelta

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import URLResolver, get_resolver
from django.utils import timezone

from core.imports.tables import Options
from core.models import Channel
from core.services.uploads import upload_create
from fleet.models import (
    Account,
    Backend,
    Cluster,
    Commitment,
    Outage,
    Reservation,
    StorageRoot,
    Tenancy,
    Window,
)
from fleet.services.quotes import commitment_save
from planner.dispatch.alarms import alarm_raise
from planner.models import Job, WhatIf
from planner.simulation.what_ifs import answer_next, what_if_ask
from tests.company import fresh, local

HOSTILE = "=<script>alert(1)</script>"


def all_paths(patterns=None, prefix="/"):
    for entry in patterns or get_resolver().url_patterns:
        path = prefix + str(entry.pattern).strip("^$")
        if isinstance(entry, URLResolver):
            yield from all_paths(entry.url_patterns, path)
        elif "(?!" not in path:
            path = re.sub(r"<id:\w+>|\(\?P<pk>.*?\)", "1", re.sub(r"\(\?P<day>.*?\)", "2026-03-03", path))
            yield re.sub(r"\(\?P<.*?\)|<.*?>", "x", path)


@pytest.fixture
def busy(company):
    """One row of everything, with hostile names."""
    for row in (company.north, company.language):
        type(row).objects.filter(pk=row.pk).update(name=HOSTILE)
    company.submit(gpus=256, name=HOSTILE)
    company.submit(gpus=256, team=company.vision, name="top-secret", hours=3)
    company.submit("inference", 8, None)
    company.submit("experiment", 120, 20, count=3)
    window = {
        "pool": company.pool,
        "starts_at": local("2026-04-01 10:00"),
        "ends_at": local("2026-04-01 12:00"),
        "note": HOSTILE,
    }
    Outage.objects.create(**window)
    Reservation.objects.create(team=company.language, num_gpus=8, **window)
    Channel.objects.create(name=HOSTILE, address="json://127.0.0.1:9/")
    cluster = Cluster.objects.create(
        name=HOSTILE, site=company.north, default_team=company.language, warnings=[HOSTILE]
    )
    Account.objects.create(cluster=cluster, name=HOSTILE, team=company.language)
    root = StorageRoot.objects.create(location="/<b>")
    backend = Backend.objects.create(name=HOSTILE, root=root, error=HOSTILE)
    Tenancy.objects.create(backend=backend, team=company.language, name="words")
    alarm_raise("x", HOSTILE, "/", now=timezone.now())
    Window.objects.create(name=HOSTILE, weekly="Sat")
    terms = {"starts_at": window["starts_at"], "ends_at": window["ends_at"], "num_gpus": 8, "total_price": 1}
    commitment_save(Commitment(name=HOSTILE, site=company.cloud, gpu_type=company.h100, **terms), by=None)
    file = SimpleUploadedFile(
        "a.csv",
        f"name,team,kind,gpus,hours,{HOSTILE}\n{HOSTILE},language,training,1,1,\nb,{HOSTILE}x".encode(),
    )
    upload_create("jobs", file, Options(), by=company.lead, now=timezone.now())
    company.plan()
    company.go_to("10:00")
    what_if_ask(WhatIf(lost_site=fresh(company.north), compare_budgets=True), by=company.planner)
    answer_next(timezone.now, iterations=50)
    return company


def test_a_lead_sees_other_teams_only_as_gpus_and_none_of_their_money(busy):
    for_lead, for_planner = (busy.browser(user).get("/").text for user in (busy.lead, busy.planner))
    assert "Fine-tuning of team Vision" in for_lead
    assert ["€2,304" in page for page in (for_lead, for_planner)] == [False, True]
    assert ["€3,840" in page for page in (for_lead, for_planner)] == [False, True]


def test_the_csv_follows_the_filter_and_holds_no_formula(busy):
    answer = busy.browser(busy.planner).get("/plan.csv?kind=finetune&team=language")
    (row,) = csv.DictReader(io.StringIO(answer.content.decode("utf-8-sig")))
    assert (row["job"], row["cost_in_period"], row["known_as"]) == (f"'{HOSTILE}", "1536.00", "assumed")


@pytest.mark.parametrize(
    "query",
    [
        "day=2026-03-04",
        "day=2020-01-01",
        "day=2026-03-29",
        "week=1",
        "day=nonsense",
        "day=9999-12-31",
        "team=x&job=y",
        "site=cloud",
        "draft=1",
    ],
)
def test_any_day_or_filter_gives_a_page(busy, query):
    browser = busy.browser(busy.planner)
    assert {browser.get(f"{path}?{query}").status_code for path in ("/", "/fleet/", "/plan.csv")} == {200}


def test_every_column_of_every_list_sorts(busy):
    browser, sorted_by = busy.browser(busy.admin), 0
    for path in (
        path for path in all_paths() if not path.startswith(("/api", "/sign")) and "/1/" not in path
    ):
        for link in re.findall(r'href="(\?sort=[^"]+)"', browser.get(path).text):
            sorted_by += 1
            assert browser.get(f"{path}{link}&q=n&page=99").status_code == 200
    assert sorted_by > 60


@pytest.mark.parametrize(
    "path", ["/", "/jobs/", "/runs/", "/do-next/", "/fleet/", "/api/v1/jobs/", "/api/v1/runs/"]
)
def test_queries_do_not_grow_with_the_jobs(busy, path):
    browser, counts = busy.browser(busy.planner), []
    for minutes in (0, 30):
        for _ in range(minutes):
            busy.submit(gpus=200)
        busy.plan()
        busy.go_to(f"11:{minutes:02}")
        with CaptureQueriesContext(connection) as queries:
            browser.get(path)
        counts.append(len(queries))
    assert counts[1] <= counts[0] + 2


def form_values(**fields):
    deadline = (timezone.localtime() + timedelta(hours=9)).strftime("%Y-%m-%dT%H:%M")
    return {
        "name": "tune",
        "team": 1,
        "kind": "finetune",
        "gpus": 8,
        "hours": 1,
        "deadline": deadline,
        **fields,
    }


def test_the_job_form_shows_all_its_errors_beside_their_fields(company):
    form = (
        company.browser(company.lead)
        .post("/jobs/add/", form_values(name="", gpus="", deadline=""))
        .context["form"]
    )
    assert (set(form.errors), Job.objects.count()) == ({"name", "gpus", "deadline"}, 0)


def test_the_job_form_ignores_fields_that_the_kind_hides(company):
    company.browser(company.lead).post(
        "/jobs/add/", form_values(kind="inference", gpus="x", profile="6:00 8\n22:00 2.5")
    )
    service = Job.objects.get(group=None)
    assert (service.deadline, service.profile) == (
        None,
        [{"from": "06:00", "gpus": 8}, {"from": "22:00", "gpus": 2.5}],
    )


def test_a_job_is_edited_duplicated_and_cancelled_on_its_pages(company):
    browser = company.browser(company.lead)
    page = browser.post("/jobs/add/", form_values(sites=[company.north.pk])).url
    browser.post(f"{page}edit/", form_values(hours=3, sites=[company.north.pk]))
    copy = browser.get(f"/jobs/add/?like={Job.objects.get().pk}").context["form"].initial
    assert (copy["hours"], copy["sites"]) == (3, [company.north])
    browser.post(f"{page}cancel/")
    assert Job.objects.get().state == "cancelled"


def test_all_listed_runs_are_confirmed_with_one_button(busy):
    busy.browser(busy.lead).post("/runs/review/?q=cloud", {"all": ""})
    assert list(Job.objects.filter(runs__trust="confirmed").values_list("name", flat=True)) == [HOSTILE]
