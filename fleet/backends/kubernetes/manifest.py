"""The Job for a planned launch, and the objects for an order."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from django.utils.text import slugify

from fleet.backends.interface import BackendConfig, Order, installation_id_of
from fleet.backends.kubernetes.cards import AMD_MODES, AMD_PARTITION, GKE_PARTITION, GKE_STRATEGY
from fleet.backends.kubernetes.lists import DRA_GROUP
from fleet.backends.kubernetes.objects import (
    AMD,
    DRIVERS,
    INSTALLATION_LABEL,
    JOB_LABEL,
    KEY_LABEL,
    NVIDIA,
    QUEUE_LABEL,
    dra_product,
)
from fleet.backends.launch import PlannedLaunch
from fleet.backends.runner.embedding import runner_command, runner_variables
from fleet.sharing.names import GROUP_LABEL

DRA_VERSION, MIG_CLASS, CLAIM = "v1", "mig.nvidia.com", "gpu"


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
    return [
        _job(metadata, launch.nodes, pod),
        *_claim_templates(metadata, launch, launch.gpus // launch.nodes),
    ]


def order_objects(order: Order, config: BackendConfig) -> list[dict[str, Any]]:
    """Return the Job with its DRA claim templates, and for a gang the Service that names its pods."""
    metadata = _metadata(order) | {"annotations": {"gpuplan.io/name": order.name}}
    job = _job(metadata, order.machines, _order_pod(order, config))
    if config.queue:  # Kueue suspends and resumes the Job itself.
        job["metadata"]["labels"][QUEUE_LABEL] = config.queue
    if order.kill_at is not None:
        job["spec"]["activeDeadlineSeconds"] = max(1, order.kill_at - order.issued)
    objects = [job, *_claim_templates(_metadata(order), order, order.product.gpus)]
    if order.machines == 1:
        return objects
    names = {"clusterIP": "None", "selector": {KEY_LABEL: order.key}, "publishNotReadyAddresses": True}
    return [*objects, {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(order), "spec": names}]


def namespace_of(order: Order) -> str:
    return order.owner or "default"


def quota_resource(order: Order) -> str:
    """Return the name under which a ResourceQuota counts the order's GPUs."""
    if claim := _claim(order):
        return f"{claim[0]}.deviceclass.{DRA_GROUP}/devices"
    return f"requests.{order.slice.resource if order.slice else _gpu_resource(order.is_amd)}"


def _gpu_resource(is_amd: bool) -> str:
    return AMD if is_amd else NVIDIA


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
    more: dict[str, Any] = {}
    if _claim(wanted):
        resources = {"claims": [{"name": CLAIM}]}
        more = {"resourceClaims": [{"name": CLAIM, "resourceClaimTemplateName": name}]}
    elif not part:
        avoided = wanted.avoided_hosts if isinstance(wanted, Order) else ()
        more = {"affinity": _whole_gpus_only(wanted.is_amd, wanted.selector, avoided)}
    return {
        "restartPolicy": "Never",
        "containers": [{"name": "main", "image": image, "resources": resources}],
        "tolerations": [{"key": whole, "operator": "Exists"}],
        **more,
    }


def _whole_gpus_only(is_amd: bool, selector: str, avoided: Sequence[str]) -> dict[str, Any]:
    """GKE and AMD offer slices under the name of whole GPUs, on nodes with the same product label."""
    rules: list[dict[str, Any]]
    if is_amd:
        modes = [f"{mode}_nps{size}" for mode in AMD_MODES if mode != "spx" for size in (1, 2, 4)]
        rules = [{"key": AMD_PARTITION, "operator": "NotIn", "values": modes}]
    else:
        rules = [{"key": label, "operator": "DoesNotExist"} for label in (GKE_STRATEGY, GKE_PARTITION)]
    terms = [rules]
    if "," in selector:  # A nodeSelector takes one value, and a pool's nodes can have several.
        labels = (each.partition("=") for each in selector.split(","))
        terms = [[*rules, {"key": label, "operator": "In", "values": [value]}] for label, _, value in labels]
    # A field's rule takes only one value.
    hosts = [{"key": "metadata.name", "operator": "NotIn", "values": [host]} for host in avoided]
    fields = {"matchFields": hosts} if hosts else {}
    required = {"nodeSelectorTerms": [{"matchExpressions": term, **fields} for term in terms]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


def _claim(wanted: PlannedLaunch | Order) -> tuple[str, str] | None:
    """The device class and the expression that choose its GPUs, if it asks for them through DRA."""
    if part := wanted.slice:
        profile = f"device.attributes['gpu.nvidia.com'].profile == '{part.profile}'"
        return (MIG_CLASS, profile) if part.uses_dra else None
    asked = dra_product(wanted.selector)
    return whole_gpu_claim(*asked) if asked else None


def whole_gpu_claim(driver: str, product: str) -> tuple[str, str]:
    attributes = f"device.attributes['{driver}']"
    # AMD's class has partitions too, which have their GPU's name.
    whole = f"{attributes}.type == '{'amdgpu' if DRIVERS[driver] == AMD else 'gpu'}'"
    return driver, f"{whole} && {attributes}.productName == {json.dumps(product)}" if product else whole


def claim_template(metadata: Mapping[str, Any], claim: tuple[str, str], gpus: int) -> dict[str, Any]:
    """`claim` is a device class, and the expression that chooses among its devices."""
    asked = {"deviceClassName": claim[0], "selectors": [{"cel": {"expression": claim[1]}}]}
    request = {"name": CLAIM, "exactly": asked | ({"count": gpus} if gpus > 1 else {})}
    return {
        "apiVersion": f"{DRA_GROUP}/{DRA_VERSION}",
        "kind": "ResourceClaimTemplate",
        "metadata": deepcopy(metadata),  # YAML would write what is shared as an alias.
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }


def _claim_templates(
    metadata: Mapping[str, Any], wanted: PlannedLaunch | Order, gpus: int
) -> list[dict[str, Any]]:
    claim = _claim(wanted)
    return [claim_template(metadata, claim, gpus)] if claim else []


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
    return {label: product} if product and "," not in product and not dra_product(wanted.selector) else {}


def _literal(text: str) -> str:
    return text.replace("$", "$$")  # Kubernetes would expand $(NAME).
