"""What a node's labels and resources say about its physical GPUs, for the observer and the importer."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fleet.backends.cluster_state import UNKNOWN_TYPE
from fleet.backends.kubernetes.gpu_types import annotated_types, hami_types, types_in
from fleet.backends.kubernetes.objects import (
    AMD,
    GPU_RESOURCES,
    NVIDIA,
    PRODUCT_LABELS,
    Object,
    allocatable,
    dig,
    labels_of,
    number,
)
from fleet.sharing import mig

COUNT_LABELS = (
    *("nvidia.com/gpu.count", "gpu.nvidia.com/count", "aliyun.accelerator/nvidia_count"),
    *("karpenter.k8s.aws/instance-gpu-count", "eks.amazonaws.com/instance-gpu-count"),
)
# Each with its units in a GB.
MEMORY_LABELS = {
    "nvidia.com/gpu.memory": 1024,
    "gpu.nvidia.com/vram": 1,
    "amd.com/gpu.vram": 1,
    "karpenter.k8s.aws/instance-gpu-memory": 1024,
    "eks.amazonaws.com/instance-gpu-memory": 1024,
}
GKE_STRATEGY = "cloud.google.com/gke-gpu-sharing-strategy"
GKE_CLIENTS = "cloud.google.com/gke-max-shared-clients-per-gpu"
GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
AMD_PARTITION = "amd.com/compute-memory-partition"
REPLICAS = "nvidia.com/gpu.replicas"
SHARING_STRATEGY = "nvidia.com/gpu.sharing-strategy"
MOST_CARDS = 16  # in a node with several types. More are replicas that its labels do not show yet.
# CPX makes a partition of each compute die.
AMD_MODES = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
AMD_DIES = {"mi300a": 6, "mi308x": 4}
AMD_COMPUTE_UNITS = {"mi300a": 228, "mi300x": 304, "mi325x": 304, "mi350x": 256, "mi355x": 256}
MIG_RESOURCE = re.compile(r"nvidia\.com/mig-(.+?)(?:\.shared)?")
AMD_RESOURCE = re.compile(r"amd\.com/([sdtqc]px)_nps[0-9]")
MIG_PROFILE = re.compile(r"([1-9])g\.[0-9]{1,4}gb")
MAKERS = ("nvidia", "amd", "gpu", "true")  # Such a value names no product.


@dataclass(frozen=True)
class Cards:
    """One type's GPUs in a node. `offered` is what it offers under `resource`, the name for whole GPUs."""

    resource: str
    product: str
    selector: str
    count: int
    memory_gb: int | None
    offered: int
    offers_slices: bool  # What it offers under that name are parts of GPUs.
    is_mixed: bool = False  # The node offers other types under that name too.

    @property
    def maker(self) -> str:
        return self.resource.partition(".")[0]

    @property
    def whole(self) -> int:
        return 0 if self.offers_slices else min(self.offered, self.count)


def cards_of(node: Object, resources: Object, devices: Sequence[str] = ()) -> list[Cards]:
    """A node without GPUs has one entry with none.

    `resources` are its capacity, or what is allocatable. `devices` are the NVIDIA products that DRA lists.
    """
    capacity = dig(node, "status", "capacity") or resources
    labels = {name: str(value) for name, value in labels_of(node).items() if value is not None}
    offered = Counter[str]()
    for name in GPU_RESOURCES:
        maker = AMD if name == AMD else NVIDIA
        offered[maker] = max(offered[maker], number(resources.get(name)))
    # A maker whose GPUs are all unhealthy is still there, so that the other's node keeps its name.
    has_nvidia = bool(offered[NVIDIA] or number(capacity.get(NVIDIA)))
    has_whole_amd = bool(offered[AMD] or number(capacity.get(AMD)))
    has_both = has_nvidia and has_whole_amd
    has_amd = any(number(size) for name, size in resources.items() if AMD_RESOURCE.fullmatch(str(name)))
    has_amd |= has_whole_amd
    found = []
    if has_nvidia or not has_amd:
        own = {name: value for name, value in labels.items() if not (has_nvidia and "amd.com/" in name)}
        listed = len(hami_types(node)) or _unlabelled_cards(node, capacity)
        cards = _nvidia(own, resources, offered[NVIDIA], listed)
        found += list(_by_type(cards, node, capacity, devices)) or [cards]
    if has_amd:
        own = {name: value for name, value in labels.items() if "amd.com/" in name or not has_both}
        found.append(_amd(own, resources, offered[AMD]))
    return found


