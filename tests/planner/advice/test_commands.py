"""The commands of moves, run on a real Slurm and a real Kubernetes API server."""

import json
from contextlib import suppress
from decimal import Decimal

import pytest

from benchmarks.live import wait_for
from fleet.backends.slurm import collect
from fleet.backends.slurm.parse import view_from
from fleet.models import Cluster, GpuType, Pool, Site
from planner.advice.commands import Target, recipe_for
from planner.scheduling.cluster_queue.moves import Move, MoveKind
from planner.scheduling.cluster_queue.state import JobTraits, QueuedJob
from tests import kubernetes_objects, schedulers
from tests.kubernetes_objects import GPU, H100, PRODUCT, a_job, a_pytorch_job, a_resource_slice, template
from tests.planner.clusters import test_kubernetes_workloads

kubernetes_server = schedulers.kubernetes_server
controllers = kubernetes_objects.controllers
played, DRA = test_kubernetes_workloads.played, test_kubernetes_workloads.DRA
FEWER, OTHER_TYPE, OTHER_SITE = MoveKind.FEWER_GPUS, MoveKind.GPU_TYPE, MoveKind.SITE


def follow(server, seen, scheduler, kind, gpus, parts, selector, account):
    """The other site is the same server."""
    source = Cluster(pk=1, name="Here", kind=scheduler)
    cluster = Cluster(pk=2, name="There", kind=scheduler) if kind == OTHER_SITE else source
    pool = Pool(site=Site(name="Lab"), gpu_type=GpuType(name="H100"), cluster=cluster, partition="gpu")
    pool.selector = selector
    traits = JobTraits(seen.name, seen.user, seen.owner, seen.gpus, seen.limit_seconds)
    job = QueuedJob(seen.key, traits, 0, seen.request, 0, selector=seen.selector)
    move = Move(kind, 1, gpus, parts, 0, 60, 1, seen.limit_seconds, 60, Decimal(1), Decimal(0))
    steps = recipe_for(job, move, source, Target(pool, "vision", account)).steps
    assert steps
    for step in steps:
        server.run("bash", "-o", "pipefail", "-c", step.command)


def slurm_jobs():
    return {job.key: job for job in view_from(**collect.outputs(hours=1)).jobs if not job.phase.is_over}


@pytest.fixture
def mixed_slurm(monkeypatch):
    """n1 and n2 have H100 and the feature `ib`, and are busy. n3 and n4 have A100."""
    with schedulers.slurm(None, ("h100", "h100", "a100", "a100")) as slurm:
        monkeypatch.setenv("SLURM_CONF", slurm.environment["SLURM_CONF"])
        slurm.run("sbatch", "--nodes=2", "--gres=gpu:h100:8", "--output=/dev/null", "--wrap=sleep 600")
        yield slurm
        schedulers.end_slurm_jobs(slurm)


def test_after_its_commands_a_slurm_job_starts_as_advised_however_it_asks_for_gpus(mixed_slurm):
    """Slurm accepts changes that leave a job unable to start, so only a start shows that a command works."""
    cases = [  # Each has its options, the move, and whether it is changed in place.
        ("--gres=gpu:h100:2", OTHER_TYPE, 2, (2,), False),
        ("--gpus=h100:2", OTHER_TYPE, 2, (), False),
        ("--gres=gpu:1 --constraint=ib", OTHER_TYPE, 1, (1,), True),
        ("--gpus-per-node=h100:1 --constraint=ib", OTHER_SITE, 1, (1,), False),
        ("--ntasks=2 --gpus-per-task=h100:1", OTHER_SITE, 2, (1, 1), False),
        ("--gpus-per-node=a100:2", FEWER, 1, (1,), True),
        ("--gpus=2", FEWER, 1, (), True),
        ("--nodes=2 --ntasks-per-node=2 --gres=gpu:1", FEWER, 1, (1,), False),
        ("--ntasks=2 --gpus-per-task=1", FEWER, 1, (1,), False),
    ]
    slurm, keys = mixed_slurm, []
    wait_for(lambda: slurm.run("squeue", "-ho", "%T") == "RUNNING", "the first job", 60, every=0.2)
    slurm.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    for index, (options, *_) in enumerate(cases):
        script = f"#!/bin/sh\n#SBATCH {options} --time=60 --output=/dev/null\nsleep 600\n"
        typed = (f"--job-name=it's $(case) {index}", "--mem=12M", "--comment=a $(b) 'c'")
        keys.append(slurm.run("sbatch", "--parsable", *typed, typed=script))
    before = slurm_jobs()
    for key, (_, kind, gpus, parts, _) in zip(keys, cases, strict=True):
        follow(slurm, before[key], "slurm", kind, gpus, parts, "a100", "eyes")
    slurm.run("scontrol", "update", "PartitionName=gpu", "State=UP")
    with suppress(TimeoutError):
        wait_for(lambda: not slurm.run("squeue", "-h", "--states=PENDING"), "all to start", 30, every=0.3)
    after = {job.name: job for job in slurm_jobs().values()}
    assert len(slurm_jobs()) == 1 + len(cases)
    for key, (options, _, gpus, _, is_in_place) in zip(keys, cases, strict=True):
        job = after[before[key].name]
        assert (options, job.phase, job.gpus, job.key == key) == (options, "running", gpus, is_in_place)
        assert slurm.run("squeue", "-ho", "%m %k", f"-j{job.key}") == "12M a $(b) 'c'"


