"""How soon jobs reach a real Slurm: `python -m benchmarks.starts`, as root.

It starts the tests' Slurm on loopback and `gpuplan serve`, submits through the API, and watches the queue.
"""

import argparse
import os
import secrets
import shutil
import statistics
import time
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.live import Server, serving, wait_for
from fleet.backends.runner import example

GPUS = 32


class Lab:
    """One team with all of Slurm's GPUs, and nothing to rent."""

    def __init__(self, server: Server, slurm: Any, root: Path) -> None:
        self.server, self.slurm = server, slurm
        self.program = shutil.copy(example.__file__, root)
        self.seconds: dict[str, list[float]] = defaultdict(list)
        server.run("createadmin", "admin", typed=secrets.token_hex(16))
        server.api("sites/", {"name": "Lab"})
        pool = server.api("pools/", {"site": "lab", "gpu_type": "H100", "gpus": GPUS})
        server.api("teams/", {"name": "Language", "home_site": "lab"})
        storage = server.api("storage-roots/", {"location": str(root)})
        backend = {"name": "Slurm", "kind": "slurm", "root": storage["location"], "pools": [pool["slug"]]}
        mapping = {"team": "language", "name": "language", "unix_user": slurm.users["language"].pw_name}
        server.api("team-mappings/", mapping | {"backend": server.api("backends/", backend)["name"]})
        server.wait_for_optimizer()

    def submit(self, items: int, **fields: object) -> int:
        command = ["python3", self.program, "--items", str(items), "--seconds-each", "0.1"]
        job = {"name": "job", "team": "language", "kind": "training", "gpu_type": "H100", "gpus": GPUS}
        return int(self.server.api("jobs/", job | {"hours": 1, "command": command} | fields)["id"])

    def until(self, job: int, states: str) -> float:
        """The time at which Slurm shows the job in one of these states."""

        def is_so() -> bool:
            return f"gpuplan:{job}" in self.slurm.run("squeue", "-ho", "%k", f"--states={states}").split()

        wait_for(is_so, f"job {job} to be {states}", 120, every=0.1)
        return time.monotonic()

    def until_closed(self, job: int) -> None:
        wait_for(lambda: self.server.api(f"jobs/{job}/")["closed_at"], f"job {job} to end", every=0.5)

    def chain(self) -> None:
        began = time.monotonic()
        first = self.submit(30)
        self.seconds["from the POST to Slurm's queue"].append(self.until(first, "all") - began)
        second = self.submit(1, after=[first])
        ended = self.until(first, "completed")
        self.seconds["from a job's end to the next of its chain"].append(self.until(second, "all") - ended)
        self.until_closed(second)

    def preemption(self) -> None:
        victim = self.submit(150, checkpointable=True, preemptible=True)
        self.until(victim, "running")
        wait_for(lambda: self.server.api(f"jobs/{victim}/")["state"] == "running", "its start", every=0.5)
        began = time.monotonic()
        urgent = self.submit(20, kind="batch", urgent=True)
        self.seconds["from an urgent POST to its start, by preemption"].append(
            self.until(urgent, "running,completing,completed") - began
        )
        self.until_closed(victim)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if os.geteuid():
        parser.error("only root can add the Unix user that the jobs run as")
    schedulers = import_module("tests.schedulers")  # It has no type annotations.
    with schedulers.slurm(None) as slurm, TemporaryDirectory() as folder:
        (root := slurm.folder / "shared").mkdir(mode=0o755)
        schedulers.make_folder(root / "language", slurm.users["language"], 0o2770, group=os.getegid())
        with serving(Path(folder), SLURM_CONF=slurm.environment["SLURM_CONF"]) as server:
            lab = Lab(server, slurm, root)
            for _ in range(rounds):
                lab.chain()
                lab.preemption()
    for name, seconds in lab.seconds.items():
        print(f"{name}: median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s")


if __name__ == "__main__":
    main()
