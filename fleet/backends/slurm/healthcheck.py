"""Whether a Slurm cluster can take gpuplan's jobs."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

from core.text import count, listing
from fleet.backends.errors import BackendError, NeedsAdmin
from fleet.backends.interface import BackendConfig, Finding
from fleet.backends.slurm import commands
from fleet.backends.slurm.collect import SINFO, columns
from fleet.backends.slurm.isolation import check_team, own_user
from fleet.backends.slurm.parse import view_from

SECONDS = 5  # for each command


def findings(config: BackendConfig) -> Iterator[Finding]:
    if "UP" not in commands.run("scontrol", "ping", seconds=SECONDS).split():
        yield Finding(False, "Slurm's controller does not answer.")
        return
    yield Finding(True, "Slurm's controller answers.")
    sinfo = commands.run("sinfo", "--noheader", "--all", "--Node", columns(SINFO), seconds=SECONDS)
    reservations = commands.run("scontrol", "--oneliner", "show", "reservation", seconds=SECONDS)
    if nodes := view_from("", "", sinfo, reservations=reservations).nodes:
        gpus = sum(node.gpus for node in nodes if not node.fault)
        yield Finding(bool(gpus), f"{count(gpus, 'GPU')} on nodes that take jobs, reservations aside.")
    else:
        yield Finding(False, "No node offers whole GPUs. Set GresTypes=gpu, and each node's Gres.")
    lines = commands.run("scontrol", "show", "config", seconds=SECONDS).splitlines()
    settings = {name.strip(): value.strip() for name, _, value in (line.partition("=") for line in lines)}
    if wait := settings.get("KillWait"):
        yield Finding(True, f"A job that is cancelled has {wait} for its last checkpoint (KillWait).")
    has_accounting = settings.get("AccountingStorageType", "").endswith("slurmdbd")
    if config.queue and not has_accounting:
        yield Finding(False, f"Slurm has no accounting database, so there is no QOS {config.queue}.")
    if not config.identities:
        yield Finding(False, "No team is mapped to a Unix user, so no job is launched.")
    check = partial(_team_findings, own_user(), config, has_accounting)
    with ThreadPoolExecutor() as threads:
        yield from chain.from_iterable(threads.map(check, config.identities))
    if not has_accounting and (any(config.accounts.values()) or config.observed_accounts):
        yield Finding(True, "Slurm has no accounting database, so it takes any name as an account.")
    elif config.observed_accounts and not {"accounts", "users"} & set(
        settings.get("PrivateData", "").split(",")
    ):
        known = _listed("accounts")
        for name in config.observed_accounts:
            exists = name.lower() in known
            yield Finding(
                exists, f"The account {name} exists." if exists else f"Slurm has no account {name}."
            )


def _team_findings(own: str, config: BackendConfig, has_accounting: bool, team: str) -> list[Finding]:
    user, account = config.identities[team], config.accounts.get(team, "")
    try:
        check_team(team, user, own, config)
        if account and has_accounting:
            _check_association(user, account)
    except BackendError as error:
        return [Finding(False, f"Nothing is launched for {team}. {error}")]
    isolated = Finding(True, f"The jobs of {team} run as {user}, apart from gpuplan and the other teams.")
    return [isolated, *(_trial(team, user, account, each, config.queue) for each in config.partitions)]


def _check_association(user: str, account: str) -> None:
    """Unless AccountingStorageEnforce is set, sbatch takes any account, and the job is booked to another."""
    if account.lower() not in (own := _listed("associations", f"users={user}", user=user)):
        others = f" It is in {listing(sorted(own))}." if own else ""
        raise NeedsAdmin(f"Slurm has no account {account} with the user {user}.{others}")


def _listed(entity: str, *conditions: str, user: str = "") -> set[str]:
    """The accounts' names, which slurmdbd keeps in lower case."""
    command = ("sacctmgr", "--noheader", "--parsable2", "show", entity, *conditions, "format=account")
    return set(commands.run(*command, seconds=SECONDS, user=user).lower().split())


def _trial(team: str, user: str, account: str, partition: str, qos: str) -> Finding:
    """Have Slurm check a small job as it would a real one. Nothing is queued."""
    options = {"account": account, "partition": partition, "qos": qos, "gres": "gpu:1", "time": "5"}
    given = [f"--{name}={value}" for name, value in options.items() if value]
    place = f"the partition {partition}" if partition else "the default partition"
    place += f" with the account {account}" if account else ""
    try:
        commands.run("sbatch", "--test-only", *given, stdin="#!/bin/sh\ntrue\n", seconds=SECONDS, user=user)
    except BackendError as error:
        return Finding(False, f"{user}, of {team}, cannot submit to {place}. {error}")
    return Finding(True, f"{user}, of {team}, may submit to {place}.")
