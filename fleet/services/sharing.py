"""Setting nodes aside for sharing, and giving them back."""

from collections.abc import Sequence
from datetime import datetime

from django.core.exceptions import ValidationError
from django.db import transaction

from core.models import User
from core.services import audit
from core.text import count
from fleet.models import Node, Pool, SharedNodes
from fleet.selectors import nodes_of
from fleet.services.hardware import refuse_edits


@transaction.atomic
def shared_nodes_save(
    group: SharedNodes,
    *,
    by: User | None,
    num_nodes: int | None = None,
    nodes: Sequence[Node] | None = None,
    now: datetime | None = None,
) -> SharedNodes:
    """Takes the `nodes` given, or grows or shrinks to `num_nodes`. With neither, the nodes stay."""
    refuse_edits(group, ["pool"], "Set nodes of the other pool aside instead.")
    group.full_clean()
    # Two requests at once must not both take a node.
    Pool.objects.select_for_update().get(pk=group.pool_id)
    present = list(group.nodes.filter(rack__retired_at=None)) if group.pk else []
    free = list(nodes_of(group.pool).filter(shared_nodes=None).order_by("-pk"))
    if nodes and set(nodes) != set(present):
        chosen = _picked(group, nodes, {*present, *free})
        if num_nodes not in (None, len(present), len(chosen)):
            picked = count(len(chosen), "node")
            raise ValidationError({"num_nodes": f"{picked} picked. Give one or the other."})
    elif num_nodes is not None:
        # From the pool's far end, so that whole racks stay free for big jobs.
        candidates = [*reversed(present), *free]
        if num_nodes > len(candidates):
            most = count(len(candidates), "node")
            raise ValidationError({"num_nodes": f"{group.pool} has only {most} to set aside."})
        chosen = candidates[: max(num_nodes, 0)]
    else:
        chosen = present
    if not chosen:
        raise ValidationError({"num_nodes": "Say how many nodes to set aside, or pick them."})
    return audit.save(group, by=by, related={"nodes": chosen}, now=now)


def shared_nodes_remove(group: SharedNodes, *, by: User | None, now: datetime | None = None) -> None:
    """Delete the group, so that its GPUs are handed out whole again."""
    audit.delete(group, by=by, now=now)


def nodes_named(pool: Pool, names: Sequence[str]) -> list[Node]:
    nodes = {node.name: node for node in nodes_of(pool)}
    if unknown := [name for name in names if name not in nodes]:
        such_as = f" Its nodes have names such as {next(iter(nodes))}." if nodes else ""
        raise ValidationError({"nodes": f"{pool} has no node “{unknown[0][:60]}”.{such_as}"})
    return [nodes[name] for name in names]


def _picked(group: SharedNodes, nodes: Sequence[Node], available: set[Node]) -> list[Node]:
    for node in nodes:
        if node not in available:
            other = node.shared_nodes.first() if node.rack.pool_id == group.pool_id else None
            reason = f"is already set aside, for {other.setup}" if other else f"is not in {group.pool}"
            raise ValidationError({"nodes": f"{node} {reason}."})
    return list(dict.fromkeys(nodes))
