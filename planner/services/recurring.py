"""A recurring job is a group. Each time that its rule names is planned as a job."""

from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise, takewhile
from zoneinfo import ZoneInfo

from django.conf import settings
from django.db.models import F, Max, Q, QuerySet

from core.errors import Conflict
from core.models import Installation
from core.slots import FOREVER, HOUR, Instant, day_of, instant, midnight, to_datetime
from planner.models import Job
from planner.models.jobs import PLANNED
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


def times_to_add(series: Job, covered: datetime | None, now: datetime) -> list[tuple[Instant, Instant]]:
    """Those after `covered` up to the end of tomorrow, or else the next, if it is within seven days."""
    home, times = Installation.load().zone, list[tuple[Instant, Instant]]()
    soon, latest = (midnight(day_of(instant(now), home), home, days) for days in (2, MAX_DAYS))
    for time in times_of(series, max(now, covered or now)):
        if time[0] >= (soon if times or (covered and covered > now) else latest):
            break
        times.append(time)
    return times


def jobs_in(job: Job, now: datetime) -> int:
    """How many a new job adds to the plan."""
    return len(times_to_add(job, None, now)) if job.cron else job.count


def extend_series(series: Job, *, now: datetime) -> None:
    """A time that was cancelled by itself stays so. Past the limit of open jobs, times are added later."""
    covered = series.members.aggregate(until=Max("not_before"))["until"]
    room = max(0, settings.MAX_PLAN_JOBS - Job.objects.filter(PLANNED, state__in=OPEN_JOB_STATES).count())
    Job.objects.bulk_create(_member(series, *time, now) for time in times_to_add(series, covered, now)[:room])
    for each in (series, *series.followers.filter(state__in=OPEN_JOB_STATES).exclude(cron="")):
        _link(each)


def _link(series: Job) -> None:
    """Each waiting time comes after the series' plain jobs, and the others' latest times up to its own."""
    earlier, waiting = list(series.after.all()), series.members.filter(state=JobState.WAITING)
    for member in waiting if earlier else waiting.exclude(after=None):
        meant = {
            each.members.filter(not_before__lte=member.not_before).order_by("not_before").last()
            if each.cron
            else each
            for each in earlier
        }
        if (found := set(filter(None, meant))) != set(member.after.all()):
            member.after.set(found)
            waiting.filter(pk=member.pk).update(revision=F("revision") + 1)


def open_series() -> QuerySet[Job]:
    return Job.objects.filter(state__in=OPEN_JOB_STATES).exclude(cron="").order_by("pk")


def renew_series(series: Job, *, now: datetime) -> None:
    """After an edit, the times that lie ahead are made anew, also those that were skipped."""
    ahead = series.members.filter(state__in=[JobState.WAITING, JobState.CANCELLED], not_before__gt=now)
    followers = Job.objects.filter(after__in=ahead, state__in=OPEN_JOB_STATES)
    if stranded := followers.filter(Q(group=None) | Q(group__cron="")).first():
        raise Conflict(
            f"Job {stranded.pk} comes after a coming time of {series}. Change that first.", code="in_use"
        )
    ahead.filter(runs=None).delete()
    ahead.update(state=JobState.CANCELLED, closed_at=now, not_before=now)
    extend_series(series, now=now)
