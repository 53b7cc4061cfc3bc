"""The rules for one job on one pool. The search has its own copy, so that the checker can judge it."""

import math
from collections.abc import Iterable
from enum import Enum

from planner.engine.scenario import INSTANT_MINUTES, Job, Pool, Scenario

# The scenario format's tolerance for rounding, in slots, GPUs and money.
TOLERANCE = 1e-6


class Ineligibility(Enum):
    """Why a job may never use a pool."""

    MEMORY = "too little GPU memory"
    PLATFORM = "not a CUDA pool"
    OWN_ONLY = "the job may use own GPUs only"
    SPOT = "spot needs checkpoints"
    SITE = "site not allowed"
    GPU_TYPE = "GPU type not allowed"
    POOL = "the job is pinned to other pools"
    MACHINES = "the job would be split over unsuitable machines"


def why_not(job: Job, pool: Pool) -> Ineligibility | None:
    """The first reason why `job` may never use `pool`. Capacity, time and money are not considered."""
    if job.min_memory_gb > pool.memory_gb:
        return Ineligibility.MEMORY
    if job.cuda_only and pool.platform != "cuda":
        return Ineligibility.PLATFORM
    if job.own_only and pool.purchase != "own":
        return Ineligibility.OWN_ONLY
    if not job.checkpointable and pool.purchase == "spot":
        return Ineligibility.SPOT
    if job.sites is not None and pool.site not in job.sites:
        return Ineligibility.SITE
    if job.gpu_types is not None and pool.gpu_type not in job.gpu_types:
        return Ineligibility.GPU_TYPE
    if job.pools is not None and pool.id not in job.pools:
        return Ineligibility.POOL
    if pool.machine_gpus is not None and not sizes_on(job, pool):
        return Ineligibility.MACHINES
    return None


def sizes_on(job: Job, pool: Pool) -> tuple[int, ...]:
    """The job's sizes that suit the pool's machines. Of a service, only each replica must stay together."""
    if pool.machine_gpus is None or job.independent_workers:
        return job.sizes
    barred = range(pool.machine_gpus + 1, pool.spans_from or 2**62)
    return tuple(size for size in job.sizes if (size or job.gpu_step) not in barred)


def choices_for(job: Job, pools: Iterable[Pool]) -> list[tuple[Pool, int | None]]:
    """Each pool that the job may use, with each size there. The size is None unless it has a choice."""
    usable = (pool for pool in pools if not why_not(job, pool))
    if not job.gpu_choices:
        return [(pool, None) for pool in usable]
    return [(pool, size) for pool in usable for size in sizes_on(job, pool)]


def efficiency(gpus: int, stated_gpus: int, per_doubling: float) -> float:
    """What each of `gpus` GPUs achieves, as a multiple of what each of `stated_gpus` does."""
    return float(per_doubling ** math.log2(gpus / stated_gpus))


def work_per_slot(scenario: Scenario, job: Job, pool: Pool, gpus: int) -> float:
    scale = efficiency(gpus, job.gpus, job.scaling_efficiency) if job.gpu_choices else 1.0
    return gpus * pool.speed * scenario.slot_hours * scale


def shape(scenario: Scenario, job: Job, pool: Pool, size: int | None = None) -> tuple[int, int]:
    """The GPUs that `job` holds on `pool`, and the working slots that it needs there."""
    if job.throughput is not None and job.deadline is not None:
        steps = math.ceil(job.throughput / pool.speed / job.gpu_step - TOLERANCE)
        return steps * job.gpu_step, job.deadline - job.release
    gpus = size or job.gpus
    return gpus, max(1, math.ceil(job.work / work_per_slot(scenario, job, pool, gpus) - TOLERANCE))


def costed_share(scenario: Scenario, job: Job, pool: Pool, gpus: int) -> float:
    """The share of its whole slots that a job is costed for. With a `wait_price` that is by the second."""
    if job.wait_price is None or job.throughput is not None:
        return 1.0
    exact_length = job.work / work_per_slot(scenario, job, pool, gpus)
    return min(1.0, exact_length / shape(scenario, job, pool, gpus)[1])


def ideal_finish(scenario: Scenario, job: Job) -> int:
    """The slot after which a job pays its `wait_price`: its end if started at once in the fastest way."""
    lengths = (shape(scenario, job, pool, size)[1] for pool, size in choices_for(job, scenario.pools))
    return max(job.release, scenario.now) + min(lengths, default=0)


def billed_gpus(pool: Pool, gpus: int) -> int:
    """`gpus` rounded up to whole instances."""
    return -(-gpus // pool.instance_gpus) * pool.instance_gpus


def transfer_slots(
    data_gb: float, target: float | None, sources: Iterable[float | None], slot_minutes: float
) -> int:
    """From the best of the sources, at the slower end's bandwidth in Gbit/s. None is no limit."""
    gbit = min(target or math.inf, max((each or math.inf for each in sources), default=math.inf))
    minutes = data_gb * 8 / gbit / 60
    return math.ceil(minutes / slot_minutes - TOLERANCE) if minutes > INSTANT_MINUTES else 0


def earliest_start(scenario: Scenario, job: Job, pool: Pool) -> int:
    """The first slot in which `job` is released and its data is at the pool's site."""
    first, sites = max(job.release, scenario.now), scenario.site_by_id
    if pool.site in job.data_sites:
        return first
    site, sources = sites[pool.site], (sites[each].bandwidth_gbit for each in job.data_sites)
    if job.data_gb:
        first += transfer_slots(job.data_gb, site.bandwidth_gbit, sources, scenario.slot_minutes)
    return first + site.copy_slots


def may_start(job: Job, pool: Pool, slot: int) -> bool:
    """Whether a run may begin in `slot`. Serving on own GPUs needs nobody to start it."""
    if pool.can_start is None or (job.throughput is not None and pool.purchase == "own"):
        return True
    return pool.can_start[slot]


def may_hold(job: Job, start: int, end: int) -> bool:
    """Whether a run from `start` up to `end` lies inside one of the job's windows, if it has any."""
    return job.only_in is None or any(first <= start and end <= last for first, last in job.only_in)


def copy_cost(scenario: Scenario, job: Job, pool: Pool) -> float:
    """The price of bringing the job's data to the pool's site."""
    if pool.site in job.data_sites:
        return 0.0
    return job.data_gb * scenario.site_by_id[pool.site].copy_price_per_gb


def rent_per_gpu(scenario: Scenario, pool: Pool, start: int, end: int) -> float:
    """The rent of one GPU from slot `start` up to `end`, with the surcharge."""
    return sum(pool.price[start:end]) * scenario.slot_hours * (1 + pool.surcharge)
