"""Observed clusters, and keeping the fleet in step with their nodes."""

import math
import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from core.encryption import is_undecryptable
from core.imports.report import Report
from core.models import User
from core.services import audit
from core.services.tokens import digest_of
from core.text import listing
from fleet.backends.cluster_state import UNKNOWN_TYPE, ObservedNode, Slices
from fleet.backends.errors import BackendError
from fleet.backends.kubernetes.objects import dra_product
from fleet.importers.names import GpuNames
from fleet.models import Cluster, GpuType, Node, Outage, Pool, SharedNodes
from fleet.models.clusters import OTHER_KEY
from fleet.models.hardware import MAX_RACK_GPUS
from fleet.selectors import active_racks, own_pools
from fleet.services import hardware
from fleet.services.hardware_update import PoolHardwareUpdate
from fleet.services.node_outages import follow_reservations, follow_states
from fleet.services.node_retirement import (
    remove_emptied_pools,
    removed_nodes,
    restore_unknown_pool,
    retire_nodes,
    superseded_nodes,
)

# As many as fit `Pool.selector`.
MOST_LABELS = 4


@transaction.atomic
def cluster_save(cluster: Cluster, *, by: User | None, now: datetime | None = None) -> Cluster:
    """Save the cluster. An empty token keeps the stored one, unless the address has changed."""
    hardware.refuse_edits(cluster, ["site", "kind"], "Remove the cluster and add another instead.")
    stored = Cluster.objects.filter(pk=cluster.pk or 0).first()
    if stored and stored.token and not cluster.token:
        if stored.address != cluster.address:
            raise ValidationError({"token": "Give the token again for the new address."})
        if is_undecryptable(stored.token):
            raise ValidationError({"token": OTHER_KEY})
        cluster.token = stored.token
    return audit.save(cluster, by=by, now=now)


@transaction.atomic
def cluster_remove(cluster: Cluster, *, by: User | None, now: datetime | None = None) -> None:
    """Remove the cluster. Its pools stay, and are no longer observed."""
    now = now or timezone.now()
    hardware.end_node_outages(Outage.objects.filter(pool__cluster=cluster), now)
    follow_reservations(cluster, {}, [], now)
    SharedNodes.objects.filter(pool__cluster=cluster).update(unavailable={})
    audit.delete(cluster, by=by, now=now)


@transaction.atomic
def report_token_create(cluster: Cluster, *, by: User | None) -> str:
    """Create a token that can only post this cluster's state. It replaces the earlier one."""
    secret = f"gpc_{secrets.token_urlsafe(32)}"
    Cluster.objects.filter(pk=cluster.pk).update(report_digest=digest_of(secret))
    audit.log(cluster, "got a new token", by=by)
    return secret


