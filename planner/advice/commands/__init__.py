"""The shell commands that carry a move out. gpuplan only shows them, and quotes every value."""

from fleet.models import Cluster
from planner.advice.commands.base import Recipe, Target
from planner.advice.commands.kubernetes import KubernetesWriter
from planner.advice.commands.slurm import SlurmWriter
from planner.scheduling.cluster_queue.moves import Move
from planner.scheduling.cluster_queue.state import QueuedJob

__all__ = ["Recipe", "Target", "recipe_for"]


def recipe_for(job: QueuedJob, move: Move, source: Cluster, target: Target) -> Recipe:
    writer = SlurmWriter if source.kind == Cluster.Kind.SLURM else KubernetesWriter
    return writer(job, move, source, target).recipe()
