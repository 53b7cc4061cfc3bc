"""Puts a plan's jobs on racks and nodes, and says which of them do not fit."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from core.slots import FOREVER, SLOT, Instant
from fleet.snapshot import PoolSnapshot
from planner.scheduling.eligibility import suits
from planner.scheduling.horizon import Horizon
from planner.scheduling.node_allocations import racks_of
from planner.scheduling.nodes import NodeCapacity, NodeDemand
from planner.scheduling.packing import turn
from planner.scheduling.snapshot import (
    JobSnapshot,
    Placement,
    Placements,
    Places,
    RunSnapshot,
    Segment,
    Snapshot,
)
from planner.states import RunState

RANKS = 5
MOST_ORDERS = 4


@dataclass(frozen=True)
class Unplaceable:
    """A job for which the pool has enough GPUs at each moment, but not the same ones or not side by side.

    From `start` to `end`, the pool would have to hand out `gpus_short` fewer.
    """

    placement: Placement
    start: Instant
    end: Instant
    gpus_short: int


@dataclass(frozen=True, eq=False)
class _Request:
    """One segment of a job, or the only segments of a bundle's jobs."""

    demand: NodeDemand
    job: JobSnapshot
    placements: tuple[Placement, ...]
    index: int
    preferred: Places
    snapshot: Snapshot

    @property
    def is_started(self) -> bool:
        return self.placements[0].started

    @property
    def gpu_seconds(self) -> int:
        return self.demand.num_gpus * (self.demand.end - self.demand.start)

    @cached_property
    def rank(self) -> int:
        """Who gives way to whom. The last rank can wait or be rented, which costs only money."""
        job = self.job
        is_fixed = job.throughput is not None or job.pinned_start is not None
        rented = (pool for pool in self.snapshot.fleet.pools.values() if not pool.is_own)
        cannot_rent = bool(job.deadline) and not any(suits(job, pool, self.snapshot.now) for pool in rented)
        return [self.is_started, is_fixed, job.urgent, cannot_rent, True].index(True)

    @property
    def turn(self) -> tuple[float, ...]:
        return *turn(self.demand.start, self.demand.end, self.demand.num_gpus), self.job.id


class _Packing:
    """One pool's requests on its nodes. `failed` has the GPUs that each of the others lacks."""

    def __init__(self, nodes: NodeCapacity) -> None:
        self.nodes = nodes
        self.places: dict[_Request, Places] = {}
        self.failed: dict[_Request, int] = {}
        self.small: defaultdict[int, list[_Request]] = defaultdict(list)  # by node

    @property
    def loss(self) -> list[int]:
        return [sum(each.gpu_seconds for each in self.failed if each.rank == rank) for rank in range(RANKS)]

    def add(self, request: _Request, *, as_preferred: bool) -> None:
        demand, nodes = request.demand, self.nodes
        places = (
            request.preferred
            if as_preferred and nodes.has_free(demand, request.preferred)
            else nodes.choose(demand)
        )
        evicted: list[_Request] = []
        if demand.missing(places) and not demand.slice_key:
            places, evicted = self._make_way(request, places)
        self._settle(request, places)
        for other in sorted(evicted, key=lambda each: (each.rank, -each.gpu_seconds)):
            self.add(other, as_preferred=False)

    def _settle(self, request: _Request, places: Places) -> None:
        if short := request.demand.missing(places):
            self.failed[request] = short
            if not request.is_started:
                return
            places = self.nodes.choose(replace(request.demand, piece=1))  # Facts win.
        self.nodes.take(request.demand, places)
        self.places[request] = places
        if (
            len(places) == 1
            and request.demand.num_gpus < self.nodes.node_gpus
            and not request.demand.slice_key
        ):
            self.small[places[0][0]].append(request)

    def _make_way(self, request: _Request, places: Places) -> tuple[Places, list[_Request]]:
        """Clears nodes of lesser, small jobs, which are much easier to place anew than a large one."""
        demand, clearable = request.demand, []
        for node, residents in self.small.items():
            others = [
                each
                for each in residents
                if each.demand.start < demand.end and each.demand.end > demand.start
            ]
            is_lesser = all(
                (each.rank, -each.gpu_seconds) > (request.rank, -request.gpu_seconds) and not each.is_started
                for each in others
            )
            if others and is_lesser:
                loss = -min(each.rank for each in others), sum(each.gpu_seconds for each in others)
                clearable.append((loss, node, others))
        lifted, found = list[tuple[int, list[_Request]]](), places
        for _, node, others in sorted(clearable, key=lambda entry: entry[:2]):
            for other in others:
                self.nodes.take(other.demand, self.places[other], -1)
            lifted.append((node, others))
            if not demand.missing(found := self.nodes.choose(demand)):
                break
        needed = set() if demand.missing(found) else {place[0] for place in found}
        evicted = []
        for node, others in lifted:
            for other in others:
                if node in needed:
                    evicted.append(other)
                    self.small[node].remove(other)
                    del self.places[other]
                else:
                    self.nodes.take(other.demand, self.places[other])
        return found if needed else places, evicted


