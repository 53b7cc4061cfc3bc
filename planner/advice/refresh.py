"""The worker's step: forecasts each cluster's queue, prices the moves, and stores both."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import msgspec
from django.db import transaction
from django.utils import timezone

from core.bulk import CHUNK
from core.models import Team
from core.slots import HOUR, Instant, instant, instant_or_none, to_datetime
from fleet.models import Cluster, Pool
from planner.advice.commands import Target, recipe_for
from planner.advice.models import StoredMove
from planner.advice.past import record_first_advice, review_past_advice
from planner.advice.queues import history_of
from planner.clusters.team_mapping import AccountTeams
from planner.jobs.planned_fields import PLANNED_FIELDS, queued_fields, update_jobs
from planner.jobs.replacements import replacements_of
from planner.models import Advice, Job, QueueState
from planner.plans.replan_requests import request_replan
from planner.plans.snapshots import live_snapshot
from planner.runs import unit_of_work
from planner.scheduling.cluster_queue.forecast import LikelyStart, QueueForecast, forecast_starts
from planner.scheduling.cluster_queue.moves import Move, TeamRules, moves_for
from planner.scheduling.cluster_queue.simulation import startable
from planner.scheduling.cluster_queue.state import Queue, QueuedJob
from planner.scheduling.snapshot import JobSnapshot, QueuedStart, Snapshot
from planner.states import JobState

# A job that a scheduler leaves waiting beside free GPUs for this long lacks something else, such as memory.
STALLED_AFTER = timedelta(minutes=3)
ROUNDED_TO_SECONDS = 300
# After a long queue the worker rests for this many times as long, so that imports and replays get their turn.
REST_FACTOR, LONGEST_REST = 4, timedelta(minutes=5)
# A review reads a week of runs.
REVIEW_SECONDS = 300
# Likely starts drift with each report. Only a larger step in the next days is worth a plan of its own.
REPLAN_STEP, REPLAN_WITHIN = timedelta(hours=1), timedelta(days=2)
RENEWED = [field.name for field in Advice._meta.concrete_fields if not field.primary_key]


@dataclass(frozen=True)
class _Forecast:
    cluster: Cluster
    seen_at: datetime
    queue: Queue
    found: QueueForecast
    startable_since: dict[str, datetime]


def advise_if_due(*, now: datetime) -> None:
    states = QueueState.objects.select_related("cluster").defer("packed")
    if any(state.rests_until and now < state.rests_until for state in states):
        return
    silent = [state.cluster for state in states if state.cluster.is_stale(now)]
    is_behind = any(state.advised_at != state.seen_at for state in states)
    if is_behind or Advice.objects.filter(cluster__in=silent).exists():
        advise(now=now)
        done = timezone.now()
        QueueState.objects.update(rests_until=done + min(LONGEST_REST, REST_FACTOR * (done - now)))


def advise(*, now: datetime) -> None:
    """A cluster that has gone silent loses its advice, and gets no jobs from the others."""
    states = list(QueueState.objects.select_related("cluster"))
    current = [state for state in states if not state.cluster.is_stale(now)]
    rows = []
    snapshot = None
    if any(job.job_id for state in current for job in state.queue.waiting):
        snapshot, forecasts = live_snapshot(now), [_forecast(state) for state in current]
        teams = Team.objects.in_bulk()
        rules = {pk: TeamRules(team.may_rent, frozenset(team.regions) or None) for pk, team in teams.items()}
        moved = replacements_of(Job.objects.filter(state=JobState.WAITING).values_list("pk", flat=True))
        moves = moves_for(snapshot, [(each.queue, each.found) for each in forecasts], rules, moved)
        writer = _RowWriter(snapshot, moves)
        rows = [row for each in forecasts for row in writer.rows(each)]
    with transaction.atomic():
        if snapshot or Advice.objects.exists():
            _store(rows, snapshot, now)
        for state in states:
            QueueState.objects.filter(pk=state.pk).update(advised_at=state.seen_at)
    last = max((instant(state.advised_at) for state in states if state.advised_at), default=0)
    if last // REVIEW_SECONDS != instant(now) // REVIEW_SECONDS:
        review_past_advice(now)


def _forecast(state: QueueState) -> _Forecast:
    cluster, queue = state.cluster, state.queue
    earlier = Advice.objects.filter(cluster=cluster).exclude(startable_since=None)
    known: dict[str, Any] = dict(earlier.values_list("key", "startable_since"))
    since = {key: known.get(key, state.seen_at) for key in startable(queue)}
    stalled = {key for key, at in since.items() if state.seen_at - at >= STALLED_AFTER}
    history = history_of(cluster) if queue.waiting else []
    found = forecast_starts(queue, history, cluster.usual_hours * HOUR, stalled)
    return _Forecast(cluster, state.seen_at, queue, found, since)


class _RowWriter:
    def __init__(self, snapshot: Snapshot, moves: Mapping[int, list[Move]]) -> None:
        self.snapshot, self.moves = snapshot, moves
        wanted = {move.pool_id for each in moves.values() for move in each}
        self.pools = Pool.objects.select_related("site", "gpu_type", "cluster", "backend").in_bulk(wanted)
        clusters = {pool.cluster for pool in self.pools.values() if pool.cluster}
        self.accounts = {cluster: AccountTeams.of(cluster) for cluster in clusters}

    def rows(self, forecast: _Forecast) -> Iterator[Advice]:
        sets, earlier = forecast.queue.node_sets, Counter[int]()
        overlapping = [[index for index, other in enumerate(sets) if nodes & other] for nodes in sets]
        for job, likely in zip(forecast.queue.waiting, forecast.found.starts, strict=True):
            if job.job_id in self.snapshot.jobs:
                ahead = sum(earlier[index] for index in overlapping[job.node_set])
                yield self._row(job, likely, ahead, forecast)
            earlier[job.node_set] += 1

    def _row(self, job: QueuedJob, likely: LikelyStart | None, ahead: int, forecast: _Forecast) -> Advice:
        moves = [self._stored(job, move, forecast.cluster) for move in self.moves.get(job.job_id or 0, ())]
        row = Advice(
            job_id=job.job_id,
            cluster=forecast.cluster,
            key=job.key,
            as_of=forecast.seen_at,
            reason=job.request.short_reason,
            jobs_ahead=ahead,
            startable_since=forecast.startable_since.get(job.key),
            moves=msgspec.to_builtins(moves),
            has_moves=bool(moves),
        )
        if likely:
            times = (_rounded(at, forecast.queue.now) for at in (likely.start, likely.p10, likely.p90))
            row.likely_start, row.start_p10, row.start_p90 = times
            row.pool_id, row.is_on_kept_gpus = likely.pool_id, likely.is_on_kept_gpus
        if best := moves and moves[0].move:
            row.is_advised, row.saved_seconds = best.is_advised, best.saved_seconds
            row.cost, row.net_saving = best.cost, best.net_saving
        return row

    def _stored(self, job: QueuedJob, move: Move, source: Cluster) -> StoredMove:
        pool, subject = self.pools[move.pool_id], self.snapshot.jobs[job.job_id or 0]
        account = self._account(pool.cluster, subject, job) if pool.cluster else ""
        recipe = recipe_for(job, move, source, Target(pool, subject.team, account))
        return StoredMove(move, self.snapshot.fleet.pools[pool.pk].name, recipe)

    def _account(self, cluster: Cluster, subject: JobSnapshot, job: QueuedJob) -> str:
        """The job's own account or namespace, unless its team is mapped only to others there."""
        mapped = self.accounts[cluster].mapped
        names = [name for name in mapped if mapped[name] == subject.team_id and name != subject.team]
        names = [name for name in names if name == name.lower()]
        return job.traits.account if job.traits.account in names or not names else min(names)


