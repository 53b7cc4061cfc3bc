"""Creating and upgrading the embedded database."""

import fcntl

from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor


def is_current() -> bool:
    executor = MigrationExecutor(connection)
    return not executor.migration_plan(executor.loader.graph.leaf_nodes())


def migrate_embedded() -> None:
    """Migrate SQLite. A database server is migrated by its operator, at a time of their choosing."""
    if connection.vendor != "sqlite":
        return
    with (settings.DATA_FOLDER / "migrate.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_current():
            call_command("migrate", verbosity=0)


def require_current() -> None:
    migrate_embedded()
    if not is_current():
        raise CommandError("The database is not up to date. Run `gpuplan migrate` first.")
