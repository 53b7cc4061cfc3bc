"""Jobs of several pods, Kueue, quotas, taints and DRA, on a real API server and scheduler."""

import pytest
from django.utils import timezone

from benchmarks.live import wait_for
from fleet.backends.cluster_state import Cap, Phase
from fleet.backends.kubernetes.accounts import account, rule
from fleet.models import Cluster, Outage
from planner.clusters.sync import cluster_poll
from planner.models import Job, Run
from tests import kubernetes_objects, schedulers
from tests.fleet.backends.test_kubernetes import an_order, backend
from tests.kubernetes_objects import (
    GPU,
    PRODUCT,
    QUEUED,
    a_job,
    a_job_set,
    a_node,
    a_pod,
    a_pytorch_job,
    a_ray_job,
    a_resource_slice,
    an_object,
    ray_spec,
    template,
)
from tests.planner.clusters import test_real_schedulers

kubernetes_server, controllers = schedulers.kubernetes_server, kubernetes_objects.controllers
company = test_real_schedulers.company
DRA = "/apis/resource.k8s.io/v1"
FIRST_ACCOUNT = account("lister", "default", [rule(["", "batch"], ["nodes", "pods", "jobs"], ["list"])])


def jobs_in(view):
    return {job.key: (job.phase, job.gpus, sum(job.gpus_by_node.values())) for job in view.jobs}


def states_after_sync():
    cluster_poll(Cluster.objects.get(), timezone.now)
    return sorted(Job.objects.values_list("name", "state"))


def test_jobs_of_several_pods_wait_in_kueue_run_and_end_as_one(controllers, company):
    test_real_schedulers.observe(company, **controllers.cluster_fields())
    four, eight, asleep = template(4), template(8), {"suspend": True, "labels": QUEUED}
    torch, _ = controllers.enqueue(a_pytorch_job("torch", eight, 1, **asleep), eight, 2, priority=100)
    grid, _ = controllers.enqueue(a_job_set("grid", four, 2, 1, **asleep), four, 2)
    ray, _ = controllers.enqueue(a_ray_job("ray", eight, 2, **asleep), eight, 2)
    _, plain = controllers.enqueue(a_job("plain", four, 3, **asleep), four, 3)
    controllers.create(a_job("paused", four, suspend=True))
    launcher = {"Launcher": {"template": template(0)}, "Worker": {"replicas": 2, "template": four}}
    controllers.create(
        an_object("MPIJob", "mpi", {"mpiReplicaSpecs": launcher, "runPolicy": {"suspend": True}})
    )
    view = controllers.view()
    assert (view.warnings, jobs_in(view)) == (
        [],
        {
            "eyes/pytorchjob/torch": (Phase.PENDING, 16, 0),
            "eyes/jobset/grid": (Phase.PENDING, 8, 0),
            "eyes/rayjob/ray": (Phase.PENDING, 16, 0),
            "eyes/plain": (Phase.PENDING, 12, 0),
            "eyes/paused": (Phase.HELD, 4, 0),
            "eyes/mpijob/mpi": (Phase.HELD, 8, 0),
        },
    )
    request = next(job.request for job in view.jobs if job.name == "torch")
    assert (request.priority, request.parts, request.queue) == (100, (8, 8), "research")
    assert (request.resource, request.reason) == ("pytorchjob", "Pending: insufficient quota")
    assert states_after_sync() == [(name, "waiting") for name in ("grid", "plain", "ray", "torch")]

    # Kueue admits three, though the nodes have room for only one of Ray's two pods.
    controllers.change(plain, spec={"active": False})
    controllers.change(torch, spec={"runPolicy": {"suspend": False}})
    controllers.make_pods(torch, eight, 2)
    controllers.change(ray, spec={"suspend": False})
    cluster = controllers.create(an_object("RayCluster", "ray-x7k2p", ray_spec(eight, 2), owner=ray))
    controllers.change(grid, spec={"suspend": False})
    free = set(schedulers.NODES) - {pod["spec"]["nodeName"] for pod in controllers.server.kubelet.pods()}
    for index in range(2):
        controllers.create(a_job(f"grid-w-{index}", template(4, nodeName=min(free)), owner=grid))
    wait_for(lambda: len(controllers.server.kubelet.pods()) == 4, "the JobSet's pods", 60)
    controllers.make_pods(cluster, eight, 2, bound=1)
    view = controllers.view()
    running = {"eyes/pytorchjob/torch": (Phase.RUNNING, 16, 16), "eyes/jobset/grid": (Phase.RUNNING, 8, 8)}
    assert jobs_in(view).items() >= (running | {"eyes/rayjob/ray": (Phase.RUNNING, 16, 8)}).items()
    assert (len(view.jobs), jobs_in(view)["eyes/plain"][0]) == (6, Phase.HELD)
    states = [("grid", "running"), ("plain", "held"), ("ray", "running"), ("torch", "running")]
    assert states_after_sync() == states
    assert "as job eyes/plain (" in company.why(Job.objects.get(name="plain")).text
    assert sorted(Run.objects.filter(state="running").values_list("num_gpus", flat=True)) == [8, 8, 16]

    # An account from before these lists were read still gets one job for each.
    limited = controllers.view(controllers.account(FIRST_ACCOUNT))
    assert (
        jobs_in(limited).items() >= (running | {"eyes/raycluster/ray-x7k2p": (Phase.RUNNING, 16, 8)}).items()
    )
    (warning,) = limited.warnings
    assert "pytorchjobs.kubeflow.org" in warning and "workloads.kueue" in warning
    assert "tfjobs" not in warning and "resourceslices" not in warning

    # The operator removes the pods of a job that has succeeded.
    controllers.change(torch, status={"conditions": [{"type": "Succeeded", "status": "True"}]})
    controllers.change(cluster, spec=ray_spec(eight, 1))
    for name in ("ray-x7k2p-worker-0", "ray-x7k2p-worker-1", "torch-worker-0", "torch-worker-1"):
        controllers.server.api("DELETE", f"/api/v1/namespaces/eyes/pods/{name}?gracePeriodSeconds=0")
    controllers.change(ray, status={"jobDeploymentStatus": "Complete", "jobStatus": "FAILED"})
    assert states_after_sync() == [*states[:2], ("ray", "failed"), ("torch", "completed")]


