from typing import Any

from django import forms

from billing.reports.base import MonthField, PayerReport, ReportResult
from billing.reports.chargeback_tables import GROUPINGS, ChargebackTables
from billing.selectors.chargeback import MONTH, chargeback_of
from billing.selectors.closing import chargeback_gaps
from billing.selectors.disputes import open_amounts
from core.dates import local_moment
from core.report_sections import Column, Section

OPEN_COLUMNS = [Column("label", "What"), Column("amount", "Amount", "money")]


class ChargebackReport(PayerReport):
    title = "Chargeback"
    about = "Who pays for a month: its invoices, and own GPUs at their internal rates."
    month = MonthField()
    by = forms.ChoiceField(choices=GROUPINGS.items(), label="Grouped by")

    def defaults(self) -> dict[str, Any]:
        return {"month": f"{self.today - MONTH:%Y-%m}", "by": "team"}

    @property
    def period(self) -> str:
        return f"{self.cleaned_data['month']:%Y-%m}"

    def compute(self) -> ReportResult:
        month = self.cleaned_data["month"]
        chargeback = chargeback_of(month, self.now)
        tables = ChargebackTables(chargeback, self.payers, self.cleaned_data["by"], self.currency)
        result = ReportResult([tables.totals()], notes=self._notes(tables))
        if not chargeback.closed and self.user.is_planner and self.payers.admits_all:
            result.sections += self._still_open()
        result.sections += [tables.rates()] if tables.usage else []
        result.sections += tables.entries()
        if self.user.is_admin and not chargeback.closed and self.today >= month + MONTH:
            result.month_to_close = month
        return result

    def _still_open(self) -> list[Section]:
        rows = [vars(each) for each in open_amounts(self.cleaned_data["month"])]
        about = "What is settled after the month is closed becomes a correction in the next open month."
        section = Section("open", "Still open", about, OPEN_COLUMNS, rows, self.currency, is_whole=True)
        return [section] if rows else []

    def _notes(self, tables: ChargebackTables) -> list[str]:
        chargeback, notes = tables.chargeback, []
        if closed := chargeback.closed:
            notes.append(
                f"{closed} was closed on {local_moment(closed.closed_at)}. "
                "What changes later is a correction in the next open month."
            )
            if not closed.is_itemized and (tables.by != "team" or self.payers.owner or self.payers.project):
                notes.append("It was closed by team only, so its charges name no owner or project.")
            if chargeback.usage is None:
                notes.append("It was closed without GPU hours, so it shows none.")
        elif tables.rows:
            notes.append(f"{chargeback.month:%B %Y} is not closed, so its figures may change.")
        chosen = ((name, self.cleaned_data[name]) for name in PayerReport.base_fields)
        if narrowed := [f"{name} {value}" for name, value in chosen if value]:
            notes.append(f"Only for {', '.join(narrowed)}.")
        for for_month, currency in sorted({(key.for_month, key.currency) for key in tables.rows}):
            if (conversion := chargeback.conversions[for_month, currency]) and conversion.note:
                what = "Charges" if for_month == chargeback.month else f"Corrections for {for_month:%B %Y}"
                notes.append(f"{what} in {currency} count as {conversion.note}.")
        return notes + chargeback_gaps(chargeback, self.payers)
