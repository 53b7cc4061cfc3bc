"""sbatch's time limits and points in time."""

import re
from datetime import UTC, date, datetime, time, timedelta

from core.imports.errors import BadValue

LIMIT = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,6}){0,2})")
UNITS = ("seconds", "minutes", "hours", "days", "weeks")
NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
DAY = re.compile(
    r"(?P<word>today|tomorrow)|(?P<iso>\d{4}-\d\d?-\d\d?)"
    r"|(?P<month>\d\d?(?=[/.])|\d\d)[/.]?(?P<day>\d\d?)(?:[/.]?(?P<year>\d\d))?(?![\d:])"
)
CLOCK = re.compile(r"(\d\d?)(?::(\d\d)(?::(\d\d))?)? ?([ap]m)?")
EXAMPLES = "Write it as 16:00, 2027-03-01T16:00, tomorrow or now+2hours."


def limit_minutes(text: str) -> int | None:
    """Parse --time. Seconds are rounded up, and None stands for no limit."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return None
    if not (match := LIMIT.fullmatch(text)):
        raise BadValue("Write it as M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, such as 2:30:00.")
    parts = [int(part) for part in match[2].split(":")]
    if match[1] is None and len(parts) < 3:
        parts.insert(0, 0)
    hours, minutes, seconds = [*parts, 0, 0][:3]
    return (int(match[1] or 0) * 24 + hours) * 60 + minutes - (-seconds // 60) or None


def point_in_time(text: str, now: datetime, *, is_end: bool = False) -> datetime:
    """Parse --begin or --deadline in the zone of `now`. With `is_end`, a date means the end of that day."""
    text = text.strip().lower()
    try:
        return _from_now(text, now) if text.startswith("now") else _by_calendar(text, now, is_end)
    except (ValueError, OverflowError):
        raise BadValue(EXAMPLES) from None


def _from_now(text: str, now: datetime) -> datetime:
    if not (match := re.fullmatch(r"now(?: *\+ *(\d{1,9}) *([a-z]*))?", text)):
        raise ValueError(text)
    units = [unit for unit in UNITS if unit.startswith(match[2] or "s")]
    if not units:
        raise ValueError(text)
    # In UTC, so that an hour is an hour when the clocks change.
    return (now.astimezone(UTC) + timedelta(**{units[0]: int(match[1] or 0)})).astimezone(now.tzinfo)


def _by_calendar(text: str, now: datetime, is_end: bool) -> datetime:
    day = DAY.match(text)
    if day is None:
        at = datetime.combine(now.date(), _clock(text), now.tzinfo)
        return at if at > now else at + timedelta(days=1)
    rest = re.sub(r"^(t(?=\d)|[ -]+)", "", text[day.end() :])
    at = datetime.combine(_date(day, now.date()), _clock(rest) if rest else time(), now.tzinfo)
    if is_end and not rest:
        at += timedelta(days=1)
    return at.replace(year=at.year + 1) if day["month"] and not day["year"] and at <= now else at


def _date(day: re.Match[str], today: date) -> date:
    if day["word"]:
        return today + timedelta(days=day["word"] == "tomorrow")
    if day["iso"]:
        return date(*map(int, day["iso"].split("-")))
    return date(2000 + int(day["year"]) if day["year"] else today.year, int(day["month"]), int(day["day"]))


def _clock(text: str) -> time:
    if text in NAMED_HOURS:
        return time(NAMED_HOURS[text])
    match = CLOCK.fullmatch(text)
    if not match or not (match[2] or match[4]) or (match[4] and int(match[1]) > 12):
        raise ValueError(text)
    hour = int(match[1]) % 12 + 12 * (match[4] == "pm") if match[4] else int(match[1])
    return time(hour, int(match[2] or 0), int(match[3] or 0))
