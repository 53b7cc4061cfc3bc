"""Observed clusters: their set-up and state, and how they follow the plan."""

from pathlib import Path

import yaml
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.utils import timezone

from core.models import Role
from core.web.access import SignedIn, button, needs, require
from core.web.pages import attachment
from fleet.backends.errors import BackendError
from fleet.backends.kubernetes.client import ACCOUNT
from fleet.backends.slurm import collect
from fleet.models import Cluster, Outage
from fleet.services.clusters import report_token_create
from planner.clusters.adherence import adherence
from planner.clusters.sync import cluster_poll
from planner.filters import PERIODS, chosen_days


@needs(Role.PLANNER)
def cluster_page(request: SignedIn, pk: int) -> HttpResponse:
    """Shows a cluster's state and set-up. A POST creates a token, which only its response shows."""
    if is_post := request.method == "POST":
        require(request.user, Role.ADMIN)
    cluster = get_object_or_404(Cluster, pk=pk)
    is_slurm = cluster.kind == Cluster.Kind.SLURM
    pools = cluster.pools.filter(retired_at=None)
    running = cluster.scheduler_jobs.filter(ended_at=None, job__state="running")
    outages = Outage.objects.filter(pool__cluster=cluster, ends_at=None).exclude(node=None)
    context = {
        "cluster": cluster,
        "is_stale": cluster.is_stale(timezone.now()),
        "secret": report_token_create(cluster, by=request.user) if is_post and is_slurm else "",
        "address": request.build_absolute_uri("/").rstrip("/"),
        "pools": pools.select_related("site", "gpu_type").prefetch_related("racks"),
        "busy": sum(running.values_list("num_gpus", flat=True)),
        "running": running.count(),
        "external": running.filter(job__is_external=True).count(),
        "outages": outages.select_related("node"),
    }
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
