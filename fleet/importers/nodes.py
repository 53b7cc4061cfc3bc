"""What Kubernetes says about its nodes, as rows of the fleet sheet."""

import re
from collections.abc import Iterator
from typing import Any

from core.imports.documents import is_json, read_json, read_yaml
from core.imports.formats import plain
from core.imports.sheets import Sheet
from core.imports.unpacking import UnpackedFile
from fleet.backends.kubernetes.objects import GPU_RESOURCES, PRODUCT_LABELS

Record = dict[str, Any]


def nodes_sheet(part: UnpackedFile) -> tuple[str, Sheet] | None:
    """Return the format's name and the sheet, or None if the file is not the output of these tools."""
    if is_json(part):
        name, rows = "Kubernetes nodes", _kubernetes(read_json(part))
    elif re.search(r"^[- ]*(apiVersion|kind|items) *:", part.head, re.MULTILINE):
        name, rows = "Kubernetes nodes", _kubernetes(read_yaml(part))
    else:
        return None
    numbered = list(rows)
    blank = dict.fromkeys(("node", "gpu_type", "gpus"))
    records = [blank | record for _, record in numbered]
    numbers = [number for number, _ in numbered]
    return (name, Sheet.of_records(part.name, records, numbers)) if records else None


def _kubernetes(documents: list[Any]) -> Iterator[tuple[int, Record]]:
    lists = (each if isinstance(each, list) else _child(each, "items", list) or [each] for each in documents)
    objects = (item for items in lists for item in items if isinstance(item, dict))
    for number, item in enumerate(objects, start=1):
        is_labels = "kubernetes.io/hostname" in item or "nvidia.com/gpu.product" in item
        metadata = {"labels": item} if is_labels else _child(item, "metadata", dict)
        if metadata and plain(str(item.get("kind", "Node"))) == "node":
            yield number, _kubernetes_node(metadata, _child(_child(item, "status", dict), "capacity", dict))


def _child(parent: Any, key: str, kind: type) -> Any:
    return parent[key] if isinstance(parent, dict) and isinstance(parent.get(key), kind) else kind()


def _kubernetes_node(metadata: Record, capacity: Record) -> Record:
    labels = _child(metadata, "labels", dict)
    product = next((str(labels[label]) for label in PRODUCT_LABELS if labels.get(label)), "")
    # With time-slicing the capacity counts slices, and the label still counts cards.
    counts = [labels.get("nvidia.com/gpu.count"), *(capacity.get(resource) for resource in GPU_RESOURCES)]
    mebibytes = str(labels.get("nvidia.com/gpu.memory", ""))
    is_sliced = "-MIG-" in product
    return {
        "node": metadata.get("name") or labels.get("kubernetes.io/hostname") or "unnamed",
        "site": labels.get("gpuplan.io/site") or labels.get("topology.kubernetes.io/zone"),
        "rack": labels.get("gpuplan.io/rack") or labels.get("topology.kubernetes.io/rack"),
        "gpu_type": product,
        "gpus": next((count for count in counts if count not in (None, 0, "0")), 0),
        "memory_gb": round(int(mebibytes) / 1024) if re.fullmatch("[0-9]{4,7}", mebibytes) else None,
        "skip": "Its labels count MIG slices, not GPUs. Enter it in a sheet." if is_sliced else None,
    }
