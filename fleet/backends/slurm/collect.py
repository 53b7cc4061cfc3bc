#!/usr/bin/env python3
"""Tells gpuplan what Slurm is doing. It only reads, and needs nothing but Python 3.6.

Run it each minute on a login node, as a user who may see all jobs:

    * * * * * python3 gpuplan-slurm.py https://gpuplan.example ~/.gpuplan-token
"""

import argparse
import fcntl
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

# Names and comments may hold bars and line breaks. They come last, and a record has its own terminator.
FIELD, RECORD = "\x1f", "\x1e"
SQUEUE = (
    "JobArrayID State Account SubmitTime StartTime EndTime TimeLimit tres-alloc tres-per-node tres-per-job "
    "tres-per-task NumNodes NumTasks NodeList Reason Name Comment"
)
SACCT = "JobID State Account Submit Start End Timelimit AllocTRES NodeList JobName Comment"
SINFO = "NodeList Partition Gres GresUsed StateLong Reason"


def ask(*command: str) -> str:
    # The user's own defaults, such as SQUEUE_USERS, would hide jobs.
    variables = {
        name: os.environ[name] for name in os.environ if not name.startswith(("SQUEUE_", "SINFO_", "SACCT_"))
    }
    variables["SLURM_TIME_FORMAT"] = "%s"
    answer = subprocess.check_output(command, env=variables, stderr=subprocess.PIPE, timeout=45)
    return answer.decode(errors="replace")


def columns(names: str) -> str:
    return "--Format=" + ",".join(name + ":" + FIELD for name in names.split()) + RECORD


def ended_jobs(hours: int) -> str:
    """Ask sacct. Without accounting this is empty, and squeue lists the last five minutes' jobs."""
    fields = "--format=" + ",".join(SACCT.split())
    try:
        return ask(
            "sacct", "-a", "-X", "-n", "-p", "--delimiter=" + FIELD, f"--starttime=now-{hours}hours", fields
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def post(address: str, token: str, hours: int) -> None:
    outputs = {
        "sacct": ended_jobs(hours),
        "squeue": ask("squeue", "--noheader", "--all", "--array", "--states=all", columns(SQUEUE)),
        "sinfo": ask("sinfo", "--noheader", "--all", "--Node", columns(SINFO)),
    }
    request = urllib.request.Request(
        address.rstrip("/") + "/api/v1/slurm-reports/", json.dumps(outputs).encode()
    )
    request.add_header("Content-Type", "application/json")
    request.add_unredirected_header("Authorization", "Bearer " + token)
    urllib.request.urlopen(request, timeout=50).close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("address", help="of gpuplan")
    parser.add_argument("token_file", help="holds the cluster's token")
    parser.add_argument("--hours", type=int, default=2, help="how far back to ask sacct")
    options = parser.parse_args()
    try:
        with Path(options.token_file).open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # So that no report overtakes a later one.
            post(options.address, file.read().strip(), options.hours)
    except BlockingIOError:
        sys.exit("The last report is still on its way.")
    except urllib.error.HTTPError as error:
        sys.exit(f"gpuplan answered {error.code}: {error.read(1000).decode(errors='replace')}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.cmd[0]} failed: {error.stderr.decode(errors='replace')}")
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        sys.exit(f"Nothing was reported: {error}")


if __name__ == "__main__":
    main()
