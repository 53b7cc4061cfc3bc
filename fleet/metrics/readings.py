"""DCGM's metric names, labels and units, and their conversion to readings."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from core.slots import Instant
from fleet.sharing.mig import compute_slices

# A reading stands for the five minutes in which it lies. Ticks are numbered from 1970.
TICK = 300
ENGINE, UTILIZATION = "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_DEV_GPU_UTIL"
MEMORY, POWER = "DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_POWER_USAGE"
# What each is divided by, and the most that it can be after that. Profiling overshoots 1 a little.
UNITS = {ENGINE: (1, 1.1), UTILIZATION: (100, 1), MEMORY: (1024, 10_000), POWER: (1, 100_000)}
# As dcgm-exporter called them before version 2.
OLD_NAMES = {"DCGM_GPU_UTILIZATION": UTILIZATION, "DCGM_FB_USED": MEMORY, "DCGM_POWER_USAGE": POWER}
# DCGM's codes for "no value" begin here.
BLANK = 0x7FFFFFF0


@dataclass(frozen=True, slots=True)
class Labels:
    """A GPU or one of its MIG instances, with its host and the pod or job that used it."""

    gpu: str
    instance: str = ""
    profile: str = ""
    model: str = ""
    host: str = ""
    machine: str = ""  # Another name for the host, which Prometheus has added.
    namespace: str = ""
    pod: str = ""
    hpc_job: str = ""

    @property
    def key(self) -> str:
        return f"{self.gpu}/{self.instance}" if self.instance else self.gpu

    @property
    def size(self) -> float:
        """The share of a GPU. A profile begins with its compute slices."""
        slices = re.match(r"\d+(?=[cg]\.)", self.profile)
        return min(1, int(slices[0]) / compute_slices(self.model, self.profile)) if slices else 1


@dataclass(frozen=True, slots=True)
class Reading:
    """`compute` is from 0 to 1, of the GPU or of the instance."""

    labels: Labels
    at: Instant
    compute: float | None
    memory_gb: float | None = None
    power_watts: float | None = None


def metric_named(name: str) -> str:
    """Return the metric that a name means, or nothing. Some collectors write names in lower case."""
    name = name.upper()
    return name if name in UNITS else OLD_NAMES.get(name, "")


def labels_from(given: Mapping[str, str]) -> Labels:
    """Pick out the labels that gpuplan uses. Raises ValueError if they name no GPU."""
    given = {name.lower(): value for name, value in given.items() if value}

    def first(*names: str) -> str:
        # Prometheus renames the exporter's label where it has one of its own by that name.
        found = (given.get(prefix + name) for prefix in ("exported_", "") for name in names)
        return next(filter(None, found), "")[:253]

    host, index, pod = first("hostname"), first("gpu"), first("pod", "pod_name")
    if not (gpu := first("uuid") or (host and index and f"{host}/{index}")):
        raise ValueError("it has no label UUID")
    # On a GPU that no pod has, Prometheus leaves the name of the exporter's own.
    pod = "" if "dcgm-exporter" in pod else pod
    return Labels(
        gpu=gpu[:253],
        instance=first("gpu_i_id")[:20],
        profile=first("gpu_i_profile"),
        model=first("modelname", "model_name"),
        host=host,
        machine=first("instance_id", "node", "kubernetes_node"),
        namespace=pod and first("namespace", "pod_namespace"),
        pod=pod,
        hpc_job=first("hpc_job"),
    )


def in_our_unit(metric: str, value: float) -> float | None:
    """Convert a value, or return None for DCGM's blank. Raises ValueError if it is out of range."""
    if math.isnan(value) or value >= BLANK:
        return None
    divisor, most = UNITS[metric]
    if not 0 <= value / divisor <= most:
        raise ValueError(f"{metric} cannot be {value:g}")
    return value / divisor


def compute_in(values: Mapping[str, float]) -> float | None:
    """Return the compute utilization. Engine activity is the finer measure, and the only one under MIG."""
    compute = values.get(ENGINE, values.get(UTILIZATION))
    return None if compute is None else min(1, compute)
