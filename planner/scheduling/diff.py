"""What differs between two plans."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal
from operator import attrgetter

from core.money import ZERO
from core.slots import Instant
from planner.scheduling.snapshot import Placement, Placements, Snapshot
from planner.states import RunState


@dataclass(frozen=True)
class Version:
    """`stopped` has, for each job that was paused or interrupted, when that last happened."""

    placements: Placements
    known: Collection[int]
    late: Collection[int]
    stopped: Mapping[int, Instant]


@dataclass(frozen=True)
class Change:
    job_id: int
    before: Placement | None
    after: Placement | None
    labels: tuple[str, ...]

    @property
    def cost_change(self) -> Decimal:
        before, after = (each.whole_rent if each else ZERO for each in (self.before, self.after))
        return after - before


def last_stops(snapshot: Snapshot) -> dict[int, Instant]:
    stopped = sorted((run for run in snapshot.runs if run.state == RunState.RETRYABLE), key=attrgetter("end"))
    return {run.job_id: run.end for run in stopped if run.job_id in snapshot.jobs}


def count_moves(old: Version, new: Version) -> int:
    return sum(_change_of_place(job_id, old, new) == "moved" for job_id in new.known)


def changes_between(old: Version, new: Version, is_rented: Callable[[int], bool]) -> list[Change]:
    """The jobs of `new` that it treats otherwise. Starting and finishing as planned is no change."""
    changes = []
    for job_id in new.known:
        before, after = old.placements.get(job_id), new.placements.get(job_id)
        was_rented = before is not None and is_rented(before.pool_id)
        rented = after is not None and is_rented(after.pool_id)
        change_of_place = _change_of_place(job_id, old, new)
        tests = {
            "newly late": job_id in new.late and job_id not in old.late,
            "no longer late": job_id in old.late and job_id not in new.late,
            "newly rented": rented and not was_rented,
            "no longer rented": was_rented and not rented,
            **{label: label == change_of_place for label in ("interrupted", "moved", "newly placed")},
            "left out": before is not None and after is None,
            "new price": before and after and before.segments == after.segments and before.cost != after.cost,
        }
        if labels := tuple(label for label, holds in tests.items() if holds):
            changes.append((list(tests).index(labels[0]), job_id, Change(job_id, before, after, labels)))
    return [change for _, _, change in sorted(changes)]


def _change_of_place(job_id: int, old: Version, new: Version) -> str | None:
    before, after = old.placements.get(job_id), new.placements.get(job_id)
    stop = new.stopped.get(job_id, 0)
    if before and stop > before.start:
        if stop not in [segment.end for segment in before.segments]:
            return "interrupted"
        if stop == before.segments[-1].end:  # It stopped as planned, and this is the rest of its work.
            before = None
    if after is None:
        return None
    if before is None:
        return "newly placed"
    return "moved" if _has_moved(before, after) else None


def _has_moved(before: Placement, after: Placement) -> bool:
    if before.pool_id != after.pool_id:
        return True
    if after.started:  # Its placement holds only the runs that are not over.
        return after.start not in [segment.start for segment in before.segments]
    return after.start != before.start
