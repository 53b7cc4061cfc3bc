"""Judges the likely starts on job logs played as a cluster: `python -m benchmarks.likely_starts`.

Each job is judged once, by the first forecast that is made while it waits. Beside it stands the start that
time limits alone give at the same moment, as in `squeue --start`.
"""

import argparse
import importlib
import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.observed_cluster import NODE_GPUS, Cluster, ClusterJob
from benchmarks.weeks import LOGS, set_up_django
from core.slots import DAY, HOUR
from fleet.backends.cluster_state import Request
from planner.scheduling.cluster_queue.forecast import LikelyStart, forecast_starts
from planner.scheduling.cluster_queue.run_time_draws import HISTORY_JOBS
from planner.scheduling.cluster_queue.state import (
    EndedJob,
    JobTraits,
    Queue,
    QueuedJob,
    QueueNode,
    RunningJob,
)

PUBLIC_LOGS = [
    *(f"microsoft_itp_cluster{number:02}.csv" for number in (1, 2, 3, 4, 7)),
    *("helios_venus_2vc_2020-09.csv", "alibaba_openb_pods_default.csv"),
]
# The limits that people type.
ROUND_LIMITS = [round(hours * HOUR) for hours in (0.25, 0.5, 1, 2, 4, 8, 12, 24, 48, 72, 168, 336, 720)]
LOAD = 0.8
INTERVAL = HOUR
# A log's days, up to its last job.
DAYS = 28


def rounded_up(seconds: float) -> int:
    return next((limit for limit in ROUND_LIMITS if limit >= seconds), ROUND_LIMITS[-1])


# The public logs have no time limits, so these invent one from a job's run time.
LIMITS: dict[str, Callable[[int, random.Random], int]] = {
    "close": lambda seconds, chance: rounded_up(seconds * chance.uniform(1, 2)),
    "loose": lambda seconds, chance: rounded_up(seconds / chance.uniform(0.05, 1)),
    "default": lambda seconds, chance: rounded_up(max(DAY, seconds * chance.uniform(1, 2))),
}


@dataclass
class Errors:
    """In seconds, for each judged job."""

    waits: list[int] = field(default_factory=list)
    ours: list[int] = field(default_factory=list)
    by_limits: list[int] = field(default_factory=list)
    in_range: int = 0
    slowest: float = 0


def jobs_of(path: Path, limits: str) -> list[ClusterJob]:
    """A log's own limits are kept. One that names no teams gets a user for each job size."""
    options = importlib.import_module("core.imports.tables").Options()
    logged = importlib.import_module("planner.simulation.replay.logs").read_log(path.name, path, options).jobs
    chance, jobs = random.Random(1), []
    for job in (job for job in logged if job.submit >= logged[-1].submit - DAYS * DAY):
        seconds = math.ceil(job.seconds)
        limit = round(job.limit) if job.limit else LIMITS[limits](seconds, chance)
        jobs.append(
            ClusterJob(int(job.submit), min(seconds, limit), job.gpus, limit, job.team or str(job.gpus))
        )
    return jobs


def traits_of(job: ClusterJob) -> JobTraits:
    return JobTraits("", job.user, job.user, job.num_nodes * job.node_gpus, job.limit)


def queue_of(cluster: Cluster) -> Queue:
    """What the collector would report."""
    nodes = tuple(QueueNode(f"n{index}", 1, NODE_GPUS) for index in range(cluster.num_nodes))
    running = tuple(
        RunningJob(traits_of(job), job.start or 0, tuple((node, job.node_gpus) for node in job.nodes))
        for job in cluster.running
    )
    waiting = tuple(
        QueuedJob(str(rank), traits_of(job), job.submit, Request(parts=(job.node_gpus,) * job.num_nodes), 0)
        for rank, job in enumerate(cluster.waiting)
    )
    return Queue(cluster.now, nodes, (frozenset(range(len(nodes))),), running, waiting, reserves_nodes=True)


def judge(jobs: list[ClusterJob], *, has_fair_share: bool) -> tuple[int, Errors]:
    """Returns the cluster's GPUs too."""
    last = jobs[-1].submit
    work = sum(job.gpus * min(job.seconds, last - job.submit) for job in jobs)
    gpus = max(work / (last - jobs[0].submit) / LOAD, *(job.gpus for job in jobs))
    cluster = Cluster(jobs, math.ceil(gpus / NODE_GPUS), has_fair_share=has_fair_share)
    errors = Errors()
    forecasts: dict[ClusterJob, tuple[int, LikelyStart | None, int]] = {}
    for by_limits in cluster.play(INTERVAL):
        if by_limits.keys() <= forecasts.keys():
            continue
        latest = sorted(cluster.ended[-HISTORY_JOBS:], key=lambda job: job.start or 0)
        history = [EndedJob(traits_of(job), job.seconds) for job in latest]
        began = time.process_time()
        starts = forecast_starts(queue_of(cluster), history, 4 * HOUR).starts
        errors.slowest = max(errors.slowest, time.process_time() - began)
        for job, likely in zip(by_limits, starts, strict=False):
            forecasts.setdefault(job, (cluster.now, likely, by_limits[job]))
    for job, (at, likely, by_limit) in forecasts.items():
        assert likely and job.start is not None
        errors.waits.append(job.start - at)
        errors.ours.append(abs(likely.start - job.start))
        errors.by_limits.append(abs(by_limit - job.start))
        errors.in_range += likely.p10 <= job.start <= likely.p90
    return cluster.num_nodes * NODE_GPUS, errors


def rows(paths: list[Path], limits: list[str], order: str) -> Iterator[str]:
    yield "| log | limits | order | GPUs | jobs | wait, h | error, h | by limits, h | ratio | in range | s |"
    yield f"{'|---' * 11}|"
    for kind in limits:
        ratios = []
        for path in paths:
            gpus, errors = judge(jobs_of(path, kind), has_fair_share=order == "fair-share")
            if not errors.waits:
                yield f"| {path.stem} | {kind} | {order} | {gpus} | 0 | | | | | | |"
                continue
            wait, ours, theirs = (
                median(each) / HOUR for each in (errors.waits, errors.ours, errors.by_limits)
            )
            ratios.append(max(ours, 1 / HOUR) / max(theirs, 1 / HOUR))
            yield (
                f"| {path.stem} | {kind} | {order} | {gpus} | {len(errors.waits):,} | {wait:.1f} "
                f"| {ours:.2f} | {theirs:.2f} | {ratios[-1]:.2f} "
                f"| {errors.in_range / len(errors.waits):.0%} | {errors.slowest:.2f} |"
            )
        if ratios:
            yield f"| geometric mean | {kind} | {order} | | | | | | {geometric_mean(ratios):.2f} | | |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", type=Path, default=[LOGS / name for name in PUBLIC_LOGS])
    parser.add_argument("--limits", choices=LIMITS, action="append", help="all by default")
    parser.add_argument("--order", choices=["age", "fair-share"], default="fair-share")
    args = parser.parse_args()
    for path in args.logs:
        if not path.is_file():
            sys.exit(f"There is no file {path}.")
    set_up_django()
    for row in rows(args.logs, args.limits or list(LIMITS), args.order):
        print(row, flush=True)


if __name__ == "__main__":
    main()
