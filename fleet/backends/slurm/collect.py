#!/usr/bin/env python3
"""Tells gpuplan what Slurm is doing. It only reads, and needs nothing but Python 3.6.

Run it each minute on a login node, as a user who may see all jobs and reservations:

    * * * * * python3 gpuplan-slurm.py https://gpuplan.example ~/.gpuplan-token

It also writes the past jobs and outages to a file, which gpuplan imports as "Slurm history":

    python3 gpuplan-slurm.py --history 365 > history.csv
"""

import argparse
import csv
import fcntl
import io
import json
import os
import re
import secrets
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

# An output that begins with NAMED names its fields. Any other has exactly those of SQUEUE, SACCT or SINFO.
FIELD, RECORD, NAMED = "\x1f", "\x1e", "fields"
SQUEUE = (
    "JobArrayID State Account SubmitTime StartTime EndTime TimeLimit tres-alloc tres-per-node tres-per-job "
    "tres-per-task NumNodes NumTasks NodeList Reason Name Comment"
)
SACCT = "JobID State Account Submit Start End Timelimit AllocTRES NodeList JobName Comment"
SINFO = "NodeList Partition Gres GresUsed StateLong Reason"
ALL_SQUEUE = SQUEUE + " JobID UserName WCKey PriorityLong Partition Feature ReqNodes Reservation WorkDir"
ALL_SACCT = SACCT + " JobIDRaw User WCKey Partition"
ALL_SINFO = SINFO + " Features PriorityTier Available CPUs"
# scontrol's fields, by their names in a report.
SCONTROL = {"ExcNodes": "ExcNodeList", "NodeRange": "NumNodes", "QOS": "QOS", "CpusPerTask": "CPUs/Task"}
SCONTROL.update(TasksPerNode="NtasksPerN:B:S:C", MemPerNode="MinMemoryNode", MemPerCpu="MinMemoryCPU")
SCONTROL.update(Throttle="ArrayTaskThrottle")
# In the history, a row with this JobID is an outage of its nodes.
OUTAGE = "outage"
# After a gap in the reports, sacct is asked for that time too, up to this.
LONGEST_GAP_HOURS = 72
# Names, comments and paths can hold any character, but not this.
MARK = "|" + secrets.token_hex(6) + "|"


def ask(*command: str, seconds: int = 45) -> str:
    # The user's own defaults, such as SQUEUE_USERS, would hide jobs.
    variables = {
        name: os.environ[name]
        for name in os.environ
        if not name.startswith(("SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_"))
    }
    variables["SLURM_TIME_FORMAT"] = "%s"
    answer = subprocess.check_output(command, env=variables, stderr=subprocess.PIPE, timeout=seconds)
    return answer.decode(errors="replace")


def ask_or_nothing(*command: str) -> str:
    try:
        return ask(*command)
    except (OSError, subprocess.SubprocessError):
        return ""


def columns(names: str, field: str = FIELD, record: str = RECORD) -> str:
    return "--Format=" + ",".join(name + ":" + field for name in names.split()) + record


def rows_in(output: str, names: str) -> "list[dict[str, str]]":
    """Each cell ends with MARK."""
    keys, cells = names.split(), output.split(MARK)
    if cells.pop().strip() or len(cells) % len(keys):
        raise ValueError("Slurm's answer does not have the fields " + names)
    firsts = range(0, len(cells), len(keys))
    return [{key: cells[first + at].strip() for at, key in enumerate(keys)} for first in firsts]


def listed(names: str, *command: str) -> "list[dict[str, str]]":
    return rows_in(ask(*command, "--noheader", "--all", columns(names, MARK, "")), names)


def sacct(*options: str) -> "list[str]":
    fields = "--format=" + ",".join(ALL_SACCT.split())
    return ["sacct", "-a", "-X", "-n", "-p", "--duplicates", "--delimiter=" + MARK, fields, *options]


def queued_jobs() -> "list[dict[str, str]]":
    """squeue's jobs. Only scontrol has their GPUs on each node, and the fields of SCONTROL."""
    jobs = listed(ALL_SQUEUE, "squeue", "--array", "--states=all")
    shown = ask_or_nothing("scontrol", "--all", "--details", "--oneliner", "show", "job")
    details = {text.partition(" ")[0]: text for text in reversed(("\n" + shown).split("\nJobId="))}
    for job in jobs:
        # The name comes before Slurm's own fields, and the other free text after them.
        text = (
            details.get(job["JobID"], "").replace("JobName=" + job["Name"], "", 1).partition(" Command=")[0]
        )
        held = re.findall(r" Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", text)
        job["Allocation"] = " ".join(nodes + "=" + gres for nodes, gres in held)
        for name, theirs in SCONTROL.items():
            found = re.search(" " + theirs + r"=(\S*)", text)
            job[name] = found.group(1) if found else ""
        job["PerGpu"] = " ".join(re.findall(r" (Cpus|Mem)PerTres=", details.get(job["JobID"], "")))
    return jobs


