"""Whether a pool has the GPUs that a reservation asks for, and if not, why."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from core import text
from core.slots import Instant
from fleet.snapshot import PoolSnapshot, ReservationSnapshot
from planner.scheduling.node_allocations import located
from planner.scheduling.snapshot import RunSnapshot, Snapshot
from planner.states import RunState


@dataclass(frozen=True)
class Availability:
    """A pool's GPUs at one moment, as one reservation sees them. `taken` counts each once, by its cause."""

    at: Instant
    total: int
    taken: dict[str, int]

    @property
    def left(self) -> int:
        return max(0, self.total - sum(self.taken.values()))


def shortage(
    snapshot: Snapshot,
    pool: PoolSnapshot,
    wanted: ReservationSnapshot,
    before_it: Sequence[ReservationSnapshot],
) -> str:
    """A sentence about its worst moment from now on. Empty if it can be honoured."""
    runs = [run for run in snapshot.runs if run.is_open and run.pool_id == pool.id and not run.slice]
    first = max(wanted.start, snapshot.now)
    starts = {first, *(each.start for each in before_it), *(run.start for run in runs)}
    for rack in pool.racks:
        starts |= {down.start for down in rack.downtimes} | {drain.start for drain in rack.drains}
    moments = [at for at in sorted(starts) if first <= at < wanted.end]
    found = (_availability(pool, at, runs, wanted, before_it) for at in moments)
    worst = min(found, key=lambda moment: moment.left, default=None)
    if worst is None or worst.left >= wanted.num_gpus:
        return ""
    causes = [f"{gpus:,} {'is' if gpus == 1 else 'are'} {why}" for why, gpus in worst.taken.items() if gpus]
    when = snapshot.when(worst.at, with_date=True)
    sentence = f"{pool.name} has only {text.count(worst.left, 'GPU')} for it on {when}"
    return f"{sentence}: of its {worst.total:,}, {text.listing(causes)}." if causes else f"{sentence}."


def _availability(
    pool: PoolSnapshot,
    at: Instant,
    runs: Iterable[RunSnapshot],
    wanted: ReservationSnapshot,
    before_it: Sequence[ReservationSnapshot],
) -> Availability:
    racks = [rack for rack in pool.racks if rack.added <= at < rack.retired]
    total, whole = sum(rack.num_gpus for rack in racks), sum(rack.whole_gpus for rack in racks)
    free = Counter[int]()  # by node
    for rack in racks:
        if rack.is_up(at, at + 1):
            free.update({node.id: node.num_gpus for node in rack.parts if node.shared_nodes_id is None})
            for drain in rack.drains:
                if drain.start <= at < drain.end:
                    free[drain.node_id] = max(0, free[drain.node_id] - drain.gpus)
    in_service = free.total()
    used = Counter[int | None]()  # by reservation
    present = [run for run in runs if run.start <= at < run.end]
    # A job may finish on a node that is out of service, and then takes nothing from the others.
    for run, places in located(pool, (run for run in present if run.state == RunState.RUNNING)):
        for node, gpus in places:
            taken = min(gpus, free[node])
            free[node] -= taken
            used[run.reservation_id] += taken
    for run in present:
        if run.state != RunState.RUNNING:
            used[run.reservation_id] += run.num_gpus
    del used[wanted.id]
    others = (each for each in before_it if each.start <= at < each.end)
    reserved = sum(max(each.num_gpus, used.pop(each.id, 0)) for each in others)
    causes = {
        "set aside for sharing": total - whole,
        "out of service": whole - in_service,
        "held by started jobs": used.total(),
        "in other reservations": reserved,
    }
    return Availability(at, total, causes)