def slices_by_profile(resources: Object) -> Counter[str]:
    """The slices that have a resource name of their own: by MIG profile, or under "" for the others."""
    slices = Counter[str]()
    for name, size in resources.items():
        if profile := MIG_RESOURCE.fullmatch(str(name)):
            slices[profile[1]] += number(size)
        elif name == f"{NVIDIA}.shared" or AMD_RESOURCE.fullmatch(str(name)):
            slices[""] += number(size)
    return +slices


def may_be_time_sliced(node: Object) -> bool:
    """Whether its labels leave open if it offers replicas, or whole GPUs of several types."""
    offered, counted = _beyond_labels(node, dig(node, "status", "capacity") or allocatable(node))
    return 0 < offered <= MOST_CARDS and not offered % counted


def _beyond_labels(node: Object, capacity: Object) -> tuple[int, int]:
    """What it offers and what its labels count, if that is fewer and nothing tells whether it shares."""
    labels = labels_of(node)
    offered, counted = number(capacity.get(NVIDIA)), number(labels.get(COUNT_LABELS[0]))
    tells = (
        any(labels.get(name) for name in (REPLICAS, GKE_STRATEGY, GKE_CLIENTS, GKE_PARTITION))
        or labels.get(SHARING_STRATEGY) not in (None, "none")
        or re.search("-SHARED|-MIG-", str(labels.get(PRODUCT_LABELS[0])))
    )
    return (offered, counted) if 0 < counted < offered and not (tells or hami_types(node)) else (0, 0)


def _unlabelled_cards(node: Object, capacity: Object) -> int:
    """The cards of such a node, if they are whole. Time-slicing offers a multiple of those counted."""
    offered, counted = _beyond_labels(node, capacity)
    if not offered:
        return 0
    is_named = (annotated_types(node) or Counter()).total() == offered
    return offered if is_named or (offered % counted and offered <= MOST_CARDS) else 0


def _nvidia(labels: dict[str, str], resources: Object, offered: int, listed: int) -> Cards:
    """`listed` is the number of its cards, where something other than its labels tells."""
    named, selector = _product(labels)
    # With the MIG strategy "single", the product, count and memory labels describe an instance.
    product, _, instance = named.partition("-MIG-")
    profile = instance or labels.get(GKE_PARTITION, "")
    replicas = max(1, number(labels.get(GKE_CLIENTS)), number(labels.get(REPLICAS)))
    counted = _first_number(labels, COUNT_LABELS)
    per_card = _instances_per_card(product, profile) if profile else 1
    if instance and counted:
        count = math.ceil(counted / per_card)
    else:
        slices = slices_by_profile(resources)
        cut = sum(size / _instances_per_card(product, name) for name, size in slices.items() if name)
        worked_out = math.ceil(round(((offered + slices[""]) / per_card + cut) / replicas, 6))
        count = listed or counted or worked_out
        # The labels of a node with several types count only the type that they name.
        if counted and not listed and number(labels.get(REPLICAS)):
            count = max(count, _plugin_cards(resources, replicas))
    is_shared = replicas > 1 or GKE_STRATEGY in labels or count < offered
    memory_gb = None if instance else _memory_gb(labels)
    return Cards(NVIDIA, product, selector, count, memory_gb, offered, bool(profile) or is_shared)


