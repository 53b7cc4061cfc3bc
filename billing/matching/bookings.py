"""Changes who pays a stored result, without matching it again. Every change adds up to zero."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from billing.matching.types import Payer
from billing.states import Remainder
from core.money import ZERO, exact_text, shared_out

Amounts = dict[Payer, Decimal]
Rows = list[list[Any]]
IN_REVIEW, SHARED = Payer(None, Remainder.REVIEW), Payer(None, Remainder.SHARED)


def summed(pairs: Iterable[tuple[Payer, Decimal]]) -> Amounts:
    amounts = defaultdict[Payer, Decimal](Decimal)
    for payer, amount in pairs:
        amounts[payer] += amount
    return {payer: amount for payer, amount in amounts.items() if amount}


def plus(*parts: Mapping[Payer, Decimal]) -> Amounts:
    return summed(pair for part in parts for pair in part.items())


def negated(amounts: Mapping[Payer, Decimal]) -> Amounts:
    return {payer: -amount for payer, amount in amounts.items()}


def packed(amounts: Mapping[Payer, Decimal]) -> Rows:
    return [[*payer, exact_text(amount)] for payer, amount in amounts.items()]


def unpacked(rows: Iterable[Sequence[Any]]) -> Amounts:
    """Also reads the short rows of team id, remainder and amount."""
    return summed((Payer(*payer), Decimal(amount)) for *payer, amount in rows)


def by_team(amounts: Mapping[Payer, Decimal]) -> Rows:
    teams = summed((Payer(*payer[:2]), amount) for payer, amount in amounts.items())
    return [[*payer[:2], exact_text(amount)] for payer, amount in teams.items()]


def itemized(amounts: Mapping[Payer, Decimal]) -> Rows:
    return [
        [payer.team_id, payer.owner_id, payer.project, exact_text(amount)]
        for payer, amount in _without_job_kinds(amounts).items()
        if payer.owner_id or payer.project
    ]


def stored_amounts(chargeback: Rows, items: Rows) -> Amounts:
    """The inverse of `by_team` and `itemized`."""
    parts = summed(
        (Payer(team, "", "", owner, project), Decimal(each)) for team, owner, project, each in items
    )
    teams = summed((Payer(payer.team_id), -amount) for payer, amount in parts.items())
    return plus(unpacked(chargeback), parts, teams)


def sharing(amounts: Mapping[Payer, Decimal]) -> Amounts:
    """The change that shares out the shared costs. What falls on unallocated amounts stays where it is."""
    amount = amounts.get(SHARED, ZERO)
    # Fees in advance and their amortization are no cost of their own, nor is a credited amount.
    apart = (Remainder.SHARED, Remainder.TAX_AND_CREDITS, Remainder.PREPAID, Remainder.CREDITED)
    base = _without_job_kinds(amounts)
    weights = {payer: each for payer, each in base.items() if each > 0 and payer.remainder not in apart}
    if not (amount and weights):
        return {}
    shares = shared_out(amount, dict(sorted(weights.items(), key=str)))
    moved = {payer: each for payer, each in shares.items() if payer.team_id}
    return plus(moved, {SHARED: -sum(moved.values(), ZERO)})


def taken(amount: Decimal, charges: Mapping[Payer, Decimal], blamed: Mapping[Payer, Decimal]) -> Amounts:
    """Whose charges a disputed amount comes off: what is in review, the flagged runs', then anyone's."""
    left = {payer: each for payer, each in charges.items() if each > 0}
    parts: list[Amounts] = []
    for limits in ({IN_REVIEW: amount}, blamed, dict(left)):
        room = {payer: min(most, left[payer]) for payer, most in limits.items() if payer in left and most > 0}
        if (part := min(amount, sum(room.values(), ZERO))) > 0:
            parts.append(shared_out(part, room))
            left = plus(left, negated(parts[-1]))
            amount -= part
    return plus(*parts)


def _without_job_kinds(amounts: Mapping[Payer, Decimal]) -> Amounts:
    return summed((payer._replace(job_kind=""), amount) for payer, amount in amounts.items())
