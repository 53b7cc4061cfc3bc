"""The shell commands that carry a move out. gpuplan only shows them, and quotes every value."""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

from core.slots import DAY, HOUR
from core.text import count
from fleet.backends.cluster_state import PodTemplate
from fleet.backends.kubernetes.objects import PRODUCT_LABELS, dra_product
from fleet.models import Cluster, Pool
from planner.scheduling.cluster_queue.moves import Move, MoveKind
from planner.scheduling.cluster_queue.state import QueuedJob

Json = dict[str, Any]
GPU_REQUEST = re.compile(r"\bgpu(?:[:=][^,]*|(?=,|$))")
# By squeue's field: scontrol's name for it, and sbatch's options for the number of parts and their GPUs.
TRES_OPTIONS = {
    "tres-per-node": ("TresPerNode", "--nodes", "--gres=gpu:"),
    "tres-per-task": ("TresPerTask", "--ntasks", "--gpus-per-task="),
    "tres-per-job": ("TresPerJob", "", "--gpus="),
}
# What the API server set, and refuses in a new object.
SERVER_FIELDS: Json = {"metadata": dict.fromkeys(["uid", "resourceVersion", "ownerReferences", "finalizers"])}
UID_LABELS = dict.fromkeys(["controller-uid", "batch.kubernetes.io/controller-uid"])
JOB_FIELDS: Json = {"spec": {"selector": None, "template": {"metadata": {"labels": UID_LABELS}}}}


@dataclass(frozen=True)
class Step:
    place: str  # the cluster on which to run it
    command: str


@dataclass(frozen=True)
class Recipe:
    steps: list[Step]
    notes: list[str]


@dataclass(frozen=True)
class Target:
    """`account` is the team's on the pool's cluster, or its namespace."""

    pool: Pool
    team: str
    account: str


def recipe_for(job: QueuedJob, move: Move, source: Cluster, target: Target) -> Recipe:
    writer = _Slurm if source.kind == Cluster.Kind.SLURM else _Kubernetes
    return writer(job, move, source, target).recipe()


def _line(*words: object) -> str:
    return shlex.join(str(word) for word in words if word)


