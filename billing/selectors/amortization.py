"""What commitments cost the lines that they cover, where the invoice's own lines do not say."""

from collections.abc import Sequence
from decimal import Decimal

from django.db.models import Q

from billing.matching.allocation import LineGroup
from billing.matching.types import Machine, Payer
from billing.models import BilledCostMonth, Invoice, Item
from billing.parsers.focus import FocusParser
from billing.selectors.grouping import ItemGrouper
from billing.selectors.lines import amounts_of
from billing.states import COMMITTED, Basis, LineKind, Part, Remainder
from core.money import ZERO, shared_out, total

FEES, UNUSED = Payer(None, Remainder.COMMITMENTS), Payer(None, Remainder.UNUSED)
UNDER_COMMITMENT = Q(purchase=COMMITTED) | Q(kind=LineKind.COMMITMENT)
Covers = list[tuple[Payer, Decimal]]


def amortize(
    invoice: Invoice, machines: Sequence[Machine], groups: Sequence[LineGroup], grouper: ItemGrouper
) -> Covers:
    """Set what each machine and group costs beyond its billed amount. Return the same for other payers."""
    if invoice.basis == Basis.AMORTIZED or BilledCostMonth.objects.filter(month=invoice.month).exists():
        return []
    items = Item.objects.filter(batch__invoice=invoice).filter(UNDER_COMMITMENT)
    covered = set(items.values_list("pk", flat=True))
    fees = [group for group in groups if group.part == Part.COMMITMENTS]
    if export := _amortized_export(invoice):
        return _from_export(export, covered, machines, groups, grouper)
    if invoice.amortized_total is None:
        return _from_credits(machines, fees)
    for machine in machines:
        machine.is_amortized = True
    for group in groups if covered else ():
        # Only these lines count: elsewhere, publishers round the amortized cost or leave it out.
        billed, amortized = amounts_of([pk for pk in group.item_ids if pk in covered])
        group.cover = amortized - billed
    unnamed = {pk for group in fees if group.payer == FEES for pk in group.item_ids}
    for group in fees:
        _name_unused(group)
    blocks = _capacity_block_fees(invoice, unnamed)
    return [(FEES, blocks), (UNUSED, -blocks)]


def _capacity_block_fees(invoice: Invoice, among: set[int]) -> Decimal:
    """AWS spreads them over no hours, so their amortized cost does not mean that they were unused."""
    items = Item.objects.filter(batch__invoice=invoice, kind=LineKind.COMMITMENT, purchase=COMMITTED)
    if invoice.format != FocusParser.format.name:  # There, a reservation that nobody used looks the same.
        items = items.filter(description__iregex="capacity.?block")
    costs = (amounts_of([pk]) for pk in items.values_list("pk", flat=True) if pk in among)
    return total(billed for billed, amortized in costs if billed == amortized)


def _amortized_export(invoice: Invoice) -> Invoice | None:
    exports = Invoice.objects.current().filter(basis=Basis.AMORTIZED, provider=invoice.provider_id)
    return exports.filter(month=invoice.month, account=invoice.account, currency=invoice.currency).first()


def _from_export(
    export: Invoice,
    covered: set[int],
    machines: Sequence[Machine],
    groups: Sequence[LineGroup],
    grouper: ItemGrouper,
) -> Covers:
    """Azure's way: the amounts of the amortized export take the place of the actual ones."""

    def billed(item_ids: Sequence[int], among: set[int]) -> Decimal:
        return amounts_of([pk for pk in item_ids if pk in among])[0]

    theirs = Item.objects.filter(batch__invoice=export).filter(UNDER_COMMITMENT)
    amortized = set(theirs.values_list("pk", flat=True))
    by_key = {machine.key: machine for machine in machines}
    for group in groups:
        group.cover = -billed(group.item_ids, covered)
    for machine in machines:
        machine.stated_cover = -billed(machine.item_ids, covered)
    their_machines, their_groups = grouper.group(export)
    covers = []
    for machine in their_machines:
        amount = billed(machine.item_ids, amortized)
        if machine.key in by_key:
            by_key[machine.key].stated_cover += amount
        else:
            covers.append((Payer(machine.team_id, "" if machine.team_id else Remainder.NO_TEAM), amount))
    for group in their_groups:
        _name_unused(group)
        covers.append((group.payer, billed(group.item_ids, amortized)))
    return covers


def _from_credits(machines: Sequence[Machine], fees: Sequence[LineGroup]) -> Covers:
    """GCP's way: use is billed on demand, a credit takes that back, and the commitment has a fee.

    The fees go to the credits in proportion, and never exceed them. What is left over was unused.
    """
    credits = {machine: machine.commitment_credit for machine in machines if machine.commitment_credit}
    if not credits:
        return []
    all_credits = total(group.credits for group in fees)
    paid = {index: group.amount + group.credits for index, group in enumerate(fees)}
    used = min(total(paid.values()), all_credits)
    if used <= 0:  # The fee is on another invoice, so nothing says what the hours cost.
        return []
    weights: dict[Machine | None, Decimal] = {None: max(ZERO, all_credits - total(credits.values()))}
    weights.update(credits.items())
    shares = shared_out(used, weights)
    for machine, credit in credits.items():
        machine.stated_cover = shares[machine] - credit
    for index, share in shared_out(used, paid).items():
        fees[index].cover = fees[index].credits - share
        _name_unused(fees[index])
    # The other credits are for lines that belong to no machine.
    return [(Payer(None, Remainder.OUTSIDE), shares[None] - weights[None])]


def _name_unused(group: LineGroup) -> None:
    if group.payer == FEES:
        group.payer = UNUSED
