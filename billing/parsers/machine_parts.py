"""Finds the machine of a line that does not name it: a disk, or GCP's cores and memory."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from billing.parsers.base import RowType, reclassified
from billing.parsers.cells import Cells
from billing.parsers.classify import SAYS_GPU, LineType
from billing.states import LineKind
from core.imports.formats import plain
from core.imports.report import Report
from core.imports.tables import Row

# GCP's machine families that always have GPUs, with the card's name. The longer name of a family comes first.
GPU_FAMILIES = {
    "A2": "A100",
    "A3 ?Ultra": "H200",
    "A3(?: ?(?:Plus|Mega|Edge|High))?": "H100",
    "A4X": "GB200",
    "A4": "B200",
    "G2": "L4",
    "G4": "RTX PRO 6000",
}
GCP_DISK = re.compile(r"\bPD\b|Hyperdisk")
# Azure names the disks that it creates with a machine after it.
AZURE_DISK = re.compile(
    r"(.*/Microsoft\.Compute)/disks/([^/]+?)[_-](?:OsDisk|DataDisk|disk\d+_[0-9a-f]{32})[^/]*", re.IGNORECASE
)
CAPACITY_RESERVATION = re.compile(r":capacity-reservation/|/capacityReservations/", re.IGNORECASE)
MACHINE_TAGS = {"cmresourceparent", "attachedto", "attachedinstance", "attachedinstanceid", "instanceid"}


class GpuMachine(NamedTuple):
    resource: str
    tags: str
    line_type: LineType


class MachineParts:
    def __init__(self, cells: Cells, classify: Callable[[Row], RowType]) -> None:
        self.cells = cells
        self.classify = classify

    def place(self, row: Row, row_type: RowType, resource: str, tags: str) -> tuple[RowType, str]:
        """The row's type and resource, once it is with its machine."""
        line_type = row_type.line_type
        if line_type.is_host:
            line_type = self._host(line_type, resource, tags)
        elif line_type.kind == LineKind.STORAGE:
            machine = self._machine_of_disk(row, line_type, resource, tags)
            if machine and machine.lower() != resource.lower():
                part = " ".join(filter(None, [resource, line_type.part]))
                line_type, resource = replace(line_type, part=part), machine
        elif row_type.is_gpu and CAPACITY_RESERVATION.search(resource):
            line_type = reclassified(line_type, LineKind.COMMITMENT, line_type.description)
        if line_type is row_type.line_type:
            return row_type, resource
        return row_type._replace(line_type=line_type, is_gpu=line_type.kind == LineKind.GPU), resource

    def _machine_of_disk(self, row: Row, disk: LineType, resource: str, tags: str) -> str:
        if stated := self.cells.text(row, "attached_to"):
            return stated
        for key, value in json.loads(tags or "{}").items():
            if plain(key) in MACHINE_TAGS:
                return str(value)[:500]
        if named := AZURE_DISK.fullmatch(resource):
            return f"{named[1]}/virtualMachines/{named[2]}"
        if resource and GCP_DISK.search(disk.description):  # A boot disk has its machine's name.
            return next((machine.resource for machine in self._machines_like(disk, resource)), "")
        return ""

    def _host(self, host: LineType, resource: str, tags: str) -> LineType:
        """Cores or memory as part of their GPUs' cost. They add no hours."""
        families = (
            card for name, card in GPU_FAMILIES.items() if re.search(rf"\b{name}\b", host.description)
        )
        card = next(families, "")
        machines = self._machines_like(host, resource) if resource or card else []
        if not resource:
            machines = [each for each in machines if re.search(rf"\b{card}\b", each.line_type.gpu)]
        if not (machines or card):
            return replace(host, is_host=False)

        def likeness(machine: GpuMachine) -> tuple[bool, ...]:
            return machine.line_type.purchase == host.purchase, machine.tags == tags

        if machines:
            gpus = max(machines, key=likeness).line_type
            host = replace(host, gpu=gpus.gpu, purchase=host.purchase or gpus.purchase)
        return replace(host, kind=LineKind.GPU.value, gpu=host.gpu or card, unit_seconds=None)

    def _machines_like(self, line_type: LineType, resource: str) -> list[GpuMachine]:
        return self._gpu_machines.get(_key(line_type, resource), [])

    @cached_property
    def _gpu_machines(self) -> dict[tuple[str, str], list[GpuMachine]]:
        """It takes a pass over the file, as a machine's rows come in any order."""
        cells, width = self.cells, self.cells.table.width
        if "description" not in cells.at:
            return {}
        texts = cells.getter(["account", "location", "zone", "description", "resource", "tags"])
        rows = {
            repr(texts(padded)): padded
            for values in cells.rows_with("description")
            if SAYS_GPU.search(str(values[cells.at["description"]]))
            and (padded := [*values, *[None] * (width - len(values))])
        }
        # A fault is reported when its row is read in turn.
        quiet = replace(cells.table, report=Report(""))
        machines = defaultdict(list)
        for values in rows.values():
            row = Row(quiet, 0, values)
            if (row_type := self.classify(row)).is_gpu:
                machine = GpuMachine(cells.text(row, "resource"), cells.tags(row), row_type.line_type)
                machines[_key(machine.line_type, machine.resource)].append(machine)
        return machines


def _key(line_type: LineType, resource: str) -> tuple[str, str]:
    return line_type.account, resource.rpartition("/")[2] or f"in {line_type.location}"
