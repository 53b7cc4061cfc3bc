"""What a run pays that outlasts its commitment."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from core.money import to_fine
from core.slots import FOREVER
from fleet.currencies import Converter
from fleet.models import Commitment, Purchase
from fleet.snapshot import PoolSnapshot
from fleet.tariff import Offer


def with_overrun_offers(
    pools: Sequence[PoolSnapshot], providers: Mapping[int, int | None], converter: Converter
) -> dict[int, PoolSnapshot]:
    """The commitments' pools, with the nearest known price for the time after them.

    `providers` is by site id. The price is the on-demand quote at the site, or else at the provider's other
    sites, or else the commitment's own rate, or else any quote for the GPU type.
    """
    priced = {}
    for pool in pools:
        if not (pool.offers and pool.offers[-1].is_prepaid):
            continue
        last, provider = pool.offers[-1], providers[pool.site.id]
        alike = [other for other in pools if other.gpu_type == pool.gpu_type]
        on_demand = [other for other in alike if other.purchase == Purchase.ON_DEMAND]
        offers = (
            _cheapest((other for other in on_demand if other.site == pool.site), last)
            or _cheapest((other for other in on_demand if providers[other.site.id] == provider), last)
            or _at_own_rate(last, converter)
            or _cheapest(on_demand, last)
            or _cheapest(alike, last)
        )
        priced[pool.id] = replace(pool, overrun_offers=offers)
    return priced


def _cheapest(pools: Iterable[PoolSnapshot], last: Offer) -> tuple[Offer, ...]:
    """The offers of the cheapest pool when `last` ends. One of the same instance size goes first."""
    candidates = [
        (offer.instance_gpus != last.instance_gpus, offer.price_per_gpu_hour, pool.id, pool.offers)
        for pool in pools
        for offer in pool.offers
        if offer.start <= last.end < offer.end and not offer.is_prepaid
    ]
    return min(candidates)[-1] if candidates else ()


def _at_own_rate(last: Offer, converter: Converter) -> tuple[Offer, ...]:
    terms = Commitment.objects.filter(quote=last.quote_id).first()
    if not (terms and terms.total_price and (conversion := converter.conversion(terms.currency))):
        return ()
    price = conversion.of(to_fine(terms.total_price / terms.gpu_hours))
    after = replace(last, start=last.end, end=FOREVER, price_per_gpu_hour=price, is_prepaid=False)
    return (replace(after, conversion=conversion.note),)
