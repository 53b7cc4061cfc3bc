"""The Job for a planned launch, and the objects for an order."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from django.utils.text import slugify

from fleet.backends.interface import BackendConfig, Order, installation_id_of
from fleet.backends.kubernetes.objects import INSTALLATION_LABEL, JOB_LABEL, KEY_LABEL, QUEUE_LABEL
from fleet.backends.launch import PlannedLaunch
from fleet.backends.runner.embedding import runner_command, runner_variables
from fleet.sharing.names import GROUP_LABEL, SliceRequest

DRA_GROUP, DRA_VERSION, MIG_CLASS, CLAIM = "resource.k8s.io", "v1", "mig.nvidia.com", "gpu"


def launch_objects(launch: PlannedLaunch) -> list[dict[str, Any]]:
    """Return the Job and its DRA claim templates. A Job has no start time, so that is an annotation."""
    name = f"{slugify(launch.name).replace('_', '-')[:36].strip('-') or 'job'}-{launch.job_id}"
    pod = _pod(name, launch.image or "PUT-THE-IMAGE-HERE", launch, launch.gpus // launch.nodes)
    if command := launch.command:
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        pod["containers"][0]["command"] = [_literal(word) for word in words]
    pod["containers"][0]["env"] = [{"name": name, "value": text} for name, text in launch.variables.items()]
    if wanted := _node_labels(launch):
        pod["nodeSelector"] = wanted
    metadata = {
        "name": name,
        **({"namespace": launch.owner} if launch.owner else {}),
        "labels": {JOB_LABEL: str(launch.job_id)},
        "annotations": {"gpuplan.io/start": launch.start.isoformat()},
    }
    return [_job(metadata, launch.nodes, pod), *_claim_templates(metadata, launch.slice)]


def order_objects(order: Order, config: BackendConfig) -> list[dict[str, Any]]:
    """Return the Job with its DRA claim templates, or for a gang with the Service that names its pods."""
    metadata = _metadata(order) | {"annotations": {"gpuplan.io/name": order.name}}
    job = _job(metadata, order.machines, _order_pod(order, config))
    if config.queue:  # Kueue suspends and resumes the Job itself.
        job["metadata"]["labels"][QUEUE_LABEL] = config.queue
    if order.kill_at is not None:
        job["spec"]["activeDeadlineSeconds"] = max(1, order.kill_at - order.issued)
    if order.machines == 1:
        return [job, *_claim_templates(_metadata(order), order.slice)]
    names = {"clusterIP": "None", "selector": {KEY_LABEL: order.key}, "publishNotReadyAddresses": True}
    return [job, {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(order), "spec": names}]


def namespace_of(order: Order) -> str:
    return order.owner or "default"


def quota_resource(order: Order) -> str:
    """Return the name under which a ResourceQuota counts the order's GPUs."""
    if order.slice and order.slice.uses_dra:
        return f"{MIG_CLASS}.deviceclass.{DRA_GROUP}/devices"
    return f"requests.{order.slice.resource if order.slice else _gpu_resource(order.is_amd)}"


def _gpu_resource(is_amd: bool) -> str:
    return "amd.com/gpu" if is_amd else "nvidia.com/gpu"


def _metadata(order: Order) -> dict[str, Any]:
    labels = {
        JOB_LABEL: str(order.job_id),
        KEY_LABEL: order.key,
        INSTALLATION_LABEL: installation_id_of(order.key),
    }
    return {"name": order.key, "namespace": namespace_of(order), "labels": labels}


def _job(metadata: Mapping[str, Any], machines: int, pod: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {
            "completionMode": "Indexed",
            "completions": machines,
            "parallelism": machines,
            "backoffLimit": 0,
            "template": {"metadata": {"labels": dict(metadata["labels"])}, "spec": pod},
        },
    }


def _pod(name: str, image: str, wanted: PlannedLaunch | Order, gpus: int | str) -> dict[str, Any]:
    """`name` is its Job's, and that of the claim's template."""
    whole, part = _gpu_resource(wanted.is_amd), wanted.slice
    resources: dict[str, Any] = {"limits": {part.resource if part else whole: gpus}}
    claims = {}
    if part and part.uses_dra:
        resources = {"claims": [{"name": CLAIM}]}
        claims = {"resourceClaims": [{"name": CLAIM, "resourceClaimTemplateName": name}]}
    return {
        "restartPolicy": "Never",
        "containers": [{"name": "main", "image": image, "resources": resources}],
        "tolerations": [{"key": whole, "operator": "Exists"}],
        **claims,
    }


def _claim_templates(metadata: Mapping[str, Any], part: SliceRequest | None) -> list[dict[str, Any]]:
    if not (part and part.uses_dra):
        return []
    profile = {"cel": {"expression": f"device.attributes['gpu.nvidia.com'].profile == '{part.profile}'"}}
    request = {"name": CLAIM, "exactly": {"deviceClassName": MIG_CLASS, "selectors": [profile]}}
    return [
        {
            "apiVersion": f"{DRA_GROUP}/{DRA_VERSION}",
            "kind": "ResourceClaimTemplate",
            "metadata": deepcopy(metadata),  # YAML would write what is shared as an alias.
            "spec": {"spec": {"devices": {"requests": [request]}}},
        }
    ]


def _order_pod(order: Order, config: BackendConfig) -> dict[str, Any]:
    pod = _pod(order.key, order.image, order, str(order.product.gpus))  # The client takes only text.
    # A container's own /dev/shm has 64 MB, too little for NCCL and data loaders.
    volumes: list[dict[str, Any]] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
    if config.volume:
        volumes.append({"name": "shared", "persistentVolumeClaim": {"claimName": config.volume}})
        mounts += [
            {"name": "shared", "mountPath": folder, "subPath": folder.removeprefix(f"{config.folder}/")}
            for folder in order.mounts(config.folder)
        ]
    (container,) = pod["containers"]
    container["command"] = [_literal(word) for word in runner_command()]
    container |= {"env": _environment(order), "volumeMounts": mounts}
    sizes = {"cpu": order.cpus and str(order.cpus), "memory": order.memory_gb and f"{order.memory_gb}Gi"}
    if asked := {name: size for name, size in sizes.items() if size}:
        container["resources"].setdefault("limits", {}).update(asked)
        container["resources"]["requests"] = asked
    if disk_gb := order.disk_gb + order.volume_gb:  # With a limit too, a pod that needs more is evicted.
        container["resources"]["requests"] = asked | {"ephemeral-storage": f"{disk_gb}G"}
    if wanted := {**config.node_labels, **_node_labels(order)}:
        pod["nodeSelector"] = wanted
    if order.machines > 1:
        pod["subdomain"] = order.key
    return pod | {
        "volumes": volumes,
        "terminationGracePeriodSeconds": order.grace_seconds,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }


def _environment(order: Order) -> Sequence[dict[str, Any]]:
    plain = runner_variables(order)
    return [
        *({"name": name, "value": _literal(value)} for name, value in plain.items()),
        *(
            {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": "value"}}}
            for name, secret in sorted(order.secrets.items())
            if name not in plain
        ),
    ]


def _node_labels(wanted: PlannedLaunch | Order) -> dict[str, str]:
    if wanted.slice:  # A group is of one GPU type, and sharing may change its nodes' product label.
        return {GROUP_LABEL: str(wanted.slice.group_id)}
    label, _, product = wanted.selector.partition("=")
    return {label: product} if product else {}


def _literal(text: str) -> str:
    return text.replace("$", "$$")  # Kubernetes would expand $(NAME).
