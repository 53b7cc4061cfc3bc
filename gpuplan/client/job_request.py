"""Gathers a job from a script or a YAML file, flags and a command, for `POST jobs/read-script/`."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from gpuplan.client.api import Json
from gpuplan.client.errors import Failure
from gpuplan.client.job_file import YAML_SUFFIXES, read_text, read_yaml

# Flags that are a job's fields: the name, its other spellings, the value, and the help.
FIELDS = (
    ("name", ("-J", "--job-name"), "NAME", "default: the file's or the program's"),
    ("team", (), "TEAM", "default: by --account, your only team, or that of your last job"),
    ("project", (), "NAME", "for grouping lists and costs"),
    ("kind", (), "KIND", "training, finetune, batch or experiment"),
    ("gpus", ("-G",), "[TYPE:]N", "in all, such as 8 or H100:8"),
    ("gpu_type", (), "TYPE", "the type that the time refers to; the plan may choose another"),
    ("gpu_choices", (), "N,N", "such as 32,64,128; the time is for --gpus, or else the smallest"),
    ("scaling_efficiency", (), "SHARE", "of each doubling of the GPUs, such as 0.9"),
    ("gpu_share", (), "SHARE", "of one GPU, such as 0.25"),
    ("hours", (), "HOURS", "the estimate, if it differs from --time"),
    ("regions", (), "EU,UK", "where it may run"),
    ("sites", (), "SITE,SITE", "where it may run"),
    ("cost_ceiling", (), "AMOUNT", "the most rent and copying"),
    ("replaces", (), "ID", "the waiting outside job that it stands in for; a second one is refused"),
    ("image", (), "IMAGE", "needed everywhere but on Slurm"),
    ("cpus", (), "N", "on each machine"),
    ("memory_gb", (), "GB", "on each machine"),
)
SWITCHES = {
    "checkpointable": "it writes checkpoints when asked",
    "preemptible": "it may be paused for other work; implies --checkpointable",
    "rerunnable": "it is safe to run again after a failure",
    "asynchronous": "no one waits for the result",
    "independent_workers": "its machines need no interconnect",
    "important": "its deadline comes before others",
    "urgent": "it goes ahead of all waiting work, renting if it must",
}
# Flags that are sbatch's, and that the server reads.
OPTIONS = (
    ("time", ("-t",), "TIME", "minutes, H:M:S or D-H"),
    ("array", ("-a",), "INDEXES", "such as 0-15%%4"),
    ("dependency", ("-d",), "afterok:ID", "with gpuplan's job numbers"),
    ("begin", ("-b",), "WHEN", "such as 18:00 or now+2hours"),
    ("deadline", (), "WHEN", "such as tomorrow or 2027-03-01T09:00"),
    ("account", ("-A",), "ACCOUNT", "gives the team"),
    ("chdir", ("-D",), "FOLDER", "default: the current one"),
    ("nodes", ("-N",), "N", "for a script"),
    ("gres", (), "gpu:N", "for a script, on each node"),
    ("output", ("-o",), "FILE", "for a script: a copy of the log"),
    ("error", ("-e",), "FILE", "for a script: standard error apart from --output"),
)
LISTS = ("gpu_choices", "regions", "sites", "data_sites", "after")
TRUE = ("true", "yes", "on", "1")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="a script, - for standard input, or a .yaml")
    parser.add_argument("arguments", nargs="*", metavar="ARGUMENT", help="for the script")
    job, sbatch = parser.add_argument_group("the job"), parser.add_argument_group("as for sbatch")
    for group, flags in ((job, FIELDS), (sbatch, OPTIONS)):
        for name, spellings, value, about in flags:
            group.add_argument(_flag(name), *spellings, dest=name, metavar=value, help=about)
    for name, about in SWITCHES.items():
        job.add_argument(_flag(name), action=argparse.BooleanOptionalAction, help=about)
    many: dict[str, Any] = {"action": "append", "default": []}
    job.add_argument("--env", **many, metavar="NAME[=VALUE]", help="without a value, your shell's")
    job.add_argument("--set", **many, metavar="FIELD=VALUE", help="any other field of a job in the API")
    sbatch.add_argument("--wrap", metavar="LINE", help="run this as a script")
    sbatch.add_argument("--sbatch", **many, metavar="OPTION", help="any other, as in --sbatch=--mem=64G")


def job_request(given: argparse.Namespace, command: list[str]) -> Json:
    """`command` is what follows `--`. Flags win over the file."""
    request, values = _source(given, command)
    for text in given.set:
        name, equals, value = text.partition("=")
        if not equals:
            raise Failure(f"--set takes FIELD=VALUE, not {text!r}.")
        values[name] = value
    names = [*(flag[0] for flag in (*FIELDS, *OPTIONS)), *SWITCHES]
    values |= {name: value for name in names if (value := getattr(given, name)) is not None}
    if given.env:
        if not isinstance(values.setdefault("environment", {}), dict):
            raise Failure("environment must have names with values.")
        values["environment"] |= dict(map(_variable, given.env))
    if str(values.get("preemptible")).lower() in TRUE:
        values.setdefault("checkpointable", True)
    for name in LISTS:
        if isinstance(values.get(name), str):
            values[name] = [word for word in re.split(r"[,\s]+", values[name]) if word]
    if given.time is not None and given.hours is None:
        values.pop("hours", None)
    # A deadline with an offset is the API's. sbatch knows none.
    is_exact = re.search(r"\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)$", str(values.get("deadline")))
    for_sbatch = [name for name, *_ in OPTIONS if name in values and not (name == "deadline" and is_exact)]
    options = [f"--{name}={_text(name, values.pop(name))}" for name in for_sbatch]
    return request | {"job": values, "options": [*options, *given.sbatch], "directory": _directory()}


def _source(given: argparse.Namespace, command: list[str]) -> tuple[Json, Json]:
    """The request's script and default name, and the job's fields so far."""
    words = [*given.arguments, *command]
    if given.wrap is not None:
        if given.file or command:
            raise Failure("Give either --wrap, a file or a command.")
        return {"script": f"#!/bin/sh\n{given.wrap}\n", "name": "wrap"}, {}
    if given.file is None:
        if not command:
            raise Failure("Give a script, a YAML file, or -- and a command.")
        named = next((word for word in command[:3] if word.endswith((".py", ".sh"))), command[0])
        # One word is a line for the shell, as for ssh.
        line = command if len(command) > 1 else command[0]
        return {"name": Path(named.strip().partition(" ")[0]).name}, {"command": line}
    path = Path(given.file)
    if given.file != "-" and not path.exists():
        raise Failure(f"There is no file {given.file}. To run a program, put -- before it.")
    if path.suffix.lower() not in YAML_SUFFIXES:
        name = "sbatch" if given.file == "-" else path.name
        return {"script": read_text(given.file), "arguments": words, "name": name}, {}
    values = read_yaml(given.file)
    if "script" in values:
        script = read_text(str(path.parent / _text("script", values.pop("script"))))
        return {"script": script, "arguments": words, "name": path.stem}, values
    if given.arguments:
        raise Failure(f"{given.file} names no script that could take {given.arguments[0]!r}.")
    if command:
        values["command"] = command if len(command) > 1 else command[0]
    return {"name": path.stem}, values


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _text(name: str, value: object) -> str:
    if name == "array" and isinstance(value, list):
        return ",".join(map(str, value))
    if not isinstance(value, str):
        raise Failure(f"{name} takes one value.")
    return value


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise Failure(f"{name} is not set in your shell. Write --env {name}=VALUE.")
    return name, value if equals else os.environ[name]


def _directory() -> str:
    """As the shell has it: a link such as /scratch may lead elsewhere on the nodes."""
    shown = Path(os.environ.get("PWD", ""))
    return str(shown if shown.is_absolute() and shown.resolve() == Path.cwd() else Path.cwd())
