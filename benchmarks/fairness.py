"""Measures what equal guarantees for all teams cost on one day.

    python -m benchmarks.fairness [SCENARIO] [--seeds N] [--iterations N]

Solves are limited by iterations, so a busy machine does not change the figures.
"""

import argparse
import math
import statistics
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.engine import DEFAULT_FOLDER, UNSEEN_DAY
from benchmarks.engine_days import STYLES, make_day
from planner.engine import (
    Scenario,
    SlotPlacement,
    Team,
    check,
    parse_scenario,
    read_scenario,
    solve,
    without_fairness,
)
from planner.engine.scenario import GUARANTEE_HOURS, Started

REFERENCE_DAY = DEFAULT_FOLDER / "tuesday.json"


class Outcome(NamedTuple):
    first_cost: float
    cost: float
    missed: int
    short: float


def with_equal_shares(scenario: Scenario, total: float) -> Scenario:
    names = sorted({job.team for job in scenario.jobs})
    return replace(scenario, teams=tuple(Team(name, share=total / len(names)) for name in names))


def played(day: Scenario, judge: Scenario, iterations: int, seed: int) -> Outcome:
    """Plan the day afresh each time the guarantees run out, with the jobs that have set out fixed."""
    plan: tuple[SlotPlacement, ...] = ()
    steps = range(day.now, day.slots, math.ceil(GUARANTEE_HOURS / day.slot_hours))
    first_cost = short = 0.0
    for now in steps:
        started = {each.job: Started(each.pool, each.runs) for each in plan if _sets_out(day, each) < now}
        jobs = tuple(replace(job, started=started.get(job.id, job.started)) for job in day.jobs)
        scenario = replace(day, now=now, jobs=jobs)
        result = solve(scenario, seconds=None, iterations=iterations, seed=seed, warm_start=plan)
        plan, first_cost = result.placements, first_cost or result.score.cost
        short += sum(
            share.short for share in check(replace(scenario, teams=judge.teams), plan).shares.values()
        )
    return Outcome(first_cost, result.score.cost, sum(result.score.missed), short)


def _sets_out(day: Scenario, placement: SlotPlacement) -> int:
    """When the job starts, or the copying of its data."""
    site = day.site_by_id[day.pool_by_id[placement.pool].site]
    return placement.runs[0][0] - (
        0 if site.id in day.job_by_id[placement.job].data_sites else site.copy_slots
    )


def row(label: str, outcomes: list[Outcome], base: float) -> str:
    first_costs, costs, missed, short = zip(*outcomes, strict=True)
    cells = (
        label,
        f"{statistics.median(first_costs):,.0f}",
        f"{statistics.median(costs):,.0f} ({max(missed)})",
        f"{min(costs):,.0f} to {max(costs):,.0f}",
        f"{100 * (statistics.median(costs) / base - 1):+.1f} %",
        f"{statistics.median(short):,.0f}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "scenario", nargs="?", type=Path, help="default: the reference day, else a generated one"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--iterations", type=int, default=30_000)
    options = parser.parse_args()
    if options.scenario or REFERENCE_DAY.exists():
        day = read_scenario(options.scenario or REFERENCE_DAY)
    else:
        day = parse_scenario(make_day(next(iter(STYLES)), UNSEEN_DAY))

    def play(scenario: Scenario, judge: Scenario) -> list[Outcome]:
        return [played(scenario, judge, options.iterations, seed) for seed in range(options.seeds)]

    whole, half = with_equal_shares(day, 1), with_equal_shares(day, 0.5)
    plain = play(without_fairness(day), whole)
    base = statistics.median(outcome.cost for outcome in plain)
    print(f"{day.name}: {len(whole.teams)} teams, {options.seeds} seeds, {options.iterations:,} iterations\n")
    print("| guarantees | first plan | whole day | range | extra | GPU hours short |")
    print("|---|---|---|---|---|---|")
    print(row("none", plain, base), flush=True)
    print(row("equal, for half the fleet", play(half, half), base), flush=True)
    print(row("equal, for the whole fleet", play(whole, whole), base))


if __name__ == "__main__":
    main()
