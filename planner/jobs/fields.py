"""How each field that users give a job behaves. The form, API, importer, groups and snapshot derive from it.

An editable field of `Job` that is not declared here has the defaults of `JobField`.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import Any

from planner.jobs.models import DISKS, LAUNCH_RECORD, Job
from planner.states import KINDS_WITH_DEADLINE, Kind

RELATIONS = ("sites", "data_sites", "after")
SIZED = tuple(kind for kind in Kind if kind != Kind.INFERENCE)


class Section(Enum):
    """A part of the job form."""

    KIND = auto()
    FIRST = auto()
    MORE = auto()
    RUNNING = auto()
    WORKFLOW = auto()
    LAUNCH = auto()


class Edit(Enum):
    BEFORE_START = auto()  # The job is planned again.
    ANY_TIME = auto()  # Likewise, but also once it has started.
    UNPLANNED = auto()  # At any time, and its placement stays valid.


@dataclass(frozen=True)
class JobField:
    name: str
    section: Section = Section.MORE
    kinds: Collection[Kind] = tuple(Kind)  # The form shows it for these.
    edit: Edit = Edit.BEFORE_START
    is_inherited: bool = True  # by the members of a group
    is_imported: bool = True  # Job sheets have a column for it.


# In the order of the form.
_DECLARED = [
    JobField("kind", Section.KIND),
    JobField("name", Section.FIRST, edit=Edit.UNPLANNED, is_inherited=False),
    JobField("team", Section.FIRST),
    JobField("gpus", Section.FIRST, SIZED),
    JobField("gpu_type", Section.FIRST),
    JobField("hours", Section.FIRST, SIZED, Edit.ANY_TIME),
    JobField("profile", Section.FIRST, [Kind.INFERENCE], is_inherited=False),
    JobField("gpu_step", Section.FIRST, [Kind.INFERENCE]),
    JobField("project", Section.FIRST, edit=Edit.UNPLANNED),
    JobField("deadline", Section.FIRST, KINDS_WITH_DEADLINE, Edit.ANY_TIME),
    JobField("important", Section.FIRST, KINDS_WITH_DEADLINE, Edit.ANY_TIME),
    JobField("urgent", Section.FIRST, KINDS_WITH_DEADLINE, Edit.ANY_TIME),
    JobField("asynchronous", Section.FIRST, SIZED, Edit.UNPLANNED),
    JobField("rerunnable", Section.FIRST, SIZED, Edit.UNPLANNED),
    JobField("checkpointable", Section.FIRST, SIZED),
    JobField("preemptible", Section.FIRST, SIZED, Edit.ANY_TIME),
    JobField("gpu_choices", kinds=SIZED),
    JobField("scaling_efficiency", kinds=SIZED),
    JobField("independent_workers", kinds=SIZED),
    JobField("gpu_share", kinds=SIZED),
    JobField("min_memory_gb"),
    JobField("needs_isolation", kinds=SIZED),
    JobField("count", kinds=SIZED, is_inherited=False),
    JobField("max_running", kinds=SIZED, edit=Edit.ANY_TIME),
    JobField("not_before"),
    JobField("platform"),
    JobField("checkpoint_minutes", kinds=SIZED, edit=Edit.ANY_TIME),
    JobField("cost_ceiling"),
    JobField("window", kinds=SIZED),
    JobField("data_gb", kinds=SIZED),
    JobField("data_sites", kinds=SIZED),
    JobField("sites"),
    JobField("regions"),
    JobField("value", kinds=SIZED, edit=Edit.ANY_TIME),
    JobField("scheduler_id", edit=Edit.UNPLANNED, is_inherited=False, is_imported=False),
    *(JobField(name, kinds=SIZED, edit=Edit.UNPLANNED) for name in DISKS),
    JobField("after", Section.WORKFLOW, SIZED, is_imported=False),
    JobField("cron", Section.WORKFLOW, SIZED, is_inherited=False),
    JobField("time_zone", Section.WORKFLOW, SIZED, is_inherited=False),
    JobField("due_hours", Section.WORKFLOW, SIZED, is_inherited=False),
    JobField("repeats_until", Section.WORKFLOW, SIZED, is_inherited=False, is_imported=False),
    JobField("image", Section.LAUNCH, edit=Edit.UNPLANNED),
    JobField("command", Section.LAUNCH, edit=Edit.UNPLANNED),
    *(JobField(name, Section.LAUNCH, SIZED, Edit.UNPLANNED, is_imported=False) for name in LAUNCH_RECORD),
    JobField(
        "useless_after_deadline", Section.LAUNCH, KINDS_WITH_DEADLINE, Edit.UNPLANNED, is_imported=False
    ),
]

# Without the many-to-many relations.
EDITABLE = [field for field in Job._meta.concrete_fields if field.editable and not field.primary_key]
FIELDS = {field.name: field for field in _DECLARED}
FIELDS |= {field.name: JobField(field.name) for field in EDITABLE if field.name not in FIELDS}

UNPLANNED = {name for name, field in FIELDS.items() if field.edit == Edit.UNPLANNED}
EDITABLE_ONCE_STARTED = {name for name, field in FIELDS.items() if field.edit != Edit.BEFORE_START}
INHERITED = [each.attname for each in EDITABLE if FIELDS[each.name].is_inherited]
INHERITED += ["submitted_by_id"]
# The forecast is made anew only when the size changes.
SHAPE_FIELDS = ("gpus", "gpu_choices", "scaling_efficiency")
SIZE_FIELDS = (*SHAPE_FIELDS, "hours", "gpu_type_id")
FORECAST_FIELDS = ("work", "expected_hours", "spread", "chosen_gpus")


def values_of(job: Job, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(job, name) for name in names}


def is_resized(job: Job, stored: Job) -> bool:
    return values_of(job, SIZE_FIELDS) != values_of(stored, SIZE_FIELDS)


def member_of(group: Job, *, now: datetime, **fields: Any) -> Job:
    """An unsaved member of a sweep, a recurring job or an inference profile, with the inherited fields."""
    return Job(**values_of(group, [*INHERITED, *FORECAST_FIELDS]) | fields, group=group, submitted_at=now)
