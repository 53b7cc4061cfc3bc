"""Moves a job that waits in Kubernetes."""

import json
from typing import Any

from django.utils.text import slugify

from fleet.backends.cluster_state import PodTemplate
from fleet.backends.kubernetes.manifest import CLAIM, claim_template, whole_gpu_claim
from fleet.backends.kubernetes.objects import AMD, NVIDIA, PRODUCT_LABELS, dra_product
from fleet.models import Cluster, Platform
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

    @property
    def fewer_pods(self) -> int:
        is_smaller = self.move.kind == MoveKind.FEWER_GPUS
        return len(self.job.request.parts) - len(self.move.parts) if is_smaller else 0

    def is_scriptable(self) -> bool:
        templates = self.job.request.templates
        if self.fewer_pods:
            numbers = [number for template in templates for number in template.replicas.values()]
            return min(numbers, default=0) > self.fewer_pods
        if self.move.kind == MoveKind.FEWER_GPUS:
            if len(templates) != 1:
                return False
            if not templates[0].claim:
                return len(_gpu_containers(templates[0])) == 1
        return bool(templates) and all(map(self._can_ask_for_pool, templates))

    def change(self) -> list[Step]:
        """A pod template cannot be edited, so the object is created anew."""
        claims = self._claim_templates(self.job.traits.account)
        return self.here(self._save({}), *claims, line("kubectl", "replace", "--force", "-f", self.file))

    def resubmit(self, cluster: Cluster) -> list[Step]:
        saved = self._save({"namespace": self.target.account} if self.target.account else {})
        claims = self._claim_templates(self.target.account or self.job.traits.account)
        there = [Step(cluster.name, each) for each in (*claims, line("kubectl", "create", "-f", self.file))]
        return [*self.here(saved), *there, *self.here(self.cancel())]

    def hand_over(self) -> list[Step]:
        self.notes.append("First set the variables IMAGE and COMMAND to those of its container.")
        return self.here(self.submit_to_gpuplan("--") + ' "${COMMAND:?}"')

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

    def _can_ask_for_pool(self, template: PodTemplate) -> bool:
        """Whether its pods can be made to ask for GPUs in the pool's way: by a claim, or by a resource."""
        if template.claim:
            is_only_claim = template.num_claims == len(template.claim_users) == 1
            return not template.gpu_counts and (bool(dra_product(self.pool.selector)) or is_only_claim)
        if dra_product(self.pool.selector):
            return len(_gpu_containers(template)) == 1 and not template.num_claims
        return bool(template.gpu_counts)

    def _is_only_resized(self, template: PodTemplate) -> bool:
        return bool(self.fewer_pods or (self.move.kind == MoveKind.FEWER_GPUS and not template.claim))

    def _gpus(self, template: PodTemplate) -> int:
        return self.move.gpus if self.move.kind == MoveKind.FEWER_GPUS else template.gpus

    def _claim_name(self, gpus: int) -> str:
        product = slugify(self.pool.selector.partition("=")[2]).replace("_", "-")
        return f"gpuplan-{gpus}-{product[:40]}".rstrip("-")

    def _claim_templates(self, namespace: str) -> list[str]:
        """A claim template cannot be edited, and other jobs may use it, so the job gets a new one."""
        templates = [each for each in self.job.request.templates if not self._is_only_resized(each)]
        if any(each.claim for each in templates):
            self.notes.append("This drops the selectors and configuration of its claim.")
        if not (product := dra_product(self.pool.selector)):
            return []
        commands = []
        for gpus in sorted(set(map(self._gpus, templates))):
            metadata = {"name": self._claim_name(gpus), "namespace": namespace}
            text = json.dumps(
                claim_template(metadata, whole_gpu_claim(*product), gpus), separators=(",", ":")
            )
            commands.append(f"{line('printf', '%s', text)} \\\n  | kubectl apply -f -")
        return commands

    def _edits(self, template: PodTemplate) -> list[Json]:
        if not self._is_only_resized(template):
            return [*self._device_edits(template), *self._node_edits(template)]
        if self.fewer_pods:
            values = {path: number - self.fewer_pods for path, number in template.replicas.items()}
        else:
            values = dict.fromkeys(template.gpu_counts, self.move.gpus)
        return [{"op": "replace", "path": path, "value": value} for path, value in values.items()]

    def _device_edits(self, template: PodTemplate) -> list[Json]:
        claims, gpus = f"{template.path}/resourceClaims", self._gpus(template)
        if dra_product(self.pool.selector) and template.claim:
            path = f"{template.claim}/resourceClaimTemplateName"
            return [{"op": "replace", "path": path, "value": self._claim_name(gpus)}]
        if dra_product(self.pool.selector):
            (container,) = _gpu_containers(template)
            claim = {"name": CLAIM, "resourceClaimTemplateName": self._claim_name(gpus)}
            return [
                *({"op": "remove", "path": path} for path in template.gpu_counts),
                {"op": "add", "path": claims, "value": [claim]},
                {"op": "add", "path": f"{container}/resources/claims", "value": [{"name": CLAIM}]},
            ]
        if not template.claim:
            return []
        ((resources, limits),) = template.claim_users.items()
        resource = AMD if self.pool.gpu_type.platform == Platform.ROCM else NVIDIA
        return [
            {"op": "remove", "path": claims},
            {"op": "remove", "path": f"{resources}/claims"},
            {"op": "add", "path": f"{resources}/limits", "value": limits | {resource: str(gpus)}},
        ]

    def _node_edits(self, template: PodTemplate) -> list[Json]:
        label, _, product = self.pool.selector.partition(",")[0].partition("=")
        kept = {name: value for name, value in template.node_selector.items() if name not in PRODUCT_LABELS}
        selector = kept | {label: product} if label and not dra_product(self.pool.selector) else kept
        edits = [{"op": "add", "path": f"{template.path}/nodeSelector", "value": selector}]
        if template.has_node_affinity:
            edits.append({"op": "remove", "path": f"{template.path}/affinity/nodeAffinity"})
            self.notes.append("This drops its node affinity.")
        return edits


def _gpu_containers(template: PodTemplate) -> set[str]:
    return {path.partition("/resources/")[0] for path in template.gpu_counts}
