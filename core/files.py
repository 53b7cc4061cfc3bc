"""Keeping a file that a user has sent."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from core.errors import Conflict


def store(target: Path, chunks: Iterable[bytes]) -> None:
    """Write the whole file to the disk, or write nothing and raise Conflict."""
    draft = target.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        target.parent.mkdir(exist_ok=True)
        with draft.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
        sync_folder(target.parent)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise Conflict(f"The file could not be stored: {error.strerror}.", code="storage") from None


def sync_folder(folder: Path) -> None:
    """Flush the folder, so that its new names outlast a power cut."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
