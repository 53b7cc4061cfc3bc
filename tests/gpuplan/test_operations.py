"""What an operator sees: the banner, the probes, metrics and logs."""

import errno
import io
import json
import logging
import logging.config
import runpy
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError
from django.test import Client
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from core.leases import LEASE
from core.models import Installation
from fleet.models import Cluster
from gpuplan import tasks
from gpuplan.models import Process, ProcessRole
from gpuplan.operations.heartbeat import record_process
from gpuplan.settings import logs as log_settings
from planner.models import Plan
from planner.plans.replan_requests import replan_now
from planner.plans.solver_lease import solver_pulse
from tests.company import local


def report(*parts):
    record_process(parts, 7, is_ready=True, now=timezone.now())


def test_the_banner_names_what_is_not_running(company):
    def page():
        return company.browser(company.lead).get("/jobs/").text

    assert "No worker is running" in page()
    report(*ProcessRole.values)
    assert "note-bad" not in page()

    company.clock.shift(LEASE + timedelta(seconds=1))
    report("clock", "solve", "short")
    assert "The long worker and the dispatch worker are not running" in page()
    report("long", "dispatch")
    assert "The workers get no messages" in page()
    solver_pulse(now=timezone.now())
    assert "note-bad" not in page()


def test_the_system_page_lists_processes_and_waiting_work(company):
    report("solve")
    company.submit()
    page = company.browser(company.admin).get("/settings/system/")
    assert page.text.count("Not running") == 4
    assert page.context["backlog"][0].size == 1


def test_probes_answer_whatever_the_host_and_scheme(company, settings):
    settings.SECURE_SSL_REDIRECT = True
    probe = Client(headers={"Host": "10.1.2.3:8000"})
    assert [probe.get(path).status_code for path in ("/healthz", "/readyz", "/jobs/")] == [200, 503, 301]
    solver_pulse(now=timezone.now())
    assert probe.get("/readyz").status_code == 200


def test_metrics_need_their_token_and_show_the_state_of_planning(company, settings):
    def scrape(token="s3cret"):
        return Client().get("/metrics", headers={"Authorization": f"Bearer {token}"})

    def samples():
        families = text_string_to_metric_families(scrape().text)
        return {
            (each.name, *each.labels.values()): each.value for family in families for each in family.samples
        }

    assert scrape("").status_code == 404
    settings.METRICS_TOKEN = "s3cret"
    assert scrape("wröng").status_code == 401
    company.submit()
    Cluster.objects.create(
        name="Silent", kind="slurm", site=company.north, default_team=company.vision, synced_at=local("08:00")
    )
    report("solve")
    before = samples()
    company.plan()
    company.clock.shift(timedelta(seconds=40))
    company.browser(company.lead).get("/jobs/")
    after = samples()

    def change(*key):
        return before.get(key, 0), after[key]

    assert change("gpuplan_backlog", "replans") == (1, 0)
    assert change("gpuplan_processes", "solve") == (1, 0)
    assert change("gpuplan_stale_clusters") == (1, 1)
    assert change("gpuplan_plan_age_seconds") == (0, 40)
    assert sum(value for key, value in after.items() if key[0] == "gpuplan_jobs") == 1
    earlier, later = change("gpuplan_http_requests_total", "job-list", "200")
    assert later == earlier + 1


@pytest.fixture
def json_log(monkeypatch):
    """The lines that GPUPLAN_LOG_FORMAT=json writes at the level INFO."""
    monkeypatch.setenv("GPUPLAN_LOG_FORMAT", "json")
    config = runpy.run_path(log_settings.__file__)["LOGGING"]
    handler = logging.StreamHandler(stream := io.StringIO())
    handler.setFormatter(
        logging.config.DictConfigurator({}).configure_formatter(config["formatters"]["chosen"])
    )
    handler.filters = config["handlers"]["stderr"]["filters"]
    monkeypatch.setattr(logging.root, "handlers", [handler])
    (requests := logging.getLogger("gpuplan.requests")).setLevel("INFO")
    yield lambda: [json.loads(line) for line in stream.getvalue().splitlines()]
    requests.setLevel("NOTSET")


def test_a_request_is_one_json_line_with_its_id_and_without_its_address(company, json_log):
    answer = company.api(company.lead).get("/api/v1/jobs/?search=secret", headers={"X-Request-ID": "edge-1"})
    (line,) = json_log()
    expected = {
        "request_id": "edge-1",
        "route": "api-jobs-list",
        "status": 200,
        "user": "lead",
        "level": "INFO",
    }
    assert (answer["X-Request-ID"], line | expected) == ("edge-1", line)
    assert "secret" not in str(line)


def test_a_wrong_log_setting_is_named(monkeypatch):
    monkeypatch.setenv("GPUPLAN_LOG_LEVEL", "loud")
    with pytest.raises(ImproperlyConfigured, match="GPUPLAN_LOG_LEVEL"):
        runpy.run_path(log_settings.__file__)


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (OperationalError("gone"), 503, "does not answer"),
        (OSError(errno.ENOSPC, "No space left on device"), 507, "disk is full"),
        (KeyError("a bug"), 500, "under request abc"),
    ],
)
def test_a_failure_is_named_on_pages_and_in_the_api(db, monkeypatch, json_log, error, status, words):
    def fail():
        raise error

    monkeypatch.setattr(Installation, "load", fail)
    client = Client(raise_request_exception=False, headers={"X-Request-ID": "abc"})
    page, api = client.get("/sign-in/"), client.get("/api/v1/jobs/")
    assert (page.status_code, api.status_code) == (status, status)
    assert words in page.text and words in api.json()["detail"]
    assert {line["request_id"] for line in json_log() if "traceback" in line} == {"abc"}


def test_of_an_old_day_only_the_last_published_plan_is_kept(company, settings):
    def replan(at):
        company.go_to(at)
        replan_now(by=None, now=timezone.now())
        return company.plan().pk

    def kept_on(day):
        company.go_to(day)
        tasks.tidy()
        return sorted(Plan.objects.values_list("pk", flat=True))

    company.submit(deadline="2026-03-05 20:00")
    first, last_of_day = replan("09:10"), replan("23:50")
    after_midnight = replan("2026-03-04 00:10")
    company.rules(review_first=True)
    replan("2026-03-04 00:20")
    replan("2026-03-04 00:40")
    everything, draft = kept_on("2026-04-02 23:00"), Plan.objects.draft().pk
    assert (everything[0], Plan.objects.filter(state="discarded").exists()) == (first, True)

    settings.PLAN_DAYS = 0
    assert kept_on("2026-04-03 00:30") == everything
    settings.PLAN_DAYS = 30
    assert kept_on("2026-04-03 00:30") == [pk for pk in everything if pk >= last_of_day]
    report("solve")
    assert kept_on("2026-05-01 00:30") == [last_of_day, after_midnight, draft]
    assert not Process.objects.exists()
    assert company.browser(company.planner).get(f"/plans/{last_of_day}/").status_code == 200