def _plugin_cards(resources: Object, replicas: int) -> int:
    cards = (number(resources.get(NVIDIA)) + number(resources.get(f"{NVIDIA}.shared"))) // replicas
    return cards if cards <= MOST_CARDS else 0


def _by_type(cards: Cards, node: Object, capacity: Object, devices: Sequence[str]) -> Iterator[Cards]:
    """Nothing if they are all of one type. Unhealthy GPUs are taken to be of the last."""
    labels = labels_of(node)
    labelled, replicas = number(labels.get(COUNT_LABELS[0])), number(labels.get(REPLICAS))
    count = cards.count
    if labelled and replicas and not hami_types(node):
        count = max(count, _plugin_cards(capacity, replicas))
    if "-MIG-" in cards.selector or not count:  # The strategy "single" needs cards that are alike.
        return
    left = cards.offered
    per_card = math.ceil(max(left, number(capacity.get(NVIDIA))) / count)
    for product, size in types_in(node, count, labelled=labelled or count, devices=devices).items():
        selector = "" if product == UNKNOWN_TYPE else f"{PRODUCT_LABELS[0]}={product.replace(' ', '-')}"
        offered = min(left, size * per_card)
        left -= offered
        own = replace(cards, product=product, selector=selector, memory_gb=None, is_mixed=True)
        yield replace(own, count=size, offered=offered)


def _amd(labels: dict[str, str], resources: Object, offered: int) -> Cards:
    product, selector = _product(labels)
    model = found[0] if (found := re.search(r"mi[0-9]{3}[a-z]", product.lower())) else ""

    def partitions(mode: str) -> int:
        return AMD_DIES.get(model, AMD_MODES[mode]) if mode == "cpx" else AMD_MODES.get(mode, 1)

    # The partition's label is optional. The compute units are always labelled, and are one partition's.
    units = number(labels.get("amd.com/gpu.cu-count"))
    by_units = max(1, round(AMD_COMPUTE_UNITS.get(model, 0) / units)) if units else 1
    per_card = partitions(labels[AMD_PARTITION][:3].lower()) if AMD_PARTITION in labels else by_units
    named = sum(
        number(size) / partitions(mode[1])
        for name, size in resources.items()
        if (mode := AMD_RESOURCE.fullmatch(str(name)))
    )
    count = math.ceil(round(offered / per_card + named, 6))
    memory_gb = None if per_card > 1 or named else _memory_gb(labels)
    return Cards(AMD, product, selector, count, memory_gb, offered, per_card > 1)


def _product(labels: dict[str, str]) -> tuple[str, str]:
    """Its name, and the selector that asks for it."""
    label = next((each for each in PRODUCT_LABELS if labels.get(each, "").lower() not in ("", *MAKERS)), "")
    return labels.get(label, ""), label and f"{label}={labels[label]}"


def _first_number(labels: dict[str, str], names: Iterable[str]) -> int:
    return next(filter(None, (number(labels.get(name)) for name in names)), 0)


def _memory_gb(labels: dict[str, str]) -> int | None:
    sizes = (
        round(int(size[1]) / per_gb)
        for name, per_gb in MEMORY_LABELS.items()
        if (size := re.fullmatch("([0-9]{1,7})G?", labels.get(name, "")))
    )
    return next(filter(None, sizes), None)


def _instances_per_card(product: str, profile: str) -> int:
    """How many fit one card: seven of 1g.10gb if it has 80 GB, and four if it has 40."""
    if not (shape := MIG_PROFILE.search(profile)):
        return 1
    stated = re.search(r"([0-9]{2,3})gb", product.lower())
    sizes = [int(stated[1])] if stated else range(24, 320, 8)
    kinds = (kind for memory_gb in sizes for kind in mig.profiles_for(product, memory_gb))
    return next((kind.per_gpu for kind in kinds if kind.name == shape[0]), max(1, 7 // int(shape[1])))
