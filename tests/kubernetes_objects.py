"""Invented Kubernetes objects, and the controllers of custom resources as a test plays them.

The builders give plain JSON, for `view_from` or for a real server. A test module takes the fixture by name,
with the server's: `controllers = kubernetes_objects.controllers`.
"""

import base64
import json
from dataclasses import dataclass

import pytest

from benchmarks.live import wait_for
from fleet.backends.kubernetes.accounts import account
from fleet.backends.kubernetes.client import ACCOUNT, fetch_view

NAMESPACE, CREATED = "eyes", "2026-03-03T07:00:00Z"
GPU, PRODUCT, H100 = "nvidia.com/gpu", "nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3"
QUEUED = {"kueue.x-k8s.io/queue-name": "research"}
VERSIONS = {
    "Pod": "v1",
    "Job": "batch/v1",
    "PyTorchJob": "kubeflow.org/v1",
    "MPIJob": "kubeflow.org/v2beta1",
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "RayJob": "ray.io/v1",
    "RayCluster": "ray.io/v1",
    "Workload": "kueue.x-k8s.io/v1beta2",
}
# The observer's rights, under a name that leaves its own free for other tests.
OBSERVER = account("observer", "default", next(each["rules"] for each in ACCOUNT if "rules" in each))
CUSTOM = [kind for kind in VERSIONS if kind not in ("Pod", "Job")]


def an_object(kind, name, spec, *, owner=None, labels=None, annotations=None, status=None, version=None):
    metadata = {"name": name, "namespace": NAMESPACE, "creationTimestamp": CREATED}
    metadata |= {"labels": labels or {}, "annotations": annotations or {}}
    if owner:
        named = {"name": owner["metadata"]["name"], "uid": owner["metadata"].get("uid")}
        metadata["ownerReferences"] = [{"apiVersion": owner["apiVersion"], "kind": owner["kind"], **named}]
    version = version or VERSIONS.get(kind, "v1")
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec, "status": status or {}}


def template(gpus, resource=GPU, **spec):
    container = {"name": "main", "image": "x", "resources": {"limits": {resource: gpus} if gpus else {}}}
    return {"spec": {"restartPolicy": "Never", "containers": [container], **spec}}


def a_pod(name, pods, node="", phase="Running", **metadata):
    """`pods` is its template."""
    spec = pods["spec"] | ({"nodeName": node} if node else {})
    return an_object("Pod", name, spec, status={"phase": phase if node else "Pending"}, **metadata)


def a_job(name, pods, number=1, suspend=False, **metadata):
    spec = {"parallelism": number, "completions": number, "suspend": suspend, "template": pods}
    return an_object("Job", name, spec, **metadata)


def a_pytorch_job(name, pods, workers, suspend=False, **metadata):
    roles = {"Master": {"template": pods}, "Worker": {"replicas": workers, "template": pods}}
    spec = {"pytorchReplicaSpecs": roles, "runPolicy": {"suspend": suspend}}
    return an_object("PyTorchJob", name, spec, **metadata)


def a_job_set(name, pods, jobs, each, suspend=False, **metadata):
    replicated = {"name": "w", "replicas": jobs, "template": {"spec": a_job("", pods, each)["spec"]}}
    return an_object("JobSet", name, {"replicatedJobs": [replicated], "suspend": suspend}, **metadata)


def ray_spec(pods, workers):
    group = {"groupName": "gpu", "replicas": workers, "template": pods}
    return {"headGroupSpec": {"template": template(0)}, "workerGroupSpecs": [group]}


def a_ray_job(name, pods, workers, suspend=False, **metadata):
    return an_object(
        "RayJob", name, {"rayClusterSpec": ray_spec(pods, workers), "suspend": suspend}, **metadata
    )


def a_workload(owner, pods, number, reason="Pending", **spec):
    """Kueue's record of a job that it has not admitted."""
    spec = {"queueName": "research", "podSets": [{"count": number, "template": pods}], **spec}
    told = {"type": "QuotaReserved", "status": "False", "reason": reason, "message": "insufficient quota"}
    name = f"{owner['kind'].lower()}-{owner['metadata']['name']}-1a2b3"
    return an_object("Workload", name, spec, owner=owner, status={"conditions": [told]})


