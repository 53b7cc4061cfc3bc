"""Rules mean what they mean to cron."""

from datetime import UTC, datetime
from itertools import islice

import pytest

from core.slots import instant
from planner.scheduling.recurrence import occurrences, rule_fault

SUNDAY = instant(datetime(2026, 3, 1, tzinfo=UTC))


def times(rule, number):
    return [datetime.fromtimestamp(at, UTC) for at in islice(occurrences(rule, UTC, SUNDAY), number)]


@pytest.mark.parametrize(
    ("days", "of_march"),
    [
        ("* * 1-1", [2, 9, 16]),
        ("* * MON-mon", [2, 9, 16]),
        ("* * 1-1/2", [2, 9, 16]),
        ("* * 1-1,3", [2, 4, 9]),
        *((f"* * {sunday}", [1, 8, 15]) for sunday in ("7", "7-7", "0-0", "sun-sun", "7-0", "sun-0")),
        ("* * 0-7", [1, 2, 3, 4, 5, 6, 7, 8]),
        ("* * 5-7", [1, 6, 7, 8]),
        ("* * sat-sun", [1, 7, 8, 14]),
        ("* * fri-mon", [1, 2, 6, 7]),
        ("* * 1-7/2", [1, 2, 4, 6, 8]),
        ("* * */3", [1, 4, 7, 8]),
        ("5-5 * *", [5]),
        ("*/10 * *", [1, 11, 21, 31]),
        ("13 * 1", [2, 9, 13, 16]),
        ("1-31 * 1", [1, 2, 3]),
        ("13 * 0-6", [1, 2, 3]),
        ("*/2 * 1", [9, 23]),
        ("1-7 * */7", [1]),
        ("L * *", [31]),
        ("* * 5#2", [13]),
        ("? * 1-1", [2, 9]),
    ],
)
def test_days(days, of_march):
    assert not rule_fault(rule := f"0 9 {days}")
    assert times(rule, len(of_march)) == [datetime(2026, 3, day, 9, tzinfo=UTC) for day in of_march]


@pytest.mark.parametrize(
    ("rule", "same"),
    [
        ("30-30 9-9 * * *", "30 9 * * *"),
        ("0 9 1 jun-jun *", "0 9 1 6 *"),
        ("0 9 1 12-12/3 *", "0 9 1 12 *"),
        ("0 22-2/2 * * *", "0 0,2,22 * * *"),
        ("59/15 23/2 * * *", "59 23 * * *"),
        ("0 0 1 nov-feb *", "0 0 1 1,2,11,12 *"),
    ],
)
def test_ranges_in_the_other_fields(rule, same):
    assert times(rule, 6) == times(same, 6)


@pytest.mark.parametrize(
    "rule", ["0 9 * * 8-8", "0 24-24 * * *", "0 9 * 0-0 *", "*/0 9 * * *", "5,r 9 * * *"]
)
def test_what_is_out_of_range_or_random_is_refused(rule):
    assert rule_fault(rule)


def test_a_stored_rule_whose_day_never_comes_has_no_times():
    assert rule_fault("0 9 30-30 2 *") and times("0 9 30-30 2 *", 1) == []
