"""A recurring job is a group. Each time that its rule names is planned as a job."""

from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise, takewhile
from zoneinfo import ZoneInfo

from django.db.models import F, Max

from core.errors import Conflict
from core.models import Installation
from core.slots import FOREVER, HOUR, Instant, day_of, instant, midnight, to_datetime
from planner.models import Job
from planner.planning.horizon import MAX_DAYS
from planner.planning.recurrence import occurrences
from planner.services.profiles import member_of
from planner.states import KINDS_WITH_DEADLINE, OPEN_JOB_STATES, JobState


def zone_of(series: Job) -> ZoneInfo:
    return ZoneInfo(series.time_zone) if series.time_zone else Installation.load().zone


def times_of(series: Job, after: datetime) -> Iterator[tuple[Instant, Instant]]:
    """Each coming time, with the one after it."""
    since = max(instant(after), instant(series.not_before) - 1 if series.not_before else 0)
    until = instant(series.repeats_until) if series.repeats_until else FOREVER
    return takewhile(
        lambda pair: pair[0] <= until, pairwise(occurrences(series.cron, zone_of(series), since))
    )


def next_time_of(series: Job, now: datetime) -> Job:
    """Not saved."""
    return _member(series, *next(times_of(series, now), (instant(now), instant(now) + HOUR)), now)


def _member(series: Job, at: Instant, following: Instant, now: datetime) -> Job:
    seconds = round(series.due_hours * HOUR) if series.due_hours else following - at
    is_due = series.due_hours or (series.kind in KINDS_WITH_DEADLINE and not series.urgent)
    return member_of(
        series,
        now=now,
        name=f"{series.name[:180]} {datetime.fromtimestamp(at, zone_of(series)):%Y-%m-%d %H:%M}",
        not_before=to_datetime(at),
        deadline=to_datetime(at + seconds) if is_due else None,
    )


def extend_series(series: Job, *, now: datetime) -> None:
    """Adds the times up to the end of tomorrow, or else the next, once it is within the longest horizon.

    Times that passed while gpuplan was down for longer than that are not made up for.
    """
    home = Installation.load().zone
    soon, latest = (midnight(day_of(instant(now), home), home, days) for days in (2, MAX_DAYS))
    # One that was cancelled by itself stays so. An edit deletes those that it replaces.
    covered = series.members.aggregate(until=Max("not_before"))["until"]
    has_next, members = bool(covered and covered > now), list[Job]()
    for at, following in times_of(series, max(now, covered or now)):
        if at >= (soon if has_next or members else latest):
            break
        members.append(_member(series, at, following, now))
    Job.objects.bulk_create(members)
    if members and (earlier := list(series.after.exclude(cron=""))):
        for each in earlier:
            extend_series(each, now=now)
        follow_series(members, earlier)


def follow_series(members: list[Job], earlier: list[Job]) -> None:
    """Each comes after the latest time of the other series that is not later than its own."""
    for member in members:
        latest = (
            each.members.filter(not_before__lte=member.not_before).order_by("not_before").last()
            for each in earlier
        )
        member.after.set(filter(None, latest))


def extend_all_series(*, now: datetime) -> None:
    for series in Job.objects.filter(state__in=OPEN_JOB_STATES).exclude(cron="").order_by("pk"):
        extend_series(series, now=now)


def renew_series(series: Job, *, now: datetime) -> None:
    """After an edit, the times that lie ahead are made anew, also those that were skipped."""
    ahead = series.members.filter(state__in=[JobState.WAITING, JobState.CANCELLED], not_before__gt=now)
    followers = list(Job.objects.filter(after__in=ahead).exclude(group=series).distinct())
    if stranded := next((each for each in followers if not (each.group and each.group.cron)), None):
        raise Conflict(f"{stranded} comes after one of its next times. Change that first.", code="in_use")
    ahead.filter(runs=None).delete()
    ahead.update(state=JobState.CANCELLED, closed_at=now, not_before=now)
    extend_series(series, now=now)
    for follower in followers:
        follow_series([follower], list(follower.group.after.exclude(cron="")) if follower.group else [])
    Job.objects.filter(pk__in=[each.pk for each in followers]).update(revision=F("revision") + 1)
