from django import forms
from django.db.models import QuerySet
from django.http import HttpResponse
from django.utils import timezone

from core.models import Role
from core.text import count
from core.web.access import SignedIn, button
from core.web.confirmation import confirm
from core.web.pages import list_page, searched
from planner.filters import choice
from planner.jobs import consequences
from planner.jobs.filters import PeopleFilter
from planner.models import Run
from planner.runs.selectors import visible_runs
from planner.runs.services import runs_review
from planner.runs.tables import RunTable
from planner.states import RunState, Trust

SEARCH = ["job__name", "team__name", "pool__slug"]


class RunFilter(PeopleFilter):
    trust = choice("Assumed or confirmed", Trust.choices, label="Confirmation")
    state = choice("All states", RunState.choices[1:])


def run_list(request: SignedIn) -> HttpResponse:
    return list_page(
        request,
        _filtered(request),
        RunTable,
        search=SEARCH,
        template="planner/runs.html",
        filter=RunFilter(request.GET, request.user),
        title="Runs",
        about="Runs follow the plan and the clock, and are marked as assumed until someone confirms them.",
    )


@button(Role.MEMBER)
def review(request: SignedIn) -> str:
    """Confirms or dismisses the ticked runs or, with `all`, every listed run that the user may change."""
    runs = searched(_filtered(request), request, SEARCH)
    is_dismissal = "dismiss" in request.POST
    if listed_at := forms.DateTimeField(required=False).clean(request.POST.get("listed_at")):
        runs = runs.filter(prepared_at__lte=listed_at)
    if "all" not in request.POST:
        field = forms.ModelMultipleChoiceField(runs, error_messages={"required": "Select some runs first."})
        runs = field.clean(request.POST.getlist("run"))
    elif not request.user.is_lead:
        runs = runs.filter(owner=request.user)
    if is_dismissal:
        lost = consequences.of_dismissing(runs.filter(trust=Trust.ASSUMED, is_launched=False))
        confirm(request, "Dismiss these runs?", lost, button="Dismiss")
    run_ids = list(runs.values_list("pk", flat=True))
    number = runs_review(run_ids, confirm=not is_dismissal, by=request.user, now=timezone.now())
    return f"{count(number, 'run')} {'dismissed' if is_dismissal else 'confirmed'}."


def _filtered(request: SignedIn) -> QuerySet[Run]:
    runs = visible_runs(request.user).exclude(state=RunState.QUEUED)
    return runs.filter(**RunFilter(request.GET, request.user).lookups(owner="owner"))
