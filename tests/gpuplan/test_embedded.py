"""The embedded installation on a small disk of its own, which fills up, and with its worker killed."""

import errno
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks.live import GPUPLAN, serving, wait_for
from tests.gpuplan.installations import (
    RECOVERY_SECONDS,
    Submitter,
    assert_planned,
    bill,
    furnished,
    urgent_job,
    wait_for_state,
)

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]
MOVE_IN = 'mount -t tmpfs -o size=24m tmpfs disk && cp -a home disk/ && mkdir disk/tmp && exec "$@"'


@pytest.fixture(scope="module")
def server(tmp_path_factory, migrate_sqlite):
    if subprocess.run(f"{' '.join(OWN_MOUNTS)} true", shell=True, capture_output=True).returncode:
        pytest.skip("This system lets no process mount a disk of its own")
    folder = tmp_path_factory.mktemp("embedded")
    migrate_sqlite(folder / "home")
    tokens, variables = furnished(folder)
    (disk := folder / "disk").mkdir()
    variables |= {"GPUPLAN_HOME": str(disk / "home"), "TMPDIR": str(disk / "tmp")}
    with serving(folder, command=[*OWN_MOUNTS, "sh", "-c", MOVE_IN, "sh", *GPUPLAN], **variables) as server:
        server.tokens, server.disk = tokens, Path(f"/proc/{server.process.pid}/root{disk}")
        wait_for(lambda: "The optimizer is ready" in server.log, "the optimizer")
        yield server


@contextmanager
def full(disk, *, but=0):
    with (ballast := disk / "ballast").open("wb", buffering=0) as file:
        with pytest.raises(OSError) as refusal:
            while True:
                file.write(bytes(2**16))
        assert refusal.value.errno == errno.ENOSPC
        file.truncate(file.tell() - but)
    try:
        yield
    finally:
        ballast.unlink()


@pytest.mark.parametrize("lines", [30_000, 60_000], ids=["held in memory", "held in a temporary file"])
def test_an_upload_that_fills_the_disk_is_refused_by_name_and_leaves_nothing(server, tmp_path, lines):
    with (
        full(server.disk, but=2**20),
        pytest.raises(RuntimeError, match=r'answered (409|507): {"code": ?"storage"'),
    ):
        server.upload("invoice", bill(tmp_path, "large", lines))
    assert not [*server.disk.glob("home/uploads/*"), *server.disk.glob("tmp/*.upload*")]
    assert server.api("uploads/")["count"] == 0


def test_after_a_full_disk_all_that_was_acknowledged_is_carried_out(server, tmp_path):
    user = Submitter(server)
    wait_for_state(server, upload := server.upload("invoice", bill(tmp_path, "kept")), "ready")
    with user.at_work():
        user.wait_for_another()
        with full(server.disk):
            wait_for(lambda: len(user.refusals) > 4, "the database to run out of room")
            assert server.api("jobs/")["count"] == len(user.acknowledged)
        began = time.monotonic()
        user.wait_for_another()
    assert all("disk is full" in refusal for refusal in user.refusals)
    server.api(f"uploads/{upload['id']}/apply/", {})
    wait_for_state(server, upload, "applied")
    assert_planned(server, user.acknowledged)
    assert time.monotonic() - began < RECOVERY_SECONDS


def test_a_worker_killed_in_mid_search_leaves_the_plan_to_the_next_which_publishes_it_once(server):
    children = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split()
    (worker,) = (int(pid) for pid in children if "\0solve\0" in Path(f"/proc/{pid}/cmdline").read_text())
    crowd = {"team": "vision", "kind": "finetune", "deadline": "2026-03-03T20:00+01:00"}
    for number in range(30):  # So that the search takes all its time.
        server.api(
            "jobs/",
            crowd | {"name": f"crowd {number}", "gpus": 8 + 8 * (number % 7), "hours": 1 + number / 8},
        )
    before = server.settled_plan()["id"]

    job = server.api("jobs/", urgent_job("rush") | {"gpus": 64})
    wait_for(lambda: server.api("plans/status/")["solve"] == "solving", "the solve to begin", every=0.01)
    os.kill(worker, signal.SIGKILL)
    began = time.monotonic()
    assert server.api("plans/current/")["id"] == before
    assert_planned(server, {job["id"]: "rush"})
    assert time.monotonic() - began < RECOVERY_SECONDS
    assert (
        sum(
            "rush" in plan["cause"] or "urgent" in plan["cause"]
            for plan in server.api("plans/")["results"]
            if plan["id"] > before
        )
        == 1
    )
