"""The pages for shared nodes, and for a service's autoscaling."""

from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils import timezone

from core.errors import Conflict
from core.models import Installation, Role
from core.web.access import SignedIn, button, needs
from core.web.pages import attachment, editing, posted, submitted
from fleet.models import GpuType, Pool, Purchase, SharedNodes
from fleet.selectors import active_pools
from fleet.services.sharing import shared_nodes_remove, shared_nodes_save
from fleet.sharing import mig
from fleet.sharing.slices import Mode
from planner.sharing import autoscaling
from planner.sharing.demand import PAST_DAYS, SharingOption, recommendations
from planner.sharing.forms import SharedNodesForm
from planner.sharing.selectors import configuration_at, shared_groups

ABOUT = (
    "Nodes that are set aside have their GPUs partitioned into slices, for jobs that need only part of one."
)


@needs(Role.PLANNER)
def sharing_page(request: SignedIn) -> HttpResponse:
    own_types = GpuType.objects.filter(pools__in=active_pools().filter(purchase=Purchase.OWN)).distinct()
    context = {
        "title": "Sharing",
        "about": ABOUT,
        "groups": [_row(group) for group in shared_groups()],
        "recommendations": [
            (each, [(option, _prefilled(each.pool, option)) for option in each.options])
            for each in recommendations(timezone.now())
        ],
        "days": PAST_DAYS,
        "types": [(each, mig.profiles_for(each.name, each.memory_gb)) for each in own_types],
    }
    return render(request, "planner/sharing/list.html", context)


@needs(Role.PLANNER)
def edit(request: SignedIn, pk: int | None = None) -> HttpResponse:
    """A recommendation fills the form in through the query, also for a group that exists."""
    with editing(request, SharedNodes, pk):
        group = get_object_or_404(shared_groups(), pk=pk) if pk is not None else None
        form = SharedNodesForm(posted(request), instance=group, initial=request.GET.dict())
        title = str(group or "Add shared nodes")
        if submitted(
            form, lambda: shared_nodes_save(form.instance, by=request.user, **form.service_arguments())
        ):
            messages.success(request, "Saved. Plans count on these slices from now on, so set the nodes up.")
            return redirect("shared-nodes-set-up", form.instance.pk)
    context = {"form": form, "title": title, "about": ABOUT, "back": reverse("shared-nodes-list")}
    if group:
        context |= {"delete_url": reverse("shared-nodes-delete", args=[pk]), "delete_label": "Stop sharing"}
    elif not active_pools().filter(purchase=Purchase.OWN).exists():
        context["missing"] = {"url": reverse("pool-add"), "noun": "pool"}
    return render(request, "core/form.html", context)


@button(Role.PLANNER)
def remove(request: SignedIn, pk: int) -> str:
    shared_nodes_remove(get_object_or_404(shared_groups(), pk=pk), by=request.user)
    return "These GPUs are planned whole again. Undo the nodes' labels and MIG in the cluster too."


@needs(Role.PLANNER)
def set_up_page(request: SignedIn, pk: int) -> HttpResponse:
    site = get_object_or_404(shared_groups(), pk=pk).pool.site
    groups = shared_groups().filter(pool__site=site)
    modes = {Mode(group.mode) for group in groups}
    context = {
        "title": f"Set up sharing at {site}",
        "about": "For all shared nodes at this site. gpuplan changes no node itself.",
        "pk": pk,
        "files": configuration_at(site.pk),
        "mixes_mps_and_mig": Mode.MPS in modes and any(mode.has_layout for mode in modes),
        "uses_dra": any(group.uses_dra for group in groups),
    }
    return render(request, "planner/sharing/set_up.html", context)


@needs(Role.PLANNER)
def set_up_file(request: SignedIn, pk: int, name: str) -> HttpResponse:
    for file in configuration_at(get_object_or_404(shared_groups(), pk=pk).pool.site_id):
        if file.name == name:
            return attachment(file.name, file.text)
    raise Http404


@needs(Role.MEMBER)
def autoscaling_page(request: SignedIn, pk: int) -> HttpResponse:
    """With `download` in the query, the file itself."""
    service = get_object_or_404(autoscaling.visible_services(request.user), pk=pk)
    try:
        blocks = autoscaling.blocks_of(service, timezone.now())
    except Conflict as conflict:
        messages.error(request, str(conflict))
        return redirect(service)
    form = autoscaling.scaling_form(service, blocks, request.GET)
    text = ""
    if form.is_valid():
        text = autoscaling.manifest_text(autoscaling.manifest_of(service, blocks, form.scaling()))
        if "download" in request.GET:
            return attachment(f"job-{pk}-keda.yaml", text)
    context = {
        "title": f"Autoscaling of {service}",
        "about": "A KEDA ScaledObject that follows the plan. This page sends and stores nothing.",
        "job": service,
        "blocks": blocks,
        "most_replicas": max(block.replicas for block in blocks),
        "has_several_pools": len({block.pool for block in blocks if block.pool}) > 1,
        "zone": Installation.load().time_zone,
        "form": form,
        "text": text,
    }
    return render(request, "planner/sharing/autoscaling.html", context)


def _row(group: SharedNodes) -> dict[str, Any]:
    gpus = sum(node.num_gpus for node in group.nodes.all())
    return {"group": group, "gpus": gpus, "kinds": [(kind, kind.per_gpu * gpus) for kind in group.kinds]}


def _prefilled(pool: Pool, option: SharingOption) -> str:
    setup = option.advice.setup
    values = {
        "pool": pool.pk,
        "num_nodes": option.advice.num_nodes,
        "mode": setup.mode,
        "layout": mig.layout_text(setup.layout),
        "replicas": setup.replicas,
        "team": option.advice.team_id or "",
    }
    page = reverse("shared-nodes-add")
    if option.group:
        page = reverse("shared-nodes-edit", args=[option.group.pk])
    return f"{page}?{urlencode(values)}"
