"""Imports job lists, through the same rules as the form and the API."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models

from core.dates import END_FIELDS
from core.fields import ExactDecimalField, ListField
from core.imports.errors import BadValue
from core.imports.formats import Column, Format, plain
from core.imports.importers import Importer
from core.imports.report import Outcome
from core.imports.tables import Row, Table
from core.models import Installation, Role, Team, User
from fleet.importers.names import GpuNames
from fleet.models import Platform, Window
from fleet.selectors import usable_sites
from planner.jobs import services
from planner.jobs.fields import EDITABLE, FIELDS
from planner.jobs.forecasts import Forecaster
from planner.jobs.inference import all_day, profile_from_text, profile_text
from planner.jobs.limits import check_limits
from planner.jobs.models import DISKS
from planner.jobs.selectors import changeable_jobs
from planner.jobs.validation import JobRelations, clean_job, refuse_if_impossible
from planner.jobs.workflow_validation import check_priority
from planner.models import Job
from planner.plans.snapshots import IS_OPEN
from planner.states import Kind

REPORTED = (
    *("name", "kind", "gpus", "gpu_share", "needs_isolation", "hours", "deadline", "not_before", "count"),
    *("cost_ceiling", "data_gb", "important", "urgent", "asynchronous", "rerunnable", "checkpointable"),
    "preemptible",
)
# Their order, help texts and other headers. The remaining fields of a job follow under their own names.
DESCRIBED = (
    Column("name", "With the team, it tells whether gpuplan has the job already.", ("job", "job name"), True),
    Column("team", "Its name or short name.", (), True),
    Column("kind", "inference, training, finetune, batch or experiment.", ("type", "job type", "Art"), True),
    Column("project"),
    Column("gpus", "", ("num GPUs", "GPU count")),
    Column("gpu_type", "What GPUs and hours are for. Empty: A100.", ("GPU", "GPU model")),
    Column(
        "hours", "Or with a unit: 90 min. Empty: no estimate.", ("duration", "run time", "Stunden", "Dauer")
    ),
    Column("deadline", "A date means the end of that day.", ("due", "due date", "Frist")),
    Column("not_before", "", ("earliest start", "release", "start")),
    Column("important", "yes or no, like the next four."),
    Column("urgent", "", ("dringend",)),
    Column("asynchronous", "Nobody waits for its result."),
    Column("rerunnable", "It is safe to run again.", ("safe to rerun",)),
    Column("checkpointable", "It may pause, and use spot.", ("checkpoints", "checkpoint")),
    Column("preemptible", "It yields to urgent work. Empty: the team's default."),
    Column("checkpoint_minutes"),
    Column("count", "More than 1 is a sweep."),
    Column("gpu_choices", "Sizes that it can run at: 32, 64, 128.", ("sizes",)),
    Column("min_memory_gb", "", ("memory", "min memory")),
    Column("gpu_share", "Of one GPU's compute, such as 0.25. Empty: whole GPUs."),
    Column("needs_isolation", "yes: it shares a GPU only through MIG.", ("isolation",)),
    Column("platform", "any, cuda or rocm. Empty: that of the GPU type."),
    Column("sites", "Where it may run, with commas between."),
    Column("regions", "Residency regions that it is held to, such as EU.", ("residency",)),
    Column("data_sites", "Where its data is.", ("replicas",)),
    Column("data_gb", "", ("data size",)),
    *map(Column, DISKS),
    Column("cost_ceiling", "", ("ceiling", "max cost")),
    Column("window", "It runs only inside this named window."),
    Column("profile", "For inference: 06:00 96; 22:00 32."),
    Column("gpu_step", "For inference: GPUs in a replica."),
    Column("value", "For an A100 hour undone; planners only."),
    Column("cron", "It recurs: 30 2 * * *."),
    Column("time_zone", "Of that rule."),
    Column("due_hours", "Each time is due this long after it."),
    Column("image"),
    Column("command", "A line, or a JSON list of arguments."),
)
# What a bare number is in, by the last word of the field's name.
UNITS = {"hours": "hour", "minutes": "minute", "gb": "gb"}


def _columns() -> Iterator[Column]:
    described = {column.key for column in DESCRIBED}
    others = [Column(name) for name, each in FIELDS.items() if each.is_imported and name not in described]
    for column in (*DESCRIBED, *others):
        match Job._meta.get_field(column.key):
            case models.IntegerField() | models.FloatField() | ExactDecimalField():
                yield replace(column, holds="number")
            case models.DateTimeField():
                yield replace(column, holds="time")
            case _:
                yield column


SHEET = Format("Job sheet", tuple(_columns()))
KINDS = {plain(name): kind.value for kind in Kind for name in (kind.value, str(kind.label))}
PLATFORMS = {name: name for name in ("any", *Platform.values)}
SITE_LISTS = ("sites", "data_sites")
EXAMPLE = {"team": "example-team", "gpu_type": "H100"}
FINETUNING = EXAMPLE | {"name": "Example fine-tuning", "kind": "finetune", "gpus": 64, "hours": 6}
TRAINING = EXAMPLE | {"name": "Example training", "kind": "training", "gpus": 256, "hours": 40}


class JobImporter(Importer):
    kind = "jobs"
    label = "Jobs"
    role = Role.MEMBER
    about = "A row for each job. One that gpuplan has already, by team and name, is edited."
    formats = (SHEET,)
    shown = ("name", "team", "kind", "gpus", "gpu_type", "hours", "deadline")
    examples = (
        FINETUNING | {"deadline": "2099-01-31 18:00"},
        TRAINING | {"checkpointable": True},
    )

    def begin(self) -> None:
        self.entries: list[tuple[Row, dict[str, Any], dict[str, Any]]] = []
        self.fleets: dict[Any, Any] = {}
        self.forecaster = Forecaster()
        self.gpu_names = GpuNames(self.report)
        self.currency = Installation.load().currency
        self.known: dict[str, dict[str, Any]] = {
            "team": {plain(name): team for team in Team.objects.all() for name in (team.name, team.slug)},
            "site": {plain(name): site for site in usable_sites() for name in (site.name, site.slug)},
            "window": {plain(window.name): window for window in Window.objects.all()},
        }

    def read(self, table: Table) -> None:
        for row in table:
            values = {key: value for key, value in self._values(row).items() if table.has(key)}
            related = {
                key: [self._named(row, key, "site", name) for name in row.words(key)]
                for key in SITE_LISTS
                if table.has(key)
            }
            if not row.failed:
                self.entries.append((row, values, related))
            if len(self.entries) > settings.MAX_PLAN_JOBS:
                raise ValidationError(f"The file has more than the limit of {settings.MAX_PLAN_JOBS:,} jobs.")

    def compare(self) -> None:
        """Pairs rows with stored jobs of the same team and name, those that are unchanged first.

        A member's rows pair only with their own jobs: a colleague may use the same name.
        """
        self.new: list[tuple[Job, JobRelations]] = []
        self.edited: list[tuple[Job, JobRelations]] = []
        stored = defaultdict(list)
        rows = changeable_jobs(self.by) if self.by else Job.objects.select_related("team", "gpu_type")
        rows = rows.filter(group=None, name__in={values["name"] for _, values, _ in self.entries})
        for job in rows.prefetch_related(*SITE_LISTS).order_by("pk"):
            stored[job.team_id, job.name].append(job)
        others = []
        for row, values, related in self.entries:
            same_name = stored[values["team"].pk, values["name"]]
            if same := next((job for job in same_name if self._is_same(job, values, related)), None):
                same_name.remove(same)
                self._record("unchanged", row, same)
            else:
                others.append((row, values, related))
        for row, values, related in others:
            same_name = stored[values["team"].pk, values["name"]]
            if earlier := next((job for job in same_name if job.is_open), None):
                same_name.remove(earlier)
            self._check(row, earlier, values, related)
        self.report.records.sort(key=lambda record: record["row"])
        try:
            check_limits([*self.new, *self.edited], now=self.now)
            check_priority([(job, None) for job, _ in self.new], by=self.by, now=self.now)
        except ValidationError as error:
            self.report.error(" ".join(error.messages))

    def apply(self) -> None:
        services.jobs_add(self.new, by=self.by, now=self.now)
        services.jobs_edit(self.edited, by=self.by, now=self.now)

    @classmethod
    def export(cls, user: User) -> Iterator[dict[str, object]]:
        """The open jobs that the user could change by importing the file again."""
        jobs = changeable_jobs(user).filter(IS_OPEN, group=None).select_related("window")
        for job in jobs.prefetch_related(*SITE_LISTS).order_by("pk"):
            row = {column.key: getattr(job, column.key) for column in SHEET.columns}
            row |= {key: ", ".join(site.slug for site in getattr(job, key).all()) for key in SITE_LISTS}
            row |= {key: ", ".join(map(str, row[key])) for key in ("gpu_choices", "regions")}
            row |= {key: str(row[key] or "") for key in ("gpu_type", "window")}
            row |= {"team": job.team.slug, "profile": profile_text(job.profile or [], "; ")}
            row["command"] = json.dumps(job.command) if isinstance(job.command, list) else job.command
            yield row

    def _values(self, row: Row) -> dict[str, Any]:
        window = row.text("window")
        values = {
            "name": row.text("name", required=True, limit=200),
            "team": self._named(row, "team", "team", row.text("team", required=True)),
            "kind": row.choice("kind", KINDS, required=True),
            "gpu_type": row.read("gpu_type", self._gpu_type),
            "platform": row.choice("platform", PLATFORMS),
            "window": self._named(row, "window", "window", window) if window else None,
            "profile": row.read("profile", _profile),
            "command": _command(row),
        }
        for field in EDITABLE:
            if FIELDS[field.name].is_imported and field.name not in values:
                value = self._by_type(row, field)
                values[field.name] = field.get_default() if value is None else value
        return values

    def _by_type(self, row: Row, field: "models.Field[Any, Any]") -> Any:
        key = field.name
        unit = UNITS.get(key.rpartition("_")[2], "")
        match field:
            case models.BooleanField():
                return None if field.null and not row.text(key) else row.flag(key)
            case models.IntegerField():
                return row.whole(key, unit)
            case models.FloatField():
                number = row.number_in(key, unit)
                return None if number is None else float(number)
            case ExactDecimalField():
                return self._money(row, key)
            case models.DateTimeField():
                return row.time(key, is_end=key in END_FIELDS)
            case ListField():
                return row.read(key, partial(_listed, field))
            case _:
                return row.text(key, limit=field.max_length or 100)

    def _named(self, row: Row, key: str, noun: str, name: str) -> Any:
        found = self.known[noun].get(plain(name))
        if name and found is None:
            known = ", ".join(list(dict.fromkeys(map(str, self.known[noun].values())))[:20]) or "none"
            row.error(key, f"There is no {noun} “{name}”. Known: {known}.")
        return found

    def _gpu_type(self, cell: object) -> Any:
        if (gpu_type := self.gpu_names.gpu_type(str(cell)[:100])).speed is None:
            raise BadValue("it is not a GPU type that has a speed")
        return gpu_type

    def _money(self, row: Row, key: str) -> Any:
        amount = row.amount(key)
        if amount and amount.measure.currency.replace("$", "USD") not in ("", self.currency):
            row.error(key, f"Plans are made in {self.currency}, so give it in {self.currency}.")
        return amount.value if amount else None

    def _is_same(self, job: Job, values: dict[str, Any], related: dict[str, Any]) -> bool:
        has_values = all(getattr(job, key) == value for key, value in _as_edit(job, values).items())
        return has_values and all(set(getattr(job, key).all()) == set(related[key]) for key in related)

    def _check(self, row: Row, stored: Job | None, values: dict[str, Any], related: dict[str, Any]) -> None:
        job = copy(stored) if stored else Job(submitted_by=self.by, submitted_at=self.now)
        for key, value in (_as_edit(stored, values) if stored else values).items():
            setattr(job, key, value)
        relations = JobRelations.of(job, related)
        try:
            clean_job(job, stored, by=self.by, now=self.now, forecaster=self.forecaster)
            if stored:
                services.check_edit(job, stored, relations)
            if not (stored and stored.has_started):
                refuse_if_impossible(job, relations, self.now, self.fleets)
        except ValidationError as error:
            row.refuse(error)
        else:
            (self.edited if stored else self.new).append((job, relations))
            self._record("changed" if stored else "new", row, job)

    def _record(self, outcome: Outcome, row: Row, job: Job) -> None:
        values = {key: getattr(job, key) for key in REPORTED}
        values |= {"team": job.team.slug, "gpu_type": str(job.gpu_type or "A100")}
        self.report.record(outcome, row.number, **values)


def _as_edit(job: Job, values: dict[str, Any]) -> dict[str, Any]:
    """A row's values in the form in which this job has them."""
    if job.is_profile:
        if values.get("gpus") and not values.get("profile"):
            values = values | {"profile": all_day(values["gpus"])}
        dropped = {"gpus", "hours", "important", "urgent", "deadline" if values.get("hours") else ""}
        values = {key: value for key, value in values.items() if key not in dropped}
    if bool(job.preemptible) == values.get("preemptible") or values.get("preemptible") is None:
        values = values | {"preemptible": job.preemptible}
    # A spreadsheet keeps 15 digits.
    numbers = (key for key in ("hours", "data_gb", "gpu_share") if values.get(key) and getattr(job, key))
    rounded = [key for key in numbers if math.isclose(values[key], getattr(job, key))]
    return values | {key: getattr(job, key) for key in rounded}


def _profile(cell: Any) -> Any:
    try:
        return cell if isinstance(cell, list) else profile_from_text(str(cell))
    except ValidationError as error:
        raise BadValue(" ".join(error.messages).rstrip(".")) from None


def _listed(field: ListField, cell: object) -> list[Any]:
    try:
        return field.to_python(cell if isinstance(cell, list) else str(cell).removesuffix(".0"))
    except ValidationError as error:
        raise BadValue(" ".join(error.messages).rstrip(".")) from None


def _command(row: Row) -> Any:
    if isinstance(arguments := row.raw("command"), list):
        return arguments
    line = row.text("command", limit=20_000)
    try:
        return json.loads(line) if re.match(r'\[\s*"', line) else line or None
    except (ValueError, RecursionError):
        return line