def _rounded(at: Instant, now: Instant) -> datetime:
    return to_datetime(at if at <= now else -(-at // ROUNDED_TO_SECONDS) * ROUNDED_TO_SECONDS)


def _store(rows: list[Advice], snapshot: Snapshot | None, now: datetime) -> None:
    """Under the planning lock, since a sync may have started a job or removed a cluster meanwhile."""
    unit_of_work.lock()
    queued = Job.objects.filter(
        state=JobState.WAITING, scheduler_jobs__isnull=False, scheduler_jobs__ended_at=None
    )
    waiting = {each.pop("pk"): each for each in queued.order_by().values("pk", *PLANNED_FIELDS)}
    rows = [row for row in rows if row.job_id in waiting]
    if gone := set(Advice.objects.values_list("job", flat=True)) - {row.job_id for row in rows}:
        Advice.objects.filter(job__in=gone).delete()
    Advice.objects.bulk_create(
        rows, update_conflicts=True, unique_fields=["job"], update_fields=RENEWED, batch_size=CHUNK
    )
    record_first_advice(rows, now)
    changes = {}
    for row in rows:
        if snapshot and (job := snapshot.jobs[row.job_id]).is_external:
            start = QueuedStart(instant_or_none(row.likely_start), row.pool_id)
            fields = queued_fields(replace(job, queued=start), snapshot)
            if not fields.items() <= waiting[job.id].items():
                changes[job.id] = fields
    update_jobs(changes)
    starts = ((waiting[pk]["planned_start"], each["planned_start"]) for pk, each in changes.items())
    if any(_has_moved(before, after, now + REPLAN_WITHIN) for before, after in starts):
        request_replan("Likely starts changed", by=None, now=now)


def _has_moved(before: datetime | None, after: datetime | None, latest: datetime) -> bool:
    return abs(min(after or latest, latest) - min(before or latest, latest)) > REPLAN_STEP
