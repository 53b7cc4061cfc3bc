"""Plays weeks with `gpuplan replay --runs`, and judges them: `python -m benchmarks.replay`.

The checker and the standard rule, the eight reference weeks and the job logs are in `../shared`.
"""

import argparse
import importlib
import io
import json
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from django.core.management import call_command

from benchmarks.weeks import LOGS, set_up_django, write_weeks

WORKLOADS = Path(__file__).resolve().parents[2] / "shared" / "workloads"
MODES = {"fixed": [], "preemptible": ["--preemptible"]}


@dataclass(frozen=True)
class Judged:
    ratio: float  # of its cost to the standard rule's
    missed: int
    deadlines: int
    seconds: float
    row: str


def judge(path: Path, mode: str, judges: Path) -> Judged:
    sys.path.insert(0, str(judges))
    checker, rules = map(importlib.import_module, ("check_runs", "rules"))
    workload = json.loads(path.read_text())
    with tempfile.NamedTemporaryFile("r") as file:
        began, cpu_began = time.perf_counter(), time.process_time()
        call_command("replay", path, "--runs", file.name, *MODES[mode], stdout=io.StringIO())
        seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
        ours = checker.check(workload, json.load(file)["runs"], mode == "preemptible")
    if ours["broken"]:
        raise ValueError(f"The checker refuses the runs of {path.name}, {mode}: {ours['broken'][:3]}")
    standard = checker.check(workload, rules.play(workload, *rules.STANDARD))["cost"]
    ratio = max(ours["cost"], 0.01) / max(standard, 0.01)
    money = (f"{amount:,.0f}" for amount in (ours["cost"], ours["rent"], ours["waiting"], standard))
    cells = [path.stem, mode, f"{len(workload['jobs']):,}", *money, f"{ratio:.2f}", str(ours["missed"])]
    row = f"| {' | '.join(cells)} | {seconds:.0f} | {cpu_seconds:.0f} |"
    deadlines = sum(job.get("deadline") is not None for job in workload["jobs"])
    return Judged(ratio, ours["missed"], deadlines, seconds, row)


def start_worker() -> None:
    """Loading the kernels is not timed."""
    set_up_django()
    importlib.import_module("planner.engine").warm_up()


def play_sets(sets: dict[str, list[Path]], modes: list[str], judges: Path, processes: int) -> None:
    print(
        "| week | started jobs | jobs | cost | rent | waiting | standard rule | ratio | missed | s | CPU s |"
    )
    print(f"{'|---' * 11}|")
    summary = ["| weeks | started jobs | geometric mean | worst week | deadlines missed | slowest, s |"]
    summary.append(f"{'|---' * 6}|")
    with ProcessPoolExecutor(processes, initializer=start_worker) as pool:
        for name, paths, mode in ((name, paths, mode) for name, paths in sets.items() for mode in modes):
            weeks = []
            for week in pool.map(partial(judge, mode=mode, judges=judges), paths):
                print(week.row, flush=True)
                weeks.append(week)
            ratios = [week.ratio for week in weeks]
            missed, due = sum(week.missed for week in weeks), sum(week.deadlines for week in weeks)
            summary.append(
                f"| {len(weeks)} {name} | {mode} | {geometric_mean(ratios):.3f} | {max(ratios):.2f} "
                f"| {missed} of {due:,} ({missed / max(1, due):.2%}) | {max(w.seconds for w in weeks):.0f} |"
            )
    print("", *summary, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weeks", nargs="*", type=Path, help="workload files, in place of the reference weeks")
    parser.add_argument("--held-out", type=int, metavar="N", help="weeks to cut: 28, or 0 if files are named")
    parser.add_argument("--mode", choices=MODES, help="both by default")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--judges", type=Path, default=WORKLOADS, help="has check_runs.py and rules.py")
    parser.add_argument("--logs", type=Path, default=LOGS)
    parser.add_argument("--reference-day", type=int, metavar="SEEDS", help="play that day instead of weeks")
    args = parser.parse_args()
    set_up_django()
    modes = [args.mode] if args.mode else list(MODES)
    if args.reference_day:
        importlib.import_module("benchmarks.replay_day").play_days(args.reference_day, modes)
        return
    for path in (args.judges / "check_runs.py", args.judges / "rules.py", *args.weeks):
        if not path.is_file():
            sys.exit(f"There is no file {path}.")
    held_out = (0 if args.weeks else 28) if args.held_out is None else args.held_out
    with tempfile.TemporaryDirectory() as folder:
        sets = {"named": args.weeks} if args.weeks else {"reference": sorted(WORKLOADS.glob("*.json"))}
        sets["held out"] = list(write_weeks(Path(folder), held_out, args.logs))
        play_sets({name: paths for name, paths in sets.items() if paths}, modes, args.judges, args.processes)


if __name__ == "__main__":
    main()
