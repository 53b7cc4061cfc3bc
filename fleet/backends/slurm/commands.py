"""Runs Slurm's commands, and tells what their failures mean."""

import os
import re
import shlex
import subprocess
from pathlib import PurePath

from fleet.backends.errors import BackendError, NeedsAdmin, NoCapacity, Rejected, Unreachable
from fleet.backends.interface import UNIX_USER

VIA = "GPUPLAN_SLURM_VIA"  # the prefix of gpuplan's own commands
AS_USER, DEFAULT_AS_USER = "GPUPLAN_SLURM_AS_USER", "sudo -n -u {user}"  # the prefix of a team's
TIMEOUT_SECONDS = 12
CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER")
# gpuplan's environment holds credentials, and sbatch passes on every SLURM_ variable whatever it is told.
PASSED_VARIABLES = (
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "LD_LIBRARY_PATH",
    "SSH_AUTH_SOCK",
    "KRB5CCNAME",
    *CLUSTER,
)
# A login shell's defaults would hide jobs.
FILTERS = [
    *(f"SQUEUE_{name}" for name in ("ACCOUNT", "LICENSES", "NAMES", "PARTITION", "QOS", "USERS")),
    *(f"SCANCEL_{name}" for name in ("ACCOUNT", "INTERACTIVE", "PARTITION", "QOS", "STATE", "USER")),
]
# The first that matches decides. What is not known to be a refusal may have taken effect.
ERROR_PATTERNS: list[tuple[type[BackendError], str]] = [
    (Unreachable, r"timed out|Unable to contact|Zero Bytes|Connection (re|closed)|temporarily|standby mode"),
    (
        NoCapacity,
        r"MaxSubmit|GrpSubmit|Required node not available|nodes are busy|partition not available"
        r"|submissions disabled|not available now|not usable now|Partition in DOWN state|MaxJobCount"
        r"|Unable to create job record|maintenance reservation|currently (un|not )available"
        r"|Rate limit exceeded|Immediate execution impossible|presently disabled|ports are in use",
    ),
    (
        NeedsAdmin,
        r"Invalid (account|qos|partition|wckey|user id|group id|mcs_label)|accounting/QOS policy"
        r"|permission denied|not permitted|Access denied|No partition specified|QOS usage threshold"
        r"|^sudo:|Host key verification|configuration (file|source)|Munge encode|Invalid authentication"
        r"|Protocol authentication|Incompatible (versions|plugin)|I/O error writing script"
        # The last is what a site's job_submit plugin answers when it names no error.
        r"|submission failed: (Plugin initialization|Unspecified error)",
    ),
    (
        Rejected,
        r"submission failed: (Invalid|Requested|More processors|Node count|Memory|Job size|Pathname|Task "
        r"|CPU count|Time limit|Job dependency|Circular|Duplicate generic|Job script|Job --batch|Multiple "
        r"|Burst Buffer|Requires more|Cannot request|Insufficient GRES|Environment is missing|X11"
        r"|Job cannot be submitted)"
        r"|Invalid (generic resource|--|directive|numeric)|script (contains|is too|is empty)"
        r"|unrecognized option|invalid memory|are mutually exclusive|error: Invalid .*specification"
        r"|does not look like a batch script|requires an argument|is ambiguous",
    ),
]


def run(*command: str, stdin: str = "", seconds: int = 0, user: str = "") -> str:
    """Returns its output. Without `user` it runs as gpuplan's own. Raises only BackendError."""
    seconds = seconds or TIMEOUT_SECONDS
    try:
        done = subprocess.run(
            _argv(command, seconds, _prefix(user)),
            input=stdin.encode(),
            capture_output=True,
            timeout=seconds + 1,
            env={name: os.environ[name] for name in PASSED_VARIABLES if name in os.environ},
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
        raise _classify(command[0], done.returncode, done.stderr.decode(errors="replace"))
    return done.stdout.decode(errors="replace")


def _prefix(user: str) -> list[str]:
    if user and not UNIX_USER.fullmatch(user):
        raise NeedsAdmin(f"{user[:100]!r} is not the name of a Unix user.")
    variable, default = (AS_USER, DEFAULT_AS_USER) if user else (VIA, "")
    text = os.environ.get(variable) or default
    if ("{user}" in text) != bool(user):
        raise NeedsAdmin(
            f"{{user}}, which stands for a team's Unix user, belongs in {AS_USER} and only there."
        )
    try:
        return [word.replace("{user}", user) for word in shlex.split(text)]
    except ValueError:
        raise NeedsAdmin(f"{variable} is not a command: check its quotes.") from None


def _argv(command: tuple[str, ...], seconds: int, prefix: list[str]) -> list[str]:
    # Ending ssh or sudo would leave sbatch running, to submit long after it was given up.
    limit = ["timeout", "--signal=KILL", str(seconds)]
    start = [*limit, "env", *(f"--unset={name}" for name in FILTERS), "SLURM_TIME_FORMAT=%s"]
    if any(PurePath(word).name == "ssh" for word in prefix):  # It hands a line to a shell.
        return [*prefix, shlex.join([*start, *command])]
    # sudo drops these, and the command would reach another cluster or none.
    cluster = [f"{name}={os.environ[name]}" for name in CLUSTER if name in os.environ]
    return [*prefix, *start, *cluster, *command]


def _classify(program: str, code: int, stderr: str) -> BackendError:
    if code in (-9, 137):
        return Unreachable(f"{program} gave no answer in time.")
    if code in (126, 127):
        return NeedsAdmin(f"{program} is not installed, or is not on the PATH.")
    flags = re.IGNORECASE | re.MULTILINE
    kind = next((kind for kind, signs in ERROR_PATTERNS if re.search(signs, stderr, flags)), Unreachable)
    return kind(f"{program} failed: {' '.join(stderr.split())[-600:] or f'exit code {code}'}")
