"""Limits on what runs at once: a member's GPUs in use, and a sweep's running jobs.

A plan keeps them by letting each job wait for those whose part of the limit it takes over.
Every start is checked again, since jobs end sooner or later than planned.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from core.slots import FOREVER, HOUR, Instant, round_up
from core.text import count
from planner.scheduling import durations
from planner.scheduling.dependencies import awaited
from planner.scheduling.eligibility import needs_of, suits
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import JobSnapshot, Placements, Snapshot


class Cap(NamedTuple):
    """`subject` is a team and one of its members, or a sweep."""

    subject: tuple[int, ...]
    most: int
    counts_gpus: bool

    def share_of(self, num_gpus: int) -> int:
        return num_gpus if self.counts_gpus else 1

    def __str__(self) -> str:
        if self.counts_gpus:
            return f"its owner may use at most {count(self.most, 'GPU')} at once"
        return f"at most {count(self.most, 'job')} of its sweep may run at once"


def caps_of(job: JobSnapshot) -> list[Cap]:
    caps = [Cap((job.parent_id,), job.max_running, False)] if job.max_running and job.parent_id else []
    return [*caps, Cap((job.team_id, job.owner_id), job.max_gpus, True)] if job.max_gpus else caps


def caps_in_words(job: JobSnapshot) -> str:
    return " and ".join(map(str, caps_of(job)))


def precedence(job: JobSnapshot) -> tuple[bool, Instant]:
    """Under a limit, urgent jobs go first, and then those that are due soonest."""
    return not job.urgent, job.deadline or FOREVER


class CapUse:
    """What the open runs of a working copy hold of each limit."""

    def __init__(self, working: WorkingCopy) -> None:
        self.working = working

    @cached_property
    def _started(self) -> defaultdict[Cap, set[int]]:
        started = defaultdict(set)
        for job in self.working.jobs.values():
            for cap in caps_of(job) if job.is_capped and not job.is_waiting else ():
                started[cap].add(job.id)
        return started

    def add(self, job: JobSnapshot) -> None:
        for cap in caps_of(job):
            self._started[cap].add(job.id)

    def left(self, cap: Cap, job: JobSnapshot, start: Instant, end: Instant, *, begun: bool = False) -> int:
        """The least that the other jobs leave in that time. With `begun`, only runs that hold GPUs count."""
        others = (self.working.open_runs_of(pk) for pk in self._started[cap] - {job.id})
        runs = [run for each in others for run in each if run.has_begun or not begun]
        runs = [run for run in runs if run.start < end and run.end > start]
        times = {start, *(run.start for run in runs if run.start > start)}
        loads = (sum(cap.share_of(run.num_gpus) for run in runs if run.start <= at < run.end) for at in times)
        return cap.most - max(loads)

    def exceeded(
        self, job: JobSnapshot, num_gpus: int, start: Instant, end: Instant, *, begun: bool = False
    ) -> Cap | None:
        lacking = (
            cap
            for cap in caps_of(job)
            if self.left(cap, job, start, end, begun=begun) < cap.share_of(num_gpus)
        )
        return next(lacking, None)


class _Parts:
    """A limit in parts, each with the time at which it comes free and the job that holds it, or 0."""

    def __init__(self, most: int, held: Iterable[tuple[Instant, int, int]]) -> None:
        self.heap = sorted(held)
        spare = most - sum(amount for _, _, amount in self.heap)
        if spare > 0:
            self.give(0, 0, spare)
        self.take(-spare)  # The limit may have been lowered below what is running.

    def free_at(self, amount: int) -> Instant:
        for at, _, part in heapq.nsmallest(amount, self.heap):
            if (amount := amount - part) <= 0:
                return at
        return FOREVER

    def take(self, amount: int) -> set[int]:
        """Returns the jobs that held those parts."""
        holders = set()
        while amount > 0:
            at, holder, part = heapq.heappop(self.heap)
            holders.add(holder)
            if (amount := amount - part) < 0:
                self.give(at, holder, -amount)
        return holders - {0}

    def give(self, at: Instant, holder: int, amount: int) -> None:
        heapq.heappush(self.heap, (at, holder, amount))


@dataclass
class Turns:
    """By waiting job: those that it waits for, and the sizes that its owner's limit leaves it."""

    after: dict[int, set[int]] = field(default_factory=dict)
    sizes: dict[int, list[int]] = field(default_factory=dict)
    too_late: set[int] = field(default_factory=set)  # Their turn comes after the horizon.


