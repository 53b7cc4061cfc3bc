"""What the API server's objects say about GPUs. A Job's pods are one job; any other pod is one of its own."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from core.slots import Instant, instant
from core.text import listing
from fleet.backends.kubernetes.names import GPU_RESOURCES, JOB_LABEL, PRODUCT_LABELS
from fleet.backends.views import Phase, SeenJob, SeenNode, View, claim_in

Object = Mapping[str, Any]
POD_ENDS = {"Succeeded": Phase.COMPLETED, "Failed": Phase.FAILED}
JOB_ENDS = {"Complete": Phase.COMPLETED, "Failed": Phase.FAILED}


def view_from(nodes: Iterable[Object], jobs: Iterable[Object], pods: Iterable[Object]) -> View:
    whole, sliced = [], []
    for node in nodes:
        labels, gpus = node["metadata"].get("labels", {}), _gpus(node["status"].get("allocatable", {}))
        cards = str(labels.get("nvidia.com/gpu.count", ""))
        if "-MIG-" in labels.get(PRODUCT_LABELS[0], "") or (cards.isdecimal() and int(cards) < gpus):
            sliced.append(node["metadata"]["name"])
        elif gpus:
            whole.append(_node(node, gpus))
    owners = {job["metadata"]["uid"]: job for job in jobs if _pod_gpus(job["spec"]["template"]["spec"])}
    owned, alone = defaultdict[str, list[Object]](list), list[Object]()
    for pod in (pod for pod in pods if _pod_gpus(pod["spec"])):
        owner = next(
            (each["uid"] for each in pod["metadata"].get("ownerReferences", ()) if each["uid"] in owners),
            None,
        )
        (owned[owner] if owner else alone).append(pod)
    seen = [*(_job(job, owned[uid]) for uid, job in owners.items()), *map(_lone_pod, alone)]
    return View(
        whole, seen, [f"Left out, since they offer slices of GPUs: {listing(sliced[:10])}."] * bool(sliced)
    )


def _node(node: Object, gpus: int) -> SeenNode:
    labels = node["metadata"].get("labels", {})
    label = next((label for label in PRODUCT_LABELS if labels.get(label)), "")
    is_ready = _condition(node, "Ready") is not None
    fault = "not ready" if not is_ready else "cordoned" if node.get("spec", {}).get("unschedulable") else ""
    product = labels.get(label, "")
    return SeenNode(
        node["metadata"]["name"], gpus, product, label and f"{label}={product}", "", fault, not is_ready
    )


def _job(job: Object, pods: Sequence[Object]) -> SeenJob:
    ended = next(
        ((phase, found) for name, phase in JOB_ENDS.items() if (found := _condition(job, name))), None
    )
    holding = [pod for pod in pods if _holds_gpus(pod)]
    if holding:  # Also after the Job has ended.
        return _seen(job, Phase.RUNNING, holding, None)
    if ended:
        return _seen(
            job,
            ended[0],
            [pod for pod in pods if pod["spec"].get("nodeName")][-job["spec"].get("parallelism", 1) :],
            _moment(ended[1].get("lastTransitionTime")),
        )
    if (
        pods
        and all(pod["status"].get("phase") == "Succeeded" for pod in pods)
        and len(pods) >= (job["spec"].get("completions") or 1)
    ):
        return _seen(job, Phase.COMPLETED, pods, None)  # The Job says so a moment later.
    return _seen(job, Phase.HELD if job["spec"].get("suspend") else Phase.PENDING, [], None)


def _lone_pod(pod: Object) -> SeenJob:
    phase = POD_ENDS.get(pod["status"].get("phase", "")) or (
        Phase.RUNNING if _holds_gpus(pod) else Phase.PENDING
    )
    states = (
        each.get("state", {}).get("terminated", {}) for each in pod["status"].get("containerStatuses", ())
    )
    end = max(filter(None, (_moment(state.get("finishedAt")) for state in states)), default=None)
    return _seen(pod, phase, [pod] if pod["spec"].get("nodeName") else [], end if phase.is_over else None)


def _seen(subject: Object, phase: Phase, pods: Sequence[Object], end: Instant | None) -> SeenJob:
    metadata, spec, held = subject["metadata"], subject["spec"], Counter[str]()
    for pod in pods:
        held[pod["spec"].get("nodeName", "")] += _pod_gpus(pod["spec"])
    wanted = _pod_gpus(spec.get("template", subject)["spec"]) * spec.get("parallelism", 1)
    starts = (
        _moment(
            (_condition(pod, "PodScheduled") or {}).get("lastTransitionTime")
            or pod["metadata"]["creationTimestamp"]
        )
        for pod in pods
    )
    return SeenJob(
        key=f"{metadata['namespace']}/{'' if 'template' in spec else 'pod/'}{metadata['name']}",
        name=metadata["name"],
        owner=metadata["namespace"],
        phase=phase,
        gpus=held.total() or wanted,
        gpus_by_node=held,
        submitted=_moment(metadata["creationTimestamp"]),
        start=min(filter(None, starts), default=None),
        end=end,
        limit_seconds=spec.get("activeDeadlineSeconds"),
        claim=claim_in(f"gpuplan:{metadata.get('labels', {}).get(JOB_LABEL, '')}", metadata["name"]),
    )


def _holds_gpus(pod: Object) -> bool:
    """From the moment it is bound, while its image is pulled, and until it has terminated."""
    return bool(pod["spec"].get("nodeName")) and pod["status"].get("phase") not in POD_ENDS


def _pod_gpus(spec: Object) -> int:
    """Containers run together, and init containers one by one before them."""
    main, first = (
        [_gpus(each.get("resources", {}).get("limits", {})) for each in spec.get(key, ())]
        for key in ("containers", "initContainers")
    )
    return max([sum(main), *first])


def _gpus(resources: Object) -> int:
    return sum(int(count) for name in GPU_RESOURCES if (count := str(resources.get(name, ""))).isdecimal())


def _condition(subject: Object, name: str) -> Object | None:
    conditions = subject.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if (each["type"], each["status"]) == (name, "True")), None)


def _moment(text: str | None) -> Instant | None:
    return instant(datetime.fromisoformat(text)) if text else None
