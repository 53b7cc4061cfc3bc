"""An ended attempt of a Slurm job, and the pools in which it ran."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cache, cached_property

from core.imports.report import Report
from core.slots import Instant
from fleet.backends.cluster_state import host_of
from fleet.backends.slurm.values import gpus_by_type, gpus_in, hosts_in, mig_profile, replicas_in, spread
from fleet.importers.names import GpuNames
from fleet.models import Cluster, Node, Pool, Purchase
from planner.clusters.outside_slices import SHARED, SliceSizes
from planner.models import QueueState
from planner.scheduling.snapshot import RackShares


class Unplaced(Exception):
    """An attempt's pool cannot be told. The message says why."""


@dataclass(frozen=True, slots=True)
class Place:
    """The GPUs that an attempt held in one pool. Its nodes and racks may be unknown."""

    pool_id: int
    pool_name: str
    gpu_type_id: int
    speed: float
    gpus: int
    nodes: RackShares
    racks: RackShares
    slice: str = ""  # If so, `gpus` counts its slices, and each is that share of a GPU.
    gpu_share: float = 1.0


@dataclass(frozen=True, slots=True)
class Attempt:
    row: int
    key: str
    submitted: Instant
    start: Instant
    end: Instant
    raw_id: str
    name: str
    user: str
    account: str
    project: str
    state: str
    limit_seconds: int | None
    claim: int | None
    places: tuple[Place, ...]  # whole GPUs by pool id, then slices
    is_local_time: bool

    @property
    def gpus(self) -> int:
        return sum(place.gpus for place in self.places)

    @property
    def gpu_seconds(self) -> float:
        return sum(place.gpus * place.gpu_share for place in self.places) * (self.end - self.start)


