"""The one way in which runs and job states are written: lock, advance to now, change, store."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import F, Q

from core.locks import lock_planning
from core.models import User
from core.prepared import prepared
from core.slots import instant, round_up, to_datetime
from fleet.dominated_pools import PoolFilter
from fleet.models import Pool
from fleet.services.quotes import quotes_mark_used
from planner.jobs.dependencies import followers_of
from planner.jobs.models import DISKS
from planner.jobs.notifications import attributed, notify_teams
from planner.jobs.planned_fields import refresh_planned_fields, update_jobs
from planner.models import Clock, Job, Run, RunEvent
from planner.plans.replan_requests import request_replan
from planner.plans.snapshots import PLAIN_RUN_FIELDS, load_snapshot
from planner.scheduling.advance import advance, drop_runs_without_room, hold_followers
from planner.scheduling.dependencies import holder, with_followers
from planner.scheduling.lateness import is_late_in_any_plan
from planner.scheduling.run_state import JobNotice, WorkingCopy
from planner.scheduling.snapshot import JobSnapshot, RunSnapshot, Snapshot
from planner.states import JobState

LONGEST_LOCK_WAIT = timedelta(minutes=1)


def lock() -> Clock:
    """Take the planning lock, first thing in a transaction. On SQLite the transaction itself is the lock."""
    lock_planning()
    rows = prepared(Clock).select_for_update()
    clock: Clock = rows.filter(pk=1).first() or rows.get_or_create(pk=1)[0]
    return clock


@contextmanager
def working_copy_at(
    now: datetime, *, by: User | None = None, also_jobs: Iterable[int] = (), pool: Pool | None = None
) -> Iterator[WorkingCopy]:
    """All open jobs, advanced to now. Changes to them are stored at the end, unless the block raises.

    It also has `also_jobs`, which may be closed, and `pool`, which may be dominated by others.
    """
    with transaction.atomic():
        clock = lock()
        now = _planning_time(clock, now)
        wanted = PoolFilter(pools=frozenset([pool.pk] if pool else []))
        also = set(also_jobs)  # Their followers may only be assumed to be done.
        closed = Q(pk__in=also | followers_of(also))
        working = advance(load_snapshot(now, also=closed, wanted=wanted, clock=clock))
        steps_by_clock, notices_by_clock = len(working.steps), len(working.notices)
        yield working
        working.notices[notices_by_clock:] = attributed(working.notices[notices_by_clock:], by)
        if len(working.steps) > steps_by_clock:
            hold_followers(working)
            drop_runs_without_room(working)
        _store(working, by=by, steps_by_clock=steps_by_clock, now=now)
        Clock.objects.update(advanced_to=now)


@contextmanager
def working_copy_of(job_ids: Collection[int], now: datetime, *, by: User | None) -> Iterator[WorkingCopy]:
    """A working copy of these jobs alone, for changes that take no GPUs and so depend on no other job."""
    with transaction.atomic():
        working = WorkingCopy(catch_up(job_ids, now))
        yield working
        hold_followers(working)
        now = _planning_time(Clock.load(), now)
        _store(working, by=by, steps_by_clock=0, now=now)
        Clock.objects.update(advanced_to=now)


def advance_all(now: datetime) -> Snapshot:
    """Store what has happened to all jobs up to now, and return them."""
    with working_copy_at(now) as working:
        return working.snapshot()


def catch_up(job_ids: Collection[int], now: datetime) -> Snapshot:
    """Lock, and make sure that these jobs have started and ended as the clock says. Returns them alone.

    Placements start only as a slot begins. So all jobs are read only if the periodic task has yet to reach
    this slot, or if one of these has an event that is overdue.
    """
    clock = lock()
    now = _planning_time(clock, now)
    if clock.advanced_to and instant(now) < round_up(instant(clock.advanced_to)):
        own = load_snapshot(now, only=job_ids)
        ahead = advance(own)
        if not ahead.steps and ahead.jobs == own.jobs:
            return own
    advance_all(now)
    return load_snapshot(now, only=job_ids)


def _planning_time(clock: Clock, now: datetime) -> datetime:
    # Whoever held the lock before may have read the time later, and runs never go back.
    if clock.advanced_to and now < clock.advanced_to < now + LONGEST_LOCK_WAIT:
        now = clock.advanced_to
    return clock.frozen_at or now


def _store(working: WorkingCopy, *, by: User | None, steps_by_clock: int, now: datetime) -> None:
    stored = {run.id: run for run in working.before.runs}
    changed = [run for run in working.runs.values() if stored.get(run.id) != run]
    new = [run for run in changed if run.id not in stored]
    frozen = _frozen_columns([run for run in changed if run.id not in stored or not stored[run.id].has_begun])
    created = Run.objects.bulk_create(
        Run(
            team_id=run.team_id,
            **frozen[run.id],
            **_run_columns(run),
            **_planned_columns(working.as_queued.get(run.id, run)),
        )
        for run in new
    )
    ids = {run.id: row.pk for run, row in zip(new, created, strict=True)}
    for run in changed:
        if run.id in stored:
            Run.objects.filter(pk=run.id).update(**_run_columns(run), **frozen.get(run.id, {}))
    RunEvent.objects.bulk_create(
        RunEvent(
            run_id=ids.get(step.run_id, step.run_id),
            at=to_datetime(step.at),
            state=step.state,
            cause=step.cause[:300],
            user=by if index >= steps_by_clock else None,
        )
        for index, step in enumerate(working.steps)
    )
    tariffs = (run.tariff for run in (*changed, *working.as_queued.values()) if run.tariff)
    quotes_mark_used({offer.quote_id for tariff in tariffs for offer in tariff.offers})
    jobs = [job for job in working.jobs.values() if working.before.jobs[job.id] != job]
    update_jobs({job.id: _job_columns(job) for job in jobs})
    snapshot = working.snapshot()
    overdue = [job.id for job in snapshot.jobs.values() if is_late_in_any_plan(job, snapshot)]
    newly_late = prepared(Job).filter(pk__in=overdue, is_late=False).values_list("pk", flat=True)
    if touched := {job.id for job in jobs} | {run.job_id for run in changed} | set(newly_late):
        late = refresh_planned_fields(snapshot, touched)
        notify_teams(snapshot, [*working.notices, *late, *attributed(_newly_held(working, jobs), by)])
    for reason in dict.fromkeys(working.reasons_to_replan):
        request_replan(reason, by=None, now=now, at_once=True)


def _newly_held(working: WorkingCopy, changed: list[JobSnapshot]) -> Iterator[JobNotice]:
    ended = [job for job in changed if not job.is_open and job.state != JobState.COMPLETED]
    over = {job.id for job in ended if job.state != working.before.jobs[job.id].state}
    if any(job.after for job in working.jobs.values()):  # A sweep is done without its cancelled jobs.
        left_out = prepared(Job).filter(pk__in=over, state=JobState.CANCELLED, group__count__gt=1)
        over -= set(left_out.exclude(group__state=JobState.CANCELLED).values_list("pk", flat=True))
    for job_id in sorted(with_followers(over, working.jobs) - over) if over else ():
        cause = holder(working.jobs[job_id], working.jobs)
        working.reasons_to_replan.append("A job holds those that come after it")
        yield JobNotice(job_id, "is held", f"{cause}. Edit its dependencies, or cancel it.")


def _job_columns(job: JobSnapshot) -> dict[str, Any]:
    return {
        "state": job.state,
        "revision": job.revision,
        "work": job.work,
        "spread": job.spread,
        "chosen_gpus": job.num_gpus if job.is_sized else None,
        **({"deadline": to_datetime(job.deadline)} if job.throughput is not None and job.deadline else {}),
        "closed_at": to_datetime(job.closed) if job.closed else None,
        "pinned_start": to_datetime(job.pinned_start) if job.pinned_start else None,
        "pinned_pool_id": job.pinned_pool_id,
        "declined_pools": sorted(job.declined_pools),
        "approved_rent": job.approved_rent,
        "avoids_spot": job.avoids_spot,
    }


def _frozen_columns(runs: list[RunSnapshot]) -> dict[int, dict[str, Any]]:
    """By run, the owner, project and disk sizes that its job has at this moment."""
    jobs = prepared(Job).filter(pk__in={run.job_id for run in runs}).order_by()
    rows = jobs.values("pk", "project", *DISKS, owner_id=F("submitted_by"))
    columns = {row.pop("pk"): row for row in map(dict, rows)}
    return {run.id: columns[run.job_id] for run in runs}


def _planned_columns(run: RunSnapshot) -> dict[str, Any]:
    return {
        "planned_start": to_datetime(run.start),
        "planned_end": to_datetime(run.end),
        "planned_tariff": run.tariff.to_json() if run.tariff else None,
    }


def _run_columns(run: RunSnapshot) -> dict[str, Any]:
    return {name: getattr(run, name) for name in (*PLAIN_RUN_FIELDS, "racks", "nodes", "placed", "cost")} | {
        "prepared_at": to_datetime(run.prepare),
        "starts_at": to_datetime(run.start),
        "ends_at": to_datetime(run.end),
        "tariff": run.tariff.to_json() if run.tariff else None,
    }
