"""The data folder: embedded database, broker and secret key."""

import os
import secrets
import sqlite3
import stat
import tempfile
from contextlib import closing, suppress
from pathlib import Path

DATABASE_FILE = "gpuplan.sqlite3"
DEMO_MARKER = "demo-day"


def data_folder() -> Path:
    if named := os.environ.get("GPUPLAN_HOME"):
        return Path(named).expanduser().resolve()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "gpuplan"


def demo_folder() -> Path:
    """Where the demo lives. It is emptied every day, so it is never a folder with real data."""
    folder = data_folder()
    usable = "GPUPLAN_HOME" in os.environ and ((folder / DEMO_MARKER).exists() or not _holds_data(folder))
    return folder if usable else folder / "demo"


def is_demo(folder: Path) -> bool:
    """Whether the database in use is one that the demo made. Anyone can set a variable or touch a file."""
    if os.environ.get("DATABASE_URL") or not (folder / DEMO_MARKER).exists():
        return False
    try:
        return _has_row(folder, "SELECT 1 FROM core_installation WHERE is_demo")
    except sqlite3.Error:
        return False


def _holds_data(folder: Path) -> bool:
    try:
        query = "SELECT 1 FROM core_user UNION ALL SELECT 1 FROM fleet_site LIMIT 1"
        return (folder / DATABASE_FILE).exists() and _has_row(folder, query)
    except sqlite3.Error:
        return True


def _has_row(folder: Path, query: str) -> bool:
    address = f"{(folder / DATABASE_FILE).absolute().as_uri()}?mode=rw"  # It must not create the file.
    with closing(sqlite3.connect(address, uri=True)) as database:
        return database.execute(query).fetchone() is not None


def create(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    mode = folder.stat().st_mode
    # One that was made by hand may be open to others. A sticky one, such as /tmp, is not ours alone.
    if mode & (stat.S_IRWXG | stat.S_IRWXO) and not mode & stat.S_ISVTX:
        with suppress(PermissionError):  # A container's volume may belong to root.
            folder.chmod(0o700)
    (folder / "broker" / "messages").mkdir(parents=True, exist_ok=True)


def secret_key(folder: Path) -> str:
    """The installation's key, made on first use."""
    path = folder / "secret-key"
    if not path.exists():
        # Linking a finished file: processes that start together agree on one whole key.
        with tempfile.NamedTemporaryFile("w", dir=folder) as draft:
            draft.write(secrets.token_urlsafe(50))
            draft.flush()
            with suppress(FileExistsError):
                os.link(draft.name, path)
    return path.read_text().strip()
