"""What a plan leaves unused on each node: GPUs stranded beside running jobs, and nodes with nothing to do."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from core.slots import HOUR, SLOT, Instant
from fleet.snapshot import NodeSnapshot, PoolSnapshot
from planner.scheduling.horizon import Horizon
from planner.scheduling.node_allocations import NodeAllocations
from planner.scheduling.nodes import gpus_in_service
from planner.scheduling.packing import Numbers
from planner.scheduling.snapshot import Places, RunSnapshot

# Below this, shutting a node down and starting it again is not worth the trouble.
SHORTEST_IDLE_PERIOD = HOUR


@dataclass(frozen=True)
class IdlePeriod:
    """Nodes that are in service, empty and not reserved from `start` to `end`."""

    start: Instant
    end: Instant
    nodes: tuple[NodeSnapshot, ...]
    is_shared: bool


def _unused_reserved_gpus(pool: PoolSnapshot, runs: Sequence[RunSnapshot], horizon: Horizon) -> Numbers:
    """For each slot, the reserved GPUs that their team could still ask for."""
    unused = np.zeros(horizon.slots, dtype=np.int64)
    for reservation in pool.reservations:
        left = np.zeros_like(unused)
        left[horizon.touching(reservation.start, reservation.end)] = reservation.num_gpus
        for run in runs:
            if run.reservation_id == reservation.id:
                left[horizon.touching(run.start, run.end)] -= run.num_gpus
        unused += np.maximum(0, left)
    return unused


class NodeUse:
    """One own pool, with a row for each node and a column for each slot. Part of a slot counts as use."""

    def __init__(self, pool: PoolSnapshot, runs: Sequence[RunSnapshot], horizon: Horizon) -> None:
        self.horizon, self.nodes = horizon, list(pool.nodes.values())
        row = {node.id: at for at, node in enumerate(self.nodes)}
        self.is_shared = np.array([node.shared_nodes_id is not None for node in self.nodes], dtype=np.bool_)
        self.up = gpus_in_service(pool.racks, horizon.slots, horizon.touching)
        self.held = np.zeros_like(self.up)  # at the end of the slot
        self.is_used = np.zeros(self.up.shape, dtype=np.bool_)
        self.reserved = _unused_reserved_gpus(pool, runs, horizon)
        allocations, ending = NodeAllocations(pool), list[tuple[Instant, int, RunSnapshot, Places]]()
        inside = (run for run in runs if run.gpu_hours(horizon.start, horizon.end))
        in_order = sorted(inside, key=lambda run: (run.start, not run.nodes, not run.placed))
        for number, run in enumerate(in_order):
            while ending and ending[0][0] <= run.start:
                allocations.remove(*heapq.heappop(ending)[2:])
            places = allocations.add(run)
            heapq.heappush(ending, (run.end, number, run, places))
            rows, slots = [row[place[0]] for place in places], horizon.touching(run.start, run.end)
            self.is_used[rows, slots] = True
            if run.has_outside_slice:
                self.is_used[[row[node] for node, _ in run.nodes if node in row], slots] = True
            lasting = slice(slots.start, max(slots.start, horizon.slot_of(run.end)))
            self.held[rows, lasting] += np.array([place[1] for place in places], dtype=np.int64)[:, None]

    @property
    def is_empty(self) -> Numbers:
        return np.asarray((self.up > 0) & ~self.is_used)

    def empty_nodes(self) -> list[int]:
        """For each slot, those that a job could have whole."""
        return list(self.is_empty[~self.is_shared].sum(axis=0).tolist())

    def stranded_gpus(self) -> list[int]:
        """For each slot, the free GPUs on nodes in use. Only small jobs can have them."""
        free = np.maximum(0, self.up - self.held) * (self.held > 0)
        return list(free[~self.is_shared].sum(axis=0).tolist())

    def _is_spare(self) -> Numbers:
        """Empty and not needed for a reservation. A reservation names no nodes, so it keeps the first."""
        usable = self.up * self.is_empty * ~self.is_shared[:, None]
        in_earlier_nodes = usable.cumsum(axis=0) - usable
        is_kept = (usable > 0) & (in_earlier_nodes < self.reserved)
        return np.asarray(self.is_empty & ~is_kept)

    def idle_periods(self) -> list[IdlePeriod]:
        """The longest first."""
        alike = defaultdict(list)
        steps = np.diff(np.pad(self._is_spare().astype(np.int8), ((0, 0), (1, 1))), axis=1)
        starts, ends = np.argwhere(steps > 0).tolist(), np.argwhere(steps < 0).tolist()
        for (at, start), (_, end) in zip(starts, ends, strict=True):
            if (end - start) * SLOT >= SHORTEST_IDLE_PERIOD:
                alike[start, end, bool(self.is_shared[at])].append(self.nodes[at])
        periods = (
            IdlePeriod(self.horizon.time_of(start), self.horizon.time_of(end), tuple(nodes), is_shared)
            for (start, end, is_shared), nodes in alike.items()
        )
        return sorted(periods, key=lambda period: (-period.end, period.start))
