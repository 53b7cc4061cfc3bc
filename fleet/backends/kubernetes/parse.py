"""Reads a cluster's state from its objects. The pods of one Job, or with one job label, are one job."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from core.slots import Instant
from fleet.backends.cluster_state import (
    ClusterState,
    ObservedJob,
    ObservedNode,
    Phase,
    claim_in,
    without_external_slices,
)
from fleet.backends.kubernetes.objects import (
    JOB_LABEL,
    PRODUCT_LABELS,
    Object,
    allocatable,
    bound_pods,
    condition,
    gpus_in,
    holds_gpus,
    is_deleted,
    is_for_slices,
    labels_of,
    moment,
    pod_gpus,
    slices_in,
)
from fleet.sharing.names import GROUP_LABEL

POD_ENDS = {"Succeeded": Phase.COMPLETED, "Failed": Phase.FAILED}
JOB_ENDS = {"Complete": Phase.COMPLETED, "Failed": Phase.FAILED}


def view_from(nodes: Iterable[Object], jobs: Iterable[Object], pods: Iterable[Object]) -> ClusterState:
    whole, sliced = [], []
    for node in nodes:
        labels = labels_of(node)
        gpus = gpus_in(allocatable(node))
        cards = str(labels.get("nvidia.com/gpu.count", ""))
        if "-MIG-" in labels.get(PRODUCT_LABELS[0], "") or (cards.isdecimal() and int(cards) < gpus):
            sliced.append(_node(node, gpus))
        elif gpus:
            whole.append(_node(node, gpus))
        elif is_for_slices(node):
            sliced.append(_node(node, slices_in(allocatable(node))))
    listed = {_key(job, job["metadata"]["name"]): job for job in jobs if _gpus(job["spec"]["template"])}
    by_key = defaultdict[str, list[Object]](list)
    for pod in filter(_gpus, pods):
        by_key[_key(pod, _job_name(pod))].append(pod)
    observed = [_job(key, job, by_key.pop(key, [])) for key, job in listed.items()]
    observed += (_without_job(key, group) for key, group in by_key.items())
    return ClusterState(whole, without_external_slices(observed, sliced), sliced=sliced)


def _gpus(pod: Object) -> int:
    """Count the GPUs of a pod or its template. A slice that one of our manifests asks for counts as one."""
    is_our_slice = JOB_LABEL in labels_of(pod) and GROUP_LABEL in pod["spec"].get("nodeSelector", {})
    return pod_gpus(pod["spec"]) or int(is_our_slice)


def _key(subject: Object, name: str) -> str:
    return f"{subject['metadata']['namespace']}/{name}"


def _job_name(pod: Object) -> str:
    for owner in pod["metadata"].get("ownerReferences", ()):
        if owner.get("kind") == "Job":
            return str(owner["name"])
    label = labels_of(pod).get(JOB_LABEL)
    return f"gpuplan/{label}" if label else f"pod/{pod['metadata']['name']}"


def _node(node: Object, gpus: int) -> ObservedNode:
    labels = labels_of(node)
    label = next((label for label in PRODUCT_LABELS if labels.get(label)), "")
    product = labels.get(label, "")
    observed = ObservedNode(node["metadata"]["name"], gpus, product, label and f"{label}={product}")
    if not condition(node, "Ready"):
        return replace(observed, fault="not ready", is_down=True)
    return replace(observed, fault="cordoned") if node.get("spec", {}).get("unschedulable") else observed


def _job(key: str, job: Object, pods: Sequence[Object]) -> ObservedJob:
    if holding := list(filter(holds_gpus, pods)):  # Also after the Job has ended.
        return _observed(key, job, Phase.RUNNING, holding)
    for name, phase in JOB_ENDS.items():
        if ended := condition(job, name):
            last_pods = bound_pods(pods)[-job["spec"].get("parallelism", 1) :]
            return _observed(key, job, phase, last_pods, moment(ended.get("lastTransitionTime")))
    phases = {pod["status"].get("phase") for pod in pods}
    if phases == {"Succeeded"} and len(pods) >= (job["spec"].get("completions") or 1):
        return _observed(key, job, Phase.COMPLETED, pods)  # The Job says so a moment later.
    waiting = _observed(key, job, Phase.HELD if job["spec"].get("suspend") else Phase.PENDING, [])
    return replace(waiting, is_resting=bool(pods) and "Failed" not in phases)


def _without_job(key: str, pods: Sequence[Object]) -> ObservedJob:
    """Describe pods that have no Job, or whose Job was deleted."""
    if holding := list(filter(holds_gpus, pods)):
        phase = Phase.CANCELLED if all(map(is_deleted, holding)) else Phase.RUNNING
        return _observed(key, holding[0], phase, holding)
    phases = {POD_ENDS.get(pod["status"].get("phase", ""), Phase.PENDING) for pod in pods}
    phase = next(each for each in (Phase.PENDING, Phase.FAILED, Phase.COMPLETED) if each in phases)
    states = (each.get("state", {}) for pod in pods for each in pod["status"].get("containerStatuses", ()))
    ends = filter(None, (moment(state.get("terminated", {}).get("finishedAt")) for state in states))
    return _observed(key, pods[0], phase, bound_pods(pods) if phase.is_over else [], max(ends, default=None))


def _observed(
    key: str, subject: Object, phase: Phase, pods: Sequence[Object], end: Instant | None = None
) -> ObservedJob:
    metadata, spec = subject["metadata"], subject["spec"]
    template = spec.get("template", subject)
    selectors = template["spec"].get("nodeSelector", {})
    held = Counter[str]()
    starts = []
    for pod in pods:
        held[pod["spec"].get("nodeName", "")] += _gpus(pod)
        scheduled = condition(pod, "PodScheduled") or {}
        starts.append(moment(scheduled.get("lastTransitionTime") or pod["metadata"]["creationTimestamp"]))
    return ObservedJob(
        key=key,
        name=metadata["name"],
        owner=metadata["namespace"],
        phase=phase,
        gpus=held.total() or _gpus(template) * spec.get("parallelism", 1),
        gpus_by_node=held,
        submitted=moment(metadata["creationTimestamp"]),
        start=min(filter(None, starts), default=None),
        end=end,
        limit_seconds=spec.get("activeDeadlineSeconds"),
        selector=next((f"{label}={selectors[label]}" for label in PRODUCT_LABELS if label in selectors), ""),
        claim=claim_in(f"gpuplan:{labels_of(subject).get(JOB_LABEL, '')}", metadata["name"]),
    )
