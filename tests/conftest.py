import gc
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import time_machine
from django.utils import timezone

from core.imports.importers import import_file
from core.imports.tables import Options
from planner.jobs.recent_fleets import RecentFleets
from tests.company import local
from tests.company_copy import new_company

pytest_plugins = ["tests.migrated", "tests.databases"]

SHARED = Path(__file__).resolve().parents[2] / "shared"
# Those that serve an installation are spread out: side by side, their workers would starve each other.
LONGEST_FILES = [
    "gpuplan/test_production.py",
    "upgrades/test_backups.py",
    "planner/dispatch/test_faults.py",
    "gpuplan/test_live.py",
    "upgrades/test_accounts.py",
    "security/test_access.py",
    "gpuplan/test_serving.py",
    "upgrades/test_dumps.py",
    "fleet/backends/test_slurm.py",
    "gpuplan/test_embedded.py",
    "upgrades/test_runs.py",
    "gpuplan/test_demo.py",
    "gpuplan/test_first_day.py",
    "fleet/backends/test_runner.py",
    "upgrades/test_connections.py",
    "gpuplan/test_packaging.py",
    "fleet/backends/test_sbatch.py",
    "upgrades/test_stored_rows.py",
    "gpuplan/client/test_day.py",
    "planner/advice/test_commands.py",
    "upgrades/test_invoices.py",
    "gpuplan/test_races.py",
    "planner/engine/test_properties.py",
]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"In CI nothing may be skipped: {report.longrepr[2]}"
    return report


def pytest_collection_modifyitems(items):
    """The longest files go first, so that all processes end together."""
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def pytest_collection_finish():
    """Otherwise the collector walks through all that is imported, again and again."""
    gc.freeze()


@pytest.fixture(scope="session")
def started_once(tmp_path_factory):
    """Enters `start(folder)` once in a process, however many modules have a fixture for that server.

    It is left with the last test: xdist kills a process that is still tidying up ten seconds after that.
    """
    with ExitStack() as stack:
        yield cache(lambda start: stack.enter_context(start(tmp_path_factory.mktemp(start.__name__[0]))))


@pytest.fixture(autouse=True)
def no_earlier_fleet(monkeypatch):
    """The process keeps a fleet for a second, and a test's clock can pass through another test's second."""
    monkeypatch.setattr("planner.jobs.services._recent_fleets", RecentFleets())


@pytest.fixture
def clock():
    """Tuesday morning, standing still until a test moves it."""
    with time_machine.travel(local("2026-03-03 09:05"), tick=False) as traveller:
        yield traveller


@pytest.fixture
def company(db, clock):
    return new_company(clock)


@pytest.fixture
def check_plan(tmp_path):
    """Asserts that the scenario format's own judge accepts a plan."""
    script = SHARED / "scenarios" / "check_plan.py"
    if not script.exists():
        pytest.skip("../shared/scenarios/check_plan.py is missing")

    def judge(scenario, plan):
        files = [tmp_path / "scenario.json", tmp_path / "plan.json"]
        for path, content in zip(files, (scenario, plan), strict=True):
            path.write_text(json.dumps(content))
        done = subprocess.run([sys.executable, script, *files], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return judge


@pytest.fixture
def page():
    """A Chromium page. Any script error or refused resource fails the test."""
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=[only_loopback, "--no-proxy-server"]
        )
        page, errors = browser.new_context(viewport={"width": 1400, "height": 900}).new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
        browser.close()
    assert not errors


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("../shared is missing")
    return SHARED


@pytest.fixture
def take(company, tmp_path):
    """Takes a file in and returns the report. `content` is a path, text or bytes."""

    def take(kind, content, *, apply=True, by=None, **options):
        path = content if isinstance(content, Path) else tmp_path / "file"
        if path is not content:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return import_file(
            kind, path.name, path, Options(**options), by=by, now=timezone.now(), apply=apply
        ).to_json()

    return take
