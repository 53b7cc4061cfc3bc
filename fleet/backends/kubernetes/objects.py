"""Label and resource names, and accessors for the API server's objects as plain JSON."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from core.slots import Instant, instant
from fleet.sharing.names import GROUP_LABEL

Object = Mapping[str, Any]
GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "alibabacloud.com/gpu-count")
PRODUCT_LABELS = (
    *("nvidia.com/gpu.product", "amd.com/gpu.product-name", "alibabacloud.com/gpu-card-model"),
    *("cloud.google.com/gke-accelerator", "node.kubernetes.io/instance-type"),
)
JOB_LABEL = "gpuplan.io/job"
KEY_LABEL, INSTALLATION_LABEL = "gpuplan.io/key", "gpuplan.io/mark"
OWNER_LABEL = "job-name"  # Kubernetes sets it on a Job's pods, and it outlives the Job.
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
SLICE_RESOURCE = re.compile(r"nvidia\.com/(mig-.+|gpu\.shared)")


def has_ended(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def holds_gpus(pod: Object) -> bool:
    """Whether the pod is bound and has not ended. That includes pulling its image and terminating."""
    return bool(pod["spec"].get("nodeName")) and not has_ended(pod)


def rank_of(pod: Object) -> int:
    return int(pod["metadata"].get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0))


def pod_gpus(spec: Object) -> int:
    """Count a pod's GPUs. Containers run together, and init containers one by one before them."""
    main, first = (
        [gpus_in(each.get("resources", {}).get("limits", {})) for each in spec.get(key, ())]
        for key in ("containers", "initContainers")
    )
    return max([sum(main), *first])


def gpus_in(resources: Object) -> int:
    return sum(int(count) for name in GPU_RESOURCES if (count := str(resources.get(name, ""))).isdecimal())


def slices_in(resources: Object) -> int:
    counts = (str(count) for name, count in resources.items() if SLICE_RESOURCE.fullmatch(name))
    # Kubernetes writes 1000 as 1k.
    return sum(int(count.replace("k", "000")) for count in counts if re.fullmatch("[0-9]+k?", count))


def labels_of(subject: Object) -> dict[str, str]:
    return subject.get("metadata", {}).get("labels") or {}


def allocatable(node: Object) -> Object:
    return node["status"].get("allocatable") or {}


def is_deleted(subject: Object) -> bool:
    return bool(subject["metadata"].get("deletionTimestamp"))


def bound_pods(pods: Iterable[Object]) -> list[Object]:
    return [pod for pod in pods if pod["spec"].get("nodeName")]


def is_for_slices(node: Object) -> bool:
    """Whether the node offers slices. With DRA it lists none as resources, and only its label tells."""
    return bool(slices_in(allocatable(node))) or GROUP_LABEL in labels_of(node)


def condition(subject: Object, name: str) -> Object | None:
    conditions = subject.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if (each["type"], each["status"]) == (name, "True")), None)


def moment(text: str | None) -> Instant | None:
    return instant(datetime.fromisoformat(text)) if text else None
