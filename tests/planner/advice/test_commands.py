"""The commands of moves, run on a real Slurm and a real Kubernetes API server."""

import json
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
from tests.kubernetes_objects import H100, PRODUCT, a_job, a_pytorch_job, template

slurm_server, kubernetes_server = schedulers.slurm_server, schedulers.kubernetes_server
controllers = kubernetes_objects.controllers
FEWER, OTHER_TYPE, OTHER_SITE = MoveKind.FEWER_GPUS, MoveKind.GPU_TYPE, MoveKind.SITE


def follow(server, seen, scheduler, kind, gpus, parts, selector, account, limit=None):
    """The other site is the same server."""
    source = Cluster(pk=1, name="Here", kind=scheduler)
    cluster = Cluster(pk=2, name="There", kind=scheduler) if kind == OTHER_SITE else source
    pool = Pool(site=Site(name="Lab"), gpu_type=GpuType(name="H100"), cluster=cluster, partition="gpu")
    pool.selector = selector
    traits = JobTraits(seen.name, seen.user, seen.owner, seen.gpus, seen.limit_seconds)
    job = QueuedJob(seen.key, traits, 0, seen.request, 0, selector=seen.selector)
    move = Move(kind, 1, gpus, parts, 0, 60, 1, limit or seen.limit_seconds, 60, Decimal(1), Decimal(0))
    steps = recipe_for(job, move, source, Target(pool, "vision", account)).steps
    assert steps
    for step in steps:
        server.run("bash", "-o", "pipefail", "-c", step.command)


def slurm_jobs(name):
    jobs = view_from(**collect.outputs(hours=1)).jobs
    return [job for job in jobs if job.name == name and not job.phase.is_over]


def test_slurm_changes_or_copies_a_job_however_it_asks_for_gpus(slurm_server):
    cases = [
        ("--nodes=2 --gres=gpu:h100:8", FEWER, 8, (8,)),
        ("--nodes=1 --gpus-per-node=8", FEWER, 4, (4,)),
        ("--gpus=16", FEWER, 8, ()),
        ("--ntasks=4 --gpus-per-task=2", FEWER, 4, (2, 2)),
        ("--nodes=2 --gres=gpu:8", OTHER_TYPE, 16, (8, 8)),
        ("--gpus=16", OTHER_TYPE, 16, ()),
        ("--nodes=2 --gpus-per-node=h100:8", OTHER_SITE, 16, (8, 8)),
        ("--nodes=2 --gres=gpu:8", OTHER_SITE, 16, (8, 8)),
        ("--gpus=12", OTHER_SITE, 12, ()),
        ("--ntasks=4 --gpus-per-task=2", OTHER_SITE, 8, (2, 2, 2, 2)),
    ]
    slurm_server.run("sbatch", "--nodes=4", "--gres=gpu:8", "--output=/dev/null", "--wrap=sleep 600")
    wait_for(lambda: slurm_server.run("squeue", "-ho", "%T") == "RUNNING", "the first job", 60, every=0.2)
    found, expected = [], []
    for index, (options, kind, gpus, parts) in enumerate(cases):
        name = f"it's $(case) {index}"
        script = f"#!/bin/sh\n#SBATCH {options} --time=60 --output=/dev/null\nsleep 600\n"
        slurm_server.run("sbatch", f"--job-name={name}", typed=script)
        (before,) = slurm_jobs(name)
        follow(slurm_server, before, "slurm", kind, gpus, parts, "h100", "eyes", limit=7200)
        (after,) = slurm_jobs(name)
        is_copy, selector = kind == OTHER_SITE, before.selector if kind == FEWER else "h100"
        found.append((options, after.gpus, after.request.parts, after.selector, after.key != before.key))
        expected.append((options, gpus, parts, selector, is_copy))
        assert after.limit_seconds == 7200
    assert found == expected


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
