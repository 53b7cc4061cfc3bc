"""What `solve` promises its callers."""

import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from benchmarks.engine_days import STYLES, make_day
from planner.engine import ScenarioError, SlotPlacement, check, parse_scenario, quota_plan, solve
from tests.planner.engine.samples import cloud, job, pool, scenario


def quick(problem, iterations=20_000, **options):
    return solve(problem, seconds=None, iterations=iterations, **options)


def places(problem, **options):
    return {each.job: (each.pool, each.runs) for each in quick(problem, **options).placements}


@pytest.fixture(scope="module")
def day():
    return parse_scenario(make_day("tiny", 1))


def test_importing_the_engine_loads_no_heavy_library():
    code = "import sys, planner.engine; sys.exit(bool({'numba', 'ortools', 'django'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("pools", [[], [pool()]])
@pytest.mark.parametrize("jobs", [[], [job(gpus=16, deadline=4)], [job(release=99)]])
def test_nothing_to_place_gives_an_empty_optimal_plan(pools, jobs):
    problem = scenario(pools, jobs)
    result = quick(problem)
    assert (result.placements, result.stopped_by, result.gap) == ((), "optimal", 0)
    assert quota_plan(problem) == ()


def test_same_seed_and_iterations_repeat_exactly(day):
    first, second = (quick(day, 100_000, seed=3) for _ in range(2))
    assert (first.placements, first.lower_bound) == (second.placements, second.lower_bound)
    assert first.stopped_by == "iterations"


@pytest.mark.parametrize("limit", [{"seconds": 0}, {"seconds": None, "iterations": 0}])
def test_no_effort_still_gives_a_valid_plan(day, limit):
    assert not solve(day, **limit).score.violations


@pytest.mark.parametrize("workers", [1, 3])
def test_any_number_of_workers_will_do(day, workers):
    assert quick(day, 100_000, workers=workers).gap < 0.2


def test_a_solve_needs_a_limit(day):
    with pytest.raises(ValueError, match="seconds or iterations"):
        solve(day, seconds=None)


def test_cancel_returns_the_best_so_far_and_callbacks_run_on_the_calling_thread(day):
    threads, stages = set(), []

    def cancelled():
        threads.add(threading.current_thread())
        return "settle" in stages or "polish" in stages

    def on_progress(progress):
        threads.add(threading.current_thread())
        stages.append(progress.stage)

    result = quick(day, 10**12, cancelled=cancelled, on_progress=on_progress)
    assert (result.stopped_by, result.score.violations) == ("cancelled", ())
    assert threads == {threading.current_thread()}
    assert [progress.stage for progress in result.history] == stages
    assert result.history[-1].cost == result.score.cost


def test_a_failing_callback_stops_the_workers(day):
    def fail(progress):
        raise KeyError

    with pytest.raises(KeyError):
        quick(day, 10**12, on_progress=fail)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("engine")]


def test_result_is_never_worse_than_a_valid_warm_start(day):
    good = quick(day, 100_000)
    assert quick(day, 10, warm_start=good.placements, seed=1).score.rank <= good.score.rank


def test_stale_warm_start_is_repaired():
    problem = scenario([pool()], [job("a", deadline=4), job("b", deadline=4), job("c", release=4)])
    stale = [
        SlotPlacement("a", "own", ((0, 2),)),
        SlotPlacement("b", "own", ((1, 3),)),
        SlotPlacement("c", "gone", ((4, 6),)),
        SlotPlacement("c", "own", ((7, 3),)),
        SlotPlacement("gone", "own", ((4, 6),)),
    ]
    score = quick(problem, warm_start=stale).score
    assert (score.violations, score.missed, score.cost) == ((), (0, 0, 0), 0)


def test_pinned_jobs_that_do_not_fit_are_refused_by_field():
    pinned = {"pool": "own", "runs": [[0, 2]]}
    with pytest.raises(ScenarioError, match=r"pools\[0\].gpus"):
        quick(scenario([pool()], [job("a", pinned=pinned), job("b", pinned=pinned)]))


def test_ties_go_to_no_pause_the_earlier_start_and_the_home_site():
    pools = [pool("away", site="away"), pool("home")]
    warm_start = [SlotPlacement("job", "away", ((2, 3), (4, 6)))]
    problem = scenario(pools, [job(release=1, checkpointable=True)])
    assert places(problem, warm_start=warm_start) == {"job": ("home", ((1, 3),))}


def test_a_promise_is_kept_unless_moving_saves_more_than_it_costs():
    def place(move_cost):
        promised = {"pool": "cloud", "start": 3, "move_cost": move_cost}
        return places(scenario([pool(), cloud()], [job(promised=promised)]))["job"]

    assert place(17) == ("cloud", ((3, 5),))
    assert place(15) == ("own", ((0, 2),))


