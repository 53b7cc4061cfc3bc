"""Which pools and slices a job could ever use, who starts it there, and in words why there is none."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC
from functools import partial
from operator import attrgetter

from core.slots import DAY, HOUR, Instant
from core.text import duration, listing
from core.weekly_windows import openings
from fleet.choices import Platform, Purchase
from fleet.sharing.slices import Size, SliceKind
from fleet.snapshot import Fleet, PoolSnapshot, SharingSnapshot, SiteSnapshot
from planner.scheduling.snapshot import JobSnapshot


@dataclass(frozen=True)
class _Limit:
    """Narrows where a job may run. `scope` names the pools that are left, `none_left` their absence."""

    allows: Callable[[PoolSnapshot], bool]
    scope: str
    none_left: str | Callable[[list[PoolSnapshot]], str]


# All that `suits` reads of a job. Jobs that agree in these suit the same pools.
needs_of = attrgetter(
    *("num_gpus", "throughput", "gpu_step", "gpu_share", "named_speed", "needs_isolation", "team_id"),
    *("min_memory_gb", "platform", "checkpointable", "has_command", "has_image"),
    *("own_only", "sites", "pinned_pool_id", "declined_pools"),
    *("sizes", "independent_workers", "regions", "max_gpus", "storage_root_id"),
)


def suits(job: JobSnapshot, pool: PoolSnapshot, now: Instant) -> bool:
    is_allowed = all(limit.allows(pool) for limit in _limits(job))
    has_hardware = _has_memory(job, pool) and _has_platform(job, pool)
    return is_allowed and has_hardware and bool(sizes_on(job, pool, now))


def sizes_on(job: JobSnapshot, pool: PoolSnapshot, now: Instant) -> list[int]:
    """Those of its sizes that the pool is large enough for, and has suitable machines for."""
    most, sizes = pool.most_whole_gpus(now), _sizes_together(job, pool)
    if most is None or (job.gpu_share and slices_for(job, pool)):
        return sizes
    return [size for size in sizes if (size or gpus_on(job, pool)) <= most]


def is_in_region(job: JobSnapshot, site: SiteSnapshot) -> bool:
    return job.regions is None or site.region in job.regions


def blocker(job: JobSnapshot, fleet: Fleet, now: Instant) -> str | None:
    """Why the job can run nowhere, however long it waits. None if it can."""
    if job.max_gpus and job.sizes[0] > job.max_gpus:
        return f"It needs {job.sizes[0]:,} GPUs, and its owner may use at most {job.max_gpus:,} at once."
    reason = _blocker_among(job, fleet.pools.values(), now)
    for currency, pools in fleet.lacking_rate.items():
        if reason and not _blocker_among(job, pools, now):
            return (
                f"The pools that suit it are quoted in {currency}, for which there is no exchange rate. "
                "An admin imports one."
            )
    return reason


def gpus_on(job: JobSnapshot, pool: PoolSnapshot) -> int:
    if job.throughput is None:
        return job.num_gpus
    return max(1, math.ceil(job.throughput / pool.speed / job.gpu_step - 1e-6)) * job.gpu_step


def launches(job: JobSnapshot, pool: PoolSnapshot) -> bool:
    """Whether gpuplan starts it. One without a command is started by hand, even with a back end."""
    return job.has_command and pool.launcher is not None


def launch_blocker(job: JobSnapshot, pool: PoolSnapshot) -> str:
    """Why the pool's back end cannot start the job. Empty if it can, or need not."""
    if not (job.has_command and pool.launcher):
        return ""
    if pool.launcher.needs_image and not job.has_image:
        return "it has a command and no image"
    if pool.launcher.teams is not None and job.team_id not in pool.launcher.teams:
        return f"its team has no {pool.launcher.identity} of its own there"
    if job.storage_root_id not in (None, pool.launcher.root_id):
        return "its checkpoints are in a folder that is out of reach there"
    return ""


