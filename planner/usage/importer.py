"""Imports dcgm-exporter's text, or a sheet of readings."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, fields
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.db.models import Q
from django.urls import reverse

from core.imports.errors import Unreadable
from core.imports.formats import Column, Format
from core.imports.importers import Importer
from core.imports.report import MOST_LISTED, Outcome
from core.imports.sheets import Sheet
from core.imports.tables import Row, Table
from core.imports.unpacking import UnpackedFile, too_many_rows
from core.models import Role, User
from core.slots import HOUR, Instant, instant, to_datetime
from core.text import count
from fleet.metrics.exporter import is_exposition, read_exposition
from fleet.metrics.readings import MEMORY, POWER, TICK, UNITS, Labels, Reading, compute_in
from fleet.models import Pool, Site
from planner.models import Meter, Rental, Run
from planner.usage.attribution import Owner
from planner.usage.rollups import Point, kept_since, mark_known, points_of, record

COLUMNS = (
    Column("gpu", "The GPU's UUID.", ("UUID",), required=True),
    Column("time", "Empty: now.", ("timestamp",), holds="time"),
    Column("compute_percent", "From 0 to 100, of the GPU or the instance.", required=True, holds="number"),
    Column("memory_gb", "In use.", holds="number"),
    Column("power_watts", holds="number"),
    Column("instance", "The MIG instance's id.", ("GPU_I_ID",)),
    Column("profile", "Such as 1g.10gb.", ("GPU_I_PROFILE",)),
    Column("model", "Such as NVIDIA A30.", ("modelName",)),
    Column("host", "The node's name.", ("hostname",)),
    Column("machine", "Another name for it, such as a rented instance's id."),
    Column("namespace"),
    Column("pod"),
    Column("hpc_job", "The Slurm job's id."),
)
HIGHEST = {"compute_percent": 100, "memory_gb": UNITS[MEMORY][1], "power_watts": UNITS[POWER][1]}


class MetricImporter(Importer):
    kind, label, role = "metrics", "GPU metrics", Role.PLANNER
    about = "The text that dcgm-exporter serves at /metrics. The export has each GPU's last reading."
    formats = (Format("GPU readings", COLUMNS),)
    asks_for = ("site",)
    edits_records = False
    shown = ("time", "host", "gpu", "profile", "compute_percent", "memory_gb", "power_watts", "counts_for")
    examples = ({"gpu": "GPU-example", "compute_percent": 12, "memory_gb": 9, "host": "example-node"},)

    def begin(self) -> None:
        self.readings: list[Reading] = []
        self.numbers: dict[tuple[str, int], int] = {}
        self.undated: set[str] = set()
        self.expositions: set[str] = set()
        self.points: list[Point] | None = None
        self.site_id: int | None = None

    def convert(self, part: UnpackedFile) -> Sheet | None:
        if not is_exposition(part.head):
            return None
        with part.open_text() as file:
            found = read_exposition(file)
        if found.samples > settings.MAX_FILE_ROWS:
            raise too_many_rows(part.name)
        for number, fault in found.faults:
            self.report.error(fault, sheet=part.name, row=number)
        for number, fault in found.impossible:
            self.report.skip(fault, sheet=part.name, row=number)
        if not found.scrapes:
            cause = "".join(f" Line {number}: {fault}" for number, fault in found.impossible[:1])
            raise Unreadable(f"{part.name} has no readable line of {', '.join(UNITS)}.{cause}")
        self.expositions.add(part.name)
        self.report.format = "dcgm-exporter"
        self.report.rows += found.samples - len(found.scrapes)  # A GPU's lines become one row.
        rows = [
            _cells(each.labels, each.at, compute_in(each.values), *map(each.values.get, (MEMORY, POWER)))
            for each in found.scrapes
        ]
        return Sheet.of_records(part.name, rows, [each.line for each in found.scrapes])

    def read(self, table: Table) -> None:
        if name := self.options.site:
            if not (site := Site.objects.filter(Q(slug=name) | Q(name__iexact=name)).first()):
                raise Unreadable(f"There is no site “{name}”.")
            self.site_id = site.pk
        table.is_machine_made = table.sheet.name in self.expositions
        for row in table:
            if reading := self._reading(row):
                self.readings.append(reading)
                self.numbers.setdefault((reading.labels.key, reading.at // TICK), row.number)

    def _reading(self, row: Row) -> Reading | None:
        names = (each.name for each in fields(Labels))
        labels = Labels(**{name: row.text(name, required=name == "gpu", limit=253) for name in names})
        when = row.time("time")
        percent, memory, power = (_number(row, key) for key in HIGHEST)
        at = instant(when or self.now)
        if at > instant(self.now) + HOUR:
            row.error("time", f"{to_datetime(at):%Y-%m-%d %H:%M} UTC is in the future.")
        if len(labels.instance) > 20 or bool(labels.instance) != bool(labels.profile) or not labels.size:
            row.error("profile", "A MIG instance needs its id, and a profile such as 1g.10gb.")
        if row.failed:
            return None
        if at < kept_since(self.now):
            row.skip(f"Measurements are kept for {settings.METRIC_DAYS} days, and it is older.")
            return None
        if when is None:
            self.undated.add(labels.key)
        return Reading(labels, at, None if percent is None else percent / 100, memory, power)

    def before_applying(self) -> None:
        """Attributing is the slow part, and needs no lock."""
        self.points = points_of(self.readings, self.site_id)

    def compare(self) -> None:
        points = points_of(self.readings, self.site_id) if self.points is None else self.points
        mark_known(points)
        if self.undated:
            self.report.note(
                "This file has been imported before. Readings without a time count only once."
                if self.is_repeat
                else "Readings without a time are taken as of now. Each stands for five minutes."
            )
        names = _names({point.attribution.owner for point in points[:MOST_LISTED] if point.attribution})
        for point in points:
            point.is_new &= not (self.is_repeat and point.key in self.undated)
            shown = _shown(point, names) if len(self.report.records) < MOST_LISTED else {}
            outcome: Outcome = "new" if point.is_new else "unchanged"
            self.report.record(outcome, self.numbers[point.key, point.tick], **shown)
        owners = Counter(point.attribution.owner for point in points if point.attribution)
        self.report.summary |= {
            "gpus": len({reading.labels.gpu for reading in self.readings}),
            "attributed": sum(times for owner, times in owners.items() if owner.run_id),
        }
        if unknown := owners[Owner()]:
            self.report.note(
                f"{count(unknown, 'reading')} will count for no run and no pool: the host is no single node "
                "or rental that gpuplan knows."
            )

    def apply(self) -> None:
        record(self.points or [], now=self.now)
        self.report.links[reverse("efficiency")] = "See the use"

    @classmethod
    def export(cls, user: User) -> Iterator[dict[str, object]]:
        for latest in Meter.objects.order_by("key").values_list("latest", flat=True):
            yield _cells(**latest | {"labels": Labels(**latest["labels"])})


def _cells(
    labels: Labels,
    at: Instant | None,
    compute: float | None,
    memory_gb: float | None,
    power_watts: float | None,
) -> dict[str, Any]:
    numbers = zip(HIGHEST, (compute and compute * 100, memory_gb, power_watts), strict=True)
    return {
        **asdict(labels),
        "time": at and to_datetime(at).isoformat(),
        **{key: None if value is None else Decimal(str(round(value, 4))) for key, value in numbers},
    }


def _number(row: Row, key: str) -> float | None:
    if (value := row.number_in(key, {"memory_gb": "gb", "compute_percent": "percent"}.get(key, ""))) is None:
        return None
    if not 0 <= value <= HIGHEST[key]:
        row.error(key, f"It must be from 0 to {HIGHEST[key]:,}.")
    return float(value)


def _names(owners: set[Owner]) -> dict[Owner, str]:
    runs = Run.objects.filter(pk__in={owner.run_id for owner in owners}).select_related("job")
    rentals = Rental.objects.filter(pk__in={owner.rental_id for owner in owners})
    pools = Pool.objects.filter(pk__in={owner.pool_id for owner in owners})
    names = {Owner(run_id=run.pk): str(run.job) for run in runs}
    names |= {Owner(rental_id=rental.pk): f"{rental}, outside runs" for rental in rentals}
    return names | {Owner(pool_id=pool.pk): f"{pool}, outside runs" for pool in pools}


def _shown(point: Point, names: dict[Owner, str]) -> dict[str, Any]:
    last = point.readings[-1]
    found = point.attribution
    if found:
        counts_for = f"{names[found.owner]} (by {found.basis})" if found.owner in names else "An unknown host"
    elif last.compute is None:
        counts_for = "Nothing: no compute is given"
    else:
        counts_for = "Its MIG instances count instead"
    cells = _cells(last.labels, last.at, last.compute, last.memory_gb, last.power_watts)
    numbers = {key: float(cells[key]) for key in HIGHEST if cells[key] is not None}
    return cells | numbers | {"run": found and found.owner.run_id, "counts_for": counts_for}
