"""Sorts a cluster's objects into jobs: each pod belongs to the top-level object that owns it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fleet.backends.kubernetes import kinds
from fleet.backends.kubernetes.kinds import JOB, Kind
from fleet.backends.kubernetes.lists import WORKLOADS, Lists
from fleet.backends.kubernetes.objects import JOB_LABEL, Object, annotations_of, condition, labels_of

POD_GROUP = "kueue.x-k8s.io/pod-group-name"  # a label or an annotation
# For the pods of a StatefulSet, which is not listed, and for those of a Job that has been deleted.
OWNER_LABELS = {
    "leaderworkerset.sigs.k8s.io/name": kinds.LEADER_WORKER_SET,
    "jobset.sigs.k8s.io/jobset-name": kinds.JOB_SET,
}
Owner = tuple[Kind, str]


@dataclass
class Group:
    """The objects of one job. `top` is None if there is no such object, or it is not to be had."""

    key: str
    name: str
    resource: str
    kind: Kind | None = None
    top: Object | None = None
    children: list[tuple[Kind, Object]] = field(default_factory=list)
    pods: list[Object] = field(default_factory=list)
    workloads: list[Object] = field(default_factory=list)  # Kueue's, unless they have finished
    former_keys: set[str] = field(default_factory=set)

    @property
    def namespace(self) -> str:
        return self.key.partition("/")[0]

    @property
    def owners(self) -> list[tuple[Kind, Object]]:
        return [(self.kind, self.top), *self.children] if self.kind and self.top else self.children

    @property
    def objects(self) -> list[Object]:
        """The highest first."""
        return [*(each for _, each in self.owners), *self.pods]


def groups_of(jobs: Iterable[Object], pods: Iterable[Object], lists: Lists) -> list[Group]:
    sorter = _Sorter(jobs, lists)
    for (namespace, kind, name), subject in sorter.owners.items():
        group = sorter.group_of(namespace, [(kind, name), *sorter.owners_of(subject)])
        if subject is not group.top:
            group.children.append((kind, subject))
    for pod in pods:
        sorter.add_pod(pod)
    for workload in lists[WORKLOADS]:
        sorter.add_workload(workload)
    return list(sorter.groups.values())


class _Sorter:
    def __init__(self, jobs: Iterable[Object], lists: Lists) -> None:
        listed = [*((kind, lists[kind.resource]) for kind in reversed(kinds.CUSTOM_KINDS)), (JOB, jobs)]
        self.owners = {
            (each["metadata"]["namespace"], kind, each["metadata"]["name"]): each
            for kind, objects in listed
            for each in objects
        }
        self.groups: dict[str, Group] = {}
        self.by_pod: dict[tuple[str, str], Group] = {}
        self.by_pod_group: dict[tuple[str, str], Group] = {}

    def owners_of(self, subject: Object) -> list[Owner]:
        """From the nearest to the highest."""
        namespace, labels = subject["metadata"]["namespace"], labels_of(subject)
        labelled = [(kind, labels[label]) for label, kind in OWNER_LABELS.items() if label in labels]
        chain: list[Owner] = []
        candidates = [*_references(subject), *labelled]
        while owner := next((each for each in candidates if each not in chain), None):
            chain.append(owner)
            if found := self.owners.get((namespace, *owner)):
                candidates = list(_references(found))
            else:
                makers = [each for each in _likely_makers(*owner) if (namespace, *each) in self.owners]
                candidates = [*labelled, *makers]
        return chain

    def group_of(self, namespace: str, chain: list[Owner]) -> Group:
        kind, name = chain[-1]
        key, top = _key(namespace, kind, name), self.owners.get((namespace, kind, name))
        group = self.groups.setdefault(key, Group(key, name, kind.kubectl_name, kind, top))
        others = [*chain[:-1], *(() if top else _likely_makers(kind, name))]
        group.former_keys.update(_key(namespace, *each) for each in others)
        return group

    def add_pod(self, pod: Object) -> None:
        namespace, name, labels = pod["metadata"]["namespace"], pod["metadata"]["name"], labels_of(pod)
        alone = (
            f"{namespace}/gpuplan/{labels[JOB_LABEL]}" if labels.get(JOB_LABEL) else f"{namespace}/pod/{name}"
        )
        chain = self.owners_of(pod)
        pod_group = annotations_of(pod).get(POD_GROUP) or labels.get(POD_GROUP)
        if chain:
            group = self.group_of(namespace, chain)
        elif pod_group and not labels.get(JOB_LABEL):
            key = f"{namespace}/workload/{pod_group}"  # Kueue names the group's Workload so.
            group = self.groups.setdefault(key, Group(key, pod_group, "workload"))
        else:
            group = self.groups.setdefault(alone, Group(alone, name, "pod"))
            owners = pod["metadata"].get("ownerReferences", ())
            # No one object stands for them all, or a controller would put the old pod back.
            if group.pods or any(each.get("controller") for each in owners):
                group.resource = ""
        if chain and chain[0][0].name == JOB.name:  # Volcano's kind is named so too.
            alone = _key(namespace, JOB, chain[0][1])
        group.former_keys |= {alone} - {group.key}
        group.pods.append(pod)
        self.by_pod[namespace, name] = group
        if pod_group:
            self.by_pod_group[namespace, pod_group] = group

    def add_workload(self, workload: Object) -> None:
        metadata = workload["metadata"]
        namespace = metadata["namespace"]
        if chain := self.owners_of(workload):
            group = self.groups.get(_key(namespace, *chain[-1]))
        else:
            pods = (each["name"] for each in metadata.get("ownerReferences", ()) if each["kind"] == "Pod")
            found = (self.by_pod.get((namespace, name)) for name in pods)
            group = next(filter(None, found), self.by_pod_group.get((namespace, metadata["name"])))
        if group and not condition(workload, "Finished"):
            group.workloads.append(workload)


def _references(subject: Object) -> Iterator[Owner]:
    for owner in subject["metadata"].get("ownerReferences", ()):
        if kind := kinds.KINDS.get((owner.get("apiVersion", "batch").partition("/")[0], owner.get("kind"))):
            yield kind, owner["name"]


def _likely_makers(kind: Kind, name: str) -> list[Owner]:
    """The owner that the name points to, for an object that was deleted while its pods still end."""
    if kind is kinds.RAY_CLUSTER and (made := re.fullmatch(r"(.+?)(-raycluster)?-[a-z0-9]{5}", name)):
        return [(kinds.RAY_JOB, made[1])]
    return [(kinds.TRAIN_JOB, name)] if kind is kinds.JOB_SET else []


def _key(namespace: str, kind: Kind, name: str) -> str:
    return f"{namespace}/{name}" if kind is JOB else f"{namespace}/{kind.kubectl_name}/{name}"
