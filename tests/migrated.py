"""A pytest plugin that migrates each kind of database once for all processes, since that takes seconds.

Tests of the first start and of upgrades still migrate for themselves.
"""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.live import GPUPLAN
from gpuplan import home

IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
DUMP = "postgresql.dump"


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Gives the folder that `fill` has filled, in whichever process of this run asked first."""
    own = tmp_path_factory.getbasetemp()
    common = own.parent if IS_WORKER else own

    def made_once(name, fill):
        with (common / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (common / name).exists():
                fill(draft := tmp_path_factory.mktemp("draft"))
                draft.rename(common / name)
        return common / name

    return made_once


def dump_database(server, url, path):
    _run_client(server, "pg_dump", url, "--format=custom", f"--file={path}")


def load_database(server, url, path):
    _run_client(server, "pg_restore", url, "--single-transaction", path)


def _run_client(server, program, url, *arguments):
    subprocess.run([Path(server.command[0]).with_name(program), f"--dbname={url}", *arguments], check=True)


def _migrate(folder, **variables):
    variables |= {"GPUPLAN_HOME": str(folder), "DJANGO_SETTINGS_MODULE": "gpuplan.settings"}
    subprocess.run([*GPUPLAN, "migrate", "--verbosity", "0"], env=os.environ | variables, check=True)


@pytest.fixture(scope="session")
def migrate_sqlite(made_once):
    """Gives a data folder the database that `gpuplan migrate` leaves, and returns its path."""

    def migrate(folder):
        home.create(folder)
        made = made_once("migrated-sqlite", _migrate)
        return shutil.copy(made / home.DATABASE_FILE, folder)

    return migrate


@pytest.fixture(scope="session")
def migrate_postgresql(made_once):
    """Gives a new server's default database what `gpuplan migrate` leaves."""

    def migrate(server):
        def fill(folder):
            _migrate(folder, DATABASE_URL=(url := server.create_database("migrated")))
            dump_database(server, url, folder / DUMP)

        load_database(server, server.url(), made_once("migrated-postgresql", fill) / DUMP)

    return migrate
