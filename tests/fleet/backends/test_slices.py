"""Jobs for slices, against a real control plane whose nodes offer them."""

import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from benchmarks.live import wait_for
from fleet.backends.cluster_state import Phase
from fleet.backends.interface import BackendConfig, Order
from fleet.backends.kubernetes.manifest import launch_objects
from fleet.backends.kubernetes.parse import view_from
from fleet.backends.launch import PlannedLaunch
from fleet.backends.slurm.script import order_script, sbatch_script
from fleet.sharing.configuration import Group, files_for
from fleet.sharing.names import GROUP_LABEL, SliceRequest
from fleet.sharing.setups import Setup as Cutting
from fleet.sharing.slices import Mode
from tests import schedulers
from tests.fleet.backends.test_kubernetes import INSTALLATION_ID, an_order, backend, faults, seen, when

kubernetes_server = schedulers.kubernetes_server
DRA = "/apis/resource.k8s.io/v1"
MIG, MPS = SliceRequest(1, "1g.10gb"), SliceRequest(3, replicas=4, is_mps=True)
INSIDE, CLAIMED = SliceRequest(4, "1g.10gb", 2), SliceRequest(5, "3g.40gb", uses_dra=True)
# Each node's group and resources. n1 to n4 have whole GPUs.
NODES = {
    "mig-small": (1, {"nvidia.com/mig-1g.10gb": "1"}),
    "mig-large": (1, {"nvidia.com/mig-3g.40gb": "2"}),
    "other-group": (2, {"nvidia.com/mig-1g.10gb": "56", "nvidia.com/gpu.shared": "32"}),
    "mps": (3, {"nvidia.com/gpu.shared": "32"}),
    "inside": (4, {"nvidia.com/mig-1g.10gb.shared": "112"}),
    "dra-small": (5, {}),
    "dra-large": (5, {}),
}


def a_launch(part):
    start = datetime(2026, 3, 3, tzinfo=UTC)
    return PlannedLaunch(
        7, "small", "eyes", 1, 8, False, "gpu.product=H100", "", start, 60, "x", "true", part
    )


@pytest.fixture
def cluster(kubernetes_server):
    api = kubernetes_server.api
    api("POST", f"{DRA}/deviceclasses", {"metadata": {"name": "mig.nvidia.com"}, "spec": {}})
    for name, (group, slices) in NODES.items():
        has = {"cpu": "64", "memory": "512Gi", "pods": "110", **slices}
        status = {"conditions": [{"type": "Ready", "status": "True"}], "capacity": has, "allocatable": has}
        labels = {GROUP_LABEL: str(group), "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
        api("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status})
        taint = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
        api("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": [taint]}})
    for name, profile in {"dra-small": "1g.10gb", "dra-large": "3g.40gb", "other-group": "3g.40gb"}.items():
        spec = {
            "driver": "gpu.nvidia.com",
            "nodeName": name,
            "pool": {"name": name, "generation": 1, "resourceSliceCount": 1},
            "devices": [{"name": "mig-0", "attributes": {"profile": {"string": profile}}}],
        }
        api("POST", f"{DRA}/resourceslices", {"metadata": {"name": name}, "spec": spec})
    yield kubernetes_server
    for path in ("resourceslices", "deviceclasses", "namespaces/eyes/resourceclaimtemplates"):
        api("DELETE", f"{DRA}/{path}")
    api("DELETE", f"/api/v1/nodes?labelSelector={GROUP_LABEL}")


def launched(part, **fields):
    backend.launch(order := an_order(1, slice=part, **fields))
    return order


def node_of(cluster, job):
    return cluster.kubelet.bound(job)[0]["spec"]["nodeName"]


def test_slices_and_claims_are_scheduled_only_on_their_groups_nodes_that_have_one_free(cluster):
    orders = [launched(part, cpus=2) for part in (MIG, MPS, INSIDE, None)]
    *sliced, whole = (node_of(cluster, order.key) for order in orders)
    assert (sliced, whole in schedulers.NODES) == (["mig-small", "mps", "inside"], True)
    assert not when(launched(MIG), lambda worker: "Insufficient nvidia.com/mig-" in worker.reason).nodes
    assert not faults(BackendConfig(INSTALLATION_ID))

    # A claim gets its profile, and goes with its Job.
    order = launched(CLAIMED, memory_gb=8)
    backend.launch(order)
    assert node_of(cluster, order.key) == "dra-large"
    waiting = launched(CLAIMED)
    assert not when(waiting, lambda worker: "cannot allocate all claims" in worker.reason).nodes
    backend.release(seen(order), keep_disks=False)
    wait_for(lambda: cluster.kubelet.finish_deleted() or not seen(order), "the Job to go", 30)
    template = f"{DRA}/namespaces/eyes/resourceclaimtemplates/{order.key}"
    wait_for(lambda: not cluster.api("GET", template), "its template to go", 30)
    assert node_of(cluster, waiting.key) == "dra-large"


def test_manifests_by_hand_are_scheduled_and_observed_and_the_script_labels_nodes(cluster):
    parts = {"mig-small": MIG, "mps": MPS, "dra-small": replace(CLAIMED, profile="1g.10gb")}
    items = [
        each for name, part in parts.items() for each in launch_objects(replace(a_launch(part), name=name))
    ]
    cluster.run(
        "kubectl", "create", "-f", "-", typed=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    )
    assert [node_of(cluster, f"{name}-7") for name in parts] == list(parts)
    view = view_from(*map(cluster.api.items, ("/api/v1/nodes", "/apis/batch/v1/jobs", "/api/v1/pods")))
    assert ({node.name for node in view.sliced}, len(view.nodes)) == (set(NODES), 4)
    assert {job.name: (job.phase, job.claim, job.gpus_by_node) for job in view.jobs} == {
        f"{name}-7": (Phase.RUNNING, 7, {name: 1}) for name in parts
    }

    group = Group(9, Cutting(Mode.MIG, {"1g.10gb": 7}), {"mps": 8, "inside": 8}, uses_dra=True)
    cluster.run("sh", typed=next(file.text for file in files_for([group]) if file.name.endswith(".sh")))
    nodes = cluster.api.items(f"/api/v1/nodes?labelSelector={GROUP_LABEL}%3D9")
    assert [node["metadata"]["labels"]["nvidia.com/mig.config"] for node in nodes] == [group.config_name] * 2


@pytest.mark.parametrize(
    ("part", "gres"),
    [
        (MIG, "gpu:1g.10gb:1"),
        (MPS, "mps:25"),
        (INSIDE, "shard:1g.10gb:1"),
        (SliceRequest(6, "", 4), "shard:1"),
    ],
)
def test_slurm_is_asked_for_the_slice_on_the_groups_nodes(part, gres):
    order = Order.from_json(json.loads(json.dumps(an_order(1, slice=part).to_json())))
    for script in (sbatch_script(a_launch(part)), order_script(order, BackendConfig(INSTALLATION_ID))):
        assert f"--gres={gres}\n#SBATCH --constraint=gpuplan_shared_{part.group_id}\n" in script