def slice_blocker(job: JobSnapshot, pool: PoolSnapshot, group: SharingSnapshot, kind: SliceKind) -> str:
    """Empty if the job may use that kind of slice."""
    if job.gpu_share is None:
        return "it asks for whole GPUs"
    if not group.serves(job.team_id):
        return "those nodes are for another team"
    size = Size(job.min_memory_gb, job.gpu_share, job.needs_isolation)
    return kind.blocker(size.on(pool.speed, named_speed=job.named_speed))


def slices_for(job: JobSnapshot, pool: PoolSnapshot) -> list[SliceKind]:
    return [
        kind for group in pool.sharing for kind in group.kinds if not slice_blocker(job, pool, group, kind)
    ]


def no_slice_reason(job: JobSnapshot, pool: PoolSnapshot) -> str:
    """Why it may not use the slice that comes closest, in a pool that has some."""
    if not any(group.kinds for group in pool.sharing):  # The GPU type's name or memory has been edited.
        return f"{pool.gpu_type} no longer has the MIG profiles of those nodes"

    def closeness(option: tuple[SharingSnapshot, SliceKind]) -> tuple[bool, bool, float]:
        group, kind = option
        return group.serves(job.team_id), kind.is_isolated or not job.needs_isolation, kind.compute

    group, kind = max(((group, kind) for group in pool.sharing for kind in group.kinds), key=closeness)
    return slice_blocker(job, pool, group, kind)


def _blocker_among(job: JobSnapshot, candidates: Iterable[PoolSnapshot], now: Instant) -> str | None:
    offered = [pool for pool in candidates if pool.largest_size(now) != 0]
    pools, scope = offered, "the pools"
    if not pools:
        return "There are no GPUs yet. A planner adds pools, or an admin adds quotes."
    for limit in _limits(job):
        left = [pool for pool in pools if limit.allows(pool)]
        if not left:
            return limit.none_left(pools) if callable(limit.none_left) else limit.none_left
        if len(left) < len(pools):
            pools, scope = left, limit.scope if scope == "the pools" else "the pools that it may use"
    fitting = [pool for pool in pools if _has_memory(job, pool) and _has_platform(job, pool)]
    if not fitting:
        return _lacking_hardware(job, pools, scope)
    if large := [pool for pool in fitting if sizes_on(job, pool, now)]:
        return _outlasts_window(
            job.at_size(job.sizes[-1]), max(_best_speed(job, pool, now) for pool in large)
        )
    job = job.at_size(job.sizes[0])
    together = [pool for pool in fitting if _sizes_together(job, pool)]
    reasons = [_too_large(job, together, now)] if together else []
    if len(together) < len(fitting):
        reasons.append(
            f"The rented machines have fewer than {job.num_gpus or job.gpu_step:,} GPUs, and no "
            "interconnect. Mark its workers as independent if they are, or have an admin correct the quote."
        )
    if together and job.regions:
        reasons.append(f"It is held to {listing(sorted(job.regions), 'or')}.")
    if together and job.own_only and any(not pool.is_own for pool in offered):
        reasons.append("It may not be rented.")
    return " ".join(reasons)


def _too_large(job: JobSnapshot, pools: list[PoolSnapshot], now: Instant) -> str:
    largest = max(pools, key=lambda pool: (pool.most_whole_gpus(now) or 0) / gpus_on(job, pool))
    whole = largest.most_whole_gpus(now) or 0
    if not whole and any(group.kinds for group in largest.sharing):
        return f"All GPUs of {largest.name} are set aside for sharing, and {no_slice_reason(job, largest)}."
    aside = " that are not set aside for sharing" if largest.sharing else ""
    return (
        f"It needs {gpus_on(job, largest):,} GPUs in one pool; the largest that suits it, "
        f"{largest.name}, has {whole:,}{aside}."
    )


