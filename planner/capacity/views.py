from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone

from core.exports import sections_xlsx
from core.models import Installation, Role
from core.web.access import SignedIn, button, needs
from core.web.pages import posted, submitted
from planner.capacity import charts, sections, wording
from planner.capacity.forms import QuestionUploadForm
from planner.capacity.question import Question
from planner.capacity.services import capacity_plan_ask
from planner.models import CapacityPlan
from planner.simulation.services import simulation_delete

MOST_LISTED, MOST_COMPARED = 200, 6


@needs(Role.PLANNER)
def plan_list(request: SignedIn) -> HttpResponse:
    return render(request, "planner/capacity_plans.html", {"plans": CapacityPlan.objects.all()[:MOST_LISTED]})


@needs(Role.PLANNER)
def plan_ask(request: SignedIn) -> HttpResponse:
    """With `?like=ID`, the form begins as that plan's question."""
    earlier = (
        get_object_or_404(CapacityPlan, pk__in=_ids(request, "like")[:1]) if "like" in request.GET else None
    )
    like = Question.from_json(earlier.question) if earlier else None
    form, made = QuestionUploadForm(posted(request), request.FILES or None, like=like), []
    if earlier and earlier.log_digest:
        form.offer_log(earlier.log_name)

    def ask() -> None:
        log = form.cleaned_data["log"] or (earlier if form.cleaned_data.get("same_log") else None)
        made.append(capacity_plan_ask(form.question(), log, by=request.user, now=timezone.now()))

    if submitted(form, ask):
        return redirect(made[0])
    form.remember_log()
    context = {"form": form, "earlier": earlier, "currency": Installation.load().currency}
    return render(request, "planner/capacity_form.html", context)


@needs(Role.PLANNER)
def plan_page(request: SignedIn, pk: int) -> HttpResponse:
    plan = get_object_or_404(CapacityPlan, pk=pk)
    context: dict[str, Any] = {"plan": plan, "question": sections.question_section(plan)}
    if answer := plan.answer:
        context |= {
            "figures": sections.figures_of(answer),
            "sections": sections.answer_sections(answer),
            "tipping_points": [wording.tipping_sentence(each) for each in answer["tipping_points"]],
            "costs": charts.cost_chart(answer),
            "fleet": charts.fleet_chart(answer),
            "payback": answer["best"]["upfront"] and charts.payback_chart(answer),
        }
    return render(request, "planner/capacity_plan.html", context)


@needs(Role.PLANNER)
def plan_export(request: SignedIn, pk: int) -> HttpResponse:
    plan = get_object_or_404(CapacityPlan, pk=pk, state=CapacityPlan.State.DONE)
    tables = sections.answer_sections(plan.answer).values()
    sheets = [sections.summary_section(plan), *tables, sections.question_section(plan)]
    return sections_xlsx(f"capacity-plan-{pk}.xlsx", sheets)


@needs(Role.PLANNER)
def plan_comparison(request: SignedIn) -> HttpResponse:
    chosen = _ids(request, "plan")
    plans = list(CapacityPlan.objects.filter(pk__in=chosen, state=CapacityPlan.State.DONE).order_by("pk"))
    if not 2 <= len(plans) <= MOST_COMPARED:
        messages.error(request, f"Tick 2 to {MOST_COMPARED} finished plans to compare them.")
        return redirect("capacity-plan-list")
    return render(
        request, "planner/capacity_comparison.html", {"sections": sections.comparison_sections(plans)}
    )


@button(Role.PLANNER)
def plan_delete(request: SignedIn, pk: int) -> str:
    simulation_delete(get_object_or_404(CapacityPlan, pk=pk), by=request.user)
    return "The capacity plan is deleted."


def _ids(request: SignedIn, name: str) -> list[int]:
    return [int(each) for each in request.GET.getlist(name) if each.isdecimal() and len(each) < 10]
