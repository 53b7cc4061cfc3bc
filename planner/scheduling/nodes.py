"""Chooses a job's nodes in one pool: one node if it fits one, else whole nodes on few racks."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np

from core.slots import FOREVER, Instant
from fleet.backends.launch import fewest_nodes
from fleet.snapshot import NodeSnapshot, PoolSnapshot, RackSnapshot
from planner.scheduling.node_allocations import is_repartitioned, located
from planner.scheduling.packing import Bins, Numbers, tightest
from planner.scheduling.snapshot import JobSnapshot, Placement, Places, RunSnapshot, Segment, SliceKey


@dataclass(frozen=True)
class NodeDemand:
    """GPUs for a stretch of time. `piece` is how many must share a node, if not all: a service's replica."""

    start: Instant
    end: Instant
    num_gpus: int
    slice_key: SliceKey | None = None
    piece: int | None = None

    @classmethod
    def of(cls, held: Placement | RunSnapshot, job: JobSnapshot, start: Instant, end: Instant) -> Self:
        piece = None if job.throughput is None else job.gpu_step
        return cls(start, end, held.num_gpus, held.slice_key, piece)

    @classmethod
    def of_segments(cls, bundle: Sequence[Placement], job: JobSnapshot) -> list[Self]:
        """For one job's placement, or a bundle's in order. It holds its nodes until its last job ends."""
        segments = zip(bundle[0].segments, bundle[-1].segments, strict=True)
        return [cls.of(bundle[0], job, first.start, last.end) for first, last in segments]

    def missing(self, places: Places) -> int:
        return self.num_gpus - sum(place[1] for place in places)


def gpus_in_service(
    racks: Sequence[RackSnapshot], periods: int, touching: Callable[[Instant, Instant], slice]
) -> Numbers:
    """A row for each node and a column for each period. `touching` gives the columns of a stretch of time."""
    sizes = np.array([node.num_gpus for rack in racks for node in rack.parts], dtype=np.int32)
    gpus = np.repeat(sizes[:, None], periods, axis=1)
    first = 0
    for rack in racks:
        for drain in rack.drains:
            if drain.end > drain.start:
                row = next((at for at, node in enumerate(rack.parts) if node.id == drain.node_id), 0)
                gpus[first + row, touching(drain.start, drain.end)] -= drain.gpus
        for down in rack.downtimes:
            if down.end > down.start:
                gpus[first : first + len(rack.parts), touching(down.start, down.end)] = 0
        first += len(rack.parts)
    return gpus.clip(0, out=gpus)  # A node's outages can overlap.


@dataclass(frozen=True)
class _Slices:
    """A bin for each slice of one kind. `gpus` has each GPU's node, as its column, and its number there."""

    bins: Bins
    per_gpu: int
    gpus: dict[tuple[int, int], int]
    columns: Numbers

    def bin_of(self, column: int, gpu: int, index: int) -> int | None:
        at = self.gpus.get((column, gpu))
        return at * self.per_gpu + index if at is not None and index < self.per_gpu else None


