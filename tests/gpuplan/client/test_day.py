"""A researcher's day from the terminal: the real command, a real server and a real Slurm."""

import json
import os
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks.live import GPUPLAN, own_environment, serving, wait_for
from tests import schedulers

slurm_server = schedulers.slurm_server

# It takes all GPUs, and goes on until the test lets it end.
TRAIN = """#!/bin/bash
#SBATCH --job-name=pretrain
#SBATCH --account=eyes
#SBATCH --partition=batch
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:h100:8
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --output=%x.out

set -euo pipefail
echo "leader of $SLURM_JOB_NUM_NODES nodes as $(id -un)"
srun bash -c 'echo "rank $SLURM_PROCID on $SLURMD_NODENAME has $SLURM_GPUS_ON_NODE GPUs"'
until [ -e enough ]; do sleep 0.2; done
echo "training is done"
"""
SWEEP = """#!/bin/bash
#SBATCH -J sweep
#SBATCH -G 1
#SBATCH -t 10
#SBATCH --array=0-20:10
#SBATCH -o sweep-%a.out
echo "seed $SLURM_ARRAY_TASK_ID"
"""


@dataclass
class Terminal:
    folder: Path
    environment: dict

    def start(self, *arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(
            [*GPUPLAN, *arguments], env=self.environment, cwd=self.folder, text=True, **pipes
        )

    def __call__(self, *arguments, typed="", status=0):
        """Its output, or after a failure its message."""
        with self.start(*arguments) as process:
            try:
                printed, error = process.communicate(typed, timeout=180)
            finally:
                process.kill()
        assert process.returncode == status, printed + error
        return error if status else printed

    def json(self, command, *arguments):
        return json.loads(self(command, "--json", *arguments))


@pytest.fixture
def lab(slurm_server, tmp_path, migrate_sqlite):
    """A team of two, with all of Slurm's GPUs."""
    migrate_sqlite(tmp_path / "home")
    with serving(tmp_path, SLURM_CONF=slurm_server.environment["SLURM_CONF"]) as server:
        server.run("createadmin", "admin", typed=secrets.token_hex(16))
        server.api("sites/", {"name": "Lab"})
        pool = server.api("pools/", {"site": "lab", "gpu_type": "H100", "gpus": 32})
        server.api("teams/", {"name": "Language", "home_site": "lab"})
        server.api("storage-roots/", {"location": (root := str(slurm_server.root))})
        server.api("backends/", {"name": "Slurm", "kind": "slurm", "root": root, "pools": [pool["slug"]]})
        mapping = {"backend": "Slurm", "team": "language", "name": "eyes"}
        server.api("team-mappings/", mapping | {"unix_user": slurm_server.users["language"].pw_name})
        # No team has the fixture's second user here, so it can be Ada's own.
        ada = slurm_server.users["vision"]
        (slurm_server.root / ".users").mkdir(mode=0o755)
        schedulers.make_folder(slurm_server.root / ".users" / ada.pw_name, ada, 0o2770, group=os.getegid())
        member = {"role": "member", "teams": ["language"], "password": secrets.token_hex(16)}
        server.api("users/", member | {"username": "ada", "unix_user": ada.pw_name})
        server.api("users/", member | {"username": "bob"})
        server.wait_for_optimizer()
        yield server


def log_in(lab, slurm_server, name, unix_user):
    schedulers.make_folder(folder := slurm_server.root / name, slurm_server.users[unix_user], 0o755)
    environment = own_environment(folder / "no-data", no_proxy="127.0.0.1")
    terminal = Terminal(folder, environment | {"XDG_CONFIG_HOME": str(lab.folder / name)})
    assert f"as {name}, member" in terminal("login", lab.address, typed=lab.run("token", name))
    return terminal


def test_a_researchers_day(lab, slurm_server, request):
    ada, bob = log_in(lab, slurm_server, "ada", "vision"), log_in(lab, slurm_server, "bob", "language")
    (ada.folder / "train.sbatch").write_text(TRAIN)
    (ada.folder / "sweep.sbatch").write_text(SWEEP)

    # She submits her script as it is, and follows its log while it runs.
    preview = ada("submit", "train.sbatch", "--dry-run")
    assert "32 H100" in preview and "Lab H100" in preview and "--partition=batch" in preview
    training = str(ada.json("submit", "train.sbatch")["id"])
    follower = ada.start("logs", training, "--follow")
    request.addfinalizer(follower.kill)
    wait_for(lambda: ada("logs", training).count("has 8 GPUs") == 4, "all ranks in the log", every=1)
    assert slurm_server.run("squeue", "-ho", "%D %u") == f"4 {slurm_server.users['vision'].pw_name}"

    # More work has to wait, and she reads why.
    sweep = str(ada.json("submit", "sweep.sbatch")["id"])
    spare = str(ada.json("submit", "-G", "H100:8", "-t", "30", "--", "python", "spare.py")["id"])
    bobs = str(bob.json("submit", "-G", "H100:2", "-t", "5", "--wrap", "echo from bob")["id"])
    wait_for(lambda: "a few seconds" not in ada.json("why", spare)["text"], "the explanation", 90, every=1)
    reason = ada("why", spare)
    assert reason.startswith("It starts ") and "on Lab H100. An earlier start has no room" in reason

    # She can cancel her own job, and not her colleague's.
    assert ada("cancel", spare) == f"Cancelled job {spare}: spare.py\n"
    refusal = ada("cancel", bobs, status=1)
    assert refusal.count("\n") == 1 and "bob" in refusal
    states = {str(job["id"]): job["state"] for job in ada.json("jobs")}
    assert states == {training: "running", sweep: "waiting", spare: "cancelled", bobs: "waiting"}
    assert [line.split()[0] for line in ada("jobs", "--mine").splitlines()] == ["ID", training, sweep, spare]

    # The training ends, and the others get its GPUs.
    assert follower.poll() is None
    (ada.folder / "enough").touch()
    log = follower.communicate(timeout=180)[0]
    lines = (ada.folder / "pretrain.out").read_text().splitlines()
    assert follower.returncode == 0 and all(log.count(line) == 1 for line in lines)
    assert sorted(lines) == [
        f"leader of 4 nodes as {slurm_server.users['vision'].pw_name}",
        *(f"rank {rank} on {node} has 8 GPUs" for rank, node in enumerate(schedulers.NODES)),
        "training is done",
    ]
    after = f"afterok:{sweep}:{bobs}"
    assert "failed" in ada("submit", "-G1", "-t5", "-d", after, "--wait", "--", "exit 3", status=3)
    assert [(ada.folder / f"sweep-{seed}.out").read_text() for seed in (0, 10, 20)] == [
        f"seed {seed}\n" for seed in (0, 10, 20)
    ]
    assert "seed 10" in ada("logs", f"{sweep}_10") and "from bob" in bob("logs", bobs)
    assert not (ada.folder / "no-data").exists()