def follow_nodes(
    cluster: Cluster, listed: Sequence[ObservedNode], now: datetime, sliced: Sequence[ObservedNode] = ()
) -> tuple[dict[str, Node], list[str]]:
    """Adds new nodes, and opens and ends outages. Returns the observed nodes by name, and warnings."""
    nodes = _nodes_at(cluster)
    groups = list(SharedNodes.objects.filter(pool__site=cluster.site_id).prefetch_related("nodes"))
    group_of = {node.pk: group for group in groups for node in group.nodes.all()}
    uses_dra = {name: group_of[node.pk].uses_dra for name, node in nodes.items() if node.pk in group_of}
    set_aside, warnings = _shared_nodes(cluster, listed, sliced, nodes, uses_dra)
    # An autoscaler may take away every GPU node, and the API server's list is never cut short.
    may_be_empty = cluster.kind == Cluster.Kind.KUBERNETES and cluster.first_synced_at
    if not (listed or sliced or may_be_empty):
        raise BackendError("It lists no node with GPUs, so the answer is not trusted.")
    if not (listed or sliced):
        warnings.append("It lists no node with GPUs now.")
    if odd := next((node for node in listed if node.gpus > MAX_RACK_GPUS or len(node.name) > 150), None):
        raise BackendError(f"The node {odd.name[:60]} has too many GPUs, or too long a name.")
    # On a node that is set aside, outside jobs take from its slices and not from its GPUs.
    seen = {node.name: replace(node, gpus_in_slices=0) if node.name in uses_dra else node for node in listed}
    if real := [node.pk for name, node in nodes.items() if node.is_placeholder and name in seen]:
        Node.objects.filter(pk__in=real).update(is_placeholder=False, duplicate_gpus=0)
    remove_emptied_pools(cluster, nodes, now)
    retired = set(superseded_nodes(listed, sliced, nodes, uses_dra))
    # The last nodes stay until others come, since jobs are followed only while there is a node.
    if seen and nodes.keys() - seen.keys():
        retired.update(removed_nodes(cluster, {*seen, *(node.name for node in sliced)}, nodes))
    if retired:
        retire_nodes(retired, now)
        nodes = _nodes_at(cluster)
    growing = [each for each in listed if each.name not in nodes or each.gpus > nodes[each.name].num_gpus]
    if growing:
        warnings += _add_nodes(cluster, growing, nodes, {*seen, *set_aside}, now)
        nodes = _nodes_at(cluster)
    for pool, members in _nodes_by_pool(seen, nodes).items():
        selectors = _selectors(cluster, members)
        if pool.cluster_id is None or pool.selector != ",".join(selectors)[:300]:
            pool.cluster = cluster
            pool.selector = ",".join(selectors)[:300]
            pool.partition = pool.partition or members[0].partition[:100]
            pool.save()
        if pool.backend and pool.backend.is_enabled and selectors[0]:
            fault = f"launches ask for {pool.selector}, which it does not offer"
            seen |= {
                node.name: replace(node, fault=fault, is_restricted=True)
                for node in members
                if node.selector not in selectors and not node.fault
            }
        if pool.gpu_type.speed is None:
            warnings.append(
                f"{pool} is not followed until its GPU type has a speed, so no job is charged for its GPUs."
            )
    mixed = [node for node in listed if node.is_mixed]
    # Its label may name any of its types, so a launch on any pool could reach it.
    if mixed and cluster.pools.filter(backend__is_enabled=True).exists():
        for node in mixed:
            fault = f"{node.fault[:100]}, and {Outage.MIXED}" if node.fault else Outage.MIXED
            seen[node.name] = replace(
                seen[node.name], fault=fault, is_restricted=node.is_restricted or not node.fault
            )
    for pool in {nodes[name].rack.pool for name in set_aside} - set(cluster.pools.all() if set_aside else ()):
        pool.cluster = cluster
        pool.save(update_fields=["cluster"])
    observed = set(cluster.pools.exclude(gpu_type__speed=None).values_list("pk", flat=True))
    nodes = {name: node for name, node in nodes.items() if node.rack.pool_id in observed}
    follow_states(nodes, seen | set_aside, now)
    for group in groups:
        _sync_slices(group, seen | set_aside, now)
    return nodes, warnings


def _nodes_by_pool(seen: dict[str, ObservedNode], nodes: dict[str, Node]) -> dict[Pool, list[ObservedNode]]:
    """First come the nodes whose selector reaches the most of the pool's GPUs."""
    pairs = [(nodes[name].rack.pool, node) for name, node in seen.items() if name in nodes]
    reached = Counter[tuple[Pool, str]]()
    for pool, node in pairs:
        reached[pool, node.selector] += node.gpus
    by_pool = defaultdict(list)
    for pool, node in sorted(pairs, key=lambda pair: -reached[pair[0], pair[1].selector]):
        by_pool[pool].append(node)
    return by_pool


def _selectors(cluster: Cluster, members: Sequence[ObservedNode]) -> list[str]:
    """Those that one job can ask for: any of Kubernetes' labels, but one GRES type or DRA product."""
    plain = [node for node in members if not node.is_mixed] or members
    found = list(dict.fromkeys(node.selector for node in plain))
    if cluster.kind == Cluster.Kind.SLURM or not found[0] or dra_product(found[0]):
        return found[:1]
    return [each for each in found if each and not dra_product(each)][:MOST_LABELS]


