"""Starts child processes, restarts those that die, and stops them all together."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

GRACE_SECONDS = 3
# A child that dies this often, this soon after its start, is misconfigured: restarting will not help.
MAX_EARLY_DEATHS = 3
EARLY_SECONDS = 10
PR_SET_PDEATHSIG = 1


class ChildFailed(Exception):
    pass


@dataclass
class Child:
    name: str
    command: list[str]
    inherited_files: tuple[int, ...] = ()
    early_deaths: int = 0

    def start(self) -> None:
        self.started_at = time.monotonic()
        self.process = subprocess.Popen(
            self.command,
            stdin=subprocess.DEVNULL,
            pass_fds=self.inherited_files,
            process_group=0,  # Ctrl-C reaches the supervisor alone, which then stops the children.
            preexec_fn=_die_with_parent,
        )

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


def supervise(children: list[Child], *, on_tick: Callable[[], None]) -> None:
    """Run until SIGTERM, SIGINT or SIGHUP. Raises ChildFailed when a child cannot stay up."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    started = []
    try:
        for child in children:
            child.start()
            started.append(child)
        while not stop.wait(0.2):
            for child in children:
                if child.process.poll() is not None:
                    _restart(child)
            on_tick()
    finally:
        _stop(started)


def _restart(child: Child) -> None:
    child.signal_group(signal.SIGKILL)
    status = child.process.returncode
    failed_early = status > 0 and time.monotonic() - child.started_at < EARLY_SECONDS
    child.early_deaths = child.early_deaths + 1 if failed_early else 0
    if child.early_deaths >= MAX_EARLY_DEATHS:
        raise ChildFailed(f"The {child.name} keeps stopping (exit status {status}); its messages are above.")
    print(f"The {child.name} stopped (exit status {status}); starting it again.", file=sys.stderr)
    child.start()


def _stop(children: list[Child]) -> None:
    for child in children:
        child.signal_group(signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0, deadline - time.monotonic()))
        child.signal_group(signal.SIGKILL)
        child.process.wait()


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
