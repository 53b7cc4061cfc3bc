"""Setting up connections, and creating and upgrading the embedded database."""

import fcntl
from typing import Any

from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.migrations.executor import MigrationExecutor
from django.dispatch import receiver


@receiver(connection_created)
def configure_session(connection: BaseDatabaseWrapper, **_: Any) -> None:
    if connection.vendor == "postgresql":
        # Without keepalives, a machine that loses power keeps its locks for two hours.
        connection.connection.execute(
            "SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"
        )
        connection.connection.execute(
            "SET jit = off"
        )  # Compiling a list's query takes longer than running it.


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
