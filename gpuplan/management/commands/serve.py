import fcntl
import ipaddress
import os
import socket
import sys
from argparse import ArgumentParser
from typing import IO, Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError
from django.db import connection
from django.utils import timezone

from core.models import Role, User
from gpuplan import home
from gpuplan.database import require_current
from gpuplan.demo.lifecycle import prepare_demo
from gpuplan.supervisor import Child, ChildFailed, supervise
from planner.services import solves

# Each worker would warn about root in six lines. `serve` says it once.
QUIET_ROOT = "-Wignore:You're running the worker with superuser privileges"
CELERY = [sys.executable, QUIET_ROOT, "-m", "celery", "--quiet", "--app", "gpuplan.celery"]
QUEUES = ("solve", "short", "long", "dispatch")


class Command(BaseCommand):
    help = "Run the dashboard, its four workers and its clock."
    announced = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--demo", action="store_true", help="an invented company, in its own data folder")
        parser.add_argument("--port", type=int, default=8000, help="default: 8000")
        parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")

    def handle(self, *args: Any, demo: bool, host: str, port: int, **options: Any) -> None:
        if demo and not _is_loopback(host):
            raise CommandError("The demo signs people in without a password, so it listens on loopback only.")
        with _lock_data_folder(), _listen(host, port) as listener:
            if demo:
                prepare_demo(now=timezone.now())
            else:
                require_current()
                # From here on the folder may hold real data, which a later demo must not erase.
                (settings.DATA_FOLDER / home.DEMO_MARKER).unlink(missing_ok=True)
            if connection.vendor == "sqlite":
                solves.forget_solver()
            port = listener.getsockname()[1]
            self.address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            os.environ.setdefault("GPUPLAN_URL", self.address)
            self.stdout.write(f"Data folder: {settings.DATA_FOLDER}")
            if os.geteuid() == 0:
                self.stdout.write("It runs as root. Outside a container, give it a user of its own.")
            if not User.objects.filter(role=Role.ADMIN, is_active=True).exists():
                self.stdout.write("There is no admin yet. In another terminal, run: gpuplan createadmin NAME")
            self.stdout.write(f"gpuplan is at {self.address}/ (Ctrl-C stops it)")
            self.stdout.flush()
            try:
                supervise(_children(listener), on_tick=self._announce_solver)
            except ChildFailed as failure:
                raise CommandError(failure) from None

    def _announce_solver(self) -> None:
        if not self.announced and solves.solver_is_alive(now=timezone.now()):
            self.announced = True
            self.stdout.write("The optimizer is ready.")
            self.stdout.flush()


def _children(listener: socket.socket) -> list[Child]:
    web = [sys.executable, "-m", "gunicorn", "gpuplan.wsgi", "--bind", f"fd://{listener.fileno()}"]
    web += ["--threads", "8", "--log-level", "warning", "--graceful-timeout", "2", "--timeout", "120"]
    worker = [
        *CELERY,
        "worker",
        "--pool",
        "solo",
        "--without-mingle",
        "--without-gossip",
        "--without-heartbeat",
    ]
    # The schedule is kept in memory: every entry repeats within seconds.
    clock = [*CELERY, "beat", "--scheduler", "celery.beat:Scheduler"]
    return [
        Child("web server", web, inherited_files=(listener.fileno(),)),
        *(Child(f"{queue} worker", [*worker, "--queues", queue, "--hostname", queue]) for queue in QUEUES),
        Child("clock", clock),
    ]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=512)
    except (OSError, OverflowError) as error:
        cause = os.strerror(number) if (number := getattr(error, "errno", 0) or 0) > 0 else error
        raise CommandError(f"Cannot listen on {host} port {port}: {cause}. Try another --port.") from None


def _lock_data_folder() -> IO[str]:
    lock: IO[str] = (settings.DATA_FOLDER / "serve.lock").open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise CommandError(f"gpuplan is already serving from {settings.DATA_FOLDER}.") from None
    return lock
