"""Creates the launch and the idempotency key of each run that is due, before anything is sent."""

from datetime import datetime

from django.db.models import Exists, OuterRef

from core.slots import to_datetime
from fleet.models import Pool
from planner.dispatch.models import random_word
from planner.dispatch.spending import rent_blocker
from planner.models import Launch, LaunchRules, Run
from planner.runs.unit_of_work import working_copy_at
from planner.scheduling.dependencies import awaited
from planner.scheduling.eligibility import launch_blocker, launches
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import RunSnapshot
from planner.states import OPEN_RUN_STATES, RunState, Trust


def create_due_launches(now: datetime) -> set[int]:
    """Returns the ids of the back ends that have got one."""
    is_busy = Exists(Launch.objects.filter(job=OuterRef("job"), closed_at=None))
    due = Run.objects.filter(~is_busy, is_launched=True, state__in=OPEN_RUN_STATES, starts_at__lte=now)
    used: set[int] = set()
    if not due.exists():
        return used
    with working_copy_at(now) as working:
        installation_id = LaunchRules.load().installation_id
        backends = dict(Pool.objects.values_list("pk", "backend"))
        at = working.before.now
        for run_id in due.order_by("starts_at", "pk").values_list("pk", flat=True):
            run = working.runs[run_id]
            if not run.is_open or run.is_dispatched or run.id != working.open_runs_of(run.job_id)[0].id:
                continue
            if blocker := _blocker(working, run):
                withdraw(working, run, f"It was not launched: {blocker}")
                continue
            key = f"gp-{installation_id}-{run.job_id}-{random_word(6)}"
            used.add(backend_id := backends[run.pool_id])
            Launch.objects.create(
                run_id=run.id, job_id=run.job_id, backend_id=backend_id, key=key, created_at=to_datetime(at)
            )
            working.step(run, RunState.PROVISIONING, at, f"To be launched as {key}", trust=Trust.CONFIRMED)
    return used


def withdraw(working: WorkingCopy, run: RunSnapshot, cause: str) -> None:
    """Dismisses a run that never had GPUs, and has its job planned again."""
    working.dismiss(run, working.before.now, cause)
    working.cancel_open_runs(run.job_id, working.before.now, "An earlier run never started")
    working.reasons_to_replan.append("A job could not be launched")


def _blocker(working: WorkingCopy, run: RunSnapshot) -> str:
    job = working.jobs[run.job_id]
    pool = working.fleet.pools[run.pool_id]
    if working.rules.launches_stopped:
        return "all launches are stopped"
    if awaited(job, working.jobs):
        return "a job before it has not completed"
    if not launches(job, pool):
        return "it is now to be started by hand"
    if pool.unavailable_until > working.before.now:
        return "its pool has no capacity"
    if not pool.is_own and run.tariff is None:
        return "its quote has ended"
    if blocker := launch_blocker(job, pool):
        return blocker
    return "" if pool.is_own else rent_blocker(working, run)
