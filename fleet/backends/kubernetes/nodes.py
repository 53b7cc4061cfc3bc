"""A cluster's GPU nodes, and what each pod holds of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fleet.backends.cluster_state import BEING_REMOVED, UNKNOWN_TYPE, ObservedNode, Slices, typed_name
from fleet.backends.kubernetes.cards import cards_of, may_be_time_sliced, slices_by_profile
from fleet.backends.kubernetes.constraints import blocking_taints, is_state
from fleet.backends.kubernetes.devices import Device, Devices
from fleet.backends.kubernetes.gpu_types import annotated_types, how_to_name
from fleet.backends.kubernetes.objects import (
    AMD,
    DRIVERS,
    JOB_LABEL,
    NVIDIA,
    Object,
    allocatable,
    condition,
    dig,
    dra_selector,
    gpus_in,
    holds_gpus,
    is_deleted,
    labels_of,
    number,
    pod_resources,
)
from fleet.sharing.names import GROUP_LABEL

AUTOSCALER_TAINTS = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted", "karpenter.sh/disruption")


@dataclass(frozen=True)
class GpuNode:
    """One type's GPUs in a node. Pods ask for them by one of `names`: resources, and DRA's drivers."""

    observed: ObservedNode
    node: Object
    maker: str  # as the name of its resource
    names: frozenset[str]
    is_sliced: bool = False
    cards: int = 0  # under a device plugin, healthy or not


def is_our_slice(pod: Object) -> bool:
    """Whether a pod, or its template, asks for a slice as gpuplan's manifests do."""
    return JOB_LABEL in labels_of(pod) and GROUP_LABEL in (dig(pod, "spec", "nodeSelector") or {})


