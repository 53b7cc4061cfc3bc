"""Cuts seeded weeks from public job logs, as workload files: `python -m benchmarks.weeks FOLDER`.

The logs give arrivals, run times and GPUs. Kinds, teams, estimates, deadlines and the fleet are drawn.
"""

import argparse
import json
import os
import random
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import django

LOGS = Path(__file__).resolve().parents[2] / "shared" / "traces" / "jobs"
FILES = {
    "helios": "helios_venus_2vc_2020-09.csv",
    **{f"microsoft{n:02}": f"microsoft_itp_cluster{n:02}.csv" for n in (1, 2, 3, 4, 7, 10)},
}
# The days of each log on which nothing was tuned. They overlap none of the eight reference weeks.
HELD_OUT_DAYS = {
    "helios": range(16, 26),
    "microsoft01": range(17, 34),
    "microsoft02": range(21, 42),
    "microsoft03": range(14, 28),
    "microsoft04": range(42, 60),
    "microsoft07": range(35, 60),
    "microsoft10": range(16, 33),
}
FIRST_SEED, LEAST_JOBS = 2000, 30
HOUR, DAY, WEEK = 3600, 86_400, 604_800
# Each kind's share of the jobs, and the share of it that has checkpoints.
KINDS = {"training": (0.35, 0.9), "finetune": (0.15, 0.3), "batch": (0.25, 0.8), "experiment": (0.25, 0.5)}
LIMIT_HOURS = (1, 4, 12, 24, 48, 72, 168)
Logged = tuple[float, float, int]  # submit, seconds and GPUs


def set_up_django() -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "gpuplan.settings")
    django.setup()


def cut(log: Sequence[Logged], name: str, day: int, seed: int) -> dict[str, Any]:
    rng, start, logged = random.Random(seed), day * DAY, []
    for submit, seconds, gpus in log:
        end = submit + min(seconds, 5 * DAY)
        if submit < start + WEEK and end > start:
            logged.append((int(max(0, submit - start)), max(10, round(end - max(submit, start))), gpus))
    mean_demand = sum(gpus * min(seconds, WEEK - submit) for submit, seconds, gpus in logged) / WEEK
    fleet = 8 * max(1, round(mean_demand / rng.choice((0.9, 1.0, 1.17)) / 8))
    estimates = rng.choice(("noisy", "limit"))
    return {
        "format": "gpuplan-workload/1",
        "name": f"{name}-day{day}-seed{seed}",
        "estimates": estimates,
        "gpus": fleet,
        "gpu_type": "H100",
        "speed": 2.0,
        "currency": "EUR",
        "price": {"on_demand": 3.0, "spot": 1.38},
        "wait_price": 1.0,
        "week_seconds": WEEK,
        "copy_seconds": 1800,
        "resume_seconds": 900,
        "jobs": [_job(f"j{n}", *each, fleet, estimates, rng) for n, each in enumerate(sorted(logged))],
    }


def _job(
    job_id: str, submit: int, seconds: int, gpus: int, fleet: int, estimates: str, rng: random.Random
) -> dict[str, Any]:
    kind = rng.choices(list(KINDS), [share for share, _ in KINDS.values()])[0]
    if kind == "experiment" and gpus > fleet / 4:  # It may not be rented, and could wait for ever.
        kind = "training"
    job = {"id": job_id, "team": f"team-{rng.randint(1, 4)}", "kind": kind, "submit": submit, "gpus": gpus}
    estimate = max(60, round(seconds * rng.lognormvariate(0, 0.4)))
    if kind in ("finetune", "batch"):
        job["deadline"] = submit + max(2 * estimate, seconds) + rng.choice((2, 4, 12)) * HOUR
    elif estimates == "limit":
        estimate = next(hours * HOUR for hours in LIMIT_HOURS if hours * HOUR >= seconds)
    return job | {
        "estimate": estimate,
        "seconds": seconds,
        "checkpointable": rng.random() < KINDS[kind][1],
        "own_only": kind == "experiment",
        "value": 1.0 if kind == "experiment" else 2.0,
    }


@cache
def _read(path: Path) -> list[Logged]:
    from core.imports.tables import Options
    from planner.simulation.replay.logs import read_log

    if not path.is_file():
        sys.exit(f"There is no log {path}.")
    return [(job.submit, job.seconds, job.gpus) for job in read_log(path.name, path, Options()).jobs]


def write_weeks(folder: Path, number: int, logs: Path = LOGS, *, for_tuning: bool = False) -> Iterator[Path]:
    """The logs take turns. A larger number gives the same weeks first."""
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(number):
        name, seed = list(FILES)[index % len(FILES)], FIRST_SEED + index
        log = _read(logs / FILES[name])
        days = [
            day
            for day in range(int(log[-1][0] // DAY) - 6)
            if sum(day + later in HELD_OUT_DAYS[name] for later in range(7)) == (0 if for_tuning else 7)
            and sum(0 <= submit - day * DAY < WEEK for submit, _, _ in log) >= LEAST_JOBS
        ]
        if not days:
            sys.exit(f"{FILES[name]} has no further week with {LEAST_JOBS} jobs.")
        week = cut(log, name, random.Random(f"day {seed}").choice(days), seed)
        (path := folder / f"{week['name']}.json").write_text(json.dumps(week))
        yield path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the weeks are written")
    parser.add_argument("--number", type=int, default=28)
    parser.add_argument("--logs", type=Path, default=LOGS)
    parser.add_argument("--tuning", action="store_true", help="from the days that are not held out")
    args = parser.parse_args()
    set_up_django()
    for path in write_weeks(args.folder, args.number, args.logs, for_tuning=args.tuning):
        print(path)


if __name__ == "__main__":
    main()
