"""The schedule's chart: a lane for each pool, and each run a block as high as its GPUs.

The y axis counts pixels from the top, with one scale for all GPUs.
"""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go

from core.charts import INK, PAPER, Chart, as_text, cell, colour, figure, now_line, pattern
from fleet.models import Purchase
from planner.dashboard.charts.availability import KINDS
from planner.dashboard.charts.axis import MARGIN, axis_layout

ALL_LANES_PIXELS = 900
MOST_PIXELS_PER_GPU = 12
LEAST_LANE_PIXELS = 40
GAP_PIXELS = 12
STRIP_PIXELS = 22
LABEL_CHARACTERS = 15  # What the left margin holds on one line, in bold.
TOP_MARGIN = MARGIN["t"] + 14
# As in the style sheet's key.
KIND_PATTERNS = {"inference": "", "training": "/", "finetune": "\\", "batch": ".", "experiment": "|"}


class Lane(NamedTuple):
    pool: dict[str, Any]
    top: float
    height: float


class Bar(NamedTuple):
    """A run's block or a span of unavailable GPUs, and where it is drawn."""

    item: dict[str, Any]
    middle: float
    height: float


class BarGroup(NamedTuple):
    """Bars that look alike."""

    trace: dict[str, Any]
    points: dict[str, list[Any]]


def schedule_chart(day: dict[str, Any]) -> Chart:
    """Of what `day_charts` returns."""
    axis = day["axis"]
    lanes, blocks, strips, pixels = _lay_out(day["lanes"])
    first_marked = next((block for block in blocks if block.item.get("marked")), None)
    now = now_line(axis["now"])
    ticks = {lane.top + lane.height / 2: _lane_label(lane.pool) for lane in lanes}
    ticks |= {strip.middle: f"{KINDS[strip.item['kind']][0]}  " for strip in strips}
    groups = [*_block_groups(blocks, first_marked is not None), *_strip_groups(strips)]
    drawing = figure(
        [*(group.trace for group in groups), _pauses(blocks)],
        height=round(pixels) + TOP_MARGIN + MARGIN["b"],
        margin=MARGIN | {"t": TOP_MARGIN},
        barmode="overlay",
        hovermode="closest",
        uniformtext={"mode": "hide", "minsize": 10},
        xaxis=axis_layout(axis, side="top", ticklabelstandoff=16),
        yaxis={
            "range": [pixels, 0],
            "showgrid": False,
            "tickvals": list(ticks),
            "ticktext": list(ticks.values()),
        },
        shapes=[*_backgrounds(lanes, axis["hours"]), *now["shapes"]],
        annotations=[*now["annotations"], _pointer(first_marked)] if first_marked else now["annotations"],
        meta={"scroll_to": first_marked.middle} if first_marked else None,
    )
    return Chart("schedule", drawing, _table(day["lanes"], axis["slots"]), [group.points for group in groups])


def _lay_out(pools: list[dict[str, Any]]) -> tuple[list[Lane], list[Bar], list[Bar], float]:
    """The lanes, their blocks, the strips of unavailable GPUs below each lane, and the height of all."""
    sizes = [
        max([pool["gpus"], *(each["floor"] + each["gpus"] for each in pool["blocks"])]) for pool in pools
    ]
    room = max(min(ALL_LANES_PIXELS, 160 * len(pools)), LEAST_LANE_PIXELS * len(pools))
    scale = min(MOST_PIXELS_PER_GPU, room / (sum(sizes) or 1))
    lanes, blocks, strips = [], [], []
    y = 0.0
    for pool, size in zip(pools, sizes, strict=True):
        lane = Lane(pool, y + GAP_PIXELS / 2, max(LEAST_LANE_PIXELS, size * scale))
        lanes.append(lane)
        y = lane.top + lane.height
        blocks += [
            Bar(block, y - (block["floor"] + block["gpus"] / 2) * scale, max(1, block["gpus"] * scale))
            for block in pool["blocks"]
        ]
        kinds = list(dict.fromkeys(span["kind"] for span in pool["unavailable"]))
        strips += [
            Bar(span, y + (kinds.index(span["kind"]) + 0.5) * STRIP_PIXELS + 1, STRIP_PIXELS - 2)
            for span in pool["unavailable"]
        ]
        y += len(kinds) * STRIP_PIXELS + GAP_PIXELS / 2
    return lanes, blocks, strips, y


def _group(bars: list[Bar], **look: Any) -> BarGroup:
    items = [bar.item for bar in bars]
    points = {
        "base": [item["start"] for item in items],
        "x": [item["end"] - item["start"] for item in items],
        "y": [round(bar.middle, 2) for bar in bars],
        "width": [round(bar.height, 2) for bar in bars],
        "hovertext": [_hover(item["lines"]) for item in items],
        "customdata": [item.get("url") for item in items],
    }
    return BarGroup({"type": "bar", "orientation": "h", "hoverinfo": "text", **look}, points)


