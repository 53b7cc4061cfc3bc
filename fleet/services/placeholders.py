"""Taking placeholder nodes out of a pool, and repairing pools that count real nodes beside them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from django.db import transaction

from core.models import User
from core.prepared import prepared
from core.services import audit
from core.text import count
from fleet.models import Node, Outage, Pool, Rack, SharedNodes
from fleet.selectors import active_pools, nodes_of


@dataclass(frozen=True)
class Repair:
    """`surplus` has the GPUs that each placeholder would lose."""

    pool: Pool
    gpus_before: int
    real_gpus: int
    surplus: dict[Node, int]

    @property
    def surplus_gpus(self) -> int:
        return sum(self.surplus.values())

    @property
    def gpus_after(self) -> int:
        return self.gpus_before - self.surplus_gpus

    @property
    def effects(self) -> list[str]:
        effects = [
            f"The pool goes from {self.gpus_before:,} to {self.gpus_after:,} GPUs: it loses "
            f"{count(self.surplus_gpus, 'GPU')} of placeholder nodes. Past days keep their figures.",
            "Jobs that run on placeholder nodes move to free GPUs. Those that find none are planned again.",
        ]
        if shared := nodes_of(self.pool).filter(duplicate_gpus__gt=0).exclude(shared_nodes=None).count():
            effects.append(
                f"Sharing ends on {count(shared, 'placeholder node')}. Set real nodes aside instead."
            )
        return effects


def repairs() -> list[Repair]:
    marked = prepared(Node).filter(duplicate_gpus__gt=0, rack__retired_at=None).values("rack__pool")
    return [repair for pool in active_pools().filter(pk__in=marked) if (repair := repair_of(pool)).surplus]


def repair_of(pool: Pool) -> Repair:
    """Find the GPUs counted twice: at most those of the real nodes, which may have been removed since."""
    nodes = list(nodes_of(pool).select_related("rack"))
    left = real_gpus = sum(node.num_gpus for node in nodes if not node.is_placeholder)
    surplus = {}
    for node in nodes:
        if gpus := min(node.duplicate_gpus, node.num_gpus, left):
            surplus[node] = gpus
            left -= gpus
    return Repair(pool, sum(node.num_gpus for node in nodes), real_gpus, surplus)


@transaction.atomic
def pool_repair(pool: Pool, *, by: User | None, now: datetime) -> None:
    repair = repair_of(pool)
    by_rack = defaultdict(list)
    for node, gpus in repair.surplus.items():
        node.num_gpus -= gpus
        by_rack[node.rack].append(node)
    shrink_placeholders([node for node in repair.surplus if node.num_gpus])
    for rack, nodes in by_rack.items():
        gone = [node for node in nodes if not node.num_gpus]
        retire_placeholders(rack, sum(repair.surplus[node] for node in nodes), gone, now=now)
    nodes_of(pool).update(duplicate_gpus=0)
    sizes = {"before": {"gpus": repair.gpus_before}, "after": {"gpus": repair.gpus_after}}
    audit.log(pool, "repaired", by=by, **sizes)
    audit.announce(pool, by=by, now=now, fields=["gpus", "racks"])


@transaction.atomic
def pool_keep_size(pool: Pool, *, by: User | None, now: datetime) -> None:
    """Record that the pool's placeholders and its real nodes are different machines."""
    nodes_of(pool).update(duplicate_gpus=0)
    audit.log(pool, "kept at its size", by=by)
    audit.announce(pool, by=by, now=now, fields=["gpus"])


def shrink_placeholders(nodes: Sequence[Node]) -> None:
    for node in nodes:
        node.save(update_fields=["num_gpus"])
        ongoing = Outage.objects.filter(node=node, ends_at=None, num_gpus__gt=node.num_gpus)
        ongoing.update(num_gpus=node.num_gpus)


def retire_placeholders(rack: Rack, gpus: int, nodes: Sequence[Node], *, now: datetime) -> None:
    """Move GPUs out of the rack into a retired one, so that past days keep their size."""
    if gpus == rack.num_gpus:
        Rack.objects.filter(pk=rack.pk).update(retired_at=now)
    else:
        Rack.objects.filter(pk=rack.pk).update(num_gpus=rack.num_gpus - gpus)
        same = {name: getattr(rack, name) for name in ("pool_id", "name", "gpus_per_node", "added_at")}
        retired = Rack.objects.create(**same, num_gpus=gpus, retired_at=now)
        Node.objects.filter(pk__in=[node.pk for node in nodes]).update(rack=retired)
        Outage.objects.filter(node__in=nodes).update(rack=retired)
    Outage.objects.filter(node__in=nodes, ends_at=None).update(ends_at=now)
    SharedNodes.nodes.through.objects.filter(node__in=nodes).delete()
