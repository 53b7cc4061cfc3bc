from datetime import datetime

from django.db.models import Case, Count, OuterRef, Q, QuerySet, Subquery, When

from core.models import Role, User
from planner.jobs.models import PLANNED
from planner.models import Job
from planner.states import OPEN_JOB_STATES, JobState

# A held job is closed for planning, but its scheduler still has it.
HAS_NOT_ENDED = Q(state__in=(*OPEN_JOB_STATES, JobState.HELD))

JOBS_FOR_SUGGESTIONS = 1000


def visible_jobs(user: User) -> QuerySet[Job]:
    """A sweep of which some jobs were cancelled has their number in `num_cancelled`."""
    cancelled = Job.objects.filter(group=OuterRef("pk"), state=JobState.CANCELLED).order_by().values("group")
    num_cancelled = Subquery(cancelled.annotate(number=Count("pk")).values("number"))
    jobs = Job.objects.select_related("team", "gpu_type", "planned_pool__site", "planned_pool__gpu_type")
    jobs = jobs.annotate(num_cancelled=Case(When(count__gt=1, then=num_cancelled)))
    return jobs if user.sees_all_teams else jobs.filter(team__in=user.team_ids)


def changeable_jobs(user: User) -> QuerySet[Job]:
    jobs = visible_jobs(user)
    return jobs if user.is_lead else jobs.none() if user.is_viewer else jobs.filter(submitted_by=user)


def recent_projects(user: User) -> list[str]:
    """Those of the latest jobs that the user sees."""
    jobs = visible_jobs(user).filter(project__gt="", group=None).order_by("-pk")
    return sorted(set(jobs.values_list("project", flat=True)[:JOBS_FOR_SUGGESTIONS]), key=str.casefold)


def likely_owners(user: User) -> list[str]:
    """The names of the people in the teams that the user sees."""
    everyone = User.with_stand_ins.filter(successor=None)
    people = everyone if user.sees_all_teams else User.objects.filter(teams__in=user.team_ids)
    return list(people.exclude(role=Role.VIEWER).values_list("username", flat=True).distinct())


def waiting_now(now: datetime) -> Q:
    """The single jobs, also those of sweeps, whose earliest start has come. Inference does not queue."""
    is_released = ~Q(not_before__gt=now) & ~Q(held_until__gt=now)
    return PLANNED & Q(state=JobState.WAITING, throughput=None) & is_released
