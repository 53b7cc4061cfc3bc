"""The list of invoices, and each one's reconciliation."""

from decimal import Decimal
from typing import Any

from django.contrib import messages
from django.core.paginator import Paginator
from django.db.models import Exists, FloatField, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Cast
from django.http import FileResponse, Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone

from billing.charts import waterfall_chart
from billing.forms import MOST_LINES, InvoiceFilter, InvoiceForm, LineForms, sheet_rows
from billing.models import ClosedMonth, Invoice, Reconciliation, Source
from billing.models.invoices import stored_file
from billing.selectors import invoices as selectors
from billing.selectors.chargeback import closing_times
from billing.selectors.disputes import disputes_on
from billing.services import decisions, invoices
from billing.states import Basis, Flag, Part, Status
from billing.tables import InvoiceTable
from core.models import Installation, Role
from core.money import format_money, total
from core.text import count
from core.web.access import SignedIn, button, needs
from core.web.confirmation import confirm
from core.web.pages import PAGE_SIZE, list_page, posted, submitted

MOST_TO_REVIEW_SHOWN = 8
MEANINGS: dict[str, str] = {
    "estimate": "The runs at their frozen quotes, for the times that were planned.",
    Part.HOURS: "Runs took more or less time than planned.",
    Part.IDLE: "Machines were billed before, between or after their runs.",
    Part.RATE: "The runs' hours were billed at another price than quoted.",
    Part.STORAGE: "Disks and volumes, less what was estimated for them.",
    Part.TRANSFER: "Data transfer, less what was estimated for it.",
    Part.COMMITMENTS: "Fees for commitments, less the hours that they covered.",
    Part.CURRENCY: "The exchange rate has moved since the runs began.",
    Part.TAX_AND_CREDITS: "Tax, credits, refunds and corrections.",
    Part.NEVER_RUN: "GPU time that no run accounts for.",
    Part.UNBILLED: "Runs that are not on this invoice, or were estimated on another.",
    Part.OTHER: "Charges in scope that are none of these.",
    Part.OUTSIDE: "Lines that are not about GPUs, or that an invoice rule leaves out.",
}


def _invoices() -> QuerySet[Invoice]:
    """One `is_late` if it came after its month was closed, and so is charged back in a later one."""
    is_charged = Q(state=Invoice.State.CURRENT, is_frozen=False, basis=Basis.BILLED)
    is_closed = Exists(ClosedMonth.objects.filter(month=OuterRef("month")))
    return Invoice.objects.select_related("provider").annotate(is_late=is_charged & Q(is_closed))


def invoice_context(request: SignedIn, pk: int) -> dict[str, Any]:
    """What each page of an invoice has."""
    invoice = get_object_or_404(_invoices(), pk=pk)
    is_open = invoice.is_current and not invoice.is_frozen
    return {
        "invoice": invoice,
        "result": selectors.result_of(invoice),
        "is_waiting": is_open and invoice.stale_marks > 0 and not invoice.error,
        "may_decide": is_open and request.user.is_admin,
    }


def matched(context: dict[str, Any]) -> Reconciliation:
    result: Reconciliation | None = context["result"]
    if result is None:
        raise Http404
    return result


@needs(Role.PLANNER)
def invoice_list(request: SignedIn) -> HttpResponse:
    state = InvoiceFilter(request.GET).valid_values().get("state", Invoice.State.CURRENT)
    result = Reconciliation.objects.filter(invoice=OuterRef("pk"), is_current=True)
    rows = _invoices().annotate(to_review=Subquery(result.values("to_review")))
    return list_page(
        request,
        rows if state == "all" else rows.filter(state=state),
        InvoiceTable,
        search=["provider__name", "account", "number", "currency"],
        template="billing/invoices.html",
        filter=InvoiceFilter(request.GET),
        title="Invoices",
        about="Each invoice is compared with what was planned and run, and allocated to teams.",
        has_any=Invoice.objects.exists(),
        closed_at=closing_times(),
    )


@needs(Role.PLANNER)
def invoice_page(request: SignedIn, pk: int) -> HttpResponse:
    context = invoice_context(request, pk)
    invoice, result = context["invoice"], context["result"]
    context |= {
        "sources": Source.objects.filter(batches__invoice=invoice).select_related("user").order_by("pk"),
        "versions": Invoice.objects.filter(series=invoice.series, basis=invoice.basis).order_by("-version"),
    }
    if result:
        machines = selectors.machines_of(result)
        listed = set(result.entries.values_list("part", flat=True).distinct())
        steps = selectors.waterfall(result)
        steps = [step for step in steps if step.is_total or step.amount or step.own or step.key in listed]
        flags = [(flag, *result.flags[flag]) for flag in Flag if flag in result.flags]
        by_size = machines.order_by(Cast("flagged", FloatField()).desc(), Cast("amount", FloatField()).desc())
        context |= {
            "steps": [(step, MEANINGS.get(step.key, "")) for step in steps],
            "estimate": steps[0].amount,
            "is_converted": bool(result.exchange_rate) and invoice.currency != Installation.load().currency,
            "chart": waterfall_chart(steps, invoice.currency),
            "flags": flags,
            "flagged": total(Decimal(amount) for _, _, amount in flags),
            "to_review": by_size.filter(status=Status.REVIEW)[:MOST_TO_REVIEW_SHOWN],
            "num_machines": machines.count(),
            "num_disputed": machines.filter(status=Status.DISPUTED).count(),
            "payers": selectors.named_payers(result.chargeback),
        }
    return render(request, "billing/invoice.html", context)


