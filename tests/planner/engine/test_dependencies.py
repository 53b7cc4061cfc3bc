"""Jobs that wait for others."""

import pytest

from planner.engine import ScenarioError, SlotPlacement, check, parse_scenario, quota_plan, solve
from tests.planner.engine import brute_force
from tests.planner.engine.samples import cloud, job, pool, random_document, scenario, with_teams, with_waiting


def plan(day, **options):
    result = solve(day, seconds=None, iterations=3_000, **options)
    assert not check(day, result.placements).violations
    return result, {placement.job: placement for placement in result.placements}


def chain(**last):
    return [job("a", value=0), job("b", value=0, after=["a"]), job("c", after=["b"], **last)]


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        ([job("a", after=["b"])], r'jobs\[0\].after\[0\]: there is no job "b"'),
        ([job("a", after=["a"])], r"jobs\[0\].after: forms a cycle"),
        ([job("a", after=["b"]), job("b", after=["a"])], r'after: forms a cycle: "a" after "b" after "a"'),
    ],
)
def test_unknown_jobs_and_cycles_are_refused(jobs, message):
    with pytest.raises(ScenarioError, match=message):
        scenario([pool()], jobs)


@pytest.mark.parametrize("first", [[], [[0, 1]], [[1, 3]]])
def test_checker_refuses_a_start_before_the_job_ahead_has_completed(first):
    day = scenario([pool(gpus=16)], [job("a", checkpointable=True), job("b", after=["a"])])
    placements = [
        SlotPlacement("b", "own", ((2, 4),)),
        *([SlotPlacement("a", "own", first)] if first else []),
    ]
    assert [violation.job for violation in check(day, placements).violations] == ["b"]


def test_last_deadline_pulls_the_chain_forward_and_rents_if_need_be():
    busy = job("busy", pinned={"pool": "own", "runs": [[0, 2]]})
    result, placed = plan(scenario([pool(), cloud()], [busy, *chain(deadline=6)]))
    assert [(placed[name].pool, placed[name].runs) for name in "abc"] == [
        ("cloud", ((0, 2),)),
        ("own", ((2, 4),)),
        ("own", ((4, 6),)),
    ]
    assert result.lower_bound <= result.score.cost == 16


def test_chain_goes_before_a_less_important_deadline():
    rival = job("rival", deadline=2, priority=3)
    result, _ = plan(scenario([pool()], [rival, *chain(deadline=6)]))
    assert list(result.score.late_jobs) == ["rival"]


def test_data_is_copied_while_the_jobs_ahead_run():
    sites = [{"id": "home", "copy_slots": 0}, {"id": "away", "copy_slots": 4}]
    jobs = [
        job("first", value=0),
        job("left", value=0, after=["first"]),
        job("right", value=0, after=["first"]),
        job("last", after=["left", "right"], deadline=5),
    ]
    result, placed = plan(scenario([pool(gpus=16), pool("fast", site="away", speed=2)], jobs, sites=sites))
    assert (placed["last"].pool, placed["last"].runs) == ("fast", ((4, 5),))
    assert not result.score.late_jobs


def test_overrun_pushes_the_rest_of_a_stale_plan_back():
    pools = [pool(gpus=24), cloud(speed=2, price=9)]
    before, _ = plan(scenario(pools, chain(deadline=6)))
    overrun = job("a", hours=3, pinned={"pool": "own", "runs": [[0, 3]]})
    result, placed = plan(scenario(pools, [overrun, *chain(deadline=6)[1:]]), warm_start=before.placements)
    assert placed["b"].runs[0][0] == 3
    assert not result.score.late_jobs


def test_job_waits_while_the_one_ahead_runs_past_the_horizon():
    endless = job("a", hours=20, pinned={"pool": "own", "runs": [[0, 8]]})
    day = scenario([pool(gpus=24)], [endless, *chain(deadline=8)[1:]])
    assert list(plan(day)[1]) == [placement.job for placement in quota_plan(day)] == ["a"]


def test_date_past_the_horizon_pulls_the_chain_too():
    result, _ = plan(scenario([cloud()], [job("a", value=0), job("b", 8, 6, value=0, after=["a"], due=9)]))
    assert not result.score.late_jobs


@pytest.mark.parametrize("seed", range(20))
def test_tiny_chains_are_as_punctual_as_brute_force_and_the_bound_holds(seed):
    document = with_teams(random_document(seed, 3, 5, 2), seed, fairness=False)
    day = parse_scenario(with_waiting(document, seed) if seed >= 12 else document)
    result, _ = plan(day)
    scores = brute_force.all_valid(day)
    assert result.score.tiers == min(score.tiers for score in scores)
    least = min(score.cost for score in scores if score.tiers <= result.score.tiers)
    assert (result.lower_bound or 0) <= least + 1e-5
