from datetime import date, time

import pytest

from core.slots import SLOT, midnight, on_the_clock
from tests.company import ZONE, local


@pytest.mark.parametrize(
    ("day", "slots"), [(date(2026, 3, 3), 96), (date(2026, 3, 29), 92), (date(2026, 10, 25), 100)]
)
def test_a_day_has_as_many_slots_as_it_has_real_time(day, slots):
    assert midnight(day, ZONE, 1) - midnight(day, ZONE) == slots * SLOT


def test_a_time_that_the_clocks_skip_counts_as_the_end_of_the_skip():
    assert on_the_clock(date(2026, 3, 29), time(2, 30), ZONE) == local("2026-03-29 03:00").timestamp()
