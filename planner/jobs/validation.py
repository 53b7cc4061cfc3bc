"""What makes a job valid, whichever way it comes in."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from itertools import chain
from typing import Any, Self

from django.core.exceptions import ObjectDoesNotExist, ValidationError
from django.db.models import QuerySet

from core.errors import Conflict
from core.models import User
from core.slots import instant, round_up, to_datetime
from fleet.dominated_pools import PoolFilter
from fleet.models import Site
from fleet.models.hardware import MAX_GPUS
from fleet.selectors import load_fleet
from fleet.snapshot import Fleet
from planner.jobs.fields import RELATIONS, SHAPE_FIELDS, is_resized, values_of
from planner.jobs.forecasts import Forecaster
from planner.jobs.inference import all_day, clean_profile
from planner.jobs.launch_validation import clean_launch_record, is_text
from planner.jobs.workflow_validation import clean_recurrence
from planner.models import Job, PlanningRules
from planner.plans.snapshots import job_snapshot, wanted_by
from planner.scheduling.eligibility import blocker
from planner.scheduling.snapshot import JobSnapshot
from planner.states import KINDS_WITH_DEADLINE, Kind
from planner.teams.snapshots import member_limits

RECENT_JOBS = 200
MAX_COMMAND_LENGTH = 20_000


@dataclass(frozen=True)
class JobRelations:
    """A job's many-to-many relations, which can be saved only after the job."""

    sites: Sequence[Site]
    data_sites: Sequence[Site]
    after: Sequence[Job] = ()

    @classmethod
    def of(cls, job: Job, related: Mapping[str, Iterable[Any]] | None = None) -> Self:
        """The relations in `related`, and the others as stored."""
        stored = {name: getattr(job, name).all() if job.pk else () for name in RELATIONS}
        return cls(**{name: list(rows) for name, rows in (stored | dict(related or {})).items()})

    def add_to(self, job: Job) -> None:
        """Link a new job. Its empty relations count as prefetched, which spares a query for each read."""
        prefetched = vars(job).setdefault("_prefetched_objects_cache", {})
        for name, rows in vars(self).items():
            if rows:
                getattr(job, name).add(*rows)
            else:
                prefetched[name] = _no_rows(name)


@cache
def _no_rows(relation: str) -> QuerySet[Any]:
    rows: QuerySet[Any] = getattr(Job, relation).field.related_model.objects.none()
    list(rows)  # Even an empty query is compiled, unless it has been evaluated.
    return rows


def clean_job(
    job: Job, stored: Job | None, *, by: User | None, now: datetime, forecaster: Forecaster | None = None
) -> None:
    """Validate the job by itself, and forecast its work. Raises ValidationError, by field."""
    job.clean_fields(exclude=["team", "gpu_type", "window", "submitted_by"])  # Found a moment ago.
    job.gpu_choices, job.regions = job.gpu_choices or [], job.regions or []
    errors = clean_launch_record(job, stored, by)
    if job.gpu_type and job.gpu_type.speed is None:
        errors["gpu_type"] = f"{job.gpu_type} has no speed yet, so the job's work is unknown."
    if by and not by.sees_team(job.team_id):
        errors["team"] = "You can submit jobs only for your own teams."
    if by and not by.is_planner and job.value != (stored.value if stored else None):
        errors["value"] = "Only planners may change a job's value."
    if not _is_command(job.command):
        most = MAX_COMMAND_LENGTH
        errors["command"] = f"Give a line of text or a list of texts, of at most {most:,} characters."
    errors |= _clean_preemptible(job, stored)
    errors |= clean_recurrence(job, stored, now)
    errors |= _clean_inference(job, stored, now) if job.kind == Kind.INFERENCE else _clean_work(job)
    if job.deadline and job.deadline <= now and (stored is None or stored.deadline != job.deadline):
        errors["deadline"] = "This time has passed."
    elif job.deadline and job.not_before and job.deadline <= job.not_before:
        errors["deadline"] = "The deadline must be after the earliest start."
    if errors:
        raise ValidationError(errors)
    if job.project and job.project != (stored and stored.project):
        job.project = _known_spelling(job)
    if job.kind != Kind.INFERENCE and (stored is None or is_resized(job, stored)):
        if stored and values_of(job, SHAPE_FIELDS) != values_of(stored, SHAPE_FIELDS):
            job.chosen_gpus = None
        (forecaster or Forecaster()).apply(job)
        done = sum(stored.runs.values_list("work_kept", flat=True)) if stored else 0
        if done >= job.work:  # It has outlasted the forecast already, and is not complete.
            job.expected_hours, job.work = job.hours or job.expected_hours, job.stated_work or done + job.work


def missing_fields(kind: str, values: Mapping[str, Any]) -> dict[str, str]:
    """What a job of this kind needs and lacks, with the message for each."""
    errors = {}
    if kind != Kind.INFERENCE and values.get("gpus") is None and not values.get("gpu_choices"):
        errors["gpus"] = "This field is required."
    if kind in KINDS_WITH_DEADLINE and not any(map(values.get, ("deadline", "urgent", "cron"))):
        errors["deadline"] = f"{Kind(kind).label} needs a deadline, unless it is urgent."
    return errors


