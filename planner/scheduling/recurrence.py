"""The times of a cron rule in a time zone. Each happens once, also on the days when clocks change."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta, tzinfo
from itertools import islice, pairwise

from croniter import CroniterBadDateError, CroniterError

from core.slots import DAY, SLOT, Instant, on_the_clock
from planner.scheduling.cron_fields import wall_times

EXAMPLE = "30 2 * * * is every night at 02:30"


def occurrences(rule: str, zone: tzinfo, after: Instant) -> Iterator[Instant]:
    """A time that clocks skip counts as the end of the skip, and one that they repeat as its first."""
    # By the wall clock, and from early enough that a skipped time is not passed over.
    walls = wall_times(rule, datetime.fromtimestamp(after, zone).replace(tzinfo=None) - timedelta(hours=3))
    while True:
        try:
            wall = walls.get_next(datetime)
        except CroniterBadDateError:  # No day is left for it.
            return
        if (at := on_the_clock(wall.date(), wall.time(), zone)) > after:
            yield (after := at)


def pair_times(earlier: Mapping[int, Instant], times: Sequence[Instant]) -> dict[Instant, int]:
    """Which job stands for which of a changed rule's sorted `times`. `earlier` has the jobs' times by id.

    A job stands for the nearest time, if that is less than a day off and no other job is nearer to it.
    """
    pairs = []
    for job_id, old in earlier.items() if times else ():
        index = bisect_left(times, old)
        distance, later_first = min((abs(at - old), -at) for at in times[max(0, index - 1) : index + 1])
        if distance < DAY:
            pairs.append((distance, job_id, -later_first))
    return {at: job_id for _, job_id, at in sorted(pairs, reverse=True)}


def rule_fault(rule: str) -> str:
    fields = rule.split()
    if not (len(fields) == 5 or (len(fields) == 1 and rule.startswith("@"))):
        return f"Give minute, hour, day, month and weekday: {EXAMPLE}."
    if re.search(r"(?i)(^|[\s,])[rh]\b", rule):
        return "A random time would differ from day to day. Name one."
    try:
        walls = wall_times(rule, datetime.fromisoformat("2030-01-01"))
        times = list(islice(walls.all_next(datetime), 200))
    except (CroniterError, ValueError, OverflowError):
        return f"This is no cron rule, or it names a day that never comes: {EXAMPLE}."
    if len(times) < 2:
        return "This rule names a day that never comes."
    is_dense = any((later - one).total_seconds() < SLOT for one, later in pairwise(times))
    return "A job can recur at most every 15 minutes." if is_dense else ""
