from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, cast

from django.contrib import messages
from django.core.exceptions import ValidationError
from django.db.models import F, QuerySet
from django.forms import BaseForm, ModelChoiceField, model_to_dict
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from core.dates import local_moment
from core.models import Installation, Role, User
from core.money import format_money
from core.slots import to_datetime
from core.web.access import SignedIn, button, needs
from core.web.confirmation import confirm
from core.web.forms import SuggestInput
from core.web.pages import editing, posted, sort_and_page, submitted
from fleet.models import Platform, Pool, Rack, Site
from fleet.models.hardware import pool_name
from fleet.selectors import active_pools
from planner.advice.selectors import moves_of
from planner.dashboard.action_items import open_proposals
from planner.dispatch.holds import Hold, holds_on
from planner.dispatch.selectors import launched_by, may_launch
from planner.jobs import consequences, services
from planner.jobs.access import hide_program, may_change, require_may_change
from planner.jobs.explanations import explain_job
from planner.jobs.forms import JobForm
from planner.jobs.recurring import times_of
from planner.jobs.selectors import recent_projects, visible_jobs
from planner.jobs.tables import JobTable
from planner.jobs.validation import JobRelations, snapshot_of
from planner.logs.selectors import log_on_page
from planner.models import Job, Plan, RunEvent
from planner.plans import approvals, overrides
from planner.plans.forms import ApprovalForm, PinForm, ProposalForm
from planner.runs import services as run_services
from planner.runs.formatting import node_names, places_in_words
from planner.runs.forms import ReportForm
from planner.runs.selectors import visible_runs
from planner.scheduling.preview import Preview
from planner.scheduling.snapshot import size_in_words
from planner.states import JobState
from planner.usage.sizing import advice_on
from planner.usage.utilization import use_of_job

MOST_NODES_SHOWN = 8
MOST_LINKS_SHOWN = 20


def job_page(request: SignedIn, pk: int) -> HttpResponse:
    job, plan = _job(request, pk), Plan.objects.current()
    job_runs = list(
        visible_runs(request.user).filter(job=job).select_related("launch").order_by("starts_at", "pk")
    )
    placement = (
        plan.placement_for(pk) if plan and job.state == JobState.WAITING and not job.is_external else None
    )
    segments = placement.segments if placement and placement.is_valid_for(job) else ()
    shares = [*(run.racks for run in job_runs), *(segment.racks for segment in segments)]
    names = dict(
        Rack.objects.filter(pk__in={rack for each in shares for rack, _ in each}).values_list("pk", "name")
    )
    racks = [", ".join(names.get(rack, "a removed rack") for rack, _ in each) for each in shares]
    places = [*(run.nodes or run.placed for run in job_runs), *(segment.placed for segment in segments)]
    known = node_names(places)
    where = [
        {"racks": rack_names, "nodes": places_in_words(each, known, MOST_NODES_SHOWN)}
        for rack_names, each in zip(racks, places, strict=True)
    ]
    members = JobTable(
        visible_jobs(request.user).filter(group=job).order_by(F("closed_at").desc(nulls_first=True), "pk"),
        exclude=["team", "gpus", "deadline"],
    )
    if job.is_group:
        sort_and_page(members, request)
    context = {
        "job": job,
        "proposals": open_proposals(plan, pk) if plan and job.is_open else [],
        "why": explain_job(job, timezone.now(), with_help="suggest" in request.GET),
        "moves": moves_of(job),
        "runs": [(run, size_in_words(run), each) for run, each in zip(job_runs, where, strict=False)],
        "segments": [
            {
                "start": to_datetime(segment.start),
                "end": to_datetime(segment.end),
                "where": each,
                "size": placement and size_in_words(placement),
            }
            for segment, each in zip(segments, where[len(job_runs) :], strict=True)
        ],
        "events": RunEvent.objects.filter(run__in=job_runs)
        .select_related("user")
        .order_by("-at", "-pk")[:100],
        "table": members,
        "has_assumed_end": any(run.completes and not (run.is_open or run.end_confirmed) for run in job_runs),
        "asks_to_cancel": job.is_group or job.has_started or job.followers.exists(),
        "may_change": may_change(request.user, job),
        "may_launch": may_launch(job),
        "launch": job.launches.filter(closed_at=None).first(),
        "is_launched": launched_by(job),
        "scheduler_job": job.scheduler_jobs.exclude(cluster=None)
        .select_related("cluster")
        .order_by("pk")
        .last(),
        "needs": _needs(job),
        "holds": (holds := holds_on(job, request.user, timezone.now())),
        "declines": _declines(job, holds),
        "chain": _chain(job, request.user),
        "next_times": [at for at, _ in islice(times_of(job, timezone.now()), 3)]
        if job.cron and job.is_open
        else [],
        "use": use_of_job(job, timezone.now()),
        "advice": advice_on(job, timezone.now()),
        "log": log_on_page(request.user, job),
        **_forms(job),
        "day": timezone.localdate(job.planned_start)
        if job.state != JobState.RUNNING and job.planned_start
        else timezone.localdate(),
    }
    hide_program(request.user, [job])
    return render(request, "planner/job.html", context)


