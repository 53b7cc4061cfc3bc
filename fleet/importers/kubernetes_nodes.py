"""The output of `kubectl get nodes`, as rows of the fleet sheet."""

from collections.abc import Iterator
from typing import Any

from core.imports.formats import plain
from fleet.backends.cluster_state import typed_name
from fleet.backends.kubernetes.cards import COUNT_LABELS, cards_of
from fleet.backends.kubernetes.objects import GPU_RESOURCES, PRODUCT_LABELS

Record = dict[str, Any]


def kubernetes_rows(documents: list[Any]) -> Iterator[tuple[int, Record]]:
    """A document is a list of nodes, a node, or only a node's labels."""
    lists = (each if isinstance(each, list) else _child(each, "items", list) or [each] for each in documents)
    objects = (item for items in lists for item in items if isinstance(item, dict))
    for number, item in enumerate(objects, start=1):
        is_labels = not item.keys().isdisjoint(["kubernetes.io/hostname", *PRODUCT_LABELS])
        metadata = {"labels": item} if is_labels else _child(item, "metadata", dict)
        if metadata and plain(str(item.get("kind", "Node"))) == "node":
            status = _child(item, "status", dict)
            resources = _child(status, "capacity", dict) or _child(status, "allocatable", dict)
            yield from ((number, record) for record in _records(metadata, resources))


def _child(parent: Any, key: str, kind: type) -> Any:
    return parent[key] if isinstance(parent, dict) and isinstance(parent.get(key), kind) else kind()


def _records(metadata: Record, resources: Record) -> Iterator[Record]:
    labels = {str(name): value for name, value in _child(metadata, "labels", dict).items()}
    host = metadata.get("name") or labels.get("kubernetes.io/hostname") or "unnamed"
    node = {"metadata": {"labels": labels, "annotations": _child(metadata, "annotations", dict)}}
    # What is stated and is no count goes into the row, which then names it in its error.
    stated = [*map(labels.get, COUNT_LABELS), *map(resources.get, GPU_RESOURCES)]
    unreadable = next((count for count in stated if count not in (None, 0, "0")), 0)
    found = cards_of(node, resources)
    for cards in found:
        is_typed = len(found) > 1 or cards.is_mixed
        yield {
            "node": typed_name(host, cards.product or cards.maker) if is_typed else host,
            "site": labels.get("gpuplan.io/site") or labels.get("topology.kubernetes.io/zone"),
            "rack": labels.get("gpuplan.io/rack") or labels.get("topology.kubernetes.io/rack"),
            "gpu_type": cards.product,
            "gpus": cards.count or unreadable,
            "memory_gb": cards.memory_gb,
        }
