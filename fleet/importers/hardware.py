"""Imports the own fleet. A row is a node, a rack or a pool's size. No pool ever shrinks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from core.imports.formats import Column, Format, plain
from core.imports.importers import Importer
from core.imports.report import Outcome
from core.imports.sheets import Sheet
from core.imports.tables import Row, Table
from core.imports.unpacking import UnpackedFile
from core.models import Role, User
from core.services import audit
from fleet.backends.cluster_state import host_of, is_untyped
from fleet.importers.names import GpuNames
from fleet.importers.nodes import nodes_sheet
from fleet.importers.quote_formats import Number
from fleet.importers.slurm_nodes import slurm_sheet
from fleet.models import GpuType, Node, Pool, Site
from fleet.models.hardware import MAX_GPUS, MAX_RACK_GPUS
from fleet.selectors import active_racks, own_pools
from fleet.services import hardware
from fleet.services.hardware_update import PoolHardwareUpdate

SITE_NAMES = ("data centre", "data center", "DC", "location", "cluster", "Standort")
TYPE_NAMES = ("GPU model", "model", "type", "GPU", "GPU name", "GPU Typ")
COUNT_NAMES = ("num GPUs", "GPU count", "count", "Anzahl")
OUR_SHEET = Format(
    "Fleet sheet",
    (
        Column("site", "A data centre of your own.", SITE_NAMES),
        Column("gpu_type", "Such as H100.", TYPE_NAMES, required=True),
        Number("gpus", "In the node, or else the rack, or else the pool.", COUNT_NAMES, required=True),
        Column("rack", "Empty: racks of the default size.", ("rack name",)),
        Column("node", "Its name.", ("host", "hostname", "node name", "server")),
        Number("memory_gb", "Of one GPU; it tells cards of one name apart.", ("GPU memory", "VRAM")),
        Column("skip", "A reason to leave the row out."),
    ),
)
NODE_LIST = Format(
    "Node list",
    (
        Column("node", names=("sn",), required=True),
        Column("gpu_type", names=("model",), required=True),
        Number("gpus", names=("gpu",), required=True),
        Column("cpu_milli", required=True),
    ),
)
DEFAULT_SITE = "Cluster"


@dataclass
class _Entry:
    row: Row
    site_name: str
    gpu_name: str
    memory_gb: int | None
    gpus: int
    rack: str
    node: str
    site: Site = field(init=False)  # `compare` looks these two up.
    gpu_type: GpuType = field(init=False)

    @property
    def level(self) -> str:
        if self.node:
            return "node"
        return "rack" if self.rack else "pool"

    @property
    def pool_key(self) -> tuple[str, str]:
        return self.site.name, self.gpu_type.name


class FleetImporter(Importer):
    kind, label, role = "fleet", "Fleet", Role.PLANNER
    about = (
        "Our own sheet, or the output of kubectl get nodes -o json or yaml, sinfo "
        "-N -O NodeHost:40,Gres:200, or scontrol show node."
    )
    formats = (OUR_SHEET, NODE_LIST)
    asks_for = ("site",)
    shown = ("site", "gpu_type", "rack", "node", "gpus")
    examples = (
        {"site": "Example North", "gpu_type": "H100", "gpus": 512},
        {"site": "Example South", "gpu_type": "A100", "gpus": 32, "rack": "example-rack"},
        {"site": "Example South", "gpu_type": "H200", "gpus": 8, "node": "example-node"},
    )

    def begin(self) -> None:
        self.entries: list[_Entry] = []

    def convert(self, part: UnpackedFile) -> Sheet | None:
        self.report.format, sheet = nodes_sheet(part) or slurm_sheet(part) or (self.report.format, None)
        return sheet

    def read(self, table: Table) -> None:
        for row in table:
            gpus = row.whole("gpus", required=True)
            node, rack = row.text("node", limit=150), row.text("rack", limit=80)
            if reason := row.text("skip", limit=300) or (f"{node or 'It'} has no GPU." if gpus == 0 else ""):
                row.skip(reason)
                continue
            site, gpu_name = row.text("site"), row.text("gpu_type", required=True)
            entry = _Entry(row, site, gpu_name, row.whole("memory_gb", "gb"), gpus or 0, rack, node)
            if gpus is not None and not 0 < gpus <= (most := MAX_RACK_GPUS if node or rack else MAX_GPUS):
                row.error("gpus", f"It must be from 1 to {most:,}.")
            if not 0 <= (entry.memory_gb or 0) <= 100_000:
                row.error("memory_gb", "This is no GPU's memory in GB.")
            if not row.failed:
                self.entries.append(entry)

    def compare(self) -> None:
        self.names = GpuNames(self.report)
        self.sites = {plain(name): site for site in Site.objects.all() for name in (site.slug, site.name)}
        nodes = Node.objects.filter(rack__in=active_racks()).select_related("rack__pool__site")
        self.nodes = {(node.rack.pool.site.name, node.name): node for node in nodes}
        pools = own_pools().prefetch_related("racks")
        self.pools = {(pool.site.name, pool.gpu_type.name): pool for pool in pools}
        self.changes: defaultdict[tuple[str, str], list[_Entry]] = defaultdict(list)
        self.with_real_nodes = {node.rack.pool_id for node in nodes if not node.is_placeholder}
        self.listed = {entry.node for entry in self.entries}
        self.unlisted = defaultdict[tuple[str, str], list[Node]](list)  # by site and host
        for (site, name), node in self.nodes.items():
            if name not in self.listed:
                self.unlisted[site, host_of(name)].append(node)
        self.report.summary["gpus"] = 0
        site_of_node = {name: site for site, name in self.nodes}
        seen: dict[tuple[str, ...], _Entry] = {}
        names_sites = any(entry.site_name for entry in self.entries)
        for entry in self.entries:
            if names_sites and not (entry.site_name or entry.node or self.options.site):
                entry.row.ask("site", "site", "It names no site, though other rows do.")
                continue
            named = entry.site_name or self.options.site or self.options.provider
            entry.site = self._site(named or site_of_node.get(entry.node, ""))
            entry.gpu_type = self.names.gpu_type(entry.gpu_name, entry.memory_gb)
            key = (entry.site.name, entry.node) if entry.node else (*entry.pool_key, entry.rack)
            self._compare_entry(entry, first=seen.setdefault(key, entry))
        self._refuse_mixed_levels(seen)
        if not self.report.errors:
            self._report_sizes({site for site, *_ in seen})
        self.names.note_unknown()

    def apply(self) -> None:
        self.names.save()
        for key, entries in self.changes.items():
            first = entries[0]
            if first.site.pk is None:
                audit.save(first.site, by=self.by, now=self.now)
            pool = self.pools.get(key) or Pool(site=first.site, gpu_type=first.gpu_type)
            pool_size = first.gpus if first.level == "pool" else None
            hardware.pool_save(pool, gpus=pool_size, by=self.by, now=self.now)
            if pool_size is None:
                self._hardware_update(pool, entries).save(by=self.by)

    @classmethod
    def export(cls, user: User) -> Iterator[dict[str, object]]:
        columns = ("rack__pool__site__name", "rack__pool__gpu_type__name", "num_gpus", "rack__name", "name")
        for values in Node.objects.filter(rack__in=active_racks()).values_list(*columns):
            yield dict(zip(("site", "gpu_type", "gpus", "rack", "node"), values, strict=True))

    def _compare_entry(self, entry: _Entry, first: _Entry) -> None:
        """`first` is the file's first entry about the same pool, rack or node."""
        row, earlier = entry.row, first.row.number
        is_same = (first.gpu_name, first.gpus, first.rack) == (entry.gpu_name, entry.gpus, entry.rack)
        if entry.site.provider_id:
            row.error("site", f"{entry.site} is a provider's site. Its GPUs come from quotes.")
        elif first is not entry and entry.node and is_same:
            row.skip(f"It repeats row {earlier}.")
        elif first is not entry:
            row.error("gpus", f"Row {earlier} is about the same {entry.level}. Give one row for it.")
        elif self._is_replaced_placeholder(entry):
            row.skip("It is a placeholder, and real nodes have replaced it.")
        elif outcome := self._outcome(entry):
            pool = {"site": entry.site.name, "gpu_type": entry.gpu_type.name}
            place = {"rack": entry.rack or None, "node": entry.node or None}
            self.report.record(outcome, row.number, **pool, **place, gpus=entry.gpus)
            self.report.summary["gpus"] += entry.gpus
            if outcome != "unchanged":
                self.changes[entry.pool_key].append(entry)

    def _hardware_update(self, pool: Pool, entries: list[_Entry]) -> PoolHardwareUpdate:
        racks = {entry.rack: entry.gpus for entry in entries if not entry.node}
        nodes = [(entry.node, entry.rack, entry.gpus) for entry in entries if entry.node]
        return PoolHardwareUpdate(pool, racks=racks, nodes=nodes, listed=self.listed, now=self.now)

    def _report_sizes(self, sites: set[str]) -> None:
        """List all pools at the file's sites, so that the same machines under another type stand out."""
        for key in sorted({*self.changes, *(key for key in self.pools if key[0] in sites)}):
            pool, entries = self.pools.get(key), self.changes.get(key, [])
            before = (pool and pool.gpus) or 0
            if not entries:
                after = before
            elif pool and entries[0].level != "pool":
                after = self._hardware_update(pool, entries).gpus_after
            else:
                after = sum(entry.gpus for entry in entries)
            self.report.pools.append({"pool": " ".join(key), "gpus_before": before, "gpus_after": after})

    def _is_replaced_placeholder(self, entry: _Entry) -> bool:
        """Whether the row is a placeholder from an older export, which would count its GPUs again."""
        pool = self.pools.get(entry.pool_key)
        if not (pool and pool.pk in self.with_real_nodes):
            return False
        node = self.nodes.get((entry.site.name, entry.node))
        is_as_exported = node is not None and node.num_gpus >= entry.gpus
        return not is_as_exported and hardware.is_placeholder_name(entry.node, entry.rack, pool.slug)

    def _site(self, name: str) -> Site:
        if not name:
            own = {site.name for site in self.sites.values() if site.pk and not site.provider_id}
            name = own.pop() if len(own) == 1 else DEFAULT_SITE
            self.report.note(
                f"Rows that name no site are put at {name}. Say which site they belong to, if not that."
            )
        return self.sites.setdefault(plain(name), Site(name=name))

    def _outcome(self, entry: _Entry) -> Outcome | None:
        """Compare the entry with the present size. None after reporting an error."""
        pool = self.pools.get(entry.pool_key)
        present = None
        if entry.node and (node := self.nodes.get((entry.site.name, entry.node))):
            if node.rack.pool != pool or entry.rack not in ("", node.rack.name):
                place = f"rack {node.rack} of {node.rack.pool}"
                entry.row.error("node", f"It is in {place}. To move it, remove that rack first.")
                return None
            present = node.num_gpus
        elif entry.node and (twin := self._same_gpus(entry)):
            place = f"{twin}, in rack {twin.rack} of {twin.rack.pool}"
            advice = "A connection's sync changes its types. Without one, remove that rack first."
            entry.row.error("node", f"Its GPUs count already as {place}. {advice}")
            return None
        elif pool and entry.level == "rack":
            sizes = {rack.name: rack.num_gpus for rack in pool.racks.all() if not rack.retired_at}
            present = sizes.get(entry.rack)
        elif pool and entry.level == "pool":
            present = pool.gpus
        if present is None:
            return "new"
        if entry.gpus < present:
            advice = "A file only adds; to shrink, remove racks."
            entry.row.error("gpus", f"This {entry.level} has {present:,} GPUs. {advice}")
            return None
        return "unchanged" if present == entry.gpus else "changed"

    def _same_gpus(self, entry: _Entry) -> Node | None:
        """The node under which a host's GPUs are on record, if the file divides them otherwise."""
        others = self.unlisted[entry.site.name, host_of(entry.node)]
        return next((node for node in others if is_untyped(node.name) or is_untyped(entry.node)), None)

    def _refuse_mixed_levels(self, seen: dict[tuple[str, ...], _Entry]) -> None:
        """Refuse a pool's row beside its racks, or a rack's beside its nodes: GPUs would count twice."""
        for entry in chain.from_iterable(self.changes.values()):
            pool_row, rack_row = (seen.get((*entry.pool_key, rack)) for rack in ("", entry.rack))
            parent = pool_row or (rack_row if entry.node else None)
            if parent and entry.level != "pool":
                cause = f"Row {parent.row.number} gives the whole {parent.level}"
                entry.row.error("gpus", f"{cause}, so this would count twice.")
