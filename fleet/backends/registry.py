"""The kinds of back end that gpuplan can launch on."""

from fleet.backends.base import BackendType
from fleet.backends.ec2.rules import Ec2
from fleet.backends.kubernetes.rules import Kubernetes
from fleet.backends.runpod.rules import RunPod
from fleet.backends.slurm.rules import Slurm

BACKEND_TYPES: dict[str, BackendType] = {each.kind: each() for each in (Kubernetes, Slurm, RunPod, Ec2)}
DEFAULT_KIND = Kubernetes.kind


def kind_choices() -> list[tuple[str, str]]:
    """List the choices for Backend.kind. As a callable, it needs no migration for a new kind."""
    return [(kind, each.label) for kind, each in BACKEND_TYPES.items()]
