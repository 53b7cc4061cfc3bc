"""GPUs that a what-if or a replay adds to a fleet: of any type, at a known site or a new one."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import NamedTuple

from core.money import ZERO
from core.slots import FOREVER, HOUR
from fleet.snapshot import Fleet, PoolSnapshot, SiteSnapshot
from fleet.tariff import Offer

# For a new site or pool. Jobs may name real ones that a snapshot leaves out, so it lies far above those.
NEW_ID = 2**31 - 1


class GpuModel(NamedTuple):
    name: str
    memory_gb: int
    platform: str
    speed: float

    @classmethod
    def of(cls, pool: PoolSnapshot) -> "GpuModel":
        return cls(pool.gpu_type, pool.memory_gb, pool.platform, pool.speed)


@dataclass(frozen=True)
class AddedGpus:
    """At an own site they are bought. At a provider's they are committed to, unless `is_on_demand`."""

    num_gpus: int
    model: GpuModel
    site: SiteSnapshot
    price_per_gpu_hour: Decimal
    is_on_demand: bool = False

    def fixed_cost(self, seconds: int) -> Decimal:
        """What they cost in that time, whether or not they are used."""
        return ZERO if self.is_on_demand else self.price_per_gpu_hour * self.num_gpus * seconds / HOUR

    def pool_in(self, fleet: Fleet) -> PoolSnapshot:
        """Their pool. Bought GPUs join the site's pool of their type, to which the caller adds the racks."""
        name = f"{self.site.name} {self.model.name}"
        new = PoolSnapshot(NEW_ID, "(added)", f"{name} (added)", self.site, *self.model, "own")
        if self.site.is_own:
            alike = (
                pool
                for pool in fleet.pools.values()
                if (pool.site.id, pool.gpu_type) == (self.site.id, self.model.name)
            )
            return next((pool for pool in alike if pool.largest_size(FOREVER - 1)), new)
        price = self.price_per_gpu_hour if self.is_on_demand else ZERO
        offer = Offer(0, 0, FOREVER, price, ZERO, 1, self.num_gpus, is_prepaid=not self.is_on_demand)
        return replace(new, purchase="on_demand", offers=(offer,))


def new_site(name: str, copy_minutes: int, *, is_own: bool) -> SiteSnapshot:
    return SiteSnapshot(NEW_ID, "(new)", name, is_own, copy_minutes, ZERO)


def with_pool(fleet: Fleet, pool: PoolSnapshot) -> Fleet:
    return replace(fleet, sites=fleet.sites | {pool.site.id: pool.site}, pools=fleet.pools | {pool.id: pool})
