"""Makes a job's fields from what `gpuplan submit` was given: a script, sbatch's options, and fields."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Q, Sum
from django.utils import timezone

from core.imports.errors import BadValue
from core.models import Team, User
from core.text import listing, sample
from fleet.backends.slurm.sbatch import directives
from fleet.backends.slurm.sbatch.arrays import array_from
from fleet.backends.slurm.sbatch.directives import Option, Options
from fleet.backends.slurm.sbatch.forwarding import FEATURE, needs_whole_nodes, passed_on
from fleet.backends.slurm.sbatch.options import FIELDS, FILES, IGNORED, KNOWN
from fleet.backends.slurm.sbatch.size import gpus_from, size_from
from fleet.backends.slurm.sbatch.times import limit_minutes, point_in_time
from fleet.models import Account, GpuType, Pool, Purchase, Tenancy
from planner.jobs.gpu_spellings import GpuSpellings
from planner.jobs.models import MAX_SWEEP
from planner.models import Job
from planner.states import Kind

# From this many GPUs on, a job that does not name its kind is training.
TRAINING_GPUS = 8
WITHOUT_SCRIPT = {*FIELDS, "chdir"}
WAITS_FOR_SUCCESS = ("after", "afterany", "aftercorr", "afterburstbuffer")


@dataclass
class Submission:
    job: dict[str, Any] = field(default_factory=dict)  # as the API takes it
    slurm_only: list[str] = field(default_factory=list)
    ignored: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_submission(
    *,
    script: str | None,
    arguments: Sequence[str],
    options: Sequence[str],
    fields: Mapping[str, Any],
    name: str,
    directory: str,
    by: User,
    now: datetime,
) -> Submission:
    """`fields` win over `options`, and those over the script. Raises ValidationError."""
    reader = _Reader(by, timezone.localtime(now), dict(fields))
    try:
        given = directives.options_from(options)
        if script is not None:
            given = reader.read_script(directives.normalised(script), arguments, given)
        elif foreign := sorted(given.keys() - WITHOUT_SCRIPT):
            raise BadValue(f"--{foreign[0]} is only for a script. Put the command into --wrap.")
        reader.read_options(given, directory)
        return reader.completed(name)
    except BadValue as error:
        raise ValidationError(str(error)) from None


@dataclass
class _Reader:
    user: User
    now: datetime
    fields: dict[str, Any]
    found: Submission = field(default_factory=Submission)
    spellings: GpuSpellings = field(default_factory=GpuSpellings)

    def read_script(self, script: str, arguments: Sequence[str], given: Options) -> Options:
        """Returns all options that count. Those that a launch needs are added to the stored script."""
        own = directives.options_in(script)
        if not (own or script.startswith("#!")):
            raise BadValue("A script begins with #!, and a YAML file's name ends in .yaml.")
        if "command" in self.fields:
            raise BadValue("Give either a script or a command.")
        options = own | given
        if lines := directives.unread_lines(script):
            self.found.notes.append(
                "Only #SBATCH at the start of a line, before the first command, is read. "
                f"Not read: line {sample([str(each) for each in lines[:5]], len(lines))}."
            )
        if self.fields.get("image") and re.search(r"(?m)^[^#\n]*\bsrun\b", script):
            self.found.notes.append("Outside Slurm there is no srun, and the script runs on each machine.")
        kept = {name: each for name, each in given.items() if name == "time" or name not in WITHOUT_SCRIPT}
        script = directives.with_options(script, kept)
        self.found.job |= {"command": [script, *arguments] if arguments else script, "batch_script": True}
        self._read_size(options)
        self._sort_the_rest(options)
        return options

    def read_options(self, options: Options, directory: str) -> None:
        job = self.found.job
        if (name := options.get("job-name")) and name.value:
            job["name"] = name.value
        if (limit := options.get("time")) and (minutes := limit.parsed(limit_minutes)):
            job["hours"] = minutes / 60
        for option, target in (("begin", "not_before"), ("deadline", "deadline")):
            if option in options:
                read = partial(point_in_time, now=self.now, is_end=option == "deadline")
                job[target] = options[option].parsed(read).isoformat(timespec="seconds")
        if "array" in options:
            array = options["array"].parsed(partial(array_from, most=MAX_SWEEP))
            job |= {"array": array.spans, "count": len(array.indexes)}
            job |= {"max_running": array.max_running} if array.max_running else {}
        if "account" in options and "team" not in self.fields:
            self._read_account(options["account"])
        if "export" in options:
            self._read_export(options["export"])
        if "dependency" in options:
            job["after"] = self._dependencies(options["dependency"])
        if "chdir" in options:
            job["working_directory"] = posixpath.normpath(posixpath.join(directory, options["chdir"].value))
            if directory:
                job.setdefault("environment", {})["SLURM_SUBMIT_DIR"] = directory
        elif directory and (job.get("command") or self.fields.get("command")):
            job["working_directory"] = directory

    def completed(self, name: str) -> Submission:
        fields, job = self.fields, self.found.job
        choices = fields.get("gpu_choices")
        if isinstance(choices, list) and choices and "gpus" not in job:
            fields.setdefault("gpus", min(map(str, choices), key=lambda each: (len(each), each)))
        if isinstance(fields.get("gpus"), str):
            gpu_name, fields["gpus"] = Option("gpus", fields["gpus"]).parsed(gpus_from)
            job |= {"gpu_type": gpu_name} if gpu_name else {}
        if isinstance(fields.get("environment"), dict):
            fields["environment"] = job.get("environment", {}) | fields["environment"]
        job |= fields
        if isinstance(job.get("gpu_type"), str):  # An unknown one stays, for the API to refuse.
            job["gpu_type"] = str(self.spellings.type_of(job["gpu_type"]) or job["gpu_type"])
        if not job.get("gpus") and "profile" not in job:
            raise BadValue("The job asks for no GPUs. Add --gpus N.")
        if job.get("batch_script") and "gpu_type" not in job and (usual := _usual_gpu_type()):
            job["gpu_type"] = usual.name
        job.setdefault("name", name[:200] or "job")
        job.setdefault("kind", _usual_kind(job))
        if "team" not in job:
            job["team"] = self._usual_team().slug
        return self.found

    def _read_size(self, options: Options) -> None:
        size, job = size_from(options), self.found.job
        job |= {"gpus": size.gpus} if size.gpus else {}
        if size.gpu_name:
            job["gpu_type"] = size.gpu_name
        else:
            words = {name: FEATURE.findall(each.value) for name, each in options.items()}
            types = [
                *map(self.spellings.type_of, words.get("constraint", [])),
                *map(self.spellings.type_in_partition, words.get("partition", [])),
            ]
            job |= {"gpu_type": known.name} if (known := next(filter(None, types), None)) else {}
        if "-" in (nodes := options.get("nodes", Option(""))).value:
            self.found.notes.append(f"{nodes} is taken as {size.nodes}. --gpu-choices offers several sizes.")
        self.found.slurm_only += [f"--gres={each}" for each in size.other_resources]

    def _sort_the_rest(self, options: Options) -> None:
        found, passed = self.found, passed_on(options, self.spellings.is_gpu_name)
        for name, option in options.items():
            if name in IGNORED:
                found.ignored.append({"option": str(option), "reason": IGNORED[name]})
            elif name in passed or name in FILES or name.startswith("ntasks"):
                found.slurm_only.append(str(passed.get(name, option)))
            if name not in KNOWN:
                found.notes.append(f"sbatch has no --{name}, so Slurm refuses it unless a plugin adds it.")
            elif needs_whole_nodes(option):
                found.notes.append(f"{option} is passed on only if the job takes all GPUs of its nodes.")

    def _read_account(self, option: Option) -> None:
        account = option.value
        mapped = Q(pk__in=Tenancy.objects.filter(name__iexact=account).values("team"))
        observed = Q(pk__in=Account.objects.filter(name__iexact=account).values("team"))
        teams = list(Team.objects.filter(mapped | observed))
        teams = teams or list(Team.objects.filter(Q(slug__iexact=account) | Q(name__iexact=account)))
        own = [team for team in teams if self.user.sees_team(team.pk)]
        if teams and not own:
            raise option.fault("This is the account of a team that you are not in.")
        if len(own) == 1:
            self.found.job["team"] = own[0].slug
        else:
            reason = "several teams have this account" if own else "no team has this account"
            self.found.ignored.append({"option": str(option), "reason": reason})

    def _read_export(self, option: Option) -> None:
        pairs = [each.partition("=") for each in option.value.split(",") if each]
        if values := {name: value for name, equals, value in pairs if equals}:
            self.found.job["environment"] = values
        if any(not equals and name.upper() not in ("NONE", "NIL") for name, equals, _ in pairs):
            self.found.notes.append("Your shell's variables are not sent along. Name each with --env.")

    def _dependencies(self, option: Option) -> list[int]:
        if "?" in option.value:
            raise option.fault("gpuplan waits for all jobs that are named, and cannot wait for any one.")
        numbers: set[int] = set()
        for term in filter(None, option.value.split(",")):
            kind, *names = (f"afterany:{term}" if term[0].isdecimal() else term).split(":")
            if term == "singleton":
                same_name = self.fields.get("name") or self.found.job.get("name", "")
                earlier = Job.objects.filter(submitted_by=self.user, name=same_name, closed_at=None)
                numbers.update(earlier.values_list("pk", flat=True))
            elif kind not in ("afterok", *WAITS_FOR_SUCCESS):
                raise option.fault("gpuplan can wait only for jobs to complete, as in afterok:17:18.")
            elif not names or not all(re.fullmatch(r"[0-9]{1,18}", each) for each in names):
                raise option.fault("Name jobs by their numbers in gpuplan, as in afterok:17:18.")
            numbers.update(map(int, names))
            if kind != "afterok" and numbers:
                self.found.notes.append(
                    f"With {term}, it starts only if those jobs complete, as for afterok."
                )
        return sorted(numbers)

    def _usual_team(self) -> Team:
        """The user's only team, or else that of their last job."""
        teams = list(self.user.teams.all()) or list(Team.objects.all() if self.user.is_planner else ())
        if len(teams) == 1:
            return teams[0]
        if not teams:
            raise BadValue("You are in no team. An admin adds you to one.")
        if last := Job.objects.filter(submitted_by=self.user, team__in=teams).select_related("team").first():
            self.found.notes.append(f"The team is {last.team.slug}, as for your last job. --team changes it.")
            return last.team
        raise BadValue(f"Name the team with --team: {listing([each.slug for each in teams], 'or')}.")


def _usual_kind(job: Mapping[str, Any]) -> str:
    if "profile" in job:
        return Kind.INFERENCE.value
    if job.get("deadline") or str(job.get("urgent")).lower() in ("true", "yes"):
        return Kind.FINETUNE.value
    is_large = isinstance(job["gpus"], int) and job["gpus"] >= TRAINING_GPUS
    return (Kind.TRAINING if is_large and "array" not in job else Kind.EXPERIMENT).value


def _usual_gpu_type() -> GpuType | None:
    """A script that names no type was written for the cluster at hand: the own pool with the most GPUs."""
    pools = Pool.objects.filter(purchase=Purchase.OWN, gpu_type__speed__isnull=False)
    in_service = pools.filter(racks__retired_at=None).annotate(size=Sum("racks__num_gpus"))
    largest = in_service.filter(size__gt=0).select_related("gpu_type").order_by("-size", "pk").first()
    return largest.gpu_type if largest else None
