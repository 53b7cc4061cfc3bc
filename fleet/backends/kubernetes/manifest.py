from typing import Any

from django.utils.text import slugify

from fleet.backends.kubernetes.names import JOB_LABEL
from fleet.backends.launch import Launch


def job_manifest(launch: Launch) -> dict[str, Any]:
    """A Job has no start time, so that is only an annotation."""
    resource, labels = "amd.com/gpu" if launch.is_amd else "nvidia.com/gpu", {JOB_LABEL: str(launch.job_id)}
    container: dict[str, Any] = {
        "name": "main",
        "image": launch.image or "PUT-THE-IMAGE-HERE",
        "resources": {"limits": {resource: launch.gpus // launch.nodes}},
    }
    if command := launch.command:
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        container["command"] = [word.replace("$", "$$") for word in words]  # Kubernetes would expand $(NAME).
    pod: dict[str, Any] = {
        "restartPolicy": "Never",
        "containers": [container],
        "tolerations": [{"key": resource, "operator": "Exists"}],
    }
    label, _, product = launch.selector.partition("=")
    if product:
        pod["nodeSelector"] = {label: product}
    name = slugify(launch.name).replace("_", "-")[:36].strip("-") or "job"
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": f"{name}-{launch.job_id}",
            **({"namespace": launch.owner} if launch.owner else {}),
            "labels": labels,
            "annotations": {"gpuplan.io/start": launch.start.isoformat()},
        },
        "spec": {
            "completionMode": "Indexed",
            "completions": launch.nodes,
            "parallelism": launch.nodes,
            "backoffLimit": 0,
            "template": {"metadata": {"labels": dict(labels)}, "spec": pod},
        },
    }
