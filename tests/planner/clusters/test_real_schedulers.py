"""Observing a real Slurm and a real Kubernetes API server."""

import base64
import json
import re
import sys
import threading
from dataclasses import dataclass
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import time_machine
from django.test import Client
from django.utils import timezone

from benchmarks.live import wait_for
from core.services import audit
from core.slots import DAY, HOUR
from fleet.backends.errors import BackendError
from fleet.backends.slurm.parse import view_from
from fleet.backends.slurm.values import seconds_in
from fleet.models import Account, Cluster, Outage, Site
from fleet.services.clusters import cluster_save, report_token_create
from planner.advice.refresh import advise
from planner.clusters.sync import cluster_poll
from planner.models import Advice, Job, QueueState, Run, SchedulerJob
from tests import schedulers
from tests.company import Company, fresh
from tests.planner.dispatch.launching import give
from tests.planner.dispatch.test_real_backends import one_second_of_workers

OURS, OUTSIDE = (4, 2, 2, 1, 1, 1, 1), {"big": (2, 4), "one": (1, 3), "two": (1, 2)}  # nodes, GPUs on each
# The collector as release 0.2.0 handed it out, which stays installed on login nodes.
RELEASED_SCRIPT = Path(__file__).with_name("collector-0.2.0.txt")
MANUAL = Path(__file__).parents[3] / "docs" / "slurm.md"
slurm_server, kubernetes_server = schedulers.slurm_server, schedulers.kubernetes_server


@pytest.fixture
def company(db):
    """With a clock that runs, since the schedulers' does. Its own GPUs are all at the site Lab."""
    with time_machine.travel(timezone.now(), tick=True) as traveller:
        company = Company(traveller)
        company.pool.delete()
        company.lab = audit.save(Site(name="Lab"), by=None)
        for team in (company.language, company.vision):
            team.home_site, team.may_rent = company.lab, False
            team.save()
        yield company


def observe(company, **fields):
    cluster = cluster_save(
        Cluster(name="Lab", site=company.lab, default_team=company.language, **fields), by=None
    )
    Account.objects.create(cluster=cluster, name="eyes", team=company.vision)
    return cluster


def play(company, scheduler):
    """Seven jobs go through gpuplan and three do not. Then a busy node is drained, and jobs end."""
    scheduler.sync()
    ours = [
        company.submit("training", gpus, 2, name=f"it's #{index}", image="x", command=["sleep", "600"])
        for index, gpus in enumerate(OURS)
    ]
    company.plan()
    for job in ours[:4]:
        scheduler.submit_ours(
            company.browser(company.lead).get(f"/jobs/{job.pk}/launch/{scheduler.kind}/").text
        )
    scheduler.submit_outside("big", *OUTSIDE["big"])
    assert_plan_counts(company, scheduler, jobs=5, waiting=3)

    drained = max(
        scheduler.busy(), key=lambda node: (scheduler.busy()[node] < schedulers.GPUS, scheduler.busy()[node])
    )
    scheduler.drain(drained)
    for job in ours[4:]:
        scheduler.submit_ours(
            company.browser(company.lead).get(f"/jobs/{job.pk}/launch/{scheduler.kind}/").text
        )
    for name in ("one", "two"):
        scheduler.submit_outside(name, *OUTSIDE[name])
    assert_plan_counts(company, scheduler, jobs=10, drained=drained)
    assert Outage.objects.get().node.name == drained
    assert sorted(Job.objects.filter(is_external=True).values_list("name", "team__slug")) == [
        (name, "vision") for name in OUTSIDE
    ]

    scheduler.end(ours[0], "failed")
    scheduler.end(ours[1], "gone")
    assert_plan_counts(company, scheduler, jobs=8, drained=drained)
    assert [fresh(job).is_open for job in ours[:3]] == [False, False, True]
    assert (
        Job.objects.count(),
        SchedulerJob.objects.count(),
        Run.objects.filter(trust="confirmed").count(),
    ) == (
        10,
        10,
        10,
    )
    return ours


