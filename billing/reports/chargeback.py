from collections import defaultdict
from decimal import Decimal
from typing import Any

from django import forms

from billing.reports.base import PayerReport, ReportResult
from billing.selectors.chargeback import MONTH, Chargeback, ChargebackKey, chargeback_of
from billing.selectors.payers import NO_OWNER, NO_PROJECT, PayerFilter
from billing.states import Remainder
from core.charts import Chart, stacked_bars
from core.dates import local_moment
from core.models import Team
from core.money import format_money, total
from core.report_sections import Column, Section
from core.text import count
from core.web.forms import DayField
from fleet.models import Provider

GROUPINGS = {"team": "Team", "owner": "Owner", "project": "Project"}
COLUMNS = [
    Column("payer", "Cost allocation"),
    Column("source", "For"),
    Column("for_month", "Month", "month"),
    Column("entry", "Entry"),
    Column("amount", "Amount", "money"),
]


class MonthInput(forms.DateInput):
    input_type = "month"


class ChargebackReport(PayerReport):
    title = "Chargeback"
    about = "Who pays for a month: its invoices, and own GPUs at their internal rates."
    month = DayField(
        input_formats=["%Y-%m"], widget=MonthInput, error_messages={"invalid": "Write it as 2026-03."}
    )
    by = forms.ChoiceField(choices=GROUPINGS.items(), label="Grouped by")

    def defaults(self) -> dict[str, Any]:
        return {"month": f"{self.today - MONTH:%Y-%m}", "by": "team"}

    def compute(self) -> ReportResult:
        month, by = self.cleaned_data["month"], self.cleaned_data["by"]
        chargeback = chargeback_of(month, self.now)
        all_rows = _rows(chargeback, self.payers, by)
        columns = COLUMNS if by == "team" else [COLUMNS[0], Column(by, GROUPINGS[by]), *COLUMNS[1:]]
        currencies = sorted({row["currency"] for row in all_rows}) or [self.currency]
        about = "For each provider, the teams and the unallocated rest add up to its invoices."
        about = about if self.payers.admits_all else ""
        result = ReportResult([], notes=_notes(chargeback, self.payers, self.currency))
        is_itemized = by != "team" or self.payers.owner or self.payers.project
        if is_itemized and chargeback.closed and not chargeback.closed.is_itemized:
            result.notes.append("It was closed by team only, so its charges name no owner or project.")
        for currency in currencies:
            rows = [row for row in all_rows if row["currency"] == currency]
            title = f"{month:%B %Y}, in {currency}" if len(currencies) > 1 else f"{month:%B %Y}"
            chart = _chart(rows, by, currency)
            result.sections.append(
                Section(currency.lower(), title, about, columns, rows, currency, chart, _totals(rows))
            )
        if self.user.is_admin and not chargeback.closed and self.today >= month + MONTH:
            result.month_to_close = month
        return result


def _rows(chargeback: Chargeback, payers: PayerFilter, by: str) -> list[dict[str, Any]]:
    teams, providers = (dict(model.objects.values_list("pk", "name")) for model in (Team, Provider))
    amounts = defaultdict[tuple[ChargebackKey, str], Decimal](Decimal)
    for key, amount in chargeback.rows.items():
        if payers.admits(key.team_id, key.owner_id, key.project):
            amounts[key.of_team, _part(key, payers, by)] += amount
    rows: list[dict[str, Any]] = [
        {
            "payer": teams[key.team_id] if key.team_id else f"Unallocated: {Remainder(key.remainder).label}",
            by: part,
            "source": providers[key.provider_id] if key.provider_id else "Own GPUs",
            "for_month": key.for_month,
            "entry": "Charge" if key.for_month == chargeback.month else "Correction",
            "amount": amount,
            "currency": key.currency,
            "is_team": bool(key.team_id),
        }
        for (key, part), amount in amounts.items()
        if amount
    ]
    return sorted(
        rows, key=lambda row: (not row["is_team"], row["payer"], row[by], row["source"], row["for_month"])
    )


def _part(key: ChargebackKey, payers: PayerFilter, by: str) -> str:
    """The owner or project within the team that pays."""
    if by == "team" or not key.team_id:
        return ""
    return payers.usernames.get(key.owner_id, NO_OWNER) if by == "owner" else key.project or NO_PROJECT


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


def _chart(rows: list[dict[str, Any]], by: str, currency: str) -> Chart:
    names = [row[by] or row["payer"] for row in rows]
    payers = {payer: index for index, payer in enumerate(dict.fromkeys(names))}
    series = defaultdict[str, list[Decimal]](lambda: [Decimal()] * len(payers))
    for name, row in zip(names, rows, strict=True):
        series[row["source"]][payers[name]] += row["amount"]
    return stacked_bars(list(payers), series, currency)


def _notes(chargeback: Chargeback, payers: PayerFilter, currency: str) -> list[str]:
    if closed := chargeback.closed:
        return [
            f"{closed} was closed on {local_moment(closed.closed_at)}. "
            "What changes later is a correction in the next open month."
        ]
    notes = []
    keys = (key for key in chargeback.assumed if payers.admits(key.team_id, key.owner_id, key.project))
    if assumed := total(chargeback.assumed[key] for key in keys):
        notes.append(
            f"Assumed runs on own GPUs, worth {format_money(assumed, currency, 2)}, "
            "are not charged until they are confirmed."
        )
    if chargeback.unpriced_hours and payers.user.sees_all_teams:
        notes.append(
            f"{count(chargeback.unpriced_hours, 'hour')} on own GPUs are not charged, "
            "because they have no internal rate."
        )
    if chargeback.unmatched_invoices:
        notes.append(f"Left out until matched: {count(chargeback.unmatched_invoices, 'invoice')}.")
    return notes