def _slurm_time(seconds: int) -> str:
    days, rest = divmod(-(-seconds // 60) * 60, DAY)
    return f"{days}-{rest // HOUR:02}:{rest % HOUR // 60:02}:00"


class _Writer:
    suffix = ""

    def __init__(self, job: QueuedJob, move: Move, source: Cluster, target: Target) -> None:
        self.job, self.move, self.source, self.target = job, move, source, target
        self.pool = target.pool
        self.file = "job-" + re.sub(r"[^A-Za-z0-9_.-]+", "-", job.key)[-60:] + self.suffix
        self.notes: list[str] = []

    def recipe(self) -> Recipe:
        other = self.pool.cluster
        if other and other.kind == self.source.kind and not self.is_scriptable():
            return Recipe([], [self._by_hand()])
        if self.move.kind == MoveKind.FEWER_GPUS:
            self.notes.append("Its program must be able to run on fewer GPUs.")
        if other == self.source:
            return Recipe([self.here(command) for command in self.change()], self.notes)
        self.notes.append(f"Its code and data must be at {self.pool.site}.")
        steps = self.resubmit(other) if other and other.kind == self.source.kind else self.hand_over()
        cancel = self.cancel()
        return Recipe([*steps, self.here(cancel)] if cancel else steps, self.notes)

    def here(self, command: str) -> Step:
        return Step(self.source.name, command)

    def submit_to_gpuplan(self, *more: object) -> str:
        size = f"{self.pool.gpu_type.name}:{self.move.gpus}"
        hours = f"{max(0.01, self.move.seconds / HOUR):.2f}"
        options = (f"--name={self.job.traits.name or self.job.key}", f"--team={self.target.team}")
        sizes = ("--kind=training", f"--gpus={size}", f"--hours={hours}", f"--sites={self.pool.site.slug}")
        return _line("gpuplan", "submit", *options, *sizes, *more)

    def _by_hand(self) -> str:
        size = f"{count(self.move.gpus, 'GPU')} of {self.pool}"
        return f"There is no command for this job. Submit it again for {size}, and cancel this one."

    def is_scriptable(self) -> bool:
        """Whether enough is known of the job to change it, or to copy it."""
        raise NotImplementedError

    def change(self) -> list[str]:
        """On its own cluster."""
        raise NotImplementedError

    def resubmit(self, other: Cluster) -> list[Step]:
        """To a cluster of the same kind."""
        raise NotImplementedError

    def hand_over(self) -> list[Step]:
        """To gpuplan, which plans it on the pool's site."""
        raise NotImplementedError

    def cancel(self) -> str:
        raise NotImplementedError


class _Slurm(_Writer):
    suffix = ".sh"

    def is_scriptable(self) -> bool:
        return bool(self.job.request.tres[0])

    def change(self) -> list[str]:
        """In place, so that it keeps its other options and its age."""
        move, request = self.move, self.job.request
        is_other_type = move.kind == MoveKind.GPU_TYPE
        settings = [f"Partition={self.pool.partition}"] if is_other_type and self.pool.partition else []
        if is_other_type and request.constraint:
            settings.append("Features=")
            self.notes.append(f"This drops its constraint {request.constraint}.")
        field, value = request.tres
        if len(move.parts) == len(request.parts):
            gres = self._gres(self.pool.selector if is_other_type else self.job.selector)
            # The rest is as Slurm wrote it: its prefix changes between releases.
            settings.append(f"{TRES_OPTIONS[field][0]}={GPU_REQUEST.sub(lambda _: gres, value, 1)}")
        elif field == "tres-per-task":
            settings.append(f"NumTasks={len(move.parts)}")
        else:
            settings.append(f"NumNodes={len(move.parts)}-{len(move.parts)}")
        if move.limit_seconds and move.limit_seconds != self.job.traits.limit_seconds:
            settings.append(f"TimeLimit={_slurm_time(move.limit_seconds)}")
            self.notes.append("It needs a longer time limit, which only a Slurm operator can set.")
        return [_line("scontrol", "update", f"JobId={self.job.key}", *settings)]

    def resubmit(self, other: Cluster) -> list[Step]:
        move, gres = self.move, self._gres(self.pool.selector)
        _, number, option = TRES_OPTIONS[self.job.request.tres[0]]
        size = [number and f"{number}={len(move.parts)}", option + gres.removeprefix("gpu:")]
        options = {
            "job-name": self.job.traits.name,
            "account": self.target.account,
            "partition": self.pool.partition,
            "time": move.limit_seconds and _slurm_time(move.limit_seconds),
        }
        given = (f"--{name}={value}" for name, value in options.items() if value)
        self.notes.append("Add the options and arguments that it had on the command line.")
        return [self._save(), Step(other.name, _line("sbatch", *given, *size, self.file))]

    def hand_over(self) -> list[Step]:
        self.notes.append("Replace IMAGE with the container image that it needs there.")
        limit = self.move.limit_seconds and f"--time={_slurm_time(self.move.limit_seconds)}"
        return [self._save(), self.here(self.submit_to_gpuplan(limit, "--image=IMAGE", self.file))]

    def cancel(self) -> str:
        return _line("scancel", self.job.key)

    def _save(self) -> Step:
        return self.here(_line("scontrol", "write", "batch_script", self.job.key, self.file))

    def _gres(self, gpu_type: str) -> str:
        return ":".join(filter(None, ["gpu", gpu_type, str(max(self.move.parts, default=self.move.gpus))]))


class _Kubernetes(_Writer):
    suffix = ".json"

    @property
    def subject(self) -> tuple[str, ...]:
        return f"--namespace={self.job.traits.account}", self.job.request.resource, self.job.traits.name

    def is_scriptable(self) -> bool:
        templates = self.job.request.templates
        if self.move.kind != MoveKind.FEWER_GPUS:
            has_devices = any(template.gpu_counts for template in templates)
            return has_devices and not dra_product(self.pool.selector)
        if fewer := len(self.job.request.parts) - len(self.move.parts):
            return any(number > fewer for template in templates for number in template.replicas.values())
        return [
            len({path.partition("/resources/")[0] for path in each.gpu_counts}) for each in templates
        ] == [1]

    def change(self) -> list[str]:
        """A pod template cannot be edited, so the object is created anew."""
        return [self._save({}), _line("kubectl", "replace", "--force", "-f", self.file)]

    def resubmit(self, other: Cluster) -> list[Step]:
        saved = self._save({"namespace": self.target.account} if self.target.account else {})
        return [self.here(saved), Step(other.name, _line("kubectl", "create", "-f", self.file))]

    def hand_over(self) -> list[Step]:
        self.notes.append("Replace IMAGE and COMMAND with those of its container.")
        return [self.here(self.submit_to_gpuplan("--image=IMAGE", "--", "COMMAND"))]

    def cancel(self) -> str:
        if not self.job.request.templates:
            self.notes.append("Then delete its pods.")
            return ""
        return _line("kubectl", "delete", *self.subject)

    def _save(self, metadata: Json) -> str:
        cleared = {"metadata": SERVER_FIELDS["metadata"] | metadata}
        cleared |= JOB_FIELDS if self.subject[1] == "job" else {}
        edits = [edit for template in self.job.request.templates for edit in self._edits(template)]
        if (limit := self.move.limit_seconds) != self.job.traits.limit_seconds and self.subject[1] == "job":
            edits.append({"op": "add", "path": "/spec/activeDeadlineSeconds", "value": limit})
        pipeline = [_line("kubectl", "get", *self.subject, "-o", "json")]
        for kind, patch in (("merge", cleared), ("json", edits)):
            text = json.dumps(patch, separators=(",", ":"))
            if patch:
                pipeline.append(
                    _line(
                        "kubectl", "patch", "--local", "-f", "-", "-o", "json", f"--type={kind}", "-p", text
                    )
                )
        return " \\\n  | ".join(pipeline) + f" > {self.file}"

    def _edits(self, template: PodTemplate) -> list[Json]:
        if self.move.kind == MoveKind.FEWER_GPUS:
            fewer = len(self.job.request.parts) - len(self.move.parts)
            values = {path: number - fewer for path, number in template.replicas.items()} if fewer else {}
            values = values if fewer else dict.fromkeys(template.gpu_counts, self.move.gpus)
            return [{"op": "replace", "path": path, "value": value} for path, value in values.items()]
        label, _, product = self.pool.selector.partition(",")[0].partition("=")
        kept = {name: value for name, value in template.node_selector.items() if name not in PRODUCT_LABELS}
        selector = kept | {label: product} if label else kept
        edits = [{"op": "add", "path": f"{template.path}/nodeSelector", "value": selector}]
        if template.has_node_affinity:
            edits.append({"op": "remove", "path": f"{template.path}/affinity/nodeAffinity"})
            self.notes.append("This drops its node affinity.")
        return edits
