"""Adding racks and nodes to a pool. Real nodes replace its placeholder nodes before it grows."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from django.db import transaction

from core.models import User
from core.services import audit
from fleet.models import FleetDefaults, Node, Outage, Pool, Rack, SharedNodes
from fleet.quote_schedule import ends_after
from fleet.selectors import nodes_of
from fleet.services.hardware import free_rack_names, is_placeholder_name, placeholders_for
from fleet.services.placeholders import retire_placeholders, shrink_placeholders


@dataclass
class _NodeChange:
    """A node that is new, or has `gpus` more than it had."""

    node: Node
    rack: Rack | None
    gpus: int
    replaced: list[tuple[Node, int]] = field(default_factory=list)


class PoolHardwareUpdate:
    """Works out the change in memory, so that a preview can show `gpus_after`. Only `save` writes.

    `racks` maps names to GPUs, and `nodes` are (name, rack, GPUs). Nodes named in `listed` are not replaced.
    """

    def __init__(
        self,
        pool: Pool,
        *,
        racks: Mapping[str, int],
        nodes: Sequence[tuple[str, str, int]],
        listed: Collection[str],
        now: datetime,
    ) -> None:
        self.pool, self.now, self.defaults = pool, now, FleetDefaults.load()
        present = Rack.objects.filter(pool=pool, retired_at=None).in_bulk()
        self.racks = {rack.name: rack for rack in present.values()}
        self.gpus_before = sum(rack.num_gpus for rack in self.racks.values())
        self.known: dict[str, Node] = {}
        self.placeholders = defaultdict[str, deque[Node]](deque)  # by the name of their rack
        for node in nodes_of(pool):
            node.rack = present[node.rack_id]
            self.known[node.name] = node
            if node.is_placeholder and node.name not in listed:
                self.placeholders[node.rack.name].append(node)
        self.added = [node for name, gpus in racks.items() for node in self._enlarge(name, gpus)]
        self.changes = [self._change(*node) for node in nodes]
        self._match_placeholders()
        self.moved_out = Counter[Rack]()  # GPUs that go on in a new rack
        self._put_into_racks()
        self.gpus_after = sum(rack.num_gpus for rack in self.racks.values()) - self.moved_out.total()

    @transaction.atomic
    def save(self, *, by: User | None) -> None:
        new_racks = {name for name, rack in self.racks.items() if rack.pk is None}
        Rack.objects.bulk_update([rack for rack in self.racks.values() if rack.pk], ["num_gpus"])
        Rack.objects.bulk_create(self.racks[name] for name in self.racks if name in new_racks)
        successors = {old: each.node for each in self.changes for old, _ in each.replaced}
        shrink_placeholders([old for old in successors if old.num_gpus])
        gone = {old: successor for old, successor in successors.items() if not old.num_gpus}
        self._save_nodes(gone)
        for old, successor in gone.items():
            if old.pk != successor.pk and successor.rack.name not in new_racks:
                self._move_outages(old, successor)
        self._copy_outages(each for each in self.changes if each.node.rack.name in new_racks)
        for rack, gpus in self.moved_out.items():
            left = [
                old
                for old, successor in gone.items()
                if old.rack == rack and successor.rack.name in new_racks
            ]
            retire_placeholders(rack, gpus, left, now=self.now)
        sizes = {"before": {"gpus": self.gpus_before}, "after": {"gpus": self.gpus_after}}
        audit.log(self.pool, "given real nodes" if successors else "grown", by=by, **sizes)
        audit.announce(self.pool, by=by, now=self.now, fields=["gpus", "racks"] if successors else ["gpus"])

    def _rack(self, name: str, gpus_per_node: int) -> Rack:
        new = Rack(pool=self.pool, name=name, num_gpus=0, gpus_per_node=gpus_per_node, added_at=self.now)
        return self.racks.setdefault(name, new)

    def _enlarge(self, name: str, gpus: int) -> list[Node]:
        rack = self._rack(name, self.defaults.gpus_per_node)
        more = gpus - rack.num_gpus
        rack.num_gpus = gpus
        return placeholders_for(rack, more, taken=self.known)

    def _change(self, name: str, rack_name: str, gpus: int) -> _NodeChange:
        if node := self.known.get(name):
            more = gpus - node.num_gpus
            node.num_gpus = gpus
            return _NodeChange(node, node.rack, more)
        rack = self._rack(rack_name, gpus) if rack_name else None
        is_exported = rack is not None and is_placeholder_name(name, rack.name, self.pool.slug)
        return _NodeChange(Node(name=name, num_gpus=gpus, is_placeholder=is_exported), rack, gpus)

    def _match_placeholders(self) -> None:
        """Let each real node replace placeholders, those of its own rack first."""
        real = [each for each in self.changes if not each.node.is_placeholder]
        for change in real:
            if change.rack:
                _take(change, self.placeholders[change.rack.name])
        rest = deque(node for nodes in self.placeholders.values() for node in nodes)
        for change in real:
            _take(change, rest)

    def _put_into_racks(self) -> None:
        """Give each node a rack: the one it names, or its first placeholder's, or else a new one."""
        free = free_rack_names(self.pool, len(self.changes) + len(self.racks))
        names = (name for name in free if name not in self.racks)
        open_rack = None
        for change in self.changes:
            rack = change.rack
            if rack is None and change.replaced:
                rack = change.replaced[0][0].rack
            if rack is None:
                if open_rack is None or open_rack.num_gpus + change.gpus > self.defaults.gpus_per_rack:
                    open_rack = self._rack(next(names), change.gpus)
                rack = open_rack
            change.node.rack = rack
            rack.num_gpus += change.gpus
            for old, gpus in change.replaced:
                if rack.pk:
                    old.rack.num_gpus -= gpus
                else:
                    self.moved_out[old.rack] += gpus

    def _save_nodes(self, gone: Mapping[Node, Node]) -> None:
        """Save the nodes. A new one inherits its first placeholder's sharing group, and its row if it can."""
        links = SharedNodes.nodes.through.objects
        groups = dict(links.filter(node__rack__pool=self.pool).values_list("node", "sharednodes"))
        inherited: list[tuple[Node, int]] = []
        for change in self.changes:
            if change.node.pk is None and change.replaced:
                node, old = change.node, change.replaced[0][0]
                if gone.get(old) is node and old.rack is node.rack:
                    node.pk = old.pk
                elif old.pk in groups:
                    inherited.append((node, groups[old.pk]))
        nodes = [*self.added, *(each.node for each in self.changes)]
        fields = ["name", "num_gpus", "is_placeholder", "duplicate_gpus"]
        Node.objects.bulk_update([node for node in nodes if node.pk], fields, batch_size=200)
        Node.objects.bulk_create([node for node in nodes if node.pk is None])
        links.bulk_create(links.model(node=node, sharednodes_id=group) for node, group in inherited)
        for rack in {node.rack for node in gone.values()}:
            sizes = Counter(rack.nodes.filter(is_placeholder=False).values_list("num_gpus", flat=True))
            Rack.objects.filter(pk=rack.pk).update(gpus_per_node=sizes.most_common(1)[0][0])
        for rack in self.racks.values():
            if not rack.num_gpus and not self.moved_out[rack]:
                retire_placeholders(rack, 0, [], now=self.now)

    def _move_outages(self, old: Node, successor: Node) -> None:
        """Delete a replaced placeholder. Its outages move over, so that past days keep their capacity."""
        Outage.objects.filter(node=old, ends_at=None).update(ends_at=self.now)
        Outage.objects.filter(node=old).update(node=successor, rack=successor.rack)
        Node.objects.filter(pk=old.pk).delete()

    def _copy_outages(self, in_new_racks: Iterable[_NodeChange]) -> None:
        """Copy present and future outages to the new racks into which their GPUs have moved."""
        moves = {(old.rack, each.node.rack) for each in in_new_racks for old, _ in each.replaced}
        ahead = Outage.objects.filter(ends_after("ends_at", self.now), pool=self.pool, node=None)
        Outage.objects.bulk_create(
            Outage(
                kind=outage.kind,
                pool=self.pool,
                rack=new,
                starts_at=max(outage.starts_at, self.now),
                ends_at=outage.ends_at,
                note=outage.note,
            )
            for outage in ahead
            for old, new in moves
            if outage.rack_id == old.pk
        )


def _take(change: _NodeChange, placeholders: deque[Node]) -> None:
    wanted = change.gpus - sum(gpus for _, gpus in change.replaced)
    while wanted > 0 and placeholders:
        old = placeholders[0]
        gpus = min(wanted, old.num_gpus)
        change.replaced.append((old, gpus))
        old.num_gpus -= gpus
        wanted -= gpus
        if not old.num_gpus:
            placeholders.popleft()