def _shared_nodes(
    cluster: Cluster,
    whole: Sequence[ObservedNode],
    sliced: Sequence[ObservedNode],
    nodes: dict[str, Node],
    uses_dra: dict[str, bool],
) -> tuple[dict[str, ObservedNode], list[str]]:
    """The sliced nodes that a group has, with their physical GPUs, and warnings."""
    kept = {}
    for node in sliced:
        if node.name in uses_dra:
            fault = "" if node.gpus or uses_dra[node.name] else "it offers no slices"
            kept[node.name] = replace(node, gpus=nodes[node.name].num_gpus, fault=node.fault or fault)
    warnings = []
    if unknown := [node.name for node in sliced if node.name not in kept]:
        warnings.append(
            f"Left out, since they offer slices and are not set aside for sharing: {listing(unknown[:10])}."
        )
    # Slurm lists whole GPUs beside their shards.
    is_kubernetes = cluster.kind == Cluster.Kind.KUBERNETES
    if is_kubernetes and (unready := [node.name for node in whole if node.name in uses_dra]):
        warnings.append(f"Set aside for sharing, and still offering whole GPUs: {listing(unready[:10])}.")
    return kept, warnings


def _sync_slices(group: SharedNodes, seen: dict[str, ObservedNode], now: datetime) -> None:
    unavailable = defaultdict[str, dict[str, int]](dict)
    kinds = group.kinds
    for node in group.nodes.all():
        listed = seen[node.name].slices if node.name in seen else {}
        for kind in kinds if listed else ():
            if number := _unavailable(listed.get(kind.profile, Slices(0)), node.num_gpus * kind.per_gpu):
                unavailable[str(node.pk)][kind.name] = number
    if unavailable != group.unavailable:
        group.unavailable = dict(unavailable)
        group.save(update_fields=["unavailable"])
        audit.announce(group, by=None, now=now, fields=["unavailable"])


def _unavailable(slices: Slices, planned: int) -> int:
    """How many of a node's planned slices are not to be had. The scheduler may count in smaller units."""
    if slices.offered > planned:
        return min(planned, math.ceil(slices.outside * planned / slices.offered))
    return min(planned, planned - slices.offered + slices.outside)


def _nodes_at(cluster: Cluster) -> dict[str, Node]:
    nodes = Node.objects.filter(rack__in=active_racks().filter(pool__site=cluster.site_id))
    return {node.name: node for node in nodes.select_related("rack__pool__gpu_type", "rack__pool__backend")}


def _add_nodes(
    cluster: Cluster, growing: Sequence[ObservedNode], nodes: dict[str, Node], listed: set[str], now: datetime
) -> list[str]:
    names = GpuNames(Report(""))
    pools = {pool.gpu_type.name: pool for pool in own_pools().filter(site=cluster.site_id)}
    only_type = next(iter(pools)) if len(pools) == 1 else ""
    fallback = cluster.gpu_type.name if cluster.gpu_type else only_type
    by_type = defaultdict[str, list[ObservedNode]](list)
    untyped = []
    for node in growing:
        if node.name in nodes:
            by_type[nodes[node.name].rack.pool.gpu_type.name].append(node)
        elif name := names.gpu_type(node.gpu_type[:100], node.memory_gb).name if node.gpu_type else fallback:
            by_type[name].append(node)
        else:
            untyped.append(node.name)
    names.save()
    if UNKNOWN_TYPE in by_type.keys() - pools.keys() and (restored := restore_unknown_pool(cluster)):
        pools[UNKNOWN_TYPE] = restored
    for name, alike in by_type.items():
        pool = pools.get(name) or hardware.pool_save(
            Pool(site=cluster.site, gpu_type=GpuType.objects.get(name=name)), by=None, now=now
        )
        rows = [(node.name, "", node.gpus) for node in alike]
        PoolHardwareUpdate(pool, racks={}, nodes=rows, listed=listed, now=now).save(by=None)
    warning = f"Left out until the cluster has a GPU type for them: {listing(untyped[:10])}."
    return [warning] if untyped else []
