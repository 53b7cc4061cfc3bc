"""Sizes the outside jobs that hold slices of GPUs, so that they get runs and are charged."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from fleet.backends.cluster_state import ClusterState, ObservedJob, Phase, Request
from fleet.models import Cluster, Node, SharedNodes
from fleet.sharing.slices import SliceKind, rounded_down
from planner.clusters.models import slices_key

# The name of a slice that is not of one MIG profile.
SHARED = "shared"


@dataclass(frozen=True)
class SliceSize:
    """A job's slices as a run has them: one GPU for each MIG instance, and its shards rounded up."""

    held: Counter[str]  # by node. Empty: their size is not known.
    name: str
    gpu_share: float


class SliceSizes:
    """`offered` has how many slices each node offers, by its name and their profile."""

    def __init__(self, nodes: Mapping[str, Node], offered: Mapping[tuple[str, str], int]) -> None:
        self.nodes, self.offered = nodes, offered

    def of(self, slices: Mapping[str, Mapping[str, int]]) -> SliceSize:
        held, gpus, profiles = Counter[str](), 0.0, set()
        for name, by_profile in slices.items():
            for profile, number in by_profile.items():
                if name in self.nodes and (part := number * self._fraction(name, profile)):
                    held[name] += number if profile else math.ceil(round(part, 6)) or 1
                    gpus += part
                    profiles.add(profile or SHARED)
        share = rounded_down(min(1, gpus / held.total())) if held else 1.0
        return SliceSize(held, profiles.pop() if len(profiles) == 1 else SHARED, share)

    def asked(self, request: Request) -> SliceSize:
        """Those of a waiting job, as the first node that can give them has them."""
        profile, number = request.slices or ("", 0)
        names = (name for name in self.nodes if request.nodes is None or name in request.nodes)
        first = next((name for name in names if self._fraction(name, profile)), "")
        return self.of({first: {profile: number}})

    def _fraction(self, name: str, profile: str) -> float:
        """The part of a GPU that one of the scheduler's units is. 0 if that is not known."""
        node, offered = self.nodes[name], self.offered.get((name, profile), 0)
        if not profile:
            return node.num_gpus / offered if offered else 0
        if (kind := self.mig_kinds.get((node.pk, profile))) is None:
            return 0
        planned = node.num_gpus * kind.per_gpu
        return kind.gpu_fraction * planned / max(planned, offered)

    @cached_property
    def mig_kinds(self) -> dict[tuple[int, str], SliceKind]:
        """By node and profile, the instances of the nodes that are set aside for MIG."""
        groups = SharedNodes.objects.filter(pool__in={node.rack.pool_id for node in self.nodes.values()})
        return {
            (node.pk, kind.profile): kind
            for group in groups.select_related("pool__gpu_type").prefetch_related("nodes")
            for kind in group.kinds
            if kind.profile
            for node in group.nodes.all()
        }


def slices_offered(view: ClusterState) -> dict[tuple[str, str], int]:
    # A node can offer its slices under the name of whole GPUs.
    offered = {(node.name, ""): node.gpus for node in view.sliced if not node.slices}
    for node in (*view.nodes, *view.sliced):
        offered |= {(node.name, profile): each.offered for profile, each in node.slices.items()}
    return offered


def with_sized_slices(
    jobs: Iterable[ObservedJob], sizes: SliceSizes, cluster: Cluster
) -> Iterator[ObservedJob]:
    """A job that has both whole GPUs and slices becomes a job for each."""
    rows = cluster.scheduler_jobs.filter(ended_at=None, job__is_external=True).exclude(job__gpu_share=None)
    followed = {
        key: (gpus or 1, share or 1.0)
        for key, gpus, share in rows.values_list("key", "job__gpus", "job__gpu_share")
    }
    for job in jobs:
        if job.request.slices and (size := sizes.asked(job.request)).held:
            yield replace(job, gpus=size.held.total(), slice=size.name, gpu_share=size.gpu_share)
            continue
        if job.phase in (Phase.PENDING, Phase.HELD) and not job.gpus and job.key in followed:
            # It has been queued again, for slices that cannot be sized. It stays on record as it was.
            gpus, share = followed[job.key]
            yield replace(job, gpus=gpus, slice=SHARED, gpu_share=share)
            continue
        if not (job.slices and (size := sizes.of(job.slices)).held):
            yield job
            continue
        part = replace(job, gpus=size.held.total(), gpus_by_node=size.held)
        if any(job.gpus_by_node.values()):
            yield job
            part = replace(part, key=slices_key(job.key), request=Request(), former_keys=())
        yield replace(part, slice=size.name, gpu_share=size.gpu_share)
