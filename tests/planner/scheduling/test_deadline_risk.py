"""The chance of a missed deadline, against sampled run times."""

import math
import random
from dataclasses import replace

import pytest

from core.slots import HOUR
from planner.scheduling.deadline_risk import miss_probability
from planner.scheduling.snapshot import JobSnapshot

# Ten hours on 8 GPUs of speed 2, due in twenty.
JOB = JobSnapshot(1, "", 1, "", "batch", 0, (1,), num_gpus=8, work=160, spread=0.4, deadline=20 * HOUR)


@pytest.mark.parametrize(("hours_done", "resumes"), [(0, 0), (0, 6), (9, 14), (15, 18)])
def test_it_is_the_share_of_the_run_times_still_possible_that_end_too_late(hours_done, resumes):
    rng = random.Random(1)
    drawn = (rng.lognormvariate(math.log(10) - 0.4**2 / 2, 0.4) for _ in range(40_000))
    late = [resumes + hours - hours_done > 20 for hours in drawn if hours > hours_done]
    found = miss_probability(JOB, 16 * hours_done, resumes * HOUR, 2)
    assert found == pytest.approx(sum(late) / len(late), rel=0.1)


def test_a_certain_run_time_fits_or_does_not():
    certain = replace(JOB, spread=0)
    assert [miss_probability(certain, 0, hours * HOUR, 2) for hours in (10, 11)] == [0, 1]


def test_a_deadline_that_has_passed_is_missed_and_none_cannot_be():
    assert miss_probability(JOB, 16, 21 * HOUR, 2) == 1
    assert miss_probability(replace(JOB, deadline=None), 16, 21 * HOUR, 2) == 0