@needs(Role.MEMBER)
def job_form(request: SignedIn, pk: int | None = None) -> HttpResponse:
    # A new job takes its own, shorter lock.
    with nullcontext() if pk is None else editing(request, Job, pk):
        job = _job_to_change(request, pk) if pk is not None else None
        if job and job.group_id:
            return redirect("job-edit", job.group_id)
        form = JobForm(
            posted(request), instance=job, initial=None if job else _copied(request), user=request.user
        )
        if submitted(
            form, lambda: services.job_save(form.instance, by=request.user, **form.service_arguments())
        ):
            messages.success(request, f"{form.instance} is {'saved' if job else 'submitted'}.")
            return redirect(form.instance)
    form.fields["project"].widget = SuggestInput(partial(recent_projects, request.user), maxlength=100)
    return render(request, "planner/job_form.html", {"form": form, "job": job})


@require_POST
@needs(Role.MEMBER)
def job_preview(request: SignedIn, pk: int | None = None) -> HttpResponse:
    data = request.POST.copy()
    data["name"] = data.get("name") or "Preview"
    form = JobForm(data, instance=_job_to_change(request, pk) if pk is not None else None, user=request.user)
    found: list[Preview] = []
    now = timezone.now()
    submitted(
        form,
        lambda: found.append(
            services.job_preview(form.instance, by=request.user, now=now, **form.service_arguments())
        ),
    )
    return render(request, "planner/preview.html", {"preview": found[0] if found else None, "form": form})


@button(Role.MEMBER)
def job_cancel(request: SignedIn, pk: int) -> str:
    job = _job_to_change(request, pk)
    confirm(request, f"Cancel {job}?", consequences.of_cancelling(job, request.user), button="Cancel the job")
    services.job_cancel(job, by=request.user, now=timezone.now())
    return f"{job} is cancelled."


@button(Role.MEMBER)
def job_report(request: SignedIn, pk: int) -> str:
    job, report = _job_to_change(request, pk), _cleaned(ReportForm(request.POST))
    if report["event"] == run_services.Report.FAILED and not report["retry"]:
        lost = consequences.of_failure(job, request.user)
        confirm(request, f"Report {job} as failed?", lost, button="Report the failure")
    run_services.job_report(job, by=request.user, now=timezone.now(), **report)
    return "The report is saved. A new plan follows."


@button(Role.MEMBER)
def job_undo_declines(request: SignedIn, pk: int) -> str:
    overrides.declines_undo(_job(request, pk), by=request.user, now=timezone.now())
    return "The decline is undone. A new plan follows."


@button(Role.PLANNER)
def job_pin(request: SignedIn, pk: int) -> str:
    pin = {"pool": None, "start": None} if "lift" in request.POST else _cleaned(PinForm(request.POST))
    overrides.job_pin(
        _job(request, pk), pool=pin["pool"], start=pin["start"], by=request.user, now=timezone.now()
    )
    return "The job is pinned." if any(pin.values()) else "The pin is removed."


@button(Role.PLANNER)
def job_approve(request: SignedIn, pk: int) -> str:
    job, amount = _job(request, pk), _cleaned(ApprovalForm(request.POST))["rent"]
    approvals.rent_approve(job, shown=amount, by=request.user, now=timezone.now())
    return f"A rent of {format_money(amount, Installation.load().currency)} for {job} is approved."


@button(Role.PLANNER)
def job_proposal(request: SignedIn, pk: int) -> str:
    accept = "accept" in request.POST
    job, pause = _job(request, pk), _cleaned(ProposalForm(request.POST))["pause"]
    overrides.proposal_answer(
        job, accept=accept, pause=[each.pk for each in pause], by=request.user, now=timezone.now()
    )
    return "The jobs will pause, and their teams are told." if accept else "Nothing is paused."


def _job(request: SignedIn, pk: int) -> Job:
    return get_object_or_404(visible_jobs(request.user), pk=pk)


