"""The opportunity price of own GPUs: the rent that jobs yet to arrive would pay for the lack of them."""

import math
from collections.abc import Iterable
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from core.slots import HOUR, SLOT_HOURS, Instant
from fleet.choices import Purchase
from fleet.snapshot import PoolSnapshot
from planner.scheduling.demand import HOURS_AHEAD, Load
from planner.scheduling.horizon import Horizon
from planner.scheduling.in_service import gpus_up
from planner.scheduling.snapshot import JobSnapshot, Snapshot

Prices = NDArray[np.float64]

# Jobs arrive in bursts, so their load varies more than that of a Poisson process.
BURSTINESS = 3
# A waiting job may get own GPUs or be rented, so it counts in part.
WAITING_WEIGHT = 0.3
# A shortage also makes jobs wait, so it costs more than its rent.
SHORTAGE_WEIGHT, PREMIUM_WEIGHT = 1.3, 1.1
LARGE_JOB_DISCOUNT = 0.6
# A preemptible job with a deadline can give its GPUs back, and nobody waits while it moves.
YIELDING_SHARE = 0.35
LARGEST_SHARE_OF_RENT = 0.85


def opportunity_prices(snapshot: Snapshot, horizon: Horizon) -> Prices:
    """For each slot, per A100 hour. They are zero on a quiet fleet, and where nothing can be rented."""
    pools = snapshot.fleet.pools.values()
    own = [pool for pool in pools if pool.is_own]
    spot, on_demand = (
        cheapest_rent((pool for pool in pools if pool.purchase == purchase), horizon.start)
        for purchase in (Purchase.SPOT, Purchase.ON_DEMAND)
    )
    cheapest = min(filter(None, (spot, on_demand)), default=0.0)
    if not (snapshot.demand and own and cheapest):
        return np.zeros(horizon.slots)
    runs = [run for run in snapshot.runs if run.is_open and run.tariff is None]
    held = _load([(run.start, run.end, run.gpus_held) for run in runs], horizon)
    free = sum(gpus_up(pool, horizon) for pool in own) - held
    waiting = _load(_waiting_jobs(snapshot, horizon.start), horizon)
    every_job, without_spot = snapshot.demand.every_job, snapshot.demand.without_spot
    shortage = SHORTAGE_WEIGHT * _shortage_risk(every_job, free - waiting)
    # Busy times end, so a price near the cheapest rent would leave own GPUs idle beside rented jobs.
    prices = cheapest * np.minimum(every_job.confidence * shortage, LARGEST_SHARE_OF_RENT)
    if spot and on_demand > spot:
        shortage = PREMIUM_WEIGHT * _shortage_risk(without_spot, free)
        prices += (on_demand - spot) * without_spot.confidence * shortage
    return prices.round(2)


def opportunity_share(job: JobSnapshot, own_gpus: int) -> float:
    """The part of the price that a job pays. The price is that of the last free GPU, and a job that takes
    much of the fleet also takes GPUs that no one would have missed.
    """
    if job.urgent or job.throughput is not None or job.is_external:
        return 0.0  # Own GPUs are kept for these, and not from them.
    share = 1 - LARGE_JOB_DISCOUNT * min(1, job.num_gpus / max(1, own_gpus))
    return round(share * (YIELDING_SHARE if job.preemptible and job.deadline else 1), 2)


def cheapest_rent(pools: Iterable[PoolSnapshot], at: Instant) -> float:
    """The price of an A100 hour, or 0 if none is on offer."""
    prices = (
        float(offer.price_with_surcharge) / pool.speed
        for pool in pools
        for offer in pool.offers
        if offer.start <= at < offer.end and not offer.is_prepaid
    )
    return min(prices, default=0.0)


def _waiting_jobs(snapshot: Snapshot, now: Instant) -> list[tuple[float, float, float]]:
    """The start, end and GPUs of each, if it started as soon as it may.

    The largest is left out, or it would be put off to avoid the price that it causes itself.
    """
    speed, blocks, sized = snapshot.usual_speed, [], []
    for job in snapshot.jobs.values():
        if job.is_waiting and job.throughput is not None:
            blocks.append((job.release, job.deadline or 0, job.throughput / speed))
        elif job.is_waiting and job.num_gpus:
            start = max(now, job.release)
            gpus = job.num_gpus * (job.gpu_share or 1) * WAITING_WEIGHT
            sized.append((start, start + job.work / job.num_gpus / speed * HOUR, gpus))
    return [*blocks, *sorted(sized, key=lambda span: span[2])[:-1]]


def _load(spans: Iterable[tuple[float, float, float]], horizon: Horizon) -> Prices:
    start, end, gpus = np.fromiter(chain(*spans), np.float64).reshape(-1, 3).T
    slots = ((np.array([start, end]) - horizon.start) / HOUR / SLOT_HOURS).clip(0, horizon.slots)
    first, last = np.floor(slots[0]).astype(int), np.ceil(slots[1]).astype(int)
    changes = np.bincount(first, gpus, horizon.slots + 1) - np.bincount(last, gpus, horizon.slots + 1)
    return np.asarray(changes[:-1].cumsum(), dtype=np.float64)


def _shortage_risk(load: Load, free: Prices) -> Prices:
    """For each slot, the probability that the arrivals want more than the free GPUs."""
    if not load.mean[-1]:
        return np.zeros(len(free))
    hours = (np.arange(len(free)) + 1) * SLOT_HOURS
    mean, variance = (np.interp(hours, HOURS_AHEAD, each) for each in (load.mean, load.variance))
    score = (mean - free) / np.sqrt(BURSTINESS * variance + 1e-6)
    # Within 0.001 of the normal distribution, for which NumPy has no function.
    return np.asarray(0.5 + 0.5 * np.tanh(score * math.sqrt(2 / math.pi) * (1 + 0.044715 * score**2)))
