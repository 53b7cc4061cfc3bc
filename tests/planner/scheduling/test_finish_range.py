import numpy as np
import pytest

from core.slots import FOREVER, HOUR, SLOT
from planner.scheduling.finish_range import finish_range

START, MEAN = 1_800_000_000, 10 * HOUR


@pytest.mark.parametrize("spread", [0.1, 0.4, 1.2])
@pytest.mark.parametrize("hours_run", [-5, 0, 6, 9.9])
def test_it_has_the_percentiles_of_sampled_jobs_that_have_run_as_long(spread, hours_run):
    seconds = MEAN * np.random.default_rng(1).lognormal(-(spread**2) / 2, spread, 400_000)
    sampled = np.percentile(seconds[seconds > hours_run * HOUR], [10, 90])
    found = finish_range(START, START + MEAN, MEAN, spread, START + round(hours_run * HOUR))
    assert [at - START for at in found] == pytest.approx(sampled, rel=0.02)


def test_a_pause_shifts_the_range_and_does_not_widen_it():
    unbroken = finish_range(START, START + MEAN, MEAN, 0.4, START)
    paused = finish_range(START, START + MEAN + 8 * HOUR, MEAN, 0.4, START)
    assert [at - 8 * HOUR for at in paused] == list(unbroken)


def test_the_rounding_of_a_short_run_to_its_slot_does_not_count():
    found = finish_range(START, START + SLOT, 120, 0.4, START)
    assert START < found.p10 < START + 120 < found.p90 < START + 240


def test_extremes_stay_between_now_and_the_end_of_time():
    now = START + 1000 * MEAN
    assert now <= finish_range(START, START + MEAN, MEAN, 0.01, now).p10
    assert finish_range(START, FOREVER, MEAN, 2, START).p90 == FOREVER


def test_a_certain_run_time_has_no_range():
    assert finish_range(START, START + MEAN, MEAN, 0, START) is None
