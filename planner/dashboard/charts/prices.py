"""The heat map of what one more GPU would be worth."""

from typing import Any

import numpy as np
import plotly.graph_objects as go

from core.charts import Chart, as_text, cell, colour, figure, now_line
from core.models import Installation
from core.slots import HOUR, SLOT, Instant, instant
from fleet.models import Pool
from planner.dashboard.charts.axis import MARGIN, axis_layout, time_axis
from planner.models import Plan

HourlyPrices = dict[str, list[float | None]]
COLOUR_BAR = {
    "orientation": "h",
    "thickness": 8,
    "len": 0.3,
    "x": 1,
    "xanchor": "right",
    "y": 1,
    "yanchor": "bottom",
    "outlinewidth": 0,
}


def price_map(plan: Plan, now: Instant) -> Chart | None:
    """Over the plan's whole horizon."""
    start, end = instant(plan.starts_at) // HOUR * HOUR, instant(plan.ends_at)
    axis = time_axis(start, end, now, Installation.load().zone)
    return heat_map(hourly_prices(plan, start, end), axis, plan.currency)


def hourly_prices(plan: Plan, start: Instant, end: Instant) -> HourlyPrices:
    """The mean of each hour, by the pool's name. Empty if the plan has no prices for that time."""
    prices = plan.slot_prices
    pools = Pool.objects.select_related("site", "gpu_type").in_bulk(field_name="slug")
    slots = np.arange(start, end + 3 * SLOT, SLOT)[: -(-(end - start) // (4 * SLOT)) * 4] - prices.start
    slots //= SLOT
    rows = {}
    for pool_id, per_slot in prices.by_pool.items():
        pool = pools.get(pool_id)
        # In the slot that is under way nothing can start, so it has no price.
        known = ((slots >= plan.first_slot) & (slots < len(per_slot))).reshape(-1, 4)
        if pool and known.any() and (pool.is_own or any(per_slot)):
            values = np.take(per_slot, slots, mode="clip").reshape(-1, 4) * known
            hours = zip(values.sum(axis=1).tolist(), known.sum(axis=1).tolist(), strict=True)
            rows[str(pool)] = [round(total / number, 2) if number else None for total, number in hours]
    return rows


def heat_map(prices: HourlyPrices, axis: dict[str, Any], currency: str) -> Chart | None:
    if not prices:
        return None
    z = np.array(list(prices.values()), dtype=float)
    hours = axis["slots"][::4][: z.shape[1]]
    # One hour in which a deadline is barely met would otherwise wash out all the rest.
    top = np.nanquantile(z, 0.98, method="higher") or np.nanmax(z) or 1
    cells = {pool: [cell(price, 2) for price in row] for pool, row in prices.items()}
    heat = go.Heatmap(
        x=np.arange(len(hours)) + 0.5,
        xgap=1,
        ygap=2,
        zmin=0,
        zmax=top,
        colorscale=[[0, colour("chart-lane")], [0.5, colour("heat-middle")], [1, colour("heat-top")]],
        colorbar=COLOUR_BAR,
        hoverongaps=False,
        hovertemplate=f"<b>%{{y}}</b><br>%{{text}}: %{{z:.2f}} {currency} a GPU hour<extra></extra>",
    )
    drawing = figure(
        [heat],
        height=26 * len(prices) + 90,
        margin=MARGIN | {"t": 50},
        xaxis=axis_layout(axis, showgrid=False),
        yaxis={"type": "category", "autorange": "reversed", "showgrid": False, "dtick": 1},
        shapes=now_line(axis["now"])["shapes"],
    )
    points = {
        "y": [f"{as_text(pool)}  " for pool in prices],
        "z": list(prices.values()),
        "text": [hours] * len(prices),
    }
    return Chart("prices", drawing, [["Hour", *prices], *zip(hours, *cells.values(), strict=True)], [points])
