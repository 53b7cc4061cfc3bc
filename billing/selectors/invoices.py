"""An invoice's waterfall, what lies behind each part, and its disputes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from heapq import nsmallest
from typing import Any

from django.db.models import QuerySet

from billing.models import Decision, Invoice, Reconciliation, Subject
from billing.states import Part, Remainder
from core.models import Installation, Team
from core.money import ZERO, cents_adding_up, exactly, to_cents
from core.slots import to_datetime
from planner.models import Run
from planner.runs.estimates import runs_between

MOST_CANDIDATES = 8


@dataclass(frozen=True)
class WaterfallStep:
    """In cents that add up: `amount` in the invoice's currency, `own` in the installation's."""

    key: str
    label: str
    amount: Decimal | None
    own: Decimal | None

    @property
    def is_total(self) -> bool:
        return self.key not in Part.values


@dataclass(frozen=True)
class PayerShare:
    team: str
    unallocated: str
    amount: Decimal


def result_of(invoice: Invoice) -> Reconciliation | None:
    return invoice.reconciliations.filter(is_current=True).first()


def current_results() -> QuerySet[Reconciliation]:
    results = Reconciliation.objects.filter(is_current=True, invoice__state=Invoice.State.CURRENT)
    return results.select_related("invoice__provider")


@exactly()
def waterfall(result: Reconciliation) -> list[WaterfallStep]:
    """The estimate, each part, and the invoice. Currency is a part only in the installation's currency."""
    invoice = result.invoice
    parts = {part: Decimal(result.parts[part]) for part in Part}
    billed = _rounded(result.estimate, parts, invoice.total)
    own: list[Decimal | None] = [None] * len(billed)
    if rate := result.exchange_rate:
        own_parts = {part: amount * rate for part, amount in parts.items()}
        own_parts[Part.CURRENCY] = result.estimate * rate - result.own_estimate
        own = [*_rounded(result.own_estimate, own_parts, invoice.total * rate)]
    if invoice.currency == Installation.load().currency:  # Then the runs' quotes may still be in another.
        billed = [amount or ZERO for amount in own]
    names = [("estimate", "Planned estimate"), *Part.choices, ("invoice", "Invoice")]
    return [
        WaterfallStep(*name, amount, other) for name, amount, other in zip(names, billed, own, strict=True)
    ]


def _rounded(start: Decimal, parts: dict[Part, Decimal], end: Decimal) -> list[Decimal]:
    start, end = to_cents(start), to_cents(end)
    return [start, *cents_adding_up(list(parts.values()), end - start), end]


def machines_of(result: Reconciliation) -> QuerySet[Subject]:
    return result.subjects.filter(kind=Subject.Kind.MACHINE)


def decisions_on(invoice: Invoice) -> QuerySet[Decision]:
    return Decision.objects.filter(provider=invoice.provider_id, month=invoice.month)


def decision_on(subject: Subject) -> Decision | None:
    return decisions_on(subject.reconciliation.invoice).filter(subject_key=subject.key).first()


def candidate_runs(subject: Subject, chosen: Sequence[int]) -> list[Run]:
    """The chosen runs, and the provider's others whose times are most like the machine's."""
    invoice = subject.reconciliation.invoice
    details = subject.details
    start = to_datetime(details["start"]) if details["start"] else invoice.starts_at
    end = to_datetime(details["end"]) if details["end"] else invoice.ends_at
    near = runs_between(start, end).filter(pool__site__provider=invoice.provider_id).exclude(pk__in=chosen)
    times = near.values_list("pk", "starts_at", "ends_at")
    likeliest = nsmallest(MOST_CANDIDATES, times, lambda run: abs(run[1] - start) + abs(run[2] - end))
    runs = Run.objects.filter(pk__in=[*chosen, *(run[0] for run in likeliest)])
    return list(runs.select_related("job", "team", "pool__gpu_type").order_by("starts_at"))


def shares_in_cents(rows: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, str, Decimal]]:
    """Stored rows of team id, remainder and amount, rounded so that they still make their total."""
    rows = sorted(rows, key=str)
    cents = cents_adding_up([Decimal(amount) for _, _, amount in rows])
    return ((team_id, remainder, amount) for (team_id, remainder, _), amount in zip(rows, cents, strict=True))


def named_payers(rows: Sequence[Sequence[Any]]) -> list[PayerShare]:
    """The stored rows' payers by name, teams first."""
    teams = dict(Team.objects.values_list("pk", "name"))
    shares = [
        PayerShare(teams.get(team_id, ""), remainder and Remainder(remainder).label, amount)
        for team_id, remainder, amount in shares_in_cents(rows)
        if amount
    ]
    return sorted(shares, key=lambda share: (not share.team, -share.amount))
