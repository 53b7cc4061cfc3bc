"""Holds after a launch that did not start: on the job, or on its pool if the fault is not the job's alone."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from django.db import transaction
from django.db.models import F, Q, QuerySet

from core.errors import Conflict
from core.models import User
from core.services import audit
from fleet.models import Backend, Pool
from fleet.services.backends import pool_resume
from planner.dispatch.alarms import alarms_clear
from planner.jobs.access import may_change, require_may_change
from planner.models import Job, Launch
from planner.plans.replan_requests import request_replan
from planner.runs.unit_of_work import working_copy_at
from planner.states import Ending, JobState

# What a passing test shows to be over. It says nothing about free GPUs or quotas.
SET_UP_FAULTS = (Ending.NEEDS_ADMIN, Ending.NO_ANSWER)


@dataclass(frozen=True)
class Hold:
    cause: str
    until: datetime
    may_lift: bool
    pool: Pool | None = None
    job_ids: Collection[int] = ()


def refusal_subject(backend_id: int) -> str:
    return f"backend {backend_id} refuses"


def holding_jobs(now: datetime) -> QuerySet[Launch]:
    """The launches whose jobs wait because of them. A declined start also sets `held_until`."""
    return Launch.objects.filter(
        holds_until__gt=now, job__held_until=F("holds_until"), job__state=JobState.WAITING
    )


def holds_on(job: Job, user: User, now: datetime) -> list[Hold]:
    """Those on the job or its group's jobs, and on the pools that have refused them or that they wait for."""
    if not job.is_open:
        return []
    waiting = Job.objects.filter(Q(group=job) if job.is_group else Q(pk=job.pk), state=JobState.WAITING)
    by_cause = defaultdict(list)
    for launch in holding_jobs(now).filter(job__in=waiting):
        by_cause[launch.cause].append((launch.holds_until or now, launch.job_id))
    holds = [
        Hold(cause, max(held)[0], may_change(user, job), job_ids=[pk for _, pk in held])
        for cause, held in by_cause.items()
    ]
    refusing = Launch.objects.filter(job__in=waiting, holds_until__gt=now).values("run__pool")
    is_needed = Q(pk__in=refusing) | Q(pk__in=waiting.values("planned_pool"))
    for pool in Pool.objects.filter(is_needed, unavailable_until__gt=now).select_related("site", "gpu_type"):
        holds.append(Hold(_cause_for(user, pool), pool.unavailable_until or now, user.is_planner, pool))
    return holds


def job_hold_lift(job: Job, *, by: User | None, now: datetime) -> None:
    require_may_change(by, job)
    launches = holding_jobs(now).filter(Q(job=job) | Q(job__group=job))
    if not _lift_from_jobs(launches, by=by, now=now):
        raise Conflict("No refused launch holds this job back.", code="stale")


@transaction.atomic
def holds_lift_after_fix(
    backend: Backend, *, by: User | None, now: datetime, team_id: int | None = None, is_tested: bool = False
) -> int:
    """Lift the holds that a changed setting or a passing test may have made needless. Returns their number.

    If the fault remains, the next launch brings the hold and the alarm back.
    """
    is_affected = Q(backend=backend) & ~Q(ending=Ending.ALREADY_RUNNING)
    if team_id:
        is_affected &= Q(job__team=team_id)
    if is_tested:
        is_affected &= Q(ending__in=SET_UP_FAULTS)
    lifted = 0
    if (on_jobs := holding_jobs(now).filter(is_affected)).exists():
        lifted = _lift_from_jobs(on_jobs, by=by, now=now)
    on_pools = Launch.objects.filter(
        is_affected,
        ending__in=SET_UP_FAULTS,
        holds_until__gt=now,
        run__pool__unavailable_until=F("holds_until"),
    )
    for pool in Pool.objects.filter(pk__in=on_pools.values("run__pool")):
        pool_resume(pool, by=by, now=now)
        lifted += 1
    others = holding_jobs(now).filter(backend=backend, ending=Ending.NEEDS_ADMIN)
    if is_tested or (lifted and not others.exists()):
        alarms_clear(refusal_subject(backend.pk), now=now)
    return lifted


def _lift_from_jobs(launches: QuerySet[Launch], *, by: User | None, now: datetime) -> int:
    with working_copy_at(now, by=by) as working:
        jobs = list(Job.objects.filter(pk__in=launches.values("job")))
        Job.objects.filter(pk__in=[job.pk for job in jobs]).update(held_until=None)
        for job in jobs:
            if job.pk in working.jobs and working.jobs[job.pk].is_waiting:
                working.void_placement(job.pk)
            audit.log(job, "hold lifted", by=by)
        if jobs:
            request_replan("A hold was lifted", by=by, now=now, at_once=True)
    return len(jobs)


def _cause_for(user: User, pool: Pool) -> str:
    """The details may name another team's account or quota."""
    launch = Launch.objects.filter(run__pool=pool, holds_until=pool.unavailable_until).first()
    if launch and not user.sees_team(launch.run.team_id):
        return launch.get_ending_display()
    return pool.unavailable_because.rstrip(".")
