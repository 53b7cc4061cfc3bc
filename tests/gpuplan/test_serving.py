"""Starting and stopping `gpuplan serve`: empty, as the demo, and wrongly."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.live import GPUPLAN, serving
from gpuplan import home
from tests.gpuplan.test_live import children, morning

PASSWORD = "a long passphrase"


def test_an_empty_installation_leads_to_a_first_plan_and_stops_whole(tmp_path, page):
    def fill(link, button="Save", **fields):
        page.get_by_role("link", name="Daily plan").click()
        page.get_by_role("link", name=link).click()
        for name, value in fields.items():
            field = page.locator(f"#id_{name}")
            field.select_option(label=value) if field.evaluate("field => 'options' in field") else field.fill(
                value
            )
        page.get_by_role("button", name=button).click()

    with serving(tmp_path) as server:
        assert "gpuplan createadmin" in server.log
        server.run("createadmin", "root", typed=PASSWORD)
        page.goto(server.address)
        page.get_by_label("Username").fill("root")
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Sign in").click()
        fill("Add a site", name="Basement")
        fill("Add a pool", site="Basement", gpu_type="A100", gpus="8")
        fill("Add a team", name="Research", home_site="Basement")
        fill(
            "Submit a job",
            "Submit",
            name="first",
            gpus="4",
            hours="1",
            deadline=f"{datetime.now(UTC) + timedelta(days=2):%Y-%m-%dT%H:%M}",
        )
        expect(page.locator(".figures")).to_contain_text("Basement A100")
        page.goto("about:blank")
        pids = children(server)
    assert len(pids) == 6
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]


def test_the_demo_keeps_its_day_starts_afresh_on_a_later_one_and_leaves_real_data_alone(
    tmp_path, migrate_sqlite
):
    real = {"GPUPLAN_HOME": str(tmp_path / "home"), "DJANGO_SETTINGS_MODULE": "gpuplan.settings"}
    subprocess.run(
        [*GPUPLAN, "createadmin", "root"], env=os.environ | real, input=PASSWORD, text=True, check=True
    )
    folder, added = tmp_path / "home" / "demo", []
    migrate_sqlite(folder)
    for _ in range(3):
        with serving(tmp_path, "--demo", "--only", "web", TZ=morning()) as server:
            pass  # It has prepared the demo by the time it gives its address.
        with closing(sqlite3.connect(folder / home.DATABASE_FILE)) as database, database:
            added += database.execute("SELECT count(*) FROM fleet_window WHERE name = 'Ours'").fetchone()
            database.execute("INSERT OR IGNORE INTO fleet_window (name, weekly) VALUES ('Ours', 'Sat')")
        if len(added) == 2:
            (folder / "demo-day").write_text("2020-01-01")
    assert added == [0, 1, 0]
    assert server.run("token", "root").startswith("gpt_")


def refused(folder, *options, **variables):
    variables |= {"GPUPLAN_HOME": str(folder), "DJANGO_SETTINGS_MODULE": "gpuplan.settings"}
    command = [*GPUPLAN, "serve", "--port", "0", *options]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode
    return done


def test_the_demo_refuses_to_listen_beyond_loopback(tmp_path):
    assert "loopback only" in refused(tmp_path, "--demo", "--host", "192.0.2.1").stderr


@pytest.mark.parametrize(
    ("options", "variables", "cause"),
    [
        (["--only", "web,slove"], {}, "“slove” is not one of web, clock"),
        ([], {"GPUPLAN_MAX_JOBS": "many"}, "GPUPLAN_MAX_JOBS must be a whole number"),
        ([], {"DATABASE_URL": "mysql://127.0.0.1:9/gpuplan"}, "DATABASE_URL must begin with postgresql://"),
        ([], {"DATABASE_URL": "postgresql://127.0.0.1:9/gpuplan"}, "the database cannot be used"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, options, variables, cause):
    done = refused(tmp_path, *options, **variables)
    assert (cause in done.stderr, "Traceback" in done.stderr) == (True, False), done.stderr


def test_a_child_that_never_works_ends_all_but_one_that_has_worked_is_waited_for(tmp_path):
    """The script counts its starts. It is killed in the first if told to, and fails in all others."""
    script = 'echo >> "$0"; [ "$1$(wc -l < "$0")" = worked1 ] && kill -9 $$; exit 1'
    program = f"""
import os, signal, sys
from gpuplan import supervisor
supervisor.PAUSE_SECONDS = 0
def stop_after_six():
    if os.path.exists(sys.argv[1]) and os.path.getsize(sys.argv[1]) >= 6:
        signal.raise_signal(signal.SIGTERM)
child = supervisor.Child("clock", ["sh", "-c", {script!r}, *sys.argv[1:]])
supervisor.supervise([child], on_tick=stop_after_six)
"""
    never, once = (
        subprocess.run([sys.executable, "-c", program, tmp_path / past, past], capture_output=True, text=True)
        for past in ("never", "worked")
    )
    assert ("The clock keeps stopping" in never.stderr, (tmp_path / "never").stat().st_size) == (True, 3)
    assert once.returncode == 0, once.stderr
