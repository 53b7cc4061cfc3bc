"""What Kubernetes and Slurm say about their nodes, as rows of the fleet sheet."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from core.imports.documents import is_json, read_json, read_yaml
from core.imports.errors import Unreadable
from core.imports.formats import plain
from core.imports.sheets import Sheet
from core.imports.unpacking import UnpackedFile
from fleet.backends.kubernetes.objects import GPU_RESOURCES, PRODUCT_LABELS
from fleet.backends.slurm.values import hosts_in

GRES = re.compile(r"(?<![\w/])gpu:(?:([^\s:,()]*[A-Za-z][^\s:,()]*):)?(\d+)(?![\w:])", re.IGNORECASE)
SINFO_FORMAT = "-O NodeHost:40,Gres:200"
Record = dict[str, Any]


def nodes_sheet(part: UnpackedFile) -> tuple[str, Sheet] | None:
    """Return the format's name and the sheet, or None if the file is not the output of these tools."""
    if is_json(part):
        name, rows = "Kubernetes nodes", _kubernetes(read_json(part))
    elif re.search(r"^[- ]*(apiVersion|kind|items) *:", part.head, re.MULTILINE):
        name, rows = "Kubernetes nodes", _kubernetes(read_yaml(part))
    elif re.search(r"^\W*NodeName=", part.head, re.MULTILINE | re.IGNORECASE):
        name, rows = "Slurm scontrol", _scontrol(part.whole_text())
    elif re.search(r"\sgpu:\w|,gpu:\w|\|gpu:\w|^gpu:\w", part.head):
        name, rows = "Slurm sinfo", _sinfo(part.whole_text(), part.name)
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


def _scontrol(text: str) -> Iterator[tuple[int, Record]]:
    blocks = re.split(r"(?i)\bNodeName=", text)
    line = 1 + blocks[0].count("\n")
    for block in blocks[1:]:
        gres = re.search(r"(?i)\bGres=(\S+)", block)
        features = re.search(r"(?i)\b(?:Available)?Features?=(\S+)", block)
        memory = re.search(r"(?i)(?<![a-z0-9])(\d{2,3})gb?\b", features[1]) if features else None
        for record in _gres_records(next(iter(block.split()), ""), gres[1] if gres else ""):
            yield line, record | {"memory_gb": int(memory[1]) if memory and int(memory[1]) <= 288 else None}
        line += block.count("\n")


def _sinfo(text: str, name: str) -> Iterator[tuple[int, Record]]:
    """Read sinfo's output. The nodes come first or under NODELIST, and the first GRES is their own."""
    position = 0
    seen = set()
    for number, line in enumerate(text.splitlines(), start=1):
        fields = [field.strip('"') for field in re.split(r"[\s|;]+", line.strip())]
        headings = [index for index, field in enumerate(fields) if field.upper() in ("NODELIST", "HOSTNAMES")]
        if headings:
            position = headings[0]
            continue
        gres = next((field for field in fields if GRES.search(field)), "")
        is_data = (gres or "(null)" in line or ":" in line) and not line.startswith("#")
        if not is_data or len(fields) <= max(1, position):
            continue
        if not gres and "gpu:" in line:
            raise Unreadable(f"In line {number} of {name} the GPUs are cut off. Use sinfo -N {SINFO_FORMAT}.")
        if GRES.search(fields[position]):
            raise Unreadable(f"Line {number} of {name} names no node. Use sinfo -N -h {SINFO_FORMAT}.")
        for record in _gres_records(fields[position], gres):
            if (key := tuple(record.values())) not in seen:  # A node is listed once for each partition.
                seen.add(key)
                yield number, record


def _gres_records(hosts: str, gres: str) -> Iterator[Record]:
    counts = Counter[str]()
    for gpu_type, number in GRES.findall(gres):
        counts[gpu_type] += int(number)
    for host in hosts_in(hosts):
        for gpu_type, gpus in (counts or {"": 0}).items():
            skip = "It is a MIG slice, not a GPU." if re.search(r"\dg\.\d+gb", gpu_type) else None
            node = f"{host}/{gpu_type}" if len(counts) > 1 else host
            yield {"node": node, "gpu_type": gpu_type, "gpus": gpus, "skip": skip}
