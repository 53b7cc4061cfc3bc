from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from typing import Any

from django.db.models import OuterRef, Q, QuerySet, Subquery, Value
from django.db.models.functions import Coalesce

from core.slots import FOREVER, SLOT, instant, round_up, slot_of
from fleet.facts import Downtime, Fleet, PoolFacts, RackFacts, ReservationFacts, SiteFacts
from fleet.models import Outage, Pool, Quote, Rack, Reservation, Site
from fleet.pricing import Offer


def active_pools() -> QuerySet[Pool]:
    return Pool.objects.filter(retired_at=None).select_related("site", "gpu_type")


def active_racks() -> QuerySet[Rack]:
    return Rack.objects.filter(retired_at=None).select_related("pool__site", "pool__gpu_type")


def outages_at(now: datetime) -> QuerySet[Outage]:
    return Outage.objects.filter(_ends_after("ends_at", now), starts_at__lte=now)


def racks_with_state(now: datetime) -> QuerySet[Rack]:
    """Each has `state`: `up`, or the kind of its outage."""
    own_or_whole_pool = Q(rack=OuterRef("pk")) | Q(rack=None, pool=OuterRef("pool"))
    kinds = outages_at(now).filter(own_or_whole_pool).order_by("kind").values("kind")
    return active_racks().annotate(state=Coalesce(Subquery(kinds[:1]), Value("up")))


def quotes_in_force(now: datetime) -> set[int]:
    valid = Quote.objects.filter(_ends_after("valid_until", now), valid_from__lte=now).order_by(
        "valid_from", "pk"
    )
    return set({(quote.site_id, quote.gpu_type_id, quote.purchase): quote.pk for quote in valid}.values())


def load_fleet(since: datetime) -> Fleet:
    """The fleet with all its outages, reservations and prices from `since` on. Retired pools are in it."""
    sites = {
        site.pk: SiteFacts(
            site.pk, site.slug, site.name, site.provider_id is None, site.copy_minutes, site.copy_price_per_gb
        )
        for site in Site.objects.all()
    }
    racks, reservations, quotes = _racks(since), defaultdict(list), defaultdict(list)
    for held in Reservation.objects.filter(ends_at__gt=since).order_by("pk"):
        window = instant(held.starts_at), instant(held.ends_at)
        reservations[held.pool_id].append(ReservationFacts(held.pk, held.team_id, held.num_gpus, *window))
    for quote in Quote.objects.filter(_ends_after("valid_until", since)):
        quotes[quote.site_id, quote.gpu_type_id, quote.purchase].append(quote)
    pools = {
        pool.pk: PoolFacts(
            id=pool.pk,
            slug=pool.slug,
            name=str(pool),
            site=sites[pool.site_id],
            gpu_type=pool.gpu_type.name,
            memory_gb=pool.gpu_type.memory_gb,
            platform=pool.gpu_type.platform,
            speed=pool.gpu_type.speed,
            purchase=pool.purchase,
            racks=tuple(racks[pool.pk]),
            offers=() if pool.retired_at else _offers(quotes[pool.site_id, pool.gpu_type_id, pool.purchase]),
            reservations=tuple(reservations[pool.pk]),
            lead_minutes=pool.lead_minutes,
            staffed=(pool.staffed_from, pool.staffed_until)
            if pool.staffed_from and pool.staffed_until
            else None,
            staffed_at_weekends=pool.staffed_at_weekends,
        )
        for pool in Pool.objects.select_related("site", "gpu_type").filter(site__in=sites)
    }
    return Fleet(sites, pools)


def _ends_after(field: str, when: datetime) -> Q:
    return Q(**{f"{field}__isnull": True}) | Q(**{f"{field}__gt": when})


def _end(when: datetime | None) -> int:
    return instant(when) if when else FOREVER


def _racks(since: datetime) -> defaultdict[int, list[RackFacts]]:
    outages: defaultdict[Any, list[Downtime]] = defaultdict(list)
    for outage in Outage.objects.filter(_ends_after("ends_at", since)).order_by("pk"):
        down = Downtime(instant(outage.starts_at), _end(outage.ends_at), outage.kind == Outage.Kind.FAILURE)
        outages[outage.pool_id, outage.rack_id].append(down)
    racks = defaultdict(list)
    for rack in Rack.objects.filter(_ends_after("retired_at", since)).order_by("pk"):
        down_times = (*outages[rack.pool_id, None], *outages[rack.pool_id, rack.pk])
        added = slot_of(instant(rack.added_at)) * SLOT
        facts = RackFacts(rack.pk, rack.name, rack.num_gpus, added, _end(rack.retired_at), down_times)
        racks[rack.pool_id].append(facts)
    return racks


def _offers(newest_first: list[Quote]) -> tuple[Offer, ...]:
    whole = [
        Offer(
            quote_id=quote.pk,
            start=round_up(instant(quote.valid_from)),
            end=slot_of(_end(quote.valid_until)) * SLOT,
            price_per_gpu_hour=quote.price_per_gpu_hour,
            surcharge=quote.surcharge_percent / 100,
            instance_gpus=quote.instance_gpus,
            max_gpus=quote.max_gpus,
        )
        for quote in newest_first
    ]
    offers: list[Offer] = []
    for start, end in pairwise(sorted({edge for offer in whole for edge in (offer.start, offer.end)})):
        holding = next((offer for offer in whole if offer.start <= start < offer.end), None)
        if holding and offers and offers[-1].quote_id == holding.quote_id:
            offers[-1] = replace(offers[-1], end=end)
        elif holding:
            offers.append(replace(holding, start=start, end=end))
    return tuple(offers)
