"""Logs from a submitted job to the API, through each real back end."""

import pytest
from django.utils import timezone

from benchmarks.live import wait_for
from planner.dispatch.reconciler import reconcile
from tests import schedulers
from tests.company import fresh
from tests.planner.dispatch import test_real_backends as real
from tests.planner.dispatch.launching import give, submit
from tests.planner.logs.server import Follower, Server

company, kubernetes = real.company, real.kubernetes
slurm_server, kubernetes_server = schedulers.slurm_server, schedulers.kubernetes_server
NO_ROUTE = "http://127.0.0.1:9"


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
