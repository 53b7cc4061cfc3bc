from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery, Sum, Value
from django.db.models.functions import Coalesce

from core.memo import RowMemo
from core.models import Installation
from core.prepared import prepared
from core.slots import FOREVER, SLOT, Instant, instant, slot_of
from fleet.currencies import Converter
from fleet.dominated_pools import PoolFilter, drop_dominated
from fleet.isolation import identities_at
from fleet.machines import machines_of, with_largest_machines
from fleet.models import (
    Account,
    Backend,
    FleetDefaults,
    GpuType,
    Node,
    Outage,
    Pool,
    Purchase,
    Rack,
    Reservation,
    SharedNodes,
    Site,
    Tenancy,
)
from fleet.models.hardware import pool_name
from fleet.models.quotes import POOL_KEY
from fleet.overruns import with_overrun_offers
from fleet.quote_schedule import by_pool_key, ends_after, offers_of, plannable_quotes
from fleet.snapshot import (
    Downtime,
    Drain,
    Fleet,
    Launcher,
    NodeSnapshot,
    PoolSnapshot,
    RackSnapshot,
    ReservationSnapshot,
    SharingSnapshot,
    SiteSnapshot,
)

_known_nodes, _known_racks = RowMemo[NodeSnapshot](), RowMemo[tuple[Any, ...]]()


def main_gpu_type() -> GpuType | None:
    """The type of which the company owns the most."""
    in_service = GpuType.objects.filter(pools__racks__isnull=False, pools__racks__retired_at=None)
    return in_service.alias(gpus=Sum("pools__racks__num_gpus")).order_by("-gpus", "name").first()


def active_pools() -> QuerySet[Pool]:
    return Pool.objects.filter(retired_at=None).select_related("site", "gpu_type")


def own_pools() -> QuerySet[Pool]:
    return active_pools().filter(purchase=Purchase.OWN)


def nodes_of(pool: Pool) -> QuerySet[Node]:
    return Node.objects.filter(rack__pool=pool, rack__retired_at=None)


def pools_with_sizes() -> QuerySet[Pool]:
    """Return the active pools, annotated with `may_count_twice`."""
    nodes = Node.objects.filter(rack__pool=OuterRef("pk"), rack__retired_at=None)
    is_doubled = Exists(nodes.filter(duplicate_gpus__gt=0)) & Exists(nodes.filter(is_placeholder=False))
    return active_pools().prefetch_related("racks").annotate(may_count_twice=is_doubled)


def active_racks() -> QuerySet[Rack]:
    return Rack.objects.filter(retired_at=None).select_related("pool__site", "pool__gpu_type")


def outages_at(now: datetime) -> QuerySet[Outage]:
    """Return the current outages of whole racks and pools."""
    return Outage.objects.filter(ends_after("ends_at", now), starts_at__lte=now, node=None)


def racks_with_state(now: datetime) -> QuerySet[Rack]:
    """Return the active racks, annotated with `state`: `up`, or the kind of its outage."""
    own_or_whole_pool = Q(rack=OuterRef("pk")) | Q(rack=None, pool=OuterRef("pool"))
    kinds = outages_at(now).filter(own_or_whole_pool).order_by("kind").values("kind")
    return active_racks().annotate(state=Coalesce(Subquery(kinds[:1]), Value("up")))


def own_sites() -> QuerySet[Site]:
    return Site.objects.filter(provider=None)


def provider_sites() -> QuerySet[Site]:
    return Site.objects.exclude(provider=None)


def usable_sites() -> QuerySet[Site]:
    """Return the own sites and the allowed regions."""
    return Site.objects.filter(Q(provider=None) | Q(is_allowed=True, provider__is_allowed=True))


