"""The jobs that stand for the demand to come, and their load over time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from core.slots import DAY, SLOT
from core.text import count
from planner.simulation.replay.workload import Arrival

Floats = NDArray[np.float64]
WEEK = 7 * DAY
MAX_DAYS = 366
# A trend in a log counts if it spans this many weeks, is this many standard errors, and this large.
TREND_WEEKS, TREND_ERRORS, TREND_SHARE = 8, 4, 0.25


@dataclass(frozen=True)
class Demand:
    """A period of whole days that is taken to repeat. The jobs that run as it begins arrive at 0."""

    arrivals: Sequence[Arrival]
    seconds: int
    jobs: int
    notes: tuple[str, ...] = ()


def load_of(arrivals: Sequence[Arrival], seconds: int) -> Floats:
    """The mean number of GPUs in use in each slot, if no job waits."""
    slots = seconds // SLOT
    rows = np.array([(each.submit, each.submit + each.seconds, each.gpus) for each in arrivals], float)
    start, end, gpus = rows.reshape(-1, 3).T
    changes = np.zeros(slots + 2)
    for at, change in ((start, gpus), (end, -gpus)):
        slot, part = np.divmod(np.minimum(at, seconds) / SLOT, 1)
        changes += np.bincount(slot.astype(int), change * (1 - part), slots + 2)
        changes += np.bincount(slot.astype(int) + 1, change * part, slots + 2)
    return changes.cumsum()[:slots].round(6).clip(0)


def between(arrivals: Iterable[Arrival], start: int, end: int) -> list[Arrival]:
    """The jobs of that time, on a clock that begins with it. One that is running arrives with its rest."""
    return [
        _shifted(each, start) for each in arrivals if each.submit < end and each.submit + each.seconds > start
    ]


def _shifted(job: Arrival, start: int) -> Arrival:
    if not start:
        return job
    submit, seconds = max(0, job.submit - start), job.seconds - max(0, start - job.submit)
    estimate = job.estimate and math.ceil(job.estimate * seconds / job.seconds)
    deadline = None if job.deadline is None else max(submit + seconds, job.deadline - start)
    return replace(job, submit=submit, seconds=seconds, estimate=estimate, deadline=deadline)


def demand_of_log(arrivals: Sequence[Arrival]) -> Demand:
    """A log lacks the jobs that ran as it began. Those that outlast it stand in for them."""
    first, last = _first_regular_submit(arrivals), arrivals[-1].submit
    seconds = _period(between(arrivals, first, last + 1), last - first)
    if first > arrivals[0].submit:
        early = count(sum(each.submit < first for each in arrivals), "job")
        note = f"The log's first {early} came long before the rest, and count only while the rest arrive."
        return recent_part(arrivals, first, first + seconds, (note,))
    jobs = between(arrivals, first, first + seconds)
    # A job that is longer than the period would overlap itself.
    overruns = between((replace(each, seconds=min(each.seconds, seconds)) for each in jobs), seconds, seconds)
    whole = Demand([*overruns, *jobs], seconds, len(jobs))
    if seconds > MAX_DAYS * DAY or _trend(load_of(whole.arrivals, seconds)):
        return recent_part(jobs, 0, seconds)
    return whole


def recent_part(arrivals: Sequence[Arrival], start: int, end: int, notes: tuple[str, ...] = ()) -> Demand:
    """The jobs of those days: at most a year, and only the last weeks if demand has clearly changed."""
    if end - start > MAX_DAYS * DAY:
        start, notes = end - MAX_DAYS * DAY, (*notes, f"Only the last {MAX_DAYS} days are used.")
    if change := _trend(load_of(between(arrivals, start, end), end - start)):
        weeks = (end - start) // WEEK
        kept = max(4, weeks // 4)
        way = "rose" if change > 0 else "fell"
        note = (
            f"In {weeks} weeks demand {way} by {abs(change):.0%} of its mean, so only the last {kept} weeks "
            "are used. Enter a growth rate if you expect that to go on."
        )
        start, notes = end - kept * WEEK, (*notes, note.replace("%", " %"))
    jobs = between(arrivals, start, end)
    return Demand(jobs, end - start, len(jobs), notes)


def shortness(demand: Demand) -> list[str]:
    if demand.seconds >= 2 * WEEK:
        return []
    size = f"{count(demand.jobs, 'job')} in {count(demand.seconds // DAY, 'day')}"
    return [f"The demand is only {size}, repeated without end. A month or more is a safer basis."]


def recent_change(load: Floats) -> list[str]:
    """A note if the last week is unlike the mean. Whether that will last, only the planner can say."""
    slots = WEEK // SLOT
    share = float(load[-slots:].mean() / load.mean()) if load.any() else 1
    if abs(share - 1) <= TREND_SHARE:
        return []
    fact = f"The last week's demand was {share * 100:.0f}\u202f% of the mean."
    return [f"{fact} If that lasts, enter it as next month's demand."]


def _first_regular_submit(arrivals: Sequence[Arrival]) -> int:
    """An export of a month also has the few old jobs that still ran in it. They begin no period."""
    first, last, later = (arrivals[index].submit for index in (0, -1, len(arrivals) // 50))
    return later if later - first > max(2 * DAY, (last - first) / 10) else first


def _period(jobs: Sequence[Arrival], last_submit: int) -> int:
    """The whole days in which jobs arrive, and those after them that are as busy."""
    days = last_submit // DAY + 1
    longest = min(days + MAX_DAYS, max(each.submit + each.seconds for each in jobs) // DAY + 1)
    daily = load_of(jobs, max(days, longest) * DAY).reshape(-1, DAY // SLOT).mean(axis=1)
    usual = max(daily[:days].mean(), daily[days - 1])
    while days < len(daily) and daily[days] >= 0.9 * usual:
        days += 1
    return days * DAY


def _trend(load: Floats) -> float:
    """The change from the first week to the last, as a share of the mean. 0 if it may be chance."""
    slots = WEEK // SLOT
    weekly = load[len(load) % slots :].reshape(-1, slots).mean(axis=1)
    if len(weekly) < TREND_WEEKS or not weekly.any():
        return 0
    week = np.arange(len(weekly)) - (len(weekly) - 1) / 2
    slope = week @ weekly / (week @ week)
    rest = weekly - weekly.mean() - slope * week
    error = math.sqrt(rest @ rest / (len(weekly) - 2) / (week @ week))
    change = float(slope * (len(weekly) - 1) / weekly.mean())
    return change if abs(slope) > TREND_ERRORS * error and abs(change) > TREND_SHARE else 0
