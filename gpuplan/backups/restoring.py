"""Restoring a backup, in one transaction: migrate to where it was made, load it, and migrate on."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from django.apps import apps
from django.conf import settings
from django.db import connection, transaction

from core.models import Installation
from core.services import audit
from fleet.models import Backend
from gpuplan import home
from gpuplan.backups import files, loading, schema
from gpuplan.backups.archive import SECRET_KEY, BackupError, Manifest, open_archive
from gpuplan.backups.writing import fingerprint
from planner.dispatch.services import launches_hold_after_restore
from planner.models import Job

# Checkpoints and outputs lie in folders named by job id. A new job must not find those of a job that was
# submitted after the backup.
JOB_IDS_SKIPPED = 1_000_000


@dataclass(frozen=True)
class Restored:
    manifest: Manifest
    holds_launches: bool
    has_same_key: bool


def restore(path: Path, *, replace: bool, now: datetime) -> Restored:
    """Raises BackupError, DatabaseError or OSError, and has then changed nothing."""
    folder = Path(settings.DATA_FOLDER)
    with open_archive(path) as archive, ExitStack() as held:
        manifest = archive.manifest
        models = schema.models_after(manifest.migrations, subject="This backup")
        loading.check_tables(archive, models)
        held.enter_context(_exclusive_access(folder))
        _require_empty(replace)
        stage = held.enter_context(files.unpacked(archive, folder))
        with ExitStack() as undo:
            _adopt_key(stage, undo)
            with _one_transaction():
                _require_empty(replace)  # Again, since unpacking takes a while.
                last_job_id = schema.last_id(Job) if Job._meta.db_table in schema.own_tables() else 0
                schema.make_empty(manifest.migrations, models)
                loading.load(archive, models)
                _migrate_to_latest(manifest, models)
                holds_launches = _prepare_for_use(manifest, last_job_id, now)
                files.put_in_place(stage, folder, undo)
            undo.pop_all()
        if replace:
            files.remove_all_but(set(archive.file_sizes), folder)
    return Restored(manifest, holds_launches, fingerprint(settings.SECRET_KEY) == manifest.key_fingerprint)


def _adopt_key(stage: Path, undo: ExitStack) -> None:
    """Switch to the backup's key: migrations encrypt secrets, and must use the one that stays."""
    if (stage / SECRET_KEY).exists() and not os.environ.get("GPUPLAN_SECRET_KEY"):
        undo.callback(setattr, settings, "SECRET_KEY", settings.SECRET_KEY)
        settings.SECRET_KEY = home.secret_key(stage)


@contextmanager
def _exclusive_access(folder: Path) -> Iterator[None]:
    """Refuse while gpuplan runs, and hold the lock of `serve` so that it cannot start meanwhile."""
    with (folder / "serve.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BackupError(f"gpuplan is running from {folder}. Stop it first.") from None
        if connection.vendor == "postgresql" and (others := _other_connections()):
            raise BackupError(
                f"This database is in use, from {', '.join(others)}. Stop gpuplan on every machine first."
            )
        yield


def _other_connections() -> list[str]:
    """Where they come from. Those of other roles, such as a monitor's, do not count."""
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT DISTINCT coalesce(host(client_addr), 'its own machine') FROM pg_stat_activity "
            "WHERE datname = current_database() AND usename = session_user "
            "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
        return sorted(address for (address,) in cursor)


def _require_empty(replace: bool) -> None:
    if (filled := schema.tables_with_data()) and not replace:
        raise BackupError(
            f"{connection.settings_dict['NAME']} holds data, for example in {filled[-1]}. "
            "To replace all of it, back it up and add --replace."
        )


@contextmanager
def _one_transaction() -> Iterator[None]:
    """SQLite alters tables only with its foreign keys off, which it cannot switch inside a transaction."""
    with connection.constraint_checks_disabled(), transaction.atomic():
        schema.lift_time_limits()
        yield


def _migrate_to_latest(manifest: Manifest, models: schema.Models) -> None:
    def skip_used_ids(tables: schema.Models) -> None:
        for name in tables.keys() & manifest.tables.keys():
            schema.skip_ids(tables[name], up_to=manifest.tables[name].last_id)

    skip_used_ids(models)
    schema.migrate_to()
    # SQLite alters a table by copying it, and forgets its counter.
    skip_used_ids({each._meta.db_table: each for each in apps.get_models(include_auto_created=True)})
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":  # Or the first pages would be planned for empty tables.
            cursor.execute(f"ANALYZE {', '.join(map(connection.ops.quote_name, schema.own_tables()))}")


def _prepare_for_use(manifest: Manifest, last_job_id: int, now: datetime) -> bool:
    """Log the restore, and hold launches if there is a back end. Returns whether they are held."""
    Installation.objects.update(is_demo=False)
    label = f"Backup of {manifest.made_at:%Y-%m-%d %H:%M %Z}, by release {manifest.release:.20}"
    audit.log_action("restored", "installation", label, by=None)
    if not Backend.objects.exists():
        return False
    schema.skip_ids(Job, up_to=max(last_job_id, schema.last_id(Job)) + JOB_IDS_SKIPPED)
    launches_hold_after_restore(made_at=manifest.made_at, now=now)
    return True
