"""How fast, how good and how calm replanning is: `python -m benchmarks.replan`.

It starts the demo with real workers, and reports urgent jobs and failed racks through the API.
"""

import argparse
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from benchmarks.live import Server, serving, wait_for
from planner.engine import check, parse_scenario, placements_from_dict, solve

KINDS = ("urgent job", "failed rack")


@dataclass
class Trial:
    kind: str
    seconds: float
    scenario: dict[str, Any]
    plan: dict[str, Any]
    moved: float
    moved_in_the_end: float | None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=20, help="of each kind")
    parser.add_argument(
        "--compare", type=int, default=3, help="of each kind, how many to solve again for 30 s"
    )
    parser.add_argument(
        "--hour", type=int, default=11, help="the demo's time of day, set through its time zone"
    )
    parser.add_argument("--urgent-only", action="store_true", help="fail no racks")
    parser.add_argument(
        "--settle-every",
        type=int,
        default=4,
        help="one event in this many waits for the longer search to end",
    )
    options = parser.parse_args()
    offset = (options.hour - datetime.now(UTC).hour + 11) % 24 - 11
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder), "--demo", TZ=f"Etc/GMT{-offset:+d}") as server,
    ):
        server.settled_plan()
        previews = [_preview_seconds(server, gpus) for gpus in (8, 32, 64, 128, 256) * 4]
        trials = _trials(server, options.events, options.settle_every, fails_racks=not options.urgent_only)
    _report(trials, previews, options.compare)


def _job(**fields: object) -> dict[str, object]:
    deadline = (datetime.now(UTC) + timedelta(hours=4)).isoformat()
    job = {"name": "urgent", "team": "language", "kind": "finetune", "gpu_type": "H100"}
    return {**job, "gpus": 64, "hours": 2, "deadline": deadline, **fields}


def _preview_seconds(server: Server, gpus: int) -> float:
    began = time.perf_counter()
    server.api("jobs/preview/", _job(gpus=gpus))
    return time.perf_counter() - began


def _trials(server: Server, events: int, settle_every: int, *, fails_racks: bool) -> list[Trial]:
    """Some events wait until the longer search has ended. The others land in the middle of it."""
    chance, trials = random.Random(1), []
    racks = chance.sample(server.api("racks/")["results"], events)
    for number, rack in enumerate(racks):
        settles = number % settle_every == 0

        def submit() -> Callable[[Any, Any], bool]:
            job = str(server.api("jobs/", _job(urgent=True))["id"])
            return lambda _, plan: any(placement["job"] == job for placement in plan["placements"])

        def fail(rack: Any = rack) -> Callable[[Any, Any], bool]:
            server.api(f"racks/{rack['id']}/fail/", {})
            return lambda summary, _: f"Rack {rack['name']} failed" in summary["cause"]

        trials.append(_trial(server, KINDS[0], submit, settles))
        if fails_racks:
            trials.append(_trial(server, KINDS[1], fail, settles))
            server.api(f"racks/{rack['id']}/repair/", {})
            wait_for(lambda: not server.api("plans/status/")["is_waiting"], "the repair's plan", every=0.2)
    return trials


def _trial(server: Server, kind: str, act: Callable[[], Callable[[Any, Any], bool]], settles: bool) -> Trial:
    before = (server.settled_plan() if settles else server.api("plans/current/"))["id"]
    began = time.perf_counter()
    holds = act()

    def published() -> tuple[int, float] | None:
        summary = server.api("plans/current/")
        seconds = time.perf_counter() - began
        is_it = summary["id"] != before and holds(summary, server.api(f"plans/{summary['id']}/plan/"))
        return (summary["id"], seconds) if is_it else None

    first, seconds = wait_for(published, f"a plan after the {kind}", every=0.1)
    last = _moved(server, before, server.settled_plan()["id"]) if settles else None
    files = [server.api(f"plans/{first}/{name}/") for name in ("scenario", "plan")]
    return Trial(kind, seconds, files[0], files[1], _moved(server, before, first), last)


def _moved(server: Server, old: int, new: int) -> float:
    """Of the jobs that wait in both plans, the share whose pool or start differs. No place counts too."""
    places = []
    for plan_id in (old, new):
        scenario = server.api(f"plans/{plan_id}/scenario/")
        origin = datetime.fromisoformat(scenario["start"]).timestamp() // 900
        placements = server.api(f"plans/{plan_id}/plan/")["placements"]
        placed = {each["job"]: (each["pool"], origin + each["runs"][0][0]) for each in placements}
        places.append({job["id"]: placed.get(job["id"]) for job in scenario["jobs"] if "pinned" not in job})
    both = places[0].keys() & places[1].keys()
    return sum(places[0][job] != places[1][job] for job in both) / len(both)


def _excess(trial: Trial, *, keep_promises: bool) -> float:
    """How much dearer the first plan is than a 30 s solve from scratch."""
    data = trial.scenario
    if not keep_promises:
        data = data | {"jobs": [{key: job[key] for key in job if key != "promised"} for job in data["jobs"]]}
    scenario = parse_scenario(data)
    return check(scenario, placements_from_dict(trial.plan)).cost / solve(scenario, seconds=30).score.cost - 1


def _report(trials: list[Trial], previews: list[float], compare: int) -> None:
    print("| | trials | median | 95th percentile | worst |\n|---|---|---|---|---|")

    def row(label: str, values: list[float], form: str) -> None:
        if values:
            high = sorted(values)[math.ceil(0.95 * len(values)) - 1]
            cells = [form.format(value) for value in (statistics.median(values), high, max(values))]
            print(f"| {label} | {len(values)} | {' | '.join(cells)} |", flush=True)

    for kind in KINDS:
        own = [trial for trial in trials if trial.kind == kind]
        sample = own[:: max(1, len(own) // compare)][:compare] if compare else []
        ends = [trial.moved_in_the_end for trial in own if trial.moved_in_the_end is not None]
        row(f"{kind}: POST to published plan", [trial.seconds for trial in own], "{:.2f} s")
        row(f"{kind}: waiting jobs moved by that plan", [trial.moved for trial in own], "{:.1%}")
        row(f"{kind}: moved once the longer search has ended", ends, "{:.1%}")
        row(f"{kind}: cost above a 30 s solve", [_excess(t, keep_promises=True) for t in sample], "{:.1%}")
        row(
            f"{kind}: the same, free to move any job",
            [_excess(t, keep_promises=False) for t in sample],
            "{:.1%}",
        )
    row("preview", previews, "{:.2f} s")


if __name__ == "__main__":
    main()
