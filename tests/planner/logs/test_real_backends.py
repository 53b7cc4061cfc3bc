"""Logs from a submitted job to the API, through each real back end."""

import base64
import gzip
import json
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from django.utils import timezone
from moto.server import ThreadedMotoServer

from benchmarks.live import wait_for
from fleet.backends.ec2.backend import Ec2Backend
from fleet.backends.runner.embedding import runner_command, runner_variables
from fleet.services.backends import connect
from planner.dispatch.reconciler import reconcile
from tests import schedulers
from tests.company import fresh
from tests.fleet.backends.fake_runpod import H100, FakeRunPod
from tests.planner.dispatch import test_real_backends as real
from tests.planner.dispatch.launching import give, rent, submit
from tests.planner.logs.server import Follower, Server

company, kubernetes = real.company, real.kubernetes
slurm_server, kubernetes_server = schedulers.slurm_server, schedulers.kubernetes_server
NO_ROUTE = "http://127.0.0.1:9"
FAILING = "echo one; echo two; exit 3"


@pytest.fixture
def server(settings):
    with Server() as server:
        settings.BASE_URL = server.url
        yield server


def follow(follower, server, is_done=lambda follower: follower.last["is_complete"]):
    def step():
        server.answer_waiting()
        reconcile(timezone.now)
        follower.read()
        return is_done(follower)

    wait_for(step, "the log", 90, every=0.2)
    return follower.text


def on_slurm(company, slurm_server):
    company.pool.delete()
    pool = company.add_pool(company.north, "H100", len(schedulers.NODES) * schedulers.GPUS)
    give(company, pool, slurm_server.root, "slurm", slurm_server.users["language"].pw_name)
    return pool


def test_on_slurm_a_gang_is_followed_live_and_to_its_end(company, slurm_server, server):
    on_slurm(company, slurm_server).racks.update(gpus_per_node=schedulers.GPUS)
    go = slurm_server.root / "go"
    command = (
        f"echo hello from $GPUPLAN_RANK; until [ -e {go} ]; do sleep 0.1; done; "
        'echo bye >&2; echo 1 > "$GPUPLAN_OUTPUT/$GPUPLAN_RANK"'
    )
    job = submit(company, gpus=2 * schedulers.GPUS, image="", command=command)
    launch, follower = real.start(company, job), Follower(company, job)
    follow(follower, server, lambda follower: follower.text.count("hello") == 2)
    assert (follower.last["is_complete"], follower.last["exit_code"]) == (False, None)
    go.touch()
    lines = follow(follower, server).splitlines()
    assert sorted(lines) == ["[0] bye", "[0] hello from 0", "[1] bye", "[1] hello from 1"]
    assert (fresh(job).state, follower.last["exit_code"], follower.last["note"]) == ("completed", 0, "")
    assert "1: hello from 1" in next(slurm_server.root.rglob(f"{launch.key}.log")).read_text()


def test_on_slurm_the_log_arrives_without_a_route_to_gpuplan(company, slurm_server, server, settings):
    settings.BASE_URL = NO_ROUTE
    on_slurm(company, slurm_server)
    job = submit(company, gpus=1, image="", command="echo one; echo two >&2; exit 3", retry_limit=0)
    real.start(company, job)
    assert follow(follower := Follower(company, job), server) == "one\ntwo\n"
    assert follower.last["exit_code"] == 3


def test_on_slurm_a_failure_before_the_runner_is_read_from_the_batch_log(company, slurm_server, server):
    on_slurm(company, slurm_server)
    job = submit(company, gpus=1, image="", environment={"HF_TOKEN": "secret:absent"})
    real.until(real.start(company, job), closed_at__isnull=False)
    text = Follower(company, job).read()["text"]
    assert "the end of the log on slurm" in text and text.endswith("/.gpuplan/secrets/language/absent\n")


def run_container(words, variables, server):
    """As the machine would. Returns what the container has printed."""
    variables = variables | {
        "PATH": "/usr/bin:/bin",
        "no_proxy": "127.0.0.1",
        "GPUPLAN_INTERVAL_SECONDS": "0.1",
    }
    with subprocess.Popen([sys.executable, *words[1:]], env=variables, stdout=subprocess.PIPE) as process:
        wait_for(lambda: server.answer_waiting() or process.poll() is not None, "the runner", 60)
        return process.stdout.read()


