"""Seeded random days on a crowded pool, with no database: no node, GPU or slice is handed out twice."""

import random
from collections import Counter
from dataclasses import replace
from datetime import UTC
from decimal import Decimal

import pytest

from benchmarks.packing import measure
from core.slots import HOUR, SLOT
from fleet.sharing.setups import Setup
from fleet.sharing.slices import Mode, Size
from fleet.snapshot import (
    Downtime,
    Drain,
    Fleet,
    NodeSnapshot,
    PoolSnapshot,
    RackSnapshot,
    SharingSnapshot,
    SiteSnapshot,
)
from planner.scheduling.advance import advance
from planner.scheduling.durations import planned_runs
from planner.scheduling.recheck import recheck
from planner.scheduling.scenario_builder import build_problem
from planner.scheduling.search import SolveLimits, search
from planner.scheduling.snapshot import JobSnapshot, Rules, Snapshot

MIDNIGHT = 20_000 * 24 * HOUR
SITE = SiteSnapshot(1, "home", "Home", True, 0, Decimal(0))
SIZES = [[8, 8, 8], [8, 4, 2], [8, 2, 1]]
SETUPS = {
    1: Setup(Mode.MIG, {"3g.40gb": 1, "1g.10gb": 4}, 1, 1.0),
    2: Setup(Mode.TIME_SLICING, {}, 2, 1.25),
    3: Setup(Mode.MIG_TIME_SLICING, {"3g.40gb": 2}, 2, 1.25),
}
GROUPS = tuple(
    SharingSnapshot(pk, tuple(setup.kinds("H100", 80)), frozenset([1]) if pk == 2 else None)
    for pk, setup in SETUPS.items()
)


def random_racks(dice):
    racks = []
    for pk, sizes in enumerate(SIZES, start=1):
        start = MIDNIGHT + dice.randrange(4, 40) * SLOT + dice.choice([0, 200])
        outages = [Downtime(start, start + HOUR, dice.random() < 0.5)] * (dice.random() < 0.5)
        drains = [Drain(10 * pk, 3, start - HOUR, start + 3 * HOUR, False)] * (dice.random() < 0.3)
        nodes = tuple(NodeSnapshot(10 * pk + at, pk, "", size) for at, size in enumerate(sizes))
        racks.append(
            RackSnapshot(pk, "", sum(sizes), outages=tuple(outages), drains=tuple(drains), nodes=nodes)
        )
    return racks


def cut_anew(racks, dice):
    groups = dict(zip(dice.sample([11, 21, 22, 31, 32], 3), SETUPS, strict=True))
    racks = tuple(
        replace(rack, nodes=tuple(replace(node, shared_nodes_id=groups.get(node.id)) for node in rack.nodes))
        for rack in racks
    )
    pool = PoolSnapshot(1, "own", "Own", SITE, "H100", 80, "cuda", 2.0, "own", racks, sharing=GROUPS)
    return Fleet({1: SITE}, {1: pool})


def random_job(pk, now, dice):
    share = dice.choice([None, None, 0.1, 0.1, 0.2, 0.4])
    gpus = 1 if share else dice.choice([1, 2, 3, 5, 6, 8, 12, 16])
    return JobSnapshot(
        *(pk, "", dice.choice([1, 2]), "team", "batch", now, (1,)),
        num_gpus=gpus,
        work=2 * gpus * dice.choice([0.05, 0.5, 1, 3]),
        deadline=now + dice.choice([2, 5, 12]) * HOUR,
        value=2.0,
        checkpointable=dice.random() < 0.4,
        gpu_share=share,
        named_speed=2.0,
        min_memory_gb=round(80 * (share or 1)),
        needs_isolation=dice.random() < 0.3,
    )


def assert_nothing_overbooked(runs, pool):
    runs = [run for run in runs if run.end > run.start]
    for run in runs:
        assert sum(place[1] for place in run.placed) == run.num_gpus
        assert len(run.placed) == 1 or run.num_gpus > 8
        assert sum(gpus < pool.nodes[node].num_gpus - 3 for node, gpus, *_ in run.placed) <= 1
    for at in {run.start for run in runs}:
        gpus, fractions, slices, uses = Counter(), Counter(), Counter(), {}
        for run in (run for run in runs if run.start <= at < run.end):
            for node, number, *spot in run.placed:
                assert uses.setdefault(node, run.shared_nodes_id) == run.shared_nodes_id
                gpus[node] += number * (not spot)
                if spot:
                    assert spot[0] < pool.nodes[node].num_gpus
                    assert spot[1] < pool.slice_kind(*run.slice_key).per_gpu
                    fractions[node, spot[0]] += run.gpu_share
                    slices[node, run.slice, *spot] += 1
        assert all(number <= pool.nodes[node].num_gpus for node, number in gpus.items())
        assert all(total <= 1 for total in (*fractions.values(), *slices.values()))


def assert_each_is_where_it_may_be(planned, snapshot):
    pool = snapshot.fleet.pools[1]
    for run in planned:
        job = snapshot.jobs[run.job_id]
        assert all(pool.nodes[place[0]].shared_nodes_id == run.shared_nodes_id for place in run.placed)
        assert all(pool.racks[rack - 1].is_up(run.start, run.end) for rack, _ in run.racks)
        if run.slice:
            kind = pool.slice_kind(*run.slice_key)
            assert not kind.blocker(Size(job.min_memory_gb, job.gpu_share, job.needs_isolation))
            assert run.shared_nodes_id != 2 or job.team_id == 1


@pytest.mark.parametrize("seed", range(4))
def test_no_node_gpu_or_slice_is_overbooked(seed):
    dice = random.Random(seed)
    racks = random_racks(dice)
    snapshot = Snapshot(MIDNIGHT, UTC, "EUR", Rules(move_price=3), cut_anew(racks, dice), {})
    for step in range(5):
        new = {pk: random_job(pk, snapshot.now, dice) for pk in range(100 * step + 1, 100 * step + 19)}
        fleet = cut_anew(racks, dice) if dice.random() < 0.4 else snapshot.fleet
        snapshot = advance(replace(snapshot, jobs=snapshot.jobs | new, fleet=fleet)).snapshot()
        answer = search(build_problem(snapshot), SolveLimits(0, 20, 1, False), snapshot.placements.values())
        considered = {(job.id, job.revision) for job in snapshot.jobs.values()}
        checked = recheck(snapshot, answer.placements, considered)
        assert not checked.unplaceable and not checked.score.violations
        snapshot = replace(snapshot, placements=checked.placements)
        begun = [run for run in snapshot.runs if run.state not in ("queued", "provisioning")]
        assert_nothing_overbooked([*begun, *planned_runs(snapshot)], fleet.pools[1])
        assert_each_is_where_it_may_be(planned_runs(snapshot), snapshot)
        snapshot = advance(replace(snapshot, now=snapshot.now + dice.choice([20, 50, 130]) * 60)).snapshot()
    assert {bool(run.slice) for run in snapshot.runs} == {True, False}


def test_a_sample_of_alibabas_pods_needs_less_than_with_best_fit(shared):
    results = measure(shared / "traces", seeds=1, most_pods=600)
    for by_policy in results.values():
        assert by_policy["ours"][0]["node_hours"] <= by_policy["best fit"][0]["node_hours"]
    gpus = {policy: seeds[0]["gpus"] for policy, seeds in results["all at once"].items()}
    assert gpus["ours"] <= gpus["best fit"] < gpus["whole GPUs"]
