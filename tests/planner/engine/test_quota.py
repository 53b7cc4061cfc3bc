"""The comparison policy."""

from planner.engine import quota_plan
from tests.planner.engine.samples import cloud, job, pool, scenario


def places(jobs):
    pools = [pool(), pool("other", site="away"), cloud(), cloud("spot", purchase="spot")]
    return {each.job: (each.pool, each.runs[0][0]) for each in quota_plan(scenario(pools, jobs))}


def test_a_job_waits_up_to_an_hour_at_home():
    assert places([job("first", hours=1), job("second")])["second"] == ("own", 1)


def test_a_longer_wait_is_rented_as_spot_only_with_checkpoints():
    found = places([job("first"), job("plain"), job("saving", checkpointable=True)])
    assert (found["plain"], found["saving"]) == (("cloud", 0), ("spot", 0))


def test_experiments_go_last_and_stay_at_home():
    found = places([job("trial", kind="experiment", own_only=True), job("late", release=1)])
    assert found == {"trial": ("own", 3), "late": ("own", 1)}


def test_a_job_with_windows_takes_the_first_that_holds_it_whole():
    assert places([job(own_only=True, only_in=[[0, 1], [3, 6]])]) == {"job": ("own", 3)}
