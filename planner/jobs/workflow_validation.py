"""Validates a job's recurrence, dependencies and priority."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import takewhile

from django.core.exceptions import ValidationError
from django.db.models import Q, Sum

from core.models import User
from core.slots import HOUR, instant
from planner.jobs.dependencies import followers_of
from planner.jobs.models import MAX_HOURS, PLANNED
from planner.jobs.recurring import times_of
from planner.models import Job
from planner.scheduling.recurrence import rule_fault
from planner.states import JobState, Kind

PRIORITY_PERIOD = timedelta(days=7)
MOST_LINKS = 20_000


def clean_recurrence(job: Job, stored: Job | None, now: datetime) -> dict[str, str]:
    """Returns the errors by field. A deadline is the first occurrence's, and becomes `due_hours`."""
    job.cron = " ".join(job.cron.split())
    if stored and bool(stored.cron) != bool(job.cron):
        return {"cron": "A job cannot begin or cease to recur. Duplicate it instead."}
    if not job.cron:
        extras = (name for name in ("time_zone", "due_hours", "repeats_until") if getattr(job, name))
        return dict.fromkeys(extras, "This is only for a job that recurs.")
    if job.kind == Kind.INFERENCE or job.count > 1:
        return {"cron": "Online inference and sweeps cannot recur."}
    if fault := rule_fault(job.cron):
        return {"cron": fault}
    first = next(times_of(job, now), None)
    if first is None:
        return {} if stored else {"repeats_until": "The rule names no time before then."}
    if job.deadline:
        if job.due_hours or not 60 <= instant(job.deadline) - first[0] <= MAX_HOURS * HOUR:
            return {"deadline": "Give the hours after which each time is due instead."}
        job.due_hours, job.deadline = (instant(job.deadline) - first[0]) / HOUR, None
    return {}


def check_dependencies(job: Job, earlier: Sequence[Job], *, by: User | None) -> None:
    """Raises ValidationError if the job cannot depend on `earlier`. Existing links are not checked again."""
    kept = set(job.after.all()) if job.pk else set()
    if earlier and job.kind == Kind.INFERENCE:
        raise ValidationError({"after": "Online inference runs when its profile says."})
    if job.count * sum(each.count for each in earlier) > MOST_LINKS:
        raise ValidationError({"after": f"That links more than the limit of {MOST_LINKS:,} pairs of jobs."})
    for each in earlier:
        if each not in kept and (fault := _link_fault(job, each, by)):
            raise ValidationError({"after": fault})
    if job.pk and set(earlier) - kept and (through := _closing_cycle(job, earlier)):
        raise ValidationError({"after": f"That would be a cycle: {through} itself waits for this job."})


def _link_fault(job: Job, earlier: Job, by: User | None) -> str:
    if by and not by.sees_team(earlier.team_id):
        return f"There is no job {earlier.pk} among yours."
    if earlier.kind == Kind.INFERENCE:
        return f"{earlier} is online inference, which never completes."
    if earlier.cron and not job.cron:
        return f"{earlier} recurs, so it never completes. Name one of its times."
    if earlier.state == JobState.UNKNOWN:
        return f"{earlier} is not known to have completed. If it has, report that on its page first."
    if not earlier.is_open and earlier.state not in (JobState.COMPLETED, JobState.HELD):
        return f"{earlier} is {earlier.get_state_display().lower()}, so it will never complete."
    return ""


def _closing_cycle(job: Job, earlier: Sequence[Job]) -> Job | None:
    own = {job.pk, *job.members.values_list("pk", flat=True)}
    later = own | followers_of(own)
    later |= set(Job.objects.filter(pk__in=later, group__count__gt=1).values_list("group", flat=True))
    return next((each for each in earlier if each.pk in later), None)


def priority_hours_by_team(team_ids: list[int], now: datetime, *, but: Job | None = None) -> dict[int, float]:
    """The urgent or important work that is open or of the last week. A series counts at least a week."""
    recent = Job.objects.filter(Q(submitted_at__gt=now - PRIORITY_PERIOD) | Q(closed_at=None))
    marked = Job.objects.filter(Q(urgent=True) | Q(important=True), team__in=team_ids, pk__in=recent)
    if but:
        marked = marked.exclude(pk=but.pk).exclude(group=but.pk, group__cron="")
    jobs = marked.filter(PLANNED).exclude(state=JobState.CANCELLED, runs=None)
    by_group = jobs.exclude(group__cron__gt="", not_before__gt=now).order_by().values_list("team", "group")
    hours = {team_id: dict[int | None, float]() for team_id in team_ids}
    for team_id, group_id, work in by_group.annotate(hours=Sum("work")):
        hours[team_id][group_id] = work
    for series in marked.filter(closed_at=None).exclude(cron=""):
        theirs = hours[series.team_id]
        theirs[series.pk] = max(theirs.get(series.pk, 0), _priority_hours(series, now))
    return {team_id: float(sum(theirs.values())) for team_id, theirs in hours.items()}


def check_priority(jobs: Sequence[tuple[Job, Job | None]], *, by: User | None, now: datetime) -> None:
    """Raises ValidationError if jobs, each with its stored version, pass a team's limit. Planners may."""
    if by is None or by.is_planner:
        return
    used: dict[int, float] = {}
    for job, stored in jobs:
        limit = job.team.priority_hours
        wanted = _priority_hours(job, now)
        had = _priority_hours(stored, now) if stored and stored.team == job.team else 0
        if limit is not None and stored and had and not wanted and stored.has_started and not stored.cron:
            raise ValidationError({"urgent" if stored.urgent else "important": "It has started as such."})
        if limit is None or wanted <= had:
            continue
        if job.team_id not in used:
            used[job.team_id] = priority_hours_by_team([job.team_id], now, but=stored)[job.team_id]
        if used[job.team_id] + wanted > limit + 1e-6:
            message = (
                f"{job.team} may mark {limit:,} A100 hours a week as urgent or important. It has marked "
                f"{used[job.team_id]:,.0f}, and {job} has {wanted:,.0f}. A planner can mark it for you."
            )
            raise ValidationError({"urgent" if job.urgent else "important": message})
        used[job.team_id] += wanted


def _priority_hours(job: Job, now: datetime) -> float:
    """Its work if it is urgent or important. For a recurring job, that of a week from its next occurrence."""
    if not (job.urgent or job.important):
        return 0
    if not job.cron:
        return job.work * job.count
    times = (at for at, _ in times_of(job, now))
    until = next(times, 0) + PRIORITY_PERIOD.total_seconds()
    return job.work * (1 + len(list(takewhile(lambda at: at < until, times))))
