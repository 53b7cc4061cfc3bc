"""Reads what `collect.py` posts."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from core.imports.errors import Unreadable
from core.slots import Instant
from core.text import count, listing
from fleet.backends.cluster_state import (
    ClusterState,
    ObservedJob,
    ObservedNode,
    Phase,
    claim_in,
    without_external_slices,
)
from fleet.backends.errors import BackendError
from fleet.backends.slurm.collect import FIELD, RECORD, SACCT, SINFO, SQUEUE
from fleet.backends.slurm.values import gpus_by_type, gpus_in, hosts_in, seconds_in

# Any other state holds its GPUs.
PHASES = {"COMPLETED": Phase.COMPLETED, "CANCELLED": Phase.CANCELLED, "REVOKED": Phase.CANCELLED}
PHASES |= dict.fromkeys(["PENDING", "REQUEUED", "REQUEUE_FED"], Phase.PENDING)
PHASES |= dict.fromkeys(["REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"], Phase.HELD)
PHASES |= dict.fromkeys(
    ["FAILED", "TIMEOUT", "DEADLINE", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "PREEMPTED"], Phase.FAILED
)
HOLD_REASONS = re.compile("Held|Dependency|BeginTime|TaskLimit|Partition(Node|Time)Limit|BadConstraints")
DOWN, DRAINED = re.compile(r"down|fail|inval|unk|future|\*"), re.compile("drain|maint|reserved|reboot")
MIG_TYPE, REPLICA = re.compile(r"\dg\.\d+gb"), re.compile(r"\b(shard|mps)\b")
Record = Mapping[str, str]


def view_from(squeue: str, sacct: str, sinfo: str) -> ClusterState:
    """Parse the three outputs, or raise BackendError. squeue ran after sacct, and overrides it."""
    try:
        nodes, sliced, busy, warnings = _nodes(sinfo)
        ended = (_job(record) for record in _records("sacct", sacct, SACCT, FIELD + "\n"))
        jobs = {job.key: job for job in ended if job.phase.is_over}
        jobs |= {job.key: job for job in map(_job, _records("squeue", squeue, SQUEUE, FIELD + RECORD))}
    except Unreadable as error:
        raise BackendError(str(error)) from None
    listed = sum(job.gpus for job in jobs.values() if job.phase == Phase.RUNNING)
    if busy > listed:
        warnings.append(
            f"sinfo has {count(busy - listed, 'busy GPU')} more than squeue. "
            "May the script's user see all jobs?"
        )
    return ClusterState(nodes, without_external_slices(jobs.values(), sliced), warnings, sliced)


def _records(command: str, text: str, names: str, ending: str) -> Iterator[Record]:
    *records, rest = text.replace("\0", "").split(ending)
    if rest.strip():
        raise BackendError(f"The output of {command} is cut off, or was not made by gpuplan's script.")
    columns = names.split()
    for record in records:
        cells = ["" if cell in ("(null)", "N/A") else cell for cell in map(str.strip, record.split(FIELD))]
        # Only a job's name or comment can add fields or records, and must not stop the sync.
        if len(cells) >= len(columns):
            yield dict(zip(columns, cells, strict=False))


def _nodes(sinfo: str) -> tuple[list[ObservedNode], list[ObservedNode], int, list[str]]:
    """Return the nodes with whole GPUs, those with MIG, the number of busy whole GPUs, and warnings.

    A node has a row for each partition; `*` marks the default.
    """
    sliced, mixed = set[str](), set[str]()
    nodes: dict[str, ObservedNode] = {}
    busy = {}
    for record in _records("sinfo", sinfo, SINFO, FIELD + RECORD):
        name, state = record["NodeList"], record["StateLong"].lower()
        gpus, gpu_type = gpus_in(record["Gres"])
        if MIG_TYPE.search(record["Gres"]):
            sliced.add(name)
        if name not in sliced and len(dict(gpus_by_type(record["Gres"]))) > 1:
            mixed.add(name)
        elif gpus and (name not in nodes or record["Partition"].endswith("*")):
            node = nodes[name] = ObservedNode(name, gpus, gpu_type, gpu_type, record["Partition"].rstrip("*"))
            busy[name] = 0 if name in sliced else gpus_in(record["GresUsed"])[0]
            if DOWN.search(state) or DRAINED.search(state):
                causes = filter(None, [state.rstrip("*~#!%$@^-"), record["Reason"].removeprefix("none")])
                nodes[name] = replace(node, fault=": ".join(causes), is_down=bool(DOWN.search(state)))
    warnings = [f"Left out, for their mixed GPUs: {listing(sorted(mixed)[:10])}."] if mixed else []
    whole = [node for name, node in nodes.items() if name not in sliced]
    return whole, [node for name, node in nodes.items() if name in sliced], sum(busy.values()), warnings


def _job(record: Record) -> ObservedJob:
    def field(*names: str) -> str:
        return next((record[name] for name in names if name in record), "")

    def whole(*names: str) -> int:
        digits = re.match(r"[0-9]{1,10}", field(*names))
        return int(digits[0]) if digits else 0

    def moment(*names: str) -> Instant | None:
        return at if (at := whole(*names)) > 10**9 else None

    phase = PHASES.get(field("State").partition(" ")[0], Phase.RUNNING)
    name = field("Name", "JobName")
    claim = claim_in(field("Comment"), name)
    # A TRES has GPUs only where accounting tracks them. Otherwise the request says.
    gpus = (
        gpus_in(field("tres-alloc", "AllocTRES"))[0]
        or gpus_in(field("tres-per-job"))[0]
        or gpus_in(field("tres-per-node"))[0] * whole("NumNodes")
        or gpus_in(field("tres-per-task"))[0] * whole("NumTasks")
        or int(bool(claim and REPLICA.search(field("tres-per-node", "AllocTRES"))))
    )
    hosts = [] if field("NodeList") in ("", "None assigned") else hosts_in(field("NodeList"))
    return ObservedJob(
        key=field("JobArrayID", "JobID"),
        name=name,
        owner=field("Account"),
        phase=Phase.HELD if phase == Phase.PENDING and HOLD_REASONS.search(field("Reason")) else phase,
        gpus=gpus,
        gpus_by_node={host: math.ceil((gpus - index) / len(hosts)) for index, host in enumerate(hosts)},
        submitted=moment("SubmitTime", "Submit"),
        start=moment("StartTime", "Start") if hosts else None,
        end=moment("EndTime", "End") if phase.is_over else None,
        limit_seconds=seconds_in(field("TimeLimit", "Timelimit")),
        selector=gpus_in(",".join(map(field, ("tres-per-job", "tres-per-node", "tres-per-task"))))[1],
        is_ending=field("State") == "COMPLETING",
        claim=claim,
    )
