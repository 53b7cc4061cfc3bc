"""The lines in which a file differs from the stored lines that it replaces."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

from billing.identity.footprints import machine_id
from billing.lines import Line, unpack_lines
from billing.models import Item
from core.imports.report import MOST_LISTED
from core.money import ZERO
from core.slots import to_datetime

TEXTS = ("kind", "description", "resource", "account", "gpu", "gpus", "purchase", "location", "unit", "tags")


class Entry(NamedTuple):
    texts: tuple[Any, ...]
    line: Line


Key = Callable[[Entry], object]


@lru_cache(maxsize=10_000)
def _rounded(quantity: Decimal | None) -> str:
    """Its first 12 digits, since a spreadsheet may drop the others."""
    return f"{float(quantity or 0):.12g}"


def _everything(entry: Entry) -> object:
    line = entry.line
    return (entry.texts, line.start, line.end, _rounded(line.quantity), line.amount)


def _charge(entry: Entry) -> object:
    return (entry.texts[0], entry.line.start, entry.line.end, entry.line.amount)


# What makes a new line the changed form of an old one, the surest first.
PAIRINGS: Sequence[Key] = (
    lambda entry: (entry.texts[:2], entry.line.start, entry.line.amount),
    lambda entry: (entry.texts[:2], entry.line.start),
    _charge,
    lambda entry: (entry.texts[:2], entry.line.amount, _rounded(entry.line.quantity)),
    lambda entry: (entry.texts[0], entry.line.start),
)


@dataclass
class Differences:
    """`added` and `changed` hold the positions of the file's rows. Only the largest are listed."""

    added: set[int] = field(default_factory=set)
    changed: set[int] = field(default_factory=set)
    removed: int = 0
    largest: list[tuple[Decimal, int, str, Entry | None, Entry | None]] = field(default_factory=list)
    order: Iterator[int] = field(default_factory=count)

    def note(self, currency: str, old: Entry | None, new: Entry | None) -> None:
        if new is None:
            self.removed += 1
        else:
            (self.changed if old else self.added).add(new.line.position)
        size = abs(_amount(new) - _amount(old))
        push = heapq.heappush if len(self.largest) < MOST_LISTED else heapq.heappushpop
        push(self.largest, (size, -next(self.order), currency, old, new))

    def listed(self) -> list[dict[str, Any]]:
        return [_shown(*each[2:]) for each in sorted(self.largest, reverse=True)]


def compare_lines(old: Mapping[int, str], new: Mapping[int, str], *, is_one_format: bool) -> Differences:
    """Compare batches, given as their currency by id, one machine at a time.

    Two formats word a line differently, so between them only its kind, time and amount count.
    """
    found, currencies = Differences(), {**old, **new}
    machines = defaultdict[tuple[str, str], list[int]](list)
    for batch_id, currency in currencies.items():
        for pk, resource in Item.objects.filter(batch=batch_id).order_by("pk").values_list("pk", "resource"):
            machines[currency, machine_id(resource)].append(pk)
    items = _items([pk for item_ids in machines.values() for pk in item_ids])
    for (currency, _), item_ids in machines.items():
        before, after = list[Entry](), list[Entry]()
        for _, (batch_id, lines, *texts) in zip(item_ids, items, strict=False):
            shared = tuple(texts)
            (before if batch_id in old else after).extend(Entry(shared, line) for line in unpack_lines(lines))
        _, before, after = _paired(before, after, _everything if is_one_format else _charge)
        for key in PAIRINGS:
            pairs, before, after = _paired(before, after, key)
            for pair in pairs:
                found.note(currency, *pair)
        for entry in before:
            found.note(currency, entry, None)
        for entry in after:
            found.note(currency, None, entry)
    return found


def _items(item_ids: Sequence[int]) -> Iterator[Sequence[Any]]:
    """In the order of the ids."""
    for first in range(0, len(item_ids), 500):
        some = item_ids[first : first + 500]
        rows = Item.objects.filter(pk__in=some).values_list("pk", "batch", "lines", *TEXTS)
        by_id = {row[0]: row[1:] for row in rows}
        yield from map(by_id.__getitem__, some)


def _paired(
    old: list[Entry], new: list[Entry], key: Key
) -> tuple[list[tuple[Entry, Entry]], list[Entry], list[Entry]]:
    """The pairs with equal keys, and what is left of each side."""
    if not old or not new:
        return [], old, new
    waiting = defaultdict[object, list[Entry]](list)
    for entry in reversed(old):
        waiting[key(entry)].append(entry)
    pairs, unpaired = [], []
    for entry in new:
        if equal := waiting.get(key(entry)):
            pairs.append((equal.pop(), entry))
        else:
            unpaired.append(entry)
    return pairs, [entry for entries in waiting.values() for entry in entries][::-1], unpaired


def _amount(entry: Entry | None) -> Decimal:
    return entry.line.amount if entry else ZERO


def _values(entry: Entry) -> dict[str, Any]:
    line = entry.line
    times = {"start": to_datetime(line.start), "end": to_datetime(line.end)}
    return dict(zip(TEXTS, entry.texts, strict=True)) | times | {"quantity": line.quantity}


def _shown(currency: str, old: Entry | None, new: Entry | None) -> dict[str, Any]:
    entry = new or old
    assert entry
    values, earlier = _values(entry), _values(old or entry)
    return {
        "outcome": "removed" if new is None else "changed" if old else "new",
        **{name: values[name] for name in ("description", "resource", "start")},
        "currency": currency,
        "before": old and old.line.amount,
        "after": new and new.line.amount,
        "difference": _amount(new) - _amount(old),
        "changes": {name: [earlier[name], value] for name, value in values.items() if earlier[name] != value},
    }
