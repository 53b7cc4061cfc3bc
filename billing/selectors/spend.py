"""Spend over time: planned, run and invoiced, in the installation's currency."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any

from billing.models import Reconciliation
from billing.selectors.invoices import current_results
from billing.selectors.payers import NO_OWNER, NO_PROJECT, PayerFilter
from billing.selectors.rates import rates_over_time
from billing.selectors.run_costs import own_costs, rented_costs
from billing.states import COMMITTED, Basis
from core.models import Installation, Team
from core.money import ZERO
from core.slots import midnight
from fleet.models import Purchase
from planner.states import Kind

DIMENSIONS = {
    "purchase": "How it is bought",
    "team": "Team",
    "owner": "Owner",
    "project": "Project",
    "kind": "Kind of job",
    "provider": "Provider",
    "gpu_type": "GPU type",
}
UNGROUPED = {
    "purchase": "Tax and other charges",
    "team": "Unallocated",
    "owner": NO_OWNER,
    "project": NO_PROJECT,
    "kind": "Without a job",
    "provider": "Own GPUs",
    "gpu_type": "Not GPUs",
}
CHOICES: dict[str, dict[object, str]] = {
    "purchase": {COMMITTED: "Commitment", **dict(Purchase.choices)},
    "kind": dict(Kind.choices),
}


@dataclass
class Amounts:
    planned: Decimal = ZERO
    run: Decimal = ZERO
    assumed: Decimal = ZERO
    invoiced: Decimal = ZERO


@dataclass
class Spend:
    """By the first day of each step, and the name of each group."""

    rows: defaultdict[tuple[date, str], Amounts] = field(default_factory=lambda: defaultdict(Amounts))
    notes: dict[str, None] = field(default_factory=dict)


def spend_between(
    first: date, last: date, *, by: str, step: str, basis: str, payers: PayerFilter, now: datetime
) -> Spend:
    spend = Spend()
    zone = Installation.load().zone
    start, end = midnight(first, zone), midnight(last, zone, 1)
    is_amortized = basis == Basis.AMORTIZED
    labels: Mapping[Any, str] = CHOICES.get(by, {})
    if by in ("team", "owner"):
        labels = payers.usernames if by == "owner" else dict(Team.objects.values_list("pk", "name"))
    position = ("team", "owner", "project", "kind", "provider", "gpu_type", "purchase").index(by)

    def cell(day: date, *values: object) -> Amounts:
        value = values[position]
        return spend.rows[_step_start(day, step), labels.get(value, str(value)) if value else UNGROUPED[by]]

    for cost in chain(
        own_costs(start, end, zone, rates_over_time(), now),
        rented_costs(start, end, zone, now, is_amortized=is_amortized),
    ):
        if payers.admits(cost.team_id, cost.owner_id, cost.project):
            amounts = cell(*cost[:8])
            amounts.planned += cost.planned
            if cost.is_certain:
                amounts.run += cost.run
            else:
                amounts.assumed += cost.run
            if cost.unpriced_hours:
                spend.notes["Own GPUs of a type without an internal rate count as free."] = None
    for result in _results(first, last, is_amortized):
        invoice = result.invoice
        if result.exchange_rate is None:
            note = f"The invoice of {invoice} is left out: there is no exchange rate for {invoice.currency}."
            spend.notes[note] = None
            continue
        for text, team_id, owner_id, project, kind, gpu_type, purchase, *amounts_billed in result.spend:
            day = date.fromisoformat(text)
            if first <= day <= last and payers.admits(team_id, owner_id, project):
                amount = Decimal(amounts_billed[is_amortized]) * result.exchange_rate
                group = (team_id, owner_id, project, kind, invoice.provider.name, gpu_type, purchase)
                cell(day, *group).invoiced += amount
                if result.conversion:
                    spend.notes[f"{invoice}: {result.conversion}."] = None
    return spend


def _step_start(day: date, step: str) -> date:
    if step == "month":
        return day.replace(day=1)
    return day - timedelta(days=day.weekday()) if step == "week" else day


def _results(first: date, last: date, is_amortized: bool) -> Iterator[Reconciliation]:
    """The period's results. An amortized export replaces the billed one, and never counts beside it."""
    margin = timedelta(days=70)
    results = list(current_results().filter(invoice__month__range=(first - margin, last + margin)))
    amortized_series = {each.invoice.series for each in results if each.invoice.basis == Basis.AMORTIZED}
    for result in results:
        if (result.invoice.basis == Basis.AMORTIZED) == (
            is_amortized and result.invoice.series in amortized_series
        ):
            yield result
