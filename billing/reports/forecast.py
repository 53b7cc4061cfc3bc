from collections.abc import Sequence
from typing import Any

from django import forms

from billing.charts import forecast_chart, trend_chart
from billing.reports.base import ReportForm, ReportResult
from billing.selectors.forecast import HISTORY_DAYS, LEAST_DAYS, Forecast, base_loads, forecasts
from billing.selectors.outlook import MonthOutlook, outlook
from core.report_sections import Column, Section
from core.text import count, sample

AMOUNTS = {
    "certain": "So far",
    "assumed": "Assumed so far",
    "planned": "Still to come",
    "expected": "Month's end",
    "low": "Low",
    "high": "High",
    "budget": "Budget",
}
OUTLOOK = {"own": "Own", "committed": "Committed", "rent": "Rent", "total": "Total", "budget": "Rent budget"}
PRICED = {"own": "On own GPUs", "rented": "Rented on demand"}


def outlook_section(months: Sequence[MonthOutlook], currency: str) -> Section:
    rows = [vars(each) | {"total": each.total} for each in months]
    amounts = (Column(key, label, "money", is_rounded=True) for key, label in OUTLOOK.items())
    about = f"An estimate from today, before tax, if use stays as in the last {HISTORY_DAYS} days."
    if any(each.own is None for each in months):
        about = f"An estimate needs {LEAST_DAYS} days of runs."
    if any(each.committed is None for each in months):
        about += " A commitment has no exchange rate."
    if ending := [f"{name} in {each.month:%B}" for each in months for name in each.ending]:
        about += f" Ending, with no rent counted in their place: {sample(ending[:3], len(ending))}."
    return Section("outlook", "Outlook", about, [Column("month", "Month", "month"), *amounts], rows, currency)


class ForecastReport(ReportForm):
    title = "Forecast"
    about = (
        "Where each team's rent is heading, and what the next months and the inference base load will cost."
    )
    growth = forms.DecimalField(
        min_value=-50, max_value=100, decimal_places=2, label="Inference grows each month by, %"
    )

    def defaults(self) -> dict[str, Any]:
        return {"growth": 5}

    def compute(self) -> ReportResult:
        teams, days = forecasts(self.user, self.now)
        months = outlook_section(outlook(self.user, teams, days, self.now), self.currency)
        return ReportResult([self._rent(teams, days), months, self._base_load()])

    def _rent(self, teams: Sequence[Forecast], days: int) -> Section:
        rows = [vars(each) | {"team": each.team.name, "verdict": each.verdict} for each in teams]
        about = f"Only what is run and planned: a range needs {LEAST_DAYS} days of runs."
        if days >= LEAST_DAYS:
            about = f"Each day to come is drawn from the last {count(days, 'day')}."
            about += " 80 % of the samples end between low and high."
        about += " Still to come is the planned rent and the rest of the runs that have begun."
        amounts = (Column(key, label, "money") for key, label in AMOUNTS.items())
        columns = [Column("team", "Team"), *amounts, Column("verdict", "Outlook")]
        chart = forecast_chart(rows, self.currency)
        return Section("teams", "Rent at the end of this month", about, columns, rows, self.currency, chart)

    def _base_load(self) -> Section:
        rows = [vars(load) for load in base_loads(self.user, self.cleaned_data["growth"] / 100, self.now)]
        about = (
            "What inference needs at its quietest time of day, for a whole month, "
            "at internal rates or the cheapest rent."
        )
        amounts = (Column(key, label, "money") for key, label in PRICED.items())
        columns = [Column("month", "Month", "month"), Column("gpus", "GPUs, as A100", "number"), *amounts]
        series = {label: [row[key] for row in rows] for key, label in PRICED.items()}
        chart = trend_chart([f"{row['month']:%b %Y}" for row in rows], series, self.currency)
        return Section("inference", "The inference base load", about, columns, rows, self.currency, chart)
