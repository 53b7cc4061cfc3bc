"""Retires observed nodes that were scaled away, or whose GPUs are now listed under other types."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from django.db.models import Q

from core.services import audit
from fleet.backends.cluster_state import BEING_REMOVED, UNKNOWN_TYPE, ObservedNode, host_of, is_untyped
from fleet.models import Cluster, Node, Outage, Pool, Rack
from fleet.services import hardware
from fleet.services.placeholders import retire_placeholders


def superseded_nodes(
    listed: Sequence[ObservedNode],
    sliced: Sequence[ObservedNode],
    nodes: Mapping[str, Node],
    set_aside: Collection[str],
) -> list[Node]:
    """A type that is merely missing has failed, and stays as an outage."""
    names = {each.name for each in (*listed, *sliced)}
    hosts = set(map(host_of, names))
    sizes = {each.name: each.gpus for each in listed}
    # What one of a host's nodes gains, its others have lost.
    gaining = {host_of(name) for name in sizes if name not in nodes or sizes[name] > nodes[name].num_gpus}

    def is_superseded(node: Node) -> bool:
        host = host_of(node.name)
        if node.name in names:
            return host in gaining and sizes.get(node.name, node.num_gpus) < node.num_gpus
        return host in gaining or (host in hosts and is_untyped(node.name))

    real = (node for name, node in nodes.items() if not node.is_placeholder and name not in set_aside)
    return list(filter(is_superseded, real))


def removed_nodes(cluster: Cluster, names: Collection[str], nodes: Mapping[str, Node]) -> list[Node]:
    """Those that were last seen being removed. `names` are the nodes that are listed."""
    leaving = Outage.objects.filter(pool__cluster=cluster, ends_at=None, note__startswith=BEING_REMOVED)
    ids = set(leaving.values_list("node", flat=True))
    return [node for name, node in nodes.items() if node.pk in ids and name not in names]


def retire_nodes(nodes: Collection[Node], now: datetime) -> None:
    by_rack = defaultdict[int, list[Node]](list)
    for node in nodes:
        by_rack[node.rack_id].append(node)
    for rack in Rack.objects.filter(pk__in=by_rack).select_related("pool"):
        retire_placeholders(rack, sum(node.num_gpus for node in by_rack[rack.pk]), by_rack[rack.pk], now=now)
        audit.log(rack.pool, "had nodes retired", by=None)
        audit.announce(rack.pool, by=None, now=now, fields=["gpus", "racks"])


def remove_emptied_pools(cluster: Cluster, nodes: Mapping[str, Node], now: datetime) -> None:
    """Those of a type that is unknown or has no speed go one sync after their last node, and its runs."""
    in_use = {node.rack.pool_id for node in nodes.values()}
    is_provisional = Q(gpu_type__name=UNKNOWN_TYPE) | Q(gpu_type__speed=None)
    for pool in cluster.pools.filter(is_provisional, retired_at=None).exclude(pk__in=in_use):
        pool.cluster = None
        pool.save(update_fields=["cluster"])
        hardware.pool_remove(pool, by=None, now=now)


def restore_unknown_pool(cluster: Cluster) -> Pool | None:
    """A site has one such pool, however often its GPUs lose their types."""
    pool = Pool.objects.filter(site=cluster.site_id, gpu_type__name=UNKNOWN_TYPE).order_by("pk").last()
    if pool:
        pool.retired_at = None
        pool.save(update_fields=["retired_at"])
        audit.log(pool, "restored", by=None)
    return pool
