"""Why a part of the month's spend is charged to no team, and what the chargeback has beyond the spend."""

from collections import defaultdict
from decimal import Decimal

from billing.reports.month.base import MonthFacts, Row, sums
from billing.states import Remainder
from core.money import ZERO, total
from core.report_sections import Column, Section
from core.text import listing

NOT_SPEND = {
    Remainder.OUTSIDE: "outside gpuplan",
    Remainder.PREPAID: "of fees paid in advance, less their amortization",
}
COLUMNS = [
    Column("reason", "Reason"),
    Column("charged", "For this month", "money"),
    Column("corrections", "Corrections", "money"),
    Column("confirmed", "Confirmed", "money"),
    Column("estimated", "Estimated", "money"),
]
AMOUNTS = [column.key for column in COLUMNS[1:]]
MOST_REASONS_NAMED = 3


def unallocated_rows(facts: MonthFacts) -> list[Section]:
    """Nothing for those who see only their teams."""
    if not facts.user.sees_all_teams:
        return []
    reasons = defaultdict[str, Row](lambda: dict.fromkeys(AMOUNTS, ZERO))
    for key, amount in facts.chargeback.converted.items():
        if not key.team_id and key.remainder not in NOT_SPEND:
            row = reasons[key.remainder or Remainder.NO_TEAM]
            row["charged" if key.for_month == facts.month else "corrections"] += amount
            row["confirmed"] += amount
    # Every run has a team, so only commitments are estimated without one.
    if estimated := total(line.estimated for line in facts.spend.lines if not line.team_id):
        reasons[Remainder.UNUSED]["estimated"] = estimated
    rows = [{"reason": Remainder(name).label, **row} for name, row in reasons.items() if any(row.values())]
    rows.sort(key=lambda row: (-abs(row["confirmed"]), row["reason"]))
    about = "What is charged to no team. The chargeback has the same rows."
    more = {"totals": [{"reason": "Total", **sums(rows, *AMOUNTS)}], "url": facts.link("chargeback")}
    return [facts.section("unallocated", "Unallocated spend", about, COLUMNS, rows, **more)]


def unallocated_note(facts: MonthFacts) -> list[str]:
    rows = [row for section in unallocated_rows(facts) for row in section.rows if row["confirmed"]]
    if not rows:
        return []
    named = rows if len(rows) <= MOST_REASONS_NAMED + 1 else rows[:MOST_REASONS_NAMED]
    parts = [
        f"{row['reason'].lower()} {facts.money(row['confirmed'])}"
        + (" after corrections" if row["corrections"] else "")
        for row in named
    ]
    if others := rows[len(named) :]:
        parts.append(f"other reasons {facts.money(total(row['confirmed'] for row in others))}")
    amount = facts.money(total(row["confirmed"] for row in rows))
    return [f"Of the confirmed spend, {amount} is unallocated (charged to no team): {', '.join(parts)}."]


def not_spend_note(facts: MonthFacts) -> list[str]:
    apart = defaultdict[str, Decimal](Decimal)
    for key, amount in facts.chargeback.converted.items():
        if facts.sees(key.team_id):
            apart[key.remainder] += amount
    also = [f"{facts.money(apart[name])} {words}" for name, words in NOT_SPEND.items() if apart[name]]
    return [f"The chargeback's total also has {listing(also)}."] if also else []
