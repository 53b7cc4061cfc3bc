"""Reads jobs, runs and the fleet into the plain values that planning works on."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import fields, replace
from datetime import datetime
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
from django.db import DEFAULT_DB_ALIAS
from django.db.models import BigIntegerField, Q, QuerySet
from django.db.models.functions import Coalesce
from django.forms import model_to_dict

from core.memo import RowMemo
from core.models import Installation, Team
from core.prepared import prepared
from core.queries import before
from core.slots import DAY, Instant, day_of, instant, instant_or_none, midnight, to_datetime
from fleet.dominated_pools import PoolFilter
from fleet.models import GpuType, Window
from fleet.selectors import load_fleet
from fleet.sharing.slices import usual_memory_gb
from fleet.tariff import Tariff
from planner.jobs.dependencies import with_predecessors
from planner.jobs.fields import EDITABLE, UNPLANNED
from planner.jobs.models import PLANNED
from planner.models import Clock, Job, LaunchRules, Plan, PlanningRules, Run, SchedulerJob
from planner.scheduling.advance import advance
from planner.scheduling.demand import Demand
from planner.scheduling.snapshot import (
    JobSnapshot,
    QueuedStart,
    RunSnapshot,
    Scaling,
    Snapshot,
    pairs,
    places,
)
from planner.states import OPEN_JOB_STATES, JobState, Kind
from planner.teams.snapshots import MemberLimits, load_teams, member_limits, member_months

IS_OPEN = Q(state__in=OPEN_JOB_STATES)
NOTHING_MORE = PoolFilter()
BEYOND_ANY_PLAN = 366 * DAY
LEFT_TO_ITS_SCHEDULER: dict[str, Any] = {"own_only": True, "has_command": False, "regions": None}
# A field of the job that `JobSnapshot` has under the same name is copied, unless `job_snapshot` converts it.
CONVERTED = {"team", "deadline", "value", "min_memory_gb", "platform", "window", "preemptible", "regions"}
COPIED = ({field.name for field in EDITABLE} & {field.name for field in fields(JobSnapshot)}) - CONVERTED
# What `job_snapshot` does not read. The planned fields, which each plan writes anew, are among it.
UNREAD_JOB_COLUMNS = {
    *("declined_pauses", "is_skipped", "was_set_aside", "expected_hours", "planned_speed"),
    *("planned_start", "planned_finish", "planned_pool", "planned_cost", "is_late", "is_outside_plan"),
    *(UNPLANNED - {"name", "image", "command", "useless_after_deadline", "checkpoint_location"}),
}
JOB_COLUMNS = [field.attname for field in Job._meta.concrete_fields if field.name not in UNREAD_JOB_COLUMNS]
GROUP_OR_SELF = Coalesce("group", "pk", output_field=BigIntegerField())
GROUP_COLUMN = JOB_COLUMNS.index("group_id")
RUN_COLUMNS = [field.attname for field in Run._meta.concrete_fields]
# A run and its snapshot have these under the same name and type.
PLAIN_RUN_FIELDS = (
    *("job_id", "pool_id", "reservation_id", "num_gpus", "speed", "state", "trust", "completes"),
    *("end_confirmed", "is_launched", "shared_nodes_id", "slice", "gpu_share", "resume_seconds"),
    *("work_kept", "work_lost", "copy_cost", "copied_gb"),
)
_known_jobs = RowMemo[JobSnapshot]()
_known_runs = RowMemo[RunSnapshot]()


def load_snapshot(
    now: datetime,
    *,
    plan: Plan | None = None,
    also: Q | None = None,
    since: Instant | None = None,
    wanted: PoolFilter = NOTHING_MORE,
    only: Collection[int] | None = None,
    clock: Clock | None = None,
) -> Snapshot:
    """The open jobs as stored, not advanced. `also` adds closed jobs; `since` reaches back beyond today.

    With `only`, it has those jobs with their runs, few nodes, no teams, and no plan unless one is given.
    A caller that has just read the `clock` passes it, to spare a query.
    """
    installation, rules = Installation.load(), PlanningRules.load()
    today = midnight(day_of(instant(now), installation.zone), installation.zone)
    if only is None:
        plan = plan or Plan.objects.current()
        rows = prepared(Job).filter(PLANNED, IS_OPEN | also if also else IS_OPEN)
        of_today = Q(ends_at__gte=to_datetime(today))
    else:
        rows = prepared(Job).filter(PLANNED, pk__in=only, closed_at=None)
        of_today = Q()
    limits = member_limits()
    jobs = with_predecessors(_job_snapshots(rows, rules, limits), rows)
    runs = _runs(prepared(Run).filter(Q(job__in=rows) | of_today))
    unsettled = [run.start for run in runs if run.is_open or (run.tariff and not run.end_confirmed)]
    first = min(today, since or today, instant(plan.starts_at) if plan else today, *unsettled)
    placements = plan.placements if plan else {}
    in_use = frozenset({run.pool_id for run in runs} | {each.pool_id for each in placements.values()})
    wanted |= wanted_by(jobs.values()) | PoolFilter(pools=in_use)
    launching = prepared(LaunchRules).first() or LaunchRules()
    snapshot = Snapshot(
        now=instant(now),
        zone=installation.zone,
        currency=installation.currency,
        rules=replace(
            rules.facts, launches_stopped=launching.is_stopped, has_rent_limit=launching.has_rent_limit
        ),
        fleet=load_fleet(to_datetime(first), now, wanted, all_nodes=only is None),
        jobs=jobs,
        runs=runs,
        placements=placements,
        late_in_plan=frozenset(plan.late_jobs if plan else ()),
        later_rents=plan.later_rents if plan else {},
        demand=msgspec.convert((clock or Clock.load()).demand, Demand | None) if only is None else None,
    )
    if only is None:
        teams = load_teams(now, installation.zone, rules, snapshot.fleet, jobs, runs)
        snapshot = replace(
            snapshot, teams=teams, member_months=member_months(now, installation.zone, limits, jobs)
        )
    return _consistent(_bound_to_checkpoints(snapshot))


def live_snapshot(now: datetime, **scope: Any) -> Snapshot:
    """A snapshot that is advanced to `now` in memory only, for readers, who may be ahead of the tick."""
    clock = Clock.load()
    snapshot = load_snapshot(now, clock=clock, **scope)
    return snapshot if clock.frozen_at else advance(snapshot).snapshot()


def period_snapshot(now: datetime, start: Instant, end: Instant, **scope: Any) -> Snapshot:
    """A live snapshot that also has the jobs that were open at any time in the period."""
    was_open = Q(closed_at__gt=to_datetime(start)) & before("submitted_at", to_datetime(end))
    return live_snapshot(now, also=was_open, since=start, **scope)


def wanted_by(jobs: Collection[JobSnapshot]) -> PoolFilter:
    return PoolFilter(
        sites=frozenset(site for job in jobs for site in (*job.data_sites, *(job.sites or ()))),
        pools=frozenset(job.pinned_pool_id for job in jobs if job.pinned_pool_id),
        unreliable_pools=frozenset(pool for job in jobs for pool in job.declined_pools),
    )


def job_snapshot(
    job: Job, sites: Iterable[int], replicas: Iterable[int], rules: PlanningRules, limits: MemberLimits
) -> JobSnapshot:
    allowed = sorted(sites)
    home = job.team.home_site_id
    data_sites = sorted(replicas, key=lambda site: (site != home, site)) or [home]
    if job.kind == Kind.INFERENCE:  # A model that serves at a site is deployed there already.
        allowed = data_sites = sorted(allowed or [home], key=lambda site: site != home)
    gpu_type = job.gpu_type
    platform = job.platform or (gpu_type.platform if gpu_type else "any")
    usual_memory = usual_memory_gb(gpu_type.memory_gb if gpu_type else 0, job.gpu_share)
    requested = instant(max(job.submitted_at, job.not_before or job.submitted_at))
    release = max(requested, instant_or_none(job.held_until) or 0)
    may_rent = job.team.may_rent and (job.kind != Kind.EXPERIMENT or rules.experiments_may_rent)
    regions = [frozenset(each) for each in (job.regions, job.team.regions) if each]
    # A scheduler knows nothing of a member's limits.
    limit = None if job.is_external else limits.get((job.team_id, job.submitted_by_id or 0))
    return JobSnapshot(
        **{name: getattr(job, name) for name in COPIED},
        id=job.pk or 0,
        team_id=job.team_id,
        team=job.team.slug,
        state=job.state,
        revision=job.revision,
        parent_id=job.group_id,
        release=release,
        postponed_seconds=release - requested,
        deadline=instant_or_none(job.deadline),
        closed=instant_or_none(job.closed_at),
        data_sites=tuple(data_sites),
        num_gpus=0 if job.throughput is not None else job.size,
        scaling=Scaling(tuple(job.gpu_choices), job.scaling_efficiency, job.gpus or 0)
        if job.gpu_choices
        else None,
        is_sized=job.chosen_gpus is not None,
        regions=frozenset.intersection(*regions) if regions else None,
        owner_id=job.submitted_by_id or 0,
        max_gpus=limit.max_gpus if limit and job.kind != Kind.INFERENCE else None,
        work=job.work,
        spread=job.spread,
        throughput=job.throughput,
        priority=_priority(job),
        value=float(rules.value_of(job.kind) if job.value is None else job.value),
        preemptible=bool(job.preemptible),
        checkpoint_seconds=60 * (job.checkpoint_minutes or rules.checkpoint_minutes),
        min_memory_gb=usual_memory if job.min_memory_gb is None else job.min_memory_gb,
        named_speed=job.named_speed,
        platform="" if platform == "any" else platform,
        is_external=job.is_external,
        own_only=job.is_external or not may_rent,
        sites=frozenset(allowed) or None,
        window=job.window.weekly if job.window else "",
        pinned_pool_id=job.pinned_pool_id,
        pinned_start=instant_or_none(job.pinned_start),
        declined_pools=frozenset(job.declined_pools),
        approved_rent=job.approved_rent,
        has_command=bool(job.command) and job.kind != Kind.INFERENCE,
        has_image=bool(job.image),
        avoids_spot=job.avoids_spot,
        is_set_aside=job.set_aside_until is not None,
        hard_deadline=job.useless_after_deadline and job.kind != Kind.INFERENCE,
    )


def run_snapshot(run: Run) -> RunSnapshot:
    return RunSnapshot(
        **{name: getattr(run, name) for name in PLAIN_RUN_FIELDS},
        id=run.pk,
        team_id=run.team_id,
        prepare=instant(run.prepared_at),
        start=instant(run.starts_at),
        end=instant(run.ends_at),
        racks=pairs(run.racks),
        nodes=pairs(run.nodes),
        placed=places(run.placed),
        tariff=Tariff.from_json(run.tariff),
    )


def _priority(job: Job) -> int:
    if job.kind == Kind.INFERENCE:
        return 1
    return 2 if job.important or job.urgent else 3


def _job_snapshots(rows: QuerySet[Job], rules: PlanningRules, limits: MemberLimits) -> dict[int, JobSnapshot]:
    related = {"team": Team, "gpu_type": GpuType, "window": Window}
    records = {name: prepared(model).in_bulk() for name, model in related.items()}
    sites, replicas = (_linked_sites(field.through, rows) for field in (Job.sites, Job.data_sites))

    def sites_of(row: tuple[Any, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        owner = row[GROUP_COLUMN] or row[0]
        return sites.get(owner, ()), replicas.get(owner, ())

    def make(row: tuple[Any, ...]) -> JobSnapshot:
        job = Job.from_db(DEFAULT_DB_ALIAS, JOB_COLUMNS, row)
        for name, known in records.items():
            if record := known.get(getattr(job, f"{name}_id")):
                setattr(job, name, record)
        return job_snapshot(job, *sites_of(row), rules, limits)

    context = [
        model_to_dict(each) for each in chain([rules], limits.values(), *map(dict.values, records.values()))
    ]
    columns = rows.order_by().values_list(*JOB_COLUMNS)
    found = _known_jobs.read(columns, make, context=context, linked=sites_of)
    jobs = {job.id: job for job in sorted(found, key=attrgetter("id"))}
    # What is queued in a scheduler runs there.
    seen = prepared(SchedulerJob).filter(ended_at=None, job__in=rows)
    advice = (f"job__advice__{name}" for name in ("as_of", "likely_start", "pool", "is_on_kept_gpus"))
    for job_id, site_id, is_forecast, start, pool_id, is_kept in seen.values_list(
        "job", "cluster__site", *advice
    ):
        if job_id in jobs:
            job = jobs[job_id] = replace(jobs[job_id], sites=frozenset([site_id]), **LEFT_TO_ITS_SCHEDULER)
            if job.is_external and job.is_waiting:
                queued = QueuedStart(instant_or_none(start), pool_id) if is_forecast else None
                # The plan has no GPUs for these, and would give them others that they will never get.
                is_left_out = bool(job.gpu_share or is_kept or (is_forecast and not start))
                jobs[job_id] = _with_likely_start(job, queued, is_left_out)
    return jobs


def _with_likely_start(job: JobSnapshot, queued: QueuedStart | None, is_left_out: bool) -> JobSnapshot:
    """A plan keeps no GPUs for an outside job before its scheduler will start it."""
    delay = BEYOND_ANY_PLAN if is_left_out else max(0, ((queued and queued.start) or 0) - job.release)
    return replace(
        job, queued=queued, release=job.release + delay, postponed_seconds=job.postponed_seconds + delay
    )


def _runs(rows: QuerySet[Run]) -> tuple[RunSnapshot, ...]:
    # Sorted here, since for the order's sake the database would go through all runs that there ever were.
    runs = _known_runs.read(
        rows.order_by().values_list(*RUN_COLUMNS),
        lambda row: run_snapshot(Run.from_db(DEFAULT_DB_ALIAS, RUN_COLUMNS, row)),
    )
    return tuple(sorted(runs, key=attrgetter("id")))


def _linked_sites(links: Any, rows: QuerySet[Job]) -> dict[int, tuple[int, ...]]:
    sites = defaultdict[int, tuple[int, ...]](tuple)
    owners = rows.values(owner=GROUP_OR_SELF)
    for job_id, site_id in prepared(links).filter(job__in=owners).values_list("job_id", "site_id"):
        sites[job_id] += (site_id,)
    return sites


def _bound_to_checkpoints(snapshot: Snapshot) -> Snapshot:
    """A launched job would lose its work on a connection that cannot reach its checkpoints' folder."""
    bound: dict[int, JobSnapshot] = {}
    for run in snapshot.runs:
        job, pool = snapshot.jobs.get(run.job_id), snapshot.fleet.pools.get(run.pool_id)
        has_checkpoints = run.is_launched and (run.work_kept or run.is_dispatched)
        if has_checkpoints and job and job.checkpointable and pool and pool.launcher:
            location = job.checkpoint_location
            if location.startswith("/") or not (location or pool.launcher.has_bucket):
                bound.setdefault(job.id, replace(job, storage_root_id=pool.launcher.root_id))
    return replace(snapshot, jobs={**snapshot.jobs, **bound}) if bound else snapshot


def _consistent(snapshot: Snapshot) -> Snapshot:
    """Aligns jobs' states with their runs: without the lock, a job may start or stop between two queries."""
    jobs = dict(snapshot.jobs)
    started = {run.job_id for run in snapshot.runs if run.is_open}
    for job in snapshot.jobs.values():
        if job.is_waiting == (is_started := job.id in started) and job.is_open:
            state = JobState.RUNNING if is_started else JobState.WAITING
            jobs[job.id] = replace(job, state=state, revision=job.revision + 1)
    runs = tuple(run for run in snapshot.runs if run.job_id in jobs or not run.is_open)
    return replace(snapshot, jobs=jobs, runs=runs)