@needs(Role.PLANNER)
def part_page(request: SignedIn, pk: int, part: str) -> HttpResponse:
    context = invoice_context(request, pk)
    result = matched(context)
    step = next((step for step in selectors.waterfall(result)[:-1] if step.key == part), None)
    if step is None:
        raise Http404
    if step.is_total:
        runs = result.subjects.filter(kind="run").alias(size=Cast("amount", FloatField())).exclude(size=0)
        rows: Any = runs.order_by("-size", "pk").values_list("key", "amount")
    else:
        rows = result.entries.filter(part=part).order_by("-size", "pk").values_list("subject_key", "amount")
    page = Paginator(rows, PAGE_SIZE).get_page(request.GET.get("page"))
    subjects = {each.key: each for each in result.subjects.filter(key__in=[key for key, _ in page])}
    is_own = part == Part.CURRENCY
    context |= {
        "step": step,
        "meaning": MEANINGS[part],
        "amount": step.own if is_own else step.amount,
        "unit": Installation.load().currency if is_own else result.invoice.currency,
        "page": page,
        "rows": [(subjects[key], amount) for key, amount in page],
    }
    return render(request, "billing/part.html", context)


@needs(Role.PLANNER)
def original(request: SignedIn, pk: int, source: int | None = None) -> Any:
    """A file as it was uploaded; without `source`, the PDF."""
    invoice = get_object_or_404(Invoice, pk=pk)
    name, digest = invoice.pdf_name, invoice.pdf_digest
    if source is not None:
        file = get_object_or_404(invoice.batches, source=source).source
        name, digest = file.name, file.digest
    if not (path := stored_file(digest)).is_file():
        raise Http404
    return FileResponse(
        path.open("rb"), as_attachment=True, filename=name, content_type="application/octet-stream"
    )


@needs(Role.ADMIN)
def enter_invoice(request: SignedIn) -> HttpResponse:
    data = posted(request)
    made: list[Invoice] = []
    if wants_more := bool(data and "more" in data):
        shown = LineForms(data).total_form_count()
        data = data.copy()
        data["form-TOTAL_FORMS"] = str(min(MOST_LINES, shown + 5))
        for index in range(shown, shown + 5):
            data[f"form-{index}-category"] = "gpu"
    form = InvoiceForm(data, request.FILES or None, initial={"currency": Installation.load().currency})
    lines = LineForms(data)

    def store() -> None:
        rows = sheet_rows(form.cleaned_data, [line for line in lines.cleaned_data if line])
        pdf, earlier = form.cleaned_data["pdf"], form.cleaned_data["earlier"]
        made.append(invoices.invoice_enter(rows, pdf, by=request.user, now=timezone.now(), earlier=earlier))

    if not wants_more and lines.is_valid() and submitted(form, store):
        messages.success(request, f"Saved the invoice of {made[0]}.")
        return redirect(made[0])
    form.show_question()
    context = {"form": form, "lines": lines, "lost_pdf": "pdf" in request.FILES}
    return render(request, "billing/invoice_form.html", context)


@button(Role.ADMIN)
def withdraw(request: SignedIn, pk: int) -> str:
    invoice = get_object_or_404(Invoice, pk=pk)
    if invoice.is_current:
        amount = format_money(invoice.total, invoice.currency, 2)
        lost = [f"Its total of {amount} leaves spend and chargeback. It stays on record."]
        lost.append("Assumed runs that only this invoice confirms count as assumed again.")
        if disputed := sum(bool(each.outstanding) for each in disputes_on(invoice)):
            lost.append(f"Nothing is claimed any more for {count(disputed, 'dispute')}.")
        if invoice.is_frozen:
            lost.append("Its month is closed, so the next open month gets a correction.")
        confirm(request, f"Withdraw the invoice of {invoice}?", lost, button="Withdraw")
    invoices.invoice_withdraw(invoice, by=request.user)
    return f"The invoice of {invoice} is withdrawn."


@button(Role.ADMIN)
def match_again(request: SignedIn, pk: int) -> str:
    decisions.match_again(get_object_or_404(Invoice, pk=pk), now=timezone.now())
    return ""
