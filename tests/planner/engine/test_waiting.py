"""Prices on waiting and on own GPUs, and jobs that are costed to their end."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.engine_days import make_day
from benchmarks.engine_queues import make_queue, short_solve
from planner.engine import SlotPlacement, check, parse_scenario, solve
from planner.scheduling.free_capacity import candidates_for
from tests.planner.engine.samples import cloud, job, pool, random_document, scenario, with_teams, with_waiting


def priced(name="job", gpus=8, hours=2, **fields):
    return job(name, gpus, hours, **{"value": 0, "wait_price": 1, "unplaced_cost": 1000} | fields)


def quick(day, **options):
    return solve(day, seconds=None, iterations=5_000, **options)


def places(day, **options):
    return {each.job: (each.pool, each.runs) for each in quick(day, **options).placements}


def score(day, pool_id, *runs):
    return check(day, [SlotPlacement("job", pool_id, runs)])


def test_waiting_counts_from_the_finish_on_the_fastest_pool():
    pools = [pool(), pool("fast", speed=2), pool("barred", speed=4, platform="rocm")]
    day = scenario(pools, [priced(hours=4, wait_price=3, cuda_only=True, checkpointable=True)], now=1)
    assert score(day, "fast", (1, 3)).cost == 0
    assert score(day, "own", (2, 6)).waiting_cost == 3 * 3
    assert score(day, "own", (6, 8)).waiting_cost == 3 * 7
    assert score(day, "own", (1, 3)).waiting_cost == 3 * 8
    assert check(day, []).cost == check(day, []).waiting_cost == 1000


def test_rent_counts_to_the_end_by_the_second_and_in_whole_instances():
    rented = cloud(price=[1] * 7 + [2], instance_gpus=8)
    found = score(scenario([rented], [priced(gpus=4, hours=2.25, wait_price=0)]), "cloud", (6, 8))
    assert (found.spend, found.steering_cost) == (4 * (1 + 2), 0)
    assert found.cost == pytest.approx(8 * (1 + 2 + 2) * 0.75)


def test_budgets_still_count_whole_slots():
    def is_placed(budget):
        return bool(places(scenario([cloud()], [priced(hours=0.1)], rent_budget=budget)))

    assert (is_placed(7.9), is_placed(8)) == (False, True)


def test_opportunity_price_is_paid_by_new_jobs_and_is_not_rent():
    own = pool(gpus=16, opportunity_price=[1] * 7 + [3])
    started = priced("started", pinned={"pool": "own", "runs": [[0, 2]]})
    new = priced(hours=3, release=6, opportunity_share=0.5, cost_ceiling=0)
    result = quick(scenario([own], [started, new], rent_budget=0))
    assert result.score.spend == 0
    assert result.score.cost == result.score.opportunity_cost == 8 * (1 + 3 + 3) * 0.5
    assert result.gap == 0


@pytest.mark.parametrize(("wait_price", "expected"), [(3.9, ("own", ((4, 6),))), (4.1, ("cloud", ((0, 2),)))])
def test_a_job_is_rented_once_waiting_costs_more(wait_price, expected):
    busy = job("busy", hours=4, pinned={"pool": "own", "runs": [[0, 4]]})
    assert places(scenario([pool(), cloud()], [busy, priced(wait_price=wait_price)]))["job"] == expected


@pytest.mark.parametrize("hours", [4, 20])
@pytest.mark.parametrize("runs", [((0, 1),), ((7, 8),)])
def test_work_is_not_put_off_at_equal_cost(hours, runs):
    day = scenario([cloud()], [priced(hours=hours, wait_price=0, checkpointable=True)], resume_slots=0)
    found = places(day, warm_start=[SlotPlacement("job", "cloud", runs)])
    assert found["job"] == ("cloud", ((0, min(hours, 8)),))


@pytest.mark.parametrize("last", [{}, {"deadline": 60}, {"due": 120}])
def test_a_chain_runs_back_to_back(last):
    jobs = [
        priced("a", hours=1),
        priced("b", hours=1, after=["a"]),
        priced("c", hours=1, after=["b"], **last),
    ]
    result = quick(scenario([pool(), cloud()], jobs, 72))
    assert [each.runs for each in result.placements] == [((0, 1),), ((1, 2),), ((2, 3),)]
    assert (result.score.cost, result.gap) == (1 + 2, 0)


def test_brief_solves_of_live_queues_come_close_to_long_ones():
    queues = [parse_scenario(make_queue(seed)) for seed in (0, 8, 16, 24, 29)]
    first, brief, long = (
        sum(short_solve(queue, iterations).score.cost for queue in queues) for iterations in (0, 500, 20_000)
    )
    assert brief < 1.04 * long < first / 1.1


@pytest.mark.parametrize("has_chain", [False, True])
def test_a_kept_plan_with_many_cheap_waits_has_a_useful_bound(has_chain):
    day = make_day("gangs", 100)
    day["jobs"] = [row for row in day["jobs"] if "throughput" not in row]
    for row in day["jobs"]:
        price = 0.05 if "deadline" in row else 1 + row["work"] / 24
        row |= {
            "value": 0,
            "target": None,
            "wait_price": price,
            "unplaced_cost": 24 * price + 2 * row["work"],
        }
    last = day["jobs"][-1]
    day["jobs"].append(last | {"id": "next", "after": [last["id"]] if has_chain else []})
    first = solve(parse_scenario(day), seconds=None, iterations=50_000, needs_bound=False)
    kept = {each.job: {"pool": each.pool, "start": each.runs[0][0]} for each in first.placements}
    for row in day["jobs"]:
        if row["id"] in kept:
            row["promised"] = kept[row["id"]] | {"move_cost": 2 * row["gpus"]}
    assert (
        solve(parse_scenario(day), seconds=None, iterations=100_000, warm_start=first.placements).gap < 0.15
    )


@pytest.mark.parametrize("seed", range(8))
def test_days_with_teams_and_chains_get_valid_plans(seed):
    day = parse_scenario(with_waiting(with_teams(random_document(seed, 25, 24, 4), seed), seed))
    assert not check(day, quick(day).placements).violations


@pytest.mark.parametrize("seed", range(8))
def test_a_candidates_objective_is_the_checkers(seed):
    day = parse_scenario(with_waiting(random_document(seed, 12, 8), seed))
    for each in day.jobs:
        if each.wait_price is None or each.started or each.throughput:
            continue
        alone = replace(day, jobs=(each,))
        for candidate in candidates_for(alone, each):
            scores = [check(alone, [candidate.at(start)]) for start in candidate.starts().tolist()]
            expected = np.array([found.cost + found.steering_cost - found.undone_value for found in scores])
            assert candidate.objectives(candidate.starts())[1] == pytest.approx(expected, abs=1e-5)
