"""Each job's launches, listed in the storage root, where they outlive a restore of the database.

Two databases can give one id to different jobs. The journal says which job has the folders `job-ID`, and
which completion markers are whose.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from fleet.backends.errors import BackendError
from fleet.backends.interface import Order, installation_id_of
from fleet.backends.storage import Store
from planner.models import Job

FOLDER = ".gpuplan-jobs"
# A job is not launched again once it is complete, so only its latest launches can have a marker.
KEPT_ENTRIES = 10
MOST_MACHINES = 100_000


@dataclass(frozen=True)
class Journal:
    """One job's journal. `name` is the job's id, plus its fingerprint if another job had that id first."""

    store: Store
    root: str
    job: Job
    name: str
    entries: list[dict[str, Any]]

    @classmethod
    def read(cls, store: Store, root: str, job: Job) -> Self:
        """Raises BackendError."""
        name = str(job.pk)
        found = store.read_json(f"{root}/{FOLDER}", f"{name}.json")
        if found and found.get("job") != _fingerprint(job):
            name = f"{job.pk}-{_fingerprint(job)}"
            found = store.read_json(f"{root}/{FOLDER}", f"{name}.json")
        rows = found.get("launches")
        entries = [row for row in rows if _is_entry(row, job)] if isinstance(rows, list) else []
        return cls(store, root, job, name, entries[-KEPT_ENTRIES:])

    @property
    def job_folder(self) -> str:
        return f"job-{self.name}"

    @property
    def owns_id(self) -> bool:
        return self.name == str(self.job.pk)

    def add(self, order: Order) -> None:
        """Records an order that is about to be sent. Raises BackendError."""
        entry = {"key": order.key, "output": order.output, "machines": order.runners}
        others = [each for each in self.entries if each["key"] != order.key]
        content = {"job": _fingerprint(self.job), "launches": [*others, entry]}
        self.store.write_json(f"{self.root}/{FOLDER}", f"{self.name}.json", content)

    def completed(self, order: Order) -> Order | None:
        """The earlier launch whose markers and output are complete, if any. Raises BackendError."""
        earlier = [
            replace(order, key=each["key"], output=each["output"], machines=each["machines"], script=None)
            for each in self.entries
        ]
        if self.owns_id and not earlier:  # The journal was deleted, or the run is older than it.
            key = self.store.marker_key(order.output)
            if (installation_id_of(key), job_id_of(key)) == (installation_id_of(order.key), order.job_id):
                earlier = [replace(order, key=key)]
        readable = (each for each in earlier if self.store.reaches(each.output))
        return next((each for each in readable if not self.store.missing_output(each)), None)


def completed_launch(journal: Journal, order: Order, other_roots: set[str]) -> Order | None:
    """Looks for a completed launch under every storage root. Other roots that are down are skipped."""
    if found := journal.completed(order):
        return found
    for root in sorted(other_roots):
        with suppress(BackendError):
            other = Journal.read(journal.store, root, journal.job)
            if other.entries and (found := other.completed(order)):
                return found
    return None


def job_id_of(key: str) -> int | None:
    return int(key.split("-")[2]) if installation_id_of(key) else None


def _fingerprint(job: Job) -> str:
    """Identifies the job in every copy and backup of the database. The time has microseconds."""
    return hashlib.sha256(f"{job.pk} {job.submitted_at.timestamp():.6f}".encode()).hexdigest()[:10]


def _is_entry(row: object, job: Job) -> bool:
    return (
        isinstance(row, dict)
        and isinstance(row.get("key"), str)
        and job_id_of(row["key"]) == job.pk
        and isinstance(row.get("output"), str)
        and type(row.get("machines")) is int
        and 0 < row["machines"] <= MOST_MACHINES
    )
