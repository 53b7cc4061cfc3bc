"""On which nodes runs are: as a scheduler has said, else as planned, else wherever their racks have room."""

from collections import Counter
from collections.abc import Iterable
from itertools import product

from fleet.snapshot import PoolSnapshot
from planner.scheduling.snapshot import Places, RackShares, RunSnapshot


class NodeAllocations:
    """The nodes and slices that a pool's runs hold at one moment."""

    def __init__(self, pool: PoolSnapshot) -> None:
        self.pool = pool
        self.gpus = Counter[int]()  # whole ones, by node
        self.slices = Counter[tuple[object, ...]]()

    def add(self, run: RunSnapshot) -> Places:
        if len(run.placed) == 1 and not (run.slice or run.nodes):  # Most runs are on one node, as planned.
            node_id, gpus = run.placed[0]
            node, held = self.pool.nodes.get(node_id), self.gpus.get(node_id, 0) + gpus
            if node and held <= node.num_gpus and run.racks == ((node.rack_id, gpus),):
                self.gpus[node_id] = held
                return run.placed
        places = self._slice_of(run) if run.slice else self._nodes_of(run)
        self._count(run, places, 1)
        return places

    def remove(self, run: RunSnapshot, places: Places) -> None:
        self._count(run, places, -1)

    def _count(self, run: RunSnapshot, places: Places, times: int) -> None:
        for place in places:
            if run.slice:
                self.slices[run.slice, *place] += times
            else:
                self.gpus[place[0]] += times * place[1]

    def _nodes_of(self, run: RunSnapshot) -> Places:
        nodes = self.pool.nodes
        if run.nodes:
            return tuple(place for place in run.nodes if place[0] in nodes)
        if racks_of(self.pool, run.placed) == run.racks and all(
            self.gpus[node] + gpus <= nodes[node].num_gpus for node, gpus in run.placed
        ):
            return run.placed
        taken = Counter[int]()
        for rack_id, left in run.racks:
            rack = next((rack for rack in self.pool.racks if rack.id == rack_id), None)
            drained = {drain.node_id for drain in rack.drains} if rack else set()
            free = {node.id: node.num_gpus - self.gpus[node.id] for node in (rack.parts if rack else ())}
            avoided = {pk for pk in free if pk in drained or nodes[pk].shared_nodes_id is not None}
            while left and (free := {node: gpus for node, gpus in free.items() if gpus > 0}):
                node = min(free, key=lambda pk: (pk in avoided, free[pk] < left, abs(free[pk] - left)))
                taken[node] = min(left, free.pop(node))
                left -= taken[node]
        return tuple(sorted(taken.items()))

    def _slice_of(self, run: RunSnapshot) -> Places:
        known = run.nodes or run.placed
        if run.has_outside_slice or not known or (node := self.pool.nodes.get(known[0][0])) is None:
            return ()
        if run.placed and run.placed[0][0] == node.id and not self.slices[run.slice, *run.placed[0]]:
            return run.placed
        kind = self.pool.slice_kind(node.shared_nodes_id, run.slice)
        spots = product([node.id], [1], range(node.num_gpus), range(kind.per_gpu if kind else 0))
        return (next((spot for spot in spots if not self.slices[run.slice, *spot]), (node.id, 1, 0, 0)),)


def located(pool: PoolSnapshot, running: Iterable[RunSnapshot]) -> list[tuple[RunSnapshot, Places]]:
    """Runs that all hold their GPUs now. What was seen goes before what was planned."""
    allocations = NodeAllocations(pool)
    runs = sorted(running, key=lambda run: (not run.nodes, not run.placed, -run.num_gpus, run.id))
    return [(run, allocations.add(run)) for run in runs]


def racks_of(pool: PoolSnapshot, places: Places) -> RackShares:
    racks: dict[int, int] = {}
    for place in places:
        rack_id = node.rack_id if (node := pool.nodes.get(place[0])) else 0
        racks[rack_id] = racks.get(rack_id, 0) + place[1]
    return tuple(sorted(racks.items()))


def is_repartitioned(pool: PoolSnapshot, run: RunSnapshot, place: tuple[int, ...]) -> bool:
    """Whether the node is now shared in another way than the run has it. It is unusable until that ends."""
    group_id = pool.nodes[place[0]].shared_nodes_id
    if not run.slice:
        return group_id is not None
    kind = pool.slice_kind(group_id, run.slice)
    return group_id != run.shared_nodes_id or kind is None or place[3] >= kind.per_gpu
