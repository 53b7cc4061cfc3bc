"""The base classes of reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from functools import cached_property
from typing import Any, cast

from dateutil.relativedelta import relativedelta
from django import forms

from billing.selectors.payers import PayerFilter
from core.models import Installation, Team, User
from core.report_sections import Column, Figure, Section
from core.slots import day_of, instant
from core.web.forms import DayField
from planner.jobs.filters import suggest_people

LONGEST_DAYS = 2 * 366
SUMMARY_COLUMNS = [Column("label", "What"), Column("value", "Value"), Column("hint", "Explanation")]


@dataclass
class ReportResult:
    sections: list[Section]
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    details: list[Section] = field(default_factory=list)  # In the files and the API, but not on the page.
    month_to_close: date | None = None
    is_closed: bool = False
    is_empty: bool = False

    @property
    def tables(self) -> list[Section]:
        return [*self.sections, *self.details]

    def sheets(self) -> list[Section]:
        """Its tables, after one with its figures and notes."""
        rows = [*map(vars, self.figures), *({"label": "Note", "hint": note} for note in self.notes)]
        rows += [{"label": each.title, "hint": each.about} for each in self.tables if each.about]
        return [Section("summary", "Summary", "", SUMMARY_COLUMNS, rows, ""), *self.tables]


class MonthInput(forms.DateInput):
    input_type = "month"


class MonthField(DayField):
    widget = MonthInput()
    input_formats = ["%Y-%m"]
    default_error_messages = {"invalid": "Write it as 2026-03."}


class ReportForm(forms.Form):
    """A report, whose fields are its options. What the query leaves out takes its default."""

    title: str
    about: str
    template = "billing/report.html"

    def __init__(self, query: Mapping[str, Any], user: User, now: datetime) -> None:
        installation = Installation.load()
        self.user = user
        self.now = now
        self.zone = installation.zone
        self.currency = installation.currency
        self.today = day_of(instant(now), self.zone)
        super().__init__(
            self.defaults() | {name: query[name] for name in self.base_fields if query.get(name)}
        )

    def defaults(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def period(self) -> str:
        """For the names of its files. Ask only if the form is valid."""
        return f"{self.today:%Y-%m}"

    def compute(self) -> ReportResult:
        """Call it only if the form is valid."""
        raise NotImplementedError


class PeriodReport(ReportForm):
    first = DayField(label="From")
    last = DayField(label="To")

    def defaults(self) -> dict[str, Any]:
        return {"first": self.today.replace(day=1) - relativedelta(months=1), "last": self.today}

    @property
    def period(self) -> str:
        return f"{self.cleaned_data['first']}-to-{self.cleaned_data['last']}"

    def clean(self) -> None:
        first, last = self.cleaned_data.get("first"), self.cleaned_data.get("last")
        if first and last and not 0 <= (last - first).days < LONGEST_DAYS:
            self.add_error("last", "It must lie from the first day to two years after it.")


class PayerReport(ReportForm):
    """A report that can be narrowed to a team, an owner and a project."""

    team = forms.ModelChoiceField(
        Team.objects.none(), required=False, to_field_name="slug", empty_label="All teams", label="Team"
    )
    owner = forms.CharField(required=False, max_length=150, label="Owner")
    project = forms.CharField(required=False, max_length=100, label="Project")

    def __init__(self, query: Mapping[str, Any], user: User, now: datetime) -> None:
        super().__init__(query, user, now)
        cast("forms.ModelChoiceField[Team]", self.fields["team"]).queryset = user.visible_teams()
        suggest_people(self, user)
        self.order_fields([name for name in self.fields if name not in PayerReport.base_fields])

    @cached_property
    def payers(self) -> PayerFilter:
        team, owner, project = (self.cleaned_data[name] for name in ("team", "owner", "project"))
        return PayerFilter(self.user, team and team.pk, owner, project)
