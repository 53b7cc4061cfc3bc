"""What Slurm says about its nodes, as rows of the fleet sheet."""

import re
from collections.abc import Iterator
from typing import Any

from core.imports.documents import is_json, read_json
from core.imports.errors import Unreadable
from core.imports.sheets import Sheet
from core.imports.unpacking import UnpackedFile
from fleet.backends.slurm.values import hosts_in
from fleet.importers.cards import LARGEST_CARD_GB, card_in, is_slice
from fleet.importers.sinfo import NodeGroup, gpu_counts, is_sinfo, read_sinfo

FEATURE_SIZE = re.compile(r"(?:(?<![a-z0-9.])|(?<=ram)|(?<=mem)|(?<=gpu))(\d{2,3})gb?(?![a-z0-9])")


def slurm_sheet(part: UnpackedFile) -> tuple[str, Sheet] | None:
    """Return the format's name and the sheet, or None if the file is not the output of Slurm's tools."""
    if is_json(part):
        name, groups = "Slurm JSON", _from_json(read_json(part) if '"gres"' in part.head else [])
    elif re.search(r"^\W*NodeName=", part.head, re.MULTILINE | re.IGNORECASE):
        name, groups = "Slurm scontrol", _from_scontrol(part.whole_text())
    elif is_sinfo(part.head):
        name, groups = "Slurm sinfo", read_sinfo(part.whole_text(), part.name)
    else:
        return None
    rows: dict[tuple[Any, ...], tuple[int, dict[str, Any]]] = {}
    for group in groups:
        for record in _records(group):  # A node is listed once for each partition.
            rows.setdefault(tuple(record.values()), (group.line, record))
    if not rows:
        return None
    numbers, records = zip(*rows.values(), strict=True)
    return name, Sheet.of_records(part.name, records, numbers)


def _from_scontrol(text: str) -> Iterator[NodeGroup]:
    blocks = re.split(r"(?i)\bNodeName=", text)
    line = 1 + blocks[0].count("\n")
    for block in blocks[1:]:
        keys = ("Gres", "(?:Available)?Features?", "RealMemory")
        values = (re.search(rf"(?i)\b{key}=(\S+)", block) for key in keys)
        yield NodeGroup(line, next(iter(block.split()), ""), *(value[1] if value else "" for value in values))
        line += block.count("\n")


def _from_json(documents: list[Any]) -> Iterator[NodeGroup]:
    """Read `scontrol show nodes --json`, or `sinfo --json`, which printed the same before Slurm 23.02."""
    for document in (each for each in documents if isinstance(each, dict)):
        try:
            for number, node in enumerate(document.get("nodes", ()), start=1):
                values = (node["name"], node["gres"], node.get("features"), node.get("real_memory"))
                yield NodeGroup(number, *map(_text, values))
            for number, group in enumerate(document.get("sinfo", ()), start=1):
                features, memory = group.get("features", {}), group.get("memory", {})
                nodes, gres = group["nodes"]["nodes"], group["gres"]["total"]
                yield NodeGroup(
                    number, *map(_text, (nodes, gres, features.get("total"), memory.get("minimum")))
                )
        except (LookupError, TypeError, AttributeError):
            raise Unreadable("A node has no name or no GRES. Use scontrol show nodes --json.") from None


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value or "")


def _records(group: NodeGroup) -> Iterator[dict[str, Any]]:
    counts = gpu_counts(group.gres) or {"": 0}
    features = re.split(r"[,&]", group.features.lower())
    for gres_type, gpus in counts.items():
        gpu_type = gres_type or _named_card(features)
        skip = "It is a MIG slice, not a GPU." if is_slice(gpu_type) else None
        memory_gb = _gpu_memory(gpu_type, features, group.memory_mb)
        for host in filter(None, hosts_in(group.hosts)):
            node = f"{host}/{gres_type}" if len(counts) > 1 else host
            yield {"node": node, "gpu_type": gpu_type, "gpus": gpus, "memory_gb": memory_gb, "skip": skip}


def _named_card(features: list[str]) -> str:
    """Where the GRES has no type, sites name the card in a feature."""
    cards = {name: card for name in (each.rpartition(":")[2] for each in features) if (card := card_in(name))}
    return max(cards, key=len) if len({card.model for card in cards.values()}) == 1 else ""


def _gpu_memory(gpu_type: str, features: list[str], host_mb: str) -> int | None:
    """A feature such as `80gb` may be the card's memory, the host's, or a link's speed."""
    card = card_in(gpu_type)
    if card and card.real_size(card.named_gb):
        return None
    host_gb = int(found[0]) / 1024 if (found := re.match(r"\d{1,9}", host_mb)) else 0
    of_gpu, unlabelled = [], []
    for feature in features:
        if not (size := FEATURE_SIZE.search(feature)) or is_slice(feature):
            continue
        named, gb = card_in(feature), int(size[1])
        if named and card and named.model != card.model:
            continue
        if named or re.search(r"gpu|vram|hbm", feature) or (gpu_type and gpu_type.lower() in feature):
            of_gpu.append(gb)
        # Slurm is given somewhat less than the host has.
        elif size[0] == feature and not 0.8 * gb <= host_gb <= 1.05 * gb:
            unlabelled.append(gb)
    sizes = [*of_gpu, *unlabelled]
    if card:
        return next(filter(None, map(card.real_size, sizes)), None)
    return next((gb for gb in sizes if gb <= LARGEST_CARD_GB), None)
