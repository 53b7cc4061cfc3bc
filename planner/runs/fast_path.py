"""Applies the fast path after every change, and starts and ends the assumed runs that are due."""

from datetime import datetime

from django.db import transaction
from django.db.models import Q

from core.models import ChangeRecord
from core.prepared import prepared
from core.queues import enqueue_on_commit
from core.slots import SLOT, instant, slot_of, to_datetime
from planner.models import Clock, Job, Plan, ReplanRequest, Run, RunEvent
from planner.plans.replan_requests import SUBMITTED
from planner.plans.snapshots import load_snapshot
from planner.runs.tick import follow_clock, is_same_slot
from planner.runs.unit_of_work import lock, working_copy_at
from planner.scheduling import fast_path
from planner.scheduling.advance import advance
from planner.scheduling.replan_triggers import Considered, can_spare_plan
from planner.states import OPEN_RUN_STATES, JobState, RunState


def start_ready_jobs(*, now: datetime) -> None:
    """It is called every second, so it does nothing unless something has changed since its last pass."""
    clock = Clock.load()
    if clock.frozen_at:
        return
    if not is_same_slot(clock.ticked_at, now):
        follow_clock(now=now)
    if (mark := _mark(now)) == clock.fast_path_mark and not _has_due_run(now):
        return
    # Most passes start nothing, and those must not keep submissions from the lock.
    trial = advance(load_snapshot(now))
    fast_path.start_ready_jobs(trial, _considered())
    if trial.steps or trial.jobs != trial.before.jobs:
        _apply(now)
    Clock.objects.update(fast_path_mark=mark)


@transaction.atomic
def _apply(now: datetime) -> None:
    lock()
    submissions = list(ReplanRequest.objects.filter(solve=None, cause=SUBMITTED).values_list("pk", flat=True))
    considered = _considered()
    with working_copy_at(now) as working:
        fast_path.start_ready_jobs(working, considered)
    if can_spare_plan(working.jobs.values(), considered):
        ReplanRequest.objects.filter(pk__in=submissions, solve=None).delete()
    if any(run.is_launched for run in working.runs.values() if run.is_open):
        enqueue_on_commit("planner.tasks.dispatch")


def _considered() -> Considered:
    plan = Plan.objects.current()
    return plan.considered if plan else frozenset()


def _mark(now: datetime) -> str:
    """Changes with each slot, plan, request, step of a run and logged action, and as a job is released."""
    tables = (ReplanRequest, RunEvent, ChangeRecord)
    latest = [prepared(table).order_by("-pk").values_list("pk", flat=True).first() for table in tables]
    plan = prepared(Plan).filter(state=Plan.State.CURRENT).values_list("pk", flat=True).first()
    this_slot = (to_datetime(slot := slot_of(instant(now)) * SLOT), now)
    released = Q(not_before__range=this_slot) | Q(held_until__range=this_slot)
    return " ".join(
        map(str, [slot, plan, *latest, prepared(Job).filter(released, state=JobState.WAITING).count()])
    )


def _has_due_run(now: datetime) -> bool:
    """Whether the clock has a run to start or to end."""
    is_running = Q(state=RunState.RUNNING)
    due = (is_running & Q(ends_at__lte=now)) | (~is_running & Q(starts_at__lte=now))
    runs = prepared(Run).filter(due, state__in=OPEN_RUN_STATES, is_launched=False)
    return runs.exists()
