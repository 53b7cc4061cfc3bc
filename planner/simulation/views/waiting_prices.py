from typing import Any

from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone

from core.models import Role
from core.report_sections import Column, Section
from core.text import count
from core.web.access import SignedIn, button, needs
from planner.models import PlanningRules
from planner.simulation import replays
from planner.simulation.charts import waiting_prices_chart

COLUMNS = [
    Column("setting", "Setting"),
    Column("wait_price", "Per job and hour", "money"),
    Column("wait_value_percent", "A day, % of value", "number"),
    Column("rent", "Rent", "money"),
    Column("mean_wait_hours", "Mean wait, h", "number"),
    Column("mean_priced_wait_hours", "Without a deadline, h", "number"),
    Column("p95_wait_hours", "95th percentile, h", "number"),
    Column("missed", "Deadlines missed", "number"),
    Column("unfinished", "Unfinished", "number"),
]


@needs(Role.PLANNER)
def waiting_prices_page(request: SignedIn) -> HttpResponse:
    context: dict[str, Any] = {"replay": (asked := replays.price_comparison())}
    if asked and (answer := asked.answer) and answer["levels"]:
        rules = PlanningRules.load()
        current = (float(rules.wait_price), rules.wait_value_percent)
        rows = [
            level
            | {"is_current": (level["wait_price"], level["wait_value_percent"]) == current}
            | {"unfinished": answer["jobs"] - level["finished"]}
            for level in answer["levels"]
        ]
        for number, row in enumerate(rows, start=1):
            row["setting"] = f"{number}, current" if row["is_current"] else str(number)
        about = f"{count(answer['jobs'], 'job')}, replayed on today's fleet and quotes at each setting."
        chart = waiting_prices_chart(rows, answer["currency"])
        context |= {
            "section": Section(
                "prices", "Rent against mean wait", about, COLUMNS, rows, answer["currency"], chart
            ),
            "has_current": any(row["is_current"] for row in rows),
            "is_flat": len({(row["rent"], row["mean_wait_hours"]) for row in rows}) == 1,
        }
    return render(request, "planner/waiting_prices.html", context)


@button(Role.PLANNER)
def waiting_prices_ask(request: SignedIn) -> str:
    replays.price_comparison_ask(by=request.user, now=timezone.now())
    return "The recent jobs are being replayed."
