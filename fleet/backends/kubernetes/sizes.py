"""How many pods a job wants, and with how many GPUs each."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fleet.backends.kubernetes.cards import slices_by_profile
from fleet.backends.kubernetes.devices import Devices
from fleet.backends.kubernetes.groups import Group
from fleet.backends.kubernetes.kinds import (
    JOB,
    JOB_SET,
    Kind,
    is_suspended,
    job_set_left,
    pods_left,
    workload_pod_sets,
)
from fleet.backends.kubernetes.nodes import is_our_slice
from fleet.backends.kubernetes.objects import (
    AMD,
    NVIDIA,
    Object,
    annotations_of,
    gpus_in,
    has_ended,
    is_deleted,
    number,
    pod_resources,
)

POD_GROUP_SIZE = "kueue.x-k8s.io/pod-group-total-count"
MOST_PODS = 100_000  # Kubernetes allows an indexed Job no more at once.


@dataclass(frozen=True)
class Pods:
    """Pods that are alike. They ask for `gpus` each, by `name`: a resource or a DRA driver."""

    template: Object
    count: int
    gpus: int
    name: str
    product: str = ""  # that a DRA claim asks for
    profile: str | None = None  # They ask for slices with a resource name of their own.


def sized(namespace: str, pod_sets: Iterable[tuple[Object, int]], devices: Devices) -> list[Pods]:
    """Those with GPUs. A slice that one of gpuplan's manifests asks for counts as one."""
    found = []
    for template, count in pod_sets:
        resources, claims = (
            pod_resources(template.get("spec") or {}),
            list(devices.wanted(namespace, template)),
        )
        gpus = gpus_in(resources) + sum(each.gpus for each in claims) or int(is_our_slice(template))
        name = claims[0].driver if claims else AMD if resources[AMD] else NVIDIA
        if gpus and count:
            found.append(
                Pods(template, min(count, MOST_PODS), gpus, name, claims[0].product if claims else "")
            )
    return found


def declared(group: Group, devices: Devices) -> list[Pods]:
    """The job's pods at its full size, whether or not they exist."""
    sources = (sized(group.namespace, pod_sets, devices) for pod_sets in _sources(group))
    return next(filter(None, sources), [])


def unbound_pods(group: Group) -> list[Object]:
    return [pod for pod in group.pods if not (pod["spec"].get("nodeName") or has_ended(pod))]


def slices_wanted(group: Group) -> list[Pods]:
    """The pods of a job that asks for slices by their own name: those that wait, or else those to come."""
    unbound = ((pod, 1) for pod in unbound_pods(group))
    for pod_sets in (unbound, *_sources(group)):
        found = [
            Pods(template, min(count, MOST_PODS), slices, NVIDIA, profile=profile)
            for template, count in pod_sets
            for profile, slices in slices_by_profile(pod_resources(template.get("spec") or {})).items()
        ]
        if found:
            return [each for each in found if each.count]
    return []


def still_wanted(group: Group, full: list[Pods], devices: Devices) -> list[Pods]:
    """`full`, less the pods that have done their work or whose turn has not come."""
    done = [pod for pod in group.pods if pod["status"].get("phase") == "Succeeded"]
    if group.kind is JOB and group.top:
        most = pods_left(group.top, len(done))
        return [replace(each, count=min(each.count, most)) for each in full if most]
    for kind, owner in _sizing_owners(group)[:1]:
        pod_sets = list(kind.pod_sets(owner["spec"]))
        if not sized(group.namespace, ((template, 1) for template, _ in pod_sets), devices):
            break  # Admission gives its pods their GPUs.
        # Kueue admits all stages of a JobSet at once.
        if kind is JOB_SET and not is_suspended(owner):
            return sized(group.namespace, job_set_left(owner, _left_by_job(group, done)), devices)
        if not sized(group.namespace, pod_sets, devices):
            return []
    finished = parts(sized(group.namespace, ((pod, 1) for pod in done), devices))
    left = []
    for each in full:
        finished[each.gpus] -= (taken := min(each.count, finished[each.gpus]))
        left.append(replace(each, count=each.count - taken))
    return [each for each in left if each.count]


def parts(pods: Iterable[Pods]) -> Counter[int]:
    """How many pods there are of each size."""
    sizes = Counter[int]()
    for each in pods:
        sizes[each.gpus] += each.count
    return sizes


def _left_by_job(group: Group, done: Iterable[Object]) -> dict[str, int]:
    succeeded = Counter(each["name"] for pod in done for each in pod["metadata"].get("ownerReferences", ()))
    jobs = {child["metadata"]["name"]: child for kind, child in group.children if kind is JOB}
    return {name: pods_left(job, succeeded[name]) for name, job in jobs.items()}


def _sizing_owners(group: Group) -> list[tuple[Kind, Object]]:
    """The best first. A RayJob's cluster scales by itself, and a TrainJob's JobSet has its runtime's size."""
    children = [(kind, child) for kind, child in group.children if kind is not JOB and not is_deleted(child)]
    return [*children, (group.kind, group.top)] if group.kind and group.top else children


def _sources(group: Group) -> Iterator[Iterable[tuple[Object, int]]]:
    """The best first."""
    owners = _sizing_owners(group)
    for kind, owner in owners:
        yield kind.pod_sets(owner["spec"])
    yield (pods for each in group.workloads for pods in workload_pod_sets(each["spec"]))
    yield (pods for kind, child in group.children if kind is JOB for pods in kind.pod_sets(child["spec"]))
    # Failed pods may have been replaced.
    pods = [pod for pod in group.pods if pod["status"].get("phase") != "Failed"] or group.pods
    size = number(annotations_of(pods[0]).get(POD_GROUP_SIZE)) if pods else 0
    unborn = 0 if any(pod["spec"].get("nodeName") or has_ended(pod) for pod in pods) else size - len(pods)
    yield [*((pod, 1) for pod in pods), *([(pods[-1], unborn)] if unborn > 0 else [])]
    for kind, owner in owners:  # One that is scaled to zero is still there.
        yield ((template, 1) for template, _ in kind.pod_sets(owner["spec"]))
