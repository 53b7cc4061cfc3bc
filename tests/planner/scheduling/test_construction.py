"""Seeded random fleets with budgets, chains and urgent jobs: previews, suggestions and promises hold."""

import random
from dataclasses import replace
from datetime import UTC
from decimal import Decimal

import pytest

from core.money import to_cents
from core.slots import FOREVER, HOUR, SLOT
from fleet.snapshot import Fleet, NodeSnapshot, PoolSnapshot, RackSnapshot, SiteSnapshot
from fleet.tariff import Offer
from planner.scheduling.advance import advance
from planner.scheduling.construction import new_submission
from planner.scheduling.fast_path import start_ready_jobs
from planner.scheduling.lateness import estimated_delay
from planner.scheduling.placements import placement_of_runs
from planner.scheduling.preview import preview
from planner.scheduling.recheck import recheck
from planner.scheduling.rent import rent_of
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.scenario_builder import build_problem
from planner.scheduling.search import SolveLimits, search
from planner.scheduling.snapshot import JobSnapshot, Month, Rules, Snapshot, TeamSnapshot
from planner.scheduling.suggestions import cost_in_time, tried_changes

MORNING = 20_000 * 24 * HOUR + 9 * HOUR + 300
SHORT, NO_SEARCH = SolveLimits(0, 40, 1, False), SolveLimits(0, None, 1, False)
HOME, WEST = (SiteSnapshot(pk, name, name, True, 15, Decimal(0)) for pk, name in ((1, "home"), (2, "west")))
CLOUD = SiteSnapshot(3, "cloud", "cloud", False, 15, Decimal("0.02"))


def own_pool(pk, site, nodes, speed=2.0):
    rack = RackSnapshot(
        pk, "", 8 * nodes, nodes=tuple(NodeSnapshot(100 * pk + n, pk, "", 8) for n in range(nodes))
    )
    return PoolSnapshot(pk, f"own{pk}", f"own{pk}", site, f"type{pk}", 80, "cuda", speed, "own", (rack,))


def rented_pool(pk, purchase, prices):
    edges = [0, MORNING - 300 + 5 * HOUR, FOREVER]
    offers = tuple(
        Offer(10 * pk + at, edges[at], edges[at + 1], Decimal(price), Decimal(0), 8, None)
        for at, price in enumerate(prices)
    )
    return PoolSnapshot(pk, purchase, purchase, CLOUD, "type1", 80, "cuda", 2.0, purchase, offers=offers)


def company(pools, rules=None, teams=None):
    fleet = Fleet({site.id: site for site in (HOME, WEST, CLOUD)}, {pool.id: pool for pool in pools})
    return Snapshot(MORNING, UTC, "EUR", rules or Rules(move_price=3), fleet, {}, teams=teams or {})


def random_company(dice):
    pools = [
        own_pool(1, HOME, dice.choice([4, 6, 8])),
        own_pool(2, WEST, dice.choice([2, 4]), dice.choice([1.0, 2.0])),
        rented_pool(3, "on_demand", ["3", dice.choice(["2", "3"])]),
        rented_pool(4, "spot", ["1.2", dice.choice(["0.8", "1.6"])]),
    ]
    rules = Rules(move_price=3, daily_rent_budget=dice.choice([None, Decimal(300), Decimal(900)]))
    month = Month(0, FOREVER, Decimal(dice.choice([150, 600])), Decimal(0))
    teams = {1: TeamSnapshot(1, "team1", 0, 0, (month,), tuple(range(1, 100)))}
    teams[2] = TeamSnapshot(2, "team2", dice.choice([0, 0.4]), 0, (), ())
    return company(pools, rules, teams)


def job(pk, kind, gpus, hours, now=MORNING, team=2, **fields):
    fields = {"release": now, "value": 1.0, "own_only": kind == "experiment", **fields}
    return JobSnapshot(
        pk, kind, team, f"team{team}", kind, data_sites=(1,), num_gpus=gpus, work=2 * gpus * hours, **fields
    )


def inference(pk, gpus, start, hours, **fields):
    times = {"release": start, "deadline": start + hours * HOUR}
    return job(pk, "inference", 0, 0, throughput=2.0 * gpus, priority=1, **times, **fields)


