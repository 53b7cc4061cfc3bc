"""What Kubernetes and Slurm say about their nodes, as rows of the fleet sheet."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from core.imports.documents import is_json, read_json, read_yaml
from core.imports.errors import Unreadable
from core.imports.sheets import Sheet
from core.imports.unpacking import UnpackedFile
from fleet.backends.slurm.values import hosts_in
from fleet.importers.kubernetes_nodes import kubernetes_rows

GRES = re.compile(r"(?<![\w/])gpu:(?:([^\s:,()]*[A-Za-z][^\s:,()]*):)?(\d+)(?![\w:])", re.IGNORECASE)
SINFO_FORMAT = "-O NodeHost:40,Gres:200"
Record = dict[str, Any]


def nodes_sheet(part: UnpackedFile) -> tuple[str, Sheet] | None:
    """Return the format's name and the sheet, or None if the file is not the output of these tools."""
    if is_json(part):
        name, rows = "Kubernetes nodes", kubernetes_rows(read_json(part))
    elif re.search(r"^[- ]*(apiVersion|kind|items) *:", part.head, re.MULTILINE):
        name, rows = "Kubernetes nodes", kubernetes_rows(read_yaml(part))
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
