"""The GPUs that a pool will have free, in steps that grow longer with their distance from now."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from core.slots import DAY, SLOT, Instant, round_up
from fleet.snapshot import PoolSnapshot
from planner.scheduling.cluster_queue.simulation import Stay, place
from planner.scheduling.cluster_queue.state import Held, Queue
from planner.scheduling.snapshot import RunSnapshot

Counts = NDArray[np.int64]
UNLIMITED = 10**9
# No move starts later than this.
REACH = 14 * DAY
STEP_SHARE = 0.05


def steps_from(now: Instant) -> Counts:
    """The start of each step. The last one has no end."""
    edges = [now, round_up(now + 1)]
    while edges[-1] < now + REACH:
        edges.append(round_up(edges[-1] + max(SLOT, int((edges[-1] - now) * STEP_SHARE))))
    return np.array(edges)


class Room:
    """Whatever touches a step takes all of it. Only a pool that a scheduler reports has `nodes`."""

    def __init__(self, edges: Counts, total: Counts, nodes: Mapping[int, int]) -> None:
        self.edges, self.total = edges, total
        self.rows = {node: row for row, node in enumerate(nodes)}
        self.by_node = np.tile(np.array(list(nodes.values()), dtype=np.int64)[:, None], len(edges))
        self._is_usable: dict[frozenset[int] | None, NDArray[np.bool_]] = {}

    @classmethod
    def planned(cls, pool: PoolSnapshot, edges: Counts, runs: Iterable[RunSnapshot]) -> Self:
        """What gpuplan's own `runs` leave of a pool that no scheduler reports."""
        room = cls(edges, np.zeros(len(edges), dtype=np.int64), {})
        room.total += room._size_of(pool)
        for drain in (drain for rack in pool.racks for drain in rack.drains):
            room.take(drain.start, drain.end, drain.gpus)
        room._take_promised(pool, runs)
        return room

    @classmethod
    def observed(
        cls,
        pool: PoolSnapshot,
        edges: Counts,
        queue: Queue,
        stays: Iterable[Stay],
        runs: Iterable[RunSnapshot],
    ) -> Self:
        """What a queue's `stays` leave, less the planned `runs` and outages that it does not know."""
        nodes = {
            index: node.gpus
            for index, node in enumerate(queue.nodes)
            if node.pool_id == pool.id and node.gpus and not (node.is_restricted or node.slices)
        }
        room = cls(edges, np.full(len(edges), sum(nodes.values())), nodes)
        size = room._size_of(pool)
        room.total -= size.max() - size
        for stay in stays:
            room.take_nodes(queue.now + stay.start, queue.now + stay.end, stay.held)
        for each in queue.reservations:
            if not each.is_floating:
                room._close(each.start, each.end, each.held)
        room._take_promised(pool, runs)
        return room

    def take(self, start: float, end: float, gpus: int) -> None:
        self.total[self._steps(start, end)] -= gpus

    def take_nodes(self, start: float, end: float, held: Held, times: int = 1) -> None:
        """With `times=-1` the GPUs are given back."""
        steps = self._steps(start, end)
        for node, gpus in held:
            if node in self.rows:
                self.by_node[self.rows[node], steps] -= times * gpus
                self.total[steps] -= times * gpus

    def earliest(
        self,
        gpus: int,
        parts: Sequence[int],
        seconds: float,
        window: tuple[Instant, Instant],
        allowed: frozenset[int] | None = None,
    ) -> tuple[Instant, Held] | None:
        """The first start inside `window` from which the GPUs stay free for so long, and their nodes."""
        starts = np.maximum(self.edges, window[0])
        first = int(np.searchsorted(self.edges, window[0], side="right")) - 1
        ends = np.searchsorted(self.edges, starts + seconds)
        is_full = self.total < gpus
        if self.rows:
            if allowed not in self._is_usable:
                self._is_usable[allowed] = np.array(
                    [allowed is None or node in allowed for node in self.rows]
                )
            free = self.by_node * self._is_usable[allowed][:, None]
            is_full |= (free * (free >= min(parts, default=1))).sum(axis=0) < gpus
        full_before = np.concatenate(([0], np.cumsum(is_full)))
        is_open = (full_before[ends] == full_before[:-1]) & (starts < window[1])
        for step in first + np.flatnonzero(is_open[first:-1]):
            if not self.rows:
                return int(starts[step]), ()
            least = free[:, step : ends[step]].min(axis=1).tolist()
            if held := place(
                gpus, parts, {n: count for n, count in zip(self.rows, least, strict=True) if count > 0}
            ):
                return int(starts[step]), held
        return None

    def _close(self, start: Instant, end: Instant, held: Held) -> None:
        """Takes only what is free, since jobs may run inside a reservation."""
        steps = self._steps(start, end)
        for node, gpus in held:
            if node in self.rows:
                taken = self.by_node[self.rows[node], steps].clip(0, gpus)
                self.by_node[self.rows[node], steps] -= taken
                self.total[steps] -= taken

    def _steps(self, start: float, end: float) -> slice:
        first = max(0, int(self.edges.searchsorted(start, side="right")) - 1)
        return slice(first, int(self.edges.searchsorted(end)))

    def _size_of(self, pool: PoolSnapshot) -> Counts:
        size = np.zeros(len(self.edges), dtype=np.int64)
        for rack in pool.racks:
            is_up = np.ones(len(size), dtype=np.bool_)
            for down in rack.downtimes:
                is_up[self._steps(down.start, down.end)] = False
            size += rack.whole_gpus * is_up
        for offer in pool.offers:
            size[self._steps(offer.start, offer.end)] = (
                UNLIMITED if offer.max_gpus is None else offer.max_gpus
            )
        return size

    def _take_promised(self, pool: PoolSnapshot, runs: Iterable[RunSnapshot]) -> None:
        for reservation in pool.reservations:
            self.take(reservation.start, reservation.end, reservation.num_gpus)
        for run in runs:
            if run.pool_id == pool.id and not (run.slice or run.reservation_id):
                self.take(run.start, run.end, run.num_gpus)
