"""Time for planning: an instant is whole seconds since 1970, and a slot is 15 minutes of real time.

Slots are numbered from 1970 too. Every time zone is a multiple of 15 minutes from UTC, so each local
midnight is the start of a slot, and a day has 92, 96 or 100 of them.
"""

from datetime import UTC, date, datetime, time, timedelta, tzinfo

Instant = int

HOUR = 3600
DAY = 24 * HOUR  # A length of time. Calendar days are found with `midnight`.
SLOT = 900
SLOT_HOURS = SLOT / HOUR
FOREVER: Instant = 4_102_444_800 * 2


def instant(when: datetime) -> Instant:
    return int(when.timestamp())


def instant_or_none(when: datetime | None) -> Instant | None:
    return None if when is None else instant(when)


def to_datetime(at: Instant) -> datetime:
    return datetime.fromtimestamp(at, UTC)


def slot_of(at: Instant) -> int:
    return at // SLOT


def slot_from(at: Instant) -> int:
    """The first slot that begins at or after `at`."""
    return -(-at // SLOT)


def round_up(at: Instant) -> Instant:
    return slot_from(at) * SLOT


def slots_for(minutes: int) -> int:
    return slot_from(minutes * 60)


def day_of(at: Instant, zone: tzinfo) -> date:
    return datetime.fromtimestamp(at, zone).date()


def midnight(day: date, zone: tzinfo, days_later: int = 0) -> Instant:
    return on_the_clock(day + timedelta(days=days_later), time(), zone)


def on_the_clock(day: date, clock: time, zone: tzinfo) -> Instant:
    """When local clocks first show `clock`. A time that they skip counts as the end of the skip."""
    wanted = datetime.combine(day, clock)
    at = instant(wanted.replace(tzinfo=zone))
    while datetime.fromtimestamp(at - SLOT, zone).replace(tzinfo=None) >= wanted:
        at -= SLOT
    return at
