"""The quotes as lasting prices: a quote's end does not end the renting."""

from dataclasses import replace

from core.money import total
from core.slots import FOREVER, Instant
from core.text import count
from fleet.choices import Purchase
from fleet.models import GpuType
from fleet.snapshot import Fleet, PoolSnapshot

MOST_POOLS = 3  # each for on-demand and spot


def rented_pools(
    fleet: Fleet, like: GpuType, start: Instant, end: Instant, notes: list[str]
) -> list[PoolSnapshot]:
    """The pools that do the work of `like` for least, each at its mean price from `start` to `end`."""
    suitable = (
        _at_mean_price(pool, start, end)
        for pool in fleet.pools.values()
        if pool.memory_gb >= (like.memory_gb or 0) and pool.platform == like.platform
    )
    ranked = sorted(
        filter(None, suitable), key=lambda pool: float(pool.offers[0].price_with_surcharge) / pool.speed
    )
    spot, on_demand = (
        _cheapest([pool for pool in ranked if pool.purchase == purchase])
        for purchase in (Purchase.SPOT, Purchase.ON_DEMAND)
    )
    if on_demand and not any(map(_takes_every_job, on_demand)):
        last = on_demand[-1]
        if limit := last.offers[0].max_gpus:
            notes.append(f"{last.name} is quoted for {count(limit, 'GPU')}. More are taken to cost the same.")
        offer = replace(last.offers[0], max_gpus=None)
        on_demand[-1] = replace(last, offers=(offer,), spans_from=last.machine_gpus + 1)
    return [*spot, *on_demand]


def _takes_every_job(pool: PoolSnapshot) -> bool:
    return pool.offers[0].max_gpus is None and pool.takes_any_size


def _cheapest(ranked: list[PoolSnapshot]) -> list[PoolSnapshot]:
    """The first few, and the first that takes every job."""
    general = next(filter(_takes_every_job, ranked), None)
    first = ranked[:MOST_POOLS]
    return [*first, general] if general and general not in first else first


def _at_mean_price(pool: PoolSnapshot, start: Instant, end: Instant) -> PoolSnapshot | None:
    offers = [
        (each, min(end, each.end) - max(start, each.start))
        for each in pool.offers
        if each.start < end and each.end > start and not each.is_prepaid and each.max_gpus != 0
    ]
    if not offers:
        return None
    price = total(each.price_per_gpu_hour * seconds for each, seconds in offers) / sum(s for _, s in offers)
    offer = replace(offers[0][0], start=0, end=FOREVER, price_per_gpu_hour=round(price, 6))
    hardware = (pool.gpu_type, pool.memory_gb, pool.platform, pool.speed)
    plain = PoolSnapshot(pool.id, pool.slug, pool.name, pool.site, *hardware, pool.purchase, offers=(offer,))
    return replace(plain, machine_gpus=pool.machine_gpus, spans_from=pool.spans_from)
