"""Whether a Slurm cluster can take gpuplan's jobs."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from core.text import count
from fleet.backends.errors import BackendError
from fleet.backends.interface import BackendConfig, Finding
from fleet.backends.slurm import commands
from fleet.backends.slurm.collect import SINFO, columns
from fleet.backends.slurm.isolation import check_team, own_user
from fleet.backends.slurm.parse import view_from

SECONDS = 5  # for each of three commands


def findings(config: BackendConfig) -> Iterator[Finding]:
    if "UP" not in commands.run("scontrol", "ping", seconds=SECONDS).split():
        yield Finding(False, "Slurm's controller does not answer.")
        return
    yield Finding(True, "Slurm's controller answers.")
    sinfo = commands.run("sinfo", "--noheader", "--all", "--Node", columns(SINFO), seconds=SECONDS)
    if nodes := view_from("", "", sinfo).nodes:
        gpus = sum(node.gpus for node in nodes if not node.fault)
        yield Finding(bool(gpus), f"{count(gpus, 'GPU')} on nodes that take jobs.")
    else:
        yield Finding(False, "No node offers whole GPUs. Set GresTypes=gpu, and each node's Gres.")
    lines = commands.run("scontrol", "show", "config", seconds=SECONDS).splitlines()
    settings = {name.strip(): value.strip() for name, _, value in (line.partition("=") for line in lines)}
    if wait := settings.get("KillWait"):
        yield Finding(True, f"A job that is cancelled has {wait} for its last checkpoint (KillWait).")
    if config.queue and not settings.get("AccountingStorageType", "").endswith("slurmdbd"):
        yield Finding(False, f"Slurm has no accounting database, so there is no QOS {config.queue}.")
    if not config.identities:
        yield Finding(False, "No team is mapped to a Unix user, so no job is launched.")
    with ThreadPoolExecutor() as threads:
        yield from threads.map(partial(_team_finding, own_user(), config), config.identities)


def _team_finding(own: str, config: BackendConfig, team: str) -> Finding:
    user = config.identities[team]
    try:
        check_team(team, user, own, config)
    except BackendError as error:
        return Finding(False, f"Nothing is launched for {team}. {error}")
    return Finding(True, f"The jobs of {team} run as {user}, apart from gpuplan and the other teams.")
