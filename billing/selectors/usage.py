"""The GPU hours behind a month's chargeback, by payer and GPU type."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple, Self

from billing.models import Reconciliation
from billing.selectors.invoices import current_results, machines_of
from billing.states import Basis, Remainder
from core.money import ZERO, exact_text, shared_out, total
from core.slots import HOUR

Payer = tuple[int, int | None, str]  # team id, owner id, project


class Usage(NamedTuple):
    """`amount` is what the team is charged for those hours: for a rented machine, with its disks."""

    provider_id: int | None  # None: own GPUs
    team_id: int
    owner_id: int | None
    project: str
    gpu_type: str
    currency: str
    hours: Decimal
    amount: Decimal

    def to_json(self) -> list[Any]:
        return [*self[:-2], exact_text(self.hours), exact_text(self.amount)]

    @classmethod
    def from_json(cls, row: list[Any]) -> Self:
        return cls._make([*row[:-2], *map(Decimal, row[-2:])])


def merged(parts: Iterable[Usage]) -> list[Usage]:
    groups = defaultdict(list)
    for part in parts:
        groups[part[:-2]].append(part)
    return [
        alike[0]._replace(
            hours=total(each.hours for each in alike), amount=total(each.amount for each in alike)
        )
        for alike in groups.values()
    ]


def rented_usage(month: date) -> Iterator[Usage]:
    results = current_results().filter(invoice__month=month, invoice__basis=Basis.BILLED)
    for result in results.defer("spend").order_by("invoice"):
        yield from _usage_on(result)


def _usage_on(result: Reconciliation) -> Iterator[Usage]:
    invoice, used = result.invoice, defaultdict[str, Counter[Payer]](Counter)
    matches = result.matches.filter(gpu_seconds__gt=0).order_by("pk")
    columns = ("subject_key", "run__team", "run__owner", "run__project", "gpu_seconds")
    for key, team_id, owner_id, project, seconds in matches.values_list(*columns):
        used[key][team_id, owner_id, project] += seconds
    for key, details in machines_of(result).order_by("key").values_list("key", "details").iterator():
        amounts = defaultdict[int | None, Decimal](Decimal)
        for team_id, remainder, amount in details["payers"]:
            if remainder != Remainder.PREPAID:  # It only offsets the amortized cost.
                amounts[team_id] += Decimal(amount)
        billed = Decimal(round(details["gpu_hours"] * HOUR))
        for team_id, seconds in _seconds_by_team(billed, amounts, used[key]).items():
            if team_id is None or not seconds:
                continue
            weights = {payer: each for payer, each in used[key].items() if payer[0] == team_id}
            weights = weights or {(team_id, None, ""): 1}
            shares = shared_out(amounts[team_id], weights)
            for payer, hours in shared_out(seconds / HOUR, weights).items():
                what = (details["gpu_type"], invoice.currency)
                yield Usage(invoice.provider_id, *payer, *what, hours, shares[payer])


def _seconds_by_team(
    billed: Decimal, amounts: Mapping[int | None, Decimal], used: Mapping[Payer, int]
) -> dict[int | None, Decimal]:
    """A machine's GPU time goes by its runs where their teams pay, and otherwise as its amount is split."""
    by_team = defaultdict[int | None, Decimal](Decimal)
    for (team_id, _, _), seconds in used.items():
        by_team[team_id] += seconds
    if amounts and (not by_team or by_team.keys() != amounts.keys() - {None}):
        return shared_out(billed, amounts)
    # Where a part of the amount is held back, so is the time that no run accounts for.
    return dict(by_team) if amounts.get(None, ZERO) or not by_team else shared_out(billed, by_team)
