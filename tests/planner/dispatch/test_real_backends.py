"""From a submitted job to its release, through each real back end."""

import shutil
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest
import time_machine
from django.utils import timezone
from moto.server import ThreadedMotoServer

from benchmarks.live import wait_for
from fleet.backends.ec2.backend import Ec2Backend
from fleet.backends.ec2.instances import KEY_TAG
from fleet.backends.runner import example
from fleet.models import Cluster, Site
from fleet.services.backends import connect
from planner import tasks
from planner.clusters.sync import cluster_poll
from planner.dispatch.reconciler import reconcile
from planner.jobs.services import job_cancel
from planner.models import Alarm, Job, Launch, LaunchRules, Plan, Rental
from tests import schedulers
from tests.company import Company, fresh, runs
from tests.fleet.backends.fake_runpod import H100, FakeRunPod
from tests.planner.dispatch.cloud import leave_output
from tests.planner.dispatch.launching import give, rent, submit

slurm_server, kubernetes_server = schedulers.slurm_server, schedulers.kubernetes_server


@pytest.fixture
def company(db):
    """With a clock that runs, since the servers' does."""
    with time_machine.travel(timezone.now(), tick=True) as traveller:
        yield Company(traveller)


def start(company, job):
    company.plan()
    company.clock.move_to(fresh(job).planned_start)
    reconcile(timezone.now)
    return job.launches.first()


def until(launch, **wanted):
    def is_so():
        reconcile(timezone.now)
        return Launch.objects.filter(pk=launch.pk, **wanted).first()

    try:
        return wait_for(is_so, str(wanted), 90, every=0.2)
    except TimeoutError as error:
        error.add_note(str(Launch.objects.values("state", "ending", "detail", "workers").get(pk=launch.pk)))
        raise


def test_on_slurm_the_example_is_interrupted_resumes_and_makes_every_item_once(company, slurm_server):
    root = slurm_server.root
    give(company, company.pool, root, "slurm", slurm_server.users["language"].pw_name)
    program = shutil.copy(example.__file__, root)
    command = ["python3", program, "--items", "60", "--seconds-each", "0.1"]
    job = submit(company, gpus=4, image="", command=command, checkpointable=True)
    first = until(start(company, job), has_begun=True)
    log = wait_for(lambda: next(root.rglob(f"{first.key}.log"), None), "its log", 30)
    wait_for(lambda: "Starting with 0" in log.read_text(), "the program", 30)
    assert slurm_server.run("squeue", "-ho", "%a %j") == f"eyes {first.key}"
    slurm_server.run("scancel", "--batch", "--signal=USR1", f"--name={first.key}")
    first = until(first, closed_at__isnull=False)
    assert (first.ending, fresh(job).state) == ("reclaimed", "waiting") and first.checkpoint_at

    second = until(start(company, job), closed_at__isnull=False)
    assert (second.ending, fresh(job).state, slurm_server.run("squeue", "-h")) == (
        "completed",
        "completed",
        "",
    )
    assert Path(second.order.output, "items.txt").read_text().split() == [str(item) for item in range(60)]
    assert "Starting with 0 " not in next(root.rglob(f"{second.key}.log")).read_text()


def one_second_of_workers():
    """The two tasks that run every second."""
    tasks.start_jobs()
    tasks.dispatch()


def test_on_slurm_a_job_for_idle_gpus_is_handed_over_by_the_next_pass(company, slurm_server):
    give(company, company.pool, slurm_server.root, "slurm", slurm_server.users["language"].pw_name)
    # In the next hour, so that the clock never goes back.
    submitted = timezone.now().replace(minute=7, second=20, microsecond=0) + timedelta(hours=1)
    with time_machine.travel(submitted, tick=False) as clock:
        job = company.submit("training", 8, 1, command="sleep 60")
        clock.shift(timedelta(seconds=1))
        one_second_of_workers()
    launch = job.launches.get()
    assert slurm_server.run("squeue", "-ho", "%j") == launch.key
    assert launch.sent_at - job.submitted_at == timedelta(seconds=1) and not Plan.objects.exists()


