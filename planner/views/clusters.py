"""Observed clusters: their set-up and state, how they follow the plan, and files to submit to them."""

from pathlib import Path

import yaml
from django.contrib import messages
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone

from core.errors import Conflict
from core.models import Role
from core.web.access import SignedIn, button, needs, require
from fleet.backends.kubernetes.client import ACCOUNT
from fleet.backends.kubernetes.manifest import job_manifest
from fleet.backends.slurm import collect
from fleet.backends.slurm.script import sbatch_script
from fleet.backends.views import BackendError
from fleet.models import Cluster, Outage
from fleet.services.clusters import report_token_create
from planner.selectors.adherence import adherence
from planner.selectors.jobs import visible_jobs
from planner.selectors.launches import launch_of
from planner.services.observing import cluster_poll

PERIODS = {"1": "Last 24 hours", "7": "Last 7 days", "30": "Last 30 days"}


@needs(Role.PLANNER)
def cluster_page(request: SignedIn, pk: int) -> HttpResponse:
    """A POST makes a token, which only its answer shows."""
    if request.method == "POST":
        require(request.user, Role.ADMIN)
    cluster, now = get_object_or_404(Cluster, pk=pk), timezone.now()
    is_slurm = cluster.kind == Cluster.Kind.SLURM
    running = cluster.sightings.filter(ended_at=None, job__state="running")
    context = {
        "cluster": cluster,
        "is_stale": cluster.is_stale(now),
        "secret": report_token_create(cluster, by=request.user)
        if request.method == "POST" and is_slurm
        else "",
        "address": request.build_absolute_uri("/").rstrip("/"),
        "pools": cluster.pools.filter(retired_at=None)
        .select_related("site", "gpu_type")
        .prefetch_related("racks"),
        "busy": sum(running.values_list("num_gpus", flat=True)),
        "running": running.count(),
        "foreign": running.filter(job__is_foreign=True).count(),
        "outages": Outage.objects.filter(pool__cluster=cluster, ends_at=None)
        .exclude(node=None)
        .select_related("node"),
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
        return _attachment("gpuplan-slurm.py", Path(collect.__file__).read_text())
    if kind == Cluster.Kind.KUBERNETES:
        return _attachment("gpuplan-observer.yaml", yaml.safe_dump_all(ACCOUNT))
    raise Http404


def launch_file(request: SignedIn, pk: int, kind: str) -> HttpResponse:
    job = get_object_or_404(visible_jobs(request.user), pk=pk)
    if kind not in Cluster.Kind.values:
        raise Http404
    try:
        launch = launch_of(job)
    except Conflict as conflict:
        messages.error(request, str(conflict))
        return redirect(job)
    if kind == Cluster.Kind.SLURM:
        return _attachment(f"job-{pk}.sbatch", sbatch_script(launch))
    advice = f"# A Job starts when it is created, so create it at {launch.start:%Y-%m-%d %H:%M %Z}.\n"
    return _attachment(f"job-{pk}.yaml", advice + yaml.safe_dump(job_manifest(launch), sort_keys=False))


def adherence_page(request: SignedIn) -> HttpResponse:
    days = request.GET["days"] if request.GET.get("days") in PERIODS else "7"
    figures, sections = adherence(request.user, int(days), timezone.now())
    context = {
        "figures": figures,
        "sections": sections,
        "periods": PERIODS,
        "days": days,
        "clusters": Cluster.objects.all(),
    }
    return render(request, "planner/adherence.html", context)


def _attachment(name: str, text: str) -> HttpResponse:
    return HttpResponse(
        text, "text/plain; charset=utf-8", headers={"Content-Disposition": f'attachment; filename="{name}"'}
    )
