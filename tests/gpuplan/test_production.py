"""PostgreSQL, Redis, two web processes and two workers on each queue, with each of them killed in turn.

A lock that the test holds stops work in the middle of its transaction, which is when the blow falls.
"""

import json
import os
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import psycopg
import pytest

from benchmarks import servers
from benchmarks.live import OPENER, Server, serving, wait_for
from core.locks import SUBMISSION_LOCK_ID
from gpuplan.models import ProcessRole
from tests.conftest import SHARED
from tests.databases import started
from tests.fleet.backends.fake_runpod import FakeRunPod
from tests.gpuplan.installations import (
    LAUNCHED_JOBS,
    RECOVERY_SECONDS,
    Submitter,
    assert_planned,
    bill,
    furnished,
    urgent_job,
    wait_for_state,
)

PARTS = "web,clock,solve,solve,short,short,long,long,dispatch,dispatch"


@dataclass
class Production:
    postgresql: servers.PostgreSQL
    redis: servers.Redis
    runpod: FakeRunPod
    server: Server = None

    def rows(self, query, *values):
        with psycopg.connect(self.postgresql.url()) as connection:
            return connection.execute(query, values or None).fetchall()

    @contextmanager
    def holding(self, *tables):
        """Nothing can be written to them meanwhile."""
        connection = psycopg.connect(self.postgresql.url())
        try:
            connection.execute(f"LOCK TABLE {', '.join(tables)} IN SHARE MODE")
            yield connection
        finally:
            connection.close()

    def stopped(self, part, query="%", at_least=1):
        """Waits until so many of the part's processes wait for a lock, and returns their ids."""

        def waiting():
            names = self.rows(
                "SELECT application_name FROM pg_stat_activity "
                "WHERE wait_event_type = 'Lock' AND application_name LIKE %s AND query LIKE %s",
                f"gpuplan {part} %",
                query,
            )
            pids = [int(name.split()[-1]) for (name,) in names]
            return pids if len(pids if part == "web" else set(pids)) >= at_least else None

        return wait_for(waiting, f"{part} to wait for a lock", every=0.2)

    def metrics(self):
        request = urllib.request.Request(
            f"{self.server.address}/metrics", headers={"Authorization": "Bearer m"}
        )
        lines = OPENER.open(request).read().decode().splitlines()
        return {
            name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")
        }

    def wait_until_whole(self):
        def is_whole():
            found = self.metrics()
            ready = [found[f'gpuplan_processes{{part="{part}"}}'] for part in ProcessRole.values]
            return ready == [1, 2, 2, 2, 2] and found["gpuplan_solver_up"]

        wait_for(is_whole, "all processes to be ready", every=0.5)


@pytest.fixture(scope="module")
def own_postgresql():
    yield from started(servers.running_postgresql())


@pytest.fixture(scope="module")
def redis():
    yield from started(servers.running_redis())


@pytest.fixture(scope="module")
def production(tmp_path_factory, own_postgresql, redis, migrate_postgresql):
    if not (specification := SHARED / "samples" / "runpod-openapi.json").exists():
        pytest.skip("../shared is missing")
    folder = tmp_path_factory.mktemp("production")
    migrate_postgresql(own_postgresql)
    with FakeRunPod(specification) as runpod:
        runpod.volumes["volume"], runpod.first_status = "EU-RO-1", "RUNNING"
        production = Production(own_postgresql, redis, runpod)
        tokens, variables = furnished(
            folder,
            launches=True,
            DATABASE_URL=own_postgresql.url(),
            CELERY_BROKER_URL=redis.url(),
            GPUPLAN_RUNPOD_URL=runpod.url,
            GPUPLAN_LOG_FORMAT="json",
            GPUPLAN_METRICS_TOKEN="m",
        )
        with serving(folder, "--only", PARTS, "--web-processes", "2", **variables) as production.server:
            production.server.tokens = tokens
            # Both dispatchers find the same runs due, and are let go together.
            with production.holding("planner_launch"):
                production.stopped("dispatch", at_least=2)
            production.wait_until_whole()
            yield production


def test_two_workers_that_dispatch_at_once_launch_each_job_once(production):
    def running():
        return [each for each in production.server.api("launches/")["results"] if each["state"] == "running"]

    wait_for(lambda: len(running()) >= LAUNCHED_JOBS, "the launches", every=0.5)
    assert len({launch["job"] for launch in running()}) == len(production.runpod.created) == LAUNCHED_JOBS