@pytest.fixture
def played(kubernetes_server):
    """Without custom resources."""
    played = kubernetes_objects.Controllers(kubernetes_server)
    played.token = played.account(kubernetes_objects.OBSERVER)
    yield played
    api = kubernetes_server.api
    api("PATCH", "/api/v1/nodes/n1", {"spec": {"taints": None}})
    api("DELETE", "/api/v1/nodes?labelSelector=invented")
    for path in ("resourceslices", "deviceclasses", "namespaces/eyes/resourceclaimtemplates"):
        api("DELETE", f"{DRA}/{path}")


def test_a_tainted_node_is_an_outage_on_which_tolerating_jobs_run_and_a_quota_is_named(played, company):
    test_real_schedulers.observe(company, **played.cluster_fields())
    api, taint = played.server.api, {"key": "team", "value": "speech", "effect": "NoSchedule"}
    api("PATCH", "/api/v1/nodes/n1", {"spec": {"taints": [taint]}})
    played.create(a_job("all", template(8, tolerations=[taint]), 4))
    played.wait_for_pods("all", 4)
    played.create(a_pod("late", template(2)))
    played.wait_for_pods("late", 1, bound=0)
    quotas = "/api/v1/namespaces/eyes/resourcequotas"
    api("POST", quotas, {"metadata": {"name": "gpus"}, "spec": {"hard": {f"requests.{GPU}": "36"}}})
    wait_for(lambda: api.items(quotas)[0]["status"].get("used"), "the quota", 60)
    played.create(a_job("capped", template(4, tolerations=[{"operator": "Exists"}])))

    late, capped = (
        job.request for name in ("late", "capped") for job in played.view().jobs if job.name == name
    )
    assert (late.nodes, late.capped_by, late.resource) == ({"n2", "n3", "n4"}, None, "pod")
    assert "untolerated taint" in late.reason
    assert (capped.nodes, capped.capped_by, capped.resource) == (None, Cap.ACCOUNT, "job")
    assert states_after_sync() == [("all", "running"), ("capped", "waiting"), ("late", "waiting")]
    assert Run.objects.get(state="running").num_gpus == 32
    outages = Outage.objects.values_list("node__name", "kind", "note")
    assert list(outages) == [("n1", "maintenance", "tainted team=speech:NoSchedule")]


def test_the_pages_command_names_a_nodes_types_and_launches_keep_off_it(played):
    api = played.server.api
    labels = {"invented": "yes", PRODUCT: "L4", f"{GPU}.count": "2", f"{GPU}.replicas": "1"}
    api("POST", "/api/v1/nodes", a_node("mixed", {GPU: "3"}, labels))
    api("PATCH", "/api/v1/nodes/mixed", {"spec": {"taints": None}})
    (warning,) = played.view().warnings
    command = warning[warning.index("kubectl") :].replace("TYPE=COUNT,TYPE=COUNT", "L4=2,Tesla T4=1")
    played.server.run("bash", "-c", command)
    backend.launch(careful := an_order(1, selector=f"{PRODUCT}=L4", avoided_hosts=["mixed", "other"]))
    played.wait_for_pods(careful.key, 1, bound=0)
    backend.launch(careless := an_order(3, selector=f"{PRODUCT}=L4"))
    played.wait_for_pods(careless.key, 1)
    view = played.view()
    held = {job.name: dict(job.gpus_by_node) for job in view.jobs}
    assert (view.warnings, held) == (
        [],
        {careful.key: {}, careless.key: {"mixed/L4": 2, "mixed/Tesla T4": 1}},
    )


def test_launches_avoid_shared_nodes_and_claim_the_gpus_that_only_dra_offers(played):
    api, marked = played.server.api, {"invented": "yes"}
    l4 = marked | {"cloud.google.com/gke-accelerator": "nvidia-l4"}
    shared = l4 | {"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}
    for node in (a_node("shared", {GPU: "48"}, shared), a_node("dra", {}, marked)):
        api("POST", "/api/v1/nodes", node)
        api("PATCH", f"/api/v1/nodes/{node['metadata']['name']}", {"spec": {"taints": None}})
    api("POST", f"{DRA}/deviceclasses", {"metadata": {"name": "gpu.nvidia.com"}, "spec": {}})
    products = ["NVIDIA A10"] * 4 + ["NVIDIA L40S"] * 2
    devices = [{"type": "gpu", "productName": product} for product in products]
    api("POST", f"{DRA}/resourceslices", a_resource_slice("dra", devices))
    nodes = {node.name: node for node in played.view().nodes if node.name not in schedulers.NODES}
    assert {name: node.gpus for name, node in nodes.items()} == {"dra/NVIDIA A10": 4, "dra/NVIDIA L40S": 2}

    backend.launch(whole := an_order(1, selector="cloud.google.com/gke-accelerator=nvidia-l4"))
    played.wait_for_pods(whole.key, 1, bound=0)
    backend.launch(claiming := an_order(2, machines=2, selector=nodes["dra/NVIDIA A10"].selector))
    played.server.kubelet.bound(claiming.key, 2)
    held = {job.name: dict(job.gpus_by_node) for job in played.view().jobs}
    assert held == {whole.key: {}, claiming.key: {"dra/NVIDIA A10": 4}}