def test_on_slurm_a_preempted_job_resumes_and_makes_every_item_once(company, slurm_server):
    root, gpus = slurm_server.root, len(schedulers.NODES) * schedulers.GPUS
    company.pool.delete()
    pool = company.add_pool(company.north, "H100", gpus)
    give(company, pool, root, "slurm", slurm_server.users["language"].pw_name)
    command = ["python3", shutil.copy(example.__file__, root), "--seconds-each", "0.2", "--items"]
    fields = {"name": "long", "checkpointable": True, "preemptible": True, "retry_limit": 0}
    job = company.submit("training", 8, 4, command=[*command, "100"], **fields)

    def work_until(is_so):
        wait_for(lambda: one_second_of_workers() or is_so(), "the workers", 180, every=0.3)

    work_until(lambda: fresh(job).state == "running")
    log = wait_for(lambda: next(root.rglob(f"{job.launches.get().key}.log"), None), "its log", 30)
    wait_for(lambda: "Starting with 0" in log.read_text(), "the program", 30)
    urgent = submit(company, gpus=gpus, image="", command=[*command, "4"])
    one_second_of_workers()
    assert (job.launches.get().ending, urgent.launches.get().state) == ("paused", "requested")
    work_until(lambda: fresh(job).closed_at)

    second, first = job.launches.all()
    assert (first.ending, second.ending, urgent.launches.get().ending) == ("paused", "completed", "completed")
    assert first.released_at <= urgent.launches.get().released_at <= second.sent_at
    assert Path(second.order.output, "items.txt").read_text().split() == [str(item) for item in range(100)]
    assert "Starting with 0 " not in next(root.rglob(f"{second.key}.log")).read_text()
    assert runs(job)[0].work_lost == 0 and "long was paused" in company.news()