class NodeCapacity:
    """What a pool's nodes have free over time. It is exact for demands that begin and end at `times`."""

    def __init__(
        self,
        pool: PoolSnapshot,
        running: Iterable[RunSnapshot],
        times: Iterable[Instant],
        only_racks: Collection[int] | None = None,
    ) -> None:
        self.pool = pool
        held = located(pool, running)
        self.racks = [rack for rack in pool.racks if only_racks is None or rack.id in only_racks]
        self.nodes: list[NodeSnapshot] = [node for rack in self.racks for node in rack.parts]
        self.column = {node.id: column for column, node in enumerate(self.nodes)}
        self.rack_of = np.repeat(np.arange(len(self.racks)), [len(rack.parts) for rack in self.racks])
        self.is_whole = np.array([node.shared_nodes_id is None for node in self.nodes], dtype=np.bool_)
        # On a node that is set aside, the load is its slices in use, and the room its GPUs in service.
        self.bins = Bins([node.num_gpus for node in self.nodes], {*times, *(run.end for run, _ in held)})
        self.slices: dict[SliceKey, _Slices] = {}
        self._running_slices = {(run.slice_key, *places) for run, places in held if run.slice}
        self.bins.room[:] = gpus_in_service(self.racks, len(self.bins.room), self.bins.rows).T
        self._hold(held)
        lasting = (node for rack in self.racks if rack.retired == FOREVER for node in rack.parts)
        self.node_gpus = max((node.num_gpus for node in lasting if node.shared_nodes_id is None), default=1)

    def _hold(self, held: Iterable[tuple[RunSnapshot, Places]]) -> None:
        """Take the places of running jobs. Whole GPUs are added up in one step, as there are many."""
        whole, sliced, is_shared = [], [], not self.is_whole.all()
        for run, places in held:
            for place in places:
                if (column := self.column.get(place[0])) is None:
                    continue
                if (is_shared or run.slice) and is_repartitioned(self.pool, run, place):
                    self.bins.room[self.bins.rows(-FOREVER, run.end), column] = 0
                if run.slice:
                    sliced.append((NodeDemand(-FOREVER, run.end, run.num_gpus, run.slice_key), (place,)))
                else:
                    whole.append((run.end, column, place[1]))
        self.bins.hold_until(*np.array(whole, dtype=np.int64).reshape(-1, 3).T)
        for demand, places in sliced:
            self.take(demand, places)

    def take(self, demand: NodeDemand, places: Places, times: int = 1) -> None:
        """With `times=-1` they are given back."""
        rows = self.bins.rows(demand.start, demand.end)
        for place in places:
            self.bins.load[rows, self.column[place[0]]] += times * place[1]
        if demand.slice_key and places and (slices := self._slices(demand.slice_key)):
            at = slices.bin_of(self.column[places[0][0]], *places[0][2:])
            if at is not None:
                slices.bins.load[rows, at] += times

    def take_segment(self, placement: Placement, segment: Segment, times: int = 1) -> None:
        """Nodes that the pool no longer has are passed over."""
        places = tuple(place for place in segment.placed if place[0] in self.column)
        demand = NodeDemand(segment.start, segment.end, placement.num_gpus, placement.slice_key)
        self.take(demand, places, times)

    def has_free(self, demand: NodeDemand, places: Places) -> bool:
        size = 4 if demand.slice_key else 2
        are_known = all(place[0] in self.column and len(place) == size for place in places)
        if demand.missing(places) or not are_known:
            return False
        rows = self.bins.rows(demand.start, demand.end)
        if demand.slice_key:
            slices = self._slices(demand.slice_key)
            at = slices.bin_of(self.column[places[0][0]], *places[0][2:]) if slices else None
            return bool(slices and at is not None and slices.bins.free(rows)[at])
        free, pod = self.bins.free(rows) * self.is_whole, self._pod_gpus(demand) or 1
        return all(free[self.column[node]] >= gpus and not gpus % pod for node, gpus in places)

    def choose(self, demand: NodeDemand) -> Places:
        """The answer has fewer GPUs than asked for if the nodes cannot hold them all."""
        if not self.nodes:
            return ()
        rows = self.bins.rows(demand.start, demand.end)
        if demand.slice_key:
            return self._slice(demand, demand.slice_key, rows)
        free = self.bins.free(rows) * self.is_whole
        if demand.num_gpus <= self.node_gpus and not demand.piece:
            fitting = (free >= demand.num_gpus).nonzero()[0]
            if len(fitting) < 2:  # There is nothing to weigh.
                return tuple((self.nodes[node].id, demand.num_gpus) for node in fitting)
        idle_seconds = self.bins.idle_seconds(rows)
        # Racks that go down soon after come first, which keeps the others for the jobs that need them longer.
        goes_down = self._next_outages(demand.end)
        taken, left = np.zeros_like(free), demand.num_gpus
        if pod := self._pod_gpus(demand):
            free[free < pod] = 0
        if left > self.node_gpus and pod in (None, self.node_gpus):
            left = self._take_empty_nodes(left, free, taken, rows, goes_down)
        while left:
            in_rack = np.bincount(self.rack_of, taken)[self.rack_of]
            rack_free = np.bincount(self.rack_of, free)[self.rack_of]
            # Slurm wants a node for each part, so two share one only if they must.
            order = (taken > 0, in_rack == 0, goes_down[self.rack_of], idle_seconds, free, rack_free)
            gpus = pod or left
            if (node := tightest(gpus, free, *order)) is None:
                break
            taken[node] += gpus
            free[node] -= gpus
            left -= gpus
        for node in np.argsort(-free, kind="stable") if left and demand.piece else ():
            gpus = min(left, int(free[node] - free[node] % demand.piece))
            taken[node] += gpus
            left -= gpus
        return tuple(sorted((self.nodes[node].id, int(taken[node])) for node in np.flatnonzero(taken)))

    def could_hold(self, demand: NodeDemand, times: Numbers) -> Numbers:
        """For each of `times`, false if the demand would surely not fit then. Much quicker than choosing."""
        if demand.slice_key or demand.piece:
            return np.ones(len(times), dtype=np.bool_)
        free = np.maximum(0, self.bins.room - self.bins.load) * self.is_whole
        if pod := self._pod_gpus(demand):
            most = (free - free % pod).sum(axis=1)
        else:
            most = free.max(axis=1, initial=0)
            if demand.num_gpus > self.node_gpus:
                most += (free * (self.bins.load == 0)).sum(axis=1)
        return np.asarray(most[self.bins.rows_at(times)] >= demand.num_gpus)

    def _pod_gpus(self, demand: NodeDemand) -> int | None:
        """A scheduler is asked for equal parts: 12 GPUs as 2 × 6. None if the job is not split like that."""
        largest = self._scheduled_node_gpus
        if not largest or demand.piece or demand.num_gpus <= self.node_gpus:
            return None
        return demand.num_gpus // fewest_nodes(demand.num_gpus, largest)

    @cached_property
    def _scheduled_node_gpus(self) -> int:
        """The largest node's GPUs, by which manifests split jobs. 0 if no known scheduler runs the pool."""
        racks = self.pool.racks if self.pool.is_observed or self.pool.launcher else ()
        lasting = (node for rack in racks if rack.retired == FOREVER for node in rack.parts)
        return max((node.num_gpus for node in lasting), default=0)

    def _take_empty_nodes(self, left: int, free: Numbers, taken: Numbers, rows: slice, down: Numbers) -> int:
        """Moves GPUs from `free` to `taken` until one node can hold the rest, and returns that rest."""

        def is_done() -> bool:
            return left < self.node_gpus and left <= free.max()

        empty = free * ~self.bins.load[rows].any(axis=0)
        by_rack = np.bincount(self.rack_of, empty)
        while by_rack.any() and not is_done():
            soonest = by_rack * (down == down[by_rack > 0].min())
            rack = tightest(left, soonest)
            rack = int(soonest.argmax()) if rack is None else rack
            by_rack[rack] = 0
            nodes = np.flatnonzero((self.rack_of == rack) & (empty > 0))
            for node in nodes[np.argsort(-empty[nodes], kind="stable")].tolist():
                if not is_done():
                    taken[node] = min(left, free[node])
                    left -= int(taken[node])
                    free[node] = 0
        return left

    def _slice(self, demand: NodeDemand, slice_key: SliceKey, rows: slice) -> Places:
        if (slices := self._slices(slice_key)) is None:
            return ()
        free = slices.bins.free(rows).reshape(-1, slices.per_gpu)
        goes_down = self._next_outages(demand.end)[self.rack_of[slices.columns]]
        gpu_idle = slices.bins.idle_seconds(rows, slices.per_gpu)
        node_idle = self.bins.idle_seconds(rows)[slices.columns]
        if (gpu := tightest(1, free.sum(axis=1), goes_down, gpu_idle, node_idle)) is None:
            return ()
        column = int(slices.columns[gpu])
        return ((self.nodes[column].id, 1, gpu - slices.gpus[column, 0], int(free[gpu].argmax())),)

    def _slices(self, slice_key: SliceKey) -> _Slices | None:
        if slice_key not in self.slices and (kind := self.pool.slice_kind(*slice_key)):
            gpus = [
                (column, gpu)
                for column, node in enumerate(self.nodes)
                if node.shared_nodes_id == slice_key.shared_nodes_id
                for gpu in range(node.num_gpus)
            ]
            if gpus:
                columns, numbers = np.array(gpus).T
                bins = Bins([1] * len(gpus) * kind.per_gpu, self.bins.edges)
                # Nobody says which of a node's GPUs are drained, so they are taken to be its last.
                bins.room *= np.repeat(self.bins.room[:, columns] > numbers, kind.per_gpu, axis=1)
                numbered = {gpu: at for at, gpu in enumerate(gpus)}
                self.slices[slice_key] = _Slices(bins, kind.per_gpu, numbered, columns)
                self._close_unavailable(slice_key, self.slices[slice_key])
        return self.slices.get(slice_key)

    def _close_unavailable(self, slice_key: SliceKey, slices: _Slices) -> None:
        """Nobody says which slices outside jobs hold, so they are taken to be the last that no run has."""
        for node_id, number in self.pool.unavailable_slices(*slice_key).items():
            if (column := self.column.get(node_id)) is None:
                continue
            spots = product(range(self.nodes[column].num_gpus), range(slices.per_gpu))
            others = [spot for spot in spots if (slice_key, (node_id, 1, *spot)) not in self._running_slices]
            for spot in others[-number:]:
                if (at := slices.bin_of(column, *spot)) is not None:
                    slices.bins.room[:, at] = 0

    def _next_outages(self, after: Instant) -> Numbers:
        """For each rack, when it next goes down."""
        starts = np.full(len(self.racks), FOREVER)
        for at, rack in enumerate(self.racks):
            for down in rack.outages:
                if after <= down.start < starts[at]:
                    starts[at] = down.start
        return starts
