"""The data folder's side of a backup: which files belong in one, and putting them back."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from core.files import sync_folder
from gpuplan import home
from gpuplan.backups.archive import FOLDERS, KEPT_FILE, SECRET_KEY, Archive, BackupError, Damaged

STAGE = "restoring"
MAX_KEY_BYTES = 1000


def files_to_keep(folder: Path) -> list[str]:
    """The data folder's files, other than the database and the key."""
    paths = (path for name in FOLDERS for path in (folder / name).glob("*") if path.is_file())
    names = (path.relative_to(folder).as_posix() for path in paths if path.suffix != ".draft")
    return sorted(filter(KEPT_FILE.fullmatch, names))


@contextmanager
def unpacked(archive: Archive, folder: Path) -> Iterator[Path]:
    """Yields a folder inside `folder` with the archive's files, all read to their ends."""
    stage = folder / STAGE
    shutil.rmtree(stage, ignore_errors=True)  # Of a restore that was killed.
    needed, free = sum(archive.file_sizes.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise BackupError(f"Its files need {needed // 2**20:,} MB, and {folder} has {free // 2**20:,} MB.")
    stage.mkdir(mode=0o700)
    try:
        for name in archive.file_sizes:
            (path := stage / name).parent.mkdir(exist_ok=True)
            path.touch(mode=0o600)
            with path.open("wb") as file:
                file.writelines(archive.blocks(name))
                file.flush()
                os.fsync(file.fileno())
        if SECRET_KEY in archive.file_sizes:
            _check_key(stage / SECRET_KEY)
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _check_key(path: Path) -> None:
    """Refuse a damaged key, with which no command would start again."""
    key = path.read_text(errors="replace").strip() if path.stat().st_size <= MAX_KEY_BYTES else ""
    if not key or "\N{REPLACEMENT CHARACTER}" in key:
        raise Damaged("its secret key is not one")


def put_in_place(stage: Path, folder: Path, undo: ExitStack) -> None:
    """Move the unpacked files into the data folder, just before the commit. `undo` can take that back.

    Files are named by content or at random, so the old rows keep theirs if the power fails now. The demo's
    marker must be gone by then: tomorrow's demo would erase whatever lies beside it.
    """
    for name in (home.DEMO_MARKER, *files_to_keep(stage), SECRET_KEY):
        new, path = stage / name, folder / name
        if name == SECRET_KEY and not new.exists():
            continue
        if path.exists():
            old = stage / f"old-{name.replace('/', '-')}"
            shutil.move(path, old)
            undo.callback(shutil.move, old, path)
        if new.exists():
            path.parent.mkdir(exist_ok=True)
            shutil.move(new, path)
            undo.callback(path.unlink)
    for each in (folder, *(folder / name for name in FOLDERS)):
        if each.is_dir():
            sync_folder(each)


def remove_all_but(names: set[str], folder: Path) -> None:
    for name in set(files_to_keep(folder)) - names:
        with suppress(OSError):  # The restore stands, and no row names this file.
            (folder / name).unlink()
