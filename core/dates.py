"""Reading and writing dates in the time zone of the request."""

from datetime import datetime, timedelta

from django.utils import timezone
from django.utils.dateparse import parse_date

from core.slots import midnight, to_datetime
from core.text import moment

# By field, how long before the next day's midnight. A recurring job's time at that midnight must not count.
END_FIELDS = {
    **dict.fromkeys(("deadline", "valid_until", "ends_at", "released_at"), timedelta()),
    "repeats_until": timedelta(seconds=1),
}


def end_of_date(field: str, text: object) -> datetime | None:
    """The end of the day, if a date alone is typed as an end or a deadline. None for any other input."""
    try:
        day = parse_date(text.strip()) if field in END_FIELDS and isinstance(text, str) else None
        if day is None:
            return None
        return to_datetime(midnight(day, timezone.get_current_timezone(), 1)) - END_FIELDS[field]
    except (ValueError, OverflowError):  # The field's own check names the fault.
        return None


def local_moment(when: datetime, now: datetime | None = None) -> str:
    return moment(when, now, zone=timezone.get_current_timezone())
