"""Which workers and clocks are alive. They say so in the database, so it is known without the broker."""

import socket
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.functional import SimpleLazyObject

from core.leases import LEASE
from core.text import listing
from gpuplan.models import Part, Process

FORGOTTEN_AFTER = timedelta(hours=1)
CONSEQUENCES = {
    Part.CLOCK: "nothing periodic happens",
    Part.SOLVE: "no plan is made",
    Part.SHORT: "runs are not followed, nor notifications sent",
    Part.LONG: "large files and what-ifs wait",
    Part.DISPATCH: "no job is launched or released",
}


def process_seen(parts: Iterable[str], pid: int, *, is_ready: bool, now: datetime) -> None:
    host = socket.gethostname()
    Process.objects.bulk_create(
        [
            Process(part=part, host=host, pid=pid, started_at=now, seen_at=now, is_ready=is_ready)
            for part in parts
        ],
        update_conflicts=True,
        unique_fields=["part", "host", "pid"],
        update_fields=["seen_at", "is_ready"],
    )


def process_gone(pid: int) -> None:
    Process.objects.filter(host=socket.gethostname(), pid=pid).delete()


def forget_dead(*, now: datetime) -> None:
    Process.objects.filter(seen_at__lt=now - FORGOTTEN_AFTER).delete()


def living(now: datetime) -> QuerySet[Process]:
    return Process.objects.filter(seen_at__gt=now - LEASE)


@dataclass(frozen=True)
class Staffing:
    processes: list[Process]
    now: datetime

    @classmethod
    def at(cls, now: datetime) -> "Staffing":
        return cls(list(living(now)), now)

    @property
    def missing(self) -> list[Part]:
        present = {process.part for process in self.processes}
        return [part for part in Part if part not in present]

    @property
    def has_no_worker(self) -> bool:
        return all(process.part == Part.CLOCK for process in self.processes)

    @property
    def absentees(self) -> str:
        return listing(["the clock" if part == Part.CLOCK else f"the {part} worker" for part in self.missing])

    @property
    def consequences(self) -> str:
        return "; ".join(CONSEQUENCES[part] for part in self.missing)

    @property
    def should_be_solving(self) -> bool:
        """Then a silent optimizer means that messages do not arrive."""
        settled = (each for each in self.processes if each.is_ready and each.started_at < self.now - LEASE)
        return {Part.CLOCK, Part.SOLVE} <= {process.part for process in settled}


def staffing(request: HttpRequest) -> dict[str, Any]:
    """A context processor, for the banner."""
    return {"staffing": SimpleLazyObject(lambda: Staffing.at(timezone.now()))}
