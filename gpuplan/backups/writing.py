"""Making a backup while gpuplan runs. It changes nothing, and so also serves before an upgrade."""

import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import IO

from django.conf import settings
from django.db import connection, transaction
from django.db.models import Model
from django.utils.crypto import salted_hmac

from core.files import sync_folder
from gpuplan import __version__
from gpuplan.backups import archive, files, schema, values
from gpuplan.backups.archive import BackupError, Manifest, TableInfo

# Few, since one row may hold a whole plan.
ROWS_IN_MEMORY = 100
FASTEST_PACKING = 1
# What is alive now is untrue by the time of a restore, and a session's key would sign its reader in.
# Stored results are computed again.
LEFT_EMPTY = ("gpuplan_process", "django_session", "planner_storedresult")


def back_up(path: Path, *, now: datetime) -> Manifest:
    _require_installation()
    with (
        _atomic_file(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=FASTEST_PACKING) as zipped,
        _snapshot(),
    ):
        migrations = schema.applied_migrations()  # The first read fixes the snapshot.
        # A file is stored before its row, so by now every file that the snapshot names is whole.
        num_files = _write_files(zipped)
        models = schema.models_after(migrations, subject="The database")
        tables = {name: _write_table(zipped, model) for name, model in sorted(models.items())}
        key = fingerprint(settings.SECRET_KEY)
        manifest = Manifest(__version__, now, key, migrations, tables, num_files, archive.FORMAT)
        zipped.writestr(archive.MANIFEST, json.dumps(asdict(manifest), default=str))
    return manifest


def fingerprint(secret_key: str) -> str:
    return salted_hmac("gpuplan.backup", "", secret_key, algorithm="sha256").hexdigest()[:16]


def _require_installation() -> None:
    """A mistyped GPUPLAN_HOME must not yield a backup of nothing."""
    name = connection.settings_dict["NAME"]
    if (connection.vendor == "sqlite" and not Path(name).exists()) or not schema.is_installed():
        raise BackupError(f"There is no installation in {name}. Check GPUPLAN_HOME and DATABASE_URL.")


@contextmanager
def _snapshot() -> Iterator[None]:
    """All reads see one moment, and no writer waits for them."""
    if connection.vendor == "sqlite":
        # `atomic` would take the one write lock.
        connection.cursor().execute("BEGIN DEFERRED")
        try:
            yield
        finally:
            connection.rollback()
    else:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            schema.lift_time_limits()
            yield


def _write_files(zipped: zipfile.ZipFile) -> int:
    folder, written = Path(settings.DATA_FOLDER), 0
    # A key from the environment is the operator's to keep.
    if not os.environ.get("GPUPLAN_SECRET_KEY"):
        zipped.writestr(archive.FILES + archive.SECRET_KEY, settings.SECRET_KEY)
        written += 1
    for name in files.files_to_keep(folder):
        try:
            source = (folder / name).open("rb")
        except FileNotFoundError:  # Somebody has just discarded it.
            continue
        with source, zipped.open(archive.FILES + name, "w", force_zip64=True) as member:
            shutil.copyfileobj(source, member, archive.BLOCK_BYTES)
        written += 1
    return written


def _write_table(zipped: zipfile.ZipFile, model: type[Model]) -> TableInfo:
    columns, num_rows = model._meta.local_concrete_fields, 0
    rows = model._base_manager.order_by("pk").values_list(*map(values.selected, columns))
    if model._meta.db_table in LEFT_EMPTY:
        rows = rows.none()
    encode = json.JSONEncoder(separators=(",", ":"), default=values.to_json).encode
    with zipped.open(archive.member_of(model._meta.db_table), "w", force_zip64=True) as member:
        for row in rows.iterator(ROWS_IN_MEMORY):
            member.write(f"{encode(row)}\n".encode())
            num_rows += 1
    return TableInfo([str(each.column) for each in columns], num_rows, schema.last_id(model))


@contextmanager
def _atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """The file is for its owner alone, and gets its name once it is on the disk."""
    try:
        path = path.resolve()
        if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or archive.is_backup(path))):
            raise BackupError(f"{path} exists and is not a backup, so it is left alone. Choose another name.")
        handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".draft")
    except OSError as error:
        raise BackupError(f"{path} cannot be written: {error.strerror}.") from None
    try:
        with os.fdopen(handle, "wb") as file:
            yield file
            file.flush()
            os.fsync(handle)
        Path(draft).replace(path)
        sync_folder(path.parent)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        raise BackupError(f"No backup was made: {cause}.") from None
    finally:
        Path(draft).unlink(missing_ok=True)
