"""A search without the started jobs that only hold GPUs has the same problem as one with them."""

import random
from dataclasses import replace

import pytest

from core.slots import HOUR
from planner.engine import check
from planner.scheduling.advance import advance
from planner.scheduling.free_capacity import FreeCapacity
from planner.scheduling.scenario_builder import build_problem
from planner.scheduling.search import SolveLimits, search
from planner.scheduling.snapshot import TeamSnapshot
from tests.planner.scheduling.test_construction import (
    HOME,
    MORNING,
    busy_company,
    company,
    job,
    own_pool,
    planned,
    rented_pool,
    with_jobs,
)


def half_started():
    """Jobs 1 and 2 run, one of them rented. Jobs 3 and 4 have just arrived."""
    first = (job(pk, "batch", 16, 3, deadline=MORNING + 4 * HOUR) for pk in (1, 2))
    snapshot = planned(company([own_pool(1, HOME, 2), rented_pool(3, "on_demand", ["3", "3"])]), *first)
    snapshot = advance(replace(snapshot, now=MORNING + HOUR + 7)).snapshot()
    return with_jobs(snapshot, *(job(pk, "batch", 16, 1, deadline=MORNING + 3 * HOUR) for pk in (3, 4)))


def ids(problem):
    return [each.id for each in problem.scenario.jobs]


@pytest.mark.parametrize("seed", range(8))
def test_the_same_gpus_are_free_and_plans_cost_the_same_but_for_a_constant(seed):
    whole = build_problem(busy_company(random.Random(seed)))
    both = whole, whole.foreground
    free, free_in_part = (FreeCapacity(each.scenario, each.started).free for each in both)
    assert all((free[pool].clip(max=10**6) == free_in_part[pool].clip(max=10**6)).all() for pool in free)
    cost, cost_of_part = (check(each.scenario, each.current_plan).cost for each in both)
    assert cost == pytest.approx(cost_of_part + whole.background_score.cost)


def test_the_plan_its_bound_and_its_progress_count_the_started_jobs():
    problem, progress = build_problem(half_started()), []
    answer = search(problem, SolveLimits(0, 200, 1), (), on_progress=progress.append)
    assert (ids(problem.reduced()), ids(answer.problem)) == (["3", "4"], ["1", "2", "3", "4"])
    assert sorted(answer.placements) == [1, 2, 3, 4]
    score = check(problem.scenario, problem.slot_placements(answer.placements.values()))
    assert not score.violations and problem.background_score.cost > 0
    assert [answer.lower_bound, progress[-1].cost] == pytest.approx([score.cost] * 2)


def test_a_job_that_another_waits_for_stays_in_the_search():
    snapshot = with_jobs(half_started(), job(5, "training", 8, 1, after=(2,)))
    assert ids(build_problem(snapshot).reduced()) == ["2", "3", "4", "5"]


@pytest.mark.parametrize(("running_hours", "searched"), [(3, ["2"]), (400, ["1", "2"])])
def test_a_job_due_past_the_horizon_sees_the_whole_pool_if_it_is_never_free(running_hours, searched):
    snapshot = planned(company([own_pool(1, HOME, 2)]), job(1, "training", 16, running_hours))
    snapshot = advance(replace(snapshot, now=MORNING + HOUR)).snapshot()
    snapshot = with_jobs(snapshot, job(2, "batch", 16, 1, deadline=MORNING + 500 * HOUR))
    assert ids(build_problem(snapshot).reduced()) == searched


def test_all_jobs_stay_in_the_search_when_teams_have_shares():
    snapshot = replace(half_started(), teams={2: TeamSnapshot(2, "team2", 0.4, 0, (), ())})
    assert ids(build_problem(snapshot).reduced()) == ["1", "2", "3", "4"]
