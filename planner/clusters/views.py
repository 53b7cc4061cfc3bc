"""A connection's status page and set-up, and how observed clusters follow the plan."""

from collections.abc import Sequence
from pathlib import Path

import yaml
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone

from core.models import Role
from core.web.access import SignedIn, button, needs, require
from core.web.pages import attachment
from fleet.backends.errors import BackendError
from fleet.backends.interface import Finding
from fleet.backends.kubernetes.client import ACCOUNT
from fleet.backends.slurm import collect
from fleet.connection_views import Part, connection_or_404
from fleet.connections import Connection
from fleet.models import Cluster
from fleet.services.clusters import report_token_create
from planner.clusters.adherence import adherence
from planner.clusters.healthcheck import connection_test
from planner.clusters.status import status_of
from planner.clusters.sync import cluster_poll
from planner.filters import PERIODS, chosen_days
from planner.models import Advice


@needs(Role.PLANNER)
def connection_page(request: SignedIn, pk: int, part: Part = Cluster) -> HttpResponse:
    """Shows a connection's state and set-up. A POST creates a token, which only its response shows."""
    if is_post := request.method == "POST":
        require(request.user, Role.ADMIN)
    connection = connection_or_404(part, pk)
    if (cluster := connection.cluster) and part is not Cluster:
        return redirect(cluster)
    if is_post and cluster and cluster.kind == Cluster.Kind.SLURM:
        return _status_page(request, connection, secret=report_token_create(cluster, by=request.user))
    return _status_page(request, connection)


@needs(Role.ADMIN)
def run_test(request: SignedIn, pk: int, part: Part = Cluster) -> HttpResponse:
    if request.method != "POST":  # The buttons beside a test's result come back here.
        return redirect(connection_or_404(part, pk).get_absolute_url())
    findings = connection_test(connection_or_404(part, pk), by=request.user, clock=timezone.now)
    return _status_page(request, connection_or_404(part, pk), findings=findings)


def _status_page(
    request: SignedIn, connection: Connection, *, secret: str = "", findings: Sequence[Finding] = ()
) -> HttpResponse:
    context = {
        "connection": connection,
        "cluster": connection.cluster,
        "backend": connection.backend,
        "secret": secret,
        "findings": findings,
        "address": request.build_absolute_uri("/").rstrip("/"),
        **status_of(connection, timezone.now()),
    }
    if (cluster := connection.cluster) and cluster.first_synced_at:
        earlier = cluster.scheduler_jobs.filter(ended_at__lt=cluster.first_synced_at)
        context["lacks_history"] = cluster.kind == Cluster.Kind.SLURM and not earlier.exists()
        context["waiting"] = Advice.objects.filter(cluster=cluster).count()
    return render(request, "planner/cluster.html", context)


@button(Role.PLANNER)
def sync_now(request: SignedIn, pk: int) -> str:
    try:
        cluster_poll(get_object_or_404(Cluster, pk=pk, kind=Cluster.Kind.KUBERNETES), timezone.now)
    except BackendError:
        return ""  # The page shows it.
    return "It is up to date."


@needs(Role.PLANNER)
def setup_file(request: SignedIn, kind: str) -> HttpResponse:
    if kind == Cluster.Kind.SLURM:
        return attachment("gpuplan-slurm.py", Path(collect.__file__).read_text())
    if kind == Cluster.Kind.KUBERNETES:
        return attachment("gpuplan-observer.yaml", yaml.safe_dump_all(ACCOUNT))
    raise Http404


def adherence_page(request: SignedIn) -> HttpResponse:
    days = chosen_days(request)
    figures, sections = adherence(request.user, days, timezone.now())
    context = {
        "figures": figures,
        "sections": sections,
        "periods": PERIODS,
        "days": days,
        "clusters": Cluster.objects.all(),
    }
    return render(request, "planner/adherence.html", context)
