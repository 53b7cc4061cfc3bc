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
    ("cost", "Rent plus the assumed value of undone work", "money", True),
    ("rent", "Rent over the horizon", "money", True),
    ("late", "Late jobs", "number", True),
    ("waiting", "Unplaced jobs", "number", True),
    ("rent_today", "Rent today", "money", True),
    ("work_today", "Work done today, A100 hours", "number", False),
    ("experiments_today", "Experiments done today", "number", False),
    ("own_busy_today", "Own GPUs busy today", "percent", False),
]


@needs(Role.PLANNER)
def what_if_list(request: SignedIn) -> HttpResponse:
    form = WhatIfForm(posted(request))
    if submitted(form, lambda: what_if_ask(form.instance, by=request.user)):
        return redirect(form.instance)
    rows = [(question, _comparison(question)[:4]) for question in WhatIf.objects.all()[:MAX_SHOWN]]
    labels = [label for _, label, *_ in FIGURES[:4]]
    return render(request, "planner/what_ifs.html", {"form": form, "rows": rows, "labels": labels})


@needs(Role.PLANNER)
def what_if_page(request: SignedIn, pk: int) -> HttpResponse:
    question = get_object_or_404(WhatIf, pk=pk)
    context: dict[str, Any] = {"question": question, "comparison": _comparison(question)}
    if question.answer and (budgets := question.answer.get("budgets")):
        context["budgets"] = budgets_chart(budgets, question.answer["currency"])
    return render(request, "planner/what_if.html", context)


@button(Role.PLANNER)
def what_if_delete(request: SignedIn, pk: int) -> str:
    audit.delete(get_object_or_404(WhatIf, pk=pk), by=request.user)
    return "The what-if is deleted."


def _comparison(question: WhatIf) -> list[dict[str, Any]]:
    rows = []
    for key, label, unit, less_is_better in FIGURES if question.answer else ():
        before, after = (Decimal(str(question.answer[side][key] or 0)) for side in ("baseline", "changed"))
        change = round(after - before, 3 if unit == "percent" else 0)
        row = {"label": label, "unit": unit, "before": before, "after": after, "change": abs(change)}
        if change:
            row["tone"] = "good" if (change < 0) == less_is_better else "bad"
            row["sign"] = "+" if change > 0 else "−"
        rows.append(row)
    return rows
