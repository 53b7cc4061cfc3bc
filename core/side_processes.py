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


def start_side_process(name: str, *command: str) -> subprocess.Popen[bytes] | None:
    """Start a management command at a low priority, unless any worker's process of this name is running."""
    with Path(settings.DATA_FOLDER, f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        # The child inherits the lock, and so holds it until it ends, however it ends.
        child = subprocess.Popen(
            [sys.executable, "-m", "django", *command], stdin=subprocess.PIPE, pass_fds=[lock.fileno()]
        )
    os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)
    threading.Thread(target=_wait_for, args=(name, child), name=f"{name} watch", daemon=True).start()
    return child


def _wait_for(name: str, child: subprocess.Popen[bytes]) -> None:
    """Keep the child's standard input open for as long as it runs, and leave no zombie."""
    with child:
        if status := child.wait():
            logger.warning("The process for %s stopped (exit status %s).", name, status)


def end_with_worker() -> None:
    """Call this in the command. The worker's end, even by SIGKILL, closes the standard input."""

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        os._exit(1)

    threading.Thread(target=watch, name="worker watch", daemon=True).start()
