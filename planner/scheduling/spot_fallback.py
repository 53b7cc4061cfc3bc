"""Applies the spot fallback policy to jobs that have lost spot machines."""

import math
from collections.abc import Sequence
from decimal import Decimal

from core.slots import HOUR, SLOT
from fleet.choices import Purchase
from fleet.snapshot import PoolSnapshot
from planner.scheduling import durations
from planner.scheduling.eligibility import suits
from planner.scheduling.run_state import JobNotice, WorkingCopy
from planner.scheduling.snapshot import Span
from planner.scheduling.spot_policy import Situation, Use, choose
from planner.states import RunState

USE_BY_PURCHASE: dict[str, Use] = {Purchase.SPOT: Use.SPOT, Purchase.ON_DEMAND: Use.ON_DEMAND}


def decide(
    working: WorkingCopy, job_id: int, stints: Sequence[Span], suspended: set[int], most_interruptions: int
) -> None:
    """Keeps a waiting job off spot or lets it back, and pauses a running one that should switch.

    `stints` are its stays on spot that a reclaim or a refusal ended, and `suspended` the pools to avoid.
    """
    job = working.jobs[job_id]
    situation = _situation(working, job_id, stints, suspended, most_interruptions)
    if not job.is_waiting and (situation is None or situation.current is Use.NONE):
        return
    use = choose(situation) if situation else Use.SPOT
    avoids_spot = use is Use.ON_DEMAND
    if situation and situation.current not in (Use.NONE, use):
        working.stop_at(job_id, working.before.now, f"It moves to {use.replace('_', ' ')}")
        working.reasons_to_replan.append("A job moves between spot and on demand")
    if avoids_spot != job.avoids_spot:
        working.edit_job(job_id, avoids_spot=avoids_spot)
        if job.is_waiting:
            working.void_placement(job_id)
            working.reasons_to_replan.append("A job moves between spot and on demand")
        if avoids_spot:
            detail = "Spot is too unsteady, or its deadline too near. It may return to spot later."
            working.notices.append(JobNotice(job_id, "leaves spot", detail))


def _situation(
    working: WorkingCopy, job_id: int, stints: Sequence[Span], suspended: set[int], most_interruptions: int
) -> Situation | None:
    """The policy's input. None unless the job can choose between spot and on demand."""
    job = working.jobs[job_id]
    runs = working.runs_of(job_id)
    now = working.before.now
    pools = [pool for pool in working.fleet.pools.values() if _price(pool, now) and suits(job, pool, now)]
    pools.sort(key=lambda pool: _price(pool, now))
    spot = [pool for pool in pools if pool.purchase == Purchase.SPOT]
    fallback = next((pool for pool in pools if pool.purchase == Purchase.ON_DEMAND), None)
    if not (spot and fallback and runs):
        return None
    running = next((run for run in runs if run.state == RunState.RUNNING), None)
    purchase = working.fleet.pools[running.pool_id].purchase if running else ""
    left = durations.work_left(job, runs, now)
    pace = job.num_gpus * fallback.speed / HOUR
    began = runs[0].start
    notice = durations.notice_seconds(job, runs, fallback, working.fleet)  # for copying, or its lead time
    return Situation(
        # A reclaim would take it back to its last checkpoint.
        work_left=left / pace + (job.checkpoint_seconds if purchase == Purchase.SPOT else 0),
        work_done=(job.work - left) / pace,
        elapsed=now - began,
        time_left=job.deadline - now if job.deadline else math.inf,
        changeover=working.rules.resume_seconds + notice,
        look_again=SLOT,
        price_ratio=float(_price(fallback, now) / _price(spot[0], now)),
        current=USE_BY_PURCHASE.get(purchase, Use.NONE),
        spot_is_available=purchase == Purchase.SPOT or bool({pool.id for pool in spot} - suspended),
        stints=[(start - began, end - began) for start, end in stints],
        most_interruptions=most_interruptions,
    )


def _price(pool: PoolSnapshot, now: int) -> Decimal:
    """The price of an A100 hour. Zero if the pool is not for rent now."""
    prices = (offer.price_per_gpu_hour for offer in pool.offers if offer.start <= now < offer.end)
    return next(prices, Decimal(0)) / Decimal(str(pool.speed))
