"""The machines on an invoice: the review list, each one's lines, and what admins decide."""

from functools import partial
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.db.models import FloatField, QuerySet
from django.db.models.functions import Cast
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils import timezone

from billing.forms import AssignmentForm, DecisionForm, MachineFilter
from billing.models import Reconciliation, Subject
from billing.selectors.disputes import disputes_on
from billing.selectors.invoices import decision_on, machines_of, named_payers
from billing.selectors.lines import ItemLines
from billing.selectors.runs import bill_of
from billing.services import decisions
from billing.states import Part, Status
from billing.tables import MachineTable
from billing.views.invoices import invoice_context, matched
from core.models import Role
from core.slots import to_datetime
from core.text import count
from core.web.access import SignedIn, button, needs, require
from core.web.pages import PAGE_SIZE, list_page, posted, searched, submitted
from fleet.models import GpuType
from planner.runs.estimates import own_total
from planner.runs.selectors import visible_runs

SEARCH = ["label", "about"]
DONE: dict[str, str] = {Status.ACCEPTED: "accepted", Status.DISPUTED: "disputed", Status.REVIEW: "reopened"}


@needs(Role.PLANNER)
def machine_list(request: SignedIn, pk: int) -> HttpResponse:
    context = invoice_context(request, pk)
    return list_page(
        request,
        _filtered(request, matched(context)).order_by(Cast("flagged", FloatField()).desc(), "label"),
        MachineTable,
        search=SEARCH,
        template="billing/machines.html",
        hide=() if context["may_decide"] else ("pick",),
        filter=MachineFilter(request.GET),
        title="Machines",
        **context,
    )


@button(Role.ADMIN)
def decide(request: SignedIn, pk: int) -> str:
    """Decide on the selected machines, or with `all`, on all that the list's filter and search match."""
    machines = searched(_filtered(request, matched(invoice_context(request, pk))), request, SEARCH)
    if not (form := DecisionForm(request.POST)).is_valid():
        raise ValidationError([str(error) for errors in form.errors.values() for error in errors])
    if "all" not in request.POST:
        machines = machines.filter(key__in=request.POST.getlist("key"))
    if not (subjects := list(machines)):
        raise ValidationError("Select some machines first.")
    decisions.decide(subjects, by=request.user, now=timezone.now(), **form.cleaned_data)
    done = f"{count(len(subjects), 'machine')} {DONE[form.cleaned_data['status']]}."
    return done if form.cleaned_data["status"] == Status.DISPUTED else done + _still_disputed(subjects)


@needs(Role.PLANNER)
def subject_page(request: SignedIn, pk: int, key: str) -> HttpResponse:
    if request.method == "POST":
        require(request.user, Role.ADMIN)
    context = invoice_context(request, pk)
    result = matched(context)
    subject = get_object_or_404(result.subjects.exclude(kind=Subject.Kind.RUN), key=key)
    if subject.kind == Subject.Kind.MACHINE:
        form = AssignmentForm(posted(request), subject)
        save = partial(decisions.decide, [subject], by=request.user, now=timezone.now())
        if submitted(form, lambda: save(**form.service_arguments())):
            messages.success(request, f"Saved.{_still_disputed([subject])}")
            return redirect(request.path)
        matches = result.matches.filter(subject_key=key).select_related("run__job", "run__team")
        context |= {
            "form": form,
            "decision": decision_on(subject),
            "payers": named_payers(subject.details["payers"]),
            "matches": matches.order_by("run__starts_at"),
            "rental_url": _rental_url(subject),
        }
    entries = result.entries.filter(subject_key=key).order_by("-size")
    lines: Any = ItemLines(subject.details["items"])
    context |= {
        "subject": subject,
        "entries": [(Part(entry.part), entry.amount) for entry in entries],
        "page": Paginator(lines, PAGE_SIZE).get_page(request.GET.get("page")),
    }
    return render(request, "billing/subject.html", context)


@button(Role.ADMIN)
def make_quote(request: SignedIn, pk: int, key: str) -> str:
    subject = get_object_or_404(machines_of(matched(invoice_context(request, pk))), key=key)
    quote = decisions.quote_from(subject, by=request.user, now=timezone.now())
    return f"The quote for {quote} is made. Later invoices are checked against it."


def run_page(request: SignedIn, pk: int) -> HttpResponse:
    run = get_object_or_404(visible_runs(request.user), pk=pk)
    bill = bill_of(run, timezone.now())
    sides = {"As planned": bill.estimate.planned, "As run": bill.estimate.actual} if bill.estimate else {}
    estimates = [(title, charges, own_total(charges)) for title, charges in sides.items()]
    return render(request, "billing/run.html", {"run": run, "bill": bill, "estimates": estimates})


def _still_disputed(subjects: list[Subject]) -> str:
    keys = {subject.key for subject in subjects}
    disputes = disputes_on(subjects[0].reconciliation.invoice)
    pending = sum(each.is_pending and each.subject_key in keys for each in disputes)
    return f" Still held back until settled or withdrawn: {count(pending, 'dispute')}." if pending else ""


def _filtered(request: SignedIn, result: Reconciliation) -> QuerySet[Subject]:
    values = MachineFilter(request.GET).valid_values()
    if flag := values.pop("flag", None):
        values["flags__contains"] = f",{flag},"
    return machines_of(result).filter(**values)


def _rental_url(subject: Subject) -> str:
    """The page of the machine's rental, or the form for a new one, filled in from the invoice."""
    details = subject.details
    if details["rental"]:
        return reverse("rental-edit", args=[details["rental"]])
    if not details["has_id"]:
        return ""
    values = {
        "provider": subject.reconciliation.invoice.provider_id,
        "resource_id": subject.label,
        "gpu_type": GpuType.objects.filter(name=details["gpu_type"]).values_list("pk", flat=True).first(),
        "num_gpus": details["gpus"],
    }
    if details["start"]:
        values["started_at"] = f"{timezone.localtime(to_datetime(details['start'])):%Y-%m-%dT%H:%M}"
    return f"{reverse('rental-add')}?{urlencode({name: value for name, value in values.items() if value})}"
