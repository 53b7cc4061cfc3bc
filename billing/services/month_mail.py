"""Mailing a closed month's page, with its workbook."""

from datetime import date, datetime

from django.conf import settings
from django.db import transaction
from django.urls import reverse

from billing.models import ClosedMonth, MonthMail
from billing.reports.base import ReportResult
from billing.reports.month.report import MonthReport
from core.errors import Conflict
from core.exports import sections_xlsx
from core.models import Delivery, Installation, Role, User
from core.report_sections import Section
from core.services import audit

TABLES_IN_TEXT = ("spend", "outlook")


def can_mail() -> bool:
    return settings.SENDS_EMAIL and any(MonthMail.objects.values_list("recipients", flat=True))


def mail_recipients(month: date) -> list[str]:
    """Raises Conflict if the month cannot be mailed."""
    if not ClosedMonth.objects.filter(month=month).exists():
        raise Conflict(f"{month:%B %Y} is not closed, so its figures may still change.", code="not_closed")
    if not settings.SENDS_EMAIL:
        if Installation.load().is_demo:
            raise Conflict("The demo sends no e-mail.", code="no_email")
        raise Conflict("This installation sends no e-mail. Set EMAIL_URL.", code="no_email")
    if not (recipients := list(MonthMail.load().recipients)):
        raise Conflict(
            "There are no recipients. Add them under Reports → Monthly e-mail.", code="no_recipients"
        )
    return recipients


@transaction.atomic
def month_mail(month: date, *, by: User | None, now: datetime) -> list[str]:
    """Queue a message for each recipient, and return their addresses. It shows what a viewer sees."""
    recipients, closed = mail_recipients(month), ClosedMonth.objects.get(month=month)
    report = MonthReport({"month": f"{month:%Y-%m}"}, User(role=Role.VIEWER), now)
    report.full_clean()
    result = report.compute()
    name = f"month-{report.period}.xlsx"
    message = {
        "title": f"GPU costs and use in {closed}",
        "body": _text(result, f"{settings.BASE_URL}{reverse('report-month')}?month={report.period}"),
        "attachment_name": name,
        "attachment": sections_xlsx(name, result.sheets()).content,
    }
    Delivery.objects.bulk_create(Delivery(email=address, due_at=now, **message) for address in recipients)
    audit.log(closed, "mailed", by=by, after={"recipients": recipients})
    return recipients


def _text(result: ReportResult, url: str) -> str:
    blocks = [
        "\n".join(f"{figure.label}: {figure.value} ({figure.hint})" for figure in result.figures),
        *(_table(section) for section in result.sections if section.name in TABLES_IN_TEXT),
        "\n".join(result.notes),
        f"The attached workbook has all tables. The page is at {url}",
    ]
    return "\n\n".join(blocks)


def _table(section: Section) -> str:
    """A sentence for each row, since mail programs do not keep columns aligned."""
    lines = [f"{section.title}. {section.about}"]
    for _, ((_, first), *cells) in (*section.shown_rows(), *section.shown_totals()):
        values = ", ".join(f"{column.label} {text}" for column, text in cells if text not in ("", "–"))
        lines.append(f"- {first}: {values}")
    return "\n".join(lines)
