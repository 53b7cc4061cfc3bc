"""The shell scripts for EC2, run against stand-in programs."""

import gzip
import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from itertools import pairwise

import pytest

from fleet.backends.ec2.backend import Ec2Backend
from fleet.backends.runner.embedding import runner_command, runner_variables
from tests.fleet.backends.ec2_orders import METADATA_URL, ORDER, PRODUCT, SETUP, SPOT, sent

STAND_INS = {
    "shutdown": "",
    "cloud-init": "echo i-1",
    "curl": 'case "$*" in *api/token) echo t;; *"token: t "*launch-index) echo 1;; *) echo i-1;; esac',
    "aws": """case $2 in get-parameter) printf '%s\\n' "$SECRET";;
        run-instances) case "${!#}" in fileb://*) last=${!#}; cp "${last#fileb://}" user-data;; esac;;
        describe*) echo /dev/sda1 /dev/sdb;; esac""",
    "docker": """printf %s "$HF_TOKEN" >secret
        if [ -n "$LINGER" ]; then trap 'kill $!; sleep 0.1; exit 74' TERM; sleep 9 & : >ready; wait; fi
        exit "${STATUS:-0}" """,
}


class Machine:
    """Runs scripts with a PATH that holds stand-ins, and no real program that could do harm."""

    def __init__(self, folder):
        self.folder, self.programs = folder, folder / "bin"
        self.programs.mkdir()
        for name in ("date", "mktemp", "chmod", "sleep", "stat", "mkdir", "gzip", "rm", "cp"):
            (self.programs / name).symlink_to(shutil.which(name))
        for name, body in STAND_INS.items():
            log = f"""printf '%s\\0' {name} "$@" END >>calls; [ "$BROKEN" = {name} ] && exit 1"""
            (self.programs / name).write_text(f"#!/bin/bash\n{log}\n{body}\nexit 0\n")
            (self.programs / name).chmod(0o755)

    def start(self, script, **variables):
        (self.folder / "script").write_text(script)
        variables |= {"PATH": str(self.programs), "TMPDIR": str(self.folder)}
        return subprocess.Popen(
            ["/bin/bash", "--norc", "script"], env=variables, cwd=self.folder, stdin=subprocess.DEVNULL
        )

    def run(self, script, **variables):
        self.start(script, **variables).wait(20)
        return self.calls()

    def calls(self):
        return [call.split("\0") for call in (self.folder / "calls").read_text().split("\0END\0")[:-1]]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def programs(calls):
    return [call[0] for call in calls]


def test_instance_arms_its_end_first_and_runs_the_users_text_as_data(machine):
    text = "'; : >hacked; ' \"$(: >hacked)\" `: >hacked` %s \\\nEOF ü"
    order = replace(
        ORDER, machines=2, name=text, command=text, environment={"A": text}, output=text, token=text
    )
    order = replace(order, secrets={"HF_TOKEN": "hub"}, cpus=16, memory_gb=64, metadata_url=METADATA_URL)
    order = replace(order, kill_at=int(time.time()) + 3650)
    (shared := machine.folder / "our data").mkdir()
    order = replace(order, folders=[own := f"{shared}/vision", "s3://elsewhere"])
    script = Ec2Backend(replace(SETUP, folder=str(shared))).request(order)["RunInstances"]["UserData"]
    armed, _, rank, aws, docker, ended = machine.run(script, SECRET=text)
    assert (armed, ended) == (["shutdown", "-h", "+60"], ["shutdown", "-h", "now"])
    assert rank[-1] == f"{METADATA_URL}/latest/meta-data/ami-launch-index"
    assert "/gpuplan/vision/hub" in aws and (machine.folder / "secret").read_text() == text
    pairs = set(pairwise(docker))
    assert pairs >= {("--env", f"{name}={value}") for name, value in runner_variables(order).items()}
    assert pairs >= {("--env", "GPUPLAN_RANK=1"), ("--env", "HF_TOKEN"), ("--gpus", "all"), ("--cpus", "16")}
    assert pairs >= {("--memory", "64g"), ("--mount", f"type=bind,source={own},target={own}")}
    assert docker.count("--mount") == 1 and (shared / "vision").is_dir()
    assert docker[-5:] == ["--entrypoint", runner_command()[0], "train:1", *runner_command()[1:]]
    assert not (machine.folder / "hacked").exists()


def test_amd_cards_are_passed_as_devices(machine):
    docker, _ = machine.run(sent(is_amd=True)["UserData"])
    assert "/dev/kfd" in docker and "--gpus" not in docker


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({"kill_at": 1}, ""),
        ({"kill_at": 2**32}, "shutdown"),
        ({"secrets": {"A": "hub"}}, "aws"),
        ({"machines": 2, "metadata_url": METADATA_URL}, "curl"),
    ],
)
def test_instance_that_cannot_start_its_job_shuts_down(machine, change, broken):
    calls = machine.run(sent(**change)["UserData"], BROKEN=broken)
    assert "docker" not in programs(calls) and calls[-1] == ["shutdown", "-h", "now"]


@pytest.mark.parametrize("status", ["0", "1", "75", "125"])
def test_instance_shuts_down_however_its_job_ends(machine, status):
    assert programs(machine.run(sent()["UserData"], STATUS=status)) == ["docker", "shutdown"]


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({}, ["Value=stop"]),
        ({"keep_disks": True}, []),
        (
            {"product": SPOT, "metadata_url": METADATA_URL},
            [f"DeviceName=/dev/{name},Ebs={{DeleteOnTermination=false}}" for name in ("sda1", "sdb")],
        ),
    ],
)
def test_disks_with_unsaved_output_outlast_the_shutdown(machine, change, kept):
    calls = machine.run(sent(**change)["UserData"], STATUS="74")
    assert [call[-1] for call in calls if "modify-instance-attribute" in call and "i-1" in call] == kept
    assert calls[-1] == ["shutdown", "-h", "now"]


@pytest.mark.parametrize("product", [PRODUCT, SPOT])
def test_instance_stays_up_if_a_shutdown_would_lose_the_output(machine, product):
    assert "shutdown" not in programs(
        machine.run(sent(product=product)["UserData"], STATUS="74", BROKEN="aws")
    )


def test_sigterm_reaches_the_container_and_its_end_is_awaited(machine):
    process, deadline = machine.start(sent()["UserData"], LINGER="1"), time.monotonic() + 20
    while not (machine.folder / "ready").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait(20) == 74
    assert programs(machine.calls()) == ["docker", "cloud-init", "aws", "shutdown"]


def test_file_to_run_by_hand_sends_the_same(machine):
    backend = Ec2Backend(SETUP)
    order = replace(ORDER, command=shlex.join(["echo", "it's $(: >hacked)"]))
    ((*start, rest, _, user_data),) = machine.run(backend.by_hand(order)[1])
    assert start == ["aws", "ec2", "run-instances", "--region", "us-east-1", "--cli-input-json"]
    assert json.loads(rest) | {"UserData": user_data} == backend.request(order)["RunInstances"]


def test_file_to_run_by_hand_compresses_long_user_data(machine):
    backend, order = Ec2Backend(SETUP), replace(ORDER, command="python train.py --it's long\n" * 600)
    machine.run(backend.by_hand(order)[1])
    sent_data = gzip.decompress((machine.folder / "user-data").read_bytes()).decode()
    assert sent_data == backend.request(order)["RunInstances"]["UserData"]
