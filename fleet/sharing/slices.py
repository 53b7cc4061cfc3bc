import math
from dataclasses import dataclass, replace
from enum import StrEnum

# 14 % of a GPU is meant to fit a seventh, and so is 14.29 %.
COMPUTE_TOLERANCE = 5e-4


class Mode(StrEnum):
    MIG = "mig"
    MPS = "mps"
    TIME_SLICING = "time_slicing"
    MIG_TIME_SLICING = "mig_time_slicing"

    @property
    def has_layout(self) -> bool:
        return self in (Mode.MIG, Mode.MIG_TIME_SLICING)

    @property
    def has_replicas(self) -> bool:
        return self != Mode.MIG


class Impossible(ValueError):
    """A way of sharing that the hardware does not have. The message gives the reason."""


@dataclass(frozen=True)
class Size:
    """What a job needs of one GPU."""

    memory_gb: float
    compute: float
    needs_isolation: bool = False

    def on(self, speed: float, *, named_speed: float) -> "Size":
        """A slower GPU must give it more. A faster one gives no less, since it is planned to run faster."""
        return replace(self, compute=min(1.0, self.compute * max(1.0, named_speed / speed)))


def usual_memory_gb(gpu_memory_gb: float | None, share: float | None) -> int:
    """For a job that does not say."""
    return math.ceil(round((gpu_memory_gb or 0) * (share or 1), 6))


@dataclass(frozen=True)
class SliceKind:
    """What one job gets of a shared GPU.

    `compute` is the share of the GPU's compute that it can count on. `gpu_fraction` is what it counts
    as in cost and utilization: a GPU's slices add up to at most 1. `per_gpu` includes the replicas.
    """

    name: str
    mode: Mode
    memory_gb: float
    compute: float
    gpu_fraction: float
    per_gpu: int
    slowdown: float = 1.0
    is_isolated: bool = False
    replicas: int = 1

    @property
    def profile(self) -> str:
        """The MIG profile that it is, or lies in. Empty without MIG."""
        return self.name.partition("-")[0] if Mode(self.mode).has_layout else ""

    def obstacle(self, size: Size) -> str:
        """Empty if it holds such a job. Planning, the recommendation and right-sizing all go by this."""
        if size.needs_isolation and not self.is_isolated:
            return f"it needs isolation, which {self.name} does not give"
        if size.memory_gb > self.memory_gb:
            return f"it needs {size.memory_gb:,} GB, and {self.name} has {self.memory_gb:.3g}"
        if size.compute > self.compute + COMPUTE_TOLERANCE:
            return f"it needs {size.compute:.0%} of the GPU's compute, and {self.name} has {self.compute:.0%}"
        return ""


def replicas_of_gpu(mode: Mode, gpu_memory_gb: float, replicas: int, slowdown: float) -> SliceKind:
    """Replicas divide what there is: time slices add neither compute nor memory."""
    name = f"{'mps' if mode == Mode.MPS else 'time'}-{replicas}"
    share = 1 / replicas
    return SliceKind(
        name, mode, gpu_memory_gb / replicas, share, rounded_down(share), replicas, slowdown, False, replicas
    )


def replicas_of_instance(instance: SliceKind, replicas: int, slowdown: float) -> SliceKind:
    return replace(
        instance,
        name=f"{instance.name}-time-{replicas}",
        mode=Mode.MIG_TIME_SLICING,
        memory_gb=instance.memory_gb / replicas,
        compute=instance.compute / replicas,
        gpu_fraction=rounded_down(instance.gpu_fraction / replicas),
        per_gpu=instance.per_gpu * replicas,
        slowdown=slowdown,
        is_isolated=False,
        replicas=replicas,
    )


def rounded_down(fraction: float) -> float:
    """So that a sum of floats never exceeds the GPU."""
    return math.floor(fraction * 1e9) / 1e9
