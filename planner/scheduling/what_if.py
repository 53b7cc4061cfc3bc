"""Changed copies of a snapshot, for questions that never touch the live plan."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal

from core.slots import FOREVER, SLOT, Instant, slot_of
from fleet.snapshot import Downtime, Fleet, NodeSnapshot, PoolSnapshot, RackSnapshot
from planner.scheduling.added_gpus import AddedGpus, with_pool
from planner.scheduling.advance import advance
from planner.scheduling.lost_gpus import reinstated
from planner.scheduling.snapshot import JobSnapshot, Snapshot


@dataclass(frozen=True)
class Changes:
    racks_pool_id: int | None = None
    racks: int = 0  # added, or lost when negative
    gpus_per_rack: int = 64
    gpus_per_node: int = 8  # in a new pool
    added: AddedGpus | None = None
    lost_site_id: int | None = None
    priced_pool_id: int | None = None
    price_per_gpu_hour: Decimal | None = None
    demand_percent: int = 100
    daily_rent_budget: Decimal | None = None


def changed(snapshot: Snapshot, changes: Changes) -> Snapshot:
    """Jobs on lost racks are interrupted, as they would be."""
    pools = {pool.id: _changed_pool(pool, changes, snapshot) for pool in snapshot.fleet.pools.values()}
    snapshot = replace(
        snapshot, fleet=_with_added(replace(snapshot.fleet, pools=pools), changes, snapshot.now)
    )
    snapshot = replace(snapshot, jobs=_scaled(snapshot, changes.demand_percent / 100))
    if changes.daily_rent_budget is not None:
        snapshot = with_budget(snapshot, changes.daily_rent_budget)
    working = advance(snapshot)
    # The search starts from the baseline's placements, also from those on lost racks.
    for job_id in reinstated(snapshot.placements, working.snapshot()):
        working.edit_job(job_id, revision=snapshot.jobs[job_id].revision)
    for run in list(working.runs.values()):
        pool = pools[run.pool_id]
        if not pool.is_own and pool.site.id == changes.lost_site_id and working.runs[run.id].is_open:
            working.interrupt(run, snapshot.now, "Its site is lost")
    return working.snapshot()


def with_budget(snapshot: Snapshot, budget: Decimal | None) -> Snapshot:
    return replace(snapshot, rules=replace(snapshot.rules, daily_rent_budget=budget))


def _changed_pool(pool: PoolSnapshot, changes: Changes, snapshot: Snapshot) -> PoolSnapshot:
    def lose(is_lost: Callable[[RackSnapshot], bool]) -> tuple[RackSnapshot, ...]:
        failure = Downtime(snapshot.now, FOREVER, interrupts=True)
        return tuple(
            replace(rack, outages=(*rack.outages, failure)) if is_lost(rack) else rack for rack in pool.racks
        )

    if pool.site.id == changes.lost_site_id:
        return replace(pool, racks=lose(lambda rack: True), offers=())
    if pool.id == changes.priced_pool_id and (price := changes.price_per_gpu_hour) is not None:
        # Committed hours stay free to the plan, as they are paid for whether or not they are used.
        offers = (
            each if each.is_prepaid else replace(each, price_per_gpu_hour=price) for each in pool.offers
        )
        return replace(pool, offers=tuple(offers))
    if pool.id == changes.racks_pool_id and changes.racks < 0:
        lost = [rack.id for rack in pool.racks if rack.is_up(snapshot.now, snapshot.now + 1)][changes.racks :]
        return replace(pool, racks=lose(lambda rack: rack.id in lost))
    if pool.id == changes.racks_pool_id:
        return _with_racks(pool, changes.racks * changes.gpus_per_rack, 1, changes, snapshot.now)
    return pool


def _with_added(fleet: Fleet, changes: Changes, now: Instant) -> Fleet:
    if changes.added is None:
        return fleet
    pool = changes.added.pool_in(fleet)
    if pool.is_own:
        pool = _with_racks(pool, changes.added.num_gpus, max(0, changes.racks) + 1, changes, now)
    return with_pool(fleet, pool)


def _with_racks(
    pool: PoolSnapshot, gpus: int, first_number: int, changes: Changes, now: Instant
) -> PoolSnapshot:
    """New racks and their nodes have negative ids, which follow from the racks' numbers."""
    size, racks = changes.gpus_per_rack, []
    node_gpus = max((node.num_gpus for node in pool.nodes.values()), default=changes.gpus_per_node)
    for number, placed in enumerate(range(0, gpus, size), start=first_number):
        rack_gpus = min(size, gpus - placed)
        nodes = tuple(
            NodeSnapshot(-number * size - first, -number, "new", min(node_gpus, rack_gpus - first))
            for first in range(0, rack_gpus, node_gpus)
        )
        racks.append(RackSnapshot(-number, "new", rack_gpus, slot_of(now) * SLOT, nodes=nodes))
    return replace(pool, racks=(*pool.racks, *racks))


def _scaled(snapshot: Snapshot, factor: float) -> dict[int, JobSnapshot]:
    """Waiting jobs are copied or left out evenly within each kind, and online inference grows in place."""
    jobs, next_id = {}, max(snapshot.jobs, default=0) + 1
    seen: dict[str, int] = {}
    for job in sorted(snapshot.jobs.values(), key=lambda job: (job.work, job.id)):
        if not job.is_waiting:
            jobs[job.id] = job
        elif job.throughput is not None:
            jobs[job.id] = replace(job, throughput=job.throughput * factor)
        else:
            seen[job.kind] = position = seen.get(job.kind, 0) + 1
            copies = math.floor(position * factor + 0.5) - math.floor((position - 1) * factor + 0.5)
            for copy in range(copies):
                job_id = -next_id if copy else job.id
                jobs[job_id] = replace(job, id=job_id, pinned_start=None) if copy else job
                next_id += 1
    left_out = snapshot.jobs.keys() - jobs.keys()
    return {pk: replace(job, awaits=job.awaits - left_out) if job.awaits else job for pk, job in jobs.items()}
