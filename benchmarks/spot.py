"""Compares the fallback rule with published ones on spot availability traces: `python -m benchmarks.spot`."""

import argparse
import json
import math
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

ROOT = Path(__file__).resolve().parents[1]
if not __package__:
    sys.path[0] = str(ROOT)  # run as a script

from benchmarks.spot_model import POLICIES, Job, optimum, simulate  # noqa: E402
from planner.scheduling.snapshot import Rules  # noqa: E402

TRACES = ROOT.parent / "shared" / "traces" / "spot"
TICKS_BETWEEN_STARTS = 5
PAPERS_CHANGEOVER = 720  # Figures in JSON are for comparing with the paper's.


class BadTraces(Exception):
    pass


@dataclass(frozen=True)
class Trace:
    """Windows that each reach the job's deadline. True means that spot is available."""

    group: str
    tick: int
    windows: list[list[bool]]


def parse_series(text: str) -> tuple[int, list[bool]]:
    try:
        record = json.loads(text)
        tick, data = record["metadata"]["gap_seconds"], record["data"]
    except (ValueError, KeyError, TypeError):
        raise BadTraces("expected JSON with metadata.gap_seconds and data") from None
    if not isinstance(tick, int | float) or tick < 1 or not float(tick).is_integer():
        raise BadTraces("gap_seconds must be a positive whole number")
    if not isinstance(data, list) or any(value not in (0, 1) for value in data):
        raise BadTraces("data must be a list of 0 (available) and 1 (unavailable)")
    return int(tick), [not value for value in data]


def read_file(path: Path, job: Job) -> list[Trace]:
    """A .json file is one long series, and each line of a .jsonl file is one window."""
    text = path.read_text(encoding="utf-8")
    is_long = path.suffix == ".json"
    windows: dict[int, list[list[bool]]] = defaultdict(list)
    for record in [text] if is_long else filter(str.strip, text.splitlines()):
        tick, series = parse_series(record)
        ticks = job.ticks(tick)
        if not is_long:
            series += series[-1:]  # the published windows end a fraction of a tick before 60 h
        if len(series) < ticks:
            raise BadTraces(f"a series is shorter than the deadline of {job.deadline / 3600:g} h")
        starts = range(0, len(series) - ticks + 1, TICKS_BETWEEN_STARTS) if is_long else [0]
        windows[tick] += (series[start : start + ticks] for start in starts)
    if not windows:
        raise BadTraces("the file is empty")
    year = re.search(r"(?<!\d)20\d\d(?!\d)", path.stem)
    return [Trace(year[0] if year else "other", tick, found) for tick, found in windows.items()]


def read_folder(folder: Path, job: Job) -> list[Trace]:
    paths = sorted([*folder.glob("*.json"), *folder.glob("*.jsonl")])
    if not paths:
        raise BadTraces(f"{folder}: not a folder with .json or .jsonl traces")
    traces = []
    for path in paths:
        try:
            traces += read_file(path, job)
        except (BadTraces, OSError, UnicodeError) as error:
            raise BadTraces(f"{path}: {error}") from None
    return traces


def measure(traces: list[Trace], job: Job) -> dict[str, dict[str, float]]:
    """For each policy, the mean cost in each year as a share of on demand only, and deadlines missed."""
    figures = {}
    for name in [*POLICIES, "optimum"]:
        costs: dict[str, list[float]] = defaultdict(list)
        missed = 0
        for trace in traces:
            if name == "optimum":
                costs[trace.group] += optimum(job, trace.windows, trace.tick)
                continue
            for window in trace.windows:
                outcome = simulate(POLICIES[name], job, window, trace.tick)
                costs[trace.group].append(outcome.cost)
                missed += outcome.missed
        shares = {group: round(fmean(costs[group]) / job.on_demand_cost, 5) for group in sorted(costs)}
        figures[name] = {**shares, "missed": missed}
    return figures


def table(figures: dict[str, dict[str, float]]) -> str:
    groups = [group for group in figures["ours"] if group != "missed"]
    lines = [f"{'Cost, share of on demand':<26}" + "".join(f"{column:>9}" for column in [*groups, "missed"])]
    for name, row in figures.items():
        lines.append(
            f"{name:<26}" + "".join(f"{row[group]:>9.1%}" for group in groups) + f"{row['missed']:>9}"
        )
    return "\n".join(lines)


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise ValueError(text)
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=TRACES)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--work", type=positive, default=48, help="hours")
    parser.add_argument("--deadline", type=positive, default=60, help="hours")
    parser.add_argument(
        "--changeover", type=positive, help="hours; default: the shipped rule's, or 0.2 with --json"
    )
    parser.add_argument("--ratio", type=positive, default=3, help="the price on demand over that of spot")
    args = parser.parse_args()
    work, deadline = round(3600 * args.work), round(3600 * args.deadline)
    usual = PAPERS_CHANGEOVER if args.json else Rules.resume_seconds
    changeover = round(3600 * args.changeover) if args.changeover else usual
    if not 0 < work <= deadline - changeover:
        parser.error("there must be work, and the deadline must leave time for it and one changeover")
    job = Job(work, deadline, changeover, args.ratio)
    try:
        traces = read_folder(args.folder, job)
    except BadTraces as error:
        sys.exit(str(error))
    figures = measure(traces, job)
    print(json.dumps(figures) if args.json else table(figures))


if __name__ == "__main__":
    main()
