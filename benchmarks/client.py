"""How soon the terminal client answers: `python -m benchmarks.client`.

Each figure is a whole process, from its start to its exit, against a real `gpuplan serve` on loopback.
"""

import argparse
import secrets
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.live import GPUPLAN, serving

SCRIPT = "#!/bin/bash\n#SBATCH --nodes=2 --gres=gpu:h100:8 --time=2:00:00\nsrun python train.py\n"
COMMANDS = ("submit --help", "jobs", "logs 1", "submit --dry-run train.sbatch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    with TemporaryDirectory() as folder, serving(Path(folder)) as server:
        server.run("createadmin", "admin", typed=secrets.token_hex(16))
        server.api("sites/", {"name": "Lab"})
        server.api("pools/", {"site": "lab", "gpu_type": "H100", "gpus": 64})
        server.api("teams/", {"name": "Language", "home_site": "lab"})
        Path(folder, "train.sbatch").write_text(SCRIPT)
        login = {"GPUPLAN_URL": server.address, "GPUPLAN_TOKEN": server.tokens["admin"]}
        environment = {**server.environment, **login, "no_proxy": "127.0.0.1"}

        def seconds_of(*command: str) -> float:
            began = time.perf_counter()
            subprocess.run(command, env=environment, cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - began

        seconds_of(*GPUPLAN, "submit", "train.sbatch")
        server.wait_for_optimizer()
        server.settled_plan()
        commands = {f"gpuplan {line}": (*GPUPLAN, *line.split()) for line in COMMANDS}
        for name, command in {"Python alone": (sys.executable, "-c", ""), **commands}.items():
            seconds = [seconds_of(*command) for _ in range(rounds)]
            print(f"{name}: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