class Nodes:
    def __init__(self, nodes: Iterable[Object], pods: Sequence[Object], devices: Devices) -> None:
        self.devices = devices
        # Several pods can share a claim. Its devices count for the oldest.
        self._holders: dict[tuple[str, ...], Object] = {}
        outside = defaultdict[str, Counter[str]](Counter)
        in_slices = defaultdict[str, set[str]](set)
        holding = sorted(filter(holds_gpus, pods), key=_age)
        for pod in holding:
            host = pod["spec"]["nodeName"]
            slices = slices_by_profile(pod_resources(pod["spec"]))
            for key, device in devices.allocated(pod["metadata"]["namespace"], pod).items():
                if self._holders.setdefault(key, pod) is pod and not device.is_whole:
                    slices[device.profile] += 1
                    in_slices[host].add(device.uuid)
            if not is_our_slice(pod):
                outside[host] += slices
        self.by_host = {
            (host := node["metadata"]["name"]): _gpu_nodes(node, devices, outside[host], in_slices[host])
            for node in nodes
        }
        self.all = [each for alike in self.by_host.values() for each in alike if _is_offered(each)]
        self._mixed = {
            host: mixed
            for host, alike in self.by_host.items()
            if (mixed := [each for each in alike if each.observed.is_mixed])
        }
        free = self._sizes()
        # The oldest choose first, so that a new pod moves no other.
        self._shares = {id(pod): self._share(pod, free) for pod in holding}

    def warnings(self) -> Iterator[tuple[str, str]]:
        """The hosts whose types someone has to name, each with its warning."""
        for host, mixed in self._mixed.items():
            if unknown := sum(each.cards for each in mixed if each.observed.gpu_type == UNKNOWN_TYPE):
                part = f"{unknown} of its {sum(each.cards for each in mixed)} count as {UNKNOWN_TYPE}"
                yield host, f"{host} has several types of GPU, and {part}. {how_to_name(host)}"
        for each in self.all:
            if each.is_sliced and may_be_time_sliced(each.node) and not annotated_types(each.node):
                host = each.node["metadata"]["name"]
                cause = (
                    f"{host} offers {each.observed.gpus} GPUs and its labels count {each.cards}, so it is "
                    "taken as time-sliced. It may instead have whole GPUs of several types."
                )
                yield host, f"{cause} {how_to_name(host)}"

    def held_by(self, pod: Object) -> Counter[str]:
        """The GPUs that a bound pod has or had, by node. One of gpuplan's slices counts as one."""
        host, namespace = pod["spec"].get("nodeName", ""), pod["metadata"]["namespace"]
        if is_our_slice(pod):
            return Counter({host: 1})
        resources = pod_resources(pod["spec"])
        held = Counter[str]()
        held[self._name(host, AMD)] += resources[AMD]
        if host in self._mixed:
            held.update(self._shares.get(id(pod)) or self._share(pod, self._sizes()))
        else:
            held[self._name(host, NVIDIA)] += gpus_in(resources) - resources[AMD]
        allocated = self.devices.allocated(namespace, pod)
        for key, device in allocated.items():
            if device.is_whole and self._holders.get(key, pod) is pod:
                held[self._name(host, DRIVERS[device.driver], device.product)] += 1
        for wanted in () if allocated else self.devices.wanted(namespace, pod):  # A claim goes with its pod.
            held[self._name(host, DRIVERS[wanted.driver], wanted.product)] += wanted.gpus
        return +held

    def outside_slices(self, pod: Object) -> Counter[str]:
        """The slices that a bound pod has or had, by profile, unless it is gpuplan's."""
        if is_our_slice(pod):
            return Counter()
        slices = slices_by_profile(pod_resources(pod["spec"]))
        for key, device in self.devices.allocated(pod["metadata"]["namespace"], pod).items():
            if not device.is_whole and self._holders.get(key, pod) is pod:
                slices[device.profile] += 1
        return slices

    def _sizes(self) -> Counter[str]:
        mixed = (each for alike in self._mixed.values() for each in alike)
        # A pod keeps a GPU that has become unhealthy.
        return Counter({each.observed.name: max(each.cards, each.observed.gpus) for each in mixed})

    def _share(self, pod: Object, free: Counter[str]) -> Counter[str]:
        """Takes its GPUs from a host's types, from one if it can. Kubernetes does not tell which it has."""
        share = Counter[str]()
        if mixed := self._mixed.get(pod["spec"]["nodeName"]):
            resources = pod_resources(pod["spec"])
            gpus = gpus_in(resources) - resources[AMD]
            names = sorted((each.observed.name for each in mixed), key=lambda name: free[name] < gpus)
            for name in names:
                left = gpus - share.total()
                share[name] = left if name == names[-1] else min(left, max(0, free[name]))
            free.subtract(share)
        return share

    def _name(self, host: str, maker: str, product: str = "") -> str:
        alike = [each.observed for each in self.by_host.get(host, ()) if each.maker == maker]
        return next((each.name for each in sorted(alike, key=lambda each: each.gpu_type != product)), host)


def _age(pod: Object) -> tuple[str, str]:
    scheduled = condition(pod, "PodScheduled") or {}
    metadata = pod["metadata"]
    return scheduled.get("lastTransitionTime") or metadata["creationTimestamp"], metadata["name"]


def _is_offered(gpus: GpuNode) -> bool:
    return bool(gpus.observed.gpus or not gpus.names)


def _gpu_nodes(node: Object, devices: Devices, outside: Counter[str], in_slices: set[str]) -> list[GpuNode]:
    host = node["metadata"]["name"]
    listed = devices.by_host.get(host, [])
    offered = slices_by_profile(allocatable(node))
    offered.update(each.profile for each in listed if not (each.is_whole or each.is_tainted))
    slices = {profile: Slices(size, outside[profile]) for profile, size in offered.items()}
    found = list(_offers(node, devices, in_slices))
    if len(found) > 1 or any(each.observed.is_mixed for each in found):
        names = [typed_name(host, each.observed.gpu_type or each.maker.partition(".")[0]) for each in found]
        found = [
            replace(each, observed=replace(each.observed, name=name))
            for each, name in zip(found, names, strict=True)
        ]
    # With DRA that cannot be listed, only its label tells that a node is for slices.
    if not any(map(_is_offered, found)) and (slices or GROUP_LABEL in labels_of(node)):
        cards = cards_of(node, allocatable(node))[0]
        fault = "it offers no slices" if devices.are_listed and not slices else ""
        observed = ObservedNode(host, offered.total(), cards.product, cards.selector, fault=fault)
        found = [GpuNode(observed, node, cards.resource, frozenset(), is_sliced=True)]
    return [replace(each, observed=replace(_with_fault(each), slices=slices)) for each in found]