def packed(rows: "list[dict[str, str]]") -> str:
    if not rows:
        return ""
    records = [[NAMED, *rows[0]], *(list(row.values()) for row in rows)]
    plain = str.maketrans(FIELD + RECORD, "  ")
    return "".join(FIELD.join(cell.translate(plain) for cell in cells) + FIELD + RECORD for cells in records)


def outputs(hours: int) -> "dict[str, str]":
    settings = ask_or_nothing("scontrol", "show", "config")
    return {
        # Without accounting these are empty, and squeue lists the last five minutes' jobs.
        "accounts": ask_or_nothing("sacctmgr", "-nP", "show", "account", "Format=Account"),
        "sacct": packed(rows_in(ask_or_nothing(*sacct(f"--starttime=now-{hours}hours")), ALL_SACCT)),
        "squeue": packed(queued_jobs()),
        "sinfo": packed(listed(ALL_SINFO, "sinfo", "--Node")),
        "reservations": ask_or_nothing("scontrol", "--oneliner", "show", "reservation"),
        "scheduler": "".join(re.findall(r"(?m)^SchedulerParameters.*", settings)),
    }


def post(address: str, token: str, hours: int) -> None:
    request = urllib.request.Request(
        address.rstrip("/") + "/api/v1/slurm-reports/", json.dumps(outputs(hours)).encode()
    )
    request.add_header("Content-Type", "application/json")
    request.add_unredirected_header("Authorization", "Bearer " + token)
    urllib.request.urlopen(request, timeout=50).close()


def report(address: str, token_file: Path, hours: int) -> None:
    """The token's file is touched after each report, so its age is the gap since the last."""
    with token_file.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # So that no report overtakes a later one.
        token = file.read().strip()
        gap = min(LONGEST_GAP_HOURS, int(time.time() - token_file.stat().st_mtime) // 3600)
        try:
            post(address, token, hours + max(0, gap))
        except urllib.error.HTTPError as error:
            if gap < 1 or error.code not in (400, 413):
                raise
            post(address, token, hours)  # It may have been too large.
        os.utime(file.fileno())


def outages(days: int) -> "list[dict[str, str]]":
    """The nodes' events and the reservations for maintenance, under sacct's names."""

    def shown(kind: str, *options: str) -> "list[tuple[str, ...]]":
        output = ask("sacctmgr", "-nP", "show", kind, f"Start=now-{days * 24}hours", *options, seconds=900)
        return re.findall(r"^([^|\s]+)\|(\d+)\|(\w+)\|([^|\s]+)\|(.*)", output, re.MULTILINE)

    try:
        # One slurmdbd can serve several clusters, whose nodes may have the same names.
        settings = ask("scontrol", "show", "config")
        here = "Clusters=" + "".join(re.findall(r"(?m)^ClusterName *= (\S+)", settings))
        events = shown("event", here, "Event=Node", "Format=NodeName,Start,End,State,Reason")
        reservations = shown("reservation", here, "Format=NodeName,Start,End,Flags,Name")
    except (OSError, subprocess.SubprocessError):
        sys.stderr.write("sacctmgr does not show events and reservations, so the file has no outages.\n")
        return []
    events += [(*span, "MAINT", name) for *span, flags, name in reservations if "MAINT" in flags.split(",")]
    return [
        {"JobID": OUTAGE, "NodeList": nodes, "Start": start, "End": end, "State": state, "Comment": reason}
        for nodes, start, end, state, reason in events
    ]


def write_history(days: int) -> None:
    """A week at a time, since slurmdbd may limit a query's range and size. The weeks overlap by an hour."""
    attempts = {}
    for ago in range(days, 0, -7):
        until = f"now-{(ago - 7) * 24 - 1}hours" if ago > 7 else "now"
        output = ask(*sacct(f"--starttime=now-{ago * 24}hours", "--endtime=" + until), seconds=900)
        for row in rows_in(output, ALL_SACCT):
            if "gres/" in row["AllocTRES"]:
                attempts[row["JobID"], row["Submit"], row["Start"]] = row
    if not attempts:
        sys.exit("sacct lists no job with GPUs. Is gres/gpu in AccountingStorageTRES?")
    text = io.StringIO()
    writer = csv.DictWriter(text, ALL_SACCT.split())
    writer.writeheader()
    writer.writerows([*attempts.values(), *outages(days)])
    sys.stdout.buffer.write(text.getvalue().encode())  # In UTF-8, whatever the locale.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("address", nargs="?", help="of gpuplan")
    parser.add_argument("token_file", nargs="?", help="holds the cluster's token")
    parser.add_argument("--hours", type=int, default=2, help="how far back to ask sacct")
    parser.add_argument("--history", type=int, metavar="DAYS", help="print these days' jobs; post nothing")
    options = parser.parse_args()
    if (options.history or 0) < 1 and not (options.token_file and options.history is None):
        parser.error("give the address and the token's file, or --history with at least one day")
    try:
        if options.history:
            write_history(options.history)
        else:
            report(options.address, Path(options.token_file), options.hours)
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
