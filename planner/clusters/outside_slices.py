"""Sizes the outside jobs that hold slices of GPUs, so that they get runs and are charged."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from fleet.backends.cluster_state import ClusterState, ObservedJob, Phase
from fleet.models import Cluster, Node, SharedNodes
from fleet.sharing.slices import SliceKind, rounded_down

# The name of a slice that is not of one MIG profile.
SHARED = "shared"


def mig_kinds(nodes: Iterable[Node]) -> dict[tuple[int, str], SliceKind]:
    """By node and profile, the instances of the nodes that are set aside for MIG."""
    groups = SharedNodes.objects.filter(pool__in={node.rack.pool_id for node in nodes})
    return {
        (node.pk, kind.profile): kind
        for group in groups.select_related("pool__gpu_type").prefetch_related("nodes")
        for kind in group.kinds
        if kind.profile
        for node in group.nodes.all()
    }


class SliceSizer:
    def __init__(self, cluster: Cluster, view: ClusterState, nodes: Mapping[str, Node]) -> None:
        self.cluster, self.view, self.nodes = cluster, view, nodes

    def sized(self, jobs: Iterable[ObservedJob]) -> Iterator[ObservedJob]:
        """A job that has only slices gets one GPU for each MIG instance, and its shards rounded up."""
        for job in jobs:
            if job.slices and not any(job.gpus_by_node.values()):
                yield self._sized(job)
            elif job.phase in (Phase.PENDING, Phase.HELD) and not job.gpus and job.key in self._followed:
                # It has been queued again. It stays on record, and is no demand for whole GPUs.
                yield replace(job, phase=Phase.HELD, gpus=1)
            else:
                yield job

    def _sized(self, job: ObservedJob) -> ObservedJob:
        held, gpus, profiles = Counter[str](), 0.0, set()
        for name, slices in job.slices.items():
            for profile, number in slices.items():
                if name in self.nodes and (part := number * self._fraction(name, profile)):
                    held[name] += number if profile else math.ceil(round(part, 6)) or 1
                    gpus += part
                    profiles.add(profile or SHARED)
        if not held:
            return job
        name = profiles.pop() if len(profiles) == 1 else SHARED
        share = rounded_down(min(1, gpus / held.total()))
        return replace(job, gpus=held.total(), gpus_by_node=held, slice=name, gpu_share=share)

    def _fraction(self, name: str, profile: str) -> float:
        """The part of a GPU that one of the scheduler's units is. 0 if that is not known."""
        node, offered = self.nodes[name], self._offered.get((name, profile), 0)
        if not profile:
            return node.num_gpus / offered if offered else 0
        if (kind := self._kinds.get((node.pk, profile))) is None:
            return 0
        planned = node.num_gpus * kind.per_gpu
        return kind.gpu_fraction * planned / max(planned, offered)

    @cached_property
    def _followed(self) -> set[str]:
        rows = self.cluster.scheduler_jobs.filter(ended_at=None, job__is_external=True)
        return set(rows.exclude(job__gpu_share=None).values_list("key", flat=True))

    @cached_property
    def _offered(self) -> dict[tuple[str, str], int]:
        # A node can offer its slices under the name of whole GPUs.
        offered = {(node.name, ""): node.gpus for node in self.view.sliced if not node.slices}
        for node in (*self.view.nodes, *self.view.sliced):
            offered |= {(node.name, profile): each.offered for profile, each in node.slices.items()}
        return offered

    @cached_property
    def _kinds(self) -> dict[tuple[int, str], SliceKind]:
        return mig_kinds(self.nodes.values())
