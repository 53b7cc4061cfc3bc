"""A recurring job (a series) is a group. Each occurrence of its cron rule is planned as a job."""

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
from planner.jobs.fields import FORECAST_FIELDS, INHERITED, is_resized, member_of, values_of
from planner.jobs.forecasts import Forecaster
from planner.models import Job
from planner.scheduling.horizon import MAX_DAYS
from planner.scheduling.recurrence import occurrences, pair_times
from planner.states import OPEN_JOB_STATES, JobState, Kind


def zone_of(series: Job) -> ZoneInfo:
    return ZoneInfo(series.time_zone) if series.time_zone else Installation.load().zone


def times_of(series: Job, after: datetime) -> Iterator[tuple[Instant, Instant]]:
    """Each coming occurrence, paired with the one after it."""
    since = max(instant(after), instant(series.not_before) - 1 if series.not_before else 0)
    until = instant(series.repeats_until) if series.repeats_until else FOREVER
    times = occurrences(series.cron, zone_of(series), since)
    return takewhile(lambda pair: pair[0] <= until, pairwise(times))


def next_time_of(series: Job, now: datetime) -> Job:
    """The unsaved job for its next occurrence."""
    return _member(series, *next(times_of(series, now), (instant(now), instant(now) + HOUR)), now)


def _member(series: Job, at: Instant, following: Instant, now: datetime) -> Job:
    seconds = round(series.due_hours * HOUR) if series.due_hours else following - at
    return member_of(
        series,
        now=now,
        name=f"{series.name[:180]} {datetime.fromtimestamp(at, zone_of(series)):%Y-%m-%d %H:%M}",
        not_before=to_datetime(at),
        deadline=to_datetime(at + seconds) if series.is_due else None,
    )


def times_ahead(series: Job, now: datetime) -> list[tuple[Instant, Instant]]:
    """The occurrences up to the end of tomorrow, or else the next, if it is within seven days."""
    home = Installation.load().zone
    times: list[tuple[Instant, Instant]] = []
    soon, latest = (midnight(day_of(instant(now), home), home, days) for days in (2, MAX_DAYS))
    for time in times_of(series, now):
        if time[0] >= (soon if times else latest):
            break
        times.append(time)
    return times


def counted_jobs(team_id: int) -> QuerySet[Job]:
    """The jobs that count towards a team's limit. A series counts too, as it may have no occurrence yet."""
    jobs = Job.objects.filter(team=team_id, state__in=OPEN_JOB_STATES, count=1, is_external=False)
    return jobs.exclude(kind=Kind.INFERENCE)


def extend_series(series: Job, *, now: datetime) -> None:
    """Add the occurrences of a new day, with what its team's finished jobs have shown by now."""
    Forecaster().apply(series)
    series.save(update_fields=FORECAST_FIELDS)
    add_occurrences(series, now=now)


def add_occurrences(series: Job, *, now: datetime) -> None:
    """Add a job for each coming occurrence that has none.

    They may pass the team's limit, so that a large sweep blocks no nightly job, but only up to twice that.
    """
    taken = _jobs_by_time(series, now)
    missing = [time for time in times_ahead(series, now) if time not in taken]
    most = 2 * settings.MAX_TEAM_JOBS
    room = max(0, most - counted_jobs(series.team_id).count())
    Job.objects.bulk_create(_member(series, *time, now) for time in missing[:room])
    if len(missing) > room:
        body = f"Its team has {most:,} open jobs. Cancel some, and the next day adds the times still ahead."
        path = series.get_absolute_url()
        title = f"Times of {series} were not added"
        notify([Message(title, path, body, series.team_id, series.submitted_by_id)], now=now)
    for each in (series, *series.followers.filter(state__in=OPEN_JOB_STATES).exclude(cron="")):
        _link(each)


def _jobs_by_time(series: Job, now: datetime) -> dict[tuple[Instant, Instant], Job]:
    """The recent and coming jobs, skipped ones too, by the occurrence that each belongs to."""
    members = series.members.exclude(state=JobState.CANCELLED, is_skipped=False)
    jobs = members.filter(not_before__gt=now - timedelta(days=1)).in_bulk()
    starts = {pk: instant(job.not_before or now) for pk, job in jobs.items()}
    if not starts:
        return {}
    until = max(starts.values()) + DAY
    times = occurrences(series.cron, zone_of(series), instant(now) - 2 * DAY)
    following = dict(takewhile(lambda pair: pair[0] < until, pairwise(times)))
    return {(at, following[at]): jobs[pk] for at, pk in pair_times(starts, list(following)).items()}


def _link(series: Job) -> None:
    """Make each waiting job depend on the series' predecessors, or a recurring one's latest occurrence."""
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
    """Move each coming job to its occurrence under the current rule, with its pin or its cancellation.

    One that has no coming occurrence is removed. Unless its series was edited, it stays where it is if
    its new time has just passed or another job depends on it.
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
            values = values_of(moved, names)
            if job.is_open and is_resized(moved, job):
                values |= values_of(moved, FORECAST_FIELDS)
            Job.objects.filter(pk=job.pk).update(**values, revision=F("revision") + 1)
            kept.append(job.pk)
        elif not is_edit:
            kept.append(job.pk)
    surplus = ahead.exclude(pk__in=kept)
    followers = Job.objects.filter(after__in=surplus, state__in=OPEN_JOB_STATES)
    followers = followers.filter(Q(group=None) | Q(group__cron=""))
    if is_edit and (stranded := followers.first()):
        message = f"Job {stranded.pk} comes after a coming time of {series}. Change that first."
        raise Conflict(message, code="in_use")
    surplus = surplus.exclude(followers__in=followers)
    surplus.filter(runs=None).delete()
    surplus.update(state=JobState.CANCELLED, closed_at=now, not_before=now)
    add_occurrences(series, now=now)