def assert_plan_counts(company, scheduler, *, jobs, waiting=0, drained=None):
    wait_for(lambda: scheduler.running() == jobs, f"{jobs} running jobs", 60, every=0.3)
    scheduler.sync()
    scenario, busy = company.plan().scenario, scheduler.busy()
    really_run = set(Run.objects.filter(state="running", trust="confirmed").values_list("job", flat=True))
    pinned = [job["gpus"] for job in scenario["jobs"] if "pinned" in job and int(job["id"]) in really_run]
    assert (len(pinned), sum(pinned), len(scenario["jobs"])) == (jobs, sum(busy.values()), jobs + waiting)
    (size,) = (pool["gpus"] for pool in scenario["pools"] if pool["purchase"] == "own")
    free = sum(schedulers.GPUS - busy.get(node, 0) for node in schedulers.NODES if node != drained)
    # The size is one number if the scheduler's choices have left no job on the drained node.
    soon, last = (size[1], size[-1]) if isinstance(size, list) else (size, size)
    assert soon - sum(pinned) == free
    assert not drained or last == 3 * schedulers.GPUS


@dataclass
class Slurm:
    tools: schedulers.Tools
    company: Company
    script: str = ""  # By default, the one that is downloaded today.
    kind = "slurm"

    def sync(self):
        """The downloaded script posts over HTTP. The test's own thread answers, as it has the database."""
        folder, status = self.tools.folder, []
        (folder / "script.py").write_text(
            self.script or self.company.browser(self.company.admin).get("/fleet/clusters/set-up/slurm/").text
        )
        (folder / "token").write_text(report_token_create(Cluster.objects.get(), by=None))

        class Relay(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                answer = Client().post(
                    self.path,
                    body,
                    "application/json",
                    headers={"Authorization": self.headers["Authorization"]},
                )
                status.append((answer.status_code, answer.content))
                self.send_response(answer.status_code)
                self.end_headers()

        with HTTPServer(("127.0.0.1", 0), Relay) as server:
            command = (
                sys.executable,
                "-I",
                "-S",
                "script.py",
                f"http://127.0.0.1:{server.server_port}",
                "token",
            )
            (script := threading.Thread(target=self.tools.run, args=command)).start()
            server.timeout = 60
            server.handle_request()
            script.join()
        assert status == [(204, b"")]

    def submit_ours(self, script):
        assert {"#SBATCH --partition=gpu", "#SBATCH --time=240"} < set(script.splitlines())
        self.tools.run("sbatch", "--test-only", typed=script)
        self.tools.run("sbatch", typed=re.sub("#SBATCH --begin=.*", "", script))

    def submit_outside(self, name, nodes, gpus):
        self.tools.run(
            "sbatch",
            "-J",
            name,
            "-A",
            "eyes",
            "--comment=a|b\nc",
            f"-N{nodes}",
            f"--gres=gpu:{gpus}",
            "--wrap=sleep 600",
        )

    def running(self):
        states = self.tools.run("squeue", "-ho", "%T").split()
        return len(states) if set(states) == {"RUNNING"} else None

    def busy(self):
        rows = (
            line.split() for line in self.tools.run("sinfo", "-hN", "-O", "NodeList,GresUsed:60").splitlines()
        )
        return {node: int(used.partition("(")[0].rpartition(":")[2]) for node, used in rows}

    def drain(self, node):
        self.tools.run("scontrol", "update", f"nodename={node}", "state=drain", "reason=fan")

    def end(self, job, how):
        key = SchedulerJob.objects.get(job=job).key
        self.tools.run("scancel", *["--full", "--signal=USR2"] * (how == "failed"), key)


@dataclass
class Kubernetes:
    tools: schedulers.Tools
    kind = "kubernetes"

    def kubectl(self, *arguments, typed=None):
        return self.tools.run("kubectl", *arguments, typed=typed)

    def sync(self):
        cluster_poll(Cluster.objects.get(), timezone.now)

    def submit_ours(self, manifest):
        self.kubectl("create", "-f", "-", typed=manifest)

    def submit_outside(self, name, nodes, gpus):
        container = {"name": "main", "image": "x", "resources": {"limits": {"nvidia.com/gpu": gpus}}}
        pod = {"spec": {"restartPolicy": "Never", "containers": [container]}}
        spec = {"apiVersion": "batch/v1", "kind": "Job", "spec": {"parallelism": nodes, "template": pod}}
        spec = spec if name != "two" else {"apiVersion": "v1", "kind": "Pod", **pod}
        self.submit_ours(json.dumps(spec | {"metadata": {"name": name, "namespace": "eyes"}}))

    def pods(self):
        return [
            pod
            for pod in json.loads(self.kubectl("get", "pods", "-A", "-o", "json"))["items"]
            if pod["status"]["phase"] == "Pending"
        ]

    def running(self):
        names = [
            pod["metadata"].get("labels", {}).get("job-name")
            for pod in self.pods()
            if pod["spec"].get("nodeName")
        ]
        ended = self.kubectl(
            "get", "jobs", "-o", "jsonpath={.items[?(@.status.failed)].status.conditions[*].type}"
        )
        is_settled = names.count("big") == 2 and ended in ("", "FailureTarget Failed")
        return len(set(names)) if is_settled else None

    def busy(self):
        busy = dict.fromkeys(schedulers.NODES, 0)
        for pod in self.pods():
            busy[pod["spec"]["nodeName"]] += int(
                pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
            )
        return busy

    def drain(self, node):
        self.kubectl("cordon", node)

    def end(self, job, how):
        pod = self.kubectl("get", "pods", "-l", f"gpuplan.io/job={job.pk}", "-o", "name")
        phase = "Failed" if how == "failed" else "Succeeded"
        self.kubectl("patch", pod, "--subresource=status", "-p", json.dumps({"status": {"phase": phase}}))
        if how == "failed":
            self.kubectl("wait", "--for=condition=Failed", "job", "-l", f"gpuplan.io/job={job.pk}")


def test_slurm(slurm_server, company):
    schedulers.forget_ended_jobs(slurm_server)
    observe(company)
    failed, cancelled, *_ = play(company, Slurm(slurm_server, company))
    assert (fresh(failed).state, fresh(cancelled).state) == ("failed", "cancelled")


def test_slurms_reservations_are_planned_around_and_do_not_block_a_launch(slurm_server, company, take):
    def reserve(name, *options, start="now"):
        times = (f"starttime={start}", "duration=60")
        slurm_server.run("scontrol", "create", "reservation", f"reservationname={name}", *times, *options)

    def submit(*options):
        command = ("sbatch", "--parsable", "-Aeyes", "-o/dev/null", "--gres=gpu:2", "--wrap=sleep 600")
        return slurm_server.run(*command, *options)

    def shown(field, key):
        return slurm_server.run("squeue", "-ho", field, f"-j{key}")

    slurm, maintenance = Slurm(slurm_server, company), ("users=root", "flags=maint,ignore_jobs")
    schedulers.forget_ended_jobs(slurm_server)
    observe(company)
    reserve("past", "nodes=n[3-4]", *maintenance)
    reserve("team", "nodes=n[1-2]", "accounts=eyes")
    reserve("firmware", "nodes=ALL", *maintenance, start="now+3hours")
    inside, long = submit("--reservation=team", "--time=10"), submit("--time=300")
    began = timezone.now().timestamp()
    wait_for(lambda: shown("%T", inside) == "RUNNING" and timezone.now().timestamp() > began + 1, "a job", 60)
    slurm_server.run("scontrol", "delete", "reservation=past")
    reserve("cores", "nodes=n3", "accounts=eyes", "corecnt=2")
    slurm.sync()
    advise(now=timezone.now())
    assert sorted(Outage.objects.values_list("reservation", "node__name", "is_in_service")) == [
        *(("firmware", name, False) for name in schedulers.NODES),
        ("team", "n1", True),
        ("team", "n2", True),
    ]
    reopening = Outage.objects.filter(reservation="firmware")[0].ends_at
    assert timedelta(0) <= Advice.objects.get(key=long).likely_start - reopening < timedelta(minutes=5)

    pool = Cluster.objects.get().pools.get()
    give(company, pool, slurm_server.root, "slurm", slurm_server.users["language"].pw_name)
    job = company.submit("training", 8, 1, command="sleep 600")
    one_second_of_workers()
    key = slurm_server.run("squeue", "-ho%A", f"--name={job.launches.get().key}")
    wait_for(lambda: shown("%T", key) == "RUNNING", "its start, though its partition has no time limit", 60)
    assert 2.5 * HOUR < seconds_in(shown("%l", key)) <= 3 * HOUR

    listed = ("sacctmgr", "-nP", "show", "reservation", "Start=now-1hours", "Format=Name")
    wait_for(lambda: "cores" in slurm_server.run(*listed), "slurmdbd", 60, every=0.2)
    wait_for(
        lambda: "gres" in slurm_server.run("sacct", "-nPXoAllocTRES", f"-j{inside}"), "sacct", 60, every=0.2
    )
    history = slurm_server.run(sys.executable, "-I", "-S", "script.py", "--history", "1")
    assert take("history", history)["errors"] == []
    past = Outage.objects.filter(note="maint: past")
    assert sorted(past.values_list("node__name", flat=True)) == ["n3", "n4"]


def test_slurm_backfills_past_a_job_beyond_its_window_and_throttles_an_array(slurm_server, company):
    def submit(*options):
        return slurm_server.run("sbatch", "--parsable", "-o/dev/null", "--wrap=sleep 600", *options)

    def until(key, field, value):
        wait_for(lambda: value in slurm_server.run("squeue", "-ho", field, f"-j{key}").split(), value, 60)

    schedulers.forget_ended_jobs(slurm_server)
    observe(company)
    until(submit("--gres=gpu:8"), "%T", "RUNNING")
    until(submit("-N4", "--gres=gpu:8"), "%r", "Resources")
    small, array = submit("--gres=gpu:1"), submit("--array=1-3%2", "-N4", "--gres=gpu:1", "--time=60")
    until(small, "%l", "365-00:00:00")
    Slurm(slurm_server, company).sync()
    job, queue = Job.objects.get(scheduler_jobs__key=small), QueueState.objects.get().queue
    assert (job.state, job.hours, job.expected_hours, queue.backfill_window) == ("running", None, 4, DAY)
    assert [(each.traits.array, each.request.max_running) for each in queue.waiting[1:]] == [(array, 2)] * 3


def test_slurms_queue_people_and_history(slurm_server, company, take, monkeypatch, tmp_path):
    slurm, name = Slurm(slurm_server, company), "two|bars|\nand \x1f\x1e more"
    schedulers.forget_ended_jobs(slurm_server)
    cluster, user = observe(company), slurm_server.users["vision"].pw_name

    def submit(*options):
        command = ("sbatch", "--parsable", "-Aeyes", "-o/dev/null", "--time=90", "--wrap=sleep 600", *options)
        return slurm_server.run("runuser", "-u", user, "--", *command)

    def until(key, state):
        options = ("-nPX", "--duplicates", "-oState", f"-j{key}")
        wait_for(lambda: slurm_server.run("sacct", *options).split()[:1] == [state], state, 60, every=0.2)

    slurm_server.run("scontrol", "update", "nodename=n4", "state=drain", "reason=a|fan")
    past = submit("-J", name, "--gres=gpu:2", "--comment=a|b\nproject=atlas")
    uneven = submit("-N2", "-wn[1-2]", "--gpus=11", "--wckey=borg")
    for key in (past, uneven):
        until(key, "RUNNING")
    started = max(map(int, slurm_server.run("env", "SLURM_TIME_FORMAT=%s", "squeue", "-ho%S").split()))
    wait_for(lambda: timezone.now().timestamp() > started + 1, "a second of run time", 10)
    slurm_server.run("scancel", past)
    slurm_server.run("scontrol", "update", "nodename=n4", "state=resume")
    until(past, "CANCELLED")
    wait_for(lambda: slurm.running() == 1, "its end", 60, every=0.2)
    waiting = submit("-J", name, "-N2", "--gres=gpu:h100:8", "-Cib|eth", "-xn3", "-D/tmp")
    wait_for(lambda: slurm_server.run("squeue", "-ho%r", f"-j{waiting}") == "Resources", "a reason", 60)

    views = []
    monkeypatch.setattr(
        "planner.clusters.api.view_from", lambda **sent: views.append(view_from(**sent)) or views[-1]
    )
    Slurm(slurm_server, company, RELEASED_SCRIPT.read_text()).sync()
    assert sorted(Job.objects.values_list("state", "gpus", "submitted_by")) == [
        ("running", 11, None),
        ("waiting", 16, None),
    ]
    slurm.sync()
    jobs = {job.key: job for job in views[-1].jobs}
    request = jobs[waiting].request
    assert (jobs[waiting].name, request.nodes, request.parts) == (
        "two|bars|\nand    more",
        {"n1", "n2", "n4"},
        (8, 8),
    )
    assert (request.queue, request.reason) == ("gpu", "Resources")
    assert request.priority > 2**32
    assert "eyes" in views[-1].accounts
    assert jobs[uneven].gpus_by_node == {node: gpus for node, gpus in slurm.busy().items() if gpus}
    assert list(Run.objects.values_list("owner__username", "project")) == [(user, "borg")]

    (command,) = re.findall(r"^SLURM_TIME_FORMAT=%s sacct[^>]*", MANUAL.read_text(), re.MULTILINE)
    history = slurm_server.run(sys.executable, "-I", "-S", "script.py", "--history", "9")
    assert take("history", history)["errors"] == []
    outage = Outage.objects.get(note__contains="a|fan")
    assert (outage.node.name, outage.kind, outage.starts_at < outage.ends_at) == ("n4", "maintenance", True)
    again = take("history", slurm_server.run("sh", "-c", command))
    assert (again["errors"], again["summary"]["new"], again["summary"]["unchanged"] > 0) == ([], 0, True)
    slurm.sync()
    run = Run.objects.get(job__scheduler_jobs__key=past)
    assert (run.job.name, run.owner.username, run.project) == ("two|bars|and  more", user, "atlas")
    assert (run.team, run.num_gpus, run.state, run.job.hours) == (company.vision, 2, "cancelled", 1.5)

    slurm_server.run("scancel", waiting)
    requeued = submit("--gres=gpu:1", "--requeue")
    until(requeued, "RUNNING")
    began = timezone.now().timestamp()
    wait_for(lambda: timezone.now().timestamp() > began + 1, "a second of run time", 10)
    slurm_server.run("scontrol", "requeuehold", requeued)
    until(requeued, "REQUEUED")
    wait_for(lambda: slurm_server.run("squeue", "-ho%T", f"-j{requeued}") == "PENDING", "its hold", 60)
    slurm.sync()
    run = Run.objects.get(job__scheduler_jobs__key=requeued)
    assert (run.state, run.job.state) == ("retryable", "held")

    (tmp_path / "sacct").write_text("#!/bin/sh\necho Slurm accounting storage is disabled >&2; exit 1\n")
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setitem(slurm_server.environment, "PATH", f"{tmp_path}:{schedulers.PROGRAMS}")
    slurm_server.run("scancel", uneven)
    wait_for(
        lambda: slurm_server.run("squeue", "-tall", "-ho%T", f"-j{uneven}") == "CANCELLED", "its end", 60
    )
    slurm.sync()
    assert (cluster.scheduler_jobs.get(key=uneven).job.state, fresh(cluster).error) == ("cancelled", "")


def test_kubernetes(kubernetes_server, company, monkeypatch):
    monkeypatch.setattr("fleet.backends.kubernetes.client.PAGE", 3)
    kubernetes = Kubernetes(tools := kubernetes_server)
    kubernetes.submit_ours(company.browser(company.admin).get("/fleet/clusters/set-up/kubernetes/").text)
    token = wait_for(
        lambda: kubernetes.kubectl("get", "secret", "gpuplan-observer", "-o", "jsonpath={.data.token}"),
        "a token",
        30,
    )
    token = base64.b64decode(token).decode()
    assert tools.run("kubectl", "auth", "can-i", "create", "jobs", f"--token={token}", check=False) == "no"
    cluster = observe(
        company,
        kind="kubernetes",
        address=tools.address,
        token="wrong",
        authority=tools.authority.read_text(),
    )
    with pytest.raises(BackendError, match="The token is wrong"):
        kubernetes.sync()
    Cluster.objects.update(token=token, authority="")
    with pytest.raises(BackendError, match="certificate"):
        kubernetes.sync()
    Cluster.objects.update(authority=cluster.authority)
    failed, completed, *_ = play(company, kubernetes)
    assert (fresh(failed).state, fresh(completed).state) == ("failed", "completed")
