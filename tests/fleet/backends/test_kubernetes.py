"""The Kubernetes back end, against a real control plane and with the dispatcher's own account."""

import json
import secrets
import socket
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from benchmarks.live import wait_for
from fleet.backends.errors import NeedsAdmin, NoCapacity, Rejected, Unreachable
from fleet.backends.interface import BackendConfig, Order, Product, Worker, WorkerState
from fleet.backends.kubernetes.backend import KubernetesBackend
from fleet.backends.runner.embedding import runner_variables
from tests import schedulers

kubernetes_server = schedulers.kubernetes_server
INSTALLATION_ID, H100 = "abcd1234", "NVIDIA-H100-80GB-HBM3"
JOBS, SPACE = "/apis/batch/v1/namespaces/eyes/jobs", "/api/v1/namespaces/eyes"
backend = KubernetesBackend(BackendConfig(INSTALLATION_ID))


def an_order(gpus=8, installation_id=INSTALLATION_ID, **fields):
    order = Order(
        key=f"gp-{installation_id}-7-{secrets.token_hex(3)}",
        job_id=7,
        name="it's $(HOME)\n---",
        team="vision",
        product=Product("H100", gpus, "own"),
        machines=1,
        command="echo $(HOME)",
        issued=1000,
        state="/shared/state",
        output="/shared/output",
        owner="eyes",
        selector=f"nvidia.com/gpu.product={H100}",
        image="trainer:1",
    )
    return replace(order, **fields)


def seen(order):
    return next((worker for worker in backend.workers() if worker.key == order.key), None)


def when(order, probe):
    return wait_for(lambda: (worker := seen(order)) and probe(worker) and worker, "the worker to change", 30)


def running(server, **fields):
    backend.launch(order := an_order(**fields))
    pods = server.kubelet.bound(order.key, order.machines)
    server.kubelet.start_bound()
    return order, pods


def faults(setup):
    return " ".join(each.text for each in KubernetesBackend(setup).diagnose() if not each.is_fine)


@pytest.fixture
def point_at(tmp_path, monkeypatch):
    def point_at(server, token="hush", **cluster):
        settings = {
            "clusters": [{"name": "x", "cluster": {"server": server, **cluster}}],
            "users": [{"name": "x", "user": {"token": token}}],
            "contexts": [{"name": "x", "context": {"cluster": "x", "user": "x"}}],
            "current-context": "x",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(settings))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return point_at


def test_request_holds_the_order_and_needs_no_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    setup = BackendConfig(
        INSTALLATION_ID, queue="research", node_labels={"zone": "a"}, folder="/shared", volume="data"
    )
    order = an_order(
        4, is_amd=True, cpus=6, memory_gb=40, secrets={"HF": "hub"}, kill_at=4600, token="$(HF)", machines=2
    )
    order = replace(order, folders=["/shared/vision", "s3://elsewhere"])
    job, service = KubernetesBackend(setup).request(order)["items"]
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["resources"] == {
        "limits": {"amd.com/gpu": "4", "cpu": "6", "memory": "40Gi"},
        "requests": {"cpu": "6", "memory": "40Gi"},
    }
    assert container["env"] == [
        {"name": "GPUPLAN_RUN", "value": runner_variables(order)["GPUPLAN_RUN"]},
        {"name": "GPUPLAN_TOKEN", "value": "$$(HF)"},
        {"name": "HF", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "value"}}},
    ]
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/dev/shm", "/shared/vision"]
    assert pod["nodeSelector"] == {"zone": "a", "nvidia.com/gpu.product": H100}
    assert (pod["automountServiceAccountToken"], pod["subdomain"]) == (False, service["metadata"]["name"])
    assert (job["spec"]["activeDeadlineSeconds"], job["spec"]["backoffLimit"]) == (3600, 0)
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    assert "suspend" not in job["spec"]
    assert list(yaml.safe_load_all(KubernetesBackend(setup).by_hand(order)[1])) == [job, service]
    with pytest.raises(NeedsAdmin, match="Install"):
        backend.workers()


def test_gang_runs_and_leaves_nothing_behind(kubernetes_server):
    kubelet, order = kubernetes_server.kubelet, an_order(machines=2, cpus=4, memory_gb=8, kill_at=9000)
    full = KubernetesBackend(BackendConfig(INSTALLATION_ID, profile="lab"))
    (first,), (again,) = full.launch(order), full.launch(order)
    assert (first.id, first.state, again.id) == (f"eyes/{order.key}", WorkerState.PENDING, first.id)
    pods = kubelet.bound(order.key, 2)
    assert seen(order).state == WorkerState.STARTING
    kubelet.start_bound()
    kubelet.set_phase(pods[0], "Succeeded")
    (worker,) = backend.workers()
    assert (worker.state, worker.machines, len(worker.nodes)) == (WorkerState.RUNNING, 2, 2)
    assert (worker.product.name, worker.product.gpus) == (H100, 8)
    kubelet.set_phase(pods[1], "Succeeded")
    assert (seen(order).state, seen(order).was_reclaimed) == (WorkerState.EXITED, False)
    assert kubernetes_server.api.items(f"{SPACE}/services")
    for _ in range(2):
        backend.release(worker, keep_disks=False)
    wait_for(lambda: not backend.workers(), "the Job to go", 30)
    wait_for(lambda: not kubernetes_server.api.items(f"{SPACE}/services"), "the Service to go", 60)


