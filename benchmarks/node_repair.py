"""What fitting a plan onto nodes costs, on the demo's reference day: `python -m benchmarks.node_repair`.

That day's jobs all take whole nodes, so it is also planned with some of them cut into jobs of 1 to 7 GPUs.
"""

import argparse
import os
import random
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import django
from django.core.management import call_command

if TYPE_CHECKING:
    from planner.scheduling.snapshot import Snapshot

MIDNIGHT = datetime(2026, 3, 3, tzinfo=UTC)
ITERATIONS = 300


def reference_day() -> "Snapshot":
    from gpuplan.demo.reference_day import lay_out_reference_day
    from planner.plans.snapshots import load_snapshot

    call_command("migrate", verbosity=0)
    lay_out_reference_day(now=MIDNIGHT, zone="UTC")
    return load_snapshot(MIDNIGHT)


def with_small_jobs(snapshot: "Snapshot", dice: random.Random) -> "Snapshot":
    """Every second job of up to 64 GPUs becomes several, with the same GPUs and work in all."""
    jobs, next_id = {}, max(snapshot.jobs)
    for job in snapshot.jobs.values():
        left = job.num_gpus if 0 < job.num_gpus <= 64 and dice.random() < 0.5 else 0
        if not left:
            jobs[job.id] = job
        while left:
            gpus, next_id = min(left, dice.randint(1, 7)), next_id + 1
            jobs[next_id] = replace(job, id=next_id, num_gpus=gpus, work=job.work * gpus / job.num_gpus)
            left -= gpus
    return replace(snapshot, jobs=jobs)


def report(name: str, snapshot: "Snapshot") -> None:
    from planner.engine import check, solve
    from planner.scheduling.placements import to_placements
    from planner.scheduling.racks import assign_racks
    from planner.scheduling.scenario_builder import build_problem
    from planner.scheduling.search import SolveLimits, fit_to_nodes

    problem, effort = build_problem(snapshot), SolveLimits(0, ITERATIONS, needs_bound=False)
    result = solve(problem.scenario, seconds=None, iterations=ITERATIONS, workers=2, needs_bound=False)
    began = time.process_time()
    placements = fit_to_nodes(problem, result.placements, effort, {})
    fitting = time.process_time() - began
    unplaceable = assign_racks(to_placements(problem, result.placements), snapshot)[1]
    before, after = result.score, check(problem.scenario, problem.slot_placements(placements.values()))
    assert not after.violations
    print(
        f"| {name} | {len(problem.scenario.jobs):,} | {len(unplaceable)} | {before.cost:,.0f} "
        f"| {after.cost:,.0f} | {len(before.late_jobs)} → {len(after.late_jobs)} | {fitting:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as home:
        os.environ.pop("DATABASE_URL", None)
        os.environ.update(GPUPLAN_HOME=home, DJANGO_SETTINGS_MODULE="gpuplan.settings")
        django.setup()
        snapshot = reference_day()
    print("| day | jobs | misfits | cost by totals | cost on nodes | late | fitting, CPU s |")
    print("|---" * 7 + "|")
    report("reference", snapshot)
    for seed in range(seeds):
        report(f"with small jobs, seed {seed}", with_small_jobs(snapshot, random.Random(seed)))


if __name__ == "__main__":
    main()
