from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from core.imports.errors import Ambiguous, BadValue
from core.imports.times import parse_time
from tests.company import ZONE, local


@pytest.mark.parametrize(
    ("name", "month"),
    [("janv.", 1), ("févr.", 2), ("Mrz", 3), ("Mär", 3), ("März", 3), ("mayo", 5), ("août", 8), ("Dez", 12)],
)
def test_german_french_and_spanish_months(name, month):
    assert parse_time(f"13 {name} 2026", UTC).date() == date(2026, month, 13)


@pytest.mark.parametrize("day", ["13.01.2026", "13 Jan 2026"])
@pytest.mark.parametrize(
    "time", ["18:00 MESZ", "18:00 CEST", "17:00 MEZ", "17:00 CET", "16:00 GMT", "16:00 Z"]
)
def test_a_zones_name_gives_its_offset_in_any_season(day, time):
    assert parse_time(f"{day} {time}", UTC) == datetime(2026, 1, 13, 16, tzinfo=UTC)


@pytest.mark.parametrize(
    "value",
    [
        *(
            "2026-04-13 18:00",
            "2026-04-13T16:00:00Z",
            "2026/04/13 18:00",
            "13.04.2026 18:00",
            "13/4/26 6:00 PM",
            "4/13/2026 18:00",
        ),
        *(
            "13 April 2026 18:00",
            "Mon, 13. April 2026, 18:00 Uhr",
            "Apr 13, 2026 6pm",
            "13-Apr-26 18:00",
            "13 avril 2026 18:00",
        ),
        *(
            "46125.75",
            "13.04.2026 18.00 Uhr",
            "16:00 UTC 2026-04-13",
            Decimal("46125.75"),
            "1776096000",
            "2026-04-13 16:00 UTC",
            "13.04.2026 19:00 GMT+3",
            datetime.fromisoformat("2026-04-13 18:00"),
        ),
    ],
)
def test_times(value):
    assert parse_time(value, ZONE) == local("2026-04-13 18:00")


@pytest.mark.parametrize(
    "value",
    ["soon", "April 2026", "13 April", "31.02.2026", "18:00", "12", "1926-04-13", "2026-04-13 9:00 IST"],
)
def test_a_time_that_is_incomplete_or_impossible_is_refused(value):
    with pytest.raises(BadValue):
        parse_time(value, ZONE)


def test_a_date_with_two_readings_needs_the_order():
    with pytest.raises(Ambiguous):
        parse_time("03/04/2026", ZONE)
    assert [parse_time("03/04/2026", ZONE, order).date() for order in ("day", "month")] == [
        date(2026, 4, 3),
        date(2026, 3, 4),
    ]
