import io
import itertools
import re
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psycopg
import pytest
import time_machine
from django.apps import apps
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import JSONField, Q
from django.db.utils import ConnectionHandler
from django.test import override_settings

from gpuplan import home
from gpuplan.backups import schema
from gpuplan.settings.database import database_settings
from tests.migrated import DUMP, dump_database, load_database
from tests.upgrades.invented import LAST_MOMENT
from tests.upgrades.make_dump import DUMPS

NUMBERS = itertools.count()


@dataclass
class Place:
    """An installation apart from the suite's own database. Without an address, it is on SQLite."""

    folder: Path
    url: str = ""

    def connect(self):
        database = database_settings(self.url or f"sqlite:///{self.folder / home.DATABASE_FILE}")
        return ConnectionHandler({DEFAULT_DB_ALIAS: database})[DEFAULT_DB_ALIAS]

    @contextmanager
    def opened(self):
        home.create(self.folder)
        suites, connections[DEFAULT_DB_ALIAS] = connections[DEFAULT_DB_ALIAS], self.connect()
        try:
            with override_settings(DATA_FOLDER=self.folder, SECRET_KEY=home.secret_key(self.folder)):
                yield
        finally:
            connections[DEFAULT_DB_ALIAS].close()
            connections[DEFAULT_DB_ALIAS] = suites
            ContentType.objects.clear_cache()

    def run(self, *arguments):
        with self.opened():
            call_command(*arguments, stdout=(said := io.StringIO()), stderr=said)
        return said.getvalue()

    def rows(self):
        """As today's models read them, and with which JSON values are NULL in SQL's sense."""
        found = {}
        with self.opened():
            for model in apps.get_models(include_auto_created=True):
                documents = [each.name for each in model._meta.fields if isinstance(each, JSONField)]
                nulls = {f"{name}_is_null": Q(**{f"{name}__isnull": True}) for name in documents}
                rows = model._base_manager.annotate(**nulls).order_by("pk").values()
                found[model._meta.db_table] = list(rows)
        return found

    def last_ids(self):
        with self.opened():
            models = apps.get_models(include_auto_created=True)
            return {model._meta.db_table: schema.last_id(model) for model in models}

    def files(self):
        ours = ("gpuplan.sqlite3", "serve.lock")
        paths = (path for path in self.folder.rglob("*") if path.is_file() and not path.name.startswith(ours))
        return {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}

    def copy_to(self, folder):
        if not self.url:
            return Place(shutil.copytree(self.folder, folder))
        (server, _, name), copy = self.url.rpartition("/"), f"place_{next(NUMBERS)}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as database:
            database.execute(f"CREATE DATABASE {copy} TEMPLATE {name}")
        return Place(shutil.copytree(self.folder, folder), f"{server}/{copy}")


@pytest.fixture(scope="session")
def restored(tmp_path_factory, request, made_once):
    """Gives a copy of what a dump leaves in an empty installation, since migrating takes seconds."""

    @cache
    def first(dump, vendor):
        server = request.getfixturevalue("postgresql") if vendor == "postgresql" else None

        def new_database():
            return server.create_database(f"place_{next(NUMBERS)}") if server else ""

        def restore(folder):
            with time_machine.travel(LAST_MOMENT, tick=False):
                (place := Place(folder / "home", new_database())).run("restore", dump)
            if server:
                dump_database(server, place.url, folder / DUMP)

        folder = made_once(f"{dump.name}-on-{vendor}", restore)
        place = Place(folder / "home", new_database())
        if server:
            load_database(server, place.url, folder / DUMP)
        return place

    return lambda dump, vendor: first(dump, vendor).copy_to(tmp_path_factory.mktemp("place") / "home")


@pytest.fixture(scope="session")
def released(tmp_path_factory, request):
    """Gives an installation as the release left it, before any later migration."""

    def unpack(vendor):
        folder = tmp_path_factory.mktemp("released")
        shutil.unpack_archive(DUMPS / f"{vendor}.zip", folder)
        if vendor == "sqlite":
            return Place(folder)
        url = request.getfixturevalue("postgresql").create_database(f"place_{next(NUMBERS)}")
        script = (folder / "database.sql").read_text()
        with psycopg.connect(url) as database:
            database.execute(re.sub(r"^\\(un)?restrict .*", "", script, flags=re.MULTILINE))  # Only for psql.
        return Place(folder, url)

    return unpack


@pytest.fixture(scope="module", autouse=True)
def own_databases(django_db_blocker):
    with django_db_blocker.unblock():
        yield
