"""A back end's state and tests, and the alarms."""

import yaml
from django.db.models.functions import Coalesce
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render
from django.utils import timezone

from core.models import Role, Team
from core.text import count
from core.web.access import SignedIn, button, needs, require
from core.web.pages import attachment, list_page
from fleet.backends.kubernetes.accounts import dispatcher_account
from fleet.isolation import identities_at, team_prefixes
from fleet.models import Backend, Pool
from fleet.services.backends import backend_test, pool_resume
from planner.dispatch import prices
from planner.dispatch.alarms import alarm_acknowledge
from planner.dispatch.tables import AlarmTable
from planner.models import Alarm, LaunchRules


@needs(Role.PLANNER)
def backend_page(request: SignedIn, pk: int) -> HttpResponse:
    """A POST tests the connection."""
    if request.method == "POST":
        require(request.user, Role.ADMIN)
    backend, mark = get_object_or_404(Backend, pk=pk), LaunchRules.load().installation_id
    pools = list(backend.pools.filter(retired_at=None).select_related("site", "gpu_type"))
    identities, prefixes = _identities(backend), team_prefixes()
    teams = [
        {"team": team, "identity": identities.get(team.pk, ""), "prefix": prefixes[team.pk]}
        for team in Team.objects.all()
    ]
    context = {
        "backend": backend,
        "mark": mark,
        "pools": pools,
        "now": timezone.now(),
        "findings": backend_test(backend, mark) if request.method == "POST" else [],
        "open": backend.launches.filter(closed_at=None).count(),
        "with_disks": backend.launches.filter(has_disks=True).select_related("job"),
        "unmapped": [row["team"] for row in teams if backend.identity_label and not row["identity"]],
        "teams": teams,
    }
    return render(request, "planner/backend.html", context)


@button(Role.ADMIN)
def refresh_prices(request: SignedIn, pk: int) -> str:
    fresh = prices.refresh(get_object_or_404(Backend, pk=pk), timezone.now)
    return f"The prices of {count(fresh, 'pool')} are fresh."


@button(Role.PLANNER)
def resume_pool(request: SignedIn, pk: int) -> str:
    pool_resume(pool := get_object_or_404(Pool, pk=pk), by=request.user, now=timezone.now())
    return f"{pool} is planned on again."


@needs(Role.PLANNER)
def kubernetes_account(request: SignedIn, pk: int) -> HttpResponse:
    namespaces = sorted(set(_identities(get_object_or_404(Backend, pk=pk)).values()))
    return attachment("gpuplan-dispatcher.yaml", yaml.safe_dump_all(dispatcher_account(namespaces)))


@needs(Role.PLANNER)
def alarm_list(request: SignedIn) -> HttpResponse:
    return list_page(
        request,
        Alarm.objects.order_by(Coalesce("cleared_at", "acknowledged_at").desc(nulls_first=True), "-pk"),
        AlarmTable,
        search=["text"],
        title="Alarms",
        about="Orphaned machines, overruns, unsaved output and failing back ends. Each may cost money.",
        is_live=True,
    )


@button(Role.PLANNER)
def acknowledge(request: SignedIn, pk: int) -> str:
    alarm_acknowledge(get_object_or_404(Alarm, pk=pk), by=request.user, now=timezone.now())
    return ""


def _identities(backend: Backend) -> dict[int, str]:
    return identities_at(
        backend, backend.pools.exclude(cluster=None).values_list("cluster", flat=True).first()
    )
