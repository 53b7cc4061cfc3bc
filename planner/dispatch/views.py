"""The pages of launches, launch requests, holds and alarms."""

import json
import re
from pathlib import Path

import django_tables2 as tables
import yaml
from django.contrib import messages
from django.db.models.functions import Coalesce
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone

from core.errors import Conflict
from core.models import Installation, Role
from core.money import format_money
from core.text import count
from core.web.access import SignedIn, button, needs
from core.web.confirmation import confirm
from core.web.pages import attachment, list_page, singleton_page
from core.web.tables import RIGHT, Moment, Number, Table, buttons
from fleet.backends.kubernetes.accounts import dispatcher_account
from fleet.backends.registry import BACKEND_TYPES, kind_choices
from fleet.backends.runner import example, runner
from fleet.isolation import identities_of
from fleet.models import Backend, Pool
from fleet.services.backends import pool_resume
from planner.dispatch import prices
from planner.dispatch.alarms import alarm_acknowledge
from planner.dispatch.forms import LaunchRulesForm
from planner.dispatch.holds import job_hold_lift
from planner.dispatch.limits import cost_at, cost_with_disks, first_limit, kept_disk_cost
from planner.dispatch.selectors import launch_request_for, launched_by, usual_kind
from planner.dispatch.services import KEEP_LONGER, launch_discard_disks, launch_keep_disks, launches_switch
from planner.dispatch.status import checks_of, request_of, visible_launches
from planner.jobs.selectors import visible_jobs
from planner.models import Alarm, Launch, LaunchRules


class LaunchTable(Table):
    job = tables.Column(linkify=lambda record: record.get_absolute_url(), order_by="job__name")
    pool = tables.Column("Pool", accessor="run__pool", order_by="run__pool__slug")
    gpus = Number("GPUs", accessor="run__num_gpus")
    created_at = Moment("Launched")
    state = tables.TemplateColumn(template_name="planner/cells/launch_state.html", verbose_name="Capacity")
    ending = tables.Column("Outcome")
    cost = tables.Column(empty_values=(), orderable=False, attrs=RIGHT)

    def render_cost(self, record: Launch) -> str:
        cost = cost_at(record, timezone.now())
        return format_money(cost, self.context["currency"], 2) if cost else "–"


class AlarmTable(Table):
    raised_at = Moment("Since")
    text = tables.Column("What", linkify=lambda record: record.path, attrs={"td": {"class": "wide"}})
    actions = buttons("planner/cells/alarm_state.html")


@needs(Role.MEMBER)
def launch_list(request: SignedIn) -> HttpResponse:
    return list_page(
        request,
        visible_launches(request.user),
        LaunchTable,
        search=["job__name", "key", "state", "ending", "backend__name"],
        template="planner/launches.html",
        title="Launches",
        about="The runs that gpuplan has started itself. Each stays open until its release is confirmed.",
        currency=Installation.load().currency,
        has_backends=Backend.objects.filter(is_enabled=True).exists(),
        is_live=True,
    )


@needs(Role.MEMBER)
def launch_page(request: SignedIn, pk: int) -> HttpResponse:
    launch = _launch(request, pk)
    now = timezone.now()
    order = launch.order if launch.frozen_order else None
    sent = request_of(launch)
    context = {
        "launch": launch,
        "order": order,
        "cost": cost_with_disks(launch, now),
        "disk_cost": kept_disk_cost(launch, now),
        "daily_disk_cost": (launch.kept_disk_rate or 0) * 24,
        "may_change": request.user.may_change(launch.run.team_id, launch.run.owner_id),
        "keep_days": KEEP_LONGER.days,
        "may_keep_longer": launch.disks_expire_at and launch.disks_expire_at <= now + KEEP_LONGER,
        "limit": first_limit(launch, launch.sent_at or now, order.grace_seconds) if order else None,
        "checks": checks_of(launch, now),
        "workers": launch.tracked_workers,
        "sent": sent and _without_runner(sent.get("script") or json.dumps(sent, indent=2)),
    }
    return render(request, "planner/launch.html", context)


@button(Role.MEMBER)
def discard_disks(request: SignedIn, pk: int) -> str:
    launch_discard_disks(_launch(request, pk), by=request.user)
    return "Its machines and their disks will be deleted within a minute."


@button(Role.MEMBER)
def keep_disks(request: SignedIn, pk: int) -> str:
    launch_keep_disks(_launch(request, pk), by=request.user, now=timezone.now())
    return f"Its disks are kept for {KEEP_LONGER.days} days from now."


