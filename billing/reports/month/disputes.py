"""What was disputed and recovered in the month."""

from collections import defaultdict

from django.urls import reverse

from billing.reports.month.base import MonthFacts, PagePart, Row, largest, sums, whole
from billing.selectors.month_summary import DisputeLine
from billing.states import DisputeState
from core.money import to_cents
from core.report_sections import Column

AMOUNTS = {"claimed": "Disputed", "recovered": "Recovered", "outstanding": "Still open"}
COLUMNS = [
    Column("machine", "Machine"),
    Column("provider", "Provider"),
    Column("month", "Invoice of", "month"),
    Column("state", "State"),
    *(Column(key, label, "money") for key, label in AMOUNTS.items()),
]


def disputes_part(facts: MonthFacts) -> PagePart:
    if not (facts.user.sees_all_teams and facts.is_recorded):
        return PagePart()
    lines, link = facts.summary.disputes, facts.link(rows="claims")
    groups = defaultdict[str, list[Row]](list)
    for line in lines:
        groups[f"{line.provider}, {line.month:%B %Y}"].append(_converted(line))
    rows = [{"invoice": name, "url": link, **sums(part, *AMOUNTS)} for name, part in sorted(groups.items())]
    totals = [{"invoice": "Total", **sums(rows, *AMOUNTS)}]
    columns = [Column("invoice", "Invoice"), *(whole(key, label) for key, label in AMOUNTS.items())]
    about = "On this month's invoices, and changes to the disputes of closed months."
    if any(line.factor is None for line in lines):
        about += " Those without an exchange rate are left out."
    rows = largest(rows, "invoice", *AMOUNTS)
    section = facts.section("disputes", "Disputes", about, columns, rows, totals=totals, url=link)
    claims = [_claim(line, facts.user.is_planner) for line in lines]
    about = "In each invoice's currency. What an earlier month has shown is not repeated."
    more = {"totals": [totals[0] | {"machine": f"Total in {facts.currency}"}], "is_whole": True}
    return PagePart(
        [], [section], [facts.section("claims", "Disputed machines", about, COLUMNS, claims, **more)]
    )


def _converted(line: DisputeLine) -> Row:
    return {} if line.factor is None else {key: to_cents(getattr(line, key) * line.factor) for key in AMOUNTS}


def _claim(line: DisputeLine, has_link: bool) -> Row:
    return {key: getattr(line, key) for key in ("provider", "month", "currency", *AMOUNTS)} | {
        "machine": line.label,
        "state": DisputeState(line.state).label,
        "url": reverse("dispute", args=[line.id]) if has_link else "",
    }
