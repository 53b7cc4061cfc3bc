"""Label and resource names, and accessors for the API server's objects as plain JSON."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from core.slots import Instant, instant

Object = Mapping[str, Any]
NVIDIA, AMD = "nvidia.com/gpu", "amd.com/gpu"
GPU_RESOURCES = (NVIDIA, AMD, "alibabacloud.com/gpu-count")
DRIVERS = {"gpu.nvidia.com": NVIDIA, "gpu.amd.com": AMD}  # DRA's, with their makers' resources
# The first that a node has names its GPU. The last is on every cloud node, with GPUs or without.
PRODUCT_LABELS = (
    *("nvidia.com/gpu.product", "amd.com/gpu.product-name", "alibabacloud.com/gpu-card-model"),
    *("cloud.google.com/gke-accelerator", "gpu.nvidia.com/model", "gpu.nvidia.com/class"),
    *("beta.amd.com/gpu.product-name", "aliyun.accelerator/nvidia_name", "nebius.com/gpu-name"),
    *("karpenter.k8s.aws/instance-gpu-name", "eks.amazonaws.com/instance-gpu-name"),
    *("k8s.amazonaws.com/accelerator", "doks.digitalocean.com/gpu-model", "skypilot.co/accelerator"),
    *("accelerator", "node.kubernetes.io/instance-type"),
)
JOB_LABEL = "gpuplan.io/job"
KEY_LABEL, INSTALLATION_LABEL = "gpuplan.io/key", "gpuplan.io/mark"
OWNER_LABEL = "job-name"  # Kubernetes sets it on a Job's pods, and it outlives the Job.
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def has_ended(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def holds_gpus(pod: Object) -> bool:
    """Whether the pod is bound and has not ended. That includes pulling its image and terminating."""
    return bool(pod["spec"].get("nodeName")) and not has_ended(pod)


def rank_of(pod: Object) -> int:
    return int(pod["metadata"].get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0))


def dig(subject: Any, *path: str) -> Any:
    """The value at a path of keys, or None."""
    for key in path:
        subject = subject.get(key) if isinstance(subject, dict) else None
    return subject


def number(quantity: object) -> int:
    """A whole quantity, or 0. Kubernetes writes 1000 as 1k."""
    found = re.fullmatch("([0-9]{1,12})(k?)", str(quantity).strip())
    return int(found[1]) * (1000 if found[2] else 1) if found else 0


def pod_resources(spec: Object) -> Counter[str]:
    """A pod's extended resources. Init containers run one by one, but sidecars stay."""
    running, most = Counter[str](), Counter[str]()
    for each in spec.get("initContainers") or ():
        most |= running + _container_resources(each)
        if each.get("restartPolicy") == "Always":
            running += _container_resources(each)
    return most | sum(map(_container_resources, spec.get("containers") or ()), running)


def _container_resources(container: Object) -> Counter[str]:
    asked = {
        **(dig(container, "resources", "requests") or {}),
        **(dig(container, "resources", "limits") or {}),
    }
    return Counter({name: number(size) for name, size in asked.items() if "/" in name})


def pod_gpus(spec: Object) -> int:
    return gpus_in(pod_resources(spec))


def gpus_in(resources: Object) -> int:
    return sum(number(resources.get(name)) for name in GPU_RESOURCES)


def dra_selector(driver: str, product: str) -> str:
    """The selector of GPUs that only a DRA claim can ask for. It names an attribute, and no label."""
    return f"{driver}/productName={product}"


def dra_product(selector: str) -> tuple[str, str] | None:
    """The driver and the product, if it is such a selector."""
    driver, is_dra, product = selector.partition("/productName=")
    return (driver, product) if is_dra and driver in DRIVERS else None


def labels_of(subject: Object) -> dict[str, str]:
    return dig(subject, "metadata", "labels") or {}


def annotations_of(subject: Object) -> dict[str, str]:
    return dig(subject, "metadata", "annotations") or {}


def allocatable(node: Object) -> Object:
    return node["status"].get("allocatable") or {}


def is_deleted(subject: Object) -> bool:
    return bool(subject["metadata"].get("deletionTimestamp"))


def bound_pods(pods: Iterable[Object]) -> list[Object]:
    return [pod for pod in pods if pod["spec"].get("nodeName")]


def condition(subject: Object, name: str, status: str = "True") -> Object | None:
    conditions = dig(subject, "status", "conditions") or ()
    return next(
        (each for each in conditions if (dig(each, "type"), dig(each, "status")) == (name, status)), None
    )


def describe(told: Object) -> str:
    """The reason and message of a condition or a state."""
    reason, message = told.get("reason"), told.get("message") or ""
    if reason == "Unschedulable":  # kube-scheduler ends with what it has tried in vain.
        message = re.sub(r"(?s)\s+(?:no new claims to deallocate|preemption: ).*", "", message)
    return ": ".join(filter(None, [reason, message]))


def moment(text: str | None) -> Instant | None:
    return instant(datetime.fromisoformat(text)) if text else None
