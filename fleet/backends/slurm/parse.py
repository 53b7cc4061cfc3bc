"""Reads what `collect.py` posts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from core.imports.errors import Unreadable
from core.slots import Instant
from core.text import count
from fleet.backends.cluster_state import ClusterState, ObservedJob, Phase, claim_in, host_of, on_typed_nodes
from fleet.backends.errors import BackendError
from fleet.backends.interface import KEY
from fleet.backends.slurm.collect import FIELD, NAMED, RECORD, SACCT, SINFO, SQUEUE
from fleet.backends.slurm.hosts import Host, Record, hosts_from
from fleet.backends.slurm.requests import Requests
from fleet.backends.slurm.reservations import reservations_from
from fleet.backends.slurm.states import REQUEUES, phase_of
from fleet.backends.slurm.values import (
    backfill_window,
    gpus_by_type,
    gpus_in,
    hosts_in,
    mig_profile,
    number_in,
    project_in,
    replicas_in,
    seconds_in,
    spread,
    time_limit,
)

# sacct's fields, by squeue's names for them.
AS_IN_SQUEUE = {"JobID": "JobArrayID", "JobIDRaw": "JobID", "JobName": "Name", "User": "UserName"}
AS_IN_SQUEUE |= {"Submit": "SubmitTime", "Start": "StartTime", "End": "EndTime"}
AS_IN_SQUEUE |= {"Timelimit": "TimeLimit", "AllocTRES": "tres-alloc"}
EMPTY = dict.fromkeys(SQUEUE.split(), "")
ASKED = ("tres-per-job", "tres-per-node", "tres-per-task")


def view_from(
    squeue: str, sacct: str, sinfo: str, accounts: str = "", reservations: str = "", scheduler: str = ""
) -> ClusterState:
    """Parse the outputs, or raise BackendError."""
    try:
        hosts = hosts_from(_records("sinfo", sinfo, SINFO, FIELD + RECORD))
        reserved = reservations_from(reservations.replace("\0", ""), hosts)
        for name in {name for each in reserved if each.marks_nodes for name in each.hosts}:
            hosts[name].is_reserved = True
        requests, ours = Requests(hosts, reserved), defaultdict[str, Counter[str]](Counter)
        attempts = _attempts(sacct)
        records = _latest_records(squeue, attempts)
        # The busy GPUs that no job is known to hold. They tell how the other jobs' GPUs are spread.
        unexplained, by_key = Counter({name: host.busy for name, host in hosts.items()}), {}
        for record in sorted(records, key=_uncertainty):
            job, slices = _job(record, hosts, requests, unexplained)
            by_key[job.key] = job
            if job.phase == Phase.RUNNING:
                for name, gpus in job.gpus_by_node.items():
                    unexplained[host_of(name)] -= gpus
                for host, held in slices.items():
                    ours[host] += held
        jobs = [by_key[record["JobArrayID"]] for record in records]
        requeued = [
            replace(_job(record, hosts, requests, {})[0], phase=Phase.PENDING, end=_moment(record["EndTime"]))
            for record in attempts
            if _is_earlier(record, by_key.get(record["JobArrayID"]))
        ]
    except Unreadable as error:
        raise BackendError(str(error)) from None
    nodes = [node for name, host in hosts.items() for node in host.whole_nodes(ours[name])]
    sliced = [node for name, host in hosts.items() if (node := host.sliced_node(ours[name]))]
    listed = sum(job.gpus for job in jobs if job.phase == Phase.RUNNING)
    names = sorted(set(filter(None, map(str.strip, accounts.replace("\0", "").splitlines()))))
    warnings = []
    if (hidden := sum(host.busy for host in hosts.values()) - listed) > 0:
        warnings.append(
            f"sinfo has {count(hidden, 'busy GPU')} more than squeue. May the script's user see all jobs?"
        )
    jobs, requeued = on_typed_nodes(jobs, nodes), on_typed_nodes(requeued, nodes)
    # Without any, scontrol says so. An older script sends nothing.
    known = [each.observed for each in reserved] if reservations else None
    return ClusterState(nodes, jobs, warnings, sliced, requeued, names, known, backfill_window(scheduler))


def _records(command: str, text: str, names: str, ending: str) -> Iterator[Record]:
    """`names` and `ending` are those of an output that does not name its fields."""
    is_named = text.startswith(NAMED + FIELD)
    *records, rest = text.replace("\0", "").split(FIELD + RECORD if is_named else ending)
    columns = records.pop(0).split(FIELD)[1:] if is_named and records else names.split()
    if rest.strip() or not set(columns).issuperset(names.split()):
        raise BackendError(f"The output of {command} is cut off, or was not made by gpuplan's script.")
    for record in records:
        cells = ["" if cell in ("(null)", "N/A") else cell for cell in map(str.strip, record.split(FIELD))]
        # In an unnamed output a job's name or comment, which come last, can add fields or end the record.
        if len(cells) >= len(columns) - 1:
            yield dict(zip(columns, [*cells, ""], strict=False))


def _attempts(sacct: str) -> list[Record]:
    """Oldest first, under squeue's names."""
    attempts = [
        EMPTY | {AS_IN_SQUEUE.get(name, name): cell for name, cell in record.items()}
        for record in _records("sacct", sacct, SACCT, FIELD + "\n")
    ]
    return sorted(attempts, key=lambda record: number_in(record["SubmitTime"]))


