"""A scheduler's nodes and jobs at one moment, in the same terms for Slurm and Kubernetes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from textwrap import shorten

from core.slots import DAY, Instant

UNKNOWN_TYPE = "Unknown GPU"  # of GPUs in a host with several types, until someone names them
LONGEST_BACKFILL_WINDOW = 30 * DAY  # that Slurm accepts
BEING_REMOVED = "being removed"  # The fault of a node that leaves the fleet once it is no longer listed.


class Phase(StrEnum):
    HELD = "held"  # It waits for something other than GPUs.
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_over(self) -> bool:
        return self in (Phase.COMPLETED, Phase.FAILED, Phase.CANCELLED)


class Cap(StrEnum):
    """Whose limit on running jobs or GPUs a job waits for."""

    USER = "user"
    ACCOUNT = "account"
    ARRAY = "array"


@dataclass(frozen=True)
class PodTemplate:
    """Where a Kubernetes object describes its pods with GPUs. Paths are JSON pointers."""

    path: str  # of the pod's spec
    node_selector: dict[str, str]
    has_node_affinity: bool
    replicas: dict[str, int]  # the fields that give the number of such pods
    gpu_counts: tuple[str, ...]  # the fields that give the GPUs of one
    gpus: int = 0  # of one
    claim: str = ""  # its entry in `resourceClaims` for GPUs, if a new claim template can stand in for that
    # The `resources` of each container that uses any claim, with its limits.
    claim_users: dict[str, dict[str, str]] = field(default_factory=dict)
    num_claims: int = 0  # for GPUs or anything else


@dataclass(frozen=True)
class Request:
    """What a waiting job asks of its scheduler, and where it stands in the queue."""

    priority: float = 0  # The highest starts first. Of equals, the one that was submitted first.
    # The nodes that its partition, GPU type, constraints, selectors and tolerations allow. None: all.
    nodes: frozenset[str] | None = None
    # The GPUs that it needs on one node, for each of its nodes or pods. Empty: any spread will do.
    parts: tuple[int, ...] = ()
    queue: str = ""  # Slurm's partitions, or Kueue's LocalQueue.
    reason: str = ""  # Why it waits, in the scheduler's words.
    capped_by: Cap | None = None
    max_running: int = 0  # of the tasks of its array in Slurm. 0: any number.
    reservations: str = ""  # those in Slurm that it may use, with commas
    # Of an outside job that asks for slices and no whole GPU: their profile and number, as in a node's
    # `slices`. `nodes` and `parts` are then about those.
    slices: tuple[str, int] | None = None
    # For the commands that move it.
    resource: str = ""  # on Kubernetes, as kubectl names it: "job", "pod", "pytorchjob"
    tres: tuple[str, str] = ("", "")  # on Slurm, the field that asks for its GPUs, and its value
    working_directory: str = ""
    constraint: str = ""  # on Slurm
    options: tuple[tuple[str, str], ...] = ()  # on Slurm, more of sbatch's options and their values
    templates: tuple[PodTemplate, ...] = ()

    @property
    def short_reason(self) -> str:
        """As it is stored and shown."""
        return shorten("".join(filter(str.isprintable, self.reason)), 200, placeholder=" …")


@dataclass(frozen=True)
class Slices:
    """A node's slices of one kind, in the scheduler's unit: instances, replicas, shards or parts of MPS."""

    offered: int
    outside: int = 0  # held by jobs that are not gpuplan's


@dataclass(frozen=True)
class ObservedNode:
    """`fault` says why it takes no new job. `selector` is how a job asks for its type of GPU.

    A host with several types of GPU is a node for each: see `typed_name`.
    """

    name: str
    gpus: int
    gpu_type: str
    selector: str = ""
    partition: str = ""
    fault: str = ""
    is_down: bool = False
    # Its GPUs are in service. Its fault keeps off only the jobs that do not have it in `Request.nodes`.
    is_restricted: bool = False
    memory_gb: int | None = None  # of one GPU
    # By MIG profile, or under "" for parts of whole GPUs. Empty: it has none, or they are unknown.
    slices: Mapping[str, Slices] = field(default_factory=dict)
    # Of a node that offers the same GPUs whole and in slices: those of which outside jobs hold a slice.
    gpus_in_slices: int = 0
    is_mixed: bool = False  # A job that asks for these GPUs may get those of its host's other types.


@dataclass(frozen=True)
class ObservedReservation:
    """GPUs that the scheduler keeps for the jobs that ask for it by name, or for maintenance."""

    name: str
    start: Instant
    end: Instant
    gpus: Mapping[str, int | None]  # by node. None: all that it has.
    is_maintenance: bool = False
    is_floating: bool = False  # It stays as far ahead as it is now, so it only keeps long jobs off.
    repeats: str = ""  # Slurm's flag, such as DAILY


@dataclass(frozen=True)
class ObservedJob:
    """`owner` is an account or a namespace. `claim` is the gpuplan job that its name or label refers to."""

    key: str
    name: str
    owner: str
    phase: Phase
    gpus: int
    gpus_by_node: Mapping[str, int] = field(default_factory=dict)
    submitted: Instant | None = None
    start: Instant | None = None
    end: Instant | None = None
    limit_seconds: int | None = None
    claim: int | None = None
    raw_id: str = ""  # Slurm's number for it. An array's task has one besides its key.
    selector: str = ""  # of the GPUs that it asks for
    is_ending: bool = False  # It is releasing its nodes one by one.
    is_resting: bool = False  # It waits between two pods, and has lost nothing.
    user: str = ""  # who submitted it, by the scheduler's name for them
    project: str = ""
    request: Request = Request()  # of a job that waits
    former_keys: tuple[str, ...] = ()  # under which its parts may be on record as jobs of their own
    # Of an outside job: by node, the slices that it holds, in the units of the node's `slices`.
    slices: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    slice: str = ""  # Once those are sized: what each of its `gpus` is, and which part of a GPU.
    gpu_share: float = 1.0


@dataclass(frozen=True)
class ClusterState:
    """`sliced` are the nodes that offer slices and no whole GPUs. Their `gpus` counts the slices.

    `requeued` are the jobs' earlier attempts, oldest first. Each is pending, with a start and an end.
    """

    nodes: Sequence[ObservedNode]
    jobs: Sequence[ObservedJob]
    warnings: Sequence[str] = ()
    sliced: Sequence[ObservedNode] = ()
    requeued: Sequence[ObservedJob] = ()
    accounts: Sequence[str] = ()  # Slurm's. Empty: they are not known.
    reservations: Sequence[ObservedReservation] | None = None  # None: they are not known.
    backfill_window: int | None = None  # Slurm's, in seconds. None: it is not known.


def without_external_slices(jobs: Iterable[ObservedJob], sliced: Sequence[ObservedNode]) -> list[ObservedJob]:
    """Count no GPUs for external jobs on sliced nodes. What they hold there is slices."""
    names = {node.name for node in sliced}
    counted = []
    for job in jobs:
        if not job.claim and (on_slices := names.intersection(job.gpus_by_node)):
            slices = {**{name: {"": job.gpus_by_node[name]} for name in on_slices}, **job.slices}
            job = replace(
                job, gpus_by_node={**job.gpus_by_node, **dict.fromkeys(on_slices, 0)}, slices=slices
            )
        counted.append(job)
    return counted


def typed_name(host: str, gpu_type: str) -> str:
    """The name of the node that stands for one type's GPUs in a host with several types."""
    return f"{host}/{gpu_type}"


