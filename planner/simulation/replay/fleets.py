"""The fleets against which a log is played."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Self

from core.imports.formats import plain
from core.money import ZERO
from core.slots import FOREVER
from fleet.models import GpuType, Purchase
from fleet.snapshot import Fleet, PoolSnapshot, RackSnapshot, ReservationSnapshot, SiteSnapshot
from fleet.tariff import Offer
from planner.scheduling.snapshot import JobSnapshot, Snapshot
from planner.simulation.replay.assumptions import Assumptions
from planner.simulation.replay.workload import Arrival
from planner.states import Kind

CLOUD_COPY_MINUTES = 30


@dataclass(frozen=True)
class SimulatedFleet:
    """`empty` has the fleet, the rules and the first moment. `speed` is that of the log's GPUs."""

    empty: Snapshot
    speed: float
    homes: Mapping[str, int]  # site ids, by team
    assumed: Assumptions

    @property
    def own_pools(self) -> list[PoolSnapshot]:
        return [pool for pool in self.empty.fleet.pools.values() if pool.is_own]

    @property
    def own_gpus(self) -> int:
        return sum(map(size_of, self.own_pools))

    def job(self, job_id: int, arrival: Arrival, team_id: int) -> JobSnapshot:
        """As the planner sees it."""
        is_experiment = arrival.kind == Kind.EXPERIMENT
        return JobSnapshot(
            id=job_id,
            name=str(job_id),
            team_id=team_id,
            team=arrival.team,
            kind=arrival.kind,
            release=self.empty.now + arrival.submit,
            data_sites=(self.homes[arrival.team],),
            num_gpus=arrival.gpus,
            work=arrival.gpus * arrival.estimate * self.speed / 3600,
            deadline=None if arrival.deadline is None else self.empty.now + arrival.deadline,
            value=self.assumed.experiment_value if is_experiment else self.assumed.value,
            checkpointable=arrival.checkpointable,
            own_only=is_experiment,
        )

    def as_gpuplan(self) -> Self:
        rules = replace(
            self.empty.rules,
            overrun_allowance=self.assumed.overrun_percent / 100,
            move_price=self.assumed.move_price,
        )
        return replace(self, empty=replace(self.empty, rules=rules))

    def with_bought(self, gpus: int) -> Self:
        pool = max(self.own_pools, key=size_of)
        return self._with(replace(pool, racks=(RackSnapshot(pool.id, "", size_of(pool) + gpus),)))

    def with_committed(self, gpus: int) -> Self:
        """Like the largest own pool's GPUs, at a provider."""
        fleet, like = self.empty.fleet, max(self.own_pools, key=size_of)
        site = _cloud(max(fleet.sites) + 1, "committed")
        offer = Offer(0, 0, FOREVER, ZERO, ZERO, 1, gpus, is_prepaid=True)
        where = {
            "id": max(fleet.pools) + 1,
            "slug": "(committed)",
            "site": site,
            "racks": (),
            "offers": (offer,),
        }
        return self._with(replace(like, purchase=Purchase.ON_DEMAND.value, **where))  # type: ignore[arg-type]

    def with_quotas(self, arrivals: Sequence[Arrival]) -> Self:
        """At a single site, each team's quota is a share of every pool, in proportion to its work."""
        if len({pool.site.id for pool in self.own_pools}) > 1:
            return self
        world, work, ids = (
            self,
            _work_by_team(arrivals),
            {team: pk for pk, team in enumerate(self.homes, start=1)},
        )
        for pool in self.own_pools:
            gpus, left, shares = size_of(pool), work.total(), []
            for team, amount in work.most_common():
                shares.append(
                    ReservationSnapshot(ids[team], ids[team], round(gpus * amount / left), 0, FOREVER)
                )
                gpus, left = gpus - shares[-1].num_gpus, left - amount
            world = world._with(replace(pool, reservations=tuple(shares)))
        return world

    def _with(self, pool: PoolSnapshot) -> Self:
        fleet = self.empty.fleet
        fleet = Fleet(fleet.sites | {pool.site.id: pool.site}, fleet.pools | {pool.id: pool})
        return replace(self, empty=replace(self.empty, fleet=fleet))


def size_of(pool: PoolSnapshot) -> int:
    return pool.largest_size(FOREVER - 1) or 0


def stand_in(gpus: int, gpu_type: GpuType, assumed: Assumptions) -> Fleet:
    """One own pool, and a cloud with as many of the same GPUs as anyone wants."""
    home, cloud = SiteSnapshot(1, "own", "Own", True, 0, ZERO), _cloud(2, "cloud")
    card = (gpu_type.name, gpu_type.memory_gb or 0, gpu_type.platform, gpu_type.speed or 1)
    pools = {
        1: PoolSnapshot(1, "own", "Own", home, *card, Purchase.OWN.value, racks=(RackSnapshot(1, "", gpus),))
    }
    prices = {
        Purchase.ON_DEMAND: (assumed.on_demand_price, 0),
        Purchase.SPOT: (assumed.spot_price, assumed.spot_surcharge),
    }
    for pk, (purchase, (price, surcharge)) in enumerate(prices.items(), start=2):
        offer = Offer(0, 0, FOREVER, Decimal(str(price)), Decimal(str(surcharge)) / 100, 1, None)
        if price:
            pools[pk] = PoolSnapshot(
                pk, purchase.value, purchase.label, cloud, *card, purchase.value, offers=(offer,)
            )
    return Fleet({1: home, 2: cloud}, pools)


def undisturbed(fleet: Fleet) -> Fleet:
    """Without its outages, reservations and staffed hours, which belong to other days than the log's."""
    pools = {
        pool.id: PoolSnapshot(
            *(
                pool.id,
                pool.slug,
                pool.name,
                pool.site,
                pool.gpu_type,
                pool.memory_gb,
                pool.platform,
                pool.speed,
                pool.purchase,
            ),
            racks=(RackSnapshot(pool.id, "", size_of(pool)),) if pool.is_own else (),
            offers=pool.offers,
        )
        for pool in fleet.pools.values()
        if not pool.is_own or size_of(pool)
    }
    return Fleet(fleet.sites, pools)


def homes_of(arrivals: Sequence[Arrival], fleet: Fleet, known: Mapping[str, int]) -> dict[str, int]:
    """A team that is `known` by its plain name keeps its home. The others go where most room is left."""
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


def _cloud(site_id: int, name: str) -> SiteSnapshot:
    return SiteSnapshot(site_id, f"({name})", name.title(), False, CLOUD_COPY_MINUTES, ZERO)
