"""What a plan leaves unused on each node: GPUs stranded beside running jobs, and nodes with nothing to do."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from core.slots import HOUR, SLOT, Instant
from fleet.snapshot import NodeSnapshot, PoolSnapshot
from planner.scheduling.horizon import Horizon
from planner.scheduling.node_allocations import Holdings
from planner.scheduling.packing import Numbers
from planner.scheduling.snapshot import Places, RunSnapshot

# Below this, shutting a node down and starting it again is not worth the trouble.
SHORTEST_IDLE_PERIOD = HOUR


@dataclass(frozen=True)
class IdlePeriod:
    """Nodes that are in service and empty from `start` to `end`."""

    start: Instant
    end: Instant
    nodes: tuple[NodeSnapshot, ...]
    is_shared: bool


class NodeUse:
    """One own pool, with a row for each node and a column for each slot. Part of a slot counts as use."""

    def __init__(self, pool: PoolSnapshot, runs: Iterable[RunSnapshot], horizon: Horizon) -> None:
        self.horizon, self.nodes = horizon, list(pool.nodes.values())
        row = {node.id: at for at, node in enumerate(self.nodes)}
        sizes = np.array([node.num_gpus for node in self.nodes], dtype=np.int64)
        self.is_shared = np.array([node.shared_nodes_id is not None for node in self.nodes], dtype=np.bool_)
        self.up = np.outer(sizes, np.ones(horizon.slots, dtype=np.int64))
        for rack in pool.racks:
            for drain in rack.drains:
                if drain.node_id in row:
                    self.up[row[drain.node_id], horizon.touching(drain.start, drain.end)] -= drain.gpus
            for down in rack.downtimes:
                if down.end > down.start:
                    self.up[[row[node.id] for node in rack.parts], horizon.touching(down.start, down.end)] = 0
        self.held = np.zeros_like(self.up)  # at the end of the slot
        self.is_used = np.zeros(self.up.shape, dtype=np.bool_)
        holdings, ending = Holdings(pool), list[tuple[Instant, int, RunSnapshot, Places]]()
        inside = (run for run in runs if run.gpu_hours(horizon.start, horizon.end))
        for number, run in enumerate(
            sorted(inside, key=lambda run: (run.start, not run.nodes, not run.placed))
        ):
            while ending and ending[0][0] <= run.start:
                holdings.remove(*heapq.heappop(ending)[2:])
            places = holdings.add(run)
            heapq.heappush(ending, (run.end, number, run, places))
            rows, slots = [row[place[0]] for place in places], horizon.touching(run.start, run.end)
            self.is_used[rows, slots] = True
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

    def idle_periods(self) -> list[IdlePeriod]:
        """The longest first."""
        alike = defaultdict(list)
        steps = np.diff(np.pad(self.is_empty.astype(np.int8), ((0, 0), (1, 1))), axis=1)
        for (at, start), (_, end) in zip(
            np.argwhere(steps > 0).tolist(), np.argwhere(steps < 0).tolist(), strict=True
        ):
            if (end - start) * SLOT >= SHORTEST_IDLE_PERIOD:
                alike[start, end, bool(self.is_shared[at])].append(self.nodes[at])
        periods = (
            IdlePeriod(self.horizon.time_of(start), self.horizon.time_of(end), tuple(nodes), is_shared)
            for (start, end, is_shared), nodes in alike.items()
        )
        return sorted(periods, key=lambda period: (-period.end, period.start))
