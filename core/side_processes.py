"""Management commands that a worker starts beside itself, for work that would hold up its queue."""

import fcntl
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

from django.conf import settings

logger = logging.getLogger(__name__)

NICENESS = 10

# Each one's standard input stays open for as long as it is listed here.
_children: dict[str, subprocess.Popen[bytes]] = {}


def start_side_process(name: str, *command: str) -> subprocess.Popen[bytes] | None:
    """Start a management command at a low priority, unless any worker's process of this name is running."""
    if (earlier := _children.get(name)) and earlier.poll() is None:
        return None
    if earlier:
        _children.pop(name).communicate()
        if earlier.returncode:
            logger.warning("The process for %s stopped (exit status %s).", name, earlier.returncode)
    with Path(settings.DATA_FOLDER, f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        # The child inherits the lock, and so holds it until it ends, however it ends.
        child = _children[name] = subprocess.Popen(
            [sys.executable, "-m", "django", *command], stdin=subprocess.PIPE, pass_fds=[lock.fileno()]
        )
    os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)
    return child


def end_with_worker() -> None:
    """Call this in the command. The worker's end, even by SIGKILL, closes the standard input."""

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        os._exit(1)

    threading.Thread(target=watch, name="worker watch", daemon=True).start()
