from collections import defaultdict
from decimal import Decimal
from typing import Any

from django import forms

from billing.charts import spend_chart
from billing.reports.base import PayerReport, PeriodReport, ReportResult
from billing.selectors.spend import DIMENSIONS, spend_between
from billing.states import Basis
from core.charts import Chart
from core.money import cents_adding_up, format_money, total
from core.report_sections import Column, Figure, Section

SIDES = {"planned": "Planned", "run": "Run", "assumed": "Assumed", "invoiced": "Invoiced"}
HINTS = {
    "planned": "What the runs would cost at their planned length",
    "run": "Confirmed by a person or an invoice",
    "assumed": "Runs that nobody has confirmed",
    "invoiced": "Excludes charges that are unrelated to gpuplan",
}
PERIOD_COLUMNS = {
    "day": Column("period", "Day", "day"),
    "week": Column("period", "Week of", "day"),
    "month": Column("period", "Month", "month"),
}
MOST_SERIES = 8


class SpendReport(PeriodReport, PayerReport):
    title = "Spend"
    about = "What was planned, run and invoiced. Own GPUs count at their internal rates, and have no invoice."
    by = forms.ChoiceField(choices=DIMENSIONS.items(), label="Grouped by")
    step = forms.ChoiceField(choices=[("day", "Day"), ("week", "Week"), ("month", "Month")], label="For each")
    basis = forms.ChoiceField(choices=Basis.choices, label="As")

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"by": "purchase", "step": "week", "basis": Basis.BILLED}

    def compute(self) -> ReportResult:
        options = {name: self.cleaned_data[name] for name in ("first", "last", "by", "step", "basis")}
        spend = spend_between(**options, payers=self.payers, now=self.now)
        keys = sorted(key for key, amounts in spend.rows.items() if any(vars(amounts).values()))
        rows: list[dict[str, Any]] = [{"period": period, "group": group} for period, group in keys]
        for side in SIDES:
            cents = cents_adding_up([getattr(spend.rows[key], side) for key in keys])
            for row, amount in zip(rows, cents, strict=True):
                row[side] = amount
        sums = {side: total(row[side] for row in rows) for side in SIDES}
        period = PERIOD_COLUMNS[self.cleaned_data["step"]]
        amounts = (Column(side, label, "money") for side, label in SIDES.items())
        columns = [period, Column("group", DIMENSIONS[self.cleaned_data["by"]]), *amounts]
        about = "Three bars side by side: planned, run (outlined where assumed) and invoiced."
        chart = _chart(rows, period, self.currency)
        totals = [{"group": "Total", **sums}]
        return ReportResult(
            [Section("spend", "Over time", about, columns, rows, self.currency, chart, totals)],
            [Figure(SIDES[side], format_money(sums[side], self.currency), HINTS[side]) for side in SIDES],
            list(spend.notes),
        )


def _chart(rows: list[dict[str, Any]], period: Column, currency: str) -> Chart:
    sizes = defaultdict[str, Decimal](Decimal)
    for row in rows:
        sizes[row["group"]] += sum(abs(row[side]) for side in SIDES)
    named = sorted(sizes, key=lambda group: -sizes[group])
    named = named if len(named) <= MOST_SERIES else named[: MOST_SERIES - 1]
    periods = {each: index for index, each in enumerate(sorted({row["period"] for row in rows}))}
    groups = defaultdict[str, dict[str, list[float]]](lambda: {side: [0.0] * len(periods) for side in SIDES})
    for row in sorted(rows, key=lambda row: -sizes[row["group"]]):
        sides = groups[row["group"] if row["group"] in named else "All others"]
        for side in SIDES:
            sides[side][periods[row["period"]]] += float(row[side])
    return spend_chart([period.shown(each, currency) for each in periods], groups, currency)