def turns_under_caps(snapshot: Snapshot, until: Instant, fixed: Placements | None = None) -> Turns:
    """With `fixed`, the jobs take their turns in the order of those placements."""
    turns = Turns()
    capped = [job for job in snapshot.jobs.values() if job.is_capped and job.is_open]
    placed = {job.id: snapshot.placement_of(job) if fixed is None else fixed.get(job.id) for job in capped}
    running = _running_parts(capped, snapshot)
    speed = max((pool.speed for pool in snapshot.fleet.pools.values()), default=1.0)

    def order(job: JobSnapshot) -> tuple[object, ...]:
        start = placement.start if (placement := placed[job.id]) else FOREVER
        return (precedence(job), start, job.id) if fixed is None else (start, job.id)

    for release, jobs in _waves(capped, snapshot):
        parts = {cap: deepcopy(running[cap]) for cap in {cap for job in jobs for cap in caps_of(job)}}
        for job in sorted(jobs, key=order):
            caps, placement = caps_of(job), placed[job.id]
            sizes = [placement.num_gpus] if placement and fixed is not None else job.sizes
            starts = [max([release, *(parts[cap].free_at(cap.share_of(n)) for cap in caps)]) for n in sizes]
            if starts[0] >= until:
                turns.too_late.add(job.id)
                continue
            turns.sizes[job.id] = [n for n, at in zip(sizes, starts, strict=True) if at == starts[0]]
            size, start = turns.sizes[job.id][-1], starts[0]
            if placement and placement.completes:
                end = placement.spans[-1][1] + max(0, start - placement.start)
            else:
                left = durations.work_left(job.at_size(size), snapshot.runs_of(job.id))
                end = durations.finish_time(start, left, size * speed / HOUR)
            turns.after[job.id] = set().union(*(parts[cap].take(cap.share_of(size)) for cap in caps))
            for cap in caps:
                parts[cap].give(
                    FOREVER if placement and not placement.completes else end, job.id, cap.share_of(size)
                )
    return turns


def _running_parts(capped: list[JobSnapshot], snapshot: Snapshot) -> Mapping[Cap, _Parts]:
    held: dict[Cap, list[tuple[Instant, int, int]]] = {cap: [] for job in capped for cap in caps_of(job)}
    for job in capped:
        for run in snapshot.open_runs_of(job.id)[-1:]:
            for cap in caps_of(job):
                end = round_up(run.end) if run.completes else FOREVER
                held[cap].append((end, job.id, cap.share_of(run.num_gpus)))
    return {cap: _Parts(cap.most, parts) for cap, parts in held.items()}


def _waves(capped: list[JobSnapshot], snapshot: Snapshot) -> Iterator[tuple[Instant, list[JobSnapshot]]]:
    """The waiting jobs that become ready together, with their release.

    Only these take turns. So no job waits for one that is not ready, and turns form no cycle with `after`.
    """
    waves, can_run = defaultdict(list), dict[object, bool]()
    for job in (job for job in capped if job.is_waiting):
        if (needs := needs_of(job)) not in can_run:
            can_run[needs] = any(suits(job, pool, snapshot.now) for pool in snapshot.fleet.pools.values())
        if can_run[needs]:
            release = round_up(max(snapshot.now, job.release, job.pinned_start or 0))
            waves[release, frozenset(awaited(job, snapshot.jobs))].append(job)
    return ((release, jobs) for (release, _), jobs in waves.items())