@pytest.mark.parametrize("is_job", [True, False], ids=["Job", "PyTorchJob"])
def test_kubernetes_gets_the_object_again_with_the_change(kubernetes_server, controllers, is_job):
    pods = template(8, nodeSelector={PRODUCT: "none", "zone": "a"})
    queued = {"suspend": True, "labels": kubernetes_objects.QUEUED}
    controllers.create(a_job("big", pods, 4, **queued) if is_job else a_pytorch_job("big", pods, 3, **queued))

    def after(kind, gpus, parts, account=""):
        (seen,) = controllers.view().jobs
        follow(kubernetes_server, seen, "kubernetes", kind, gpus, parts, f"{PRODUCT}={H100}", account)
        (seen,) = controllers.view().jobs
        return seen

    assert after(FEWER, 16, (8, 8)).request.parts == (8, 8)
    selectors = [each.node_selector for each in after(OTHER_TYPE, 16, (8, 8)).request.templates]
    assert selectors == [{PRODUCT: H100, "zone": "a"}] * (1 if is_job else 2)
    moved = after(OTHER_SITE, 16, (8, 8), "default")
    assert (moved.owner, moved.gpus) == ("default", 16)
    shown = kubernetes_server.run("kubectl", "get", moved.request.resource, "big", "-o", "json")
    assert json.loads(shown)["metadata"]["labels"].items() >= kubernetes_objects.QUEUED.items()


def test_a_job_moves_to_claims_between_them_and_back_and_the_scheduler_starts_it(played):
    api = played.server.api
    api("POST", "/api/v1/nodes", kubernetes_objects.a_node("dra", {}, {"invented": "yes"}))
    api("PATCH", "/api/v1/nodes/dra", {"spec": {"taints": None}})
    api("POST", f"{DRA}/deviceclasses", {"metadata": {"name": "gpu.nvidia.com"}, "spec": {}})
    devices = [{"type": "gpu", "productName": name} for name in ["NVIDIA A10"] * 4 + ["NVIDIA L40S"] * 2]
    api("POST", f"{DRA}/resourceslices", a_resource_slice("dra", devices))
    pods = template(4, nodeSelector={PRODUCT: "none"})
    pods["spec"]["containers"][0]["resources"]["limits"]["cpu"] = "3"
    job = played.create(a_job("big", pods, suspend=True, labels=kubernetes_objects.QUEUED))

    def after(kind, gpus, selector):
        (seen,) = played.view().jobs
        follow(played.server, seen, "kubernetes", kind, gpus, (gpus,), selector, "")
        (seen,) = played.view().jobs
        return seen.gpus, seen.selector

    a10, l40s = (f"gpu.nvidia.com/productName=NVIDIA {name}" for name in ("A10", "L40S"))
    for kind, gpus, selector in [(OTHER_TYPE, 4, a10), (OTHER_TYPE, 4, f"{PRODUCT}={H100}")]:
        assert after(kind, gpus, selector) == (gpus, selector)
    (container,) = api("GET", "/apis/batch/v1/namespaces/eyes/jobs/big")["spec"]["template"]["spec"][
        "containers"
    ]
    assert container["resources"] == {"limits": {"cpu": "3", GPU: "4"}}
    for kind, gpus, selector in [(OTHER_TYPE, 4, a10), (OTHER_TYPE, 4, l40s), (FEWER, 2, l40s)]:
        assert after(kind, gpus, selector) == (gpus, selector)
    played.change(job, spec={"suspend": False})
    played.wait_for_pods("big", 1)
    assert played.view().jobs[0].gpus_by_node == {"dra/NVIDIA L40S": 2}
