"""Which slices a job may use, and in words why not."""

from typing import Protocol

from core.text import count
from fleet.sharing.slices import Size, SliceKind
from fleet.snapshot import PoolSnapshot, SharingSnapshot
from planner.scheduling.snapshot import Allocation, JobSnapshot


class Held(Protocol):
    """A placement or a run."""

    @property
    def num_gpus(self) -> int: ...

    @property
    def slice(self) -> str: ...


def slice_blocker(job: JobSnapshot, pool: PoolSnapshot, group: SharingSnapshot, kind: SliceKind) -> str:
    """Empty if the job may use that kind of slice."""
    if job.gpu_share is None:
        return "it asks for whole GPUs"
    if not group.serves(job.team_id):
        return "those nodes are for another team"
    size = Size(job.min_memory_gb, job.gpu_share, job.needs_isolation)
    return kind.obstacle(size.on(pool.speed, named_speed=job.named_speed))


def slices_for(job: JobSnapshot, pool: PoolSnapshot) -> list[SliceKind]:
    return [
        kind for group in pool.sharing for kind in group.kinds if not slice_blocker(job, pool, group, kind)
    ]


def no_slice_reason(job: JobSnapshot, pool: PoolSnapshot) -> str:
    """About the slice that comes closest, in a pool that has some."""
    if not any(group.kinds for group in pool.sharing):  # The GPU type's name or memory has been edited.
        return f"{pool.gpu_type} no longer has the MIG profiles of those nodes"

    def closeness(option: tuple[SharingSnapshot, SliceKind]) -> tuple[bool, bool, float]:
        group, kind = option
        return group.serves(job.team_id), kind.is_isolated or not job.needs_isolation, kind.compute

    group, kind = max(((group, kind) for group in pool.sharing for kind in group.kinds), key=closeness)
    return slice_blocker(job, pool, group, kind)


def size_in_words(held: Held) -> str:
    return f"a {held.slice} slice" if held.slice else count(held.num_gpus, "GPU")


def speed_on(pool: PoolSnapshot, held: Allocation) -> float:
    kind = pool.slice_kind(held.shared_nodes_id, held.slice)
    return pool.speed / (kind.slowdown if kind else 1)
