"""Runs Slurm's commands, and tells what their failures mean."""

import os
import re
import shlex
import subprocess
from pathlib import PurePath

from fleet.backends.interface import NeedsAdmin, NoCapacity, Rejected, Unreachable
from fleet.backends.views import BackendError

VIA = "GPUPLAN_SLURM_VIA"
TIMEOUT_SECONDS = 12
# gpuplan's environment holds credentials, and sbatch passes on every SLURM_ variable whatever it is told.
KEPT = (
    *("PATH", "HOME", "USER", "LOGNAME", "LD_LIBRARY_PATH"),
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SSH_AUTH_SOCK", "KRB5CCNAME"),
)
# A login shell's defaults would hide jobs.
FILTERS = [
    *(f"SQUEUE_{name}" for name in ("ACCOUNT", "LICENSES", "NAMES", "PARTITION", "QOS", "USERS")),
    *(f"SCANCEL_{name}" for name in ("ACCOUNT", "INTERACTIVE", "PARTITION", "QOS", "STATE", "USER")),
]
# The first that matches decides. What is not known to be a refusal may have taken effect.
MEANINGS: list[tuple[type[BackendError], str]] = [
    (Unreachable, r"timed out|Unable to contact|Zero Bytes|Connection (re|closed)|temporarily|standby mode"),
    (NoCapacity, r"MaxSubmit|GrpSubmit|Required node not available|nodes are busy|partition not available"),
    (
        NeedsAdmin,
        r"Invalid (account|qos|partition)|accounting/QOS policy|permission denied|not permitted"
        r"|^sudo:|Host key verification|configuration (file|source)|Munge encode|Invalid authentication",
    ),
    (
        Rejected,
        r"submission failed: (Invalid|Requested|More processors|Node count|Memory|Job size|Pathname)"
        r"|Invalid (generic resource|--|directive|numeric)|script (contains|is too)",
    ),
]


def run(*command: str, typed: str = "", seconds: int = 0) -> str:
    """Returns its output. Raises only BackendError."""
    seconds = seconds or TIMEOUT_SECONDS
    try:
        done = subprocess.run(
            _argv(command, seconds),
            input=typed.encode(),
            capture_output=True,
            timeout=seconds + 1,
            env={name: os.environ[name] for name in KEPT if name in os.environ},
            cwd="/",
            start_new_session=True,  # With no terminal, ssh and sudo cannot wait for a password.
        )
    except FileNotFoundError as error:
        raise NeedsAdmin(f"{error.filename} is not installed.") from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"{command[0]} gave no answer within {seconds} s.") from None
    except OSError as error:
        raise Unreachable(f"{command[0]} failed: {error.strerror}") from None
    if done.returncode:
        raise _meaning(command[0], done.returncode, done.stderr.decode(errors="replace"))
    return done.stdout.decode(errors="replace")


def _argv(command: tuple[str, ...], seconds: int) -> list[str]:
    try:
        prefix = shlex.split(os.environ.get(VIA, ""))
    except ValueError:
        raise NeedsAdmin(f"{VIA} is not a command: check its quotes.") from None
    # Ending ssh or sudo would leave sbatch running, to submit long after it was given up.
    limit = ["timeout", "--signal=KILL", str(seconds)]
    words = [*limit, "env", *(f"--unset={name}" for name in FILTERS), "SLURM_TIME_FORMAT=%s", *command]
    is_remote = any(PurePath(word).name == "ssh" for word in prefix)  # It hands a line to a shell.
    return [*prefix, shlex.join(words)] if is_remote else [*prefix, *words]


def _meaning(program: str, code: int, complaint: str) -> BackendError:
    if code in (-9, 137):
        return Unreachable(f"{program} gave no answer in time.")
    if code in (126, 127):
        return NeedsAdmin(f"{program} is not installed, or is not on the PATH.")
    flags = re.IGNORECASE | re.MULTILINE
    kind = next((kind for kind, signs in MEANINGS if re.search(signs, complaint, flags)), Unreachable)
    return kind(f"{program} failed: {' '.join(complaint.split())[-600:] or f'exit code {code}'}")
