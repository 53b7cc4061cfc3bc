"""Brings runs and jobs into line with their launches. The two close in one transaction."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Q
from django.urls import reverse

from core.errors import Conflict
from core.slots import SLOT, instant, slot_of, to_datetime
from fleet.models import Node
from fleet.tariff import Tariff
from planner.dispatch import spot
from planner.dispatch.alarms import alarm_raise
from planner.dispatch.records import launches_end, tracked_workers
from planner.dispatch.run_endings import close_run
from planner.dispatch.spending import alarm_overruns
from planner.models import Clock, Launch, LaunchRules, Rental
from planner.runs.unit_of_work import working_copy_at
from planner.scheduling import run_events
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import RunSnapshot
from planner.states import OPEN_RUN_STATES, Ending, RunState

logger = logging.getLogger(__name__)
HAS_NEWS = Q(is_followed=False) | (~Q(run__state__in=OPEN_RUN_STATES) & Q(ending=""))


def sync_runs(now: datetime) -> None:
    """All together, since each timeline reads every open job. If that fails, one by one."""
    is_open = Launch.objects.filter(closed_at=None)
    reviewed = Clock.load().launches_reviewed_at
    is_new_slot = reviewed is None or slot_of(instant(reviewed)) != slot_of(instant(now))
    job_ids = set(is_open.filter(HAS_NEWS).values_list("job", flat=True))
    if not (job_ids or (is_new_slot and (is_open.exists() or spot.fallen_back().exists()))):
        return
    try:
        _follow(job_ids, now, reviews=is_new_slot)
    except Exception:
        logger.exception("Following the launches failed")
        for job_id in job_ids:
            try:
                _follow({job_id}, now, reviews=False)
            except Exception as error:
                text = f"The run of job {job_id} cannot be brought up to date: {error!r}"
                alarm_raise(f"job {job_id} stuck", text, reverse("job", args=[job_id]), now=now)


def _follow(job_ids: set[int], now: datetime, *, reviews: bool) -> None:
    with working_copy_at(now, also_jobs=job_ids) as working:
        rules = LaunchRules.load()
        for launch in Launch.objects.filter(HAS_NEWS, closed_at=None, job__in=job_ids).select_related(
            "job", "backend", "run__pool__site"
        ):
            _RunSync(working, launch, rules).follow()
        if reviews:
            _follow_progress(working)
            alarm_overruns(working)
            spot.review(working, rules)
            Clock.objects.update(launches_reviewed_at=now)


@dataclass
class _RunSync:
    working: WorkingCopy
    launch: Launch
    rules: LaunchRules

    def follow(self) -> None:
        launch, now = self.launch, to_datetime(self.working.before.now)
        row, is_released = Launch.objects.filter(pk=launch.pk), launch.state == Launch.State.RELEASED
        if not row.filter(version=launch.version).update(
            is_followed=True, closed_at=now if is_released else None
        ):
            return
        self._record_rentals()
        run = self.working.runs[launch.run_id]
        if not run.is_dispatched:  # Nothing should get past the guards, but no machine may depend on that.
            launches_end(row.filter(ending=""), Ending.WITHDRAWN, now=now)
            return
        run = self._follow_start(run)
        if is_released:
            close_run(self.working, run, launch, self.rules)

    def _follow_start(self, run: RunSnapshot) -> RunSnapshot:
        launch, working = self.launch, self.working
        if launch.held_at is None or run.state == RunState.RUNNING:
            return run
        start = instant(launch.held_at)
        tariff = Tariff.from_json(launch.tariff)
        run = working.edit_run(run, start=start, end=max(run.end, start + 1), tariff=tariff)
        if launch.running_at is None:
            return run
        at = max(start, instant(launch.running_at))
        # Its end stays as planned: only a real overrun should move the jobs that follow it.
        changes = {"resume_seconds": run.resume_seconds + at - start, **self._places(run)}
        return working.step(run, RunState.RUNNING, at, f"It runs on {launch.backend}", **changes)

    def _places(self, run: RunSnapshot) -> dict[str, object]:
        if run.tariff:
            return {}
        names = [name for worker in tracked_workers(self.launch) for name in worker.nodes]
        nodes = {node.name: node for node in Node.objects.filter(rack__pool=run.pool_id, name__in=names)}
        gpus = self.launch.order.product.gpus
        held = [nodes[name] for name in names if name in nodes]
        if len(held) * gpus != run.num_gpus:
            return self.working.find_places(run, run.placed, is_fact=True)
        places = {"racks": [node.rack_id for node in held], "nodes": [node.pk for node in held]}
        return {
            name: tuple((pk, gpus * ids.count(pk)) for pk in sorted(set(ids))) for name, ids in places.items()
        }

    def _record_rentals(self) -> None:
        """So that the bill's lines find their run by resource id."""
        launch, pool = self.launch, self.launch.run.pool
        if not (launch.held_at and pool.site.provider_id):
            return
        released = launch.released_at and max(launch.released_at, launch.held_at + timedelta(seconds=1))
        for worker in tracked_workers(launch):
            values = {
                "gpu_type_id": pool.gpu_type_id,
                "num_gpus": launch.order.product.gpus,
                "purchase": pool.purchase,
                "team_id": launch.run.team_id,
                "started_at": launch.held_at,
                "released_at": released,
            }
            rental, is_new = Rental.objects.update_or_create(
                provider_id=pool.site.provider_id, resource_id=worker.id, defaults=values
            )
            if is_new:
                rental.runs.add(launch.run_id)


def _follow_progress(working: WorkingCopy) -> None:
    running = Launch.objects.filter(state=Launch.State.RUNNING, ending="", percent__gt=0, percent__lt=100)
    for run_id, percent in running.values_list("run", "percent"):
        run = working.runs.get(run_id)
        if run and percent and run.state == RunState.RUNNING and working.before.now - run.start >= SLOT // 2:
            with suppress(Conflict):
                run_events.progress(working, run.job_id, "Its runner reports", percent / 100)
            if working.runs[run_id].end != run.end:
                working.reasons_to_replan.append("A job's progress has changed its end")
