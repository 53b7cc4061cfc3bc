"""The nodes of runs and placements, in words."""

from collections.abc import Iterable, Mapping, Sequence

from fleet.models import Node

Places = Sequence[Sequence[int]]


def node_names(held: Iterable[Places]) -> dict[int, str]:
    nodes = Node.objects.only("name").in_bulk({place[0] for places in held for place in places})
    return {pk: node.name for pk, node in nodes.items()}


def places_in_words(places: Places, names: Mapping[int, str], most: int | None = None) -> str:
    """Each node with its GPUs, or with the GPU that the slice is on."""
    words = [
        f"{names.get(node, 'a removed node')} ({f'GPU {spot[0]}' if spot else gpus})"
        for node, gpus, *spot in places[:most]
    ]
    more = len(places) - len(words)
    return ", ".join(words) + (f" and {more:,} more" if more else "")
