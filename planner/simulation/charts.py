"""The charts of what-ifs and replays."""

from typing import Any

import numpy as np
import plotly.graph_objects as go

from core.charts import ACCENT, INK, Chart, cell, colour, figure, purchase_area

MOST_DAYS_BY_HOUR = 31


def budgets_chart(rows: list[dict[str, Any]], currency: str) -> Chart:
    shades = [colour("buy-on_demand") if row["late"] else ACCENT for row in rows]
    line = go.Scatter(
        x=[float(row["rent_today"]) for row in rows],
        y=[row["work_today"] for row in rows],
        text=[f"{row['late']} late" if row["late"] else "" for row in rows],
        mode="lines+markers+text",
        textposition="top center",
        cliponaxis=False,
        line_color=ACCENT,
        marker={"size": 10, "color": shades},
        hovertemplate=f"%{{x:,.0f}} {currency}<br>%{{y:,.0f}} A100 hours<extra></extra>",
    )
    drawing = figure(
        [line],
        height=320,
        margin={"l": 90, "r": 30, "t": 26, "b": 56},
        xaxis={"title_text": f"Rent today, {currency}", "tickformat": ",d"},
        yaxis={"title_text": "Work done today, A100 hours", "tickformat": ",d", "automargin": True},
    )
    return Chart("budgets", drawing)


def waiting_prices_chart(rows: list[dict[str, Any]], currency: str) -> Chart:
    """A numbered point for each setting, from the lowest prices to the highest."""
    points = [(row["mean_priced_wait_hours"], row["rent"]) for row in rows]
    # Settings with the same result share a label, which would otherwise be printed over itself.
    labels = [
        ", ".join(str(row["setting"]) for row, other in zip(rows, points, strict=True) if other == point)
        for point in points
    ]
    line = go.Scatter(
        x=[wait for wait, _ in points],
        y=[rent for _, rent in points],
        text=labels,
        mode="lines+markers+text",
        textposition="top right",
        cliponaxis=False,
        line_color=ACCENT,
        marker={
            "size": [16 if row["is_current"] else 10 for row in rows],
            "symbol": ["diamond" if row["is_current"] else "circle" for row in rows],
            "color": [INK if row["is_current"] else ACCENT for row in rows],
        },
        hovertemplate=f"Setting %{{text}}<br>%{{y:,.0f}} {currency}<br>%{{x:,.2f}} h<extra></extra>",
    )
    drawing = figure(
        [line],
        height=340,
        margin={"l": 110, "r": 70, "t": 26, "b": 56},
        xaxis={"title_text": "Mean wait, hours"},
        yaxis={
            "title_text": f"Rent, {currency}",
            "title_standoff": 20,
            "tickformat": ",d",
            "automargin": True,
        },
    )
    return Chart("waiting-prices", drawing)


def usage_chart(policies: dict[str, dict[str, list[float]]], own_gpus: int, first_day: int) -> Chart:
    """The own and the rented GPUs in use, with a panel for each policy. Long replays show daily means."""
    hours = max(len(use["own"]) for use in policies.values())
    step = 24 if hours > 24 * MOST_DAYS_BY_HOUR else 1
    policies = {
        name: {key: np.reshape(gpus, (-1, step)).mean(axis=1).round(1).tolist() for key, gpus in use.items()}
        for name, use in policies.items()
    }
    peak = max(np.add(use["own"], use["rented"]).max(initial=own_gpus) for use in policies.values())
    drawing = figure(
        [],
        height=150 * len(policies) + 60,
        margin={"l": 80, "r": 24, "t": 16, "b": 46},
        hovermode="x",
        xaxis={"anchor": f"y{len(policies)}", "title_text": "Day of the log", "hoverformat": ".2f"},
    )
    columns = {}
    for panel, (name, use) in enumerate(policies.items(), start=1):
        top = 1 - (panel - 1) / len(policies)
        drawing.layout[f"yaxis{panel}"] = go.layout.YAxis(
            domain=[top - 0.9 / len(policies), top], range=[0, peak * 1.05], title_text=name, tickformat=",d"
        )
        dashed = {"dash": "dash", "width": 1.5, "color": INK}
        drawing.add_shape(
            type="line", xref="paper", x0=0, x1=1, yref=f"y{panel}", y0=own_gpus, y1=own_gpus, line=dashed
        )
        for label, purchase in (("own", "own"), ("rented", "on_demand")):
            columns[f"{name}: {label}"] = use[label]
            drawing.add_scatter(
                x0=first_day + step / 2 / 24,
                dx=step / 24,
                y=use[label],
                yaxis=f"y{panel}",
                stackgroup=name,
                mode="lines",
                line_width=0,
                hovertemplate=f"%{{y:,.0f}} {label}<extra></extra>",
                **purchase_area(purchase),
            )
    days = range(first_day, first_day + hours // 24)
    if step == 1:
        heading, times = "Day and hour", [f"Day {day}, {hour}:00" for day in days for hour in range(24)]
    else:
        heading, times = "Day", [f"Day {day}" for day in days]
    rows = [[time, *map(cell, gpus)] for time, *gpus in zip(times, *columns.values(), strict=True)]
    return Chart("usage", drawing, [[heading, *columns], *rows])
