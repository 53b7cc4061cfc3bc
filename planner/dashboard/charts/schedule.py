"""The utilization timeline, and the schedule: a lane for each pool, a block for each run."""

from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
from django.urls import reverse
from django.utils.text import capfirst

from core import text
from core.slots import HOUR, SLOT, Instant, instant, to_datetime
from fleet.models import Purchase
from planner.dashboard.charts.axis import time_axis
from planner.dashboard.day_results import RunRow
from planner.dashboard.selectors import Days
from planner.states import Kind

KINDS = {value: str(label) for value, label in Kind.choices}


class RunPainter:
    """Turns runs into the blocks that one user sees. A large day has thousands, and few different times."""

    def __init__(self, days: Days) -> None:
        now, zone = days.source.now, days.installation.zone
        self.days = days
        self.axis = time_axis(days.source.start, days.source.end, instant(now), zone)
        self.moment = cache(lambda at: text.moment(to_datetime(at), now, zone=zone))
        self.jobs_url = reverse("job", args=[1]).removesuffix("1/")
        self._span = cache(self._describe_span)
        self._place = cache(self._describe_place)
        self._team = cache(lambda pk: (days.team_name(pk), days.sees(pk)))

    def block(self, run: RunRow) -> dict[str, Any]:
        """`lines` are shown on hover. Of another team's job they give only team, kind and GPUs."""
        start, end, when = self._span(run.start, run.end)
        team, is_visible = self._team(run.team_id)
        kind, where = KINDS[run.kind], self._place(run.size, run.pool_id)
        block = {
            "kind": run.kind,
            "job": run.job_id,
            "start": start,
            "end": end,
            "floor": run.floor,
            "gpus": run.gpus_held,
        }
        if is_visible:
            block["lines"] = [run.name, f"{kind}, team {team}", where, when, run.notes]
            block["url"] = f"{self.jobs_url}{run.job_id}/"
        else:
            block["lines"] = [f"{kind} of team {team}", where, when]
        return block

    def _describe_span(self, start: Instant, end: Instant) -> tuple[float, float, str]:
        """Its edges on the axis, and its times in words."""
        first, last = self.days.source.start, self.days.source.end
        left, right = ((min(max(at, first), last) - first) / HOUR for at in (start, end))
        return left, right, f"{self.moment(start)} to {self.moment(end)}"

    def _describe_place(self, size: str, pool_id: int) -> str:
        return f"{capfirst(size)} of {self.days.schedule.pools[pool_id].name}"


def day_charts(days: Days, highlight: int | None) -> dict[str, Any]:
    """The blocks of the job or group `highlight` are marked. A filter leaves the others where they are."""
    painter, by_pool = RunPainter(days), defaultdict(list)
    for run in days.selected_runs:
        if run.gpu_hours:
            by_pool[run.pool_id].append(run)

    def block(run: RunRow) -> dict[str, Any]:
        is_marked = highlight is not None and highlight in (run.job_id, run.group_id)
        return painter.block(run) | {"marked": True} if is_marked else painter.block(run)

    pools = [
        pool
        for pool in days.schedule.pools.values()
        if days.selection.site in ("", pool.site)
        and (by_pool[pool.id] or any(pool.capacity) or pool.unavailable)
    ]
    edges = np.arange(days.source.start, days.source.end + 1, SLOT)
    capacity = sum((np.array(pool.capacity) for pool in pools), np.zeros(len(edges) - 1, dtype=np.int64))
    load = {
        purchase: _load(
            [run for pool in pools if pool.purchase == purchase for run in by_pool[pool.id]], edges
        )
        for purchase in Purchase.values
    }
    lanes = [
        {
            "name": pool.name,
            "gpus": max(pool.capacity),
            "purchase": pool.purchase,
            "unavailable": pool.unavailable,
            "blocks": list(map(block, by_pool[pool.id])),
        }
        for pool in pools
    ]
    return {"axis": painter.axis, "load": load, "capacity": capacity.tolist(), "lanes": lanes}


def _load(runs: list[RunRow], edges: Any) -> list[float]:
    """The mean GPUs held in each slot."""
    gpus_by_span = defaultdict[tuple[Instant, Instant], float](float)
    for run in runs:
        gpus_by_span[run.start, run.end] += run.gpus_held
    starts, ends = np.array(list(gpus_by_span)).reshape(-1, 2).T
    seconds = np.diff(np.clip(edges, starts[:, None], ends[:, None]))
    return list((np.array(list(gpus_by_span.values())) @ seconds / SLOT).round(1).tolist())
