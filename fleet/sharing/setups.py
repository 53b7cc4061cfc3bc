"""A way to share the GPUs of one type, and the slices that it gives."""

from dataclasses import dataclass, field, replace

from fleet.sharing import mig
from fleet.sharing.slices import Mode, SliceKind, rounded_down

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
        """Return the kinds of slice on one GPU, smallest first."""
        if not self.mode.has_layout:
            whole = SliceKind("", self.mode, memory_gb or 0, compute=1, gpu_fraction=1, per_gpu=1)
            return [self._replica(whole, "mps" if self.mode == Mode.MPS else "time")]
        instances = mig.instances_of(gpu_name, memory_gb, self.layout)
        if self.mode == Mode.MIG:
            return [replace(instance, slowdown=self.slowdown) for instance in instances]
        return [self._replica(instance, f"{instance.name}-time") for instance in instances]

    def _replica(self, device: SliceKind, name: str) -> SliceKind:
        """Divide a GPU or MIG instance among the replicas, which add neither compute nor memory."""
        return SliceKind(
            name=f"{name}-{self.replicas}",
            mode=self.mode,
            memory_gb=device.memory_gb / self.replicas,
            compute=device.compute / self.replicas,
            gpu_fraction=rounded_down(device.gpu_fraction / self.replicas),
            per_gpu=device.per_gpu * self.replicas,
            slowdown=self.slowdown,
            replicas=self.replicas,
        )
