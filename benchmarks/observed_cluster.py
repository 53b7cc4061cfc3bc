"""A Slurm-like cluster that plays a job log. It shares no code with the forecast that it judges.

Its scheduler is conservative backfill: in priority order, each waiting job reserves the earliest time at
which it fits if all jobs take their time limits. Those times are what `squeue --start` prints.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from core.slots import DAY

NODE_GPUS = 8
# Slurm's default for PriorityDecayHalfLife. Fair share weighs as much as a wait of PriorityMaxAge.
HALF_LIFE = MAX_AGE = 7 * DAY
# Slurm's default for bf_max_job_test.
MOST_TESTED = 500


@dataclass(eq=False)
class ClusterJob:
    submit: int
    seconds: int
    gpus: int
    limit: int
    user: str
    start: int | None = None
    nodes: list[int] = field(default_factory=list)
    priority: float = 0

    @property
    def num_nodes(self) -> int:
        return math.ceil(self.gpus / NODE_GPUS)

    @property
    def node_gpus(self) -> int:
        return math.ceil(self.gpus / self.num_nodes)


class Profile:
    """The GPUs that are free on each node, from each of `times` on."""

    def __init__(self, now: int, num_nodes: int, running: list[ClusterJob]) -> None:
        ends = [max(now + 1, (job.start or 0) + job.limit) for job in running]
        self.times = np.array(sorted({now, *ends}))
        self.free = np.full((len(self.times), num_nodes), NODE_GPUS, dtype=np.int8)
        for job, row in zip(running, np.searchsorted(self.times, ends), strict=True):
            self.free[:row, job.nodes] -= job.node_gpus

    def reserve(self, job: ClusterJob) -> tuple[int, list[int]]:
        rows = np.arange(len(self.times))
        ends = np.searchsorted(self.times, self.times + job.limit)
        too_full = np.zeros((len(rows) + 1, self.free.shape[1]), dtype=np.int16)
        np.cumsum(self.free < job.node_gpus, axis=0, out=too_full[1:])
        fits = too_full[ends] == too_full[:-1]
        first = int(np.argmax(fits.sum(axis=1) >= job.num_nodes))
        start, last = int(self.times[first]), int(ends[first])
        usable = np.flatnonzero(fits[first])
        nodes = usable[np.argsort(self.free[first, usable], kind="stable")[: job.num_nodes]].tolist()
        if last == len(rows) or self.times[last] != start + job.limit:
            self.times = np.insert(self.times, last, start + job.limit)
            self.free = np.insert(self.free, last, self.free[last - 1], axis=0)
        self.free[first:last, nodes] -= job.node_gpus
        return start, nodes


class Cluster:
    def __init__(self, jobs: list[ClusterJob], num_nodes: int, *, has_fair_share: bool) -> None:
        self.arrivals, self.num_nodes, self.has_fair_share = jobs, num_nodes, has_fair_share
        self.waiting: list[ClusterJob] = []
        self.running: list[ClusterJob] = []
        self.ended: list[ClusterJob] = []
        self.usage: dict[str, float] = {}
        self.now = 0

    def play(self, every: int) -> Iterator[dict[ClusterJob, int]]:
        """Pauses at that interval, with the start that the time limits give for each waiting job."""
        events = [(job.submit, index, job) for index, job in enumerate(self.arrivals)]
        heapq.heapify(events)
        number, pause = len(events), self.arrivals[0].submit + every
        while events:
            while pause < events[0][0]:
                self._advance(pause)
                profile = Profile(self.now, self.num_nodes, self.running)
                yield {job: profile.reserve(job)[0] for job in self.waiting[:MOST_TESTED]}
                pause += every
            self._advance(events[0][0])
            while events and events[0][0] <= self.now:
                job = heapq.heappop(events)[2]
                if job.start is None:
                    self.waiting.append(job)
                else:
                    self.running.remove(job)
                    self.ended.append(job)
            for job in self._schedule():
                number += 1
                heapq.heappush(events, (self.now + job.seconds, number, job))

    def _advance(self, now: int) -> None:
        decay = 0.5 ** ((now - self.now) / HALF_LIFE)
        self.usage = {user: used * decay for user, used in self.usage.items()}
        for job in self.running:
            self.usage[job.user] = self.usage.get(job.user, 0) + job.gpus * (now - self.now)
        self.now = now

    def _schedule(self) -> list[ClusterJob]:
        if not self.waiting:
            return []
        mean = sum(self.usage.values()) / max(1, len(self.usage)) or 1
        for job in self.waiting:
            job.priority = min(1, (self.now - job.submit) / MAX_AGE)
            job.priority += self.has_fair_share * 2 ** -(self.usage.get(job.user, 0) / mean)
        self.waiting.sort(key=lambda job: (-job.priority, job.submit))
        profile, started = Profile(self.now, self.num_nodes, self.running), []
        tested = self.waiting[:MOST_TESTED]
        behind = Counter((job.node_gpus, job.num_nodes, job.limit) for job in tested)
        for index, job in enumerate(tested):
            if index % 4 == 0 and not self._may_start_any(profile, behind):
                break
            behind[job.node_gpus, job.num_nodes, job.limit] -= 1
            start, nodes = profile.reserve(job)
            if start == self.now:
                job.start, job.nodes = start, nodes
                started.append(job)
        self.running += started
        self.waiting = [job for job in self.waiting if job.start is None]
        return started

    def _may_start_any(self, profile: Profile, shapes: Counter[tuple[int, int, int]]) -> bool:
        """Spares the reservations that can no longer change what starts now."""
        least = np.minimum.accumulate(profile.free, axis=0)
        return any(
            (least[np.searchsorted(profile.times, self.now + limit) - 1] >= gpus).sum() >= num_nodes
            for (gpus, num_nodes, limit), count in shapes.items()
            if count
        )