def _is_earlier(attempt: Record, job: ObservedJob | None) -> bool:
    """Whether the job was queued again after this attempt."""
    start, end = _moment(attempt["StartTime"]), _moment(attempt["EndTime"])
    if not (job and start and end and start < end and attempt["State"] in REQUEUES):
        return False
    return job.start is None or start < job.start


def _uncertainty(record: Record) -> int:
    """0 if it says how many GPUs the job has on each node, and otherwise its number of nodes."""
    is_told = record.get("Allocation") or gpus_in(record["tres-per-node"])[0]
    return 0 if is_told else number_in(record["NumNodes"])


def _latest_records(squeue: str, attempts: Sequence[Record]) -> list[Record]:
    """One for each job. sacct has one for each attempt. squeue ran after it, and overrides it."""
    ended = {record["JobArrayID"]: record for record in attempts if _moment(record["EndTime"])}
    latest: dict[str, Record] = {record["JobArrayID"]: record for record in attempts}
    latest = {key: record for key, record in latest.items() if phase_of(record["State"]).is_over}
    for record in _records("squeue", squeue, SQUEUE, FIELD + RECORD):
        key = record["JobArrayID"]
        # A job that copies its files out has given its GPUs back.
        if not (record["State"] == "STAGE_OUT" and key in latest):
            latest[key] = {**record, "LastEnd": ended.get(key, EMPTY)["EndTime"]}
    return list(latest.values())


