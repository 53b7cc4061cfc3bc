"""Measures the optimizer against the quota rule, its own bound and Timefold's recorded results.

    python -m benchmarks.engine [--scenarios FOLDER] [--seeds N] [--generated | --over-time FILE]

Each solve runs in a process of its own, one after the other, on two threads.
"""

import argparse
import json
import math
import multiprocessing
import resource
import runpy
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.engine_days import STYLES, make_day
from planner.engine import (
    check,
    parse_scenario,
    plan_to_dict,
    quota_plan,
    read_scenario,
    solve,
    warm_up,
)

DEFAULT_FOLDER = Path(__file__).parents[2] / "shared" / "scenarios"
# Timefold Solver 1.24, one run of 240 s on one thread of an AMD EPYC: cost, and deadlines missed.
TIMEFOLD = {
    "tuesday": (60_295, 0),
    "tuesday-budget": (71_939, 0),
    "two-days": (64_915, 0),
    "replan": (64_675, 0),
    "offpeak": (38_626, 4),
    "trace-day": (8_905, 0),
    "tuesday-x10": (620_177, 0),
}
MEMORY_LIMIT_MB = 2_000
FIRST_PLAN_SECONDS = 2.0, 0.5  # The must and the aim.
# No setting was tuned on the days of this seed.
UNSEEN_DAY = 1_000
TIME_LIMITS = 1, 2, 5, 10


@dataclass(frozen=True)
class Target:
    """The most that a plan must cost, and the gap to the bound that is aimed for."""

    scenario: str
    seconds: float
    cost: float
    gap: float


TARGETS = [
    *(Target(name, 10, cost, 0.03) for name, (cost, _) in TIMEFOLD.items() if name != "tuesday-x10"),
    Target("tuesday", 60, 58_900, 0.02),
    Target("tuesday-x10", 60, TIMEFOLD["tuesday-x10"][0], 0.04),
]


@dataclass(frozen=True)
class Outcome:
    cost: float
    missed: int
    bound: float
    seconds: float
    punctual_after: float  # Seconds to the first plan that misses no deadline.
    memory_mb: float

    @property
    def gap(self) -> float:
        return self.cost / self.bound - 1 if self.bound else float("inf")


def _judge(path: Path, plan: dict[str, Any]) -> tuple[float, int]:
    """Cost and missed deadlines by the folder's own checker, which shares no code with the engine."""
    verdict = runpy.run_path(str(path.with_name("check_plan.py")))["check"](
        json.loads(path.read_text()), plan
    )
    if verdict["broken"]:
        raise RuntimeError(f"{path.name}: {verdict['broken'][0]}")
    return verdict["cost"], sum(verdict["missed"])


def _measure(source: Path | str, seconds: float, seed: int) -> Outcome:
    warm_up()
    from_file = isinstance(source, Path)
    scenario = read_scenario(source) if from_file else parse_scenario(make_day(str(source), UNSEEN_DAY))
    result = solve(scenario, seconds=seconds, seed=seed)
    memory_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )
    cost, missed = result.score.cost, sum(result.score.missed)
    if from_file:
        cost, missed = _judge(Path(source), plan_to_dict(result.placements, result.lower_bound))
    punctual_after = next((step.seconds for step in result.history if not step.missed), float("inf"))
    return Outcome(cost, missed, result.lower_bound or 0.0, result.seconds, punctual_after, memory_mb)


def _outcomes(source: Path | str, seconds: float, seeds: int) -> list[Outcome]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as process:
        return [process.submit(_measure, source, seconds, seed).result() for seed in range(seeds)]


