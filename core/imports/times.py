"""Dates and times as people and spreadsheets write them."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from babel.dates import get_month_names, get_timezone_name
from dateutil import parser

from core.imports.errors import Ambiguous, BadValue

EXCEL_EPOCH = datetime(1899, 12, 30)  # noqa: DTZ001 - like Excel's dates, it has no zone
EXCEL_DAYS = range(30_000, 80_000)
UNIX_SECONDS = range(10**9, 5 * 10**9)
NUMERIC_DATE = re.compile(
    r"(?:[^\W\d]{2,10}\.?,? +)?(\d{1,4})([./-]) ?(\d{1,2})\2 ?(\d{1,4})\.?(?![\d:])[ ,T]*(.*)"
)
MONTH_LOCALES = ("de", "fr", "es")
CENTRAL_EUROPE = ZoneInfo("Europe/Berlin")


def _month_names(month: int) -> list[str]:
    return [
        get_month_names(width, "stand-alone", locale)[month].rstrip(".")
        for locale in MONTH_LOCALES
        for width in ("wide", "abbreviated")
    ]


class _ParserInfo(parser.parserinfo):
    JUMP = [*parser.parserinfo.JUMP, "uhr", "um", "de"]
    MONTHS: list[Any] = [
        (*english, *_month_names(month)) for month, english in enumerate(parser.parserinfo.MONTHS, start=1)
    ]
    MONTHS[2] += ("Mrz",)  # German Excel's abbreviation, which CLDR lacks


PARSER_INFO = _ParserInfo(dayfirst=True)
# CET, CEST and their German names. dateutil itself knows UTC, GMT and Z.
ZONES = {
    get_timezone_name(when, "short", locale=locale): timezone(when.utcoffset() or timedelta())
    for when in (datetime(2026, month, 1, tzinfo=CENTRAL_EUROPE) for month in (1, 7))
    for locale in ("en_GB", "de")
}


def parse_time(value: object, zone: tzinfo, date_order: str = "", *, is_end: bool = False) -> datetime:
    """Read a cell as a time. A date alone is its first moment, or with `is_end`, its end.

    A time without an offset is in `zone`.
    `date_order` is `day` or `month`, whichever comes first. Without it `03/04/2026` is Ambiguous.
    """
    try:
        when = _parse(value, date_order)
        if not isinstance(when, datetime):
            when = datetime.combine(when + timedelta(days=is_end), time())
        when.utcoffset()  # dateutil takes an offset of a day or more, which fails only when it is used.
    except BadValue:
        raise
    except (ValueError, OverflowError):
        raise BadValue("it is not a date; write it as 2026-04-13 18:00") from None
    if not (1999 <= when.year < 2100 or (is_end and when.date() == date(2100, 1, 1))):
        raise BadValue("it is not between the years 1999 and 2099")
    return when if when.tzinfo else when.replace(tzinfo=zone)


def date_order_in(text: str) -> str:
    """The order that this value proves, if it proves one."""
    match = NUMERIC_DATE.fullmatch(text)
    if not match or len(match[1]) > 2:
        return ""
    return "day" if int(match[1]) > 12 else "month" if int(match[3]) > 12 else ""


def _parse(value: object, date_order: str) -> date:
    """A datetime only if the value has a time of day."""
    if isinstance(value, date):
        return value
    text = " ".join(str(value).split()).lstrip("'")
    if re.fullmatch(r"\d{5}([.,]\d+)?|\d{10}(\.\d+)?|\d{13}", text):
        return _from_number(Decimal(text.replace(",", ".")))
    text = re.sub(r"(?<=\d\d )(\d{1,2})\.(\d\d)(?![\d.])", r"\1:\2", text)  # 18.30
    if day_end := re.fullmatch(r"(.*)[ T]24:00(?::00)?", text):
        return datetime.combine(_parse(day_end[1], date_order) + timedelta(days=1), time())
    with suppress(ValueError):
        return date.fromisoformat(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if match := NUMERIC_DATE.fullmatch(text):
        text = f"{_iso_day(match, date_order)} {match[5]}"
    if re.search(r"\d{4}[-/]\d\d?[-/]\d", text):
        return _parse_free_text(text, parser.parserinfo())
    if not re.search(r"[^\W\d]{3}", text):
        raise ValueError(text)
    return _parse_free_text(re.sub(r"^([^\W\d]{2,10})\.?, (?=\d)", "", text), PARSER_INFO)


def _from_number(number: Decimal) -> date:
    if int(number) in EXCEL_DAYS:
        when = EXCEL_EPOCH + timedelta(seconds=round(number * 86_400))
        return when if number % 1 else when.date()
    seconds = int(number) if int(number) in UNIX_SECONDS else int(number) // 1000
    return datetime.fromtimestamp(seconds, UTC)


def _iso_day(match: re.Match[str], assumed: str) -> str:
    first, second, third = int(match[1]), int(match[3]), int(match[4])
    if len(match[1]) == 4:
        return date(first, second, third).isoformat()
    # Dots put the day first wherever they are used.
    order = date_order_in(match[0]) or ("day" if match[2] == "." or first == second else assumed)
    if not order:
        raise Ambiguous("the day or the month could come first", "date_order")
    day, month = (first, second) if order == "day" else (second, first)
    return date(third + 2000 if len(match[4]) == 2 else third, month, day).isoformat()


def _parse_free_text(text: str, words: parser.parserinfo) -> date:
    """Parsed against two defaults, so that a missing part is noticed instead of filled in."""

    def offset(name: str | None, seconds: int | None) -> int | tzinfo | None:
        if seconds is not None or not name:
            return seconds
        if name not in ZONES:
            raise BadValue(f"the zone {name} could mean several; write an offset, such as +02:00")
        return ZONES[name]

    text = re.sub(r"(?i)\b(?:UTC|GMT) ?(?=[+-]\d)", "", text).removesuffix("Uhr")
    defaults = (datetime(2001, 1, 1), datetime(2002, 3, 3, 1))  # noqa: DTZ001
    first, second = (parser.parse(text, words, default=default, tzinfos=offset) for default in defaults)
    if first.date() != second.date():
        raise BadValue("its day, month or year is missing")
    return first if first == second else first.date()
