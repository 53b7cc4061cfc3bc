"""Runs an order as an indexed Job."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import yaml

from core.text import count
from fleet.backends.errors import BackendError, NeedsAdmin, NoCapacity, Refusal, Rejected
from fleet.backends.interface import Backend, Finding, Order, Worker, not_ours
from fleet.backends.kubernetes.connection import Conflict, Connection, Missing, connect
from fleet.backends.kubernetes.healthcheck import findings
from fleet.backends.kubernetes.lists import DRA_GROUP
from fleet.backends.kubernetes.manifest import (
    DRA_VERSION,
    namespace_of,
    order_objects,
    quota_resource,
)
from fleet.backends.kubernetes.objects import KEY_LABEL, OWNER_LABEL, Object, labels_of, rank_of
from fleet.backends.kubernetes.workers import lacks_pods, waits_for_image, workers_from

NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
LOG_END = {"container": "main", "tail_lines": 200, "limit_bytes": 256_000}
MOST_POD_LOGS = 4


class KubernetesBackend(Backend):
    def request(self, order: Order) -> dict[str, Any]:
        """`launch` also makes the Job the owner of the other objects, once it has a uid."""
        return {"apiVersion": "v1", "kind": "List", "items": order_objects(order, self.config)}

    def by_hand(self, order: Order) -> tuple[str, str]:
        advice = "# Start it with `kubectl create -f FILE`, and remove it with `kubectl delete -f FILE`.\n"
        return ".yaml", advice + yaml.safe_dump_all(order_objects(order, self.config), sort_keys=False)

    def launch(self, order: Order) -> Sequence[Worker]:
        if not NAMESPACE.fullmatch(namespace := namespace_of(order)):
            raise NeedsAdmin(f"“{namespace}” cannot be the name of a namespace.")
        manifest, *dependents = order_objects(order, self.config)
        with connect(self.config.profile) as cluster:
            # Look before creating: a repeat would fail on the quota that the first Job has filled.
            job = _find_job(cluster, namespace, order.key)
            selector = _pod_selector(order.key, order.key)
            pods = cluster.listed(cluster.core.list_namespaced_pod, namespace, label_selector=selector)
            if not job and not pods:
                job = self._create(cluster, order, manifest)
            if job and labels_of(job).get(KEY_LABEL) != order.key:
                raise Rejected(f"{namespace} has a Job named {order.key} that is not gpuplan's.")
            made = workers_from([job] if job else [], pods, [])
            try:
                if job:
                    for dependent in dependents:
                        _attach(cluster, dependent, job)
            except Refusal as refusal:
                refusal.made = made
                raise
            return made

    def workers(self) -> Sequence[Worker]:
        with connect(self.config.profile) as cluster:
            # Jobs first: their pods come after them and outlive them, so nothing slips between the lists.
            jobs = cluster.listed(cluster.batch.list_job_for_all_namespaces, label_selector=KEY_LABEL)
            pods = cluster.listed(cluster.core.list_pod_for_all_namespaces, label_selector=KEY_LABEL)
            events: list[Object] = []
            with suppress(BackendError):  # Events only add explanations.
                wanted = {(job["metadata"]["namespace"], "FailedCreate") for job in jobs if lacks_pods(job)}
                wanted |= {(pod["metadata"]["namespace"], "Failed") for pod in pods if waits_for_image(pod)}
                for namespace, reason in wanted:
                    events += cluster.listed(
                        cluster.core.list_namespaced_event, namespace, field_selector=f"reason={reason}"
                    )
            return workers_from(jobs, pods, events)

    def release(self, worker: Worker, *, keep_disks: bool) -> None:
        """Delete the Job and its pods. A Job has no disks of its own to keep."""
        if not self.owns(worker.key):
            raise not_ours(worker.id)
        namespace, _, name = worker.id.partition("/")
        with connect(self.config.profile) as cluster:
            if job := _find_job(cluster, namespace, name):
                if labels_of(job).get(KEY_LABEL) != worker.key:
                    raise not_ours(worker.id)
                how = {"propagationPolicy": "Background", "preconditions": {"uid": job["metadata"]["uid"]}}
                with suppress(Missing):
                    cluster.call(cluster.batch.delete_namespaced_job, name, namespace, body=how)
            # Propagation misses the pods of a Job that someone has deleted without them.
            pods = _pod_selector(worker.key, name)
            cluster.call(cluster.core.delete_collection_namespaced_pod, namespace, label_selector=pods)

    def log_of(self, worker: Worker, order: Order) -> Mapping[int, bytes]:
        """Read the logs of a few pods that have started, and first of those that have failed."""
        namespace, _, name = worker.id.partition("/")
        with connect(self.config.profile) as cluster:
            selector, read = _pod_selector(worker.key, name), cluster.core.read_namespaced_pod_log
            pods = cluster.listed(cluster.core.list_namespaced_pod, namespace, label_selector=selector)
            started = [pod for pod in pods if pod["status"].get("phase") != "Pending"]
            started.sort(key=lambda pod: (pod["status"].get("phase") != "Failed", rank_of(pod)))
            return {
                rank_of(pod): cluster.read(read, pod["metadata"]["name"], namespace, **LOG_END)
                for pod in started[:MOST_POD_LOGS]
            }

    def run_checks(self) -> Iterator[Finding]:
        with connect(self.config.profile) as cluster:
            yield from findings(cluster, self.config)

    def _create(self, cluster: Connection, order: Order, manifest: Object) -> Object:
        namespace = namespace_of(order)
        # Otherwise its output would be lost with the pod.
        if self.config.volume and not order.mounts(self.config.folder):
            raise NeedsAdmin(f"None of the job's folders is on the volume {self.config.volume}.")
        try:
            if not self.config.queue:
                _check_quota(cluster, order)
            return cluster.call(cluster.batch.create_namespaced_job, namespace, manifest)
        except (Conflict, NoCapacity):
            if job := _find_job(cluster, namespace, order.key):  # An earlier call has landed meanwhile.
                return job
            raise


def _find_job(cluster: Connection, namespace: str, name: str) -> Object | None:
    selector = f"metadata.name={name}"
    jobs = cluster.listed(cluster.batch.list_namespaced_job, namespace, field_selector=selector)
    return jobs[0] if jobs else None


def _pod_selector(key: str, name: str) -> str:
    return f"{KEY_LABEL}={key},{OWNER_LABEL}={name}"


def _check_quota(cluster: Connection, order: Order) -> None:
    """Refuse a Job that exceeds a quota. Kubernetes would accept it, and start some of its pods or none."""
    resource, wanted = quota_resource(order), order.machines * order.product.gpus
    for quota in cluster.listed(cluster.core.list_namespaced_resource_quota, namespace_of(order)):
        hard, used = (quota["status"].get(part, {}).get(resource, "") for part in ("hard", "used"))
        is_general = not quota["spec"].keys() & {"scopes", "scopeSelector"}
        if is_general and hard.isdecimal() and used.isdecimal() and int(used) + wanted > int(hard):
            left = count(max(0, int(hard) - int(used)), "slice" if order.slice else "GPU")
            raise NoCapacity(
                f"The quota {quota['metadata']['name']} of {namespace_of(order)} has {left} left."
            )


def _attach(cluster: Connection, dependent: Object, job: Object) -> None:
    """Create an object that Kubernetes deletes with the Job. A pod waits for its claim's template."""
    owner = {"apiVersion": "batch/v1", "kind": "Job"} | {key: job["metadata"][key] for key in ("name", "uid")}
    owned = {**dependent, "metadata": dependent["metadata"] | {"ownerReferences": [owner]}}
    namespace = job["metadata"]["namespace"]
    with suppress(Conflict):
        if dependent["kind"] == "Service":
            cluster.call(cluster.core.create_namespaced_service, namespace, owned)
            return
        # By its path, since older clients do not know this version.
        create = cluster.client.CustomObjectsApi(cluster.api).create_namespaced_custom_object
        try:
            cluster.call(create, DRA_GROUP, DRA_VERSION, namespace, "resourceclaimtemplates", owned)
        except Missing:
            raise NeedsAdmin(
                f"DRA needs {DRA_GROUP}/{DRA_VERSION}, which came with Kubernetes 1.34."
            ) from None
