from datetime import datetime
from decimal import Decimal
from typing import Any

from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from core.models import Role
from core.services import audit
from core.web.access import SignedIn, button, needs
from core.web.pages import posted, submitted
from planner.models import WhatIf
from planner.simulation.charts import budgets_chart
from planner.simulation.forms import WhatIfForm
from planner.simulation.what_ifs import what_if_ask

MAX_SHOWN = 30
# The figure's key, its label, how it is written, and whether less is better.
FIGURES = [
    ("full_cost", "Full cost", "money", True),
    ("whole_rent", "Rent", "money", True),
    ("owning_cost", "Own GPUs", "money", True),
    ("committed_cost", "Commitments", "money", True),
    ("delay_cost", "Waiting, undone work and opportunity cost", "money", True),
    ("cost", "Rent plus the assumed value of undone work", "money", True),
    ("rent", "Rent over the horizon", "money", True),
    ("late", "Late jobs", "number", True),
    ("waiting", "Unplaced jobs", "number", True),
    ("rent_today", "Rent today", "money", True),
    ("work_today", "Work done today, A100 hours", "number", False),
    ("experiments_today", "Experiments done today", "number", False),
    ("own_busy_today", "Own GPUs busy today", "percent", False),
]
COST_PARTS = ("whole_rent", "owning_cost", "committed_cost", "delay_cost")
# Shown only for answers of the last release, which have no full cost.
PARTIAL_COSTS = ("cost", "rent")
LISTED = ("full_cost", "whole_rent", "late", "waiting")


@needs(Role.PLANNER)
def what_if_list(request: SignedIn) -> HttpResponse:
    form = WhatIfForm(posted(request))
    if submitted(form, lambda: what_if_ask(form.instance, by=request.user)):
        return redirect(form.instance)
    rows = [(question, _listed(question)) for question in WhatIf.objects.all()[:MAX_SHOWN]]
    labels = [label for key, label, *_ in FIGURES if key in LISTED]
    return render(request, "planner/what_ifs.html", {"form": form, "rows": rows, "labels": labels})


@needs(Role.PLANNER)
def what_if_page(request: SignedIn, pk: int) -> HttpResponse:
    question = get_object_or_404(WhatIf, pk=pk)
    context: dict[str, Any] = {"question": question, "comparison": _comparison(question)}
    if question.answer and (until := question.answer.get("until")):
        context["until"] = datetime.fromisoformat(until)
    if question.answer and (budgets := question.answer.get("budgets")):
        context["budgets"] = budgets_chart(budgets, question.answer["currency"])
    return render(request, "planner/what_if.html", context)


@button(Role.PLANNER)
def what_if_delete(request: SignedIn, pk: int) -> str:
    audit.delete(get_object_or_404(WhatIf, pk=pk), by=request.user)
    return "The what-if is deleted."


def _listed(question: WhatIf) -> list[dict[str, Any] | None]:
    rows = _comparison(question)
    if "rent" in rows:
        rows["whole_rent"] = rows["rent"]
    return [rows.get(key) for key in LISTED] if rows else []


def _comparison(question: WhatIf) -> dict[str, dict[str, Any]]:
    if not (answer := question.answer):
        return {}
    rows, has_full_cost = {}, "full_cost" in answer["baseline"]
    for key, label, unit, less_is_better in FIGURES:
        if key not in answer["baseline"] or (has_full_cost and key in PARTIAL_COSTS):
            continue
        before, after = (Decimal(str(answer[side][key] or 0)) for side in ("baseline", "changed"))
        change = round(after - before, 3 if unit == "percent" else 0)
        row = {"label": label, "unit": unit, "before": before, "after": after, "change": abs(change)}
        if change:
            row["tone"] = "good" if (change < 0) == less_is_better else "bad"
            row["sign"] = "+" if change > 0 else "−"
        rows[key] = row | {"is_part": key in COST_PARTS}
    return rows
