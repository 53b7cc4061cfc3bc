"""Drops rented pools that another dominates in every respect, so that catalogs do not slow planning."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from core.slots import FOREVER, Instant, round_up
from fleet.snapshot import PoolSnapshot

# A pool of limited size can fill up, so it takes this many better ones to make another needless.
ENOUGH_LIMITED = 24


@dataclass(frozen=True)
class PoolFilter:
    """The pools that the jobs at hand need kept. At `sites`, only a local pool can replace another."""

    sites: frozenset[int] = frozenset()
    pools: frozenset[int] = frozenset()
    unreliable_pools: frozenset[int] = frozenset()  # They replace no other pool.

    def __or__(self, other: "PoolFilter") -> "PoolFilter":
        return PoolFilter(
            self.sites | other.sites, self.pools | other.pools, self.unreliable_pools | other.unreliable_pools
        )


class _Candidate:
    def __init__(self, pool: PoolSnapshot, now: Instant) -> None:
        self.pool = pool
        self.offers = [offer for offer in pool.offers if offer.end > now]
        self.prices = [float(offer.price_with_surcharge) for offer in self.offers]
        self.edges = [(max(offer.start, round_up(now)), offer.end) for offer in self.offers]
        self.lowest, self.highest = min(self.prices), max(self.prices)
        self.is_unbroken = all(one.end == other.start for one, other in pairwise(self.offers))
        limits = [FOREVER if offer.max_gpus is None else offer.max_gpus for offer in self.offers]
        self.least_gpus, self.most_gpus = min(limits), max(limits)
        self.min_billed = [max(offer.min_billed_seconds, offer.billing_step_seconds) for offer in self.offers]
        self.instance_gpus = self.offers[0].instance_gpus

    def rank(self) -> tuple[object, ...]:
        """A sort key by which a pool comes after all that could dominate it."""
        pool = self.pool
        hardware = (-pool.speed, -pool.memory_gb, self.instance_gpus, -pool.machine_gpus, pool.spans_from)
        return self.lowest, self.highest, *hardware, pool.purchase, pool.id

    def dominates(self, other: "_Candidate") -> bool:
        mine, theirs = self.pool, other.pool
        return (
            mine.speed >= theirs.speed
            and mine.memory_gb >= theirs.memory_gb
            and mine.platform == theirs.platform
            and other.instance_gpus % self.instance_gpus == 0
            and mine.machine_gpus >= theirs.machine_gpus
            and mine.spans_from <= theirs.spans_from
            and mine.site.region == theirs.site.region
            and (mine.site.bandwidth_gbit or math.inf) >= (theirs.site.bandwidth_gbit or math.inf)
            and (mine.purchase != "spot" or theirs.purchase == "spot")
            and self.least_gpus >= other.most_gpus
            and self._never_costs_more(other)
            and max(self.min_billed) <= min(other.min_billed)
            and mine.site.copy_minutes <= theirs.site.copy_minutes
            and mine.site.copy_price_per_gb <= theirs.site.copy_price_per_gb
            and mine.launcher == theirs.launcher
            and mine.unavailable_until <= theirs.unavailable_until
            and mine.lead_minutes <= theirs.lead_minutes
            and mine.staffed in (None, theirs.staffed)
            and mine.staffed_at_weekends >= theirs.staffed_at_weekends
        )

    def _never_costs_more(self, other: "_Candidate") -> bool:
        covers = self.edges[0][0] <= other.edges[0][0] and self.edges[-1][1] >= other.edges[-1][1]
        if self.is_unbroken and covers and self.highest <= other.lowest:
            return True
        return self.edges == other.edges and all(map(operator.le, self.prices, other.prices))


def drop_dominated(
    rented: Iterable[PoolSnapshot], wanted: PoolFilter, now: Instant, *, spot_is_capped: bool
) -> tuple[set[int], dict[int, str]]:
    """The ids of the pools to plan on, and for each dropped one the name of a pool that is at least as good.

    Under a cap on spot, each site's and type's pool adds capacity.
    """
    candidates = [_Candidate(pool, now) for pool in rented if pool.offers and pool.offers[-1].end > now]
    candidates.sort(key=_Candidate.rank)
    kept = set(wanted.pools)
    dominated_by = {}
    rivals: list[_Candidate] = []
    for candidate in candidates:
        pool = candidate.pool
        better = 0
        for rival in rivals:
            is_local = rival.pool.site.id == pool.site.id
            if (is_local or pool.site.id not in wanted.sites) and rival.dominates(candidate):
                shares_cap = is_local and rival.pool.gpu_type == pool.gpu_type
                is_capped = spot_is_capped and rival.pool.purchase == "spot" and not shares_cap
                better += 1 if is_capped or rival.least_gpus < FOREVER else ENOUGH_LIMITED
                if better >= ENOUGH_LIMITED:
                    dominated_by[pool.id] = rival.pool.name
                    break
        if better < ENOUGH_LIMITED or candidate.offers[0].is_prepaid:
            kept.add(pool.id)
            if pool.id not in wanted.unreliable_pools:
                rivals.append(candidate)
    return kept, {pk: name for pk, name in dominated_by.items() if pk not in kept}