def load_fleet(since: datetime, now: datetime, wanted: PoolFilter, *, all_nodes: bool = True) -> Fleet:
    """The fleet with its outages, reservations and prices from `since` on.

    Retired pools are in it. Rented pools that others dominate are not, unless they are `wanted`.
    Without `all_nodes` it has only the nodes of pools with shared ones. That is enough for sizes only.
    """
    installation, cap = Installation.load(), FleetDefaults.load().max_spot_gpus
    converter = Converter(installation.currency, now.date())
    zones, sites, providers = {}, {}, {}
    at_runpod = set()
    for site in prepared(Site).select_related("provider"):
        copying = site.copy_minutes, site.copy_price_per_gb, site.bandwidth_gbit
        sites[site.pk] = SiteSnapshot(site.pk, site.slug, site.name, not site.provider, *copying, site.region)
        if site.provider and "runpod" in site.provider.name.lower():
            at_runpod.add(site.pk)
        providers[site.pk] = site.provider_id
        zones[site.pk] = ZoneInfo(site.time_zone or installation.time_zone)
    sharing = _sharing()
    racks = _racks(since, Q() if all_nodes else Q(rack__pool__in=list(sharing)))
    quotes = by_pool_key(plannable_quotes(), since)
    reservations = defaultdict(list)
    for held in prepared(Reservation).filter(ends_at__gt=since).order_by("pk"):
        window = instant(held.starts_at), instant(held.ends_at)
        reservations[held.pool_id].append(ReservationSnapshot(held.pk, held.team_id, held.num_gpus, *window))
    types = prepared(GpuType).exclude(speed=None).in_bulk()
    pools = {}
    lacking_rate = defaultdict(list)
    launcher = cache(_launcher)  # Many rented pools share a back end.
    columns = [*POOL_KEY, "pk", "slug", "cluster", "backend", "unavailable_until", "lead_minutes"]
    columns += ["staffed_from", "staffed_until", "staffed_at_weekends", "backend__kind"]
    columns += ["backend__is_enabled"]
    known = prepared(Pool).filter(site__in=list(sites), gpu_type__in=list(types))
    for pool in known.values_list(*columns, named=True):
        site_id, type_id, purchase, product, instance_gpus = key = pool[: len(POOL_KEY)]
        gpu_type = types[type_id]
        stated = (quote.interconnect for quote in quotes.get(key, ()) if quote.interconnect is not None)
        is_runpod = purchase != Purchase.OWN and (site_id in at_runpod or pool.backend__kind == "runpod")
        machine_gpus, spans_from = machines_of(
            product, instance_gpus, next(stated, None), is_runpod=is_runpod
        )
        pools[pool.pk] = PoolSnapshot(
            id=pool.pk,
            slug=pool.slug,
            name=pool_name(sites[site_id].name, gpu_type.name, purchase, product, instance_gpus),
            site=sites[site_id],
            gpu_type=gpu_type.name,
            memory_gb=gpu_type.memory_gb or 0,
            platform=gpu_type.platform,
            speed=gpu_type.speed or 0,
            purchase=purchase,
            racks=tuple(racks.get(pool.pk, ())),
            offers=offers_of(quotes.get(key, ()), converter, zones[site_id], instant(since), instant(now)),
            reservations=tuple(reservations.get(pool.pk, ())),
            lead_minutes=pool.lead_minutes,
            staffed=(pool.staffed_from, pool.staffed_until) if pool.staffed_from is not None else None,
            staffed_at_weekends=pool.staffed_at_weekends,
            is_observed=pool.cluster is not None,
            launcher=launcher(pool.backend, pool.cluster) if pool.backend__is_enabled else None,
            unavailable_until=instant(until) if (until := pool.unavailable_until) and until > now else 0,
            sharing=tuple(sharing.get(pool.pk, ())),
            machine_gpus=machine_gpus,
            spans_from=spans_from,
        )
        currency = quotes[key][0].currency if quotes.get(key) else installation.currency
        if converter.conversion(currency) is None:
            as_quoted = Converter(currency, now.date())
            offers = offers_of(quotes[key], as_quoted, zones[site_id], instant(since), instant(now))
            lacking_rate[currency].append(replace(pools[pool.pk], offers=offers))
    pools |= with_overrun_offers(list(pools.values()), providers, converter)
    uncapped = (pool for pool in pools.values() if cap is None or pool.purchase != Purchase.SPOT)
    pools |= with_largest_machines(uncapped, instant(now))
    kept, dominated_by = drop_dominated(pools.values(), wanted, instant(now), spot_is_capped=cap is not None)
    pools = {pk: pool for pk, pool in pools.items() if pool.is_own or pk in kept}
    if cap is not None:
        pools |= _capped(pools.values(), cap, instant(now))
    return Fleet(sites, pools, dict(lacking_rate), dominated_by)