@pytest.fixture
def kubernetes(kubernetes_server):
    """With the claim `shared`, bound by hand since no controller does that here."""
    size = {"accessModes": ["ReadWriteMany"]}
    volume = size | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/shared"}}
    claim = size | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": "shared"}
    named = {"name": "shared", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    for path, spec in (("persistentvolumes", volume), ("namespaces/eyes/persistentvolumeclaims", claim)):
        if not kubernetes_server.api.items(f"/api/v1/{path}"):
            kubernetes_server.api("POST", f"/api/v1/{path}", {"metadata": named, "spec": spec})
    return kubernetes_server


def test_on_kubernetes_only_the_marker_completes_a_job(company, kubernetes, tmp_path):
    backend, kubelet = (
        give(company, company.pool, tmp_path, "kubernetes", volume="shared"),
        kubernetes.kubelet,
    )
    findings = company.api(company.admin).post(f"/api/v1/backends/{backend.pk}/test/").json()["findings"]
    assert findings[0]["is_fine"] and findings[-1]["is_fine"]
    gang, liar = submit(company, gpus=16, name="$(gang)"), submit(company)
    launches = [start(company, gang), liar.launches.get()]
    pods = [pod for launch in launches for pod in kubelet.bound(launch.key, launch.order.machines)]
    assert [pod["metadata"]["namespace"] for pod in pods] == ["eyes"] * 3
    kubelet.start_bound()
    for launch in launches:
        until(launch, state="running")
    leave_output(launches[0].order)
    for pod in pods:
        kubelet.set_phase(pod, "Succeeded")
    until(launches[1], state="releasing")
    company.clock.shift(timedelta(minutes=2))
    endings = [until(launch, closed_at__isnull=False).ending for launch in launches]
    assert (endings, fresh(gang).state, fresh(liar).state) == (["completed", "lost"], "completed", "waiting")
    assert kubernetes.api.items("/apis/batch/v1/jobs") == []


def test_on_an_observed_kubernetes_a_cancelled_run_closes_once_its_pod_is_gone(company, kubernetes, tmp_path):
    token = (kubernetes.folder / "tokens.csv").read_text().split(",")[0]
    connection = {
        "address": kubernetes.address,
        "token": token,
        "authority": kubernetes.authority.read_text(),
    }
    lab = Site.objects.create(name="Lab", slug="lab", copy_minutes=0)
    cluster = Cluster.objects.create(
        name="Lab", kind="kubernetes", site=lab, default_team=company.language, **connection
    )
    company.pool.delete()
    cluster_poll(cluster, timezone.now)
    give(company, cluster.pools.get(), tmp_path, "kubernetes", volume="shared")
    launch = start(company, job := submit(company))
    kubernetes.kubelet.bound(launch.key)
    kubernetes.kubelet.start_bound()
    until(launch, state="running")
    cluster_poll(cluster, timezone.now)
    assert (Job.objects.count(), len(runs(job)[0].nodes)) == (1, 1)
    job_cancel(job, by=company.lead, now=timezone.now())
    for _ in range(3):
        reconcile(timezone.now)
    assert fresh(job).state == "running"
    wait_for(lambda: kubernetes.kubelet.pods()[0]["metadata"].get("deletionTimestamp"), "its deletion", 30)
    kubernetes.kubelet.finish_deleted()
    until(launch, closed_at__isnull=False)
    assert fresh(job).state == "cancelled"


def test_at_runpod_a_pod_whose_answer_was_lost_is_adopted_and_terminated(company, shared, tmp_path):
    with FakeRunPod(shared / "samples" / "runpod-openapi.json") as runpod:
        runpod.volumes["volume"] = "EU-RO-1"
        give(company, rent(company, H100, "EU-RO-1", 1), tmp_path, "runpod", volume="volume")
        runpod.fail("POST", "/pods", takes_effect=True)
        launch = start(company, job := submit(company, gpus=2, cost_ceiling=4))
        assert (launch.workers, len(runpod.pods)) == ([], 1)
        runpod.set_status(pod := next(iter(runpod.pods)), "RUNNING")
        assert until(launch, state="running").rate == Decimal("5.98")
        leave_output(launch.order)
        until(launch, closed_at__isnull=False)
        assert (fresh(job).state, len(runpod.created), Rental.objects.get().resource_id) == (
            "completed",
            1,
            pod,
        )
        assert not [each for each in runpod.pods.values() if each["status"] != "TERMINATED"]

        runpod.credit = 0
        until(start(company, submit(company, gpus=2)), closed_at__isnull=False)
        assert "credit" in Alarm.objects.get().text


def test_at_ec2_a_gang_is_started_and_terminated_and_a_stranger_left_alone(company, tmp_path, monkeypatch):
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        monkeypatch.setattr(Ec2Backend, "price", lambda *_: Decimal(24))  # moto has no price list.
        backend = give(
            company, rent(company, "p5.48xlarge", "eu-north-1", 8), tmp_path, "ec2", launch_template="whole"
        )
        ec2 = connect(backend, LaunchRules.load().installation_id).aws.client("ec2", "eu-north-1")
        iam = connect(backend, "").aws.client("iam", "eu-north-1")
        iam.create_instance_profile(InstanceProfileName="eyes")
        ec2.create_launch_template(LaunchTemplateName="whole", LaunchTemplateData={"ImageId": "ami-12345678"})
        # moto's filter by type knows no wildcards, so the stranger is another installation's.
        tags = [{"ResourceType": "instance", "Tags": [{"Key": KEY_TAG, "Value": "gp-another1-1-abcdef"}]}]
        ec2.run_instances(
            TagSpecifications=tags, ImageId="ami-12345678", InstanceType="p5.48xlarge", MinCount=1, MaxCount=1
        )
        launch = until(start(company, job := submit(company, gpus=16)), state="running")
        leave_output(launch.order)
        until(launch, closed_at__isnull=False)
        groups = ec2.describe_instances()["Reservations"]
        states = sorted(each["State"]["Name"] for group in groups for each in group["Instances"])
        assert (fresh(job).state, states) == ("completed", ["running", "terminated", "terminated"])
        assert "did not start it" in Alarm.objects.get().text
        iam.delete_instance_profile(InstanceProfileName="eyes")  # moto keeps it for the whole process.
    finally:
        server.stop()
