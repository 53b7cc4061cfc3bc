"""A scheduler's queue at one moment. A node is known by its index in `Queue.nodes`."""

from dataclasses import dataclass

from core.slots import Instant
from fleet.backends.cluster_state import LONGEST_BACKFILL_WINDOW, Request

Held = tuple[tuple[int, int], ...]  # (node, GPUs on it)


@dataclass(frozen=True)
class QueueNode:
    name: str
    pool_id: int
    gpus: int  # 0 while it takes no new job
    is_restricted: bool = False  # It takes only the jobs that have it in their set of nodes.
    # If it stands for the node's slices of one kind: their profile, and how many it has. `gpus` counts those.
    slices: tuple[str, int] | None = None


@dataclass(frozen=True)
class AdvanceReservation:
    """Only the jobs that ask for it by its name may hold these GPUs in its time."""

    name: str
    start: Instant
    end: Instant
    held: Held
    is_floating: bool = False  # It stays as far ahead as it is now.


@dataclass(frozen=True)
class JobTraits:
    """What a job's run time is forecast from."""

    name: str
    user: str
    account: str
    gpus: int
    limit_seconds: int | None
    array: str = ""  # Slurm's number for the array of which it is a task


@dataclass(frozen=True)
class RunningJob:
    traits: JobTraits
    start: Instant
    held: Held
    expected_end: Instant | None = None  # of a job with an estimate, which gpuplan has planned


@dataclass(frozen=True)
class QueuedJob:
    """`node_set` is an index into `Queue.node_sets`: thousands of jobs share a few sets of nodes."""

    key: str
    traits: JobTraits
    submitted: Instant
    request: Request
    node_set: int
    job_id: int | None = None
    selector: str = ""  # of the GPUs that it asks for


@dataclass(frozen=True)
class Queue:
    """With `reserves_nodes`, as on Slurm, a job passes the first blocked one only if it cannot delay it."""

    now: Instant
    nodes: tuple[QueueNode, ...]
    node_sets: tuple[frozenset[int], ...]
    running: tuple[RunningJob, ...]
    waiting: tuple[QueuedJob, ...]  # in the scheduler's order
    reserves_nodes: bool
    reservations: tuple[AdvanceReservation, ...] = ()
    backfill_window: int = LONGEST_BACKFILL_WINDOW  # A job that cannot start within it reserves no nodes.


@dataclass(frozen=True)
class EndedJob:
    """However it ended: a job that fails at once, or runs into its limit, frees its GPUs then."""

    traits: JobTraits
    seconds: int