def test_of_two_planners_who_publish_at_once_one_is_told_that_it_is_done(production):
    server = production.server

    def publish(user):
        try:
            return server.api(f"plans/{draft}/publish/", {}, user=user)["state"]
        except RuntimeError as refusal:
            return str(refusal)

    server.api("rules/", {"review_first": True}, method="PATCH")
    job = server.api("jobs/", urgent_job("reviewed"))
    server.settled_plan()
    draft = server.api("plans/status/")["draft"]
    with ThreadPoolExecutor() as planners, production.holding("planner_clock"):
        answers = planners.map(publish, ["planner", "admin"])
        production.stopped("web", at_least=2)
    won, lost = sorted(answers)
    assert (won, "answered 409" in lost, "not a draft any more" in lost) == ("current", True, True)
    assert server.api("plans/current/")["id"] == draft
    server.api("rules/", {"review_first": False}, method="PATCH")
    assert_planned(server, {job["id"]: "reviewed"})


def kill_workers(production, at_work):
    for pid in at_work["solve"] + at_work["long"]:
        os.kill(pid, signal.SIGKILL)


def kill_clock(production, at_work):
    ((pid,),) = production.rows("SELECT pid FROM gpuplan_process WHERE part = 'clock'")
    os.kill(pid, signal.SIGKILL)


def kill_web(production, at_work):
    os.killpg(os.getpgid(at_work["web"][0]), signal.SIGKILL)


def kill_redis(production, at_work):
    production.redis.kill()


def kill_postgresql(production, at_work):
    production.postgresql.kill()


def status_of(address):
    try:
        return OPENER.open(address).status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.parametrize("kill", [kill_workers, kill_clock, kill_web, kill_redis, kill_postgresql])
def test_nothing_acknowledged_is_lost_when_a_process_dies_amid_a_submission_a_solve_and_an_import(
    production, kill, tmp_path
):
    server, user, number = production.server, Submitter(production.server), kill.__name__
    wait_for_state(server, upload := server.upload("invoice", bill(tmp_path, number)), "ready")
    with user.at_work():
        user.wait_for_another()
        with production.holding("planner_plan", "billing_invoice") as holder:
            server.api(f"uploads/{upload['id']}/apply/", {})
            at_work = {
                "long": production.stopped("long", 'INSERT INTO "billing_invoice"%'),
                "solve": production.stopped("solve", 'UPDATE "planner_plan"%'),
            }
            holder.execute("SELECT pg_advisory_xact_lock(%s)", [SUBMISSION_LOCK_ID])
            at_work["web"] = production.stopped("web")
            kill(production, at_work)
        if kill is kill_postgresql:
            assert {status_of(f"{server.address}/{path}") for path in ("healthz", "readyz", "sign-in/")} == {
                503
            }
            time.sleep(3)  # For every worker to meet the outage.
            production.postgresql.start()
        began = time.monotonic()
        user.wait_for_another()
        later = server.upload("invoice", bill(tmp_path, f"{number} again"))
    if kill is kill_redis:
        assert not user.refusals
        production.redis.start()

    wait_for_state(server, upload, "applied")
    wait_for_state(server, later, "ready")
    assert_planned(server, user.acknowledged)
    seconds = time.monotonic() - began
    print(f"{kill.__name__}: recovered in {seconds:.0f} s")
    assert seconds < RECOVERY_SECONDS
    production.wait_until_whole()
    totals = production.rows("SELECT num_lines, total FROM billing_invoice WHERE number = %s", number)
    assert totals == [(1200, 1200)]
    assert not [refusal for refusal in user.refusals if "answered 500" in refusal]
    assert len(production.runpod.created) == LAUNCHED_JOBS


def test_the_web_processes_count_together_and_every_process_logs_json(production):
    counter = 'gpuplan_http_requests_total{route="sign-in",status="200"}'
    with ThreadPoolExecutor(10) as users:
        assert set(users.map(status_of, [f"{production.server.address}/sign-in/"] * 30)) == {200}
    assert production.metrics()[counter] == 30
    lines = production.server.log.partition("(Ctrl-C stops it)\n")[2].splitlines()
    records = [json.loads(line) for line in lines if line != "The optimizer is ready."]
    assert all({"time", "level", "logger", "message"} <= record.keys() for record in records)
