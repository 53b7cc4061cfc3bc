import fcntl
import ipaddress
import os
import socket
import tempfile
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError
from django.db import Error, close_old_connections, connection
from django.utils import timezone

from core.models import Role, User
from gpuplan import processes
from gpuplan.database import require_current
from gpuplan.demo.lifecycle import leave_demo, prepare_demo
from gpuplan.models import ProcessRole
from gpuplan.operations.heartbeat import record_process, remove_process
from gpuplan.supervisor import Child, ChildFailed, supervise
from planner.plans import solver_lease


class Command(BaseCommand):
    help = "Run the dashboard, its four workers and its clock, or some of them."
    announced = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--demo", action="store_true", help="an invented company, in its own data folder")
        parser.add_argument("--port", type=int, default=8000, help="default: 8000")
        parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
        parser.add_argument(
            "--only",
            type=_parts,
            metavar="PART[,PART]",
            help=f"of {', '.join(processes.PARTS)}; a queue that is named twice gets two workers",
        )
        parser.add_argument(
            "--web-processes", type=int, default=1, metavar="N", help="8 threads each; default: 1"
        )

    def handle(self, *args: Any, demo: bool, host: str, port: int, **options: Any) -> None:
        only, web_processes = options["only"], options["web_processes"]
        if demo and not _is_loopback(host):
            raise CommandError("The demo signs people in without a password, so it listens on loopback only.")
        if web_processes < 1:
            raise CommandError("--web-processes must be at least 1.")
        wanted = only or processes.PARTS
        is_alone = demo or (connection.vendor == "sqlite" and not only)
        self.announced = ProcessRole.SOLVE not in wanted
        with _lock_data_folder(is_alone), ExitStack() as held:
            listener = held.enter_context(_listen(host, port)) if processes.WEB in wanted else None
            _prepare_database(demo=demo, is_alone=is_alone)
            self._print(f"Data folder: {settings.DATA_FOLDER}")
            if os.geteuid() == 0:
                self._print("It runs as root. Outside a container, give it a user of its own.")
            children = processes.background(wanted)
            if listener:
                counters = held.enter_context(tempfile.TemporaryDirectory(prefix="gpuplan-counters-"))
                children.insert(0, processes.web_server(listener, web_processes, counters))
                self._announce_address(host, listener.getsockname()[1])
            try:
                supervise(children, on_tick=self._announce_solver, on_start=_register, on_end=_unregister)
            except ChildFailed as failure:
                raise CommandError(failure) from None

    def _announce_address(self, host: str, port: int) -> None:
        self.address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        os.environ.setdefault("GPUPLAN_URL", self.address)
        if not User.objects.filter(role=Role.ADMIN, is_active=True).exists():
            self._print("There is no admin yet. In another terminal, run: gpuplan createadmin NAME")
        self._print(f"gpuplan is at {self.address}/ (Ctrl-C stops it)")

    def _announce_solver(self) -> None:
        with suppress(Error):
            close_old_connections()
            if not self.announced and solver_lease.solver_is_alive(now=timezone.now()):
                self.announced = True
                self._print("The optimizer is ready.")

    def _print(self, line: str) -> None:
        self.stdout.write(line)
        self.stdout.flush()


def _prepare_database(*, demo: bool, is_alone: bool) -> None:
    if demo:
        prepare_demo(now=timezone.now())
    else:
        require_current()
        leave_demo()
    if is_alone:
        solver_lease.forget_solver()


def _register(child: Child) -> None:
    """Record a child at once: its own first heartbeat takes seconds, in which pages would miss it."""
    if child.part:
        with suppress(Error):
            record_process([child.part], child.process.pid, is_ready=False, now=timezone.now())


def _unregister(child: Child) -> None:
    with suppress(Error):
        remove_process(child.process.pid)


def _parts(text: str) -> Sequence[str]:
    named = [name.strip() for name in text.split(",")]
    if unknown := [name for name in named if name not in processes.PARTS]:
        raise ArgumentTypeError(f"“{unknown[0]}” is not one of {', '.join(processes.PARTS)}")
    return named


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


def _lock_data_folder(is_alone: bool) -> IO[str]:
    lock: IO[str] = (settings.DATA_FOLDER / "serve.lock").open("w+")
    try:
        fcntl.flock(lock, (fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise CommandError(f"gpuplan is already serving from {settings.DATA_FOLDER}.") from None
    return lock
