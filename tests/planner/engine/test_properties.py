"""Seeded random scenarios that use every field, against the checker and brute force."""

import os
from functools import cache

import pytest

from planner.engine import check, exact, parse_scenario, quota_plan, solve
from tests.planner.engine import brute_force
from tests.planner.engine.samples import random_document, with_sizes, with_teams, with_waiting

TINY = range(int(os.environ.get("TINY_SCENARIOS", 96)))


def random_day(seed, **size):
    """Half of the days have prices on waiting."""
    day = random_document(seed, **size)
    return with_waiting(day, seed) if seed % 4 >= 2 else day


@cache
def tiny(seed):
    scenario = parse_scenario(random_day(seed, num_jobs=3 + seed % 2, slots=6 - seed % 2))
    return scenario, brute_force.all_scores(scenario)


def assert_bound_holds(result, scores):
    assert result.lower_bound is not None
    assert result.lower_bound <= brute_force.least_cost(scores, result.score.tiers) * (1 + 1e-6) + 1e-6


@pytest.fixture
def without_cp_sat(monkeypatch):
    monkeypatch.setattr(exact, "MAX_JOBS", 0)


@pytest.mark.parametrize("seed", TINY)
def test_tiny_scenario_is_solved_to_its_proven_optimum(seed):
    scenario, scores = tiny(seed)
    result = solve(scenario, seconds=None, iterations=200_000, seed=seed)
    assert not check(scenario, result.placements).violations
    assert result.score.rank == pytest.approx(brute_force.optimum(scores), abs=1e-5)
    assert result.stopped_by == "optimal"
    assert_bound_holds(result, scores)


@pytest.mark.parametrize("seed", TINY)
@pytest.mark.usefixtures("without_cp_sat")
def test_relaxation_never_claims_more_than_brute_force_finds(seed):
    scenario, scores = tiny(seed)
    result = solve(scenario, seconds=None, iterations=3_000, seed=seed)
    assert not check(scenario, result.placements).violations
    assert_bound_holds(result, scores)
    if result.stopped_by == "optimal":
        assert result.score.rank == pytest.approx(brute_force.optimum(scores), rel=1e-6, abs=1e-5)


@pytest.mark.parametrize("seed", TINY[: len(TINY) * 2 // 3])
@pytest.mark.usefixtures("without_cp_sat")
def test_scan_finds_the_best_placement_of_a_single_job(seed):
    day = random_day(seed, num_jobs=1, slots=10, num_pools=2)
    for limit in ("rent_budget", "period_budgets"):
        day.pop(limit, None)
    day["jobs"][0].update(checkpointable=True, cost_ceiling=None, pinned=None)
    scenario = parse_scenario(day)
    scores = brute_force.all_scores(scenario)
    result = solve(scenario, seconds=None, iterations=1_000)
    assert result.score.rank == pytest.approx(brute_force.optimum(scores), abs=1e-5)
    assert_bound_holds(result, scores)


@pytest.mark.parametrize("seed", TINY[: len(TINY) // 4])
def test_small_scenario_gets_a_valid_plan_no_worse_than_the_quota_rule(seed):
    scenario = parse_scenario(random_day(seed, num_jobs=35, slots=30, num_pools=6))
    result = solve(scenario, seconds=None, iterations=15_000, seed=seed)
    quota = check(scenario, quota_plan(scenario))
    assert not check(scenario, result.placements).violations
    assert not quota.violations
    assert result.score.rank <= quota.rank


@pytest.mark.parametrize("seed", TINY[: len(TINY) * 2 // 3])
def test_tiny_scenario_with_choices_of_size_is_solved_to_its_proven_optimum(seed, monkeypatch):
    scenario = parse_scenario(with_sizes(random_day(seed, num_jobs=3, slots=5), seed))
    scores = brute_force.all_scores(scenario)
    result = solve(scenario, seconds=None, iterations=200_000, seed=seed)
    assert not check(scenario, result.placements).violations
    assert result.score.rank == pytest.approx(brute_force.optimum(scores), abs=1e-5)
    assert result.stopped_by == "optimal"
    monkeypatch.setattr(exact, "MAX_JOBS", 0)
    assert_bound_holds(solve(scenario, seconds=None, iterations=3_000, seed=seed), scores)


@pytest.mark.parametrize("seed", TINY[: len(TINY) // 6])
def test_small_scenario_with_choices_of_size_and_teams_gets_a_valid_plan(seed):
    day = with_sizes(random_day(seed, num_jobs=35, slots=30, num_pools=6), seed)
    scenario = parse_scenario(with_teams(day, seed) if seed % 2 else day)
    result = solve(scenario, seconds=None, iterations=15_000, seed=seed)
    assert not check(scenario, result.placements).violations
    assert not check(scenario, quota_plan(scenario)).violations
    sizes = {each.gpus == scenario.job_by_id[each.job].gpus for each in result.placements if each.gpus}
    assert False in sizes
