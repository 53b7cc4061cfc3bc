"""The jobs that arrived lately, from which the demand for own GPUs is estimated."""

from django.db.models import F, Q

from core.prepared import prepared
from core.slots import SLOT, instant, slot_of, to_datetime
from planner.jobs.models import PLANNED
from planner.models import Job, PlanningRules
from planner.scheduling.demand import HISTORY_SECONDS, Demand, PastArrival
from planner.scheduling.snapshot import Snapshot
from planner.states import JobState, Kind

# A job that is known before it may start is in the plan by then, and needs no GPUs kept for it.
UNANNOUNCED = Q(not_before=None) | Q(not_before__lte=F("submitted_at"))


def recent_demand(snapshot: Snapshot) -> Demand | None:
    """As of the start of the slot."""
    now, speed = slot_of(snapshot.now) * SLOT, snapshot.usual_speed
    jobs = (
        prepared(Job)
        .filter(
            PLANNED,
            UNANNOUNCED,
            submitted_at__gt=to_datetime(now - HISTORY_SECONDS),
            submitted_at__lt=to_datetime(now),
            throughput=None,
        )
        .exclude(state=JobState.CANCELLED)
    )
    columns = ("submitted_at", "gpus", "gpu_share", "work", "checkpointable", "kind", "is_external")
    experiments_may_rent = PlanningRules.load().experiments_may_rent
    arrivals = []
    for job in jobs.order_by().values_list(*columns, "team__may_rent", named=True):
        may_rent = job.team__may_rent and (experiments_may_rent or job.kind != Kind.EXPERIMENT)
        gpus, can_use_spot = job.gpus or 1, may_rent and job.checkpointable and not job.is_external
        hours = job.work / gpus / speed
        arrivals.append(
            PastArrival(instant(job.submitted_at), gpus * (job.gpu_share or 1), hours, can_use_spot)
        )
    return Demand.of(arrivals, now)
