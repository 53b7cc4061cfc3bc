"""A KEDA ScaledObject that follows a daily profile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import time
from typing import Any

from fleet.backends.kubernetes.objects import JOB_LABEL

# KEDA names its autoscaler keda-hpa-NAME, which must fit 63 characters.
LONGEST_NAME = 54


@dataclass(frozen=True)
class Scaling:
    """What is scaled, and how its queue is measured. `threshold` is the queue that one replica may have."""

    target: str
    target_kind: str
    namespace: str
    prometheus: str
    query: str
    threshold: float


def scaled_object(
    job_id: int, blocks: Sequence[tuple[time, int]], zone: str, scaling: Scaling
) -> dict[str, Any]:
    """`blocks` has the replicas from each time of day on, in order. The last goes on over midnight.

    KEDA takes the highest of its triggers, so a block's replicas are a floor that the queue can raise.
    """
    triggers = []
    for start, end, replicas in _windows(blocks):
        if replicas:
            window = {"timezone": zone, "start": _cron(start), "end": _cron(end)}
            window["desiredReplicas"] = str(replicas)
            triggers.append({"type": "cron", "name": f"from-{start:%H%M}", "metadata": window})
    queue = {
        "serverAddress": scaling.prometheus,
        "query": scaling.query,
        "threshold": f"{scaling.threshold:f}".rstrip("0").rstrip("."),
    }
    return {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": "ScaledObject",
        "metadata": {
            "name": scaling.target[:LONGEST_NAME].rstrip("-."),
            **({"namespace": scaling.namespace} if scaling.namespace else {}),
            "labels": {JOB_LABEL: str(job_id)},
        },
        "spec": {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": scaling.target_kind, "name": scaling.target},
            "minReplicaCount": min(replicas for _, replicas in blocks),
            "maxReplicaCount": max(replicas for _, replicas in blocks),
            "triggers": [*triggers, {"type": "prometheus", "name": "queue-depth", "metadata": queue}],
        },
    }


def _windows(blocks: Sequence[tuple[time, int]]) -> Iterator[tuple[time, time, int]]:
    changes = [block for index, block in enumerate(blocks) if block[1] != blocks[index - 1][1]]
    # KEDA refuses a window that ends when it begins.
    changes = changes or [(time(0), blocks[0][1]), (time(12), blocks[0][1])]
    for (start, replicas), (end, _) in zip(changes, [*changes[1:], changes[0]], strict=True):
        yield start, end, replicas


def _cron(at: time) -> str:
    return f"{at.minute} {at.hour} * * *"
