"""Replays public job logs at about 117 % load: `python -m benchmarks.replay`. It needs `../shared`."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.live import GPUPLAN

LOGS = Path(__file__).resolve().parents[2] / "shared" / "traces" / "jobs"
# Each is a log, the first of seven days, and a seed. With no fleet, the command sizes one for the load.
WEEKS = [
    *(("microsoft_itp_cluster04.csv", day, seed) for day, seed in ((7, 1), (21, 2), (35, 3))),
    *(("helios_venus_2vc_2020-09.csv", day, seed) for day, seed in ((2, 1), (9, 2), (16, 3))),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weeks", nargs="*", type=int, help="their numbers, from 0; all by default")
    chosen = parser.parse_args().weeks or range(len(WEEKS))
    columns = (
        "log",
        "from day",
        "jobs",
        "GPUs",
        "cost",
        "against backfill",
        "missed",
        "own busy, %",
        "mean wait, h",
        "time",
    )
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with tempfile.TemporaryDirectory() as home:
        for name, day, seed in (WEEKS[number] for number in chosen):
            began = time.perf_counter()
            command = [
                *GPUPLAN,
                "replay",
                str(LOGS / name),
                f"--from-day={day}",
                "--days=7",
                f"--seed={seed}",
                "--json",
            ]
            answer = json.loads(subprocess.check_output(command, env=os.environ | {"GPUPLAN_HOME": home}))
            policies = [answer["policies"][policy] for policy in ("optimize", "backfill", "quota")]
            forms = {"cost": "{:,.0f}", "missed": "{}", "own_busy": "{:.0%}", "mean_wait_hours": "{:.1f}"}
            cost, *rest = (
                " / ".join(form.format(each[key]).rstrip("%") for each in policies)
                for key, form in forms.items()
            )
            gain = f"{policies[0]['cost'] / policies[1]['cost'] - 1:+.1%}"
            cells = (
                name.partition("_")[0].title(),
                day,
                f"{answer['jobs']:,}",
                answer["own_gpus"],
                cost,
                gain,
                *rest,
            )
            print(f"| {' | '.join(map(str, cells))} | {time.perf_counter() - began:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
