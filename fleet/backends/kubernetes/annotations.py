"""Checks the annotation that names a node's GPU types. A faulty one warns, and leaves what is on record."""

import re
from collections.abc import Mapping
from typing import Protocol

from core.text import count, listing
from fleet.backends.cluster_state import UNKNOWN_TYPE
from fleet.backends.kubernetes.cards import cards_of, may_be_time_sliced
from fleet.backends.kubernetes.gpu_types import TYPES_ANNOTATION, annotated_types, how_to_name
from fleet.backends.kubernetes.objects import NVIDIA, PRODUCT_LABELS, Object, annotations_of, dig, labels_of


class TypeRecord(Protocol):
    def of_host(self, host: str) -> Mapping[str, int]:
        """Its NVIDIA GPUs by type, as the fleet has them. Empty for a new host."""

    def is_known(self, product: str) -> bool: ...


def with_sound_types(node: Object, record: TypeRecord | None) -> tuple[Object, str]:
    """The node with an annotation that can be used, and a warning if that is not its own."""
    host, told = node["metadata"]["name"], annotated_types(node)
    is_absent = told is not None and not told
    if (is_absent and not may_be_time_sliced(node)) or not _cards(node):
        return node, ""
    recorded = record.of_host(host) if record else {}
    if is_absent:  # Its labels may count another type each minute, and must not make it come and go.
        is_whole = sum(recorded.values()) == _offered(node)
        return _annotated(node, recorded) if is_whole else node, ""
    cards = max(_cards(node), _cards(_annotated(node, recorded)))
    trusted = {*recorded, labels_of(node).get(PRODUCT_LABELS[0]), UNKNOWN_TYPE}
    strange = [name for name in told or () if record and name not in trusted and not record.is_known(name)]
    if told is None:
        cause = "cannot be read."
    elif told.total() != cards:
        offered = _offered(node) if may_be_time_sliced(node) else cards
        cause = f"names {count(told.total(), 'GPU')}, and it has {offered}."
    elif strange:
        cause = (
            f"names {listing(strange)}, which gpuplan does not know. "
            "If the spelling is right, add the type under GPU types."
        )
    else:
        return node, ""
    usable = recorded or {name: number for name, number in (told or {}).items() if name not in strange}
    effect = " Its GPUs stay as they are on record." if recorded else ""
    warning = f"The annotation {TYPES_ANNOTATION} of {host} {cause}{effect} {how_to_name(host)}"
    return _annotated(node, usable), warning


def _capacity(node: Object) -> Object:
    return dig(node, "status", "capacity") or dig(node, "status", "allocatable") or {}


def _cards(node: Object) -> int:
    """Under NVIDIA's device plugin. The annotation says nothing about other GPUs."""
    found = [each for each in cards_of(node, _capacity(node)) if each.resource == NVIDIA]
    is_offered = _offered(node) or any(each.is_mixed for each in found)
    return sum(each.count for each in found) if is_offered else 0


def _offered(node: Object) -> int:
    return sum(each.offered for each in cards_of(node, _capacity(node)) if each.resource == NVIDIA)


def _annotated(node: Object, types: Mapping[str, int]) -> Object:
    # A GPU type in the fleet can have any name, and the annotation allows fewer characters.
    text = ",".join(f"{re.sub('[^A-Za-z0-9._-]+', ' ', name)[:63]}={size}" for name, size in types.items())
    annotations = {**annotations_of(node), TYPES_ANNOTATION: text}
    return {**node, "metadata": {**node["metadata"], "annotations": annotations}}
