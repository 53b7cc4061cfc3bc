"""The cost overview and the reports."""

from datetime import date
from typing import cast

from django.core.exceptions import ValidationError
from django.http import Http404, HttpResponse
from django.shortcuts import render
from django.utils import timezone

from billing.models import MonthMail
from billing.reports import REPORTS
from billing.reports.base import MonthField
from billing.selectors.chargeback import chargeback_of
from billing.selectors.closing import chargeback_gaps, check_can_close
from billing.selectors.disputes import open_amounts
from billing.selectors.status import invoice_status
from billing.services.month_mail import can_mail, mail_recipients, month_mail
from billing.services.months import month_close
from core.exports import RESPONSES, sections_xlsx
from core.models import Role
from core.money import format_money
from core.text import count
from core.web.access import SignedIn, button, needs
from core.web.confirmation import confirm
from fleet.freshness import price_freshness
from planner.models import TopUp

MOST_INVOICES_SHOWN = 12


def report_page(request: SignedIn, name: str) -> HttpResponse:
    report = REPORTS[name](request.GET, request.user, timezone.now())
    result = report.compute() if report.is_valid() else None
    context = {
        "title": report.title,
        "about": report.about,
        "name": name,
        "filter": report,
        "result": result,
        "this_month": report.today.replace(day=1),
        "mails_month": can_mail,
    }
    return render(request, report.template, context)


def report_file(request: SignedIn, name: str, table: str, extension: str) -> HttpResponse:
    if name not in REPORTS or extension not in RESPONSES:
        raise Http404
    report = REPORTS[name](request.GET, request.user, timezone.now())
    if not report.is_valid():
        return report_page(request, name)
    result = report.compute()
    if (table, extension) == ("workbook", "xlsx"):
        return sections_xlsx(f"{name}-{report.period}.xlsx", result.sheets())
    for section in result.tables:
        if section.name == table:
            header = [*(column.label for column in section.columns), "Currency"]
            rows = (list(row.values()) for row in section.records())
            filename = f"{name}-{report.period}" + ("" if table == name else f"-{table}")
            return RESPONSES[extension](f"{filename}.{extension}", header, rows)
    raise Http404


@button(Role.ADMIN)
def close_month(request: SignedIn) -> str:
    month, now = _posted_month(request), timezone.now()
    check_can_close(month, now)
    still_open = [
        f"{each.label}, {format_money(each.amount, each.currency, 2)}." for each in open_amounts(month)
    ]
    final = "Its figures become final. What is settled later is a correction in the next open month."
    mailed = count(len(MonthMail.load().recipients), "recipient") if can_mail() else ""
    if mailed:
        final += f" The page is sent by e-mail to {mailed}."
    if consequences := [*still_open, *chargeback_gaps(chargeback_of(month, now))]:
        question = f"Close {month:%B %Y}, although this is still open?"
        confirm(request, question, [*consequences, final], button=f"Close {month:%B %Y}")
    closed = month_close(month, by=request.user, now=now)
    return f"{closed} is closed, and on its way to {mailed}." if mailed else f"{closed} is closed."


@button(Role.ADMIN)
def mail_month(request: SignedIn) -> str:
    month = _posted_month(request)
    recipients = mail_recipients(month)
    confirm(request, f"Send {month:%B %Y} to these addresses?", recipients, button="Send")
    month_mail(month, by=request.user, now=timezone.now())
    return f"{month:%B %Y} is on its way to {count(len(recipients), 'recipient')}."


def _posted_month(request: SignedIn) -> date:
    try:
        return cast(date, MonthField().clean(request.POST.get("month")))
    except ValidationError:
        raise ValidationError("Say which month, such as 2026-03.") from None


@needs(Role.PLANNER)
def overview(request: SignedIn) -> HttpResponse:
    """An admin's first page: are the prices current, and are the invoices right?"""
    prices = price_freshness(timezone.now())
    status = invoice_status(timezone.now())
    context = {
        "prices": prices,
        "num_with_problems": sum(bool(row.problems) for row in prices),
        "status": status,
        "invoices": status.invoices[:MOST_INVOICES_SHOWN],
        "num_to_check": sum(each.needs_attention for each in status.invoices),
        "top_ups": TopUp.objects.filter(state=TopUp.State.ASKED).select_related("team", "asked_by"),
    }
    return render(request, "billing/overview.html", context)