def random_job(pk, snapshot, dice):
    now, kind = (
        snapshot.now,
        dice.choice(["experiment", "experiment", "training", "batch", "batch", "urgent"]),
    )
    if dice.random() < 0.12:
        return inference(pk, dice.choice([4, 16]), (now // SLOT + dice.randint(1, 12)) * SLOT, 3)
    fields = {"team": dice.choice([1, 2]), "checkpointable": dice.random() < 0.3}
    fields |= {"preemptible": fields["checkpointable"], "spread": dice.choice([0, 0.4])}
    fields |= {"data_gb": dice.choice([0, 0, 500]), "sites": dice.choice([None, None, frozenset([1])])}
    if kind == "urgent":
        fields |= {"urgent": True, "priority": 2}
    if kind == "batch" or (kind == "urgent" and dice.random() < 0.5):
        fields["deadline"] = now + dice.choice([3, 5, 9]) * HOUR
        fields["cost_ceiling"] = dice.choice([None, None, Decimal(60)])
    if (earlier := [each.id for each in snapshot.jobs.values() if each.is_open]) and dice.random() < 0.25:
        fields["after"] = (dice.choice(earlier),)
    gpus, hours = dice.choice([2, 5, 8, 16, 32]), dice.choice([0.1, 1, 2, 4])
    return job(pk, kind.replace("urgent", "finetune"), gpus, hours, now, **fields)


def with_jobs(snapshot, *jobs):
    return replace(snapshot, jobs={**snapshot.jobs, **{each.id: each for each in jobs}})


def known(snapshot):
    return {(each.id, each.revision) for each in snapshot.jobs.values()}


def planned(before, *jobs, effort=SHORT):
    """The first plan after those jobs arrive, made and checked as live planning does."""
    snapshot = with_jobs(before, *jobs)
    new = new_submission(snapshot, known(before))
    answer = search(build_problem(snapshot), effort, snapshot.placements.values(), submitted=new)
    checked = recheck(snapshot, answer.placements, known(snapshot))
    assert not checked.unplaceable and not checked.score.violations
    return replace(snapshot, placements=checked.placements)


def submitted(before, new, effort=SHORT):
    """As the workers take a submission: the fast path, the first plan, and the fast path again."""
    working = WorkingCopy(with_jobs(before, new))
    start_ready_jobs(working, known(before))
    snapshot = working.snapshot()
    if snapshot.jobs[new.id].is_waiting:
        working = WorkingCopy(planned(before, new, effort=effort))
        start_ready_jobs(working, known(working.before))
    return working.snapshot()


def settled(snapshot):
    """Once no job is left that the fast path would start, or that the plan does not know."""
    while True:
        working = WorkingCopy(planned(snapshot))
        start_ready_jobs(working, known(working.before))
        if (snapshot := working.snapshot()) == working.before:
            return snapshot


def outcome(snapshot, facts):
    """The job's placement: that of its runs if it has started."""
    if runs := snapshot.open_runs_of(facts.id):
        return replace(placement_of_runs(facts, runs), started=False)
    return snapshot.placements[facts.id]


def busy_company(dice):
    snapshot = empty = random_company(dice)
    for pk in range(1, 15):
        snapshot = with_jobs(snapshot, random_job(pk, snapshot, dice))
    snapshot = planned(empty, *snapshot.jobs.values())
    return settled(advance(replace(snapshot, now=snapshot.now + dice.choice([0, 20, 70]) * 60)).snapshot())


def rent_in(snapshot, facts):
    return to_cents(rent_of(snapshot.jobs[facts.id], snapshot))


@pytest.mark.parametrize("seed", range(12))
def test_a_job_gets_what_the_preview_said_and_each_suggestion_its_gain(seed):
    dice, compared = random.Random(seed), 0
    snapshot = busy_company(dice)
    for pk in range(20, 26):
        new = random_job(pk, snapshot, dice)
        likely = preview(snapshot, [new], snapshot.placements).likely
        cost = cost_in_time(likely)
        for suggestion, changed in tried_changes(snapshot, new, snapshot.placements, cost):
            edited = submitted(snapshot, changed)
            assert not estimated_delay(changed, outcome(edited, changed), edited)
            assert cost is None or rent_in(edited, changed) <= cost - suggestion.saves < cost
        snapshot = submitted(snapshot, new, effort=dice.choice([SHORT, NO_SEARCH]))
        if likely:
            placement, compared = outcome(snapshot, new), compared + 1
            pool = snapshot.fleet.pools[placement.pool_id].name
            assert (pool, placement.start, rent_in(snapshot, new)) == (likely.pool, likely.start, likely.cost)
        snapshot = settled(snapshot)
    assert compared >= 2


@pytest.mark.parametrize("seed", range(12))
def test_without_a_search_feasible_inference_pins_and_urgent_jobs_are_placed(seed):
    """The three fit the home site side by side, whose GPUs and all budgets are booked by other work."""
    dice = random.Random(seed)
    snapshot = random_company(dice)
    others = [replace(random_job(pk, snapshot, dice), urgent=False) for pk in range(1, 25)]
    snapshot = planned(snapshot, *(each for each in others if each.throughput is None))
    soon, home = MORNING - 300 + SLOT, frozenset([1])
    service = inference(30, 8, soon + dice.randint(0, 4) * SLOT, 4, sites=home)
    pin = job(31, "experiment", 8, 2, pinned_pool_id=1, pinned_start=soon + dice.randint(0, 8) * SLOT)
    urgent = job(32, "finetune", 16, 2, urgent=True, priority=2, sites=home, deadline=soon + 2 * HOUR)
    working = WorkingCopy(planned(snapshot, service, pin, urgent, effort=NO_SEARCH))
    start_ready_jobs(working, known(working.before))
    after = working.snapshot()
    assert all(after.placement_of(after.jobs[each.id]) for each in (service, pin))
    placements = {each.id: outcome(after, each) for each in (service, pin, urgent)}
    assert (placements[30].start, placements[30].finish) == (service.release, service.deadline)
    assert (placements[31].pool_id, placements[31].start) == (1, pin.pinned_start)
    assert placements[32].finish <= urgent.deadline


@pytest.mark.parametrize("effort", [SHORT, NO_SEARCH])
@pytest.mark.parametrize("is_urgent", [False, True])
def test_inference_and_urgent_jobs_are_not_rented_while_experiments_get_their_gpus(effort, is_urgent):
    snapshot = company([own_pool(1, HOME, 4), rented_pool(3, "on_demand", ["0.1", "0.1"])])
    start = MORNING - 300 + HOUR
    first = job(1, "finetune", 32, 3, urgent=True, priority=2, release=start, deadline=start + 4 * HOUR)
    experiments = [job(pk, "experiment", 32, 6, value=50.0) for pk in range(2, 12)]
    plan = planned(snapshot, first if is_urgent else inference(1, 32, start, 3), *experiments, effort=effort)
    assert (plan.placements[1].pool_id, plan.placements[1].start) == (1, start)


def test_a_preview_knows_the_budget():
    pools = [own_pool(1, HOME, 1), rented_pool(3, "on_demand", ["3", "3"])]
    large = job(1, "batch", 32, 2, deadline=MORNING + 4 * HOUR)
    assert preview(company(pools), [large], {}).likely.cost == 192
    assert preview(company(pools, Rules(daily_rent_budget=Decimal(50))), [large], {}).likely is None


def test_a_chains_preview_counts_the_rent_that_it_brings_on_the_jobs_before_it():
    snapshot = company([own_pool(1, HOME, 4), rented_pool(3, "on_demand", ["3", "3"])])
    service = inference(1, 32, MORNING - 300 + SLOT, 8, sites=frozenset([1]))
    snapshot = planned(snapshot, service, job(2, "batch", 32, 2, deadline=MORNING + 14 * HOUR))
    assert snapshot.placements[2].cost == 0
    follower = job(3, "batch", 8, 1, deadline=MORNING + 5 * HOUR, after=(2,))
    likely = preview(snapshot, [follower], snapshot.placements).likely
    assert (likely.cost, likely.chain_cost, likely.late_seconds) == (24, 192, 0)
    assert planned(snapshot, follower).placements[2].cost == 192


def test_many_urgent_jobs_all_get_a_place_without_a_search():
    snapshot = planned(company([own_pool(1, HOME, 4)]), *(job(pk, "experiment", 32, 6) for pk in range(1, 9)))
    urgent = [job(pk, "finetune", 8, 1, urgent=True, priority=2) for pk in range(10, 34)]
    placements = planned(snapshot, *urgent, effort=NO_SEARCH).placements
    assert max(placements[each.id].finish for each in urgent) == MORNING - 300 + SLOT + 6 * HOUR


def test_a_run_may_span_midnight_to_fit_the_daily_budget():
    pools = [own_pool(1, HOME, 1), rented_pool(3, "on_demand", ["3", "3"])]
    large = job(1, "batch", 32, 2, deadline=MORNING + 20 * HOUR)
    likely = preview(company(pools, Rules(daily_rent_budget=Decimal(96))), [large], {}).likely
    assert (likely.start, likely.cost) == (MORNING - 300 + 14 * HOUR, 192)