def snapshot_of(job: Job, relations: JobRelations) -> JobSnapshot:
    """The job as scheduling sees it. An inference profile counts as its busiest block."""
    if job.is_profile:
        job = copy(job)
        job.throughput = max(block["gpus"] for block in job.profile or []) * job.named_speed
    sites, data_sites = ([site.pk for site in each] for each in (relations.sites, relations.data_sites))
    limits = member_limits(team=job.team_id, user=job.submitted_by_id) if job.submitted_by_id else {}
    return job_snapshot(job, sites, data_sites, PlanningRules.load(), limits)


def refuse_if_impossible(
    job: Job, relations: JobRelations, now: datetime, fleets: dict[PoolFilter, Fleet]
) -> None:
    """Raises ValidationError if no pool can run the job. `fleets` keeps what was loaded, for the next job."""
    needs = snapshot_of(job, relations)
    if (wanted := wanted_by([needs])) not in fleets:
        fleets[wanted] = load_fleet(now, now, wanted, all_nodes=False)
    if reason := blocker(needs, fleets[wanted], instant(now)):
        raise ValidationError(f"No pool can run this job. {reason}", code="no_pool")


def reload_related(job: Job, relations: JobRelations) -> None:
    """Read again what a new job refers to, as it was validated before the lock. Raises Conflict."""
    speed = job.named_speed
    for row in filter(None, [job.team, job.gpu_type, job.window, *chain(*vars(relations).values())]):
        try:
            row.refresh_from_db()
        except ObjectDoesNotExist:
            raise Conflict(f"{row} has just been deleted.", code="stale") from None
    job.work *= job.named_speed / speed


def _known_spelling(job: Job) -> str:
    """A project that differs from one of its team's latest only in case is that project."""
    latest = Job.objects.filter(team=job.team_id, group=None).exclude(pk=job.pk or 0)
    known = latest.values_list("project", flat=True)[:RECENT_JOBS]
    return next((name for name in known if name.casefold() == job.project.casefold()), job.project)


def _is_command(command: object) -> bool:
    if command is None:
        return True
    parts = command if isinstance(command, list) else [command]
    return all(map(is_text, parts)) and len(str(parts)) <= MAX_COMMAND_LENGTH


def _clean_preemptible(job: Job, stored: Job | None) -> dict[str, str]:
    """A new job that does not say gets its team's default, and an edited one stays as it is."""
    if job.preemptible is None:
        by_default = job.checkpointable and job.team.preemptible_by_default
        job.preemptible = stored.preemptible if stored else by_default
    if job.preemptible and job.kind == Kind.INFERENCE:
        return {"preemptible": "Online inference is never preempted."}
    if job.preemptible and job.is_external:
        return {"preemptible": "It was submitted straight to a scheduler, so gpuplan cannot stop it."}
    if job.preemptible and not job.checkpointable:
        return {"preemptible": "Only a checkpointable job can be preemptible: others would lose their work."}
    return {}


def _clean_work(job: Job) -> dict[str, str]:
    errors = missing_fields(job.kind, vars(job))
    if job.gpu_choices:
        job.gpus = job.gpus or job.gpu_choices[0]
        if job.gpus not in job.gpu_choices:
            errors["gpus"] = "This is the size that the estimate is for, so it must be one of the choices."
        if job.gpu_choices[-1] > MAX_GPUS:
            errors["gpu_choices"] = f"A job has at most {MAX_GPUS:,} GPUs."
    if job.profile is not None:
        errors["profile"] = "Only online inference has a profile."
    if job.gpu_share is not None and max([job.gpus or 1, *job.gpu_choices]) != 1:
        errors["gpu_share"] = "Only a job on one GPU can ask for part of it. For many such jobs, use a sweep."
    return errors


def _clean_inference(job: Job, stored: Job | None, now: datetime) -> dict[str, str]:
    """Returns the errors by field. GPUs without a profile apply all day, and hours give the end."""
    errors = {}
    if job.gpus and job.profile not in (None, stored and stored.profile):
        errors["gpus"] = "Give either GPUs for the whole day or a profile."
    elif job.gpus:
        job.profile = all_day(job.gpus)
    if job.hours:
        start = to_datetime(round_up(instant(max(now, job.not_before or now))))
        end = to_datetime(round_up(instant(start + timedelta(hours=job.hours))))
        job.deadline = min(job.deadline or end, end)
    job.gpus = job.hours = None
    try:
        job.profile = clean_profile(job.profile)
    except ValidationError as error:
        errors["profile"] = " ".join(error.messages)
    if job.count > 1:
        errors["count"] = "Online inference cannot be a sweep."
    if job.gpu_choices:
        errors["gpu_choices"] = "Online inference gets the GPUs that its profile needs."
    if job.checkpointable:
        errors["checkpointable"] = "Online inference never pauses and never uses spot."
    if job.gpu_share is not None:
        errors["gpu_share"] = "Online inference gets whole GPUs."
    if job.window:
        errors["window"] = "Online inference runs when its profile says."
    job.urgent = job.important = False  # It comes before both anyway.
    return errors
