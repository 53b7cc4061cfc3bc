"""The fleets on which a log is simulated."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

from core.imports.formats import plain
from core.money import ZERO
from core.slots import FOREVER, HOUR, Instant, instant
from fleet.models import GpuType, Purchase
from fleet.snapshot import Fleet, PoolSnapshot, RackSnapshot, ReservationSnapshot, SiteSnapshot
from fleet.tariff import Offer
from planner.models import LaunchRules
from planner.scheduling.added_gpus import AddedGpus, with_pool
from planner.scheduling.run_times import PRIOR_HOURS
from planner.scheduling.snapshot import JobSnapshot, Snapshot, Span
from planner.simulation.replay.assumptions import Assumptions
from planner.simulation.replay.spot_traces import SpotTrace
from planner.simulation.replay.workload import Arrival

CLOUD_COPY_MINUTES = 30
A_MONDAY = instant(datetime(2024, 1, 1, tzinfo=UTC))


@dataclass(frozen=True)
class SimulatedFleet:
    """`empty` is the snapshot at the start, without jobs. `speed` is that of the log's GPUs."""

    empty: Snapshot
    speed: float
    homes: Mapping[str, int]  # site ids, by team
    spot_trace: SpotTrace | None = None
    launch_rules: LaunchRules = field(default_factory=LaunchRules)
    is_installations: bool = False  # So its commitments are paid for.

    @property
    def own_pools(self) -> list[PoolSnapshot]:
        return [pool for pool in self.empty.fleet.pools.values() if pool.is_own]

    @property
    def own_gpus(self) -> int:
        return sum(map(size_of, self.own_pools))

    @cached_property
    def team_ids(self) -> dict[str, int]:
        return {team: pk for pk, team in enumerate(self.homes, start=1)}

    def job(self, job_id: int, arrival: Arrival) -> JobSnapshot:
        """The job as the planner sees it, with its estimated work."""
        hours = PRIOR_HOURS if arrival.estimate is None else arrival.estimate * self.speed / HOUR
        job = JobSnapshot(
            id=job_id,
            name=arrival.name,
            team_id=self.team_ids[arrival.team],
            team=arrival.team,
            kind=arrival.kind,
            release=self.empty.now + arrival.submit,
            data_sites=(self.homes[arrival.team],),
            num_gpus=arrival.gpus,
            work=arrival.gpus * hours,
            deadline=None if arrival.deadline is None else self.empty.now + arrival.deadline,
            value=arrival.value,
            checkpointable=arrival.checkpointable,
            preemptible=arrival.preemptible,
            own_only=arrival.own_only,
        )
        return replace(job, **arrival.needs)

    def true_work(self, arrival: Arrival) -> float:
        return arrival.gpus * arrival.seconds * self.speed / HOUR

    def spot_outage(self, at: Instant) -> Span:
        """The first time without spot GPUs that ends after `at`. It may have begun."""
        if self.spot_trace is None:
            return FOREVER, FOREVER
        start, end = self.spot_trace.next_outage(at - self.empty.now)
        return min(FOREVER, self.empty.now + start), min(FOREVER, self.empty.now + end)

    def with_rules(self, **changes: Any) -> Self:
        return replace(self, empty=replace(self.empty, rules=replace(self.empty.rules, **changes)))

    def with_added(self, added: AddedGpus) -> Self:
        pool = added.pool_in(self.empty.fleet)
        if pool.is_own:
            pool = replace(pool, racks=(RackSnapshot(pool.id, "", size_of(pool) + added.num_gpus),))
        return self._with(pool)

    def with_quotas(self, arrivals: Sequence[Arrival]) -> Self:
        """At a single site, each team's quota is a share of every pool, in proportion to its work."""
        if len({pool.site.id for pool in self.own_pools}) > 1:
            return self
        result, work = self, _work_by_team(arrivals)
        for pool in self.own_pools:
            gpus_left, work_left, quotas = size_of(pool), work.total(), []
            for team, amount in work.most_common():
                team_id, gpus = self.team_ids[team], round(gpus_left * amount / work_left)
                quotas.append(ReservationSnapshot(team_id, team_id, gpus, 0, FOREVER))
                gpus_left -= gpus
                work_left -= amount
            result = result._with(replace(pool, reservations=tuple(quotas)))
        return result

    def _with(self, pool: PoolSnapshot) -> Self:
        return replace(self, empty=replace(self.empty, fleet=with_pool(self.empty.fleet, pool)))


def size_of(pool: PoolSnapshot) -> int:
    return pool.largest_size(FOREVER - 1) or 0


def stand_in(
    gpus: int, gpu_type: GpuType, assumed: Assumptions, copy_minutes: int = CLOUD_COPY_MINUTES
) -> Fleet:
    """One own pool, and a cloud with as many of the same GPUs as anyone wants."""
    home, cloud = SiteSnapshot(1, "own", "Own", True, 0, ZERO), _cloud(2, "cloud", copy_minutes)
    card = (gpu_type.name, gpu_type.memory_gb or 0, gpu_type.platform, gpu_type.speed or 1)
    own = PoolSnapshot(1, "own", "Own", home, *card, Purchase.OWN.value, racks=(RackSnapshot(1, "", gpus),))
    pools = {own.id: own}
    prices = {
        Purchase.ON_DEMAND: (assumed.on_demand_price, 0),
        Purchase.SPOT: (assumed.spot_price, assumed.spot_surcharge),
    }
    for pk, (purchase, (price, surcharge)) in enumerate(prices.items(), start=2):
        offer = Offer(0, 0, FOREVER, Decimal(str(price)), Decimal(str(surcharge)) / 100, 1, None)
        if price:
            slug = purchase.value
            pools[pk] = PoolSnapshot(pk, slug, purchase.label, cloud, *card, slug, offers=(offer,))
    return Fleet({1: home, 2: cloud}, pools)


def at_full_capacity(fleet: Fleet, less: Mapping[int, int] | None = None) -> Fleet:
    """The fleet without outages, reservations and staffed hours, which belong to other days.

    `less` has the GPUs to leave out of each own pool.
    """
    pools = {}
    for pool in fleet.pools.values():
        gpus = size_of(pool) - (less or {}).get(pool.id, 0)
        if not pool.is_own or gpus > 0:
            card = (pool.gpu_type, pool.memory_gb, pool.platform, pool.speed)
            racks = (RackSnapshot(pool.id, "", gpus),) if pool.is_own else ()
            pools[pool.id] = PoolSnapshot(
                pool.id, pool.slug, pool.name, pool.site, *card, pool.purchase, racks, pool.offers
            )
    return Fleet(fleet.sites, pools)


def homes_of(arrivals: Sequence[Arrival], fleet: Fleet, known: Mapping[str, int]) -> dict[str, int]:
    """Each team's home site: the `known` one for its normalized name, else the one with most room left."""
    room, work, homes = Counter[int](), _work_by_team(arrivals), {}
    for pool in fleet.pools.values():
        if pool.is_own:
            room[pool.site.id] += size_of(pool)
    gpus = room.total()
    for team, amount in work.most_common():
        homes[team] = known.get(plain(team)) or room.most_common(1)[0][0]
        room[homes[team]] -= round(gpus * amount / work.total())
    return homes


def _work_by_team(arrivals: Sequence[Arrival]) -> Counter[str]:
    work = Counter[str]()
    for arrival in arrivals:
        work[arrival.team] += arrival.gpus * arrival.seconds
    return work


def _cloud(site_id: int, name: str, copy_minutes: int) -> SiteSnapshot:
    return SiteSnapshot(site_id, f"({name})", name.title(), False, copy_minutes, ZERO)