@button(Role.PLANNER)
def switch(request: SignedIn) -> str:
    stop = "resume" not in request.POST
    if not stop and LaunchRules.load().is_copy:
        launches = count(Launch.objects.filter(closed_at=None).count(), "open launch", "open launches")
        consequences = [
            f"It takes over {launches} and the kept disks, and may stop or delete those machines.",
            "It launches the jobs that wait here. If the original still runs, it launches them too.",
        ]
        confirm(request, "Let this copy replace the original database?", consequences, button="Take over")
    launches_switch(stop=stop, by=request.user)
    return "" if stop else "Launches are resumed."


@needs(Role.MEMBER)
def launch_request_page(request: SignedIn, pk: int) -> HttpResponse:
    job = get_object_or_404(visible_jobs(request.user), pk=pk)
    kind = request.GET["backend"] if request.GET.get("backend") in BACKEND_TYPES else usual_kind(job)
    backend = launched_by(job)
    context = {"job": job, "kind": kind, "kinds": kind_choices(), "backend": backend}
    try:
        context["sending"] = sending = launch_request_for(job, kind, timezone.now())
        context["shown"] = _without_runner(sending.text)
    except Conflict as conflict:
        context["error"] = str(conflict)
    return render(request, "planner/sending.html", context)


@needs(Role.MEMBER)
def launch_file(request: SignedIn, pk: int, kind: str) -> HttpResponse:
    job = get_object_or_404(visible_jobs(request.user), pk=pk)
    if kind not in BACKEND_TYPES:
        raise Http404
    try:
        sending = launch_request_for(job, kind, timezone.now())
    except Conflict as conflict:
        messages.error(request, str(conflict))
        return redirect(job)
    return attachment(f"job-{pk}.{sending.suffix}", sending.text)


def example_job(request: SignedIn) -> HttpResponse:
    return attachment("example.py", Path(example.__file__).read_text())


def runner_file(request: SignedIn) -> HttpResponse:
    return attachment("runner.py", Path(runner.__file__).read_text())


launch_rules = singleton_page(
    LaunchRules,
    LaunchRulesForm,
    role=Role.ADMIN,
    about="For all connections. They apply from the next launch on.",
)


@button(Role.ADMIN)
def refresh_prices(request: SignedIn, pk: int) -> str:
    fresh = prices.refresh(get_object_or_404(Backend, pk=pk), timezone.now)
    return f"The prices of {count(fresh, 'pool')} are fresh."


@button(Role.MEMBER)
def lift_hold(request: SignedIn, pk: int) -> str:
    job_hold_lift(get_object_or_404(visible_jobs(request.user), pk=pk), by=request.user, now=timezone.now())
    return "The hold is lifted. A new plan follows."


@button(Role.PLANNER)
def resume_pool(request: SignedIn, pk: int) -> str:
    pool = get_object_or_404(Pool, pk=pk)
    pool_resume(pool, by=request.user, now=timezone.now())
    return f"{pool} is planned on again."


@needs(Role.PLANNER)
def kubernetes_account(request: SignedIn, pk: int) -> HttpResponse:
    namespaces = sorted(set(identities_of(get_object_or_404(Backend, pk=pk)).values()))
    return attachment("gpuplan-dispatcher.yaml", yaml.safe_dump_all(dispatcher_account(namespaces)))


@needs(Role.PLANNER)
def alarm_list(request: SignedIn) -> HttpResponse:
    return list_page(
        request,
        Alarm.objects.order_by(Coalesce("cleared_at", "acknowledged_at").desc(nulls_first=True), "-pk"),
        AlarmTable,
        search=["text"],
        title="Alarms",
        about="Orphaned machines, overruns, unsaved output and failing connections. Each may cost money.",
        is_live=True,
    )


@button(Role.PLANNER)
def acknowledge(request: SignedIn, pk: int) -> str:
    alarm_acknowledge(get_object_or_404(Alarm, pk=pk), by=request.user, now=timezone.now())
    return ""


def _launch(request: SignedIn, pk: int) -> Launch:
    return get_object_or_404(visible_launches(request.user), pk=pk)


def _without_runner(text: str) -> str:
    return re.sub(r"(b64decode\(\W{1,20})[A-Za-z0-9+/=]{2000,}", r"\1…the packed runner…", text)
