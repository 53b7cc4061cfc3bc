"""Which jobs are on which racks, through a day."""

from typing import Any

from core.slots import HOUR
from planner.charts.axis import time_axis
from planner.charts.schedule import describe
from planner.selectors.days import Days


def sites_with_racks(days: Days) -> list[dict[str, Any]]:
    """The sites that have racks or rented runs on this day."""
    period, used = days.period, {run.pool_id for run in days.period.runs_inside}
    sites = []
    for site in sorted(period.fleet.sites.values(), key=lambda site: not site.is_own):
        pools = [
            {"pool": pool, "racks": racks}
            for pool in period.fleet.pools.values()
            if pool.site.id == site.id
            if (racks := [r for r in pool.racks if r.added < period.end and r.retired > period.start])
            or pool.id in used
        ]
        if pools:
            sites.append({"site": site, "pools": pools})
    return sites


def rack_use(days: Days) -> dict[str, Any]:
    period = days.period

    def hours(at: int) -> float:
        return (min(max(at, period.start), period.end) - period.start) / HOUR

    return {
        "axis": time_axis(period.start, period.end, days.snapshot.now, days.snapshot.zone),
        "day": days.first_day.isoformat(),
        "runs": [
            describe(run, days)
            | {
                "start": hours(run.start),
                "end": hours(run.end),
                "pool": run.pool_id,
                "gpus": run.num_gpus,
                "racks": run.racks,
            }
            for run in period.runs_inside
        ],
        "outages": [
            {"rack": rack.id, "start": hours(down.start), "end": hours(down.end)}
            for pool in period.fleet.pools.values()
            for rack in pool.racks
            for down in rack.downtimes
            if hours(down.start) < hours(down.end)
        ],
    }
