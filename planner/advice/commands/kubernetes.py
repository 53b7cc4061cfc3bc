"""Moves a job that waits in Kubernetes."""

import json
from typing import Any

from fleet.backends.cluster_state import PodTemplate
from fleet.backends.kubernetes.objects import PRODUCT_LABELS, dra_product
from fleet.models import Cluster
from planner.advice.commands.base import RecipeWriter, Step, line
from planner.scheduling.cluster_queue.moves import MoveKind

Json = dict[str, Any]
# What the API server has set, and refuses in a new object.
SERVER_METADATA = dict.fromkeys(["uid", "resourceVersion", "ownerReferences", "finalizers"])
UID_LABELS = dict.fromkeys(["controller-uid", "batch.kubernetes.io/controller-uid"])
JOB_FIELDS: Json = {"spec": {"selector": None, "template": {"metadata": {"labels": UID_LABELS}}}}


class KubernetesWriter(RecipeWriter):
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

    def change(self) -> list[Step]:
        """A pod template cannot be edited, so the object is created anew."""
        return self.here(self._save({}), line("kubectl", "replace", "--force", "-f", self.file))

    def resubmit(self, cluster: Cluster) -> list[Step]:
        saved = self._save({"namespace": self.target.account} if self.target.account else {})
        create = Step(cluster.name, line("kubectl", "create", "-f", self.file))
        return [*self.here(saved), create, *self.here(self.cancel())]

    def hand_over(self) -> list[Step]:
        self.notes.append("Replace IMAGE and COMMAND with those of its container.")
        return self.here(self.submit_to_gpuplan("--image=IMAGE", "--", "COMMAND"))

    def cancel(self) -> str:
        return line("kubectl", "delete", *self.subject) if self.job.request.templates else ""

    def _save(self, metadata: Json) -> str:
        cleared = {"metadata": SERVER_METADATA | metadata}
        cleared |= JOB_FIELDS if self.subject[1] == "job" else {}
        edits = [edit for template in self.job.request.templates for edit in self._edits(template)]
        if (limit := self.move.limit_seconds) != self.job.traits.limit_seconds and self.subject[1] == "job":
            edits.append({"op": "add", "path": "/spec/activeDeadlineSeconds", "value": limit})
        pipeline = [line("kubectl", "get", *self.subject, "-o", "json")]
        for kind, patch in (("merge", cleared), ("json", edits)):
            text = json.dumps(patch, separators=(",", ":"))
            if patch:
                pipeline.append(
                    line("kubectl", "patch", "--local", "-f", "-", "-o", "json", f"--type={kind}", "-p", text)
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
