"""The processes that `gpuplan serve` starts."""

import socket
import sys
from collections.abc import Sequence

from gpuplan.models import ProcessRole
from gpuplan.supervisor import Child

WEB = "web"
PARTS = (WEB, *ProcessRole.values)
# Each worker would warn about root in six lines. `serve` says it once.
QUIET_ROOT = "-Wignore:You're running the worker with superuser privileges"
CELERY = [sys.executable, QUIET_ROOT, "-m", "celery", "--quiet", "--app", "gpuplan.celery"]
GUNICORN = [sys.executable, "-m", "gunicorn", "gpuplan.wsgi", "--config=python:gpuplan.operations.gunicorn"]


def web_server(listener: socket.socket, processes: int, counters_folder: str) -> Child:
    command = [*GUNICORN, "--bind", f"fd://{listener.fileno()}", "--workers", str(processes)]
    if processes > 1:
        command += ["--env", f"PROMETHEUS_MULTIPROC_DIR={counters_folder}"]
    return Child("web server", command, inherited_files=(listener.fileno(),))


def background(parts: Sequence[str]) -> list[Child]:
    return [_clock() if part == ProcessRole.CLOCK else _worker(part) for part in parts if part != WEB]


def _worker(queue: str) -> Child:
    command = [*CELERY, "--skip-checks", "worker", "--queues", queue, "--hostname", queue, "--pool", "solo"]
    command += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    return Child(f"{queue} worker", command, part=queue)


def _clock() -> Child:
    # The schedule is kept in memory: every entry repeats within minutes.
    command = [*CELERY, "--skip-checks", "beat", "--scheduler", "celery.beat:Scheduler"]
    return Child("clock", command, part=ProcessRole.CLOCK)
