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
