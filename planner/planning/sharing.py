"""Which slices a job may use, and in words why not."""

from core.text import count
from fleet.facts import PoolFacts, SharingFacts
from fleet.sharing.slices import SliceKind
from planner.planning.facts import Booking, JobFacts, RunFacts


def slice_obstacle(job: JobFacts, pool: PoolFacts, group: SharingFacts, kind: SliceKind) -> str:
    """Empty if the job may use that kind of slice."""
    if job.gpu_share is None:
        return "it asks for whole GPUs"
    if not group.serves(job.team_id):
        return "those nodes are for another team"
    if job.needs_isolation and not kind.is_isolated:
        return f"it needs isolation, which {kind.name} does not give"
    if not kind.holds(job.min_memory_gb, 0):
        return f"it needs {job.min_memory_gb:,} GB, and {kind.name} has {kind.memory_gb:.3g}"
    # A slower GPU must give it more. A faster one may not give it less: there it is planned to run faster.
    compute = min(1.0, job.gpu_share * max(1.0, job.named_speed / pool.speed))
    if not kind.holds(0, compute):
        return f"it needs {compute:.0%} of the GPU's compute, and {kind.name} has {kind.compute:.0%}"
    return ""


def slices_for(job: JobFacts, pool: PoolFacts) -> list[SliceKind]:
    return [
        kind for group in pool.sharing for kind in group.kinds if not slice_obstacle(job, pool, group, kind)
    ]


def no_slice_reason(job: JobFacts, pool: PoolFacts) -> str:
    """About the slice that comes closest, in a pool that has some."""
    _, group, kind = max(
        (
            (
                (group.serves(job.team_id), kind.is_isolated or not job.needs_isolation, kind.compute),
                group,
                kind,
            )
            for group in pool.sharing
            for kind in group.kinds
        ),
        key=lambda entry: entry[0],
    )
    return slice_obstacle(job, pool, group, kind)


def size_in_words(held: Booking | RunFacts) -> str:
    return f"a {held.slice} slice" if held.slice else count(held.num_gpus, "GPU")


def speed_on(pool: PoolFacts, held: Booking | RunFacts) -> float:
    kind = pool.slice_kind(held.shared_nodes_id, held.slice)
    return pool.speed / (kind.slowdown if kind else 1)
