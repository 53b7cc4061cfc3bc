"""Spells out a cron rule's ranges and steps, which croniter reads otherwise than cron.

It takes a range with equal ends, such as `1-1` or `7-7`, for the whole field.
"""

import re
from dataclasses import dataclass
from datetime import datetime

from croniter import croniter

ITEM = re.compile(r"(?:\*|(\w{1,9}?)(?:-(\w{1,9}))?)(?:/(\d{1,9}))?", re.ASCII)


@dataclass(frozen=True)
class Field:
    low: int
    high: int
    names: str = ""

    def number(self, word: str) -> int | None:
        if word in (names := self.names.split()):
            return self.low + names.index(word)
        highest = 7 if self is WEEKDAY else self.high  # Sunday is 0 and 7.
        return int(word) if word.isdecimal() and self.low <= int(word) <= highest else None

    def spelt_out(self, item: str) -> str:
        """Anything else, such as `L`, `5#2` or a mistake, is left for croniter to read or refuse."""
        if not (found := ITEM.fullmatch(item)) or not (step := int(found[3] or 1)):
            return item
        first = self.number(found[1]) if found[1] else self.low
        if first is None:
            return item
        if found[2]:
            last = self.number(found[2])
        else:
            last = first if found[1] and not found[3] else max(first, self.high)
        if last is None:
            return item
        size = self.high - self.low + 1
        if last < first:  # Such as fri-mon.
            last += size
        numbers = {(number - self.low) % size + self.low for number in range(first, last + 1, step)}
        return ",".join(map(str, sorted(numbers)))


WEEKDAY = Field(0, 6, "sun mon tue wed thu fri sat")
MONTH = Field(1, 12, "jan feb mar apr may jun jul aug sep oct nov dec")
FIELDS = (Field(0, 59), Field(0, 23), Field(1, 31), MONTH, WEEKDAY)


def wall_times(rule: str, after: datetime) -> croniter:
    texts = rule.lower().split()
    if len(texts) != len(FIELDS):
        return croniter(rule, after)
    spelt = [
        text if text == "*" else ",".join(map(field.spelt_out, text.split(",")))
        for field, text in zip(FIELDS, texts, strict=True)
    ]
    # As in crontab(5): either day field is enough, unless one of them begins with a star.
    is_either = not any(texts[at].startswith(("*", "?")) for at in (2, 4))
    return croniter(" ".join(spelt), after, day_or=is_either)
