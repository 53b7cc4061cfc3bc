"""Starting and stopping `gpuplan serve`: empty, as the demo, and from a wheel."""

import os
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from numba.core.caching import UserProvidedCacheLocator
from playwright.sync_api import expect

from benchmarks.live import GPUPLAN, OPENER, serving
from gpuplan import home
from planner.engine.jit import cache_folder
from tests.gpuplan.test_live import children, morning

ROOT = Path(__file__).resolve().parents[2]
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


def test_the_demo_keeps_its_day_starts_afresh_on_a_later_one_and_leaves_real_data_alone(tmp_path):
    real = {"GPUPLAN_HOME": str(tmp_path / "home"), "DJANGO_SETTINGS_MODULE": "gpuplan.settings"}
    subprocess.run(
        [*GPUPLAN, "createadmin", "root"], env=os.environ | real, input=PASSWORD, text=True, check=True
    )
    folder, added = tmp_path / "home" / "demo", []
    for _ in range(3):
        with serving(tmp_path, "--demo", TZ=morning()) as server:
            pass  # It has prepared the demo by the time it gives its address.
        with closing(sqlite3.connect(folder / home.DATABASE_FILE)) as database, database:
            added += database.execute("SELECT count(*) FROM fleet_window WHERE name = 'Ours'").fetchone()
            database.execute("INSERT OR IGNORE INTO fleet_window (name, weekly) VALUES ('Ours', 'Sat')")
        if len(added) == 2:
            (folder / "demo-day").write_text("2020-01-01")
    assert added == [0, 1, 0]
    assert server.run("token", "root").startswith("gpt_")


def test_the_demo_refuses_to_listen_beyond_loopback(tmp_path):
    environment = os.environ | {"GPUPLAN_HOME": str(tmp_path), "DJANGO_SETTINGS_MODULE": "gpuplan.settings"}
    done = subprocess.run(
        [*GPUPLAN, "serve", "--demo", "--host", "192.0.2.1"], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, "loopback only" in done.stderr) == (1, True)


def lend_compiled_kernels(packages):
    """Numba knows machine code by its source's folder and time. Compiling takes over a minute."""
    ours, theirs = (root / "planner" / "engine" for root in (ROOT, packages))
    for source in (ours / "kernels").glob("*.py"):
        shutil.copystat(source, theirs / "kernels" / source.name)
    old, new = (
        UserProvidedCacheLocator.get_suitable_cache_subpath(each / "kernels/x.py") for each in (ours, theirs)
    )
    if (compiled := cache_folder() / old).exists():
        shutil.copytree(compiled, theirs / "__pycache__" / cache_folder().name / new)


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    """The wheel borrows this environment's dependencies, but not its link to the checkout."""
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], check=True
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "--python",
            python,
            "install",
            "--no-index",
            "--no-deps",
            *tmp_path.glob("*.whl"),
        ],
        check=True,
    )
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    lend_compiled_kernels(packages)

    with serving(
        tmp_path, "--demo", command=[shutil.which("gpuplan", path=python.parent)], PYTHONPATH=""
    ) as server:
        assert server.run("shell", "-v0", "-c", "import planner; print(planner.__file__)").startswith(
            str(packages)
        )
        assert server.settled_plan()["jobs_placed"] > 0
        for path in (
            "healthz",
            "readyz",
            "sign-in/",
            "static/js/app.js",
            "static/vendor/tabler/tabler.min.css",
        ):
            assert OPENER.open(f"{server.address}/{path}").status == 200
