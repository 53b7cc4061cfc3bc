"""The tables as a given set of migrations leaves them, and their id counters."""

from collections.abc import Collection
from typing import Any

from django.apps import apps
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import AutoField, Model

from gpuplan.backups.archive import BackupError, Damaged, MigrationKey

Models = dict[str, type[Model]]
# Every installation has had it since the first release.
MARKER_TABLE = "core_installation"
# An installation fills these by itself. What a person changes in them shows in the audit log.
SELF_FILLED = (
    *("django_", "auth_permission", "axes_", "gpuplan_process"),
    *("core_installation", "fleet_fleetdefaults", "fleet_gputype", "fleet_gpualias", "billing_tolerances"),
    *("planner_planningrules", "planner_launchrules", "planner_clock", "planner_solve"),
    "planner_replanrequest",
    "billing_monthmail",
    "core_idempotencyrecord",
)


def is_installed() -> bool:
    return MARKER_TABLE in connection.introspection.table_names()


def lift_time_limits() -> None:
    """Switch off PostgreSQL's timeouts for this transaction, which may take very long."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SET LOCAL statement_timeout = 0")
            cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")


def applied_migrations() -> list[MigrationKey]:
    return sorted(MigrationRecorder(connection).applied_migrations())


def models_after(migrations: Collection[MigrationKey], *, subject: str) -> Models:
    """The models by table. `subject` names what has these migrations, for the error message."""
    loader = MigrationLoader(None)
    if unknown := set(migrations) - set(loader.graph.nodes):
        raise BackupError(
            f"{subject} is from a later release of gpuplan: it has the migration {'.'.join(max(unknown))!r}, "
            "which this one does not know. Use that release or a newer one."
        )
    needed = {earlier for key in migrations for earlier in loader.graph.forwards_plan(key)}
    if missing := needed - set(migrations):
        raise Damaged(f"its migrations skip {'.'.join(min(missing))}")
    state = loader.graph.make_state(list(migrations))
    models = state.apps.get_models(include_auto_created=True)
    return {each._meta.db_table: each for each in models if each._meta.managed and not each._meta.proxy}


def migrate_to(migrations: Collection[MigrationKey] | None = None) -> None:
    """Apply these migrations, or with None all, inside the caller's transaction."""

    def run_deferred_checks(action: str, *_: Any) -> None:
        # PostgreSQL alters no table whose deferred checks are still to run.
        if action == "apply_success" and connection.vendor == "postgresql":
            connection.check_constraints()

    executor = MigrationExecutor(connection, run_deferred_checks)
    leaves = executor.loader.graph.leaf_nodes()
    plan = [
        (step, False)
        for step, _ in executor.migration_plan(leaves)
        if migrations is None or (step.app_label, step.name) in migrations
    ]
    if plan:
        state = executor.migrate(leaves, plan)
        if migrations is None:
            state.clear_delayed_apps_cache()
            emit_post_migrate_signal(0, False, connection.alias, apps=state.apps, plan=plan)


def own_tables() -> list[str]:
    """gpuplan's tables, including those of a later release, but no others in the same database."""
    ours, recorded = {app.label for app in apps.get_app_configs()}, {app for app, _ in applied_migrations()}
    if recorded - ours and not is_installed():
        raise BackupError("This database belongs to another Django project. Give gpuplan one of its own.")
    prefixes = tuple(f"{label}_" for label in ("django", *ours, *recorded))
    return [name for name in connection.introspection.table_names() if name.startswith(prefixes)]


def tables_with_data() -> list[str]:
    with connection.cursor() as cursor:
        return [
            name
            for name in own_tables()
            if not name.startswith(SELF_FILLED)
            and cursor.execute(f"SELECT 1 FROM {connection.ops.quote_name(name)} LIMIT 1").fetchone()
        ]


def make_empty(migrations: list[MigrationKey], models: Models) -> None:
    """Leaves exactly these tables, without even the rows that migrations ship.

    Tables that fit already are kept, and with them an operator's grants and views.
    """
    tables = {*models, MigrationRecorder.Migration._meta.db_table}
    if set(applied_migrations()) != set(migrations) or set(own_tables()) != tables:
        _on_all(own_tables(), sqlite="DROP TABLE", postgresql="DROP TABLE")
        migrate_to(migrations)
    _on_all(models, sqlite="DELETE FROM", postgresql="TRUNCATE")


def _on_all(tables: Collection[str], **commands: str) -> None:
    """PostgreSQL takes tables that point to each other in one statement. Nothing cascades to others."""
    names = list(map(connection.ops.quote_name, tables))
    with connection.cursor() as cursor:
        for group in names if connection.vendor == "sqlite" else filter(None, [", ".join(names)]):
            cursor.execute(f"{commands[connection.vendor]} {group}")


def last_id(model: type[Model]) -> int:
    """The highest id that the table has given out, or 0."""
    table, key = model._meta.db_table, model._meta.pk
    if not isinstance(key, AutoField):
        return 0
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.execute("SELECT seq FROM sqlite_sequence WHERE name = %s", [table])
        else:
            query = "SELECT pg_sequence_last_value(pg_get_serial_sequence(%s, %s))"
            cursor.execute(query, [connection.ops.quote_name(table), key.column])
        (number,) = cursor.fetchone() or [0]
    return number or 0


def skip_ids(model: type[Model], *, up_to: int) -> None:
    """New rows get ids above `up_to`, and above those in use."""
    table, key, quote = model._meta.db_table, model._meta.pk, connection.ops.quote_name
    if not isinstance(key, AutoField):
        return
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT max({quote(key.column or '')}) FROM {quote(table)}")
        if not (number := max(up_to, cursor.fetchone()[0] or 0, last_id(model))):
            return
        if connection.vendor == "sqlite":
            cursor.execute("DELETE FROM sqlite_sequence WHERE name = %s", [table])
            cursor.execute("INSERT INTO sqlite_sequence (name, seq) VALUES (%s, %s)", [table, number])
        else:
            query = "SELECT setval(pg_get_serial_sequence(%s, %s), %s)"
            cursor.execute(query, [quote(table), key.column, number])
