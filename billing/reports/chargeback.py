from collections import defaultdict
from decimal import Decimal
from typing import Any

from django import forms

from billing.reports.base import ReportForm, ReportResult
from billing.selectors.chargeback import MONTH, Chargeback, chargeback_of
from billing.states import Remainder
from core.charts import Chart, stacked_bars
from core.dates import local_moment
from core.models import Team, User
from core.money import format_money, total
from core.report_sections import Column, Section
from core.text import count
from core.web.forms import DayField
from fleet.models import Provider

COLUMNS = [
    Column("payer", "Cost allocation"),
    Column("source", "For"),
    Column("for_month", "Month", "month"),
    Column("entry", "Entry"),
    Column("amount", "Amount", "money"),
]


class MonthInput(forms.DateInput):
    input_type = "month"


class ChargebackReport(ReportForm):
    title = "Chargeback"
    about = "Who pays for a month: its invoices, and own GPUs at their internal rates."
    month = DayField(
        input_formats=["%Y-%m"], widget=MonthInput, error_messages={"invalid": "Write it as 2026-03."}
    )

    def defaults(self) -> dict[str, Any]:
        return {"month": f"{self.today - MONTH:%Y-%m}"}

    def compute(self) -> ReportResult:
        month = self.cleaned_data["month"]
        chargeback = chargeback_of(month, self.now)
        all_rows = _rows(chargeback, self.user)
        currencies = sorted({row["currency"] for row in all_rows}) or [self.currency]
        about = "For each provider, the teams and the unallocated rest add up to its invoices."
        about = about if self.user.is_planner else ""
        result = ReportResult([], notes=_notes(chargeback, self.user, self.currency))
        for currency in currencies:
            rows = [row for row in all_rows if row["currency"] == currency]
            title = f"{month:%B %Y}, in {currency}" if len(currencies) > 1 else f"{month:%B %Y}"
            chart = _chart(rows, currency)
            result.sections.append(
                Section(currency.lower(), title, about, COLUMNS, rows, currency, chart, _totals(rows))
            )
        if self.user.is_admin and not chargeback.closed and self.today >= month + MONTH:
            result.month_to_close = month
        return result


def _rows(chargeback: Chargeback, user: User) -> list[dict[str, Any]]:
    teams, providers = (dict(model.objects.values_list("pk", "name")) for model in (Team, Provider))
    rows = [
        {
            "payer": teams[key.team_id] if key.team_id else f"Unallocated: {Remainder(key.remainder).label}",
            "source": providers[key.provider_id] if key.provider_id else "Own GPUs",
            "for_month": key.for_month,
            "entry": "Charge" if key.for_month == chargeback.month else "Correction",
            "amount": amount,
            "currency": key.currency,
            "is_team": bool(key.team_id),
        }
        for key, amount in chargeback.rows.items()
        if user.is_planner or key.team_id in user.team_ids
    ]
    return sorted(rows, key=lambda row: (not row["is_team"], row["payer"], row["source"], row["for_month"]))


def _totals(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    sums = defaultdict[tuple[str, str], Decimal](Decimal)
    for row in rows:
        sums[row["source"], row["entry"]] += row["amount"]
    totals = [
        {"payer": "Total", "source": source, "entry": f"{entry}s", "amount": amount}
        for (source, entry), amount in sorted(sums.items())
    ]
    if len(sums) > 1:
        totals.append({"payer": "Total", "source": "All", "amount": total(sums.values())})
    return totals


def _chart(rows: list[dict[str, Any]], currency: str) -> Chart:
    payers = {payer: index for index, payer in enumerate(dict.fromkeys(row["payer"] for row in rows))}
    series = defaultdict[str, list[Decimal]](lambda: [Decimal()] * len(payers))
    for row in rows:
        series[row["source"]][payers[row["payer"]]] += row["amount"]
    return stacked_bars(list(payers), series, currency)


def _notes(chargeback: Chargeback, user: User, currency: str) -> list[str]:
    if closed := chargeback.closed:
        return [
            f"{closed} was closed on {local_moment(closed.closed_at)}. "
            "What changes later is a correction in the next open month."
        ]
    notes = []
    if assumed := total(amount for team_id, amount in chargeback.assumed.items() if user.sees_team(team_id)):
        notes.append(
            f"Assumed runs on own GPUs, worth {format_money(assumed, currency, 2)}, "
            "are not charged until they are confirmed."
        )
    if chargeback.unpriced_hours and user.is_planner:
        notes.append(
            f"{count(chargeback.unpriced_hours, 'hour')} on own GPUs are not charged, "
            "because they have no internal rate."
        )
    if chargeback.unmatched_invoices:
        notes.append(f"Left out until matched: {count(chargeback.unmatched_invoices, 'invoice')}.")
    return notes
