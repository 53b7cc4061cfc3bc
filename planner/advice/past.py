"""Keeps the first advice for each job, and works out later what following it would have saved."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import msgspec
from django.db.models import F, Min, OuterRef, Subquery

from core.bulk import CHUNK
from core.slots import instant
from fleet.dominated_pools import PoolFilter
from fleet.selectors import load_fleet
from planner.models import Advice, PastAdvice, Run
from planner.plans.snapshots import run_snapshot
from planner.scheduling.cluster_queue.hindsight import Unfollowed, savings
from planner.scheduling.cluster_queue.moves import Move
from planner.states import Trust

# Of the jobs' real starts.
PERIOD = timedelta(days=7)
KEPT = timedelta(days=60)
OUTCOME = ["was_followed", "saved_seconds", "cost", "net_saving"]


def record_first_advice(rows: Sequence[Advice], now: datetime) -> None:
    """Only jobs that have to wait count: a start within minutes is no forecast."""
    known = dict(PastAdvice.objects.filter(job__advice__isnull=False).values_list("job", "advised_at"))
    new = (
        PastAdvice(job_id=row.job_id, forecast_at=now, likely_start=row.likely_start)
        for row in rows
        if row.job_id not in known and not (row.likely_start and row.likely_start <= row.as_of)
    )
    PastAdvice.objects.bulk_create(new, batch_size=CHUNK)
    advised = [
        PastAdvice(job_id=row.job_id, advised_at=now, move=row.moves[0]["move"])
        for row in rows
        if row.is_advised and not known.get(row.job_id)
    ]
    PastAdvice.objects.bulk_update(advised, ["advised_at", "move"], batch_size=CHUNK)


def review_past_advice(now: datetime) -> None:
    PastAdvice.objects.filter(forecast_at__lt=now - KEPT).delete()
    real = Run.objects.filter(trust=Trust.CONFIRMED, ends_at__gte=F("starts_at"))
    later = real.filter(job=OuterRef("job"), ends_at__gte=OuterRef("forecast_at"))
    first_start = Subquery(later.order_by().values("job").annotate(at=Min("starts_at")).values("at"))
    unstarted = PastAdvice.objects.filter(started_at=None).alias(real_start=first_start)
    unstarted.filter(real_start__isnull=False).update(started_at=first_start)
    recent = PastAdvice.objects.filter(started_at__gte=now - PERIOD).exclude(advised_at=None)
    if not (rows := list(recent.order_by("advised_at", "job"))):
        return
    moves = {row.job_id: msgspec.convert(row.move, Move) for row in rows}
    since = min(row.advised_at or now for row in rows)
    pools = frozenset(move.pool_id for move in moves.values())
    own_runs = {(run.job_id, run.starts_at): run for run in real.filter(job__in=recent.values("job"))}
    cases, followed = [], set()
    for row in rows:
        move, run = moves[row.job_id], row.started_at and own_runs.get((row.job_id, row.started_at))
        if run and (run.pool_id, run.num_gpus) == (move.pool_id, move.gpus):
            followed.add(row.job_id)
        elif run:
            cases.append(Unfollowed(row.job_id, move, instant(run.starts_at), instant(run.ends_at)))
    runs = Run.objects.filter(pool__in=pools, ends_at__gt=since).exclude(trust=Trust.DISMISSED).order_by()
    found = savings(cases, load_fleet(since, now, PoolFilter(pools=pools)).pools, map(run_snapshot, runs))
    changed = []
    for row in rows:
        saving = found.get(row.job_id)
        outcome = (
            row.job_id in followed,
            *((saving.seconds, saving.cost, saving.net) if saving else [None] * 3),
        )
        if outcome != tuple(getattr(row, name) for name in OUTCOME):
            vars(row).update(zip(OUTCOME, outcome, strict=True))
            changed.append(row)
    PastAdvice.objects.bulk_update(changed, OUTCOME, batch_size=CHUNK)
