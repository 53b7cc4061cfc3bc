"""A real `gpuplan serve` in a folder of its own, with a small client, for benchmarks and tests."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.error import HTTPError

T = TypeVar("T")
GPUPLAN = (sys.executable, "-m", "gpuplan")
# Loopback must not go through a proxy that the environment may name.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(probe: Callable[[], T | None], what: str, seconds: float = 180, every: float = 0.05) -> T:
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}.")
        time.sleep(every)
    return found


@dataclass
class Server:
    process: "subprocess.Popen[bytes]"
    command: Sequence[str]
    environment: Mapping[str, str]
    folder: Path
    address: str = ""
    tokens: dict[str, str] = field(default_factory=dict)

    @property
    def log(self) -> str:
        return (self.folder / "serve.log").read_text()

    def run(self, *arguments: str, typed: str = "") -> str:
        options: dict[str, Any] = {"env": self.environment, "cwd": self.folder, "stdout": subprocess.PIPE}
        done = subprocess.run([*self.command, *arguments], input=typed, text=True, check=True, **options)
        return str(done.stdout).strip()

    def api(self, path: str, body: object = None, *, user: str = "admin", method: str | None = None) -> Any:
        """The answer's JSON, or None for a 404. A body makes it a POST."""
        data = None if body is None else json.dumps(body).encode()
        return self._ask(path, data, "application/json", user, method)

    def upload(self, kind: str, path: Path) -> Any:
        mark = uuid.uuid4().hex
        part = f"--{mark}\r\nContent-Disposition: form-data; name="
        head = f'{part}"kind"\r\n\r\n{kind}\r\n{part}"file"; filename="{path.name}"\r\n\r\n'
        data = head.encode() + path.read_bytes() + f"\r\n--{mark}--\r\n".encode()
        return self._ask("uploads/", data, f"multipart/form-data; boundary={mark}", "admin", None)

    def _ask(self, path: str, data: bytes | None, content_type: str, user: str, method: str | None) -> Any:
        if user not in self.tokens:
            self.tokens[user] = self.run("token", user)
        headers = {"Authorization": f"Bearer {self.tokens[user]}", "Content-Type": content_type}
        request = urllib.request.Request(f"{self.address}/api/v1/{path}", data, headers, method=method)
        try:
            with OPENER.open(request, timeout=60) as response:
                return json.load(response)
        except HTTPError as error:
            if error.code == 404:
                return None
            raise RuntimeError(f"{path} answered {error.code}: {error.read().decode()}") from None

    def wait_for_optimizer(self) -> None:
        wait_for(lambda: "The optimizer is ready." in self.log, "the workers to start", every=0.5)

    def settled_plan(self) -> Any:
        """The current plan, once no request waits and no search is going on."""

        def is_settled() -> bool:
            status = self.api("plans/status/")
            if status["error"]:
                raise RuntimeError(f"Planning failed: {status['error']}\n{self.log}")
            return bool(status["plan"]) and not (status["solve"] or status["is_waiting"])

        wait_for(is_settled, "planning to settle", every=0.25)
        return self.api("plans/current/")


def own_environment(home: Path, **variables: str) -> dict[str, str]:
    """This process's, without what would point at another installation."""
    foreign = ("GPUPLAN_", "DJANGO_SETTINGS_MODULE", "DATABASE_URL", "CELERY_BROKER_URL", "EMAIL_URL")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return environment | {"GPUPLAN_HOME": str(home), **variables}


@contextmanager
def serving(
    folder: Path, *options: str, command: Sequence[str] = GPUPLAN, **variables: str
) -> Iterator[Server]:
    environment = own_environment(folder / "home", **variables)
    with (folder / "serve.log").open("wb") as log:
        arguments = [*command, "serve", "--port", "0", *options]
        process = subprocess.Popen(arguments, env=environment, cwd=folder, stdout=log, stderr=log)
    server = Server(process, command, environment, folder)

    def address() -> str | None:
        if process.poll() is not None:
            raise RuntimeError(f"gpuplan serve stopped:\n{server.log}")
        found = re.search(r"gpuplan is at (\S+)/ ", server.log)
        return found[1] if found else None

    try:
        server.address = wait_for(address, "the server's address")
        yield server
    finally:
        process.terminate()
        process.wait(30)