def owners_at(backend_id: int | None, cluster_id: int | None) -> dict[int, str]:
    """Each team's namespace or account: the one for launching, or else the first that is observed."""
    observed = prepared(Account).filter(cluster=cluster_id or 0).order_by("-name").values_list("team", "name")
    mapped = prepared(Tenancy).filter(backend=backend_id or 0).exclude(name="").values_list("team", "name")
    return dict(observed) | dict(mapped)


def _launcher(backend_id: int, cluster_id: int | None) -> Launcher:
    backend = prepared(Backend).select_related("root").get(pk=backend_id)
    teams = frozenset(identities_at(backend, cluster_id)) if backend.identity_label else None
    has_bucket = not backend.root.location.startswith("/")
    return Launcher(backend.rules.needs_image, teams, backend.identity_label, backend.root_id, has_bucket)


def _capped(pools: Iterable[PoolSnapshot], cap: int, now: Instant) -> dict[int, PoolSnapshot]:
    """Apply the spot cap. It is for a GPU type at a site, and goes to one product.

    That is the cheapest of those that take jobs of any size, or else the cheapest.
    """

    def preference(pool: PoolSnapshot) -> tuple[object, ...]:
        prices = [offer.price_per_gpu_hour for offer in pool.offers if offer.end > now]
        return not prices, not pool.takes_any_size, min(prices, default=0), -pool.machine_gpus

    capped = {}
    taken = set()
    for pool in sorted((pool for pool in pools if pool.purchase == Purchase.SPOT), key=preference):
        limit = 0 if (pool.site.id, pool.gpu_type) in taken else cap
        taken.add((pool.site.id, pool.gpu_type))
        offers = (
            replace(each, max_gpus=limit if each.max_gpus is None else min(limit, each.max_gpus))
            for each in pool.offers
        )
        capped[pool.id] = replace(pool, offers=tuple(offers))
    return capped


def _end(when: datetime | None) -> int:
    return instant(when) if when else FOREVER


def _sharing() -> defaultdict[int, list[SharingSnapshot]]:
    groups = defaultdict(list)
    in_service = prepared(SharedNodes).filter(nodes__isnull=False, nodes__rack__retired_at=None).distinct()
    for group in in_service.select_related("pool__gpu_type"):
        teams = None if group.serves(None) else frozenset(filter(None, [group.team_id]))
        unavailable = tuple(
            (int(node_id), kind, number)
            for node_id, kinds in sorted(group.unavailable.items())
            for kind, number in sorted(kinds.items())
        )
        groups[group.pool_id].append(SharingSnapshot(group.pk, tuple(group.kinds), teams, unavailable))
    return groups


def _racks(since: datetime, which_nodes: Q) -> defaultdict[int, list[RackSnapshot]]:
    outages: defaultdict[Any, list[Downtime]] = defaultdict(list)
    drains = defaultdict(list)
    for outage in prepared(Outage).filter(ends_after("ends_at", since)).select_related("node").order_by("pk"):
        span = instant(outage.starts_at), _end(outage.ends_at)
        if node := outage.node:
            gpus = outage.num_gpus or node.num_gpus
            drain = Drain(node.pk, gpus, *span, gpus == node.num_gpus, outage.is_in_service)
            drains[node.rack_id].append(drain)
        else:
            is_failure = outage.kind == Outage.Kind.FAILURE
            outages[outage.pool_id, outage.rack_id].append(Downtime(*span, is_failure))
    racks, nodes = defaultdict(list), defaultdict(list)
    present = prepared(Node).filter(which_nodes, ends_after("rack__retired_at", since))
    columns = ("pk", "rack", "name", "num_gpus", "shared_nodes")
    for known in _known_nodes.read(present.values_list(*columns), lambda row: NodeSnapshot(*row)):
        nodes[known.rack_id].append(known)
    rows = prepared(Rack).filter(ends_after("retired_at", since)).order_by("pk")
    for pk, pool_id, name, gpus, added, retired in _known_racks.read(
        rows.values_list("pk", "pool", "name", "num_gpus", "added_at", "retired_at"),
        lambda row: (*row[:4], slot_of(instant(row[4])) * SLOT, _end(row[5])),
    ):
        down_times = (*outages[pool_id, None], *outages[pool_id, pk])
        racks[pool_id].append(
            RackSnapshot(pk, name, gpus, added, retired, down_times, tuple(drains[pk]), tuple(nodes[pk]))
        )
    return racks
