"""The list of disputes, each one's page, and their export."""

from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal

from django.contrib import messages
from django.db.models import QuerySet
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone

from billing.dispute_forms import DisputeFilter, DisputeForm
from billing.models import Dispute, Invoice
from billing.selectors.disputes import DISPUTE_COLUMNS, all_disputes, dispute_rows, disputes_on, machine_of
from billing.services.disputes import dispute_change
from billing.tables import DisputeTable
from core.exports import RESPONSES
from core.models import Role
from core.money import ZERO
from core.web.access import SignedIn, needs, require
from core.web.pages import list_page, posted, searched, submitted

SEARCH = ["label", "comment", "provider__name"]


@needs(Role.PLANNER)
def dispute_list(request: SignedIn) -> HttpResponse:
    rows = _filtered(request)
    sums = defaultdict[str, list[Decimal]](lambda: [ZERO] * 3)
    for dispute in searched(rows, request, SEARCH):
        for column, amount in enumerate((dispute.amount, dispute.outstanding, dispute.recovered)):
            sums[dispute.currency][column] += amount
    return list_page(
        request,
        rows,
        DisputeTable,
        search=SEARCH,
        template="billing/disputes.html",
        filter=DisputeFilter(request.GET),
        title="Disputes",
        about="What is claimed from providers, and what came back. Open one from a machine on an invoice.",
        sums=sorted(sums.items()),
    )


@needs(Role.PLANNER)
def dispute_page(request: SignedIn, pk: int) -> HttpResponse:
    if request.method == "POST":
        require(request.user, Role.ADMIN)
    dispute = get_object_or_404(all_disputes(), pk=pk)
    form = DisputeForm(posted(request), dispute)
    if submitted(
        form, lambda: dispute_change(dispute, by=request.user, now=timezone.now(), **form.service_arguments())
    ):
        messages.success(request, f"The dispute is {dispute.state}.")
        return redirect(dispute)
    return render(
        request, "billing/dispute.html", {"dispute": dispute, "machine": machine_of(dispute), "form": form}
    )


@needs(Role.PLANNER)
def list_file(request: SignedIn, extension: str) -> HttpResponse:
    return _file("disputes", extension, searched(_filtered(request), request, SEARCH))


@needs(Role.PLANNER)
def invoice_file(request: SignedIn, pk: int, extension: str) -> HttpResponse:
    """What is still claimed of one invoice, for its provider."""
    invoice = get_object_or_404(Invoice, pk=pk)
    claims = [each for each in disputes_on(invoice).order_by("label") if each.outstanding]
    return _file(f"disputes-{invoice.provider.slug}-{invoice.month:%Y-%m}", extension, claims)


def _filtered(request: SignedIn) -> QuerySet[Dispute]:
    return all_disputes().filter(**DisputeFilter(request.GET).valid_values())


def _file(name: str, extension: str, disputes: Iterable[Dispute]) -> HttpResponse:
    if extension not in RESPONSES:
        raise Http404
    return RESPONSES[extension](f"{name}.{extension}", DISPUTE_COLUMNS, dispute_rows(disputes))
