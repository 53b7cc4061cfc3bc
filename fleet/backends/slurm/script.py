"""The batch script for a planned launch, and the one for an order."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from fleet.backends.errors import Rejected
from fleet.backends.interface import BackendConfig, Order
from fleet.backends.launch import PlannedLaunch, Script, split_script
from fleet.backends.runner.embedding import runner_command, runner_variables
from fleet.backends.slurm.sbatch.directives import MARK, Option, interpreter
from fleet.backends.slurm.sbatch.forwarding import may_pass_on
from fleet.sharing.names import SliceRequest, slurm_feature

# Slurm kills a job at its time limit, and estimates are rough.
LIMIT_FACTOR = 2
MISSING_SECRET = 78  # an exit code that the runner never has
MAX_WARNING_SECONDS = 65_535
OPTION, FILE_NAME, VARIABLE = r"[\w.,:@+-]+", r"\w[\w-]*", r"[A-Za-z_][A-Za-z0-9_]*"


def sbatch_script(launch: PlannedLaunch) -> str:
    options = {
        "job-name": _sanitized(launch.name),
        "comment": f"gpuplan:{launch.job_id}",
        "account": _sanitized(launch.owner),
        "partition": _sanitized(launch.partition),
        "nodes": launch.nodes,
        **_gpus(_sanitized(launch.selector), launch.gpus // launch.nodes, launch.slice),
        "begin": f"{launch.start:%Y-%m-%dT%H:%M}",
        "time": math.ceil(launch.seconds * LIMIT_FACTOR / 60),
    }
    limit = (
        launch.script and launch.script.is_batch and launch.script.minutes * 60
    ) or launch.seconds * LIMIT_FACTOR
    if 0 < launch.least_seconds < limit:
        options["time-min"] = math.ceil(launch.least_seconds / 60)
    if launch.script and launch.script.is_batch and launch.command:
        return _own_script(launch, launch.script, launch.command, options)
    directory = launch.script.directory if launch.script else ""
    command = launch.command or 'echo "Put the command into this script." >&2; exit 1'
    return "\n".join(
        [
            *_header(options),
            f"# The start is in {launch.start.tzinfo}. Keep the comment: it ties the job to its plan.",
            "set -e",  # Slurm reads no option after the first command.
            *([f"export GPUPLAN_IMAGE={shlex.quote(launch.image)}"] if launch.image else []),
            *(f"export {name}={shlex.quote(value)}" for name, value in launch.variables.items()),
            *([f"cd {_quoted(directory)}"] if directory else []),
            command if isinstance(command, str) else shlex.join(command),
            "",
        ]
    )


def _own_script(
    launch: PlannedLaunch, script: Script, command: str | Sequence[str], planned: Mapping[str, object]
) -> str:
    """The user's script, with the plan's directives in place of its own."""
    text, arguments = split_script(command)
    variables = ",".join(f"{name}={value}" for name, value in launch.variables.items())
    options = {**planned, "time": script.minutes or planned["time"], "export": f"ALL,{variables}"}
    files = {"chdir": script.directory, "input": script.input, "output": script.output, "error": script.error}
    files["open-mode"] = "append" if script.append else ""
    return "\n".join(
        [
            "#!" + " ".join(interpreter(text)),
            *_header(_with_resources(options, script))[1:],
            *_passed_on(script, options),
            *(_directive(name, value) for name, value in files.items() if value),
            f"# The start is in {launch.start.tzinfo}. Keep the comment: it ties the job to its plan.",
            *([f"# Its arguments: {' '.join(map(_quoted, arguments))}"] if arguments else []),
            re.sub(rf"(?m)^{MARK}", f"#{MARK}", re.sub(r"\A#!.*\n", "", text)),
        ]
    )


def order_script(order: Order, config: BackendConfig) -> str:
    """Return the batch script. Raises Rejected for a name that is unsafe for Slurm or the shell."""
    options = {
        "job-name": order.key,
        "comment": f"gpuplan:{order.job_id}",
        "account": order.owner,
        "partition": order.partition,
        "qos": config.queue,
        "nodes": order.machines,
        "ntasks-per-node": 1,
        **_gpus(order.selector, order.product.gpus, order.slice),
        "cpus-per-task": order.cpus,
        "mem": order.memory_gb and f"{order.memory_gb}G",
        **_time_options(order),
        "export": "NONE",
    }
    script = order.script if order.script and order.script.is_batch else None
    if script:  # It has its own tasks, and its options have the job's CPUs and memory.
        options |= dict.fromkeys(["ntasks-per-node", "cpus-per-task", "mem"])
        options = _with_resources(options, script)
    for name, value in options.items():
        _checked(str(value or 0), OPTION, f"Slurm's --{name}")
    variables = ({"GPUPLAN_IMAGE": order.image} if order.image else {}) | runner_variables(order)
    return "\n".join(
        [
            # The script opens its own log, as Slurm makes no folder for one and expands % in its path.
            *_header(options | {"chdir": "/", "output": "/dev/null"}),
            "#SBATCH --no-requeue",
            *(_passed_on(script, options) if script else []),
            "set -e",  # Slurm reads no option after the first command.
            "umask 007",  # In the team's folder, the group is gpuplan's.
            "export HOME=~ PATH",
            *(["export SLURM_EXPORT_ENV=ALL"] if script else []),  # Or its srun would inherit NONE.
            "cd ~ || cd /tmp",
            _log_redirection(order),
            *_secrets(order),
            *(f"export {name}={_quoted(value)}" for name, value in variables.items()),
            " ".join(["exec", *_srun_prefix(order), *map(_quoted, runner_command())]),
            "",
        ]
    )


def _header(options: Mapping[str, object]) -> list[str]:
    return ["#!/bin/bash", *(f"#SBATCH --{name}={value}" for name, value in options.items() if value)]


def _with_resources(options: Mapping[str, object], script: Script) -> dict[str, object]:
    return {**options, "gres": ",".join([str(options["gres"]), *script.other_resources])}


def _passed_on(script: Script, ours: Mapping[str, object]) -> Iterator[str]:
    for name, value in script.options.items():
        if not (may_pass_on(name) or name in ("ntasks", "ntasks-per-node")):
            raise Rejected(f"A script cannot set Slurm's --{name}.")
        if not ours.get(name):
            yield _directive(name, value)


def _directive(name: str, value: str) -> str:
    if not value.isprintable() or re.search(r'["\\]', value):
        raise Rejected(f"{value[:100]!r} is no value for Slurm's --{name}.")
    return Option(_checked(name, FILE_NAME, "an option"), value).directive


def _gpus(selector: str, gpus: int, part: SliceRequest | None) -> dict[str, object]:
    if part:
        return {"gres": part.gres, "constraint": slurm_feature(part.group_id)}
    return {"gres": ":".join(filter(None, ["gpu", selector, str(gpus)]))}


def _time_options(order: Order) -> dict[str, object]:
    """Return the time limit and the warning signal, which also applies to the partition's limit."""
    minutes = None
    warning = min(order.grace_seconds, MAX_WARNING_SECONDS)
    if order.kill_at is not None:
        minutes = max(1, (order.kill_at - order.issued) // 60)  # 0 would mean no limit.
        warning = min(warning, minutes * 30)
    if order.script and order.script.minutes and (minutes is None or order.script.minutes < minutes):
        minutes = order.script.minutes
        warning = min(warning, minutes * 30)
        if not order.checkpoints:  # With nothing to save, it gets all the time that it asked for.
            return {"time": minutes}
    # A single runner has replaced the batch shell (B:). Those of a gang run as a job step.
    return {"time": minutes, "signal": f"B:USR1@{warning}" if order.runners == 1 else f"USR1@{warning}"}


def _log_redirection(order: Order) -> str:
    at_home = f"mkdir -p ~/.gpuplan/logs && exec >>~/.gpuplan/logs/{order.key}.log 2>&1"
    state = PurePosixPath(order.state.removeprefix("file://"))
    if not state.is_absolute():
        return at_home
    beside = f"mkdir -p {_quoted(str(state.parent))} && exec >>{_quoted(f'{state}.log')} 2>&1"
    return f"{beside} || {{ {at_home}; }}"


def _secrets(order: Order) -> Iterator[str]:
    exports = []
    for variable, secret in sorted(order.secrets.items()):
        team, name = _checked(order.team_prefix, FILE_NAME, "a team"), _checked(secret, FILE_NAME, "a secret")
        file = f"~/.gpuplan/secrets/{team}/{name}"
        yield f"[[ -f {file} && -r {file} ]] || {{ echo Cannot read {file}; exit {MISSING_SECRET}; }}"
        exports.append(f'{_checked(variable, VARIABLE, "a variable")}="$(<{file})"')
    if exports:
        yield " ".join(["export", *exports])


def _srun_prefix(order: Order) -> list[str]:
    if order.runners == 1:
        return []
    # One runner's end must not kill another in its last checkpoint. srun does not inherit the CPUs.
    cpus = [f"--cpus-per-task={order.cpus}"] if order.cpus else []
    return ["srun", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0", "--label", *cpus]


def _checked(text: str, pattern: str, what: str) -> str:
    if not re.fullmatch(pattern, text):
        raise Rejected(f"{text[:100]!r} is no name for {what}.")
    return text


def _quoted(text: str) -> str:
    """Quote for the shell on one line, since sbatch looks for #PBS and the like even inside quotes."""
    if text.isprintable():
        return shlex.quote(text)
    if "\0" in text:
        raise Rejected("A path or an image cannot hold a null character.")
    plain = {*range(32, 127)} - {*b"\\'"}
    spelt = (chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in text.encode(errors="replace"))
    return f"$'{''.join(spelt)}'"


def _sanitized(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text)[:100]
