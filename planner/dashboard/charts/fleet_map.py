"""Which jobs are on which racks through a day, and which nodes they leave empty."""

from typing import Any

from planner.dashboard.charts.schedule import RunPainter
from planner.dashboard.selectors import Days


def rack_use(days: Days) -> dict[str, Any]:
    painter, use = RunPainter(days), dict(days.racks["use"])
    return use | {
        "axis": painter.axis,
        "day": days.first_day.isoformat(),
        "runs": [
            painter.block(run) | {"pool": run.pool_id, "racks": run.racks} for run in days.schedule.runs
        ],
        "unavailable": {pool.id: pool.unavailable for pool in days.schedule.pools.values()},
        "rests": [rest | {"until": painter.moment(rest["until"])} for rest in use["rests"]],
    }
