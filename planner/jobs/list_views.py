"""The list of jobs, its summary by owner or project, and its CSV."""

from django.db.models import Q, QuerySet
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import reverse
from django.utils import timezone

from core.exports import csv_response
from core.models import Installation
from core.money import to_cents
from core.web.access import SignedIn
from core.web.pages import list_page, searched
from planner.jobs.filters import JobListFilter
from planner.jobs.selectors import HAS_NOT_ENDED, visible_jobs, waiting_now
from planner.jobs.summary import summary_of
from planner.jobs.tables import JobWithOwnerTable
from planner.models import Job
from planner.states import STARTED_JOB_STATES, JobState

SEARCH = ["pk", "name", "team__name", "kind"]
CSV_COLUMNS = {
    "id": "pk",
    "name": "name",
    "team": "team__slug",
    "owner": "submitted_by__username",
    **{name: name for name in ("project", "kind", "state", "count", "gpus", "submitted_at", "deadline")},
    "start": "planned_start",
    "finish": "planned_finish",
    "pool": "planned_pool__slug",
}
SHOW = {
    "open": HAS_NOT_ENDED,
    "waiting": Q(state=JobState.WAITING),
    "running": Q(state__in=STARTED_JOB_STATES),
    "late": Q(is_late=True),
    "outside": Q(is_outside_plan=True),
    "closed": ~HAS_NOT_ENDED,
}


def job_list(request: SignedIn) -> HttpResponse:
    user, form = request.user, JobListFilter(request.GET, request.user)
    jobs, by = _filtered(request, form), form.valid_values().get("by")
    if len(user.visible_teams()[:2]) < 2:
        del form.fields["team"]
    context = {
        "filter": form,
        "title": "Jobs" if user.sees_all_teams else "My teams' jobs",
        "about": "When each job runs, where, and at what cost.",
        "add_url": "" if user.is_viewer else reverse("job-add"),
        "add_label": "Submit a job",
        "is_live": True,
    }
    if by:
        rows = summary_of(searched(jobs, request, SEARCH), by)
        return render(request, "planner/job_summary.html", context | {"rows": rows, "by": by})
    return list_page(
        request,
        jobs.select_related("submitted_by"),
        JobWithOwnerTable,
        search=SEARCH,
        template="planner/jobs.html",
        hide=() if "team" in form.fields else ("team",),
        **context,
    )


def job_list_csv(request: SignedIn) -> HttpResponse:
    form, currency = JobListFilter(request.GET, request.user), Installation.load().currency
    jobs = searched(_filtered(request, form), request, SEARCH)
    if by := form.valid_values().get("by"):
        header = [by, "jobs", "waiting", "started", "late", "cost", "currency"]
        counts = (
            [row.name, row.jobs, row.waiting, row.started, row.late, to_cents(row.cost), currency]
            for row in summary_of(jobs, by)
        )
        return csv_response(f"jobs-by-{by}.csv", header, counts)
    rows = (
        [*cells, None if cost is None else to_cents(cost), currency]
        for *cells, cost in jobs.values_list(*CSV_COLUMNS.values(), "planned_cost").iterator()
    )
    return csv_response("jobs.csv", [*CSV_COLUMNS, "cost", "currency"], rows)


def _filtered(request: SignedIn, form: JobListFilter) -> QuerySet[Job]:
    """A group stands for its jobs. A search finds those too, and lists them after all others."""
    values = form.lookups()
    values.pop("by", None)
    show = values.pop("show", "")
    jobs = visible_jobs(request.user).filter(**values)
    if show == "ready":
        return jobs.filter(waiting_now(timezone.now()))
    jobs = jobs.filter(SHOW.get(show, Q()))
    if request.GET.get("q", "").strip():
        return jobs.alias(is_part=Q(group__isnull=False)).order_by("is_part", "-pk")
    return jobs.filter(group=None)
