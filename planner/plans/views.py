"""Plan history, and the banner that says what planning is doing."""

from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render
from django.utils import timezone

from core.errors import Conflict
from core.models import Role
from core.services import audit
from core.slots import instant
from core.web.access import SignedIn, button
from core.web.confirmation import confirm
from core.web.pages import list_page
from planner.dashboard.charts.prices import price_map
from planner.models import Plan
from planner.plans import services, solver_lease
from planner.plans.charts import search_chart
from planner.plans.replan_requests import replan_now
from planner.plans.selectors import plan_before, plan_diff, visible_plans
from planner.plans.tables import PlanTable

MOST_CHANGES = 500


def status(request: SignedIn) -> HttpResponse:
    return render(request, "planner/status.html")


def plan_list(request: SignedIn) -> HttpResponse:
    return list_page(
        request,
        visible_plans(request.user),
        PlanTable,
        search=["cause", "author__username"],
        hide=() if request.user.sees_all_teams else ("rent", "undone_value"),
        title="Plan history",
        about="Every version, with its cause. Rent is its jobs' whole rent. The cost of waiting is assumed.",
        is_live=True,
    )


def plan_page(request: SignedIn, pk: int) -> HttpResponse:
    rows = visible_plans(request.user)
    against = request.GET.get("against", "")
    plan = get_object_or_404(rows, pk=pk)
    is_number = against.isdecimal() and len(against) < 18
    other = get_object_or_404(rows, pk=against) if is_number else plan_before(plan)
    diff = plan_diff(other, plan, request.user) if other else None
    changes = diff["changes"][:MOST_CHANGES] if diff else []
    context = {"plan": plan, "other": other, "diff": diff, "changes": changes}
    if request.user.is_planner:
        context |= {"history": search_chart(plan.history), "prices": price_map(plan, instant(timezone.now()))}
    return render(request, "planner/plan.html", context)


@button(Role.PLANNER)
def replan(request: SignedIn) -> str:
    replan_now(by=request.user, now=timezone.now())
    return "Replanning. Jobs move only if that saves enough."


@button(Role.PLANNER)
def stop_search(request: SignedIn) -> str:
    if not solver_lease.solve_stop():
        raise Conflict("The search has ended already.", code="stale")
    audit.log_action("stopped", "plan", "The search", by=request.user)
    return "The search stops, and returns its best plan so far."


@button(Role.PLANNER)
def publish(request: SignedIn, pk: int) -> str:
    plan = get_object_or_404(Plan, pk=pk)
    services.draft_publish(plan, by=request.user, now=timezone.now())
    return f"{plan} is published."


@button(Role.PLANNER)
def discard(request: SignedIn, pk: int) -> str:
    plan = get_object_or_404(Plan, pk=pk)
    if plan.state == Plan.State.DRAFT:
        lost = ["It cannot be published later."]
        lost.append("If a waiting job is in no published plan, a new draft follows.")
        confirm(request, f"Discard {plan}?", lost, button="Discard")
    services.draft_discard(plan, by=request.user, now=timezone.now())
    return f"{plan} is discarded."