def a_node(name, resources=None, labels=None, taints=(), annotations=None):
    has = {"cpu": "64", "memory": "512Gi", "pods": "110", **({GPU: "8"} if resources is None else resources)}
    status = {"conditions": [{"type": "Ready", "status": "True"}], "capacity": has, "allocatable": has}
    labels = {PRODUCT: H100} if labels is None else labels
    metadata = {"name": name, "labels": labels, "annotations": annotations or {}}
    return {"kind": "Node", "metadata": metadata, "spec": {"taints": list(taints)}, "status": status}


def a_resource_slice(node, devices, generation=1):
    """`devices` are the attributes of each."""
    listed = [
        {"name": f"gpu-{at}", "attributes": {name: {"string": text} for name, text in attributes.items()}}
        for at, attributes in enumerate(devices)
    ]
    pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": node, "pool": pool, "devices": listed}
    return {"metadata": {"name": f"{node}-{generation}"}, "spec": spec}


def _collection(kind):
    version = VERSIONS[kind]
    return f"/{'api' if version == 'v1' else 'apis'}/{version}/namespaces/{NAMESPACE}/{kind.lower()}s"


@dataclass
class Controllers:
    """`token` is that of the observer's account."""

    server: object
    token: str = ""

    def create(self, subject):
        return self.server.api("POST", _collection(subject["kind"]), subject)

    def change(self, subject, **changes):
        path = f"{_collection(subject['kind'])}/{subject['metadata']['name']}"
        return self.server.api("PATCH", path, changes)

    def enqueue(self, subject, pods, number, **spec):
        """Creates a suspended job and, as Kueue, its Workload. Returns both."""
        made = self.create(subject)
        return made, self.create(a_workload(made, pods, number, **spec))

    def make_pods(self, owner, pods, number, bound=None):
        """Creates its pods, and waits until the scheduler has bound so many of them."""
        name = owner["metadata"]["name"]
        for index in range(number):
            self.create(a_pod(f"{name}-worker-{index}", pods, owner=owner))
        self.wait_for_pods(name, number, bound)

    def wait_for_pods(self, name, number, bound=None):
        def are_decided():
            pods = [pod for pod in self.server.kubelet.pods() if pod["metadata"]["name"].startswith(name)]
            placed = sum(bool(pod["spec"].get("nodeName")) for pod in pods)
            decided = sum(bool(pod["status"].get("conditions")) for pod in pods)
            return (decided, placed) == (number, number if bound is None else bound)

        wait_for(are_decided, f"the pods of {name}", 60)

    def account(self, objects):
        """Applies an account's objects, and returns its token."""
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.server.run("kubectl", "apply", "-f", "-", typed=listed)
        secret = "/api/v1/namespaces/{namespace}/secrets/{name}".format(**objects[1]["metadata"])
        token = wait_for(lambda: self.server.api("GET", secret).get("data", {}).get("token"), "a token", 60)
        return base64.b64decode(token).decode()

    def view(self, token=""):
        return fetch_view(self.server.address, token or self.token, self.server.authority.read_text())

    def cluster_fields(self):
        """For a Cluster that observes this server."""
        authority = self.server.authority.read_text()
        return {
            "kind": "kubernetes",
            "address": self.server.address,
            "token": self.token,
            "authority": authority,
        }


def _definition(kind):
    group, version = VERSIONS[kind].split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    return {
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": versions},
    }


@pytest.fixture
def controllers(kubernetes_server):
    """The server has the custom resources for one test, since other tests count on their absence."""
    api, path = kubernetes_server.api, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    groups = {VERSIONS[kind].partition("/")[0] for kind in CUSTOM}

    def served():
        return groups & {group["name"] for group in api("GET", "/apis")["groups"]}

    def is_listed(kind):
        resources = (api("GET", f"/apis/{VERSIONS[kind]}") or {}).get("resources", ())
        return kind in (each["kind"] for each in resources)

    for kind in CUSTOM:
        api("POST", path, _definition(kind))
    wait_for(lambda: served() == groups and all(map(is_listed, CUSTOM)), "the custom resources", 60)
    played = Controllers(kubernetes_server)
    played.token = played.account(OBSERVER)
    yield played
    for kind in CUSTOM:  # Deleted as a collection, they would keep their objects for the next test.
        api("DELETE", f"{path}/{_definition(kind)['metadata']['name']}")
    wait_for(lambda: not (api.items(path) or served()), "the custom resources to go", 60)
