"""A scheduler's nodes and jobs at one moment, in the same terms for Slurm and Kubernetes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from core.slots import Instant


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


@dataclass(frozen=True)
class PodTemplate:
    """Where a Kubernetes object describes its pods with GPUs. Paths are JSON pointers."""

    path: str  # of the pod's spec
    node_selector: dict[str, str]
    has_node_affinity: bool
    replicas: dict[str, int]  # the fields that give the number of such pods
    gpu_counts: tuple[str, ...]  # the fields that give the GPUs of one


@dataclass(frozen=True)
class Request:
    """What a waiting job asks of its scheduler, and where it stands in the queue."""

    priority: float = 0  # The highest starts first. Of equals, the one that was submitted first.
    # The nodes that its partition, GPU type, constraints, selectors and tolerations allow. None: all.
    nodes: frozenset[str] | None = None
    # The same, had it asked for no GPU type.
    nodes_of_any_type: frozenset[str] | None = None
    # The GPUs that it needs on one node, for each of its nodes or pods. Empty: any spread will do.
    parts: tuple[int, ...] = ()
    queue: str = ""  # Slurm's partitions, or Kueue's LocalQueue.
    reason: str = ""  # Why it waits, in the scheduler's words.
    capped_by: Cap | None = None
    # For the commands that move it.
    resource: str = ""  # on Kubernetes, as kubectl names it: "job", "pod", "pytorchjob"
    script: str = ""  # on Slurm, the path of its batch script
    working_directory: str = ""
    constraint: str = ""  # on Slurm
    templates: tuple[PodTemplate, ...] = ()


@dataclass(frozen=True)
class ObservedNode:
    """`fault` says why it takes no new job. `selector` is how a job asks for its type of GPU."""

    name: str
    gpus: int
    gpu_type: str
    selector: str = ""
    partition: str = ""
    fault: str = ""
    is_down: bool = False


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
    selector: str = ""  # of the GPUs that it asks for
    is_ending: bool = False  # It is releasing its nodes one by one.
    is_resting: bool = False  # It waits between two pods, and has lost nothing.
    user: str = ""  # who submitted it, by the scheduler's name for them
    project: str = ""
    request: Request = Request()  # of a job that waits


@dataclass(frozen=True)
class ClusterState:
    """`sliced` are the nodes that offer slices and no whole GPUs. Their `gpus` counts the slices."""

    nodes: Sequence[ObservedNode]
    jobs: Sequence[ObservedJob]
    warnings: Sequence[str] = ()
    sliced: Sequence[ObservedNode] = ()


def without_external_slices(jobs: Iterable[ObservedJob], sliced: Sequence[ObservedNode]) -> list[ObservedJob]:
    """Count no GPUs for external jobs on sliced nodes: only the plan knows how large a job's slice is."""
    names = {node.name for node in sliced}
    counted = []
    for job in jobs:
        if not job.claim and (on_slices := names.intersection(job.gpus_by_node)):
            job = replace(job, gpus_by_node={**job.gpus_by_node, **dict.fromkeys(on_slices, 0)})
        counted.append(job)
    return counted


def claim_in(*texts: str) -> int | None:
    found = re.search(r"\bgpuplan(?:-job)?[-:=]([0-9]{1,18})\b", " ".join(texts))
    return int(found[1]) if found else None
