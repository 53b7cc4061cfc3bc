"""The backup file: a zip with a manifest, a line of JSON for each row, and the data folder's files."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec

from core.text import count

MigrationKey = tuple[str, str]

FORMAT = 1
MANIFEST = "gpuplan-backup.json"
FILES = "files/"
FOLDERS = ("uploads", "invoices", "logs")
SECRET_KEY = "secret-key"
# All that a restore may write, from the data folder down.
KEPT_FILE = re.compile(rf"{SECRET_KEY}|({'|'.join(FOLDERS)})/\w[\w.-]{{0,199}}", re.ASCII)
MAX_MANIFEST_BYTES = 10 * 2**20
MAX_ROW_BYTES = 2**30  # Neither database stores a longer value.
MAX_ID = 2**62
BLOCK_BYTES = 2**20
# What zipfile and json raise for bytes that are not what they should be.
UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)


class BackupError(Exception):
    """Its text is for the operator."""


class Damaged(BackupError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The backup is damaged: {cause}.")


@dataclass(frozen=True)
class TableInfo:
    columns: list[str]
    num_rows: int
    # The highest ever given out, so that the ids of deleted rows stay unused.
    last_id: Annotated[int, msgspec.Meta(ge=0, le=MAX_ID)]


@dataclass(frozen=True)
class Manifest:
    release: str
    made_at: datetime
    key_fingerprint: str
    migrations: list[MigrationKey]
    tables: dict[str, TableInfo]
    num_files: int
    format: int

    @property
    def contents(self) -> str:
        num_rows = sum(table.num_rows for table in self.tables.values())
        return f"{count(num_rows, 'row')} and {count(self.num_files, 'file')}"


def member_of(table: str) -> str:
    return f"tables/{table}.jsonl"


def is_backup(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as zipped:
            return MANIFEST in zipped.namelist()
    except UNREADABLE:
        return False


class Archive:
    """A backup that is open for reading. Nothing in it is trusted."""

    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self.zipped = zipped
        self.manifest = self._read_manifest()
        members = zipped.infolist()
        sizes = {each.filename: each.file_size for each in members}
        files = [name.removeprefix(FILES) for name in sizes if name.startswith(FILES)]
        self.file_sizes = {name: sizes[FILES + name] for name in files if KEPT_FILE.fullmatch(name)}
        expected = {MANIFEST, *map(member_of, self.manifest.tables)}
        if strange := sizes.keys() - expected - {FILES + name for name in self.file_sizes}:
            raise Damaged(f"{min(strange)!r} does not belong in it")
        if missing := expected - sizes.keys():
            raise Damaged(f"it lacks {min(missing)!r}")
        if len(self.file_sizes) != self.manifest.num_files:
            raise Damaged(f"it has {len(self.file_sizes)} of its {self.manifest.num_files} files")
        if len(sizes) != len(members):
            raise Damaged("it has two parts of one name")

    def rows(self, table: str) -> Iterator[Any]:
        found, expected = 0, self.manifest.tables[table].num_rows
        with self._reading(member_of(table)) as member:
            while found <= expected and (line := member.readline(MAX_ROW_BYTES)):
                found += 1
                yield json.loads(line)
        if found != expected:
            raise Damaged(f"{table} does not have the {expected:,} rows that it should")

    def blocks(self, file: str) -> Iterator[bytes]:
        with self._reading(FILES + file) as member:
            while block := member.read(BLOCK_BYTES):
                yield block

    @contextmanager
    def _reading(self, name: str) -> Iterator[Any]:
        """zipfile compares the checksum when it reaches the end."""
        if self.zipped.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Damaged(f"{name} is packed in another way than gpuplan's")
        try:
            with self.zipped.open(name) as member:
                yield member
        except (*UNREADABLE, OSError) as error:
            raise Damaged(f"{name} cannot be read ({error})") from None

    def _read_manifest(self) -> Manifest:
        if MANIFEST not in self.zipped.namelist():
            raise BackupError(f"{self.zipped.filename} is not a backup of gpuplan.")
        with self._reading(MANIFEST) as member:
            found = json.loads(member.read(MAX_MANIFEST_BYTES))
        try:
            if found["format"] > FORMAT:
                raise BackupError("A later release of gpuplan made this backup. Restore it with that one.")
            return msgspec.convert(found, Manifest)
        except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
            raise Damaged(f"its manifest is not in order ({error!r})") from None


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    try:
        zipped = zipfile.ZipFile(path)
    except OSError as error:
        raise BackupError(f"{path} cannot be read: {error.strerror}.") from None
    except UNREADABLE:
        raise BackupError(f"{path} is not a backup of gpuplan, or its end is missing.") from None
    with zipped:
        yield Archive(zipped)
