"""Placements on GPUs that have failed, gone into maintenance, been drained or been retired since."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from core.slots import FOREVER
from fleet.snapshot import Fleet, PoolSnapshot, RackSnapshot
from planner.scheduling.dependencies import with_followers
from planner.scheduling.nodes import NodeCapacity, NodeDemand
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import Placement, Placements, Segment, Snapshot
from planner.states import RunState


def void_stranded_placements(working: WorkingCopy) -> None:
    """Void the placements that have lost their GPUs, and those of the jobs that come after them.

    One stays valid if other nodes of its pool are free for it, since the job then starts on those.
    """
    valid = list(filter(None, map(working.before.placement_of, working.jobs.values())))
    affected = defaultdict(list)
    for placement in _on_lost_gpus(valid, working.fleet):
        affected[placement.pool_id].append(placement)
    stranded = set()
    for pool_id, placements in affected.items():
        pool = working.fleet.pools[pool_id]
        racks = {rack for each in placements for segment in each.segments for rack, _ in segment.racks}
        # A plan often uses the rest of a node that is partly drained, and a look at those racks is quick.
        if _without_room(working, pool, placements, valid, racks):
            stranded |= _without_room(working, pool, placements, valid)
    if not stranded:
        return
    for job_id in with_followers(stranded, working.jobs) & {placement.job_id for placement in valid}:
        working.void_placement(job_id)
    working.reasons_to_replan.append("A job's GPUs are no longer available")


def reinstated(placements: Placements, snapshot: Snapshot) -> dict[int, Placement]:
    """Those of `placements` that were voided with their GPUs, at their jobs' present revisions.

    The jobs themselves have not changed. So the next plan starts from these, and moves no more than it must.
    """
    voided = {
        job_id: placement
        for job_id, placement in placements.items()
        if (job := snapshot.jobs.get(job_id)) and job.is_waiting and job.revision == placement.revision + 1
    }
    stranded = [each.job_id for each in _on_lost_gpus(voided.values(), snapshot.fleet) if not each.started]
    job_ids = sorted(with_followers(stranded, snapshot.jobs) & voided.keys())
    return {job_id: replace(voided[job_id], revision=snapshot.jobs[job_id].revision) for job_id in job_ids}


def with_reinstated(snapshot: Snapshot) -> Snapshot:
    """For making the next plan and comparing with it, never for following this one."""
    return replace(snapshot, placements={**snapshot.placements, **reinstated(snapshot.placements, snapshot)})


def _on_lost_gpus(placements: Iterable[Placement], fleet: Fleet) -> list[Placement]:
    troubled = {
        rack.id: rack
        for pool in fleet.pools.values()
        for rack in pool.racks
        if rack.outages or rack.drains or rack.retired != FOREVER
    }
    if not troubled:
        return []
    return [
        placement
        for placement in placements
        if any(
            rack_id in troubled and _is_out(troubled[rack_id], segment)
            for segment in placement.segments
            for rack_id, _ in segment.racks
        )
    ]


def _is_out(rack: RackSnapshot, segment: Segment) -> bool:
    """Whether the rack, or a part of one of the segment's nodes on it, is out of service at some time."""
    drained = {each.node_id for each in rack.drains if each.start < segment.end and each.end > segment.start}
    return not rack.is_up(segment.start, segment.end) or any(place[0] in drained for place in segment.placed)


def _without_room(
    working: WorkingCopy,
    pool: PoolSnapshot,
    affected: list[Placement],
    valid: list[Placement],
    only_racks: Collection[int] | None = None,
) -> set[int]:
    """The jobs of `affected` that find no nodes beside the pool's runs and its other placements."""
    runs = [run for run in working.runs.values() if run.pool_id == pool.id and run.is_open]
    queued = [run for run in runs if run.state != RunState.RUNNING]
    planned = [(each, segment) for each in valid if each.pool_id == pool.id for segment in each.segments]
    times = {at for run in queued for at in (run.start, run.end)}
    times |= {at for _, segment in planned for at in (segment.start, segment.end)}
    nodes = NodeCapacity(pool, working.running_in(pool.id), times, only_racks)
    for run in queued:
        places = tuple(place for place in run.placed if place[0] in nodes.column)
        nodes.take(NodeDemand.of(run, working.jobs[run.job_id], run.start, run.end), places)
    affected_ids = {placement.job_id for placement in affected}
    for placement, segment in planned:
        if placement.job_id not in affected_ids:
            nodes.take_segment(placement, segment)
    displaced = []
    for placement in sorted(affected, key=lambda each: (working.jobs[each.job_id].priority, each.start)):
        for segment in placement.segments:
            demand = NodeDemand.of(placement, working.jobs[placement.job_id], segment.start, segment.end)
            if nodes.has_free(demand, segment.placed):
                nodes.take(demand, segment.placed)
            else:
                displaced.append((placement.job_id, demand))
    stranded = set()
    for job_id, demand in displaced:
        if demand.missing(places := nodes.choose(demand)):
            stranded.add(job_id)
        else:
            nodes.take(demand, places)
    return stranded