def _limits(job: JobSnapshot) -> list[_Limit]:
    limits = []
    if job.pinned_pool_id:
        none = "Its pinned pool has no GPUs."
        limits.append(_Limit(lambda pool: pool.id == job.pinned_pool_id, "its pinned pool's GPUs", none))
    if (sites := job.sites) is not None:
        none = "Its allowed sites have no GPUs."
        limits.append(_Limit(lambda pool: pool.site.id in sites, "its allowed sites", none))
    if job.regions is not None:
        names = listing(sorted(job.regions), "or")
        none = (
            f"It is held to {names}, and no site there has GPUs for it. A site's region is set on its page."
        )
        none = none if names else "Its regions and its team's have none in common."
        limits.append(_Limit(lambda pool: is_in_region(job, pool.site), f"the pools in {names}", none))
    if job.own_only:
        none = "It may use own GPUs only, and there are none where it may run."
        limits.append(_Limit(lambda pool: pool.is_own, "the own pools", none))
    if not job.checkpointable:
        none = "Only spot GPUs are on offer where it may run, and those need checkpoints."
        limits.append(_Limit(lambda pool: pool.purchase != Purchase.SPOT, "the pools", none))
    if job.declined_pools:
        none = "Renting was declined on every pool that it may use."
        limits.append(_Limit(lambda pool: pool.id not in job.declined_pools, "the pools not declined", none))
    if job.has_command:
        why = partial(_why_not_launched, job)
        limits.append(_Limit(lambda pool: not launch_blocker(job, pool), "the pools that can start it", why))
    return limits


def _why_not_launched(job: JobSnapshot, pools: list[PoolSnapshot]) -> str:
    pools_by_blocker = {launch_blocker(job, pool): pool for pool in pools}
    reasons = [f"It cannot be launched on {pool.name}: {why}." for why, pool in pools_by_blocker.items()]
    teams = [pool.launcher.teams for pool in pools if pool.launcher]
    if any(mapped is not None and job.team_id not in mapped for mapped in teams):
        reasons.append("An admin must map its team, under Team mappings.")
    return " ".join(reasons)


def _has_memory(job: JobSnapshot, pool: PoolSnapshot) -> bool:
    return pool.memory_gb >= job.min_memory_gb


def _has_platform(job: JobSnapshot, pool: PoolSnapshot) -> bool:
    return job.platform in ("", pool.platform)


def _sizes_together(job: JobSnapshot, pool: PoolSnapshot) -> list[int]:
    """Of online inference, whose size is 0 here, only each replica must stay together."""
    return [
        size for size in job.sizes if job.independent_workers or pool.keeps_together(size or job.gpu_step)
    ]


def _best_speed(job: JobSnapshot, pool: PoolSnapshot, now: Instant) -> float:
    if pool.most_whole_gpus(now) != 0:
        return pool.speed
    return pool.speed / min(kind.slowdown for kind in slices_for(job, pool))


def _lacking_hardware(job: JobSnapshot, pools: list[PoolSnapshot], scope: str) -> str:
    memory = f"{job.min_memory_gb:,} GB" if job.min_memory_gb else ""
    platform = str(Platform(job.platform).label) if job.platform else ""
    has_memory = any(_has_memory(job, pool) for pool in pools)
    has_platform = any(_has_platform(job, pool) for pool in pools)
    if has_memory and has_platform:
        lack = "never have both on one GPU"
    elif has_platform:
        lack = f"have at most {max(pool.memory_gb for pool in pools):,} GB"
    else:
        lack = f"have no {platform}" if has_memory else "have neither"
    return f"It needs {listing([need for need in (memory, platform) if need])}; {scope} {lack}."


def _outlasts_window(job: JobSnapshot, speed: float) -> str | None:
    if not job.window or job.checkpointable:
        return None
    longest = max(end - start for start, end in openings(job.window, UTC, 0, 15 * DAY))
    if (needed := job.work / job.num_gpus / speed * HOUR) <= longest + 1:
        return None
    window = f"its window stays open for {duration(longest)}"
    return f"It needs {duration(needed)} and has no checkpoints; {window}."
