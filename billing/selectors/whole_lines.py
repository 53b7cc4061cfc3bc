"""Joins the lines into which a provider has cut one machine's charge, before they are matched."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from billing.lines import Line
from billing.matching.machines import BilledItem
from billing.states import LineKind
from core.money import ZERO, exactly, shared_out


class StoredItem(NamedTuple):
    item: BilledItem
    part: str
    is_host: bool


def whole_lines(stored: Sequence[StoredItem]) -> list[BilledItem]:
    """One machine's items. The amounts add up as before."""
    items = [each.item for each in stored if not (each.part or each.is_host)]
    if len(items) == len(stored):
        return items
    with exactly():
        items += _joined([each for each in stored if each.part and not each.is_host])
        return _with_hosts(items, [each.item for each in stored if each.is_host])


def _joined(parts: Sequence[StoredItem]) -> list[BilledItem]:
    """Add up the parts' lines for one time. A line that one part has twice stays a line of its own."""
    wholes: defaultdict[BilledItem, dict[Any, Line]] = defaultdict(dict)
    repeats = Counter[Any]()
    for item, part, _ in parts:
        alike = item._replace(lines=())
        lines = wholes[alike]
        for line in item.lines:
            repeats[own := (alike, part, line.start, line.end)] += 1
            key = (line.start, line.end, repeats[own])
            lines[key] = _sum(lines[key], line) if key in lines else line
    return [item._replace(lines=list(lines.values())) for item, lines in wholes.items()]


def _sum(first: Line, second: Line) -> Line:
    quantities = [line.quantity for line in (first, second) if line.quantity is not None]
    return first._replace(
        quantity=sum(quantities, ZERO) if quantities else None,
        amount=first.amount + second.amount,
        amortized=first.amortized + second.amortized,
    )


def _with_hosts(items: list[BilledItem], hosts: Sequence[BilledItem]) -> list[BilledItem]:
    """Add the cost of cores and memory to the GPU time beside it. Without any, it is another charge."""
    lines = [list(item.lines) for item in items]
    by_time: defaultdict[tuple[int, int], dict[tuple[int, int], Decimal]] = defaultdict(dict)
    for index, item in enumerate(items):
        for position, line in enumerate(item.lines if item.kind == LineKind.GPU else ()):
            by_time[line.start, line.end][index, position] = line.quantity or ZERO
    others = []
    for host in hosts:
        alone = []
        for line in host.lines:
            weights = by_time.get((line.start, line.end)) or {
                place: quantity
                for (start, end), places in by_time.items()
                if start < line.end and line.start < end
                for place, quantity in places.items()
            }
            if not weights:
                alone.append(line)
                continue
            amortized = shared_out(line.amortized, weights)
            for (index, position), amount in shared_out(line.amount, weights).items():
                share = line._replace(quantity=None, amount=amount, amortized=amortized[index, position])
                lines[index][position] = _sum(lines[index][position], share)
        if alone:
            others.append(host._replace(kind=LineKind.OTHER.value, lines=alone))
    return [*(item._replace(lines=own) for item, own in zip(items, lines, strict=True)), *others]
