"""The machines, days and charges that a batch covers. They are read from its items, however old."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, date, tzinfo
from decimal import Decimal
from functools import cache, partial
from typing import Any

import numpy as np

from billing.models import Item
from billing.states import LineKind
from core.slots import Instant, day_of

PRICE = re.compile(r"\d+[.,]\d+")


def machine_id(resource: str) -> str:
    """The same for an id with and without its ARN."""
    return (resource.rpartition("/")[2] if resource.startswith("arn:") else resource).strip().lower()


@dataclass
class Footprint:
    """A machine is a resource's id. Lines without one are told apart by their text, after a line break."""

    days: defaultdict[str, set[date]] = field(default_factory=lambda: defaultdict(set))  # by machine
    accounts: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by machine
    kind_days: defaultdict[str, set[date]] = field(default_factory=lambda: defaultdict(set))
    unnamed_days: defaultdict[str, set[date]] = field(default_factory=lambda: defaultdict(set))  # by kind
    charges: Counter[tuple[str, Decimal]] = field(default_factory=Counter)  # by machine and amount
    unnamed_charges: Counter[tuple[date, Decimal]] = field(default_factory=Counter)
    marks: list[Any] = field(default_factory=list)  # arrays with a hash of what each line is for, and when

    @property
    def has_ids(self) -> bool:
        return any(not machine.startswith("\n") for machine in self.days)

    @property
    def has_use(self) -> bool:
        return bool(self.kind_days.keys() - {LineKind.TAX, LineKind.CREDIT})

    @property
    def all_days(self) -> set[date]:
        return set[date]().union(*self.kind_days.values())

    def shares_machine_days(self, other: "Footprint", *, any_day: bool = False) -> bool:
        """Of machines with an id. A name that two projects use is two machines."""
        for machine in self.days.keys() & other.days.keys():
            ours, theirs = self.accounts[machine], other.accounts[machine]
            is_same = not machine.startswith("\n") and not (ours and theirs and ours.isdisjoint(theirs))
            if is_same and (any_day or not self.days[machine].isdisjoint(other.days[machine])):
                return True
        return False

    def shares_unnamed_days(self, other: "Footprint") -> bool:
        """Whether lines without an id may be the other's. Two invoices of GPU time may both have tax."""
        kinds = self.kind_days.keys() & other.kind_days.keys()
        for kind in {LineKind.GPU.value} if LineKind.GPU in kinds else kinds:
            if kind in (LineKind.TAX, LineKind.CREDIT) and self.has_use and other.has_use:
                continue
            pairs = ((self, other), (other, self))
            if any(one.unnamed_days[kind] & two.kind_days[kind] for one, two in pairs):
                return True
        return False

    def share_of_days_in(self, other: "Footprint") -> float:
        """The share of its machines' days that the other has. Without ids, any machine's day counts."""
        any_day = other.all_days
        has_ids = other.has_ids
        shared = 0
        for machine, days in self.days.items():
            is_named = has_ids and not machine.startswith("\n")
            shared += len(days.intersection(other.days.get(machine, ()) if is_named else any_day))
        return shared / max(1, sum(map(len, self.days.values())))

    def share_of_lines_in(self, other: "Footprint") -> float:
        """The share of its lines for which the other has one, at any price."""
        ours, theirs = np.concatenate(self.marks), np.concatenate(other.marks)
        return float(np.isin(ours, theirs).mean()) if len(ours) else 0.0


def joined(footprints: Iterable[Footprint]) -> Footprint:
    whole = Footprint()
    for part in footprints:
        for name in ("days", "accounts", "kind_days", "unnamed_days"):
            for key, values in getattr(part, name).items():
                getattr(whole, name)[key] |= values
        whole.charges.update(part.charges)
        whole.unnamed_charges.update(part.unnamed_charges)
        whole.marks += part.marks
    return whole


def read_footprint(batch_id: int, zone: tzinfo = UTC) -> Footprint:
    """Its days are those of its format's zone, so that two months never share one."""
    found, marks = Footprint(), list[int]()
    day = cache(partial(day_of, zone=zone))

    @cache
    def days_of(start: Instant, end: Instant) -> list[date]:
        return list(map(date.fromordinal, range(day(start).toordinal(), day(end - 1).toordinal() + 1)))

    @cache
    def span(start: str, end: str) -> list[date]:
        # A line that runs for years, through a typing error, must not fill the memory.
        return days_of(int(start), max(int(start) + 1, min(int(end), int(start) + 400 * 86_400)))

    columns = ("kind", "account", "resource", "gpu", "description", "lines")
    items = Item.objects.filter(batch=batch_id).values_list(*columns)
    for kind, account, resource, gpu, description, lines in items.iterator(chunk_size=500):
        # A re-issue may change the price in a description.
        words = PRICE.sub("", description)
        machine = machine_id(resource) or f"\n{words}"
        account = account.lstrip("0")  # A spreadsheet drops leading zeros.
        what = hash((account, machine, kind, gpu or words))
        # Split here, since `unpack_lines` would take several times as long.
        _, starts, ends, _, amounts, *_ = zip(*(line.split(" ") for line in lines.split("\n")), strict=False)
        days = set[date]().union(*(span(*each) for each in set(zip(starts, ends, strict=True))))
        found.days[machine] |= days
        found.kind_days[kind] |= days
        found.accounts[machine] |= {account} - {""}
        marks += [hash((what, start)) for start in starts]
        for amount, times in Counter(amounts).items():
            found.charges[machine, Decimal(amount)] += times
        if not resource:
            found.unnamed_days[kind] |= days
            dated = (
                (day(int(start)), Decimal(amount)) for start, amount in zip(starts, amounts, strict=True)
            )
            found.unnamed_charges.update(each for each in dated if each[1])
    found.marks.append(np.array(marks, dtype=np.int64))
    return found
