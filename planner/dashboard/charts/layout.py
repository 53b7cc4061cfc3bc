"""The parts of the schedule and the fleet map that are slow to compute, and the same for every viewer."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from core.slots import HOUR, SLOT, instant, round_up, slot_of
from planner.models import Plan
from planner.scheduling.horizon import Horizon
from planner.scheduling.idle import SHORTEST_IDLE_PERIOD, NodeUse
from planner.scheduling.in_service import gpus_working
from planner.scheduling.kpis import Period
from planner.scheduling.snapshot import RunSnapshot, Snapshot


def rack_layout(period: Period, snapshot: Snapshot, plan: Plan | None) -> dict[str, Any]:
    """As JSON: the `sites` to draw, and the `use` of their racks and nodes apart from the runs."""

    def hours(at: int) -> float:
        return (min(max(at, period.start), period.end) - period.start) / HOUR

    outages = [
        {"rack": rack.id, "start": hours(down.start), "end": hours(down.end)}
        for pool in period.fleet.pools.values()
        for rack in pool.racks
        for down in rack.downtimes
        if hours(down.start) < hours(down.end)
    ]
    return {"sites": _sites(period), "use": {"outages": outages, **_node_use(period, snapshot, plan)}}


def _sites(period: Period) -> list[dict[str, Any]]:
    """Those that have racks or rented runs in the period."""
    used, pools = {run.pool_id for run in period.runs_inside}, defaultdict(list)
    for pool in period.fleet.pools.values():
        racks = [
            {"id": rack.id, "name": rack.name, "num_gpus": rack.num_gpus}
            for rack in pool.racks
            if rack.added < period.end and rack.retired > period.start
        ]
        if racks or pool.id in used:
            shown = {name: getattr(pool, name) for name in ("id", "slug", "name", "gpu_type", "is_own")}
            pools[pool.site.id].append({"pool": shown, "racks": racks})
    sites = sorted(period.fleet.sites.values(), key=lambda site: not site.is_own)
    return [{"site": {"name": site.name}, "pools": pools[site.id]} for site in sites if pools[site.id]]


def _node_use(period: Period, snapshot: Snapshot, plan: Plan | None) -> dict[str, Any]:
    """It looks past the day to the plan's end. Beyond that, nothing is known to be empty."""
    known_until = max(instant(plan.ends_at) if plan else 0, round_up(snapshot.now))
    # Of an earlier day, only that day's runs are loaded.
    end = known_until if period.end > snapshot.now else period.end
    if end <= period.start:
        return {"nodes": {}, "rests": [], "shortestRest": SHORTEST_IDLE_PERIOD / HOUR}
    horizon, runs, slots = Horizon(period.start, (end,)), defaultdict(list), period.horizon.slots
    this_slot = slot_of(snapshot.now) * SLOT
    for run in period.runs:
        has_just_ended = this_slot < run.end <= snapshot.now  # The map shows this slot as it is now.
        runs[run.pool_id].append(replace(run, end=max(run.start, this_slot)) if has_just_ended else run)
    nodes, rests = {}, []
    for pool in (pool for pool in period.fleet.pools.values() if pool.racks):
        use = NodeUse(pool, runs[pool.id], horizon)
        nodes[str(pool.id)] = {
            "empty": use.empty_nodes()[:slots],
            "stranded": use.stranded_gpus()[:slots],
            "inService": gpus_working(pool, runs[pool.id], horizon)[:slots].tolist(),
            "shared": int(use.is_shared.sum()),
        }
        rests += [
            {
                "pool": pool.name,
                "start": (rest.start - period.start) / HOUR,
                "end": (rest.end - period.start) / HOUR,
                "until": rest.end,
                "open": rest.end == end,
                "shared": rest.is_shared,
                "nodes": [node.name for node in rest.nodes],
                "gpus": sum(node.num_gpus for node in rest.nodes),
            }
            for rest in use.idle_periods()
            if rest.start < period.end
        ]
    return {"nodes": nodes, "rests": rests, "shortestRest": SHORTEST_IDLE_PERIOD / HOUR}


def stack(runs: list[RunSnapshot], horizon: Horizon) -> list[float]:
    """Each block's lower edge, in GPUs: the lowest gap that holds it, long blocks first."""
    floors = [0.0] * len(runs)
    spans = np.array(
        [[max(run.start, horizon.start), min(run.end, horizon.end)] for run in runs], dtype=np.int64
    )
    bottoms, tops = np.zeros(len(runs)), np.zeros(len(runs))
    for index in sorted(
        range(len(runs)), key=lambda i: (-(spans[i, 1] - spans[i, 0]) * runs[i].gpus_held ** 0.5, i)
    ):
        beside = np.flatnonzero(
            (tops > 0) & (spans[:, 0] < spans[index, 1]) & (spans[:, 1] > spans[index, 0])
        )
        beside = beside[bottoms[beside].argsort()]
        reach = np.concatenate(([0], np.maximum.accumulate(tops[beside])))
        gaps = np.flatnonzero(bottoms[beside] - reach[:-1] >= runs[index].gpus_held - 1e-9)
        floors[index] = float(reach[gaps[0] if len(gaps) else -1])
        bottoms[index], tops[index] = floors[index], floors[index] + runs[index].gpus_held
    return floors