def _offers(node: Object, devices: Devices, in_slices: set[str]) -> Iterator[GpuNode]:
    host = node["metadata"]["name"]
    whole = [each for each in devices.by_host.get(host, ()) if each.is_whole]
    products = [each.product for each in whole if DRIVERS[each.driver] == NVIDIA and each.product]
    listed = cards_of(node, allocatable(node), products)
    offering = {cards.resource for cards in listed if cards.offered}
    # Those of which none is on offer now stay, since the names of the host's nodes depend on them.
    only_dra = {DRIVERS[each.driver] for each in whole} - offering
    capacity = dig(node, "status", "capacity") or {}
    installed = offering | {name for name in (NVIDIA, AMD) if number(capacity.get(name))}
    plugins = [cards for cards in listed if cards.resource in installed - only_dra]
    for cards in plugins:
        # A driver beside the device plugin offers the same GPUs.
        names = {cards.resource, *(each.driver for each in whole if DRIVERS[each.driver] == cards.resource)}
        gpus = cards.offered if cards.offers_slices else cards.whole
        # gpuplan's jobs ask for a slice by a name of its own, so they would never get one of these.
        fault = f"it offers its slices as {cards.resource}" if cards.offers_slices else ""
        observed = ObservedNode(
            host,
            gpus,
            cards.product,
            cards.selector,
            fault=fault,
            is_restricted=bool(fault),
            memory_gb=cards.memory_gb,
            is_mixed=cards.is_mixed,
        )
        yield GpuNode(observed, node, cards.resource, frozenset(names), cards.offers_slices, cards.count)
    by_type = defaultdict[tuple[str, str], list[Device]](list)
    for device in whole:
        if DRIVERS[device.driver] in only_dra:
            by_type[device.driver, device.product].append(device)
    for (driver, product), alike in by_type.items():
        usable = [each for each in alike if not each.is_tainted]
        observed = ObservedNode(
            name=host,
            gpus=len(usable),
            gpu_type=product,
            selector=dra_selector(driver, product),
            memory_gb=alike[0].memory_gb,
            # A driver can offer a GPU both whole and as the instances that it could be cut into.
            gpus_in_slices=sum(bool(each.uuid) and each.uuid in in_slices for each in usable),
        )
        yield GpuNode(observed, node, DRIVERS[driver], frozenset({driver, *devices.resources[driver]}))


def _with_fault(gpus: GpuNode) -> ObservedNode:
    node, observed = gpus.node, gpus.observed
    taint_keys = {each["key"] for each in dig(node, "spec", "taints") or ()}
    if is_deleted(node) or not taint_keys.isdisjoint(AUTOSCALER_TAINTS):
        return replace(observed, fault=BEING_REMOVED, is_restricted=False)
    if not condition(node, "Ready"):
        return replace(observed, fault="not ready", is_down=True, is_restricted=False)
    if dig(node, "spec", "unschedulable"):
        return replace(observed, fault="cordoned", is_restricted=False)
    # gpuplan's manifests tolerate the taint that is named after the GPU's resource, and no other.
    if taints := blocking_taints(node, [{"key": gpus.maker, "operator": "Exists"}]):
        texts = (
            f"{each['key']}={each.get('value', '')}".rstrip("=") + f":{each['effect']}" for each in taints
        )
        return replace(
            observed, fault=f"tainted {', '.join(texts)}", is_restricted=not any(map(is_state, taints))
        )
    return observed
