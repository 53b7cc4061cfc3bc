"""Finds the jobs that have lost spot machines, and what the fallback policy must know of their launches."""

from django.db.models import QuerySet

from core.slots import instant, to_datetime
from fleet.models import Pool, Purchase
from planner.models import Job, Launch, LaunchRules
from planner.scheduling import spot_fallback
from planner.scheduling.run_state import WorkingCopy
from planner.states import Ending


def _losses() -> QuerySet[Launch]:
    return Launch.objects.filter(
        run__pool__purchase=Purchase.SPOT, ending__in=[Ending.RECLAIMED, Ending.NO_CAPACITY]
    ).exclude(released_at=None)


def jobs_that_lost_spot() -> QuerySet[Job]:
    return Job.objects.filter(closed_at=None, pk__in=_losses().values("job"))


def review(working: WorkingCopy, rules: LaunchRules) -> None:
    for job_id in jobs_that_lost_spot().values_list("pk", flat=True):
        if job_id in working.jobs and working.jobs[job_id].is_open:
            decide(working, job_id, rules)


def decide(working: WorkingCopy, job_id: int, rules: LaunchRules) -> None:
    losses = _losses().filter(job=job_id).order_by("pk").values_list("running_at", "released_at")
    stints = [(instant(start or end), instant(end)) for start, end in losses if end]
    suspended = Pool.objects.filter(unavailable_until__gt=to_datetime(working.before.now))
    pool_ids = set(suspended.values_list("pk", flat=True))
    spot_fallback.decide(working, job_id, stints, pool_ids, rules.most_interruptions)
