"""The checker's verdicts, and that they agree with the scenario format's own checker."""

import random
import runpy
from pathlib import Path

import pytest

from planner.engine import (
    SlotPlacement,
    check,
    parse_scenario,
    placements_from_dict,
    plan_to_dict,
    quota_plan,
    read_scenario,
    solve,
)
from planner.engine.fields import read_json
from tests.planner.engine.samples import cloud, job, pool, random_document, scenario

REFERENCE = Path(__file__).parents[4] / "shared" / "scenarios"
OUR_FIELDS = {"pools", "start_at", "start_by", "only_in", "can_start", "instance_gpus"}


@pytest.fixture(scope="module")
def reference_check():
    if not (REFERENCE / "check_plan.py").exists():
        pytest.skip(f"the reference scenarios and their checker are not in {REFERENCE}")
    return runpy.run_path(str(REFERENCE / "check_plan.py"))["check"]


@pytest.mark.parametrize(
    ("fields", "runs", "problem"),
    [
        ({"release": 1}, [(0, 2)], "before its release"),
        ({}, [(0, 3)], "after its work is done"),
        ({}, [(0, 1), (2, 4)], "pauses more than 0 times"),
        ({"checkpointable": True, "max_pauses": 2}, [(0, 1), (2, 3)], "too short"),
        ({"min_memory_gb": 141}, [(0, 2)], "too little GPU memory"),
        ({"cost_ceiling": 15}, [(7, 8)], "ceiling"),
        ({"start_at": 1}, [(0, 2)], "must start in slot 1"),
        ({"start_by": 1}, [(2, 4)], "must start by slot 1"),
        ({"only_in": [[1, 5]]}, [(0, 2)], "outside the times"),
        ({}, [(5, 7)], "starts none"),
        ({}, [(7, 9)], "inside the horizon"),
    ],
)
def test_violation_names_its_job_and_pool(fields, runs, problem):
    gated = cloud(can_start=[1, 1, 1, 1, 1, 0, 1, 1])
    (violation,) = check(scenario([gated], [job(**fields)]), [SlotPlacement("job", "cloud", runs)]).violations
    assert (violation.job, violation.pool) == ("job", "cloud")
    assert problem in str(violation)


def test_overbooking_names_the_pool_and_overspending_nothing():
    problem = scenario([pool(gpus=4), cloud()], [job("a"), job("b")], rent_budget=1)
    plan = [SlotPlacement("a", "own", ((0, 2),)), SlotPlacement("b", "cloud", ((0, 2),))]
    assert [(each.job, each.pool) for each in check(problem, plan).violations] == [
        (None, "own"),
        (None, None),
    ]


@pytest.mark.parametrize("seed", range(40))
def test_random_placements_get_the_reference_checkers_verdict(reference_check, seed):
    day, dice = random_document(seed, num_jobs=5, slots=8), random.Random(seed)
    day.pop("period_budgets", None)
    for name in ("jobs", "pools"):
        day[name] = [{key: item[key] for key in item.keys() - OUR_FIELDS} for item in day[name]]
    problem = parse_scenario(day)
    for _ in range(100):
        edges = sorted(dice.sample(range(9), dice.choice([2, 2, 4])))
        runs = tuple(zip(edges[::2], edges[1::2], strict=True))
        plan = {each.job: each for each in quota_plan(problem) if problem.job_by_id[each.job].started}
        moved = dice.choice(problem.jobs).id
        plan.setdefault(moved, SlotPlacement(moved, dice.choice(problem.pools).id, runs))
        ours = check(problem, plan.values())
        if any("too short" in str(violation) for violation in ours.violations):
            continue  # The reference checker may divide by zero here.
        theirs = reference_check(day, plan_to_dict(plan.values()))
        assert bool(ours.violations) == bool(theirs["broken"])
        assert (list(ours.missed), list(ours.late_slots)) == (theirs["missed"], theirs["late_slots"])
        assert ours.cost == pytest.approx(theirs["cost"], abs=0.006)


@pytest.mark.parametrize("seed", range(15))
def test_plans_with_our_own_fields_pass_the_reference_checker(reference_check, seed):
    day = random_document(seed, num_jobs=20, slots=20, num_pools=5)
    result = solve(parse_scenario(day), seconds=None, iterations=5_000)
    assert not reference_check(day, plan_to_dict(result.placements, result.lower_bound))["broken"]


@pytest.mark.parametrize("name", ["tuesday", "tuesday-budget", "replan", "offpeak"])
def test_reference_scenario_gets_a_valid_plan_that_beats_the_quota_rule(reference_check, name):
    path = REFERENCE / f"{name}.json"
    problem = read_scenario(path)
    result = solve(problem, seconds=None, iterations=60_000)
    assert not reference_check(read_json(path), plan_to_dict(result.placements, result.lower_bound))["broken"]
    assert result.score.rank < check(problem, quota_plan(problem)).rank


SIZED = job(gpus=2, hours=3.24, gpu_choices=[2, 8], scaling_efficiency=0.9)


@pytest.mark.parametrize(
    ("pool_id", "gpus", "end", "problem"),
    [
        ("own", 8, 1, None),
        ("own", 2, 4, None),
        ("own", 8, 2, "holds GPUs after its work is done"),
        ("own", 4, 2, "needs one of its sizes as `gpus`: 2, 8"),
        ("own", None, 4, "needs one of its sizes as `gpus`: 2, 8"),
        ("cloud", 2, 4, None),
        ("cloud", 8, 1, "may not use 8 GPUs of cloud: the job would be split over unsuitable machines"),
    ],
)
def test_a_placement_has_one_of_the_jobs_sizes_and_the_time_that_it_takes(pool_id, gpus, end, problem):
    day = scenario([pool(), cloud(machine_gpus=4)], [SIZED])
    placements = placements_from_dict(plan_to_dict([SlotPlacement("job", pool_id, ((0, end),), gpus)]))
    score = check(day, placements)
    assert [each.problem for each in score.violations] == [problem] * bool(problem)
    assert problem or score.undone_value == pytest.approx(0)
