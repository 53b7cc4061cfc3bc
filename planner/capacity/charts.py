from datetime import date
from itertools import accumulate
from typing import Any

import plotly.graph_objects as go

from core.charts import (
    FIXED_LEGEND,
    INK,
    PALETTE,
    Chart,
    amount_axis,
    cell,
    colour,
    figure,
    label_axis,
    pattern,
)

Json = dict[str, Any]
SHADES = {
    "Own": (colour("buy-own"), ""),
    "Committed": (PALETTE[3], "\\"),
    "Rented": (colour("buy-on_demand"), "/"),
}


def _bars(monthly: list[Json], keys: tuple[str, str, str]) -> list[go.Bar]:
    return [
        go.Bar(
            name=name,
            y=[row[key] for row in monthly],
            marker={"color": shade, "pattern": pattern(shape, shade)},
        )
        for key, (name, (shade, shape)) in zip(keys, SHADES.items(), strict=True)
        if any(row[key] for row in monthly)
    ]


def _line(name: str, values: list[float], dash: str = "solid", shade: str = INK) -> go.Scatter:
    mode = "lines" if len(values) > 1 else "markers"
    return go.Scatter(name=name, y=values, mode=mode, line={"color": shade, "width": 2, "dash": dash})


def _chart(name: str, traces: list[Any], monthly: list[Json], unit: str) -> Chart:
    labels = [f"{date.fromisoformat(row['month']):%b %Y}" for row in monthly]
    drawing = figure(
        traces,
        height=300,
        margin={"l": 70, "r": 24, "t": 40, "b": 40},
        barmode="relative",
        xaxis=label_axis(labels, 6),
        yaxis=amount_axis(unit, rangemode="tozero"),
        **FIXED_LEGEND,
    )
    drawing.update_traces(customdata=labels, hovertemplate="%{customdata}: %{y:,.0f}")
    rows = zip(labels, *([cell(value) for value in trace.y] for trace in traces), strict=True)
    return Chart(name, drawing, [["Month", *(trace.name for trace in traces)], *rows])


def cost_chart(answer: Json) -> Chart:
    monthly = answer["best"]["monthly"]
    as_now = _line("As now", [row["total_cost"] for row in answer["as_now"]["monthly"]], "dash")
    bars = _bars(monthly, ("own_cost", "committed_cost", "rent"))
    return _chart("capacity-costs", [*bars, as_now], monthly, f"{answer['currency']} a month")


def fleet_chart(answer: Json) -> Chart:
    monthly = answer["best"]["monthly"]
    lines = [
        _line("Mean demand", [row["mean_gpus"] for row in monthly]),
        _line("Peak demand", [row["peak_gpus"] for row in monthly], "dot"),
    ]
    bars = _bars(monthly, ("own_gpus", "committed_gpus", "rented_gpus"))
    return _chart("capacity-fleet", [*bars, *lines], monthly, "GPUs")


def payback_chart(answer: Json) -> Chart:
    lines = [
        _line(name, list(accumulate(row["payments"] for row in answer[key]["monthly"])), dash, shade)
        for key, name, dash, shade in (
            ("best", "The advice", "solid", PALETTE[0]),
            ("as_now", "As now", "dash", INK),
        )
    ]
    return _chart("capacity-payback", lines, answer["best"]["monthly"], answer["currency"])
