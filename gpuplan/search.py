"""Each role's first page, and the search across pages, jobs, teams and racks."""

from django.http import HttpResponse
from django.shortcuts import redirect, render

from core.models import Role
from core.web.access import SignedIn
from core.web.pages import searched
from fleet.selectors import active_racks
from gpuplan.navigation import menu_pages
from planner.jobs.selectors import visible_jobs
from planner.models import Job

FIRST_PAGES: dict[str, str] = {
    Role.VIEWER: "report-month",
    Role.MEMBER: "upcoming",
    Role.LEAD: "upcoming",
    Role.PLANNER: "daily-plan",
    Role.ADMIN: "check-up",
}
MOST_FOUND = 10


def start(request: SignedIn) -> HttpResponse:
    """Until there is a job, the daily plan's page shows the first steps."""
    return redirect(FIRST_PAGES[request.user.role] if Job.objects.exists() else "daily-plan")


def search(request: SignedIn) -> HttpResponse:
    user, query = request.user, request.GET.get("q", "").strip()
    if not query:
        return render(request, "gpuplan/search.html", {"pages": list(menu_pages(user))})
    words = query.casefold().split()
    named = searched(visible_jobs(user), request, ["name"])
    # Apart, or one large sweep would push all other jobs out.
    jobs = [*named.filter(group=None)[:MOST_FOUND], *named.filter(group__isnull=False)[:MOST_FOUND]]
    if (number := query.removeprefix("#")).isdecimal() and len(number) < 18:
        jobs = list(dict.fromkeys([*visible_jobs(user).filter(pk=int(number)), *jobs]))
    racks = active_racks() if user.is_planner else active_racks().none()
    context = {
        "searched_for": query,
        "pages": [page for page in menu_pages(user) if all(word in page[0].casefold() for word in words)],
        "jobs": jobs,
        "teams": searched(user.visible_teams(), request, ["name", "slug"])[:MOST_FOUND],
        "racks": searched(racks, request, ["name", "pool__site__name"])[:MOST_FOUND],
    }
    return render(request, "gpuplan/search.html", context)
