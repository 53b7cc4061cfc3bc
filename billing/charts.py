"""The charts of invoices and reports."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import plotly.graph_objects as go

from billing.selectors.invoices import WaterfallStep
from core import charts
from core.charts import ACCENT, FIXED_LEGEND, INK, Chart, amount_axis, as_text, colour, figure, label_axis

# Each amount's bar among the three of a period, and its opacity.
SPEND_BARS = {
    "planned": ("planned", 0.35),
    "run": ("run", 0.7),
    "assumed": ("run", 0.7),
    "invoiced": ("invoiced", 1),
}
MONTH_LOOKS = {
    "Own": (colour("buy-own"), charts.PURCHASE_PATTERNS["own"]),
    "Committed": (ACCENT, "\\"),
    "On demand": (colour("buy-on_demand"), charts.PURCHASE_PATTERNS["on_demand"]),
    "Spot": (colour("buy-spot"), charts.PURCHASE_PATTERNS["spot"]),
    "Invoices, not split": (colour("kind-batch"), "x"),
    "Tax and other": (charts.TEXT, "-"),
    "Corrections": (colour("kind-training"), "|"),
}
COLUMNS_MARGIN = {"l": 70, "r": 24, "t": 40, "b": 36}


def waterfall_chart(steps: Sequence[WaterfallStep], currency: str) -> Chart:
    """A waterfall made of bars, since the shipped bundle of plotly.js has no waterfall trace."""
    steps = [step for step in steps if step.amount or step.is_total]
    sizes = [float(step.amount or 0) for step in steps]
    bases: list[float] = []
    levels: list[float] = []
    for step, size in zip(steps, sizes, strict=True):
        bases.append(levels[-1] if levels and not step.is_total else 0)
        levels.append(bases[-1] + size)
    bars = go.Bar(
        y=sizes,
        base=bases,
        marker_color=[_step_colour(step) for step in steps],
        hoverinfo="text",
        hovertext=[f"{step.label}: {step.amount or 0:,.2f} {currency}" for step in steps],
    )
    # The parts are small beside the totals, so the axis begins a little below them.
    low, high = min(levels), max(levels)
    axis = amount_axis(currency)
    if high / 2 < low < high:
        spread = high - low
        axis = amount_axis(f"{currency}, not from zero", range=[low - spread * 0.4, high + spread * 0.12])
    labels = label_axis([re.sub(r"^(.{5,13}) (?=\S)", r"\1<br>", step.label) for step in steps], tickangle=0)
    drawing = figure(
        [bars], height=320, margin={"l": 70, "r": 24, "t": 30, "b": 50}, xaxis=labels, yaxis=axis
    )
    connector = {"type": "line", "layer": "below", "line": {"color": charts.TEXT, "width": 1}}
    drawing.layout.shapes = [
        go.layout.Shape(connector, x0=x - 0.4, x1=x + 1.4, y0=level, y1=level)
        for x, level in enumerate(levels[:-1])
    ]
    above = {"yanchor": "bottom", "showarrow": False, "font": {"color": INK}}
    drawing.layout.annotations = [
        go.layout.Annotation(above, x=x, y=max(bases[x], levels[x]), text=_signed_amount(step))
        for x, step in enumerate(steps)
    ]
    return Chart("waterfall", drawing)


def _step_colour(step: WaterfallStep) -> str:
    if step.is_total:
        return ACCENT
    return colour("buy-on_demand" if (step.amount or 0) > 0 else "buy-own")


def _signed_amount(step: WaterfallStep) -> str:
    return format(step.amount or 0, ",.2f" if step.is_total else "+,.2f").replace("-", "−")


def spend_chart(
    periods: Sequence[str], groups: Mapping[str, Mapping[str, list[float]]], currency: str
) -> Chart:
    traces = []
    for side, (bar, opacity) in SPEND_BARS.items():
        for index, (name, sides) in enumerate(groups.items()):
            amounts = sides[side]
            outline = [1.5 if amount else 0 for amount in amounts] if side == "assumed" else 0
            look = {"opacity": opacity, "line": {"color": INK, "width": outline}}
            traces.append(
                go.Bar(
                    name=as_text(name),
                    y=amounts,
                    offsetgroup=bar,
                    showlegend=side == "invoiced",
                    marker=charts.series_marker(name, index) | look,
                    hoverinfo="text",
                    hovertext=[
                        f"<b>{as_text(name)}</b>, {period}<br>{amount:,.2f} {currency} {side}"
                        for period, amount in zip(periods, amounts, strict=True)
                    ],
                )
            )
    drawing = figure(
        traces,
        height=360,
        margin=COLUMNS_MARGIN,
        barmode="relative",
        bargroupgap=0.06,
        xaxis=label_axis(periods),
        yaxis=amount_axis(currency),
        **FIXED_LEGEND,
    )
    return Chart("spend", drawing)


def months_chart(
    months: Sequence[str], panels: Mapping[str, Mapping[str, Sequence[Decimal]]], currency: str
) -> Chart:
    """Stacks for each month, in panels with scales of their own: own GPUs would dwarf the rent.

    `panels` is by title. The series `Estimated` is an empty outline.
    """
    panels = {
        title: used
        for title, panel in panels.items()
        if (used := {name: amounts for name, amounts in panel.items() if any(amounts)})
    }
    traces: list[go.Bar] = []
    axes = {}
    for index, (title, panel) in enumerate(panels.items()):
        number = str(index + 1) if index else ""
        for name, amounts in panel.items():
            look: dict[str, Any]
            if name in MONTH_LOOKS:
                shade, shape = MONTH_LOOKS[name]
                look = {"color": shade, "pattern": charts.pattern(shape, shade)}
            else:
                look = {"color": "rgba(0,0,0,0)", "line": {"color": INK, "width": 1}}
            bar = go.Bar(name=name, y=_floats([each or None for each in amounts]), marker=look)
            bar.update(xaxis=f"x{number}", yaxis=f"y{number}", hovertemplate=f"%{{y:,.0f}} {currency}")
            traces.append(bar.update(showlegend=all(name != trace.name for trace in traces)))
        domain = [
            index / len(panels) + 0.06 * index,
            (index + 1) / len(panels) - 0.06 * (len(panels) - 1 - index),
        ]
        axes[f"xaxis{number}"] = label_axis(
            months,
            title={"text": title, "standoff": 6},
            domain=domain,
            anchor=f"y{number}",
            range=[-0.5, len(months) - 0.5],
        )
        # With SI prefixes, 0.02 would be "20m".
        ticks = "~s" if any(abs(each) >= 1000 for amounts in panel.values() for each in amounts) else ",~f"
        axes[f"yaxis{number}"] = amount_axis("" if index else currency, anchor=f"x{number}", tickformat=ticks)
    margin = COLUMNS_MARGIN | {"l": 56, "r": 12, "b": 52}
    series = [
        (f"{title}: {name}", amounts) for title, panel in panels.items() for name, amounts in panel.items()
    ]
    table = [
        [currency, *months],
        *([name, *(charts.cell(float(each)) for each in amounts)] for name, amounts in series),
    ]
    drawing = figure(traces, height=290, margin=margin, barmode="relative", **axes, **FIXED_LEGEND)
    return Chart("months", drawing, table)


def forecast_chart(teams: Sequence[Mapping[str, Any]], currency: str) -> Chart:
    common = {"y": list(range(len(teams))), "hovertemplate": f"%{{x:,.2f}} {currency}"}

    def bar(name: str, key: str, **marker: Any) -> go.Bar:
        x = _floats([team[key] for team in teams])
        return go.Bar(name=name, x=x, orientation="h", marker={"color": ACCENT, **marker}, **common)

    def mark(name: str, key: str, **marker: Any) -> go.Scatter:
        x = _floats([team[key] for team in teams])
        return go.Scatter(name=name, x=x, mode="markers", marker=marker, **common)

    def distance(key: str) -> list[float]:
        return [0 if team[key] is None else abs(float(team[key] - team["expected"])) for team in teams]

    spread = {"array": distance("high"), "arrayminus": distance("low"), "color": INK, "thickness": 1.5}
    traces = [
        bar("So far", "certain"),
        bar("Assumed so far", "assumed", pattern={"shape": "/", "size": 5, "solidity": 0.5}),
        bar("Still to come", "planned", opacity=0.35),
        mark("Month's end", "expected", size=9, color=INK).update(error_x=spread),
        mark(
            "Budget", "budget", symbol="line-ns", size=20, line={"width": 3, "color": colour("buy-on_demand")}
        ),
    ]
    drawing = figure(
        traces,
        height=34 * len(teams) + 110,
        margin={"l": 120, "r": 24, "t": 40, "b": 46},
        barmode="stack",
        xaxis=amount_axis(currency),
        yaxis=charts.row_axis([team["team"] for team in teams]),
        **FIXED_LEGEND,
    )
    return Chart("forecast", drawing)


def trend_chart(months: Sequence[str], series: Mapping[str, list[Decimal | None]], currency: str) -> Chart:
    traces = [
        go.Scatter(
            name=name,
            y=_floats(amounts),
            mode="lines+markers",
            line_color=charts.series_colour(name, index),
            marker={"symbol": charts.SYMBOLS[index], "size": 8},
            hovertemplate=f"%{{y:,.0f}} {currency}",
        )
        for index, (name, amounts) in enumerate(series.items())
    ]
    drawing = figure(
        traces,
        height=300,
        margin=COLUMNS_MARGIN,
        xaxis=label_axis(months),
        yaxis=amount_axis(currency, rangemode="tozero"),
        **FIXED_LEGEND,
    )
    return Chart("trend", drawing)


def _floats(amounts: Sequence[Decimal | None]) -> list[float | None]:
    return [None if amount is None else float(amount) for amount in amounts]
