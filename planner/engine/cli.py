"""The `gpuplan solve` command."""

import argparse
import json
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console

from planner.engine.checker import Score, check
from planner.engine.fields import ScenarioError, read_json
from planner.engine.parse import read_scenario
from planner.engine.plan import placements_from_dict, plan_to_dict
from planner.engine.quota import quota_plan
from planner.engine.result import Progress, Result
from planner.engine.scenario import Scenario
from planner.engine.solver import solve

DEFAULT_SECONDS = 10.0
LOG_INTERVAL_SECONDS = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scenario", type=Path, metavar="SCENARIO", help="the scenario file to plan")
    parser.add_argument("--out", type=Path, required=True, metavar="PLAN", help="the plan file to write")
    parser.add_argument(
        "--seconds", type=_seconds, metavar="N", help="time limit (default 10, or none with --iterations)"
    )
    parser.add_argument(
        "--iterations", type=_count, metavar="N", help="limit on search moves; repeats exactly"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="seed of the search (default 0)")
    parser.add_argument(
        "--policy", choices=["optimize", "quota"], default="optimize", help="quota is the comparison policy"
    )
    parser.add_argument("--warm-start", type=Path, metavar="PLAN", help="an earlier plan to start from")
    parser.add_argument("--json", action="store_true", help="print the summary as one JSON document")


def run(options: argparse.Namespace) -> int:
    """Plan, write the plan file and print a summary. Returns the exit status."""
    try:
        scenario = read_scenario(options.scenario)
        _require_writable(options.out, options.scenario)
        result = _optimize(scenario, options) if options.policy == "optimize" else None
        placements = result.placements if result else quota_plan(scenario)
        bound = result.lower_bound if result else None
        _write_atomically(options.out, plan_to_dict(placements, bound, is_priced=scenario.is_priced))
    except ScenarioError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("error: interrupted; no plan was written", file=sys.stderr)
        return 130
    score = result.score if result else check(scenario, placements)
    summary = {"policy": options.policy, "placed": len(placements), **_figures(scenario, score, result)}
    print(json.dumps(summary) if options.json else _in_words(summary, options.out))
    return 0


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number of seconds, 0 or more, not {text!r}")
    return seconds


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _optimize(scenario: Scenario, options: argparse.Namespace) -> Result:
    warm_start = placements_from_dict(read_json(options.warm_start)) if options.warm_start else ()
    unlimited = options.seconds is None and options.iterations is None
    with _interrupt_flag() as interrupted, _progress_display() as show:
        return solve(
            scenario,
            seconds=DEFAULT_SECONDS if unlimited else options.seconds,
            iterations=options.iterations,
            seed=options.seed,
            warm_start=warm_start,
            cancelled=interrupted.is_set,
            on_progress=show,
        )


@contextmanager
def _interrupt_flag() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into a flag; a second one interrupts as usual."""
    interrupted = threading.Event()

    def on_interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def _progress_display() -> Iterator[Callable[[Progress], None]]:
    """One live line on a terminal, else a line every few seconds."""
    console = Console(stderr=True, highlight=False)
    next_log = 0.0

    def show(progress: Progress) -> None:
        nonlocal next_log
        bound = "none yet" if progress.lower_bound is None else f"{progress.lower_bound:,.2f}"
        line = (
            f"{progress.seconds:5.1f} s  {progress.stage:<6}  cost {progress.cost:,.2f}"
            f"  bound {bound}  missed {progress.missed}"
        )
        if console.is_terminal:
            status.update(line)
        elif progress.seconds >= next_log or progress.stage == "done":
            next_log = progress.seconds + LOG_INTERVAL_SECONDS
            console.print(line, soft_wrap=True)

    with console.status("Loading the optimizer (the first run compiles it)") as status:
        yield show


def _require_writable(path: Path, scenario_path: Path) -> None:
    """Refuse before the solve what would fail, or destroy the input, after it."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        raise ScenarioError(str(path), "is a folder; --out needs a file name")
    if os.path.realpath(path) == os.path.realpath(scenario_path):
        raise ScenarioError(str(path), "is the scenario itself; give --out another name")
    if not _is_stream(path) and not os.access(path.parent, os.W_OK):
        raise ScenarioError(str(path), "cannot be written: its folder is missing or read-only")


def _is_stream(path: Path) -> bool:
    """Whether `path` is a pipe or a device such as /dev/stdout, which must not be replaced."""
    try:
        return path.is_fifo() or path.is_char_device()
    except OSError:
        return False


def _write_atomically(path: Path, plan: dict[str, Any]) -> None:
    content = json.dumps(plan) + "\n"
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".gpuplan-{os.getpid()}.tmp")
    try:
        if _is_stream(path):
            path.write_text(content, encoding="utf-8")
            return
        try:
            draft.write_text(content, encoding="utf-8")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ScenarioError(str(path), f"cannot be written: {error.strerror}") from error


def _figures(scenario: Scenario, score: Score, result: Result | None) -> dict[str, Any]:
    money: tuple[str, ...] = ("cost", "rent_on_demand", "rent_spot", "copying", "undone_value")
    money += ("rent_adjustment", "waiting_cost", "opportunity_cost")
    search = ("lower_bound", "gap", "seconds", "seed", "stopped_by")
    return {
        "jobs": len(scenario.jobs),
        "currency": scenario.currency,
        "missed": list(score.missed),
        "late_slots": list(score.late_slots),
        "own_busy": score.own_busy,
        **({"shares": {team: asdict(share) for team, share in score.shares.items()}} if score.shares else {}),
        **{name: round(getattr(score, name), 2) for name in money},
        **{name: getattr(result, name) if result else None for name in search},
    }


def _in_words(summary: dict[str, Any], path: Path) -> str:
    if summary["gap"] is None:
        quality = "no gap to the best possible is proven"
    elif summary["gap"] == 0:
        quality = "the best possible"
    else:
        quality = f"at most {math.ceil(summary['gap'] * 1000) / 10} % above the best possible"
    cost = f"{summary['cost']:,.2f} {summary['currency']}".strip()
    return (
        f"Wrote {path}: {summary['placed']:,} of {summary['jobs']:,} jobs placed, "
        f"deadlines missed: {sum(summary['missed']):,}.\nCost {cost}: {quality}."
    )