def host_of(node_name: str) -> str:
    return node_name.partition("/")[0]


def is_untyped(node_name: str) -> bool:
    """Whether the name says nothing of the GPUs' type, so that they may come back under one that does."""
    return node_name.partition("/")[2] in ("", UNKNOWN_TYPE)


def on_typed_nodes(jobs: Sequence[ObservedJob], nodes: Iterable[ObservedNode]) -> list[ObservedJob]:
    """Move the GPUs that jobs hold on a host with several types to that host's nodes.

    A job gets those of its `selector`. One that names no type gets what the others leave.
    """
    typed = defaultdict[str, list[ObservedNode]](list)
    for node in nodes:
        if host_of(node.name) != node.name:
            typed[host_of(node.name)].append(node)
    free = Counter({node.name: node.gpus for alike in typed.values() for node in alike})
    moved = list(jobs)
    mixed = (at for at, job in enumerate(jobs) if not typed.keys().isdisjoint(job.gpus_by_node))
    # The oldest choose first, so that a new job moves no other.
    for at in sorted(mixed, key=lambda at: (not jobs[at].selector, jobs[at].start or 0, jobs[at].key)):
        job = jobs[at]
        held = Counter({name: gpus for name, gpus in job.gpus_by_node.items() if name not in typed})
        room = free if job.phase == Phase.RUNNING else free.copy()
        for host in sorted(typed.keys() & job.gpus_by_node.keys()):
            left = job.gpus_by_node[host]
            choices = [node for node in typed[host] if node.selector == job.selector] or typed[host]
            choices = sorted(choices, key=lambda node: room[node.name] < job.gpus_by_node[host])
            for node in choices:
                if taken := left if node is choices[-1] else min(left, max(0, room[node.name])):
                    held[node.name] += taken
                    room[node.name] -= taken
                    left -= taken
        moved[at] = replace(job, gpus_by_node=dict(held))
    return moved


def claim_in(*texts: str) -> int | None:
    found = re.search(r"\bgpuplan(?:-job)?[-:=]([0-9]{1,18})\b", " ".join(texts))
    return int(found[1]) if found else None
