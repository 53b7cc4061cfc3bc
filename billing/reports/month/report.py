from dataclasses import replace
from datetime import date
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.urls import reverse

from billing.reports.base import MonthField, ReportForm, ReportResult
from billing.reports.forecast import outlook_section
from billing.reports.month.base import MonthFacts
from billing.reports.month.disputes import disputes_part
from billing.reports.month.jobs import JOB_PARTS, job_rows, jobs_part
from billing.reports.month.spend import CHARGE_PARTS, spend_details, spend_part
from billing.reports.month.unallocated import not_spend_note, unallocated_note
from billing.reports.month.use import IDLE_PARTS, use_part
from billing.selectors.chargeback import MONTH
from billing.selectors.closing import chargeback_gaps
from billing.selectors.forecast import forecasts
from billing.selectors.outlook import MONTHS_AHEAD, outlook
from billing.selectors.payers import PayerFilter
from core.models import Installation
from core.report_sections import Section
from core.text import listing

ROWS = ("charges", "budgets", "pools", "idle", "jobs", "claims", "unallocated")
PARTS = {"charges": CHARGE_PARTS, "idle": IDLE_PARTS, "jobs": JOB_PARTS}
# The page has two columns, and the wider tables go to the left.
ORDER = (
    *("spend", "months", "teams", "projects", "waiting", "rates"),
    *("outlook", "idleness", "disputes", "commitments"),
)


class MonthReport(ReportForm):
    title = "The month on one page"
    about = "What the GPUs cost, how well they were used, and what comes next."
    template = "billing/month.html"
    month = MonthField()
    rows = forms.ChoiceField(
        choices=[(name, name) for name in ROWS],
        required=False,
        label="Only the rows behind a figure",
        error_messages={"invalid_choice": f"Choose {listing(list(ROWS), 'or')}."},
    )
    part = forms.CharField(required=False, label="Only a part of those rows")

    def defaults(self) -> dict[str, Any]:
        return {"month": f"{self.today - MONTH:%Y-%m}"}

    @property
    def period(self) -> str:
        return f"{self.cleaned_data['month']:%Y-%m}"

    def clean_month(self) -> date:
        month: date = self.cleaned_data["month"]
        if month > self.today:
            raise ValidationError(f"{month:%B %Y} has not begun.")
        return month

    def clean_part(self) -> str:
        part: str = self.cleaned_data["part"]
        known = list(PARTS.get(self.cleaned_data.get("rows", ""), ()))
        if part and not known:
            raise ValidationError(f"Only the rows {listing(list(PARTS))} have parts.")
        if part and part not in known:
            raise ValidationError(f"Choose {listing(known, 'or')}.")
        return part

    def compute(self) -> ReportResult:
        month, only = self.cleaned_data["month"], self.cleaned_data["rows"]
        facts = MonthFacts(month, self.user, self.now, self.cleaned_data["part"])
        result = ReportResult([], notes=self._notes(facts), is_closed=bool(facts.chargeback.closed))
        if only == "jobs":  # There may be tens of thousands, so they are listed only when asked for.
            return replace(result, sections=[job_rows(facts)])
        if only:
            details = [*spend_details(facts), *use_part(facts).details, *disputes_part(facts).details]
            return replace(result, sections=[section for section in details if section.name == only])
        parts = [spend_part(facts), use_part(facts), disputes_part(facts), jobs := jobs_part(facts)]
        sections = [*(section for part in parts for section in part.sections), *self._outlook(month)]
        result.sections = sorted(sections, key=lambda section: ORDER.index(section.name))
        result.figures = [figure for part in parts for figure in part.figures]
        result.details = [section for part in parts for section in part.details]
        result.is_empty = not (facts.has_costs or jobs.sections[0].rows)
        if self.user.is_admin and not result.is_closed and self.today >= month + MONTH:
            result.month_to_close = month
        return result

    def _outlook(self, month: date) -> list[Section]:
        """It is made from today's facts, so only this month and the last have one."""
        if month + 2 * MONTH <= self.today:
            return []
        months = outlook(self.user, *forecasts(self.user, self.now), self.now)
        section = outlook_section(
            [each for each in months if each.month > month][:MONTHS_AHEAD], self.currency
        )
        return [replace(section, url=f"{reverse('report-forecast')}#outlook")]

    def _notes(self, facts: MonthFacts) -> list[str]:
        month, notes = facts.month, []
        if Installation.load().is_demo:
            notes.append("This is the demo: all figures are invented.")
        if closed := facts.chargeback.closed:
            day = closed.closed_at.astimezone(self.zone)
            notes.append(
                f"{closed} was closed on {day.day} {day:%B %Y}, and its money is final. "
                "What is invoiced or confirmed later is a correction in the next open month."
            )
        elif self.today < month + MONTH:
            notes.append(f"{month:%B %Y} has not ended. These are its figures so far.")
        else:
            notes.append(f"{month:%B %Y} is not closed, so its figures may change.")
        if not facts.is_recorded:
            notes.append(
                "It was closed with its chargeback alone: without budgets, idleness, commitments or disputes."
            )
        if not self.user.sees_all_teams:
            notes.append("Only for your teams.")
        waiting = {line.provider for line in facts.spend.lines if line.provider and line.estimated}
        if waiting and not closed:
            notes.append(f"Not invoiced in full yet: {listing(sorted(waiting))}.")
        gaps = replace(facts.chargeback, assumed={})  # The page has a column for those.
        notes += [*unallocated_note(facts), *not_spend_note(facts)]
        return notes + chargeback_gaps(gaps, PayerFilter(self.user), with_teamless=False)