def test_an_urgent_job_goes_before_important_ones_but_not_before_inference():
    jobs = [job("important", deadline=2), job("urgent", deadline=2, priority=3, urgent=True)]
    assert places(scenario([pool()], jobs))["urgent"] == ("own", ((0, 2),))
    jobs.append(job("inference", throughput=8, deadline=2, priority=1))
    assert places(scenario([pool()], jobs))["inference"] == ("own", ((0, 2),))


def test_a_planners_pin_is_kept_at_any_cost():
    problem = scenario([pool(), cloud(price=99)], [job(pools=["cloud"], start_at=5)])
    assert places(problem) == {"job": ("cloud", ((5, 7),))}


def test_a_job_that_must_start_by_a_slot_is_not_left_to_a_later_plan():
    pools, fields = [cloud(price=[9, 8, 7, 6, 5, 4, 3, 2])], {"due": 100, "value": 0}
    assert places(scenario(pools, [job(**fields)])) == {}
    assert places(scenario(pools, [job(**fields, start_by=3)])) == {"job": ("cloud", ((3, 5),))}


def test_a_job_due_after_the_horizon_starts_in_time():
    problem = scenario([cloud()], [job(hours=10, due=13, value=0)])
    assert places(problem)["job"][1][0][0] <= 3


def test_runs_start_only_where_the_pool_allows_but_own_inference_is_exempt():
    gated = pool(gpus=16, can_start=[0, 0, 0, 1, 0, 0, 0, 0])
    found = places(scenario([gated], [job(), job("inference", throughput=8, deadline=2, priority=1)]))
    assert found == {"job": ("own", ((3, 5),)), "inference": ("own", ((0, 2),))}


@pytest.mark.parametrize("limit", ["cost_ceiling", "period_budgets"])
def test_ceilings_and_budgets_count_whole_instances(limit):
    def placed(amount):
        ceiling = {limit: amount} if limit == "cost_ceiling" else {}
        budget = {} if ceiling else {limit: [{"end": 8, "amount": amount}]}
        problem = scenario([cloud(instance_gpus=8)], [job(gpus=1, hours=8, deadline=8, **ceiling)], **budget)
        return len(quick(problem).placements), len(quota_plan(problem))

    assert (placed(63), placed(64)) == ((0, 0), (1, 1))


@pytest.mark.parametrize("max_pauses", [1, 2, 5, 7, 20])
def test_a_job_pauses_as_often_as_it_may_to_dodge_dear_slots(max_pauses):
    pauses = max_pauses
    slots = 2 * pauses + 1
    jobs = [job(gpus=1, hours=pauses + 1, deadline=slots, checkpointable=True, max_pauses=max_pauses)]
    problem = scenario([cloud(price=[1 + 9 * (slot % 2) for slot in range(slots)])], jobs, slots)
    result = quick(replace(problem, resume_slots=0))
    assert result.score.cost == pytest.approx(pauses + 1)
    assert result.gap == 0


def test_slot_prices_are_per_gpu_hour_and_zero_where_there_is_room():
    jobs = [job(f"job-{number}", gpus=1, hours=1, deadline=2) for number in range(40)]
    problem = scenario([pool(), cloud(price=3)], jobs, slot_minutes=30)
    prices = quick(problem).slot_prices
    assert sum(prices["own"][:2]) / 2 == pytest.approx(3, rel=0.05)
    assert prices["own"][2:] == pytest.approx([0] * 6, abs=0.01)
    assert prices["cloud"] == [0] * 8


@pytest.mark.parametrize("style", [name for name in STYLES if name != "large"])
def test_generated_day_beats_the_quota_rule(style):
    problem = parse_scenario(make_day(style, 100))
    result = quick(problem, 40_000)
    assert not check(problem, result.placements).violations
    assert result.score.rank < check(problem, quota_plan(problem)).rank


def test_twice_the_effort_gives_no_worse_a_plan():
    problem = parse_scenario(make_day("gangs", 100))
    assert quick(problem, 110_000).score.cost < quick(problem, 55_000).score.cost * 1.005


def test_a_run_is_shifted_or_cut_to_suit_the_budgets():
    long_job = job(gpus=1, hours=60, checkpointable=True)
    daily = [{"end": 50, "amount": 20}, {"end": 100, "amount": 40}]
    assert quick(scenario([cloud()], [long_job], 100, period_budgets=daily)).score.cost == 60
    assert places(scenario([cloud()], [long_job], 100, rent_budget=25)) == {"job": ("cloud", ((0, 25),))}


def test_a_job_limited_to_nights_pauses_between_them():
    nights = [[24 * night, 24 * night + 6] for night in range(5)]
    limited = job(hours=21, deadline=120, checkpointable=True, max_pauses=5, only_in=nights)
    assert places(scenario([pool()], [limited], 120))["job"][1] == tuple(map(tuple, nights[:4]))
