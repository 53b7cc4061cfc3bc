"""Writing a launch. Every write is one statement that names the version which it has read."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any, Self

from django.db.models import F, QuerySet

from fleet.backends.interface import Worker, WorkerState
from planner.models import Launch
from planner.states import Ending

SHOWN_BY_RUN = {"held_at", "running_at", "released_at"}


class Stale(Exception):
    """Someone else has changed the launch. The next pass reads it afresh."""


@dataclass(frozen=True)
class TrackedWorker:
    """A worker as last seen. One that is not listed yet is known only from the answer to the request."""

    id: str
    state: str
    rank: int = 0
    machines: int = 1
    nodes: tuple[str, ...] = ()
    reason: str = ""
    was_reclaimed: bool = False
    is_listed: bool = False
    missing_since: int | None = None
    is_extra: bool = False  # A second one for its rank, which is ended on sight.

    @classmethod
    def of(cls, worker: Worker, *, is_listed: bool) -> Self:
        seen = (worker.rank, worker.machines, tuple(worker.nodes), worker.reason[:300], worker.was_reclaimed)
        return cls(worker.id, str(worker.state), *seen, is_listed)

    def as_worker(self, key: str) -> Worker:
        return Worker(self.id, key, WorkerState(self.state), self.machines, self.rank)

    @property
    def is_over(self) -> bool:
        return self.state not in (WorkerState.PENDING, WorkerState.STARTING, WorkerState.RUNNING)


def tracked_workers(launch: Launch) -> list[TrackedWorker]:
    return [replace(TrackedWorker(**row), nodes=tuple(row["nodes"])) for row in launch.workers]


def stored(workers: Iterable[TrackedWorker]) -> list[dict[str, Any]]:
    return [asdict(worker) | {"nodes": list(worker.nodes)} for worker in workers]


def update(launch: Launch, **values: Any) -> None:
    """Raises Stale. Values that it has already cost no write."""
    if changed := {name: value for name, value in values.items() if getattr(launch, name) != value}:
        changed["version"] = launch.version + 1
        if changed.keys() & SHOWN_BY_RUN or changed.get("state") == Launch.State.RELEASED:
            changed["is_followed"] = False
        if not Launch.objects.filter(pk=launch.pk, version=launch.version).update(**changed):
            raise Stale(launch.key)
        vars(launch).update(changed)


def ended(ending: str, detail: str, now: datetime) -> dict[str, Any]:
    return {"ending": ending, "detail": detail[:500], "ending_at": now}


def launches_end(launches: QuerySet[Launch], ending: str, *, now: datetime, detail: str = "") -> None:
    """From outside the loop. It goes before any other reason to end, except that the job is done."""
    launches.exclude(ending__in=[Ending.COMPLETED, Ending.CANCELLED, ending]).update(
        **ended(ending, detail, now), version=F("version") + 1
    )
