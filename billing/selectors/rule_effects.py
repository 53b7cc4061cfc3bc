"""What adding, changing or deleting an invoice rule would move."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal

from billing.matching import bookings
from billing.matching.types import Payer
from billing.models import BillRule, Invoice, Item
from billing.selectors.expected_charges import QuoteBook
from billing.selectors.grouping import ItemGrouper
from billing.selectors.invoices import shares_in_cents
from billing.selectors.ledgers import match, overlapping_groups
from billing.selectors.month_rules import frozen_rules
from billing.selectors.scope import Scope
from billing.states import Basis, Remainder
from core.models import Team
from core.money import exactly, total
from fleet.currencies import Converter

# Up to this size, both sets of rules are matched in full while the page waits.
MATCHED_LINES = 50_000


@dataclass(frozen=True)
class Move:
    month: date
    team: str
    unallocated: str
    amount: Decimal
    currency: str


@dataclass
class RuleEffect:
    """`is_estimate`: an invoice was too large to match, so its machines are taken to have no runs."""

    lines: int = 0
    machines: int = 0
    moves: list[Move] = field(default_factory=list)
    is_estimate: bool = False


@dataclass
class _Allocation:
    """One invoice under one set of rules."""

    amounts: bookings.Amounts
    payers: dict[int, object] = field(default_factory=dict)  # by item id
    machines: dict[int, str] = field(default_factory=dict)  # keys, by item id

    def add(self, item_ids: Sequence[int], payers: object, machine: str = "") -> None:
        self.payers |= dict.fromkeys(item_ids, payers)
        self.machines |= dict.fromkeys(item_ids if machine else (), machine)


@exactly()
def rule_effect(rule: BillRule, now: datetime, *, is_deleted: bool = False) -> RuleEffect:
    """The effect of saving the rule as it is, or of deleting it, on the invoices that are not frozen."""
    stored = list(BillRule.objects.all())
    proposed = [rule if each.pk == rule.pk else each for each in stored] + ([] if rule.pk else [rule])
    proposed = [each for each in proposed if not (is_deleted and each is rule)]
    effect = RuleEffect()
    moved = defaultdict[tuple[date, str, int | None, str], Decimal](Decimal)
    invoices = Invoice.objects.current().filter(is_frozen=False, basis=Basis.BILLED)
    touched = {
        each for each in invoices if frozen_rules(each) is None and _is_touched(each, stored, proposed)
    }
    for provider_id in {invoice.provider_id for invoice in touched}:
        for group in filter(touched.intersection, overlapping_groups(provider_id)):
            is_large = sum(invoice.num_lines for invoice in group) > MATCHED_LINES
            effect.is_estimate |= is_large
            old, new = ((_grouped if is_large else _matched)(group, each, now) for each in (stored, proposed))
            for invoice in (each for each in group if not each.is_frozen and frozen_rules(each) is None):
                _count(effect, invoice, old[invoice.pk], new[invoice.pk])
                for sign, side in ((-1, old[invoice.pk]), (1, new[invoice.pk])):
                    rows = bookings.by_team(bookings.plus(side.amounts, bookings.sharing(side.amounts)))
                    for team_id, remainder, amount in shares_in_cents(rows):
                        moved[invoice.month, invoice.currency, team_id, remainder] += sign * amount
    teams: dict[int | None, str] = dict(Team.objects.values_list("pk", "name"))
    effect.moves = [
        Move(month, teams.get(team_id, ""), remainder and Remainder(remainder).label, amount, currency)
        for (month, currency, team_id, remainder), amount in moved.items()
        if amount
    ]
    effect.moves.sort(
        key=lambda move: (move.month, move.currency, not move.team, move.team, move.unallocated)
    )
    return effect


def _is_touched(invoice: Invoice, stored: Sequence[BillRule], proposed: Sequence[BillRule]) -> bool:
    old, new = Scope(invoice.provider_id, stored), Scope(invoice.provider_id, proposed)
    items = Item.objects.filter(batch__invoice=invoice)
    kinds = items.values_list("account", "account_name", "service", "tags", "kind").distinct()
    return any(old.apply(*each) != new.apply(*each) for each in kinds)


def _count(effect: RuleEffect, invoice: Invoice, old: _Allocation, new: _Allocation) -> None:
    changed = {pk for pk, payers in old.payers.items() if new.payers[pk] != payers}
    sizes = Item.objects.filter(batch__invoice=invoice).values_list("pk", "num_lines")
    effect.lines += sum(size for pk, size in sizes if pk in changed)
    effect.machines += len({old.machines.get(pk) or new.machines.get(pk) for pk in changed} - {None})


def _matched(invoices: Sequence[Invoice], rules: Sequence[BillRule], now: datetime) -> dict[int, _Allocation]:
    allocations = {}
    for pk, ledger in match(invoices, now, rules).ledgers.items():
        allocation = allocations[pk] = _Allocation(ledger.chargeback)
        for outcome in ledger.machines:
            allocation.add(outcome.machine.item_ids, outcome.payers, outcome.machine.key)
        for group in ledger.groups:
            allocation.add(group.item_ids, group.payer)
    return allocations


def _grouped(invoices: Sequence[Invoice], rules: Sequence[BillRule], now: datetime) -> dict[int, _Allocation]:
    allocations = {}
    for invoice in invoices:
        quotes = QuoteBook(invoice.provider_id, Converter(invoice.currency, now.date()))
        machines, groups = ItemGrouper(invoice.provider_id, [], quotes, rules).group(invoice)
        amounts = dict(Item.objects.filter(batch__invoice=invoice).values_list("pk", "amount"))
        allocation = allocations[invoice.pk] = _Allocation(defaultdict(Decimal))
        for machine in machines:
            payer = Payer(machine.team_id, "" if machine.team_id else Remainder.NO_TEAM)
            allocation.amounts[payer] += total(amounts[pk] for pk in machine.item_ids)
            allocation.add(machine.item_ids, payer, machine.key)
        for group in groups:
            allocation.amounts[group.payer] += group.amount
            allocation.add(group.item_ids, group.payer)
    return allocations
