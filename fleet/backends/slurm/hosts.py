"""Slurm's nodes, from the rows of sinfo. A host with several types of GPU is a node for each."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from fleet.backends.cluster_state import ObservedNode, Slices, typed_name
from fleet.backends.slurm.states import node_fault
from fleet.backends.slurm.values import gpus_by_type, mig_profile, number_in, replicas_in

Record = Mapping[str, str]
# Shards in use on each GPU, as in `shard:(null):3(3/8,0/8)`.
SHARDS_BY_GPU = re.compile(r"\b(?:shard|mps)\b[^,]*?\((\d+/\d+(?:,\d+/\d+)*)\)")
RESERVED = re.compile(r"^(reserved|maint)|\$", re.IGNORECASE)
NO_PARTITION = "its partitions are down"


@dataclass
class Host:
    """`record` is its row for the default partition, or else the first."""

    record: Record
    # The tiers of those of its partitions that start jobs.
    partitions: dict[str, int] = field(default_factory=dict)
    is_reserved: bool = False  # A reservation of it is listed, which tells more than its state.

    def __post_init__(self) -> None:
        self.name = self.record["NodeList"]
        self.features = frozenset(self.record.get("Features", "").split(","))
        self.gpus = Counter[str]()  # by type, whole GPUs and MIG instances alike
        for gpu_type, number in gpus_by_type(self.record["Gres"]):
            self.gpus[gpu_type] += number
        self.whole = {name: number for name, number in self.gpus.items() if number and not mig_profile(name)}

    @property
    def fault(self) -> tuple[str, bool]:
        state = self.record["StateLong"]
        state = RESERVED.sub("", state) if self.is_reserved else state
        fault, is_down = node_fault(state, self.record["Reason"])
        return fault or ("" if self.partitions else NO_PARTITION), is_down

    @property
    def busy(self) -> int:
        """Its whole GPUs in use."""
        used = gpus_by_type(self.record["GresUsed"]) if self.whole else []
        return sum(number for gpu_type, number in used if not mig_profile(gpu_type))

    def node_name(self, gpu_type: str) -> str:
        is_typed = len(self.whole) > 1 and gpu_type in self.whole
        return typed_name(self.name, gpu_type) if is_typed else self.name

    def whole_nodes(self, ours: Counter[str]) -> list[ObservedNode]:
        """`ours` are the slices that gpuplan's jobs hold on it, by MIG profile, and shards under ""."""
        nodes = [self._node(self.node_name(name), gpus, name) for name, gpus in self.whole.items()]
        offered, used = (replicas_in(self.record[name]) for name in ("Gres", "GresUsed"))
        if nodes and offered:
            outside = max(0, used - ours[""])
            taken = math.ceil(outside * sum(self.whole.values()) / offered)
            if outside and (shards := SHARDS_BY_GPU.search(self.record["GresUsed"])):
                taken = min(outside, sum(not each.startswith("0/") for each in shards[1].split(",")))
            for at, node in enumerate(nodes):
                part = min(taken, node.gpus)
                nodes[at] = replace(node, slices={"": Slices(offered, outside)}, gpus_in_slices=part)
                taken -= part
        return nodes

    def sliced_node(self, ours: Counter[str]) -> ObservedNode | None:
        offered, used = _by_profile(self.gpus.items()), _by_profile(gpus_by_type(self.record["GresUsed"]))
        if not offered:
            return None
        slices = {name: Slices(number, max(0, used[name] - ours[name])) for name, number in offered.items()}
        if len(offered) == 1 and (shards := replicas_in(self.record["Gres"])):  # They share its instances.
            ((name, instances),) = slices.items()
            outside = max(0, replicas_in(self.record["GresUsed"]) - ours[""])
            slices[name] = Slices(shards, outside + instances.outside * shards // instances.offered)
        gpu_type = next(iter(self.gpus)) if len(self.gpus) == 1 else ""
        node = replace(self._node(self.name, offered.total(), gpu_type), slices=slices)
        # gpuplan's jobs ask for an instance by its profile, so they would never get one of these.
        if misnamed := next((name for name in self.gpus if mig_profile(name) not in ("", name)), ""):
            fault = f"jobs ask for {mig_profile(misnamed)}, which its gres.conf calls {misnamed}"
            return node if node.fault else replace(node, fault=fault, is_restricted=True)
        return node

    def in_offered_units(self, held: Counter[str]) -> Mapping[str, int]:
        """A job's slices as `sliced_node` counts them: in shards, where those share its instances."""
        offered, shards = _by_profile(self.gpus.items()), replicas_in(self.record["Gres"])
        if len(offered) != 1 or not shards:
            return held
        ((name, instances),) = offered.items()
        return {name: held[""] + held[name] * shards // instances}

    def _node(self, name: str, gpus: int, gpu_type: str) -> ObservedNode:
        partition, (fault, is_down) = self.record["Partition"].rstrip("*"), self.fault
        return ObservedNode(name, gpus, gpu_type, gpu_type, partition, fault, is_down, fault == NO_PARTITION)


def hosts_from(records: Iterable[Record]) -> dict[str, Host]:
    """By name. A host has a row for each partition; `*` marks the default."""
    hosts: dict[str, Host] = {}
    for record in records:
        name, partition = record["NodeList"], record["Partition"]
        if name not in hosts:
            hosts[name] = Host(record)
        elif partition.endswith("*"):
            hosts[name].record = record
        # A partition that drains still starts the jobs that it has.
        if not record.get("Available", "").lower().startswith(("down", "inact")):
            hosts[name].partitions[partition.rstrip("*")] = number_in(record.get("PriorityTier", ""))
    return hosts


def _by_profile(counts: Iterable[tuple[str, int]]) -> Counter[str]:
    instances = Counter[str]()
    for gpu_type, number in counts:
        if number and (profile := mig_profile(gpu_type)):
            instances[profile] += number
    return instances
