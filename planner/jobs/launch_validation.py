"""Validates what a job needs to be launched: its locations, environment, script and array."""

import re
from collections.abc import Sequence

from django.db.models import Q

from core.imports.errors import BadValue
from core.models import User
from fleet.backends.interface import USERS_FOLDER
from fleet.backends.launch import split_script
from fleet.backends.locations import clean_location, is_under
from fleet.backends.slurm.sbatch import directives
from fleet.backends.slurm.sbatch.arrays import array_from
from fleet.backends.slurm.sbatch.size import size_from
from fleet.backends.slurm.sbatch.times import limit_minutes
from fleet.isolation import prefixes_of_others
from fleet.models import StorageRoot
from planner.jobs.models import LOCATIONS, MAX_SWEEP, SECRET_PREFIX
from planner.models import Job

VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,99}")
SECRET_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
SOUNDS_SECRET = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|CREDENTIALS|(API|ACCESS|PRIVATE|SECRET)_?KEY)$", re.I
)
MAX_ENVIRONMENT_LENGTH = 10_000
# Whoever changes one of these decides what is done under the job's Unix user.
DECIDE_WHAT_RUNS = (
    *("command", "batch_script", "environment", "working_directory", "image", "name", "team", *LOCATIONS),
)


def clean_launch_record(job: Job, stored: Job | None, by: User | None) -> dict[str, str]:
    """Normalises the job's locations, script and array, and returns the errors by field."""
    job.environment = {} if job.environment is None else job.environment
    errors = {"environment": fault} if (fault := _environment_fault(job.environment)) else {}
    for name in LOCATIONS:
        if text := getattr(job, name):
            try:
                setattr(job, name, location := clean_location(text))
            except ValueError as error:
                errors[name] = str(error)
                continue
            is_as_stored = stored and (getattr(stored, name), stored.team_id) == (location, job.team_id)
            if not is_as_stored and (fault := location_fault(location, job.team_id)):
                errors[name] = fault
    if stored and stored.team_id != job.team_id and _has_files_of_its_team(stored):
        errors["team"] = f"Its run or its checkpoints belong to {stored.team}. Submit a new job instead."
    if job.useless_after_deadline and not (job.deadline or job.cron):
        errors["useless_after_deadline"] = "It has no deadline."
    if job.working_directory and not (job.working_directory[0] == "/" and is_text(job.working_directory)):
        errors["working_directory"] = "Give a path that begins with /."
    errors |= _clean_script(job) | _clean_array(job, stored)
    return errors | (_changes_under_another_user(job, stored, by) if stored and by else {})


def script_text(job: Job) -> str:
    return split_script(job.command or "")[0]


def _clean_script(job: Job) -> dict[str, str]:
    if not job.batch_script:
        return {}
    if not (job.command and isinstance(job.command, str | list) and is_text(script_text(job))):
        return {"batch_script": "The command must be the script's text, or a list of that and its arguments."}
    text, arguments = split_script(job.command)
    text = directives.normalised(text)
    job.command = [text, *arguments] if arguments else text
    try:
        options = directives.options_in(text)
        size_from(options)
        if "time" in options:
            options["time"].parsed(limit_minutes)
    except BadValue as error:
        return {"command": str(error)}
    return {}


def _clean_array(job: Job, stored: Job | None) -> dict[str, str]:
    """An array gives the size of a sweep, and with % the number of its jobs that may run at once."""
    if stored and stored.array != job.array:
        return {"array": "This cannot be changed. Duplicate the job instead."}
    if stored or not job.array:
        return {}
    try:
        array = array_from(job.array, MAX_SWEEP)
    except BadValue as error:
        return {"array": str(error)}
    if job.count not in (1, len(array.indexes)):
        return {"count": f"The array has {len(array.indexes):,} indexes."}
    job.array, job.count = array.spans, len(array.indexes)
    job.max_running = job.max_running or array.max_running
    return {}


def member_numbers(sweep: Job) -> Sequence[int]:
    """The numbers in the names of a sweep's jobs."""
    return array_from(sweep.array, MAX_SWEEP).indexes if sweep.array else range(1, sweep.count + 1)


def _changes_under_another_user(job: Job, stored: Job, by: User) -> dict[str, str]:
    owner = stored.submitted_by
    if not (owner and owner.unix_user and owner != by):
        return {}
    fault = f"The job runs as the Unix user of {owner}, so only {owner} can change this."
    return {name: fault for name in DECIDE_WHAT_RUNS if getattr(job, name) != getattr(stored, name)}


def _has_files_of_its_team(job: Job) -> bool:
    return job.launches.filter(Q(closed_at=None) | Q(checkpoint_at__isnull=False)).exists()


def location_fault(location: str, team_id: int) -> str:
    if top_folder(location, team_id):
        return ""
    roots = [root for root in StorageRoot.objects.all() if is_under(location, root.location)]
    root = max(roots, key=lambda root: len(root.location), default=None)
    if root and root.team_id in (None, team_id):
        folder = _folder_in(root, location)
        return f"{folder} holds other teams' files. Name a folder of your own under {root}."
    known = StorageRoot.objects.filter(Q(team=None) | Q(team=team_id)).values_list("location", flat=True)
    allowed = ", ".join(known[:10]) or "there is none yet"
    return f"{location} is not under a storage root that an admin has set for this team: {allowed}."


def top_folder(location: str, team_id: int) -> str:
    """The widest folder around it that the team may use: its own root, or one at the top of a common root.

    A container mounts that, since anything deeper could be a job's link to another team's folder.
    Empty if there is none.
    """
    roots = sorted(StorageRoot.objects.all(), key=lambda root: len(root.location))
    reserved = {".gpuplan", ".gpuplan-jobs", ".work", USERS_FOLDER, *prefixes_of_others(team_id)}
    for root in roots:
        if root.team_id not in (None, team_id) or not is_under(location, root.location):
            continue
        folder = _folder_in(root, location)
        is_reserved = root.team_id is None and folder.rpartition("/")[2].lower() in reserved
        holds_root = any(each.team_id != team_id and is_under(each.location, folder) for each in roots)
        if not (is_reserved or holds_root):
            return folder
    return ""


def _folder_in(root: StorageRoot, location: str) -> str:
    first = location.removeprefix(root.location).strip("/").partition("/")[0]
    return root.location if root.team_id else f"{root.location}/{first}".rstrip("/")


def is_text(value: object) -> bool:
    """Whether it is a string without null characters or lone surrogates, which databases refuse."""
    return isinstance(value, str) and not re.search("[\0\ud800-\udfff]", value)


def _environment_fault(environment: object) -> str:
    if not isinstance(environment, dict) or not all(isinstance(each, str) for each in environment.values()):
        return "Give names with texts as their values."
    if len(str(environment)) > MAX_ENVIRONMENT_LENGTH:
        return f"It is longer than the limit of {MAX_ENVIRONMENT_LENGTH:,} characters."
    for name, value in environment.items():
        if not VARIABLE.fullmatch(name):
            return f"{name!r} is no name for a variable: use letters, digits and underscores."
        if name.startswith(("GPUPLAN_", "RUNPOD_")):
            return f"{name} is set by gpuplan or the provider."
        if not is_text(value):
            return f"The value of {name} is not text."
        if value.startswith(SECRET_PREFIX):
            if len(value) > 63 or not SECRET_NAME.fullmatch(value.removeprefix(SECRET_PREFIX)):
                return f"The name of {name}'s secret may have small letters, digits and hyphens."
        elif SOUNDS_SECRET.search(name):
            return f"{name} looks like a secret, and those are never stored. Write {SECRET_PREFIX}its-name."
    return ""
