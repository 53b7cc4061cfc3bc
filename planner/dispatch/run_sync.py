"""Updates runs and jobs from their launches. A launch and its run close in one transaction."""

import logging
from contextlib import suppress
from datetime import datetime, timedelta

from django.db.models import F, Q
from django.urls import reverse

from core.errors import Conflict
from core.prepared import prepared
from core.slots import SLOT, instant, to_datetime
from fleet.backends.cluster_state import host_of
from fleet.models import Node
from planner.dispatch import spot
from planner.dispatch.alarms import alarm_raise
from planner.dispatch.causes import REPORTS, RUNS_ON
from planner.dispatch.run_endings import close_run
from planner.dispatch.services import launches_end
from planner.dispatch.spending import alarm_overruns
from planner.models import Clock, Launch, LaunchRules, Rental
from planner.runs.tick import is_same_slot
from planner.runs.unit_of_work import working_copy_at
from planner.scheduling import run_events
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import RunSnapshot
from planner.states import OPEN_RUN_STATES, Ending, RunState

logger = logging.getLogger(__name__)
NEEDS_SYNC = Q(is_followed=False) | (~Q(run__state__in=OPEN_RUN_STATES) & Q(ending=""))


def sync_runs(now: datetime) -> None:
    """Syncs all launches together, since that loads every open job. If it fails, it tries them singly."""
    is_open = prepared(Launch).filter(closed_at=None)
    is_new_slot = not is_same_slot(Clock.load().launches_reviewed_at, now)
    job_ids = set(is_open.filter(NEEDS_SYNC).values_list("job", flat=True))
    if not (job_ids or (is_new_slot and (is_open.exists() or spot.jobs_that_lost_spot().exists()))):
        return
    try:
        _sync_jobs(job_ids, now, reviews=is_new_slot)
    except Exception:
        logger.exception("Following the launches failed")
        for job_id in job_ids:
            try:
                _sync_jobs({job_id}, now, reviews=False)
            except Exception as error:
                text = f"The run of job {job_id} cannot be brought up to date: {error!r}"
                alarm_raise(f"job {job_id} stuck", text, reverse("job", args=[job_id]), now=now)


def _sync_jobs(job_ids: set[int], now: datetime, *, reviews: bool) -> None:
    with working_copy_at(now, also_jobs=job_ids) as working:
        rules = LaunchRules.load()
        launches = prepared(Launch).filter(NEEDS_SYNC, closed_at=None, job__in=job_ids)
        # GPUs are given back before they are taken.
        launches = launches.order_by(F("released_at").asc(nulls_last=True), "pk")
        for launch in launches.select_related("job", "backend", "run__pool__site"):
            _sync_run(working, launch, rules)
        if reviews:
            _sync_progress(working)
            alarm_overruns(working)
            spot.review(working, rules)
            Clock.objects.update(launches_reviewed_at=now)


def _sync_run(working: WorkingCopy, launch: Launch, rules: LaunchRules) -> None:
    now = to_datetime(working.before.now)
    row = Launch.objects.filter(pk=launch.pk)
    is_released = launch.state == Launch.State.RELEASED
    if not row.filter(version=launch.version).update(
        is_followed=True, closed_at=now if is_released else None
    ):
        return
    _record_rentals(launch)
    run = working.runs[launch.run_id]
    if not run.is_dispatched:  # Nothing should get past the guards, but no machine may depend on that.
        launches_end(row.filter(ending=""), Ending.WITHDRAWN, now=now)
        return
    run = _sync_start(working, run, launch)
    if is_released:
        close_run(working, run, launch, rules)


def _sync_start(working: WorkingCopy, run: RunSnapshot, launch: Launch) -> RunSnapshot:
    if launch.held_at is None or run.state == RunState.RUNNING:
        return run
    start = instant(launch.held_at)
    run = working.edit_run(run, start=start, end=max(run.end, start + 1), tariff=launch.agreed_tariff)
    if launch.running_at is None:
        return run
    at = max(start, instant(launch.running_at))
    places = {} if run.tariff else _racks_and_nodes(working, run, launch)
    # Its end stays as planned: only a real overrun should move the jobs that follow it.
    changes = {"resume_seconds": run.resume_seconds + at - start, **places}
    return working.step(run, RunState.RUNNING, at, f"{RUNS_ON} {launch.backend}", **changes)


def _racks_and_nodes(working: WorkingCopy, run: RunSnapshot, launch: Launch) -> dict[str, object]:
    """Where the scheduler has put the run, or where it has room if those nodes are not all known."""
    names = [name for worker in launch.tracked_workers for name in worker.nodes]
    named = Q(name__in=names) | Q(name__contains="/")  # A host with several types is HOST/TYPE in each pool.
    nodes = {host_of(node.name): node for node in Node.objects.filter(named, rack__pool=run.pool_id)}
    gpus = launch.order.product.gpus
    held = [nodes[name] for name in names if name in nodes]
    if len(held) * gpus != run.num_gpus:
        return working.find_places(run, run.placed, has_started=True)
    places = {"racks": [node.rack_id for node in held], "nodes": [node.pk for node in held]}
    return {
        name: tuple((pk, gpus * ids.count(pk)) for pk in sorted(set(ids))) for name, ids in places.items()
    }


def _record_rentals(launch: Launch) -> None:
    """Records each rented machine, so that invoice lines find their run by resource id."""
    pool = launch.run.pool
    if not (launch.held_at and pool.site.provider_id):
        return
    values = {
        "gpu_type_id": pool.gpu_type_id,
        "num_gpus": launch.order.product.gpus,
        "purchase": pool.purchase,
        "team_id": launch.run.team_id,
        "started_at": launch.held_at,
        "released_at": launch.released_at and max(launch.released_at, launch.held_at + timedelta(seconds=1)),
    }
    for worker in launch.tracked_workers:
        rental, is_new = Rental.objects.update_or_create(
            provider_id=pool.site.provider_id, resource_id=worker.id, defaults=values
        )
        if is_new:
            rental.runs.add(launch.run_id)


def _sync_progress(working: WorkingCopy) -> None:
    running = prepared(Launch).filter(state=Launch.State.RUNNING, ending="", percent__gt=0, percent__lt=100)
    for run_id, percent in running.values_list("run", "percent"):
        run, now = working.runs.get(run_id), working.before.now
        is_at_work = run and run.state == RunState.RUNNING and not run.is_stopping(now)
        if run and percent and is_at_work and now - run.start >= SLOT // 2:
            with suppress(Conflict):
                run_events.progress(working, run.job_id, REPORTS, percent / 100)
            if working.runs[run_id].end != run.end:
                working.reasons_to_replan.append("A job's progress has changed its end")