def _median(outcomes: list[Outcome], figure: str) -> float:
    return float(statistics.median(getattr(outcome, figure) for outcome in outcomes))


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def _line(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def _header(*titles: str) -> None:
    _line(*titles)
    _line(*["---"] * len(titles))


def _our_cells(outcomes: list[Outcome]) -> list[str]:
    costs = [outcome.cost for outcome in outcomes]
    return [
        f"{_median(outcomes, 'cost'):,.0f} ({_median(outcomes, 'missed'):.0f})",
        f"{min(costs):,.0f} to {max(costs):,.0f}",
        f"{_median(outcomes, 'bound'):,.0f}",
        f"{100 * _median(outcomes, 'gap'):.2f} %",
    ]


def measure_targets(folder: Path, seeds: int) -> None:
    print(f"Median cost of {seeds} seeds, with deadlines missed in brackets.\n")
    _header(
        "scenario", "time", "quota rule", "Timefold, 240 s", "ours", "range", "bound", "gap", "must", "aim"
    )
    measured: dict[Target, list[Outcome]] = {}
    for target in TARGETS:
        path = folder / f"{target.scenario}.json"
        quota = _judge(path, plan_to_dict(quota_plan(read_scenario(path))))
        timefold = TIMEFOLD[target.scenario]
        outcomes = measured[target] = _outcomes(path, target.seconds, seeds)
        fair = (
            _median(outcomes, "missed") <= timefold[1] and _median(outcomes, "memory_mb") <= MEMORY_LIMIT_MB
        )
        _line(
            f"`{target.scenario}`",
            f"{target.seconds:.0f} s",
            *(f"{cost:,.0f} ({missed})" for cost, missed in (quota, timefold)),
            *_our_cells(outcomes),
            f"{target.cost:,.0f}: {_verdict(fair and _median(outcomes, 'cost') <= target.cost)}",
            f"{100 * target.gap:.0f} %: {_verdict(fair and _median(outcomes, 'gap') <= target.gap)}",
        )
    first = _median(measured[TARGETS[0]], "punctual_after")
    must, aim = (f"{limit} s: {_verdict(first <= limit)}" for limit in FIRST_PLAN_SECONDS)
    print(f"\nFirst plan of `tuesday` with no deadline missed: {first:.2f} s (must {must}; aim {aim}).")
    runs = [(target, outcome) for target, outcomes in measured.items() for outcome in outcomes]
    print(f"Most memory: {max(outcome.memory_mb for _, outcome in runs):,.0f} MB.")
    print(f"Longest overrun: {max(outcome.seconds - target.seconds for target, outcome in runs):.2f} s.")


def measure_generated(seeds: int) -> None:
    print(f"Generated days: median cost of {seeds} seeds, with deadlines missed in brackets.\n")
    _header("style", "jobs", "time", "quota rule", "ours", "range", "bound", "gap")
    for style in STYLES:
        scenario = parse_scenario(make_day(style, UNSEEN_DAY))
        quota, seconds = check(scenario, quota_plan(scenario)), 60 if style == "large" else 10
        cells = _our_cells(_outcomes(style, seconds, seeds))
        _line(
            style,
            f"{len(scenario.jobs):,}",
            f"{seconds} s",
            f"{quota.cost:,.0f} ({sum(quota.missed)})",
            *cells,
        )


def measure_over_time(path: Path, seeds: int) -> None:
    scenario = read_scenario(path)
    print(f"`{path.stem}`: median of {seeds} seeds.\n")
    _header("time", "cost", "range", "gap")
    for seconds in TIME_LIMITS:
        results = [solve(scenario, seconds=seconds, seed=seed) for seed in range(seeds)]
        costs = [result.score.cost for result in results]
        gap = statistics.median(math.inf if result.gap is None else result.gap for result in results)
        spread = f"{min(costs):,.0f} to {max(costs):,.0f}"
        _line(f"{seconds} s", f"{statistics.median(costs):,.0f}", spread, f"{100 * gap:.2f} %")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the optimizer.")
    parser.add_argument(
        "--scenarios", type=Path, default=DEFAULT_FOLDER, help="folder of the reference scenarios"
    )
    parser.add_argument("--seeds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--generated", action="store_true", help="measure generated days instead")
    parser.add_argument("--over-time", type=Path, metavar="FILE", help="measure one scenario at 1 to 10 s")
    options = parser.parse_args()
    warm_up()
    if options.over_time:
        measure_over_time(options.over_time, options.seeds)
        return
    if not options.generated and not (options.scenarios / "check_plan.py").exists():
        print(f"No reference scenarios in {options.scenarios}; measuring generated days.", file=sys.stderr)
        options.generated = True
    if options.generated:
        measure_generated(options.seeds)
    else:
        measure_targets(options.scenarios, options.seeds)


if __name__ == "__main__":
    main()
