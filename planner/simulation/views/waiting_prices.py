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
    Column("mean_priced_wait_hours", "Mean wait, h", "number"),
    Column("work_weighted_wait_hours", "Weighted by work, h", "number"),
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
        about += " The waits are those of jobs without a deadline, since only these have a price."
        has_waits = rows[0]["mean_priced_wait_hours"] is not None
        chart = waiting_prices_chart(rows, answer["currency"]) if has_waits else None
        context |= {
            "section": Section(
                "prices", "Rent against mean wait", about, COLUMNS, rows, answer["currency"], chart
            ),
            "has_current": any(row["is_current"] for row in rows),
            "is_flat": len({(row["rent"], row["mean_priced_wait_hours"]) for row in rows}) == 1,
        }
    return render(request, "planner/waiting_prices.html", context)


@button(Role.PLANNER)
def waiting_prices_ask(request: SignedIn) -> str:
    replays.price_comparison_ask(by=request.user, now=timezone.now())
    return "The recent jobs are being replayed."
