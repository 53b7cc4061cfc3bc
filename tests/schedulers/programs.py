"""Runs the programs of a scheduler, in a folder of its own."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

NODES, GPUS = ("n1", "n2", "n3", "n4"), 8
# .ci/run installs Kubernetes there.
PROGRAMS = os.pathsep.join(
    [os.environ["PATH"], "/usr/sbin", str(Path(__file__).parents[2] / ".venv/servers/bin")]
)


def free_ports(number):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(number)]
        return [each.getsockname()[1] for each in sockets]


@dataclass
class Tools:
    folder: Path
    environment: dict
    stack: ExitStack

    def run(self, *command, typed=None, check=True):
        done = subprocess.run(
            command,
            env=self.environment,
            cwd=self.folder,
            input=typed,
            text=True,
            capture_output=True,
            timeout=120,
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def start(self, *command):
        log = self.stack.enter_context((self.folder / "servers.log").open("a"))
        process = subprocess.Popen(command, env=self.environment, cwd=self.folder, stdout=log, stderr=log)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process


@contextmanager
def tools(folder, programs, **variables):
    if missing := [name for name in programs if not shutil.which(name, path=PROGRAMS)]:
        pytest.skip(f"{missing[0]} is not installed")
    with ExitStack() as stack:
        yield Tools(folder, {"PATH": PROGRAMS, "HOME": str(folder), **variables}, stack)
