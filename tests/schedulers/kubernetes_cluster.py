"""A real Kubernetes control plane, without kubelets."""

import base64
import json
import secrets
import ssl
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPSConnection
from pathlib import Path

from benchmarks.live import wait_for
from fleet.backends.kubernetes.accounts import DISPATCHER, HOME, dispatcher_account
from tests.schedulers.programs import GPUS, NODES, free_ports, tools

NAMESPACES = ("default", "eyes")  # in which the dispatcher's account may start jobs


@contextmanager
def kubernetes(folder):
    """`address`, `authority`, `api`, `kubelet` and the dispatcher's `kubeconfig` are set on the answer."""
    programs = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl", "openssl")
    with tools(folder, programs, KUBECONFIG=str(folder / "kubeconfig")) as test:
        etcd, peer, port = free_ports(3)
        store, token = f"http://127.0.0.1:{etcd}", secrets.token_hex(16)
        test.address, test.authority = f"https://127.0.0.1:{port}", folder / "certs" / "apiserver.crt"
        test.run("openssl", "genrsa", "-out", "sa.key", "2048")
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        test.start(
            *f"""etcd --data-dir etcd --listen-client-urls {store} --advertise-client-urls {store}
            --listen-peer-urls http://127.0.0.1:{peer} --unsafe-no-fsync""".split()
        )
        test.start(
            *f"""kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={port} --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens.csv
            --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24 --service-account-key-file=sa.key
            --service-account-issuer=https://localhost --service-account-signing-key-file=sa.key""".split()
        )
        for setting in (
            ("set-cluster", "t", f"--server={test.address}", f"--certificate-authority={test.authority}"),
            ("set-credentials", "t", f"--token={token}"),
            ("set-context", "t", "--cluster=t", "--user=t"),
            ("use-context", "t"),
        ):
            test.run("kubectl", "config", *setting)
        wait_for(
            lambda: test.run("kubectl", "get", "--raw", "/readyz", check=False) == "ok",
            "Kubernetes",
            120,
            every=0.5,
        )
        quiet = ("--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false")
        test.start("kube-scheduler", *quiet)
        test.start(
            "kube-controller-manager",
            *quiet,
            "--controllers=job,serviceaccount,serviceaccount-token,garbagecollector,resourcequota,"
            "resourceclaim-controller",
            "--service-account-private-key-file=sa.key",
        )
        has = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": str(GPUS)}
        has["ephemeral-storage"] = "1T"
        status = {"conditions": [{"type": "Ready", "status": "True"}], "capacity": has, "allocatable": has}
        labels = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
        nodes = [
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": labels},
                "status": status,
            }
            for name in NODES
        ]
        test.run(
            "kubectl",
            "create",
            "-f",
            "-",
            typed=json.dumps({"apiVersion": "v1", "kind": "List", "items": nodes}),
        )
        test.run("kubectl", "taint", "node", "--all", "node.kubernetes.io/not-ready-")
        test.api = Api(port, token, test.authority)
        test.kubelet = Kubelet(test.api)
        test.api("POST", "/api/v1/namespaces", {"metadata": {"name": "eyes"}})
        test.kubeconfig = _dispatcher_kubeconfig(test)
        wait_for(
            lambda: all(test.api.items(f"/api/v1/namespaces/{name}/serviceaccounts") for name in NAMESPACES),
            "the default accounts",
            60,
        )
        yield test


def _dispatcher_kubeconfig(test):
    account = {"apiVersion": "v1", "kind": "List", "items": dispatcher_account(NAMESPACES)}
    test.run("kubectl", "create", "-f", "-", typed=json.dumps(account))
    secret = f"/api/v1/namespaces/{HOME}/secrets/{DISPATCHER}"
    token = wait_for(lambda: test.api("GET", secret).get("data", {}).get("token"), "a token", 60)
    cluster = {"server": test.address, "certificate-authority": str(test.authority)}
    settings = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": base64.b64decode(token).decode()}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    (path := test.folder / "dispatcher.json").write_text(json.dumps(settings))
    return path


@dataclass
class Api:
    """As the admin, and far quicker than kubectl. What is not found is None."""

    port: int
    token: str
    authority: Path

    def __call__(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        trust = ssl.create_default_context(cafile=self.authority)
        with closing(HTTPSConnection("127.0.0.1", self.port, timeout=60, context=trust)) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            answer = connection.getresponse()
            content = answer.read()
        assert answer.status < 300 or answer.status == 404, content
        return json.loads(content) if answer.status < 300 else None

    def items(self, path):
        return self("GET", path)["items"]


@dataclass
class Kubelet:
    """There is none, so a test plays it. A `job` is a Job's name, and by default any."""

    api: Api

    def pods(self, job=""):
        pods = self.api.items("/api/v1/pods" + f"?labelSelector=job-name%3D{job}" * bool(job))
        return sorted(pods, key=lambda pod: pod["metadata"]["name"])

    def bound(self, job, number=1):
        """Waits until so many of its pods have a node, and returns them by rank."""

        def enough():
            pods = [pod for pod in self.pods(job) if pod["spec"].get("nodeName")]
            return pods if len(pods) >= number else None

        return wait_for(enough, f"{number} bound pods of {job}", 60)

    def set_phase(self, pod, phase, *, exit_code=None, waiting=""):
        """`waiting` is the reason why its container does not start."""
        status = {"phase": phase}
        if waiting or exit_code is not None:
            state = {"waiting": {"reason": waiting}} if waiting else {"terminated": {"exitCode": exit_code}}
            container = {"name": "main", "image": "x", "imageID": "", "ready": False, "restartCount": 0}
            status["containerStatuses"] = [container | {"state": state}]
        self.api("PATCH", f"{_path(pod)}/status", {"status": status})

    def start_bound(self, job=""):
        for pod in self.pods(job):
            if pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
                self.set_phase(pod, "Running")

    def evict(self, pod):
        """As `kubectl drain` does. The pod holds its GPUs until `finish_deleted`."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
        self.api("POST", f"{_path(pod)}/eviction", eviction | {"metadata": {"name": pod["metadata"]["name"]}})

    def finish_deleted(self, job=""):
        for pod in self.pods(job):
            if pod["metadata"].get("deletionTimestamp"):
                if pod["status"]["phase"] not in ("Succeeded", "Failed"):
                    self.set_phase(pod, "Failed")
                self.api("DELETE", f"{_path(pod)}?gracePeriodSeconds=0")


def _path(pod):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])


def clear_kubernetes(test):
    def is_empty():
        for name in NAMESPACES:
            test.api("DELETE", f"/apis/batch/v1/namespaces/{name}/jobs?propagationPolicy=Background")
            test.api("DELETE", f"/api/v1/namespaces/{name}/pods?gracePeriodSeconds=0")
            test.api("DELETE", f"/api/v1/namespaces/{name}/resourcequotas")
        return not (test.api.items("/apis/batch/v1/jobs") or test.kubelet.pods())

    wait_for(is_empty, "all Jobs and pods to go", 60)
    for name in NODES:
        test.api("PATCH", f"/api/v1/nodes/{name}", {"spec": {"unschedulable": None}})
