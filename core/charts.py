"""What all charts share. templates/core/chart.html puts one on a page, and static/js/charts.js draws it."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from math import ceil
from typing import Any

import msgspec
import plotly.graph_objects as go
from django.utils.safestring import mark_safe
from plotly.utils import PlotlyJSONEncoder

PALETTE = ("#3b82f6", "#f59e0b", "#14a89a", "#8b5cf6", "#e5484d", "#84b84a", "#ec6cb9", "#8a94a6")
# Series differ in one of these too, for readers who cannot tell the colours apart.
PATTERNS = ("", ".", "\\", "-", "x", "|", "+", "/")
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "triangle-down", "cross", "star")
PURCHASE_PATTERNS = {"own": "", "on_demand": "/", "spot": "."}  # As in the style sheet's keys.
PURCHASE_OF_SERIES = {
    **dict.fromkeys(["Own", "Own GPUs", "On own GPUs"], "own"),
    **dict.fromkeys(["On demand", "Rented on demand"], "on_demand"),
    "Spot": "spot",
}
MOST_TICKS = 14


def colour(name: str) -> str:
    """A variable of the style sheet. The browser looks it up, so one figure serves both themes."""
    return f"var(--{name})"


INK = colour("chart-ink")
TEXT = colour("chart-text")
PAPER = colour("chart-paper")
ACCENT = colour("kind-inference")
AXIS = {"gridcolor": colour("chart-grid"), "zeroline": False, "ticks": "", "fixedrange": True}
STYLE = {
    "font": {"family": "var(--tblr-font-sans-serif)", "size": 12, "color": TEXT},
    "paper_bgcolor": "rgba(0,0,0,0)",
    "plot_bgcolor": "rgba(0,0,0,0)",
    "showlegend": False,
    "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
    "hoverlabel": {"align": "left", "bgcolor": PAPER, "bordercolor": TEXT, "font": {"color": INK}},
    "xaxis": AXIS,
    "yaxis": AXIS,
}
FIXED_LEGEND = {"showlegend": True, "legend": {"itemclick": False, "itemdoubleclick": False}}
TEMPLATE = go.layout.Template(layout=STYLE).to_plotly_json()
_ENCODER = msgspec.json.Encoder(enc_hook=PlotlyJSONEncoder().default, decimal_format="number")


@dataclass(frozen=True)
class Chart:
    """`table` is for a page that does not list the figures: a row of headings, and then the rows.

    A cell is a text, or a pair of a text and its link. `points` has the long arrays of the first traces,
    which Plotly would check and copy item by item: 0.1 s for a schedule of 5,000 runs.
    """

    name: str
    figure: go.Figure
    table: Sequence[Sequence[Any]] = ()
    points: Sequence[Mapping[str, Any]] = ()

    def to_dict(self) -> dict[str, Any]:
        drawing = self.figure.to_dict()
        drawing["layout"]["template"] = TEMPLATE
        for trace, arrays in zip(drawing["data"], self.points, strict=False):
            trace.update(arrays)
        return {"figure": drawing, "table": self.table}

    def script(self) -> str:
        """As Django's `json_script`, with a far quicker encoder."""
        # Without "<", no text can end the script or open a comment in it.
        text = _ENCODER.encode(self.to_dict()).replace(b"<", rb"\u003C").decode()
        return mark_safe(f'<script type="application/json">{text}</script>')


def figure(traces: Sequence[Any], **layout: Any) -> go.Figure:
    """With an empty template in place of Plotly's own. `Chart` fills it in."""
    return go.Figure(traces, {"template": {}, **layout})


def as_text(words: str) -> str:
    """Plotly reads labels as a kind of HTML, and people name their jobs and sites freely."""
    return html.escape(words, quote=False)


def cell(value: float | None, places: int = 0) -> str:
    return "–" if value is None else f"{value:,.{places}f}"


def pattern(shape: str, ground: str) -> dict[str, Any]:
    return {
        "shape": shape,
        "bgcolor": ground,
        "fgcolor": PAPER,
        "fgopacity": 0.7,
        "size": 6,
        "solidity": 0.22,
    }


def purchase_area(purchase: str) -> dict[str, Any]:
    shade = colour(f"buy-{purchase}")
    return {"fillcolor": shade, "fillpattern": pattern(PURCHASE_PATTERNS[purchase], shade)}


def series_colour(name: str, index: int) -> str:
    purchase = PURCHASE_OF_SERIES.get(name)
    return colour(f"buy-{purchase}") if purchase else PALETTE[index % len(PALETTE)]


def series_marker(name: str, index: int) -> dict[str, Any]:
    shade = series_colour(name, index)
    return {"color": shade, "pattern": pattern(PATTERNS[index % len(PATTERNS)], shade)}


def now_line(x: float | str | None) -> dict[str, Any]:
    """The layout's shapes and annotations. There are none if now is not on the chart."""
    if x is None:
        return {"shapes": [], "annotations": []}
    line = go.layout.Shape(
        type="line", x0=x, x1=x, yref="paper", y0=0, y1=1, line={"color": INK, "width": 1.5}
    )
    label = go.layout.Annotation(
        x=x, yref="paper", y=1, yanchor="bottom", text="<b>now</b>", showarrow=False, font={"color": INK}
    )
    return {"shapes": [line], "annotations": [label]}


def amount_axis(unit: str, **options: Any) -> dict[str, Any]:
    look = {"tickformat": ",~f", "automargin": True, "zeroline": True, "zerolinecolor": TEXT}
    return look | {"title": {"text": unit}} | options


def label_axis(labels: Sequence[str], most: int = MOST_TICKS, **options: Any) -> dict[str, Any]:
    """For traces that are placed by position, so that equal labels, or ones like numbers, stay apart."""
    every = ceil(len(labels) / most) if labels else 1
    ticks = {"tickvals": list(range(0, len(labels), every)), "ticktext": labels[::every]}
    return ticks | {"showgrid": False, "automargin": True} | options


def row_axis(labels: Sequence[str]) -> dict[str, Any]:
    return label_axis([f"{as_text(label)}  " for label in labels], len(labels), autorange="reversed")


def stacked_bars(
    labels: Sequence[str], series: Mapping[str, Sequence[Decimal | float]], unit: str, places: int = 2
) -> Chart:
    """A horizontal bar for each label, with a part for each series."""
    traces = [
        go.Bar(
            orientation="h",
            name=as_text(name),
            x=[float(value) for value in values],
            marker=series_marker(name, index),
            hoverinfo="text",
            hovertext=[f"{as_text(name)}: {value:,.{places}f} {unit}" for value in values],
        )
        for index, (name, values) in enumerate(series.items())
    ]
    drawing = figure(
        traces,
        height=28 * len(labels) + 110,
        margin={"l": 120, "r": 24, "t": 40, "b": 46},
        barmode="relative",
        xaxis=amount_axis(unit),
        yaxis=row_axis(labels),
        **FIXED_LEGEND,
    )
    return Chart("stacked-bars", drawing)