def assign_racks(
    placements: Placements, snapshot: Snapshot, earlier: Placements | None = None
) -> tuple[dict[int, Placement], list[Unplaceable]]:
    """The placements that fit, with their racks and nodes, and those that do not.

    Running jobs keep their nodes. So do the others as they are in `earlier`, if everything then fits.
    """
    running = {run.job_id: run for run in snapshot.runs if run.state == RunState.RUNNING}
    by_pool = defaultdict(list)
    for placement in placements.values():
        by_pool[placement.pool_id].append(placement)
    fitted, unplaceable = dict(placements), []
    for pool_id, in_pool in by_pool.items():
        pool = snapshot.fleet.pools[pool_id]
        if not (pool.is_own and (requests := list(_requests(in_pool, snapshot, running, earlier or {})))):
            continue
        packing = _best_packing(pool, [run for run in running.values() if run.pool_id == pool_id], requests)
        for request, places in packing.places.items():
            for placement in request.placements:
                fitted[placement.job_id] = with_places(fitted[placement.job_id], request.index, places, pool)
        for request, short in packing.failed.items():
            if not request.is_started and request.job.id in fitted:
                unplaceable.append(_unplaceable(pool, request, short))
                for placement in request.placements:
                    del fitted[placement.job_id]
    return fitted, unplaceable


def with_places(placement: Placement, index: int, places: Places, pool: PoolSnapshot) -> Placement:
    segments = list(placement.segments)
    segments[index] = Segment(segments[index].start, segments[index].end, racks_of(pool, places), places)
    return replace(placement, segments=tuple(segments))


def planned_nodes(snapshot: Snapshot, placements: Placements, horizon: Horizon, pool_id: int) -> NodeCapacity:
    """The pool's nodes, with its running jobs and those placements on them."""
    pool = snapshot.fleet.pools[pool_id]
    running = [run for run in snapshot.runs if run.state == RunState.RUNNING and run.pool_id == pool.id]
    begun = {(run.job_id, run.start) for run in running}
    ahead = [
        (placement, segment)
        for placement in placements.values()
        if placement.pool_id == pool.id and (job := snapshot.jobs.get(placement.job_id)) and job.is_open
        for segment in placement.segments
        if (job.id, segment.start) not in begun
    ]
    times = {at for _, segment in ahead for at in (segment.start, segment.end)}
    nodes = NodeCapacity(pool, running, {*times, *range(horizon.start, horizon.end + 1, SLOT)})
    for placement, segment in ahead:
        nodes.take_segment(placement, segment)
    return nodes


def _requests(
    placements: Iterable[Placement], snapshot: Snapshot, running: Collection[int], earlier: Placements
) -> Iterator[_Request]:
    bundles = defaultdict(list)
    for placement in placements:
        bundles[placement.bundle or placement.job_id].append(placement)
    for bundle in bundles.values():
        bundle.sort(key=lambda each: each.start)
        job = snapshot.jobs[bundle[0].job_id]
        for index, demand in enumerate(NodeDemand.of_segments(bundle, job)):
            if index or job.id not in running:
                preferred = earlier[job.id].places_at(demand.start) if job.id in earlier else ()
                yield _Request(demand, job, tuple(bundle), index, preferred, snapshot)


def _best_packing(pool: PoolSnapshot, running: list[RunSnapshot], requests: list[_Request]) -> _Packing:
    """In order of start, whole nodes always fit. Jobs that must not fail get to choose first if they do."""
    times = {at for each in requests for at in (each.demand.start, each.demand.end)}
    tried, favoured = list[_Packing](), set[_Request]()

    def fits(first: Callable[[_Request], int], *, as_preferred: bool = False) -> bool:
        tried.append(packing := _Packing(NodeCapacity(pool, running, times)))
        for request in sorted(requests, key=lambda each: (first(each), *each.turn)):
            packing.add(request, as_preferred=as_preferred)
        return not packing.failed

    if any(each.preferred for each in requests) and fits(lambda each: not each.preferred, as_preferred=True):
        return tried[-1]
    for orders_left in reversed(range(MOST_ORDERS)):
        if fits(lambda each: each.rank if each in favoured else RANKS):
            break
        if not (pressing := {each for each in tried[-1].failed if each.rank < RANKS - 1} - favoured):
            break
        # Helping some may only push out others, so in the last order they all go first.
        favoured.update(pressing if orders_left > 1 else (each for each in requests if each.rank < RANKS - 1))
    return min(tried, key=lambda packing: packing.loss)


def _unplaceable(pool: PoolSnapshot, request: _Request, short: int) -> Unplaceable:
    """Where racks go down under it, that moment is the cause. Otherwise the nodes are too full throughout."""
    demand, placement = request.demand, request.placements[0]
    starts = (down.start for rack in pool.racks for down in rack.outages if down.start >= demand.start)
    if (first := min(starts, default=FOREVER)) < demand.end:
        return Unplaceable(placement, first, first + 1, short)
    return Unplaceable(placement, demand.start, demand.end, short)
