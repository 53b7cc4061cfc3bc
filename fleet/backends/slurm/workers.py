"""One worker for each Slurm job that is named by a key."""

import math
import secrets
import time
from collections.abc import Mapping

from core.imports.errors import Unreadable
from core.slots import HOUR, Instant
from fleet.backends.cluster_state import Phase
from fleet.backends.errors import BackendError, Unreachable
from fleet.backends.interface import KEY, Product, Worker, WorkerState
from fleet.backends.slurm import commands
from fleet.backends.slurm.script import MISSING_SECRET
from fleet.backends.slurm.states import NEVER_STARTS, phase_of
from fleet.backends.slurm.values import gpus_in, hosts_in

COLUMNS = (
    *("JobID", "State", "SubmitTime", "NumNodes", "NodeList"),
    *("tres-per-node", "exit_code", "Reason", "UserName", "Name"),
)
# What sacct has of them.
ACCOUNTED = {"JobID": "JobIDRaw", "State": "State", "SubmitTime": "Submit", "NumNodes": "NNodes"}
ACCOUNTED |= {"exit_code": "ExitCode", "UserName": "User", "Name": "JobName"}
RECLAIMED = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
TRANSITIONS = {"CONFIGURING": WorkerState.STARTING} | dict.fromkeys(
    ["COMPLETING", "STAGE_OUT"], WorkerState.STOPPING
)


def list_workers(*filters: str) -> list[Worker]:
    """List the jobs that are named by a key. Slurm keeps a job until MinJobAge after its end."""
    # Nobody can put these into a job's name, and so forge a row.
    nonce = secrets.token_hex(6)
    field, record = f"|{nonce}|", f"|{nonce}!"
    columns = ",".join(f"{name}:{field}" for name in COLUMNS) + record
    output = commands.run("squeue", "--noheader", "--all", "--states=all", f"--Format={columns}", *filters)
    *lines, rest = output.split(field + record)
    try:
        if rest.strip():
            raise ValueError(rest)
        rows = [dict(zip(COLUMNS, map(str.strip, line.split(field)), strict=True)) for line in lines]
        return [worker_from(row) for row in rows if KEY.fullmatch(row["Name"])]
    except (ValueError, Unreadable):
        raise Unreachable("The output of squeue is cut off, or is not what was asked for.") from None


def ended_workers(key: str, since: Instant) -> list[Worker]:
    """List the ended jobs of this name from accounting. Without accounting there are none."""
    hours = math.ceil(max(0, time.time() - since) / HOUR) + 1
    options = (f"--name={key}", f"--starttime=now-{hours}hours", f"--format={','.join(ACCOUNTED.values())}")
    try:
        output = commands.run("sacct", "--allusers", "--allocations", "--noheader", "--parsable2", *options)
        rows = [dict(zip(ACCOUNTED, line.split("|"), strict=True)) for line in output.splitlines()]
        unknown = dict.fromkeys(COLUMNS, "")
        workers = [worker_from(unknown | row | {"State": row["State"].partition(" ")[0]}) for row in rows]
    except (BackendError, ValueError):
        return []
    return [worker for worker in workers if worker.state == WorkerState.GONE]


def worker_from(row: Mapping[str, str]) -> Worker:
    name = row["State"]
    why = "" if row["Reason"] == "None" else row["Reason"]
    phase = phase_of(name)
    unfinished = WorkerState.RUNNING if phase == Phase.RUNNING else WorkerState.PENDING
    state = WorkerState.GONE if phase.is_over else unfinished
    nodes = hosts_in(row["NodeList"]) if row["NodeList"] not in ("", "(null)") else []
    gpus, gpu_name = gpus_in(row["tres-per-node"])
    code = _exit_code(row["exit_code"])
    lacks_secret = name == "FAILED" and code == MISSING_SECRET
    if lacks_secret:
        why = "A secret cannot be read. The job's log names its file."
    elif name not in ("PENDING", "RUNNING"):
        why = f"{name} ({why})" if why else name
        if code:
            why += f", exit code {code}"
    return Worker(
        id=str(int(row["JobID"])),
        key=row["Name"],
        state=TRANSITIONS.get(name, state),
        machines=int(row["NumNodes"].partition("-")[0]) or 1,
        product=Product(gpu_type="", gpus=gpus, purchase="", name=gpu_name) if nodes else None,
        created=int(row["SubmitTime"]) if row["SubmitTime"].isdecimal() else None,
        nodes=nodes,
        was_reclaimed=name in RECLAIMED,
        is_rejected=lacks_secret
        or (state == WorkerState.PENDING and bool(NEVER_STARTS.match(row["Reason"]))),
        reason=why,
        user=row["UserName"],
    )


def _exit_code(text: str) -> int:
    """Parse an exit code. Older releases print a wait status, and newer ones `code:signal`."""
    code, colon, _ = text.partition(":")
    if not code.isdecimal():
        return 0
    return int(code) if colon else int(code) >> 8 & 255
