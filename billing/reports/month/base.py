"""What the parts of the month's page share: its facts as one user sees them, and its links."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from django.urls import reverse
from django.utils.http import urlencode

from billing.selectors.chargeback import chargeback_of
from billing.selectors.month_spend import MonthSpend
from billing.selectors.month_summary import summary_of
from core.models import Installation, Team, User
from core.money import format_money
from core.report_sections import Column, Figure, Section

Row = dict[str, Any]
MOST_ROWS = 5  # Of a list on the page, so that it prints on one sheet.
UNALLOCATED = "Unallocated"


@dataclass
class PagePart:
    """`details` are the rows behind its figures, which have pages of their own."""

    figures: list[Figure] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    details: list[Section] = field(default_factory=list)


class MonthFacts:
    """`part` narrows the rows behind a table to those behind one of its lines."""

    def __init__(self, month: date, user: User, now: datetime, part: str = "") -> None:
        self.month = month
        self.part = part
        self.user = user
        self.now = now
        self.currency = Installation.load().currency
        self.chargeback = chargeback_of(month, now)
        self.summary = summary_of(self.chargeback, now)
        self.spend = self.visible(self.summary.spend)
        self._teams = Team.objects.in_bulk()

    @property
    def is_recorded(self) -> bool:
        """False for a month that was closed with its chargeback alone."""
        return self.chargeback.closed is None or self.chargeback.closed.summary is not None

    @property
    def has_costs(self) -> bool:
        """Even those in no total: idle own GPUs, or an invoice that is not matched or not converted."""
        others = self.summary.use.own_pools or self.chargeback.unmatched_invoices
        charged = any(self.sees(key.team_id) for key in self.chargeback.rows)
        return bool(self.spend.lines or charged or (self.user.sees_all_teams and others))

    def sees(self, team_id: int | None) -> bool:
        return self.user.sees_all_teams or team_id in self.user.team_ids

    def visible(self, spend: MonthSpend) -> MonthSpend:
        lines = [line for line in spend.lines if self.sees(line.team_id)]
        return MonthSpend(lines, [line for line in spend.rents if self.sees(line.team_id)])

    def team(self, team_id: int | None) -> str:
        if not team_id:
            return UNALLOCATED
        return self._teams[team_id].name if team_id in self._teams else "A deleted team"

    def team_link(self, team_id: int) -> str:
        return self.link("chargeback", team=self._teams[team_id].slug) if team_id in self._teams else ""

    def titled(self, title: str, parts: Mapping[str, str]) -> str:
        return f"{title}: {parts[self.part]}" if self.part in parts else title

    def money(self, amount: Decimal) -> str:
        return format_money(amount, self.currency)

    def link(self, report: str = "month", **options: str) -> str:
        return f"{reverse(f'report-{report}')}?{urlencode({'month': f'{self.month:%Y-%m}', **options})}"

    def section(
        self, name: str, title: str, about: str, columns: Sequence[Column], rows: Sequence[Row], **more: Any
    ) -> Section:
        return Section(name, title, about, columns, rows, self.currency, **more)


def whole(key: str, label: str) -> Column:
    """An amount that the page shows without its cents."""
    return Column(key, label, "money", is_rounded=True)


def hours(key: str, label: str = "GPU hours") -> Column:
    return Column(key, label, "number", is_rounded=True)


def sums(rows: Iterable[Mapping[str, Any]], *keys: str) -> Row:
    """For each key, the sum of the values that are known. None if none is."""
    rows = list(rows)
    known = {key: [row[key] for row in rows if row.get(key) is not None] for key in keys}
    return {key: sum(values) if values else None for key, values in known.items()}


def largest(rows: Sequence[Mapping[str, Any]], label: str, *keys: str) -> list[Row]:
    """The first rows, and the sums of the others under `label`."""
    if len(rows) <= MOST_ROWS + 1:
        return list(map(dict, rows))
    return [
        *map(dict, rows[:MOST_ROWS]),
        {label: f"{len(rows) - MOST_ROWS:,} others", **sums(rows[MOST_ROWS:], *keys)},
    ]


def percent(part: Any, of: Any) -> float | None:
    return 100 * float(part or 0) / float(of) if of else None


def percent_text(value: float | None) -> str:
    return "–" if value is None else f"{value:,.1f}\u202f%"