class Placer:
    """Finds an attempt's pools at a cluster's site: by its nodes, else its GPU type, else its partition."""

    def __init__(self, cluster: Cluster) -> None:
        pools = Pool.objects.filter(site=cluster.site_id, purchase=Purchase.OWN)
        self.cluster = cluster
        self.pools = pools.select_related("site", "gpu_type").in_bulk()
        nodes = Node.objects.filter(rack__pool__in=pools, is_placeholder=False).select_related("rack")
        # Of a name that was used twice, the node that is in service.
        by_name = {node.name: node for node in sorted(nodes, key=lambda node: not node.rack.retired_at)}
        self.hosts = defaultdict[str, list[Node]](list)
        for name, node in by_name.items():
            self.hosts[host_of(name)].append(node)
        self.named_hosts: set[str] = set()
        self.names = GpuNames(Report(""))
        self.places = cache(self._places)
        self._of_type = cache(self._pools_of_type)

    def _places(self, node_list: str, resources: str, partition: str) -> tuple[Place, ...]:
        """Raises Unplaced."""
        gpus = gpus_in(resources)[0]
        typed = {name: number for name, number in gpus_by_type(resources) if name}
        hosts = hosts_in(node_list) if node_list not in ("", "None assigned") else []
        self.named_hosts.update(hosts)
        nodes = [node for host in hosts for node in self.hosts.get(host, ())]
        if not gpus:
            return (self._on_shards(nodes, replicas_in(resources)),)
        instances = {name: typed.pop(name) for name in list(typed) if mig_profile(name)}
        if not (whole := gpus - sum(instances.values())):
            return (self._on_instances(nodes, instances),)
        if not instances:
            return self._on_whole_gpus(nodes, typed, whole, partition)
        profiles = set(map(mig_profile, instances))
        sliced = [
            node for node in nodes if any((node.pk, profile) in self._sizes.mig_kinds for profile in profiles)
        ]
        others = [node for node in nodes if node not in sliced]
        places = self._on_whole_gpus(others or nodes, typed, whole, partition)
        # Instances of nodes that are left out are no part of any pool.
        return (*places, self._on_instances(sliced, instances)) if sliced else places

    def _on_whole_gpus(
        self, nodes: list[Node], typed: dict[str, int], gpus: int, partition: str
    ) -> tuple[Place, ...]:
        places = []
        for name, number in typed.items() if sum(typed.values()) == gpus else [("", gpus)]:
            pools = {node.rack.pool_id for node in nodes}
            if len(pools) > 1 and (narrowed := pools & self._of_type(name)):
                pools = narrowed
            known = [node for node in nodes if node.rack.pool_id in pools]
            places += (
                self._on_nodes(known, number) if known else [self._place(self._pool(name, partition), number)]
            )
        merged = defaultdict[int, list[Place]](list)
        for place in places:
            merged[place.pool_id].append(place)
        return tuple(
            alike[0] if len(alike) == 1 else self._place(pk, sum(place.gpus for place in alike))
            for pk, alike in sorted(merged.items())
        )

    def _on_nodes(self, nodes: list[Node], gpus: int) -> list[Place]:
        """sacct does not say how many GPUs it had on each node."""
        shares = spread(gpus, {node.name: node.num_gpus for node in nodes})
        by_pool = defaultdict[int, dict[Node, int]](dict)
        for node in nodes:
            if shares[node.name]:
                by_pool[node.rack.pool_id][node] = shares[node.name]
        if sum(shares.values()) < gpus:  # Some of its nodes have gone or shrunk since.
            return [self._place(nodes[0].rack.pool_id, gpus)]
        return [self._place(pk, sum(held.values()), held) for pk, held in by_pool.items()]

    def _on_instances(self, nodes: list[Node], instances: dict[str, int]) -> Place:
        """Only the layout of a node that is set aside tells which part of a GPU an instance is."""
        profiles, gpus = {mig_profile(name) for name in instances}, sum(instances.values())
        is_known = all((node.pk, profile) in self._sizes.mig_kinds for node in nodes for profile in profiles)
        if not (is_known and len({node.rack.pool_id for node in nodes}) == 1):
            raise Unplaced("Its nodes are not set aside with its MIG profile, in one pool.")
        kinds = {name: self._sizes.mig_kinds[nodes[0].pk, mig_profile(name)] for name in instances}
        total = sum(instances[name] * kind.gpu_fraction * kind.replicas for name, kind in kinds.items())
        shares = spread(gpus, {node.name: gpus for node in nodes})
        held = {node: shares[node.name] for node in nodes if shares[node.name]}
        name = profiles.pop() if len(profiles) == 1 else SHARED
        return replace(self._place(nodes[0].rack.pool_id, gpus, held), slice=name, gpu_share=total / gpus)

    def _on_shards(self, nodes: list[Node], shards: int) -> Place:
        """sacct does not say how many shards or parts of MPS a GPU had, so they are those of today."""
        hosts = {host_of(node.name): node for node in reversed(nodes)}
        shares = spread(shards, dict.fromkeys(hosts, shards))
        slices = {hosts[host].name: {"": number} for host, number in shares.items()}
        is_known = all((name, "") in self._sizes.offered for name in slices)
        if not (is_known and len({node.rack.pool_id for node in hosts.values()}) == 1):
            raise Unplaced("Its nodes do not offer shards or MPS now, in one pool.")
        size = self._sizes.of(slices)
        held = {self._sizes.nodes[name]: number for name, number in size.held.items()}
        place = self._place(next(iter(held)).rack.pool_id, size.held.total(), held)
        return replace(place, slice=size.name, gpu_share=size.gpu_share)

    @cached_property
    def _sizes(self) -> SliceSizes:
        state = QueueState.objects.filter(cluster=self.cluster).first()
        listed = state.queue.nodes if state else ()
        offered = {(node.name, node.slices[0]): node.slices[1] for node in listed if node.slices}
        return SliceSizes({node.name: node for nodes in self.hosts.values() for node in nodes}, offered)

    def _pools_of_type(self, name: str) -> set[int]:
        if not name:
            return set()
        selected = {pk for pk, pool in self.pools.items() if pool.selector.lower() == name.lower()}
        gpu_type = self.names.gpu_type(name[:100])
        return selected or {pk for pk, pool in self.pools.items() if pool.gpu_type_id == gpu_type.pk}

    def _pool(self, gpu_type: str, partition: str) -> int:
        pools = self._of_type(gpu_type) if gpu_type else set(self.pools)
        if not pools:
            raise Unplaced(f"The cluster's site has no pool of {gpu_type[:60] or 'GPUs'}.")
        pools = {pk for pk in pools if self.pools[pk].partition == partition != ""} or pools
        pools = {pk for pk in pools if not self.pools[pk].retired_at} or pools
        if len(pools) > 1:
            raise Unplaced("Neither its nodes, its GPU type nor its partition tell its pool.")
        return min(pools)

    def _place(self, pool_id: int, gpus: int, held: dict[Node, int] | None = None) -> Place:
        pool, racks = self.pools[pool_id], Counter[int]()
        if pool.gpu_type.speed is None:
            raise Unplaced(f"{pool} is not followed until its GPU type has a speed.")
        for node, number in (held or {}).items():
            racks[node.rack_id] += number
        nodes = tuple(sorted((node.pk, number) for node, number in (held or {}).items()))
        shares = nodes, tuple(sorted(racks.items()))
        return Place(pool_id, str(pool), pool.gpu_type_id, pool.gpu_type.speed, gpus, *shares)
