"""Keeping a file that a user has sent."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from core.errors import Conflict


def store(target: Path, chunks: Iterable[bytes]) -> None:
    """When it returns the whole file is on the disk. Otherwise nothing of it is, and it raises Conflict."""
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
    """So that its new names outlast a power cut."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
