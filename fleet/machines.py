"""Which sizes of job a rented pool can keep on machines that work together."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from core.slots import FOREVER, Instant, round_up
from fleet.snapshot import PoolSnapshot

LARGEST_POD_GPUS = 8
# An unknown machine of this size is taken to be a training server, which has an interconnect.
SERVER_GPUS = 8
# Whether an instance type has an interconnect. The first pattern that matches decides.
KNOWN_TYPES = [
    (re.compile(pattern, re.IGNORECASE), has_interconnect)
    for pattern, has_interconnect in (
        # AWS: the whole-server sizes that have EFA.
        (r"(p3dn|p4de?)\.24xlarge|(p[5-9]|g[5-9])[\w-]*\.48xlarge|g4dn\.metal", True),
        (r"[pg]r?\d[\w-]*\.(\d*xlarge|metal)", False),
        # Google Cloud: GPUDirect comes with the whole A3 and A4 servers.
        (r"a3-\w+-8g|a4x?-", True),
        (r"(a2|a3|g2|g4|n1)-", False),
        # Azure: an r among the letters after the size stands for InfiniBand.
        (r"(standard_)?n[cdv]\d+[a-z]*r", True),
        (r"(standard_)?n[cdv]\d+", False),
        # Lambda's and RunPod's single machines, and any name that says "one GPU".
        (r"gpu[._]\dx|\dx_.*(secure|community)|.*((?<![a-z\d])1x|(?<![a-z])x1(?!\d))", False),
    )
]


def has_interconnect(product: str, instance_gpus: int) -> bool:
    """The default for a quote. One for a single GPU of no known machine is a price for any number of GPUs."""
    known = (answer for pattern, answer in KNOWN_TYPES if pattern.match(product))
    return next(known, instance_gpus == 1 or instance_gpus >= SERVER_GPUS)


def machines_of(product: str, instance_gpus: int, stated: bool | None, *, is_runpod: bool) -> tuple[int, int]:
    """A pool's `machine_gpus` and `spans_from`. RunPod quotes one GPU, and rents pods of several."""
    default = not is_runpod and has_interconnect(product, instance_gpus)
    gpus = LARGEST_POD_GPUS if is_runpod and instance_gpus == 1 else instance_gpus
    return gpus, gpus + 1 if (default if stated is None else stated) else FOREVER


def with_largest_machines(pools: Iterable[PoolSnapshot], now: Instant) -> dict[int, PoolSnapshot]:
    """The pools that must leave jobs to the larger machines that their site offers on the same terms.

    A commitment is paid for already, so it neither yields nor makes others yield.
    """
    alike = defaultdict(list)
    for pool in pools:
        if pool.offers and pool.offers[-1].end > now and not pool.offers[-1].is_prepaid:
            alike[pool.site.id, pool.gpu_type, pool.purchase].append(pool)
    changed = {}
    for group in alike.values():
        for pool in group:
            larger = (each for each in group if _replaces(each, pool, now))
            most = max((_largest_job(each, now) for each in larger), default=0)
            if most >= pool.spans_from:
                changed[pool.id] = replace(pool, spans_from=int(min(most + 1, FOREVER)))
    return changed


def _replaces(larger: PoolSnapshot, pool: PoolSnapshot, now: Instant) -> bool:
    """Whether its machines are larger, can be launched alike, and are on offer for as long."""
    begins = max(round_up(now), pool.offers[0].start)
    covers = larger.offers[0].start <= begins and larger.offers[-1].end >= pool.offers[-1].end
    return larger.machine_gpus > pool.machine_gpus and larger.launcher == pool.launcher and covers


def _largest_job(pool: PoolSnapshot, now: Instant) -> float:
    limit = pool.largest_size(now)
    return min(
        math.inf if pool.spans_from < FOREVER else pool.machine_gpus, math.inf if limit is None else limit
    )
