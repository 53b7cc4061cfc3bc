"""Which workers and clocks are alive. They say so in the database, so it is known without the broker."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from django.db import Error, connection
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.functional import SimpleLazyObject

from core.leases import LEASE, start_beating
from core.text import listing
from gpuplan.models import Process, ProcessRole
from gpuplan.operations.logs import name_connections

FORGOTTEN_AFTER = timedelta(hours=1)
CONSEQUENCES = {
    ProcessRole.CLOCK: "nothing periodic happens",
    ProcessRole.SOLVE: "no plan is made",
    ProcessRole.SHORT: "runs are not followed, nor notifications sent",
    ProcessRole.LONG: "large files and what-ifs wait",
    ProcessRole.DISPATCH: "no job is launched or released",
}


def record_process(parts: Iterable[str], pid: int, *, is_ready: bool, now: datetime) -> None:
    values = {"host": socket.gethostname(), "pid": pid, "started_at": now, "seen_at": now}
    Process.objects.bulk_create(
        [Process(part=part, is_ready=is_ready, **values) for part in parts],
        update_conflicts=True,
        unique_fields=["part", "host", "pid"],
        update_fields=["seen_at", "is_ready"],
    )


def remove_process(pid: int) -> None:
    Process.objects.filter(host=socket.gethostname(), pid=pid).delete()


def remove_dead_processes(*, now: datetime) -> None:
    Process.objects.filter(seen_at__lt=now - FORGOTTEN_AFTER).delete()


def live_processes(now: datetime) -> QuerySet[Process]:
    return Process.objects.filter(seen_at__gt=now - LEASE)


@dataclass(frozen=True)
class ProcessStatus:
    processes: list[Process]
    now: datetime

    @property
    def missing(self) -> list[ProcessRole]:
        present = {process.part for process in self.processes}
        return [part for part in ProcessRole if part not in present]

    @property
    def has_no_worker(self) -> bool:
        return all(process.part == ProcessRole.CLOCK for process in self.processes)

    @property
    def missing_names(self) -> str:
        names = ["the clock" if part == ProcessRole.CLOCK else f"the {part} worker" for part in self.missing]
        return listing(names)

    @property
    def consequences(self) -> str:
        return "; ".join(CONSEQUENCES[part] for part in self.missing)

    @property
    def should_be_solving(self) -> bool:
        """Whether the clock and a solver have been up a while. If none solves then, messages are lost."""
        settled = (each for each in self.processes if each.is_ready and each.started_at < self.now - LEASE)
        return {ProcessRole.CLOCK, ProcessRole.SOLVE} <= {process.part for process in settled}


def process_status(request: HttpRequest) -> dict[str, Any]:
    """A context processor, for the banner."""
    now = timezone.now()
    return {"process_status": SimpleLazyObject(lambda: ProcessStatus(list(live_processes(now)), now))}


@dataclass
class Heartbeat:
    """A worker's or clock's own heartbeat, which goes on while it is busy with a task."""

    parts: list[str] = field(default_factory=list)
    is_ready: bool = False

    def begin(self, names: list[str]) -> None:
        self.parts = [name for name in names if name in ProcessRole.values]
        name_connections(",".join(self.parts))
        self.stop = start_beating(self._beat)
        self._beat_now()

    def ready(self) -> None:
        self.is_ready = True
        self._beat_now()

    def end(self) -> None:
        if self.parts:
            self.stop.set()
            with suppress(Error):
                remove_process(os.getpid())

    def _beat(self) -> None:
        record_process(self.parts, os.getpid(), is_ready=self.is_ready, now=timezone.now())

    def _beat_now(self) -> None:
        with suppress(Error):  # The next beat reports it.
            self._beat()
        connection.close()  # A pool's children must not inherit it.


own_heartbeat = Heartbeat()
