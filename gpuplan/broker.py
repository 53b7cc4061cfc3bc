"""The embedded broker: kombu's folder of files, in which a worker never finds half a message."""

import time
import uuid
from pathlib import Path
from typing import Any

from kombu.transport import filesystem
from kombu.utils.json import dumps


class AtomicChannel(filesystem.Channel):
    # Its two base classes name the second argument differently.
    def _put(self, queue: str, message: Any, **options: Any) -> None:  # type: ignore[override]
        """kombu writes in place, and a worker that reads an empty file stops."""
        name = f"{round(time.monotonic() * 1000)}_{uuid.uuid4()}"
        draft = Path(self.data_folder_out) / f"{name}.draft"
        try:
            draft.write_text(dumps(message), encoding="utf-8")
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        draft.replace(draft.with_name(f"{name}.{queue}.msg"))


class Transport(filesystem.Transport):
    Channel = AtomicChannel
