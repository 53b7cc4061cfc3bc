"""The lists that gpuplan reads beside nodes, Jobs and pods, where a cluster has them and allows it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fleet.backends.kubernetes.objects import Object

DRA_GROUP, KUEUE_GROUP = "resource.k8s.io", "kueue.x-k8s.io"


class Resource(NamedTuple):
    group: str
    plural: str

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}".rstrip(".")


QUOTAS = Resource("", "resourcequotas")
PRIORITY_CLASSES = Resource("scheduling.k8s.io", "priorityclasses")
WORKLOADS, LOCAL_QUEUES, CLUSTER_QUEUES, FLAVORS = KUEUE = tuple(
    Resource(KUEUE_GROUP, name) for name in ("workloads", "localqueues", "clusterqueues", "resourceflavors")
)
RESOURCE_SLICES, CLAIMS, CLAIM_TEMPLATES, DEVICE_CLASSES = DRA = tuple(
    Resource(DRA_GROUP, name)
    for name in ("resourceslices", "resourceclaims", "resourceclaimtemplates", "deviceclasses")
)


@dataclass(frozen=True)
class Lists:
    """What the cluster does not serve is neither in `read` nor `forbidden`."""

    read: Mapping[Resource, Sequence[Object]] = field(default_factory=dict)
    forbidden: frozenset[Resource] = frozenset()

    def __getitem__(self, resource: Resource) -> Sequence[Object]:
        return self.read.get(resource, ())

    def by_name(self, resource: Resource) -> dict[tuple[str, str], Object]:
        """By namespace and name. The namespace is empty for what has none."""
        return {
            (each["metadata"].get("namespace", ""), each["metadata"]["name"]): each for each in self[resource]
        }