def _job(
    record: Record, hosts: Mapping[str, Host], requests: Requests, unexplained: Mapping[str, int]
) -> tuple[ObservedJob, dict[str, Counter[str]]]:
    """Return the job, and if it is gpuplan's, the slices that it holds on each host."""
    phase = phase_of(record["State"])
    if phase == Phase.PENDING and requests.is_held(record):
        phase = Phase.HELD
    claim = claim_in(record["Comment"], record["Name"])
    # A TRES has GPUs only where accounting tracks them. Otherwise the request says.
    gpus = (
        gpus_in(record["tres-alloc"])[0]
        or gpus_in(record["tres-per-job"])[0]
        or gpus_in(record["tres-per-node"])[0] * number_in(record["NumNodes"])
        or gpus_in(record["tres-per-task"])[0] * number_in(record["NumTasks"])
    )
    selector = gpus_in(",".join(record[name] for name in ASKED))[1] or gpus_in(record["tres-alloc"])[1]
    names = [] if record["NodeList"] in ("", "None assigned") else hosts_in(record["NodeList"])
    replicas = replicas_in(record["tres-per-node"]) * max(1, len(names)) or replicas_in(record["tres-alloc"])
    by_node, slices = Counter[str](), defaultdict[str, Counter[str]](Counter)
    busy = unexplained if phase == Phase.RUNNING and _uncertainty(record) else {}
    held = _allocation(record, names) or _likely_allocation(record, names, gpus, selector, hosts, busy)
    for name, gpu_type, number in held:
        host = hosts.get(name)
        if host and not (host.whole or gpu_type):
            gpu_type = next(iter(host.gpus), "")
        if profile := mig_profile(gpu_type):
            slices[name][profile] += number
        # Only the plan knows how large a job's slice is. Other jobs' are in the nodes' `slices`.
        by_node[host.node_name(gpu_type) if host else name] += 0 if profile and not claim else number
    gpus = max(gpus, sum(number for *_, number in held))
    if replicas and not gpus:
        gpus = int(bool(claim))
        for name, number in spread(replicas, dict.fromkeys(names, replicas)).items():
            slices[name][""] += number
            by_node[name] = gpus if name == names[0] else 0
    job = ObservedJob(
        key=record["JobArrayID"],
        name=record["Name"],
        owner=record["Account"],
        phase=phase,
        gpus=gpus if claim or names or not mig_profile(selector) else 0,
        gpus_by_node=dict.fromkeys(set(names) - set(map(host_of, by_node)), 0) | by_node,
        submitted=_moment(record["SubmitTime"]),
        start=_moment(record["StartTime"]) if names else None,
        end=_moment(record["EndTime"]) if phase.is_over else None,
        limit_seconds=time_limit(seconds_in(record["TimeLimit"])),
        selector=selector,
        is_ending=record["State"] in ("COMPLETING", "STAGE_OUT"),
        claim=claim,
        raw_id=record.get("JobID", ""),
        user=record.get("UserName", ""),
        project=project_in(record["Comment"], record.get("WCKey", "")),
    )
    if phase in (Phase.PENDING, Phase.HELD):
        # If it was queued again, its last attempt has ended.
        last_end = _moment(record.get("LastEnd", "")) if phase == Phase.PENDING else None
        job = replace(job, request=requests.of(record, gpus, selector), end=last_end)
        if not (job.gpus or KEY.fullmatch(job.name)) and (gpus or replicas):
            number = gpus or max(
                replicas, replicas_in(record["tres-per-node"]) * number_in(record["NumNodes"])
            )
            job = replace(job, request=requests.of_slices(record, number, selector if gpus else ""))
    if claim or KEY.fullmatch(job.name):
        return job, slices
    outside = {name: hosts[name].in_offered_units(held) for name, held in slices.items() if name in hosts}
    return replace(job, slices=outside) if outside else job, {}


def _allocation(record: Record, names: list[str]) -> list[tuple[str, str, int]]:
    """Each host, GPU type and number, as scontrol gave them. Nothing unless they are the job's hosts."""
    pairs = (part.partition("=") for part in record.get("Allocation", "").split())
    by_host = {name: gres for nodes, _, gres in pairs for name in hosts_in(nodes)}
    if not by_host.keys() >= set(names):
        return []
    return [(name, *held) for name in names for held in gpus_by_type(by_host[name]) if held[1]]


def _likely_allocation(
    record: Record,
    names: list[str],
    gpus: int,
    selector: str,
    hosts: Mapping[str, Host],
    busy: Mapping[str, int],
) -> list[tuple[str, str, int]]:
    """From its GPUs by type, or else from the nodes' `busy` GPUs, or else from their sizes."""
    typed = [(gpu_type, number) for gpu_type, number in gpus_by_type(record["tres-alloc"]) if gpu_type]
    if len(names) == 1 and typed and sum(number for _, number in typed) == gpus:
        return [(names[0], *held) for held in typed]
    if len(typed) > 1 and set(names) <= hosts.keys():
        held = [
            (name, gpu_type, share)
            for gpu_type, number in typed
            for name, share in spread(number, {name: hosts[name].gpus[gpu_type] for name in names}).items()
            if share
        ]
        if sum(share for *_, share in held) == gpus:
            return held
    sizes = {name: max(0, busy.get(name, 0)) for name in names}
    if sum(sizes.values()) < gpus:
        sizes = {name: hosts[name].gpus.total() if name in hosts else gpus for name in names}
    return [(name, selector, number) for name, number in spread(gpus, sizes).items()]


def _moment(text: str) -> Instant | None:
    return at if (at := number_in(text)) > 10**9 else None
