"""Starts child processes, restarts those that die, and stops them all together."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

logger = logging.getLogger(__name__)

GRACE_SECONDS = 3
# A child that has never stayed up, and dies this often this soon, is misconfigured: restarting will not help.
MAX_EARLY_DEATHS = 3
EARLY_SECONDS = 10
PAUSE_SECONDS = 5  # One that has worked before may be waiting for a server or for disk.
PR_SET_PDEATHSIG = 1


class ChildFailed(Exception):
    pass


@dataclass
class Child:
    name: str
    command: list[str]
    inherited_files: tuple[int, ...] = ()
    early_deaths: int = 0
    part: str = ""
    has_worked: bool = False
    restart_at: float | None = None

    def start(self) -> None:
        self.started_at, self.restart_at = time.monotonic(), None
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


def supervise(
    children: list[Child],
    *,
    on_tick: Callable[[], None],
    on_start: Callable[[Child], None] = lambda child: None,
    on_end: Callable[[Child], None] = lambda child: None,
) -> None:
    """Run until SIGTERM, SIGINT or SIGHUP. Raises ChildFailed when a child cannot stay up."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    started = []
    try:
        for child in children:
            child.start()
            started.append(child)
            on_start(child)
        while not stop.wait(0.2):
            for child in children:
                if child.restart_at is None and child.process.poll() is not None:
                    on_end(child)
                    _plan_restart(child)
                if child.restart_at is not None and child.restart_at <= time.monotonic():
                    child.start()
                    on_start(child)
            on_tick()
    finally:
        _stop([child for child in started if child.restart_at is None])
        for child in started:
            on_end(child)


def _plan_restart(child: Child) -> None:
    child.signal_group(signal.SIGKILL)
    status = child.process.returncode
    failed_early = status > 0 and time.monotonic() - child.started_at < EARLY_SECONDS
    child.has_worked |= not failed_early
    child.early_deaths = child.early_deaths + 1 if failed_early else 0
    keeps_stopping = child.early_deaths >= MAX_EARLY_DEATHS
    child.restart_at = time.monotonic() + (PAUSE_SECONDS if keeps_stopping else 0)
    if keeps_stopping and not child.has_worked:
        raise ChildFailed(f"The {child.name} keeps stopping (exit status {status}); its messages are above.")
    logger.warning("The %s stopped (exit status %s); starting it again.", child.name, status)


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
