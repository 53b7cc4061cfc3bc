"""A way to share the GPUs of one type, and the slices that it gives."""

from dataclasses import dataclass, field, replace

from fleet.sharing import mig
from fleet.sharing.slices import Mode, SliceKind, replicas_of_gpu, replicas_of_instance

# The most clients that an MPS server takes; time-slicing is of no use that far.
MAX_REPLICAS = 48
# Assumptions: what neighbours cost on top of the share of compute that they take.
USUAL_SLOWDOWN = {Mode.MIG: 1.0, Mode.MPS: 1.1, Mode.TIME_SLICING: 1.25, Mode.MIG_TIME_SLICING: 1.25}


@dataclass(frozen=True)
class Setup:
    mode: Mode
    layout: mig.Layout = field(default_factory=dict)
    replicas: int = 1
    slowdown: float = 1.0

    def __str__(self) -> str:
        parts = [mig.layout_text(self.layout)] if self.mode.has_layout else []
        if self.mode.has_replicas:
            parts.append(f"{self.replicas} {'MPS clients' if self.mode == Mode.MPS else 'time slices'}")
        return ", each in ".join(parts)

    def kinds(self, gpu_name: str, memory_gb: float | None) -> list[SliceKind]:
        """Smallest first."""
        if not self.mode.has_layout:
            return [replicas_of_gpu(self.mode, memory_gb or 0, self.replicas, self.slowdown)]
        instances = mig.instances_of(gpu_name, memory_gb, self.layout)
        if self.mode == Mode.MIG:
            return [replace(instance, slowdown=self.slowdown) for instance in instances]
        return [replicas_of_instance(instance, self.replicas, self.slowdown) for instance in instances]