def _hover(lines: list[str]) -> str:
    """The first line is bold."""
    return "<b>" + as_text("\n".join(lines)).replace("\n", "</b>\n", 1).replace("\n", "<br>")


def _block_groups(blocks: list[Bar], has_marked: bool) -> Iterator[BarGroup]:
    """With a trace for each block, plotly.js would make a pattern for each."""
    alike = defaultdict(list)
    for block in blocks:
        alike[block.item["kind"], "marked" in block.item, "url" in block.item].append(block)
    for (kind, is_marked, is_own), bars in alike.items():
        shade = colour(f"kind-{kind}")
        outline = {"color": INK, "width": 1.5} if is_marked else {"color": PAPER, "width": 0.5}
        opacity = 1 if is_own else 0.45
        yield _group(
            bars,
            textposition="none",
            opacity=0.25 if has_marked and not is_marked else opacity,
            marker={"color": shade, "pattern": pattern(KIND_PATTERNS[kind], shade), "line": outline},
        )


def _strip_groups(strips: list[Bar]) -> Iterator[BarGroup]:
    by_kind = defaultdict(list)
    for strip in strips:
        by_kind[strip.item["kind"]].append(strip)
    for kind, bars in by_kind.items():
        yield _group(
            bars,
            text=[as_text(bar.item["lines"][0].partition(": ")[2]) for bar in bars],
            textposition="inside",
            insidetextanchor="start",
            textangle=0,
            textfont={"color": INK, "size": 10},
            marker={"color": colour(f"unavailable-{kind}"), "line": {"color": PAPER, "width": 1}},
        )


def _pauses(blocks: list[Bar]) -> go.Scatter:
    """A dotted line from where a job pauses to where it resumes."""
    points = []
    latest: dict[int, Bar] = {}
    for block in sorted(blocks, key=lambda block: block.item["start"]):
        if before := latest.get(block.item["job"]):
            points += [(before.item["end"], before.middle), (block.item["start"], block.middle), (None, None)]
        latest[block.item["job"]] = block
    x, y = np.array(points, dtype=float).reshape(-1, 2).T
    line = {"color": INK, "width": 1, "dash": "dot"}
    marker = {"size": 4, "color": INK}
    return go.Scatter(
        x=x, y=y, mode="lines+markers", line=line, marker=marker, opacity=0.45, hoverinfo="skip"
    )


def _backgrounds(lanes: list[Lane], hours: float) -> list[go.layout.Shape]:
    """One path for all lanes of a purchase option, since plotly.js is slow with many shapes."""
    paths = defaultdict[str, str](str)
    for pool, top, height in lanes:
        paths[pool["purchase"]] += f"M0,{top}H{hours}V{top + height}H0Z"
    return [
        go.layout.Shape(
            type="path",
            path=path,
            layer="below",
            line_width=0,
            fillcolor=colour("chart-lane" if purchase == "own" else f"buy-{purchase}"),
            opacity=1 if purchase == "own" else 0.12,
        )
        for purchase, path in paths.items()
    ]


def _lane_label(pool: dict[str, Any]) -> str:
    """The name on one or two lines, and below it an own pool's size or a rented pool's purchase option."""
    name, detail = pool["name"], f"{pool['gpus']:,} GPUs"
    if pool["purchase"] != Purchase.OWN:
        detail = str(Purchase(pool["purchase"]).label).lower()
        name = "".join(name.rsplit(f" {detail}", 1))
    lines = textwrap.wrap(name, LABEL_CHARACTERS)
    if len(lines) > 2:  # Pools of one site differ at the end of their names.
        lines = [lines[0], f"…{name[1 - LABEL_CHARACTERS :]}"]
    return "".join(f"<b>{as_text(line)}</b>  <br>" for line in lines) + f"{detail}  "


def _pointer(block: Bar) -> go.layout.Annotation:
    return go.layout.Annotation(
        x=(block.item["start"] + block.item["end"]) / 2,
        y=block.middle,
        ax=0,
        ay=-32,
        text=as_text(block.item["lines"][0]),
        borderpad=4,
        bgcolor=INK,
        arrowcolor=INK,
        font_color=PAPER,
    )


def _table(pools: list[dict[str, Any]], slots: list[str]) -> list[list[Any]]:
    rows: list[list[Any]] = [["Job", "Pool", "GPUs", "From", "To"]]
    size = cache(lambda gpus: cell(gpus, 2 if gpus % 1 else 0))
    for pool in pools:
        for item in sorted([*pool["unavailable"], *pool["blocks"]], key=itemgetter("start")):
            title = (item["lines"][0], item["url"]) if "url" in item else item["lines"][0]
            gpus = size(item["gpus"])
            times = slots[round(item["start"] * 4)], slots[round(item["end"] * 4)]
            rows.append([title, pool["name"], gpus, *times])
    return rows