def test_job_that_appears_during_the_launch_is_adopted(kubernetes_server, monkeypatch):
    order = an_order()

    def overtake(*_):
        kubernetes_server.api("POST", JOBS, backend.request(order)["items"][0])

    monkeypatch.setattr("fleet.backends.kubernetes.backend._check_quota", overtake)
    assert [worker.key for worker in backend.launch(order)] == [order.key]


def test_released_job_is_stopping_while_its_pods_hold_gpus(kubernetes_server):
    order, _ = running(kubernetes_server)
    backend.release(seen(order), keep_disks=False)
    assert [worker.state for worker in backend.launch(order)] == [WorkerState.STOPPING]
    assert not kubernetes_server.api.items(JOBS)
    assert (seen(order).state, seen(order).was_reclaimed) == (WorkerState.STOPPING, False)
    kubernetes_server.kubelet.finish_deleted()
    wait_for(lambda: not seen(order), "the pods to go", 30)


def test_pods_that_were_left_without_their_job_are_released(kubernetes_server):
    order, _ = running(kubernetes_server)
    kubernetes_server.api("DELETE", f"{JOBS}/{order.key}?propagationPolicy=Orphan")
    wait_for(lambda: not kubernetes_server.api.items(JOBS), "the Job to go", 60)
    backend.release(seen(order), keep_disks=False)
    kubernetes_server.kubelet.finish_deleted()
    wait_for(lambda: not seen(order), "the pods to go", 30)


def test_gang_that_fits_only_in_part_says_so(kubernetes_server, monkeypatch):
    monkeypatch.setattr("fleet.backends.kubernetes.client.PAGE", 2)
    backend.launch(order := an_order(machines=5))
    worker = when(order, lambda worker: len(worker.nodes) == 4 and worker.reason)
    assert (worker.state, worker.is_partial, worker.is_rejected) == (WorkerState.PENDING, True, False)
    assert "Insufficient nvidia.com/gpu" in worker.reason


def test_evicted_pod_is_a_reclaim_also_after_it_has_vanished(kubernetes_server):
    order, pods = running(kubernetes_server, machines=2)
    kubernetes_server.kubelet.evict(pods[1])
    worker = seen(order)
    assert (worker.state, worker.was_reclaimed, "Eviction" in worker.reason) == (
        WorkerState.STOPPING,
        True,
        True,
    )
    wait_for(
        lambda: kubernetes_server.kubelet.finish_deleted() or not kubernetes_server.kubelet.pods(), "", 30
    )
    assert (seen(order).state, seen(order).was_reclaimed) == (WorkerState.EXITED, True)


def test_failed_program_is_no_reclaim_though_its_gang_is_deleted(kubernetes_server):
    (order, pods), kubelet = running(kubernetes_server, machines=2), kubernetes_server.kubelet
    kubelet.set_phase(pods[1], "Failed", exit_code=1)
    assert (seen(order).state, seen(order).was_reclaimed) == (WorkerState.STOPPING, False)
    wait_for(lambda: kubelet.finish_deleted() or len(kubelet.pods()) == 1, "the other pod to go", 30)
    worker = seen(order)
    assert (worker.state, worker.was_reclaimed, "exit code 1" in worker.reason) == (
        WorkerState.EXITED,
        False,
        True,
    )


def test_time_limit_is_no_reclaim(kubernetes_server):
    backend.launch(order := an_order(9, kill_at=1001))
    assert not when(order, lambda worker: "DeadlineExceeded" in worker.reason).was_reclaimed


def test_admission_that_is_taken_back_is_a_reclaim(kubernetes_server):
    order, _ = running(kubernetes_server)
    kubernetes_server.api("PATCH", f"{JOBS}/{order.key}", {"spec": {"suspend": True}})
    assert (seen(order).state, seen(order).was_reclaimed) == (WorkerState.STOPPING, True)


def test_only_a_container_that_can_never_start_is_rejected(kubernetes_server):
    backend.launch(order := an_order())
    (pod,) = kubernetes_server.kubelet.bound(order.key)
    verdicts = {"ImagePullBackOff": False, "InvalidImageName": True, "CreateContainerConfigError": True}
    for reason, is_rejected in verdicts.items():
        kubernetes_server.kubelet.set_phase(pod, "Pending", waiting=reason)
        assert (seen(order).reason, seen(order).is_rejected) == (reason, is_rejected)


