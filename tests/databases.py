"""A pytest plugin that runs the suite on two databases, as `make test` does side by side.

TEST_DATABASE=sqlite runs every test, and TEST_DATABASE=postgresql those that use the database. Without
the variable, all run on SQLite. To fit CI's time, some are dealt out to the two in turn: the cases of a
parametrized test, and tests marked `dealt_out`. With DEEP=1 none is, and those marked `deep` run too.
"""

import os
from collections import Counter

import pytest
from django.db import connection

from benchmarks import servers

DATABASES = ("sqlite", "postgresql")
CHOSEN, DEEP = os.environ.get("TEST_DATABASE"), bool(os.environ.get("DEEP"))


def pytest_configure(config):
    if CHOSEN not in (None, *DATABASES):
        raise pytest.UsageError(f"TEST_DATABASE is {CHOSEN}; it can be sqlite or postgresql.")
    config.addinivalue_line("markers", "dealt_out: slow, so each database gets every other one")
    config.addinivalue_line("markers", "deep: slow, and run only with DEEP=1")


def uses_database(item):
    return bool({"db", "transactional_db"} & set(item.fixturenames) or item.get_closest_marker("django_db"))


def pytest_collection_modifyitems(items):
    dealt = Counter()

    def is_ours(item):
        if item.get_closest_marker("deep") and not DEEP:
            return False
        if not (CHOSEN and uses_database(item)):
            return CHOSEN != "postgresql"
        if DEEP or not (hasattr(item, "callspec") or item.get_closest_marker("dealt_out")):
            return True
        dealt[item.path] += 1
        return DATABASES[dealt[item.path] % 2] == CHOSEN

    items[:] = filter(is_ours, items)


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
def django_db_modify_db_settings(request):
    """Each process has a server of its own, as it has an SQLite of its own."""
    if connection.vendor == "postgresql":
        connection.settings_dict["PORT"] = request.getfixturevalue("postgresql").port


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