def _job_to_change(request: SignedIn, pk: int) -> Job:
    """Refuses before a form or a question is shown. The services check again."""
    require_may_change(request.user, job := _job(request, pk))
    return job


def _chain(job: Job, user: User) -> dict[str, QuerySet[Job]]:
    """The links are read first: most jobs have none, and joining whole jobs is slow to plan."""
    links = Job.after.through.objects
    earlier = links.filter(from_job__in=[job.pk, job.group_id or job.pk]).values_list("to_job", flat=True)
    later = links.filter(to_job=job).values_list("from_job", flat=True)
    ids = {"Depends on": list(earlier), "Required by": list(later)}
    return {
        label: visible_jobs(user).filter(pk__in=each)[:MOST_LINKS_SHOWN]
        for label, each in ids.items()
        if each
    }


def _forms(job: Job) -> dict[str, BaseForm]:
    event = "progress" if job.state == JobState.RUNNING else "started"
    report = ReportForm(initial={"event": event, "retry": job.rerunnable, "at": job.closed_at})
    pin = PinForm(initial={"pool": job.pinned_pool_id, "start": job.pinned_start})
    # A large fleet's pools are read once for both lists, and not as whole rows.
    names = ("site__name", "gpu_type__name", "purchase", "product", "instance_gpus")
    rows: Iterable[tuple[Any, ...]] = active_pools().values_list("pk", *names)
    pools = [(pk, pool_name(*parts)) for pk, *parts in rows]
    for field in (cast(ModelChoiceField[Pool], form.fields["pool"]) for form in (report, pin)):
        field.choices = [("", field.empty_label), *pools]
    return {"report_form": report, "pin_form": pin}


def _needs(job: Job) -> dict[str, Any]:
    """With the defaults that the GPU type, the team and the rules fill in."""
    facts = snapshot_of(job, JobRelations.of(job.group or job, {"after": ()}))
    return {
        "min_memory_gb": facts.min_memory_gb,
        "platform": Platform(facts.platform).label if facts.platform else "Any",
        "sites": Site.objects.filter(pk__in=facts.sites or ()),
        "data_sites": Site.objects.filter(pk__in=facts.data_sites),
        "own_only": facts.own_only,
        "regions": facts.regions and sorted(facts.regions),
    }


def _declines(job: Job, holds: list[Hold]) -> list[str]:
    """What declined steps still do to the job, or to those of its group."""
    now = timezone.now()
    jobs = list(overrides.with_declines(job, now)) if job.is_open else []
    pools = Pool.objects.filter(pk__in={pk for each in jobs for pk in each.declined_pools})
    effects = [f"{pool} is not used." for pool in pools]
    refused = {pk for hold in holds for pk in hold.job_ids}
    ends = [each.held_until for each in jobs if each.held_until and each.pk not in refused]
    if held := [end for end in ends if end > now]:
        effects.append(f"The start is put off until {local_moment(max(held), now)}.")
    if any(each.declined_pauses for each in jobs):
        effects.append("No pauses of other jobs are proposed.")
    return effects


def _copied(request: SignedIn) -> dict[str, Any]:
    source = request.GET.get("like", "")
    if not (source.isdecimal() and len(source) < 18):
        return {}
    job = _job(request, int(source))
    # A block of inference cannot be submitted by itself.
    values = model_to_dict(job.group if job.group and job.group.is_profile else job, exclude=["id"])
    values["scheduler_id"] = ""
    if job.group:  # It holds its members' sites, and what a sweep comes after.
        inherited = ["sites", "data_sites"] if job.group.cron else ["sites", "data_sites", "after"]
        values |= model_to_dict(job.group, fields=inherited)
    if (
        request.method == "GET"
        and "right-sized" in request.GET
        and (advice := advice_on(job, timezone.now()))
    ):
        values |= advice.changes
        if advice.job.deadline and advice.job.deadline < timezone.now():  # As much time as it had then.
            values["deadline"] = timezone.now() + (advice.job.deadline - advice.job.submitted_at)
        messages.info(request, f"Right-sized. {' '.join(advice.findings)}")
    return values | {
        name: None
        for name in ("deadline", "not_before", "repeats_until")
        if values[name] and values[name] < timezone.now()
    }


def _cleaned(form: BaseForm) -> dict[str, Any]:
    if not form.is_valid():
        raise ValidationError(
            [f"{form[name].label}: {error}" for name in form.errors for error in form.errors[name]]
        )
    return form.cleaned_data
