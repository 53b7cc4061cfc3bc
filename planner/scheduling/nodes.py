"""Chooses a job's nodes in one pool: one node if it fits one, else whole nodes on few racks."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from core.slots import FOREVER, Instant
from fleet.backends.launch import fewest_nodes
from fleet.snapshot import NodeSnapshot, PoolSnapshot
from planner.scheduling.node_allocations import is_alien, located
from planner.scheduling.packing import Bins, Numbers, tightest
from planner.scheduling.snapshot import Cut, JobSnapshot, Placement, Places, RunSnapshot


@dataclass(frozen=True)
class Stay:
    """`piece` is the GPUs that have to be on one node if that is fewer than all: a replica of a service."""

    start: Instant
    end: Instant
    num_gpus: int
    cut: Cut | None = None
    piece: int | None = None

    @classmethod
    def of(cls, held: Placement | RunSnapshot, job: JobSnapshot, start: Instant, end: Instant) -> "Stay":
        return cls(start, end, held.num_gpus, held.cut, None if job.throughput is None else job.gpu_step)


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


class NodeRoom:
    """Stays may be added in any order. It is exact for those that begin and end at one of `times`."""

    def __init__(
        self,
        pool: PoolSnapshot,
        running: Iterable[RunSnapshot],
        times: Iterable[Instant],
        only_racks: Collection[int] | None = None,
    ) -> None:
        self.pool, held = pool, located(pool, running)
        self.racks = [rack for rack in pool.racks if only_racks is None or rack.id in only_racks]
        self.nodes: list[NodeSnapshot] = [node for rack in self.racks for node in rack.parts]
        self.column = {node.id: column for column, node in enumerate(self.nodes)}
        self.rack_of = np.repeat(np.arange(len(self.racks)), [len(rack.parts) for rack in self.racks])
        self.is_whole = np.array([node.shared_nodes_id is None for node in self.nodes], dtype=np.bool_)
        # On a node that is set aside, the load is its slices in use, and the room its GPUs in service.
        self.bins = Bins([node.num_gpus for node in self.nodes], {*times, *(run.end for run, _ in held)})
        self.slices: dict[Cut, _Slices] = {}
        self._close_for_outages()
        held = [(run, tuple(each for each in places if each[0] in self.column)) for run, places in held]
        for run, places in held:
            for place in places:
                if is_alien(pool, run, place):
                    self.bins.room[self.bins.rows(-FOREVER, run.end), self.column[place[0]]] = 0
        for run, places in held:
            self.take(Stay(-FOREVER, run.end, run.num_gpus, run.cut), places)
        lasting = (node for rack in self.racks if rack.retired == FOREVER for node in rack.parts)
        self.node_gpus = max((node.num_gpus for node in lasting if node.shared_nodes_id is None), default=1)

    def take(self, stay: Stay, places: Places, times: int = 1) -> None:
        """With `times=-1` they are given back."""
        rows = self.bins.rows(stay.start, stay.end)
        columns = [self.column[place[0]] for place in places]
        self.bins.load[rows, columns] += np.array([times * place[1] for place in places], dtype=np.int32)
        if stay.cut and places and (slices := self._slices(stay.cut)):
            at = slices.bin_of(columns[0], *places[0][2:])
            if at is not None:
                slices.bins.load[rows, at] += times

    def has_free(self, stay: Stay, places: Places) -> bool:
        if sum(place[1] for place in places) != stay.num_gpus or any(
            place[0] not in self.column or len(place) != (4 if stay.cut else 2) for place in places
        ):
            return False
        rows = self.bins.rows(stay.start, stay.end)
        if stay.cut:
            slices = self._slices(stay.cut)
            at = slices.bin_of(self.column[places[0][0]], *places[0][2:]) if slices else None
            return bool(slices and at is not None and slices.bins.free(rows)[at])
        free, pod = self.bins.free(rows) * self.is_whole, self._pod_gpus(stay) or 1
        return all(free[self.column[node]] >= gpus and not gpus % pod for node, gpus in places)

    def choose(self, stay: Stay) -> Places:
        """The answer has fewer GPUs than asked for when there is no proper place for all."""
        if not self.nodes:
            return ()
        rows = self.bins.rows(stay.start, stay.end)
        if stay.cut:
            return self._slice(stay, stay.cut, rows)
        free, woken = self.bins.free(rows) * self.is_whole, self.bins.woken(rows)
        # Racks that go down soon after come first, which keeps the others for the jobs that need them longer.
        goes_down = self._next_outages(stay.end)
        taken, left = np.zeros_like(free), stay.num_gpus
        if pod := self._pod_gpus(stay):
            free[free < pod] = 0
        if left > self.node_gpus and pod in (None, self.node_gpus):
            left = self._take_empty_nodes(left, free, taken, rows, goes_down)
        while left:
            in_rack = np.bincount(self.rack_of, taken)[self.rack_of]
            rack_free = np.bincount(self.rack_of, free)[self.rack_of]
            # Slurm wants a node for each part, so two share one only if they must.
            gpus, order = (
                pod or left,
                (taken > 0, in_rack == 0, goes_down[self.rack_of], woken, free, rack_free),
            )
            if (node := tightest(gpus, free, *order)) is None:
                break
            taken[node], free[node], left = taken[node] + gpus, free[node] - gpus, left - gpus
        for node in np.argsort(-free, kind="stable") if left and stay.piece else ():
            gpus = min(left, int(free[node] - free[node] % stay.piece))
            taken[node], left = taken[node] + gpus, left - gpus
        return tuple(sorted((self.nodes[node].id, int(taken[node])) for node in np.flatnonzero(taken)))

    def could_hold(self, stay: Stay, times: Numbers) -> Numbers:
        """For each of `times`, false if the stay would surely not fit then. Much quicker than choosing."""
        if stay.cut or stay.piece:
            return np.ones(len(times), dtype=np.bool_)
        free = np.maximum(0, self.bins.room - self.bins.load) * self.is_whole
        most = free.max(axis=1, initial=0)
        if pod := self._pod_gpus(stay):
            most = (free - free % pod).sum(axis=1)
        elif stay.num_gpus > self.node_gpus:
            most += (free * (self.bins.load == 0)).sum(axis=1)
        return np.asarray(most[np.searchsorted(self.bins.edges, times, side="right") - 1] >= stay.num_gpus)

    def _pod_gpus(self, stay: Stay) -> int | None:
        """A scheduler is asked for equal parts: 12 GPUs as 2 × 6. None if the job is not split like that."""
        largest = self._scheduled_node_gpus
        if not largest or stay.piece or stay.num_gpus <= self.node_gpus:
            return None
        return stay.num_gpus // fewest_nodes(stay.num_gpus, largest)

    @cached_property
    def _scheduled_node_gpus(self) -> int:
        """Of the largest node, which manifests go by. 0 if no scheduler is known to run the pool."""
        racks = self.pool.racks if self.pool.is_observed or self.pool.launcher else ()
        return max(
            (node.num_gpus for rack in racks if rack.retired == FOREVER for node in rack.parts), default=0
        )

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
                    gpus = min(left, int(free[node]))
                    taken[node], free[node], left = gpus, 0, left - gpus
        return left

    def _slice(self, stay: Stay, cut: Cut, rows: slice) -> Places:
        if (slices := self._slices(cut)) is None:
            return ()
        free = slices.bins.free(rows).reshape(-1, slices.per_gpu)
        goes_down = self._next_outages(stay.end)[self.rack_of[slices.columns]]
        woken = slices.bins.woken(rows, slices.per_gpu), self.bins.woken(rows)[slices.columns]
        if (gpu := tightest(1, free.sum(axis=1), goes_down, *woken)) is None:
            return ()
        column = int(slices.columns[gpu])
        return ((self.nodes[column].id, 1, gpu - slices.gpus[column, 0], int(free[gpu].argmax())),)

    def _slices(self, cut: Cut) -> _Slices | None:
        if cut not in self.slices and (kind := self.pool.slice_kind(*cut)):
            gpus = [
                (column, gpu)
                for column, node in enumerate(self.nodes)
                if node.shared_nodes_id == cut[0]
                for gpu in range(node.num_gpus)
            ]
            if gpus:
                columns, numbers = np.array(gpus).T
                bins = Bins([1] * len(gpus) * kind.per_gpu, self.bins.edges)
                # Nobody says which of a node's GPUs are drained, so they are taken to be its last.
                bins.room *= np.repeat(self.bins.room[:, columns] > numbers, kind.per_gpu, axis=1)
                self.slices[cut] = _Slices(bins, kind.per_gpu, {g: at for at, g in enumerate(gpus)}, columns)
        return self.slices.get(cut)

    def _close_for_outages(self) -> None:
        bins, first = self.bins, 0
        for rack in self.racks:
            columns = slice(first, first := first + len(rack.parts))
            for drain in rack.drains:
                if drain.end > drain.start:
                    column = self.column.get(drain.node_id, columns.start)
                    bins.room[bins.rows(drain.start, drain.end), column] -= drain.gpus
            for down in rack.downtimes:
                if down.end > down.start:
                    bins.room[bins.rows(down.start, down.end), columns] = 0

    def _next_outages(self, after: Instant) -> Numbers:
        return np.array(
            [
                min((down.start for down in rack.outages if down.start >= after), default=FOREVER)
                if rack.outages
                else FOREVER
                for rack in self.racks
            ]
        )
