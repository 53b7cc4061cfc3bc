"""Numbers and times as people read them."""

import math
from datetime import datetime, tzinfo


def count(number: float, noun: str, plural: str = "") -> str:
    return f"{number:,.0f} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    """`45 min`, `2 h 15 min`, `3 d 4 h`."""
    days, minutes = divmod(round(seconds / 60), 24 * 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(days, "d"), (hours, "h"), (0 if days else minutes, "min")]
    return " ".join(f"{size} {unit}" for size, unit in parts if size) or "0 min"


def moment(when: datetime, now: datetime | None = None, *, zone: tzinfo) -> str:
    """`Tue 3 Mar 14:15`; seen from `now`, nearby days are `today 14:15` and the like."""
    local = when.astimezone(zone)
    day = f"{local:%a} {local.day} {local:%b}"
    if now:
        today = now.astimezone(zone).date()
        if local.year != today.year:
            day += f" {local.year}"
        day = {-1: "yesterday", 0: "today", 1: "tomorrow"}.get((local.date() - today).days, day)
    return f"{day} {local:%H:%M}"


def listing(words: list[str], joiner: str = "and") -> str:
    return f" {joiner} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def sample(first: list[str], total: int) -> str:
    """`a, b and 7 more`."""
    more = total - len(first)
    return listing([*first, f"{more:,} more"] if more > 0 else first)


def gap_percent(gap: float) -> str:
    """An optimality gap in per cent, rounded up since it is an upper bound."""
    return f"{math.ceil(gap * 1000 - 1e-9) / 10:,.1f}\u202f%"
