"""A planned job as something to submit by hand."""

from zoneinfo import ZoneInfo

from core.errors import Conflict
from core.models import Installation
from core.slots import HOUR, instant, to_datetime
from fleet.backends.launch import Launch
from fleet.models import Account, Platform
from planner.models import Job, Plan
from planner.states import Kind, Trust


def may_launch(job: Job) -> bool:
    """While it is only planned, or only assumed to have started."""
    is_placed = (
        job.is_open
        and job.planned_pool is not None
        and job.planned_pool.is_own
        and job.planned_start is not None
    )
    is_plain = not (job.is_group or job.is_foreign or job.kind == Kind.INFERENCE)
    return is_placed and is_plain and not job.runs.filter(state="running", trust=Trust.CONFIRMED).exists()


def launch_of(job: Job) -> Launch:
    """For all its work in one go, since nobody pauses a job in a scheduler."""
    pool, plan = job.planned_pool, Plan.objects.current()
    if not (may_launch(job) and pool and job.gpus and job.planned_start):
        raise Conflict(
            "Only a single job that is planned on own GPUs, and does not run yet, can be submitted.",
            code="not_planned",
        )
    booking = plan.bookings.get(job.pk) if plan else None
    left = job.work - sum(job.runs.filter(trust=Trust.CONFIRMED).values_list("work_kept", flat=True))
    start = to_datetime(booking.start if booking else instant(job.planned_start))
    account = Account.objects.filter(cluster=pool.cluster_id or 0, team=job.team_id).first()
    return Launch(
        job_id=job.pk,
        name=job.name,
        owner=account.name if account else "",
        gpus=job.gpus,
        gpus_per_node=max(
            pool.racks.filter(retired_at=None).values_list("gpus_per_node", flat=True), default=1
        ),
        is_amd=pool.gpu_type.platform == Platform.ROCM,
        selector=pool.selector,
        partition=pool.partition,
        start=start.astimezone(ZoneInfo(pool.site.time_zone or Installation.load().time_zone)),
        seconds=max(60, round(left / job.gpus / (pool.gpu_type.speed or 1) * HOUR)),
        image=job.image,
        command=job.command,
    )
