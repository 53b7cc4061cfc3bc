"""A pytest plugin that runs the suite on two databases, as `make test` does side by side.

TEST_DATABASE=sqlite, the default, runs every test. TEST_DATABASE=postgresql runs those that use the
database, and counts the others as deselected.
"""

import os
import sqlite3
from contextlib import ExitStack, closing

import pytest
from django.db import connection

from benchmarks import servers
from tests.migrated import IS_WORKER

DATABASES = ("sqlite", "postgresql")
CHOSEN = os.environ.get("TEST_DATABASE")
IN_MEMORY = "file:tests?mode=memory&cache=shared"


def pytest_configure(config):
    if CHOSEN not in (None, *DATABASES):
        raise pytest.UsageError(f"TEST_DATABASE is {CHOSEN}; it can be sqlite or postgresql.")


def uses_database(item):
    return bool({"db", "transactional_db"} & set(item.fixturenames) or item.get_closest_marker("django_db"))


def pytest_collection_modifyitems(config, items):
    if CHOSEN == "postgresql":
        config.hook.pytest_deselected(items=[item for item in items if not uses_database(item)])
        items[:] = filter(uses_database, items)


def started(server):
    try:
        with server as running:
            yield running
    except servers.NotInstalled as missing:
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def postgresql():
    yield from started(servers.running_postgresql())


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request, tmp_path_factory, migrate_sqlite):
    """Each process has a server of its own, as it has an SQLite of its own."""
    with ExitStack() as stack:
        if connection.vendor == "postgresql":
            connection.settings_dict["PORT"] = request.getfixturevalue("postgresql").port
        elif IS_WORKER:
            # Django finds it migrated. A database in memory lasts as long as a connection to it.
            connection.settings_dict["TEST"]["NAME"] = IN_MEMORY
            memory = stack.enter_context(closing(sqlite3.connect(IN_MEMORY, uri=True)))
            with closing(sqlite3.connect(migrate_sqlite(tmp_path_factory.mktemp("home")))) as migrated:
                migrated.backup(memory)
        yield


@pytest.fixture(scope="session")
def first_ids(django_db_setup, django_db_blocker):
    with django_db_blocker.unblock(), connection.cursor() as cursor:
        cursor.execute("SELECT array_agg(sequencename::text), array_agg(last_value) FROM pg_sequences")
        return cursor.fetchone()


@pytest.fixture(autouse=True)
def same_ids(request):
    """A rollback leaves sequences as they are, and a seeded test would then depend on those before it."""
    if connection.vendor == "postgresql" and uses_database(request.node):
        names, values = request.getfixturevalue("first_ids")
        with request.getfixturevalue("django_db_blocker").unblock(), connection.cursor() as cursor:
            cursor.execute(
                "SELECT setval(quote_ident(name), coalesce(value, 0) + 1, false) "
                "FROM unnest(%s::text[], %s::bigint[]) AS first (name, value)",
                [names, values],
            )
