"""How much one team may have open. Urgent jobs and inference count apart, so nothing else can block them."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db.models import F, Sum

from core.models import Team
from core.prepared import prepared
from planner.jobs.inference import open_profiles
from planner.jobs.models import PLANNED
from planner.jobs.recurring import counted_jobs, times_ahead
from planner.jobs.validation import JobRelations
from planner.models import Job
from planner.states import OPEN_JOB_STATES

# Every snapshot reads them all. A dependency on a sweep counts once for each of its jobs.
MAX_TEAM_DEPENDENCIES = 50_000


class Limit(StrEnum):
    JOBS = "open jobs"
    URGENT = "open urgent jobs"
    BLOCKS = "daily blocks of inference"
    DEPENDENCIES = "dependencies between open jobs"


def check_limits(jobs: Sequence[tuple[Job, JobRelations]], *, now: datetime) -> None:
    """Raises ValidationError if storing these new or edited jobs would add to a count beyond its limit."""
    growth = Counter[tuple[Team, Limit]]()
    stored = Job.objects.select_related("team").in_bulk([job.pk for job, _ in jobs if job.pk])
    for job, relations in jobs:
        num_jobs = _num_planned(job, now)
        if old := stored.get(job.pk):
            num_open = old.members.filter(closed_at=None).count() + bool(old.cron) if old.is_group else 1
            num_jobs += num_open - _num_planned(old, now)
            growth.subtract(_usage(old, num_open, list(old.after.all())))
        growth.update(_usage(job, num_jobs, relations.after))
    for (team, limit), more in (+growth).items():
        if limit != Limit.JOBS or not _has_ample_room(team, more):
            _check(team, limit, more)


def _num_planned(job: Job, now: datetime) -> int:
    return 1 + len(times_ahead(job, now)) if job.cron else job.count


def _usage(job: Job, num_jobs: int, earlier: Sequence[Job]) -> dict[tuple[Team, Limit], int]:
    if job.is_profile:
        return {(job.team, Limit.BLOCKS): len(job.profile or [])}
    return {
        (job.team, Limit.URGENT if job.urgent else Limit.JOBS): num_jobs,
        (job.team, Limit.DEPENDENCIES): num_jobs * sum(each.count for each in earlier),
    }


def _check(team: Team, limit: Limit, more: int) -> None:
    most = {
        Limit.JOBS: settings.MAX_TEAM_JOBS,
        Limit.URGENT: settings.MAX_TEAM_URGENT_JOBS,
        Limit.BLOCKS: settings.MAX_TEAM_BLOCKS,
        Limit.DEPENDENCIES: MAX_TEAM_DEPENDENCIES,
    }[limit]
    used = _used(team, limit)
    if used + more > most:
        raise ValidationError(
            f"That would pass team {team}'s limit of {most:,} {limit}: "
            f"it has {used:,}, and this adds {more:,}.",
            code="limit",
        )
    share = settings.MAX_PLAN_JOBS // Team.objects.count()
    if limit == Limit.JOBS and used + more > share:
        total = Job.objects.filter(PLANNED, state__in=OPEN_JOB_STATES).count()
        if total + more > settings.MAX_PLAN_JOBS:
            raise ValidationError(
                f"That would pass the limit of {settings.MAX_PLAN_JOBS:,} open jobs of all teams. Beyond it, "
                f"a team may have its equal share of {share:,}, and {team} has {used:,}.",
                code="limit",
            )


def _has_ample_room(team: Team, more: int) -> bool:
    """A quick test that reads only indexes. It counts all open rows, so also groups and inference."""
    rows = prepared(Job).filter(state__in=OPEN_JOB_STATES)
    return (
        rows.filter(team=team).count() + more <= settings.MAX_TEAM_JOBS
        and rows.count() + more <= settings.MAX_PLAN_JOBS
    )


def _used(team: Team, limit: Limit) -> int:
    if limit == Limit.BLOCKS:
        profiles = open_profiles().filter(team=team).values_list("profile", flat=True)
        return sum(len(profile or []) for profile in profiles)
    if limit == Limit.DEPENDENCIES:
        links = Job.after.through.objects.filter(from_job__team=team, from_job__state__in=OPEN_JOB_STATES)
        return links.aggregate(pairs=Sum(F("from_job__count") * F("to_job__count")))["pairs"] or 0
    return counted_jobs(team.pk).filter(urgent=limit == Limit.URGENT).count()
