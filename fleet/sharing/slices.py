import math
from dataclasses import dataclass, replace

from core.choices import Choices

# 14 % of a GPU is meant to fit a seventh, and so is 14.29 %.
COMPUTE_TOLERANCE = 5e-4


class Mode(Choices):
    MIG = "mig", "MIG"
    MPS = "mps", "MPS"
    TIME_SLICING = "time_slicing", "Time-slicing"
    MIG_TIME_SLICING = "mig_time_slicing", "Time-slicing inside MIG"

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
        """Scale to another GPU type: more compute on a slower one, and the same on a faster one."""
        return replace(self, compute=min(1.0, self.compute * max(1.0, named_speed / speed)))


def usual_memory_gb(gpu_memory_gb: float | None, share: float | None) -> int:
    """Return the memory to assume for a job that states none."""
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

    def blocker(self, size: Size) -> str:
        """Say why a job of this size does not fit the slice. Empty if it fits."""
        if size.needs_isolation and not self.is_isolated:
            return f"it needs isolation, which {self.name} does not give"
        if size.memory_gb > self.memory_gb:
            return f"it needs {size.memory_gb:,} GB, and {self.name} has {self.memory_gb:.3g}"
        if size.compute > self.compute + COMPUTE_TOLERANCE:
            return f"it needs {size.compute:.0%} of the GPU's compute, and {self.name} has {self.compute:.0%}"
        return ""


def rounded_down(fraction: float) -> float:
    """Round down, so that the slices' fractions never add up to more than the GPU."""
    return math.floor(fraction * 1e9) / 1e9
