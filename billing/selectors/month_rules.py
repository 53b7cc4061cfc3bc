"""An invoice keeps the rules of the month that first charged it, so a later rule leaves closed months."""

from typing import Any

from billing.models import BillRule, ClosedMonth, Invoice
from billing.selectors.chargeback import closing_times, month_holding
from core.models import Team

FIELDS = ("provider_id", "field", "value", "effect", "team_id")


def rules_to_freeze() -> list[dict[str, Any]]:
    return [dict(rule) for rule in BillRule.objects.values(*FIELDS)]


def frozen_rules(invoice: Invoice) -> list[BillRule] | None:
    """None if the present rules apply."""
    if invoice.month not in (closed_at := closing_times()):
        return None
    month = min(month_holding(each, closed_at) for each in Invoice.objects.filter(series=invoice.series))
    if (stored := ClosedMonth.objects.filter(month=month).values_list("rules", flat=True).first()) is None:
        return None
    teams = {None, *Team.objects.values_list("pk", flat=True)}
    return [BillRule(**rule) for rule in stored if rule["team_id"] in teams]
