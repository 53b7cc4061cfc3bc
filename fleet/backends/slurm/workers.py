"""One worker for each Slurm job that is named by a key."""

import re
import secrets
from collections.abc import Mapping

from core.imports.errors import Unreadable
from fleet.backends.cluster_state import Phase
from fleet.backends.errors import Unreachable
from fleet.backends.interface import KEY, Product, Worker, WorkerState
from fleet.backends.slurm import commands
from fleet.backends.slurm.parse import PHASES
from fleet.backends.slurm.script import MISSING_SECRET
from fleet.backends.slurm.values import gpus_in, hosts_in

COLUMNS = (
    *("JobID", "State", "SubmitTime", "NumNodes", "NodeList"),
    *("tres-per-node", "exit_code", "Reason", "UserName", "Name"),
)
NEVER_STARTS = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
    r"|DependencyNeverSatisfied|(QOS|Assoc)Max\w*Per(Job|Node)|QOSMin"
)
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


def worker_from(row: Mapping[str, str]) -> Worker:
    name = row["State"]
    why = "" if row["Reason"] == "None" else row["Reason"]
    phase = PHASES.get(name, Phase.RUNNING)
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
