"""The types of a node's NVIDIA GPUs, where it has several.

The device plugin offers them all under one name. Feature discovery labels the product and count of one type,
and picks that type anew each minute, so its labels only show that there are others.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence

from fleet.backends.cluster_state import UNKNOWN_TYPE
from fleet.backends.kubernetes.objects import Object, annotations_of

TYPES_ANNOTATION = "gpuplan.io/gpu-types"
HAMI_CARDS = "hami.io/node-nvidia-register"  # An annotation with an entry for each card.
ENTRY = re.compile(r"\s*([A-Za-z0-9][A-Za-z0-9 ._-]{0,62}?)\s*=\s*([1-9][0-9]{0,2})\s*")


def annotated_types(node: Object) -> Counter[str] | None:
    """The GPUs of each type that the operator has named. None if the annotation cannot be read."""
    types = Counter[str]()
    for text in filter(None, str(annotations_of(node).get(TYPES_ANNOTATION) or "").split(",")):
        if not (entry := ENTRY.fullmatch(text)):
            return None
        types[entry[1]] += int(entry[2])
    return types


def hami_types(node: Object) -> list[str]:
    """The type of each card. HAMi writes JSON, and older versions UUID,SPLITS,MEMORY,CORES,TYPE,…"""
    text = str(annotations_of(node).get(HAMI_CARDS, ""))
    try:
        names = [str(card["type"]) for card in json.loads(text)]
    except (ValueError, TypeError, KeyError):
        names = re.findall(r"GPU-[0-9a-f][^,:]*(?:,[^,:]*){3},([^,:]*)", text)
    return [name.removeprefix("NVIDIA-").replace(" ", "-")[:63] or UNKNOWN_TYPE for name in names]


def types_in(node: Object, count: int, *, labelled: int, devices: Sequence[str]) -> Counter[str]:
    """The node's `count` cards by type, the most numerous first. Empty if they are all of one.

    `labelled` is how many of them its labels count, and `devices` are the products that DRA lists.
    """
    named = annotated_types(node) or Counter()
    del named[UNKNOWN_TYPE]  # Those are whatever is left.
    told = named or Counter(hami_types(node) or devices)
    if len(told) < 2 and (count <= labelled or told.total() >= count):
        return Counter()
    types = Counter[str]()
    for name, number in sorted(told.items(), key=lambda pair: (-pair[1], pair[0])):
        types[name] = min(number, count - types.total())
    types[UNKNOWN_TYPE] += count - types.total()
    return +types


def how_to_name(host: str) -> str:
    command = f"kubectl annotate --overwrite node {host} {TYPES_ANNOTATION}='TYPE=COUNT,TYPE=COUNT'"
    return f"Name the types that nvidia-smi -L shows there: {command}"