@contextmanager
def kubelet_with_log(kubernetes, node, text):
    """Serves the API server's requests for the logs of the node's pods."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path.startswith("/containerLogs/eyes/") else 404)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(kubernetes.authority, kubernetes.authority.with_suffix(".key"))
    path = f"/api/v1/nodes/{node}/status"
    with HTTPServer(("127.0.0.1", 0), Handler) as kubelet:
        kubelet.socket = tls.wrap_socket(kubelet.socket, server_side=True)
        threading.Thread(target=kubelet.serve_forever, args=(0.01,), daemon=True).start()
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.server_port}},
        }
        kubernetes.api("PATCH", path, {"status": status})
        try:
            yield
        finally:
            kubernetes.api("PATCH", path, {"status": dict.fromkeys(status)})
            kubelet.shutdown()


def close_lost(company, launch):
    real.until(launch, state="releasing")
    company.clock.shift(timedelta(minutes=2))
    return real.until(launch, closed_at__isnull=False)


def start_pod(company, kubernetes, folder, **fields):
    give(company, company.pool, folder, "kubernetes", volume="shared")
    launch = real.start(company, submit(company, retry_limit=0, **fields))
    (pod,) = kubernetes.kubelet.bound(launch.key)
    kubernetes.kubelet.start_bound()
    return real.until(launch, state="running"), pod


def test_on_kubernetes_the_log_outlives_the_job(company, kubernetes, server, tmp_path):
    launch, pod = start_pod(company, kubernetes, tmp_path, command=FAILING)
    (container,) = pod["spec"]["containers"]
    variables = {each["name"]: each.get("value", "") for each in container["env"]}
    assert run_container(container["command"], variables, server) == b"one\ntwo\n"
    kubernetes.kubelet.set_phase(pod, "Failed", exit_code=1)
    assert follow(follower := Follower(company, launch.job), server) == "one\ntwo\n"
    assert (follower.last["exit_code"], kubernetes.api.items("/apis/batch/v1/jobs")) == (3, [])


def test_on_kubernetes_the_pods_log_is_read_before_the_job_is_deleted(company, kubernetes, tmp_path):
    launch, pod = start_pod(company, kubernetes, tmp_path)
    with kubelet_with_log(kubernetes, pod["spec"]["nodeName"], b"No module named zlib\n"):
        kubernetes.kubelet.set_phase(pod, "Failed", exit_code=1)
        close_lost(company, launch)
    assert Follower(company, launch.job).read()["text"].endswith("kubernetes:\nNo module named zlib\n")


def test_on_kubernetes_a_log_that_cannot_be_read_is_explained(company, kubernetes, tmp_path):
    launch, pod = start_pod(company, kubernetes, tmp_path)
    kubernetes.kubelet.set_phase(pod, "Failed", exit_code=1)
    close_lost(company, launch)
    answer = Follower(company, launch.job).read()
    assert not answer["text"]
    assert answer["note"].startswith("The program did not start. The log on kubernetes cannot be read.")


@pytest.fixture
def runpod(shared):
    with FakeRunPod(shared / "samples" / "runpod-openapi.json") as runpod:
        runpod.volumes["volume"], runpod.first_status = "EU-RO-1", "RUNNING"
        yield runpod


@pytest.mark.parametrize("instance_gpus", [1, 8])
def test_at_runpod_eight_gpus_are_one_pod_whose_log_arrives(company, runpod, server, tmp_path, instance_gpus):
    give(company, rent(company, H100, "EU-RO-1", instance_gpus), tmp_path, "runpod", volume="volume")
    launch = real.start(company, submit(company, gpus=8, command=FAILING, retry_limit=0))
    (request,) = runpod.created
    assert request["gpu"]["count"] == 8
    run_container(["python3", *json.loads(request["args"])["cmd"]], request["env"], server)
    assert follow(Follower(company, launch.job), server) == "one\ntwo\n" and not runpod.pods


def test_at_runpod_the_pods_log_says_why_no_runner_began(company, runpod, tmp_path):
    give(company, rent(company, H100, "EU-RO-1", 1), tmp_path, "runpod", volume="volume")
    launch = real.until(real.start(company, submit(company, gpus=2)), state="running")
    (pod,) = runpod.pods
    runpod.logs[pod] = ["start container", "exec: python3: not found"]
    runpod.set_status(pod, "EXITED")
    close_lost(company, launch)
    assert (
        Follower(company, launch.job).read()["text"].endswith("start container\nexec: python3: not found\n")
    )


@pytest.fixture
def ec2(company, tmp_path, monkeypatch):
    (moto := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{moto.get_host_and_port()[1]}")
    monkeypatch.setattr(Ec2Backend, "price", lambda *_: Decimal(24))  # moto has no price list.
    pool = rent(company, "p5.48xlarge", "eu-west-3", 8)
    aws = connect(give(company, pool, tmp_path, "ec2", launch_template="logs"), "").aws
    ec2, iam = aws.client("ec2", "eu-west-3"), aws.client("iam", "eu-west-3")
    iam.create_instance_profile(InstanceProfileName="eyes")
    ec2.create_launch_template(LaunchTemplateName="logs", LaunchTemplateData={"ImageId": "ami-12345678"})
    yield ec2
    ec2.delete_launch_template(LaunchTemplateName="logs")
    iam.delete_instance_profile(InstanceProfileName="eyes")
    moto.stop()


def test_at_ec2_eight_gpus_are_one_instance_whose_log_arrives(company, ec2, server):
    long_command = "# a line of a long script\n" * 400 + FAILING
    launch = real.start(company, submit(company, gpus=8, command=long_command, retry_limit=0))
    (worker,) = real.until(launch, state="running").tracked_workers
    data = ec2.describe_instance_attribute(InstanceId=worker.id, Attribute="userData")["UserData"]["Value"]
    assert launch.token.encode() in gzip.decompress(base64.b64decode(data))
    run_container(runner_command(), runner_variables(replace(launch.order, token=launch.token)), server)
    assert follow(Follower(company, launch.job), server) == "one\ntwo\n"


def test_at_ec2_the_console_of_an_instance_without_a_runner_is_kept(company, ec2):
    launch = real.until(real.start(company, submit(company, gpus=8)), state="running")
    (worker,) = launch.tracked_workers
    console = ec2.get_console_output(InstanceId=worker.id)["Output"]
    ec2.terminate_instances(InstanceIds=[worker.id])
    close_lost(company, launch)
    assert console.splitlines()[0] in Follower(company, launch.job).read()["text"]
