"""How many of an own pool's GPUs are in service, slot by slot."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from core.slots import round_up
from fleet.snapshot import PoolSnapshot, RackSnapshot
from planner.scheduling.horizon import Horizon
from planner.scheduling.nodes import gpus_in_service
from planner.scheduling.snapshot import RunSnapshot

Counts = NDArray[np.int64]


def gpus_up(pool: PoolSnapshot, horizon: Horizon) -> Counts:
    """An own pool's GPUs that can take a new job, with those that are set aside."""
    plain, troubled = _by_trouble(pool.racks, horizon)
    return np.asarray(plain + gpus_in_service(troubled, horizon.slots, horizon.touching).sum(axis=0))


def gpus_working(pool: PoolSnapshot, runs: Iterable[RunSnapshot], horizon: Horizon) -> Counts:
    """What utilization is measured against: also the GPUs that are restricted, and those on which
    a job is still running although they are drained or their maintenance has begun."""
    plain, troubled = _by_trouble(pool.racks, horizon)
    gpus = np.full(horizon.slots, plain, dtype=np.int64)
    if not troubled:
        return gpus
    on_nodes, on_racks = defaultdict(list), defaultdict(list)
    for run in runs:
        if run.pool_id == pool.id and run.start < horizon.end and run.end > horizon.start:
            # As much as fills a slot, so that the slot in which one job follows another counts once.
            slots = horizon.touching(round_up(run.start), round_up(run.end))
            share = run.gpu_share if run.slice else 1
            for node_id, number, *_ in run.nodes or run.placed:
                on_nodes[node_id].append((slots, number * share))
            for rack_id, number in run.racks:
                on_racks[rack_id].append((slots, number * share))

    def held(uses: Iterable[tuple[slice, float]], most: int) -> Counts:
        total = np.zeros(horizon.slots)
        for slots, number in uses:
            total[slots] += number
        return np.ceil(total.round(6)).clip(0, most).astype(np.int64)

    for rack in troubled:
        out = replace(rack, drains=tuple(drain for drain in rack.drains if not drain.is_in_service))
        up = gpus_in_service([out], horizon.slots, horizon.touching)
        for at, node in enumerate(rack.parts):
            if node.id in on_nodes and up[at].min() < node.num_gpus:
                up[at] = np.maximum(up[at], held(on_nodes[node.id], node.num_gpus))
        working = np.maximum(up.sum(axis=0), held(on_racks[rack.id], rack.num_gpus))
        for down in (rack.downtimes[0], *(each for each in rack.downtimes if each.interrupts)):
            if down.end > down.start:
                working[horizon.touching(down.start, down.end)] = 0
        gpus += working
    return gpus


def _by_trouble(racks: Iterable[RackSnapshot], horizon: Horizon) -> tuple[int, list[RackSnapshot]]:
    """The GPUs of the racks that are whole throughout, and the other racks."""
    plain, troubled = 0, []
    for rack in racks:
        if not rack.drains and rack.is_up(horizon.start, horizon.end):
            plain += rack.num_gpus
        else:
            troubled.append(rack)
    return plain, troubled
