"""The stretch of time that a scenario covers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from core.slots import SLOT, Instant, day_of, midnight, slot_from, slot_of
from core.weekly_windows import openings
from fleet.snapshot import SiteSnapshot
from planner.scheduling.durations import copy_seconds
from planner.scheduling.snapshot import JobSnapshot, Snapshot, Span

MAX_DAYS = 7


@dataclass(frozen=True)
class Horizon:
    """From the start of a slot to a midnight. `midnights` ends each calendar day in it."""

    start: Instant
    midnights: tuple[Instant, ...]

    @classmethod
    def of_days(cls, snapshot: Snapshot, days: int) -> Self:
        today = day_of(snapshot.now, snapshot.zone)
        midnights = tuple(midnight(today, snapshot.zone, later) for later in range(1, days + 1))
        return cls(slot_of(snapshot.now) * SLOT, midnights)

    @classmethod
    def rolling(cls, snapshot: Snapshot) -> Self:
        """To the end of tomorrow, or of the day with the latest deadline, pin, next window or end of copying.

        The rules may shorten it to whole days, but never to less than today and tomorrow.
        """
        dates = [
            at
            for job in snapshot.jobs.values()
            if job.is_waiting and job.throughput is None
            for at in (job.deadline, job.pinned_start and job.pinned_start + SLOT)
            if at
        ]
        copying = (job for job in snapshot.jobs.values() if job.is_waiting and job.data_gb)
        dates += (snapshot.now + _copy_elsewhere(job, snapshot) + SLOT for job in copying)
        longest = cls.of_days(snapshot, MAX_DAYS)
        for window in {job.window for job in snapshot.jobs.values() if job.is_waiting and job.window}:
            ahead = openings(window, snapshot.zone, longest.start, longest.end)
            dates += [closes + SLOT for opens, closes in ahead if opens > longest.start][:1]
        days = 1 + sum(end < max(dates, default=0) for end in longest.midnights)
        if (limit := snapshot.rules.max_slots) is not None:
            days = min(days, sum(end <= longest.start + limit * SLOT for end in longest.midnights))
        return cls(longest.start, longest.midnights[: max(2, days)])

    @property
    def end(self) -> Instant:
        return self.midnights[-1]

    @cached_property
    def slots(self) -> int:
        return (self.end - self.start) // SLOT

    def slot_of(self, at: Instant) -> int:
        return slot_of(at - self.start)

    def slot_from(self, at: Instant) -> int:
        return slot_from(at - self.start)

    def time_of(self, slot: int) -> Instant:
        return self.start + slot * SLOT

    def touching(self, start: Instant, end: Instant) -> slice:
        """The slots that overlap a stretch of time."""
        first, last = self.slot_of(start), self.slot_from(end)
        return slice(min(max(0, first), self.slots), min(max(0, last), self.slots))

    def runs(self, spans: Iterable[Span]) -> tuple[tuple[int, int], ...]:
        """Spans of time, in order, as a placement's runs: cut to the horizon, and joined where they touch."""
        runs: list[tuple[int, int]] = []
        for start, end in spans:
            slots = self.touching(start, end)
            if slots.start >= slots.stop:
                continue
            if runs and slots.start <= runs[-1][1]:
                runs[-1] = (runs[-1][0], max(runs[-1][1], slots.stop))
            else:
                runs.append((slots.start, slots.stop))
        return tuple(runs)


def _copy_elsewhere(job: JobSnapshot, snapshot: Snapshot) -> int:
    """To the best connected site that lacks its data."""
    others = (site for site in snapshot.once(_sites_by_bandwidth) if site.id not in job.data_sites)
    return copy_seconds(job, (), site, snapshot.fleet) if (site := next(others, None)) else 0


def _sites_by_bandwidth(snapshot: Snapshot) -> list[SiteSnapshot]:
    sites = {pool.site.id: pool.site for pool in snapshot.fleet.pools.values()}
    return sorted(sites.values(), key=lambda site: -(site.bandwidth_gbit or math.inf))
