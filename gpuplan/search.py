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

FIRST_PAGES: dict[str, str] = {Role.LEAD: "upcoming", Role.PLANNER: "daily-plan", Role.ADMIN: "check-up"}
MOST_FOUND = 10


def start(request: SignedIn) -> HttpResponse:
    """Until there is a job, the daily plan's page shows the first steps."""
    return redirect(FIRST_PAGES[request.user.role] if Job.objects.exists() else "daily-plan")


def search(request: SignedIn) -> HttpResponse:
    user, query = request.user, request.GET.get("q", "").strip()
    if not query:
        return render(request, "gpuplan/search.html", {"pages": list(menu_pages(user))})
    words = query.casefold().split()
    jobs = list(searched(visible_jobs(user).filter(group=None), request, ["name"])[:MOST_FOUND])
    if query.isdecimal() and len(query) < 18:
        jobs = list(dict.fromkeys([*visible_jobs(user).filter(pk=int(query)), *jobs]))
    racks = active_racks() if user.is_planner else active_racks().none()
    context = {
        "searched_for": query,
        "pages": [page for page in menu_pages(user) if all(word in page[0].casefold() for word in words)],
        "jobs": jobs,
        "teams": searched(user.visible_teams(), request, ["name", "slug"])[:MOST_FOUND],
        "racks": searched(racks, request, ["name", "pool__site__name"])[:MOST_FOUND],
    }
    return render(request, "gpuplan/search.html", context)
