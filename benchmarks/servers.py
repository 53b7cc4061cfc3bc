"""A real PostgreSQL and a real Redis on loopback, each with a folder of its own, for benchmarks and tests."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psycopg
import redis
from psycopg import sql

from benchmarks.live import wait_for


class NotInstalled(Exception):
    pass


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@dataclass
class Daemon:
    """It can be killed and started again, on the same port and with the same files."""

    folder: Path
    command: list[str]
    port: int
    account: dict[str, Any] = field(default_factory=dict)

    def start(self) -> None:
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, stdout=log, stderr=log, process_group=0, **self.account
            )
        wait_for(self._is_up, f"{self.command[0]} to answer", seconds=60)

    def kill(self) -> None:
        """As a power cut would: nothing gets to tidy up."""
        self.process.send_signal(signal.SIGSTOP)  # So that it starts no child meanwhile.
        pid = self.process.pid
        listing = Path(f"/proc/{pid}/task/{pid}/children")
        for child in listing.read_text().split() if listing.exists() else []:
            with suppress(ProcessLookupError):
                os.kill(int(child), signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def answers(self) -> bool:
        raise NotImplementedError

    def _is_up(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.command[0]} stopped:\n{(self.folder / 'log').read_text()[-2000:]}")
        return self.answers()


class PostgreSQL(Daemon):
    def url(self, database: str = "postgres") -> str:
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def create_database(self, name: str) -> str:
        """Returns its address."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        return self.url(name)

    def answers(self) -> bool:
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True
        return False


class Redis(Daemon):
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}/0"

    def answers(self) -> bool:
        with suppress(redis.ConnectionError), socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0 and bool(redis.from_url(self.url()).ping())
        return False


def _memory() -> Path | None:
    """A folder in memory, if it has room. On a disk, deleting a few databases' files can take a minute."""
    folder = Path("/dev/shm")
    return folder if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > 4 * 2**30 else None


@contextmanager
def running_postgresql(*, fsync: bool = False) -> Iterator[PostgreSQL]:
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb = shutil.which("initdb", path=os.pathsep.join([*map(str, debian), *os.get_exec_path()]))
    if initdb is None:
        raise NotInstalled("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory(prefix="gpuplan-postgresql-", dir=None if fsync else _memory()) as name:
        account: dict[str, Any] = {}
        if os.geteuid() == 0:  # PostgreSQL refuses root.
            account = {"user": "postgres", "group": "postgres", "extra_groups": []}
            shutil.chown(name, "postgres")
        create = [initdb, "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C.UTF-8"]
        subprocess.run([*create, "--no-sync"], cwd=name, check=True, capture_output=True, **account)
        port = free_port()
        command = [str(Path(initdb).with_name("postgres")), "-D", "data", "-p", str(port), "-k", ""]
        command += ["-c", "listen_addresses=127.0.0.1", *([] if fsync else ["-F"])]
        server = PostgreSQL(Path(name), command, port, account)
        server.start()
        try:
            yield server
        finally:
            server.process.send_signal(signal.SIGQUIT)
            server.process.wait()


@contextmanager
def running_redis() -> Iterator[Redis]:
    """It keeps nothing on disk, so a restart loses every message."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise NotInstalled("Redis is not installed")
    with tempfile.TemporaryDirectory(prefix="gpuplan-redis-") as name:
        port = free_port()
        server = Redis(Path(name), [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""], port)
        server.start()
        try:
            yield server
        finally:
            server.process.kill()
            server.process.wait()
