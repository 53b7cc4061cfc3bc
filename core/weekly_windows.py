"""Times that repeat every week, written as `Mon-Fri 22:00-06:00; Sat-Sun`."""

import re
from collections.abc import Iterator
from datetime import time, timedelta, tzinfo
from functools import lru_cache

from babel.dates import get_day_names

from core.slots import Instant, day_of, on_the_clock

DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
SPELLINGS = [[get_day_names(locale=each)[day].lower() for each in ("en", "de")] for day in range(7)]
GROUPS = {"daily": "mon-sun", "weekdays": "mon-fri", "weekends": "sat-sun", "weekend": "sat-sun"}
DAY_MINUTES = 24 * 60
HOURS = re.compile(r"(\d{1,2})(?:[:.](\d\d))? ?- ?(\d{1,2})(?:[:.](\d\d))?$")
EXAMPLE = "Write days, hours or both, such as “Mon-Fri 22:00-06:00; Sat-Sun”."

# A weekday, and minutes from its midnight. The end may lie in the next day.
Stretch = tuple[int, int, int]


@lru_cache(maxsize=1000)
def parse_week(text: str) -> tuple[Stretch, ...]:
    """Hours that pass midnight belong to the day on which they begin. Raises ValueError."""
    stretches = set()
    for rule in filter(None, map(str.strip, re.split(r"[;\n]", re.sub(r"[–—]| to ", "-", text.lower())))):
        hours = HOURS.search(rule)
        start = _minutes(hours[1], hours[2]) if hours else 0
        end = _minutes(hours[3], hours[4]) if hours else DAY_MINUTES
        if start >= DAY_MINUTES:
            raise ValueError(EXAMPLE)
        days = _days(rule[: hours.start()] if hours else rule)
        stretches |= {(day, start, end if end > start else end + DAY_MINUTES) for day in days}
    if not stretches:
        raise ValueError(EXAMPLE)
    return tuple(sorted(stretches))


def tidy_week(text: str) -> str:
    """One spelling for each set of times."""
    days_by_hours: dict[tuple[int, int], list[int]] = {}
    for day, start, end in parse_week(text):
        days_by_hours.setdefault((start, end), []).append(day)
    rules = []
    for (start, end), days in days_by_hours.items():
        is_range = len(days) > 1 and days[-1] - days[0] == len(days) - 1
        named = f"{DAYS[days[0]]}-{DAYS[days[-1]]}" if is_range else ", ".join(DAYS[day] for day in days)
        clocks = "-".join(f"{minutes // 60 % 24:02}:{minutes % 60:02}" for minutes in (start, end))
        rules.append(named if (start, end) == (0, DAY_MINUTES) else f"{named} {clocks}")
    return "; ".join(rules)


@lru_cache(maxsize=1000)
def openings(text: str, zone: tzinfo, start: Instant, end: Instant) -> tuple[tuple[Instant, Instant], ...]:
    """The stretches of real time, cut to `start` and `end`, and joined where they touch."""
    joined: list[tuple[Instant, Instant]] = []
    for opens, closes in sorted(_stretches(text, zone, start, end)):
        opens, closes = max(opens, start), min(closes, end)
        if opens < closes and joined and opens <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(closes, joined[-1][1]))
        elif opens < closes:
            joined.append((opens, closes))
    return tuple(joined)


def _stretches(text: str, zone: tzinfo, start: Instant, end: Instant) -> Iterator[tuple[Instant, Instant]]:
    day, last = day_of(start, zone) - timedelta(days=1), day_of(end, zone)

    def at(minutes: int) -> Instant:
        days, minutes = divmod(minutes, DAY_MINUTES)
        return on_the_clock(day + timedelta(days=days), time(*divmod(minutes, 60)), zone)

    while day <= last:
        for weekday, opens, closes in parse_week(text):
            if weekday == day.weekday():
                yield at(opens), at(closes)
        day += timedelta(days=1)


def _minutes(hour: str, minute: str | None) -> int:
    minutes = int(hour) * 60 + int(minute or 0)
    if minute not in (None, "00", "15", "30", "45") or minutes > DAY_MINUTES:
        raise ValueError("Hours must begin and end on a quarter hour from 00:00 to 24:00.")
    return minutes


def _days(text: str) -> set[int]:
    days: set[int] = set()
    for item in re.split(r"[,+&/ ]+", re.sub(" ?- ?", "-", text.strip(" ,:")) or "daily"):
        ends = [_day(word) for word in GROUPS.get(item, item).split("-")]
        days |= {(ends[0] + later) % 7 for later in range((ends[-1] - ends[0]) % 7 + 1)}
    return days


def _day(word: str) -> int:
    word = word.rstrip(".")
    for day, names in enumerate(SPELLINGS):
        if len(word) > 1 and any(f"{name}s".startswith(word) for name in names):
            return day
    raise ValueError(f"“{word[:20]}” is not a day. {EXAMPLE}")
