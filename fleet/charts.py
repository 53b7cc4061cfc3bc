from typing import Any

import plotly.graph_objects as go

from core.charts import PALETTE, SYMBOLS, Chart, as_text, cell, figure, now_line


def price_chart(curves: list[dict[str, Any]], now: str, currency: str) -> Chart | None:
    """Draw a step line for each curve. A forecast has the colour and symbol of its offer."""
    if not curves:
        return None
    offers = list(dict.fromkeys(curve["name"] for curve in curves))
    traces = []
    table = [["Offer", "From", f"{currency} a GPU hour"]]
    for curve in curves:
        name = f"{curve['name']} (forecast)" if curve["is_forecast"] else curve["name"]
        style = offers.index(curve["name"]) % len(PALETTE)
        dash = "dot" if curve["is_forecast"] else "solid"
        times, prices = zip(*curve["steps"], strict=True)
        traces.append(
            go.Scatter(
                name=as_text(name),
                x=times,
                y=prices,
                mode="lines+markers",
                marker={"symbol": SYMBOLS[style], "size": 8, "maxdisplayed": 8},
                line={"shape": "hv", "width": 2, "dash": dash, "color": PALETTE[style]},
                hovertemplate=f"%{{y:.3f}} {currency}",
            )
        )
        for time, price, before in zip(times, prices, (None, *prices), strict=False):
            if price not in (None, before):
                table.append([name, time, cell(price, 3)])
    drawing = figure(
        traces,
        height=340,
        margin={"l": 60, "r": 24, "t": 26, "b": 30},
        showlegend=True,
        legend={"y": -0.15, "yanchor": "top"},
        hovermode="x unified",
        xaxis={"type": "date", "tickformat": "%a %-d %b", "hoverformat": "%a %-d %b %Y %H:%M"},
        yaxis={"rangemode": "tozero", "tickformat": ".2f"},
        **now_line(now),
    )
    return Chart("curves", drawing, table)