def test_pod_that_a_policy_forbids_is_rejected(kubernetes_server):
    policy = "pod-security.kubernetes.io/enforce"
    kubernetes_server.api("PATCH", SPACE, {"metadata": {"labels": {policy: "restricted"}}})
    try:
        backend.launch(order := an_order())
        assert "violates PodSecurity" in when(order, lambda worker: worker.is_rejected).reason
    finally:
        kubernetes_server.api("PATCH", SPACE, {"metadata": {"labels": {policy: None}}})


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"image": ""}, Rejected),
        ({"selector": "not a label=x"}, Rejected),
        ({"owner": "nowhere"}, NeedsAdmin),
        ({"owner": "kube-system"}, NeedsAdmin),
        ({"owner": "../eyes"}, NeedsAdmin),
    ],
)
def test_refusal_says_who_can_help(kubernetes_server, fields, error):
    with pytest.raises(error):
        backend.launch(an_order(**fields))
    assert not backend.workers()


@pytest.mark.parametrize("hard", [{"requests.nvidia.com/gpu": "12"}, {"count/jobs.batch": "1"}])
def test_full_quota_is_no_capacity_but_does_not_hide_its_job(kubernetes_server, hard):
    api, quotas = kubernetes_server.api, f"{SPACE}/resourcequotas"
    api("POST", quotas, {"metadata": {"name": "few"}, "spec": {"hard": hard}})
    wait_for(lambda: api.items(quotas)[0]["status"].get("used"), "the quota to be counted", 60)
    order, _ = running(kubernetes_server)
    assert backend.launch(order)
    with pytest.raises(NoCapacity, match="few"):
        backend.launch(an_order())


def test_only_what_carries_the_mark_is_released(kubernetes_server):
    (other,) = KubernetesBackend(BackendConfig("zzzz9999")).launch(an_order(installation_id="zzzz9999"))
    for worker in (other, replace(other, key=an_order().key), Worker(other.id, "", WorkerState.RUNNING)):
        with pytest.raises(Rejected, match="installation"):
            backend.release(worker, keep_disks=False)
    assert [worker.key for worker in backend.workers()] == [other.key]
    assert kubernetes_server.api.items(JOBS)


def test_diagnosis_names_what_is_missing(kubernetes_server, monkeypatch):
    texts = [finding.text for finding in backend.diagnose() if finding.is_fine]
    assert {"32 GPUs on nodes that take jobs.", "The account may start and end jobs in eyes."} < set(texts)
    assert not any("kube-system" in text for text in texts)
    assert not faults(BackendConfig(INSTALLATION_ID))
    assert "Kueue is missing" in faults(BackendConfig(INSTALLATION_ID, queue="research"))
    assert "node labels" in faults(BackendConfig(INSTALLATION_ID, node_labels={"zone": "moon"}))
    api, offer = kubernetes_server.api, {"allocatable": {"amd.com/gpu": "8"}}
    try:
        api("POST", "/api/v1/nodes", {"metadata": {"name": "bare"}, "status": offer})
        api(
            "POST",
            "/api/v1/nodes",
            {"metadata": {"name": "idle", "labels": {"nvidia.com/gpu.product": H100}}},
        )
        assert "device plugin is missing or failing on idle" in (
            found := faults(BackendConfig(INSTALLATION_ID))
        )
        assert "of bare, so a job cannot ask for its type: the GPU Operator" in found
    finally:
        for name in ("bare", "idle"):
            api("DELETE", f"/api/v1/nodes/{name}")
    monkeypatch.setattr("fleet.backends.kubernetes.cards.GPU_RESOURCES", ())
    assert "the device plugin is missing" in faults(BackendConfig(INSTALLATION_ID))


def test_bad_credentials_are_never_quoted(kubernetes_server, point_at, tmp_path):
    trust = {"certificate-authority": str(kubernetes_server.authority)}
    point_at(kubernetes_server.address, **trust)
    with pytest.raises(NeedsAdmin, match="credentials are wrong"):
        backend.workers()
    told = [faults(BackendConfig(INSTALLATION_ID)), faults(BackendConfig(INSTALLATION_ID, profile="other"))]
    point_at(kubernetes_server.address, "hush\nhush", **trust)
    told.append(faults(BackendConfig(INSTALLATION_ID)))
    (tmp_path / "kubeconfig").write_text("users: [token: hush: {")
    told.append(faults(BackendConfig(INSTALLATION_ID)))
    assert all(text and "hush" not in text for text in told)


@pytest.mark.parametrize("status", [200, 429, 500, 503])
def test_passing_fault_is_unreachable_and_is_not_repeated(point_at, status):
    asked = []

    class Faulty(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(status)
            self.send_header("Retry-After", "1")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Faulty) as server:
        point_at(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(Unreachable):
                backend.launch(an_order())
        finally:
            server.shutdown()
    assert len(asked) == 1


def test_silent_server_is_unreachable(point_at, monkeypatch):
    monkeypatch.setattr("fleet.backends.kubernetes.connection.ALL_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(Unreachable):
            backend.workers()


def test_job_that_would_mount_no_folder_is_not_created(kubernetes_server):
    with pytest.raises(NeedsAdmin, match="None of the job's folders"):
        KubernetesBackend(BackendConfig(INSTALLATION_ID, folder="/shared", volume="data")).launch(an_order())
    assert kubernetes_server.api.items("/apis/batch/v1/jobs") == []
