"""Where an own pool has room for a job that starts now."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from core.slots import FOREVER, Instant
from fleet.snapshot import PoolSnapshot
from planner.scheduling.horizon import Horizon
from planner.scheduling.job_bundles import joined
from planner.scheduling.node_allocations import located
from planner.scheduling.nodes import NodeCapacity, NodeDemand
from planner.scheduling.racks import with_places
from planner.scheduling.scenario_pools import Subpool, free_gpus
from planner.scheduling.snapshot import JobSnapshot, Placement, Places, RunSnapshot
from planner.states import RunState


class Room:
    """The GPUs and nodes that a pool's open runs leave, and the placements that are taken on top of them.

    `times` are all at which a later placement begins or ends.
    """

    def __init__(
        self, pool: PoolSnapshot, runs: Sequence[RunSnapshot], horizon: Horizon, times: Iterable[Instant]
    ) -> None:
        self.pool, self.horizon, self.times = pool, horizon, times
        self.runs = joined(runs)
        self.free = free_gpus(pool, self.runs, horizon)
        self._unplaced: list[tuple[Placement, int]] = []

    def has_gpus(self, placement: Placement) -> bool:
        return self.shortage(placement) <= 0

    def shortage(self, placement: Placement) -> int:
        """The most GPUs that it lacks at any time."""
        if (free := self.free.get(Subpool.holding(self.pool, placement))) is None:
            return placement.num_gpus
        spans = (free[self.horizon.touching(*span)] for span in placement.spans)
        return placement.num_gpus - min(int(each.min(initial=placement.num_gpus)) for each in spans)

    def on_nodes(self, placement: Placement, job: JobSnapshot) -> Placement | None:
        """A placement of one segment, with its nodes. None if it has no room."""
        if not self.has_gpus(placement):
            return None
        demand = NodeDemand.of(placement, job, *placement.spans[0])
        places = self._nodes().choose(demand)
        return None if demand.missing(places) else with_places(placement, 0, places, self.pool)

    def take(self, placement: Placement, times: int = 1) -> None:
        """With `times=-1` it is given back."""
        if (free := self.free.get(Subpool.holding(self.pool, placement))) is not None:
            # A bundle's jobs share their GPUs, so its first stands for all.
            for span in placement.spans if placement.bundle in (None, placement.job_id) else ():
                free[self.horizon.touching(*span)] -= times * placement.num_gpus
        self._unplaced.append((placement, times))

    def release(self, run: RunSnapshot, times: int = 1) -> None:
        """Free a running run's GPUs, or with `times=-1` undo that."""
        slots = self.horizon.touching(run.start, run.end)
        self.free[Subpool.holding(self.pool, run)][slots] += times * run.num_gpus
        demand = NodeDemand(-FOREVER, run.end, run.num_gpus, run.slice_key)
        self._nodes().take(demand, self._places[run.id], -times)

    def _nodes(self) -> NodeCapacity:
        """Most questions are answered by the count alone, so the nodes are brought up to date on demand."""
        nodes = self._of_runs
        for placement, times in self._unplaced:
            for segment in placement.segments:
                nodes.take_segment(placement, segment, times)
        self._unplaced.clear()
        return nodes

    @cached_property
    def _of_runs(self) -> NodeCapacity:
        ahead = [run for run in self.runs if run.state != RunState.RUNNING]
        times = {*self.times, *(at for run in ahead for at in (run.start, run.end))}
        outages = [(each.start, each.end) for rack in self.pool.racks for each in rack.downtimes]
        outages += [(each.start, each.end) for rack in self.pool.racks for each in rack.drains]
        times |= {at for span in outages for at in span if at > self.horizon.start}
        nodes = NodeCapacity(self.pool, self._running, times)
        for run in ahead:
            places = tuple(place for place in run.placed if place[0] in nodes.column)
            nodes.take(NodeDemand(run.start, run.end, run.num_gpus, run.slice_key), places)
        return nodes

    @cached_property
    def _running(self) -> list[RunSnapshot]:
        return [run for run in self.runs if run.state == RunState.RUNNING]

    @cached_property
    def _places(self) -> dict[int, Places]:
        return {run.id: places for run, places in located(self.pool, self._running)}
