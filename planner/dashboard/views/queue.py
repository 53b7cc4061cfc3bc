"""The queue: when each open job runs, where, at what cost, and why not sooner."""

from django.db.models import Count, F, Q
from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone

from core.money import total
from core.pagination import DeferredJoinPaginator
from core.web.access import SignedIn
from core.web.pages import searched
from planner.dashboard.filters import UpcomingFilter
from planner.jobs.explanations import explain_jobs
from planner.jobs.selectors import visible_jobs
from planner.plans.snapshots import IS_OPEN
from planner.states import STARTED_JOB_STATES, JobState

ROWS = 20
SHOW = {
    "late": Q(is_late=True),
    "waiting": Q(state=JobState.WAITING),
    "running": Q(state__in=STARTED_JOB_STATES),
}


def upcoming(request: SignedIn) -> HttpResponse:
    user, form = request.user, UpcomingFilter(request.GET, request.user)
    values = form.lookups()
    show = SHOW.get(values.pop("show", ""), Q())
    if values.pop("whose", ""):
        values["submitted_by"] = user
    teams = user.visible_teams()[:2]
    if len(teams) < 2:
        del form.fields["team"]
    if user.is_viewer:
        del form.fields["whose"]
    jobs = visible_jobs(user).filter(IS_OPEN, group=None, **values)
    jobs = searched(jobs, request, ["pk", "name", "team__name"])
    ordered = jobs.select_related("submitted_by").filter(show).alias(is_started=SHOW["running"])
    ordered = ordered.order_by("-is_late", "is_started", F("planned_start").asc(nulls_last=True), "pk")
    page = DeferredJoinPaginator(ordered, ROWS).get_page(request.GET.get("page"))
    reasons = explain_jobs(list(page), timezone.now())
    context = {
        "filter": form,
        "has_team": bool(teams),
        "page": page,
        "rows": list(zip(page, reasons, strict=True)),
        "as_of": min((reason.as_of for reason in reasons), default=timezone.now()),
        "counts": jobs.aggregate(**{name: Count("pk", filter=test) for name, test in SHOW.items()}),
        "cost": total(jobs.exclude(planned_cost=None).values_list("planned_cost", flat=True)),
        "filtered": any(value for name, value in request.GET.items() if name != "page"),
    }
    return render(request, "planner/upcoming.html", context)
