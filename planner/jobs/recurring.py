"""A recurring job is a group. Each time that its rule names is planned as a job."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise, takewhile
from zoneinfo import ZoneInfo

from django.conf import settings
from django.db.models import F, Q, QuerySet

from core.errors import Conflict
from core.models import Installation
from core.services.notifications import Message, notify
from core.slots import DAY, FOREVER, HOUR, Instant, day_of, instant, midnight, to_datetime
from planner.jobs.fields import INHERITED
from planner.jobs.groups import member_of
from planner.models import Job
from planner.scheduling.horizon import MAX_DAYS
from planner.scheduling.recurrence import occurrences, pair_times
from planner.states import KINDS_WITH_DEADLINE, OPEN_JOB_STATES, JobState, Kind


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


def times_ahead(series: Job, now: datetime) -> list[tuple[Instant, Instant]]:
    """Those up to the end of tomorrow, or else the next, if it is within seven days."""
    home, times = Installation.load().zone, list[tuple[Instant, Instant]]()
    soon, latest = (midnight(day_of(instant(now), home), home, days) for days in (2, MAX_DAYS))
    for time in times_of(series, now):
        if time[0] >= (soon if times else latest):
            break
        times.append(time)
    return times


def counted_jobs(team_id: int) -> QuerySet[Job]:
    """What counts towards a team's limit. A recurring job does by itself, as it may have no time yet."""
    jobs = Job.objects.filter(team=team_id, state__in=OPEN_JOB_STATES, count=1, is_external=False)
    return jobs.exclude(kind=Kind.INFERENCE)


def extend_series(series: Job, *, now: datetime) -> None:
    """Add the coming times for which no job stands.

    They may pass the team's limit, so that a sweep costs it no night, but cannot pile up without end.
    """
    taken = _jobs_by_time(series, now)
    missing = [time for time in times_ahead(series, now) if time not in taken]
    most = 2 * settings.MAX_TEAM_JOBS
    room = max(0, most - counted_jobs(series.team_id).count())
    Job.objects.bulk_create(_member(series, *time, now) for time in missing[:room])
    if len(missing) > room:
        body = f"Its team has {most:,} open jobs. Cancel some, and the next day adds the times still ahead."
        path = series.get_absolute_url()
        notify([Message(f"Times of {series} were not added", path, body, series.team_id)], now=now)
    for each in (series, *series.followers.filter(state__in=OPEN_JOB_STATES).exclude(cron="")):
        _link(each)


def _jobs_by_time(series: Job, now: datetime) -> dict[tuple[Instant, Instant], Job]:
    """The recent and coming jobs, cancelled ones too, by the time of the rule for which each stands."""
    members = series.members.exclude(state=JobState.CANCELLED, is_skipped=False)
    jobs = members.filter(not_before__gt=now - timedelta(days=1)).in_bulk()
    starts = {pk: instant(job.not_before or now) for pk, job in jobs.items()}
    if not starts:
        return {}
    until, times = (
        max(starts.values()) + DAY,
        occurrences(series.cron, zone_of(series), instant(now) - 2 * DAY),
    )
    following = dict(takewhile(lambda pair: pair[0] < until, pairwise(times)))
    return {(at, following[at]): jobs[pk] for at, pk in pair_times(starts, list(following)).items()}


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


def renew_series(series: Job, *, now: datetime, is_edit: bool = True) -> None:
    """Each coming job moves to the time for which it stands, with its pin or its cancellation.

    One that stands for no coming time is removed. Unless its series was edited, it stays where it is if
    its new time has just passed or another job comes after it.
    """
    ahead = series.members.filter(state=JobState.WAITING, not_before__gt=now)
    first = max(instant(now) + 1, instant(series.not_before or now))
    last = instant(series.repeats_until) if series.repeats_until else FOREVER
    kept = []
    for time, job in _jobs_by_time(series, now).items():
        is_movable = job.state in (JobState.WAITING, JobState.CANCELLED) and (job.not_before or now) > now
        if is_movable and first <= time[0] <= last:
            moved = _member(series, *time, now)
            names = ("name", *INHERITED) if job.is_open else ("name", "not_before", "deadline")
            Job.objects.filter(pk=job.pk).update(
                **{name: getattr(moved, name) for name in names}, revision=F("revision") + 1
            )
            kept.append(job.pk)
        elif not is_edit:
            kept.append(job.pk)
    surplus = ahead.exclude(pk__in=kept)
    followers = Job.objects.filter(after__in=surplus, state__in=OPEN_JOB_STATES)
    followers = followers.filter(Q(group=None) | Q(group__cron=""))
    if is_edit and (stranded := followers.first()):
        raise Conflict(
            f"Job {stranded.pk} comes after a coming time of {series}. Change that first.", code="in_use"
        )
    surplus = surplus.exclude(followers__in=followers)
    surplus.filter(runs=None).delete()
    surplus.update(state=JobState.CANCELLED, closed_at=now, not_before=now)
    extend_series(series, now=now)
